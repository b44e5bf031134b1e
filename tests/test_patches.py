"""What opir leaves changed in PyTorch."""

import pytest

from tests.helpers import run_python

PROGRAM = """
import inspect, sys
import torch

def state():
    from torch._dynamo.backends import registry

    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch" and type(module) is type(sys):
            classes = [held for held in vars(module).values() if type(held) is type and held.__module__ == name]
            for label, owner in [(name, module), *((f"{name}.{held.__name__}", held) for held in classes)]:
                routines = {key: held for key, held in vars(owner).items() if is_code(held)}
                found |= {f"{label}.{key}": held for key, held in routines.items()}
    configs = torch._dynamo.config, torch._inductor.config, torch._functorch.config, torch.compiler.config
    for config in (*configs, torch.fx.experimental._config):
        found |= {f"{config.__name__}.{key}": repr(held) for key, held in config.get_config_copy().items()}
    callbacks = torch._dynamo.callback_handler
    return found | {
        "callbacks": [*callbacks.start_callbacks, *callbacks.end_callbacks],
        "bytecode hooks": dict(torch._dynamo.convert_frame._bytecode_hooks),
        "backends": id(registry._COMPILER_FNS),
        "compiling": torch.compiler.is_compiling(),
    }

def is_code(held):
    return issubclass(type(held), (type, type(state), type(len), staticmethod, classmethod, property))

def train(model):
    model(torch.ones(4, 4, requires_grad=True)).backward(torch.ones(4, 4))

train(torch.compile(lambda x: x @ x))  # at its first compile, PyTorch changes much of itself
before = state()

import opir

@opir.ir.register_op
def square(x: torch.Tensor) -> torch.Tensor:
    return x @ x

@opir.support_torch_compile
class Model(torch.nn.Module):
    def forward(self, x):
        return square(x)

square.register_impl("opaque")(lambda x: x @ x)
with square.set_priority(["opaque"], strict=True):
    train(square)
    train(torch.compile(lambda x: square(x), backend="opir"))
    train(Model())
    opir.explain(square, torch.ones(4, 4))
after = state()
print(*sorted(name for name, held in before.items() if after.get(name) != held))
"""


@pytest.mark.slow
def test_only_the_safe_cpp_builds_outlive_opirs_calls():
    assert run_python(PROGRAM).split() == [
        "torch._inductor.codecache._worker_compile_cpp",
        "torch._inductor.cpp_builder.run_compile_cmd",
        "torch._inductor.cpu_vec_isa.VecISA.check_build",
    ]
