"""In a new process, threads also race to import the compiler, Triton and the adapters, and to read the environment."""

import pytest

from tests.helpers import run_python

PROGRAM = """
import importlib.machinery, importlib.metadata, sys, sysconfig, threading, time
from concurrent.futures import ThreadPoolExecutor, wait

import torch, opir

@opir.ir.register_op
def mark(x: torch.Tensor) -> torch.Tensor:
    return x + 100

for n in range(8):
    mark.register_impl(f"p{n}")((lambda n: lambda x: x + n)(n))

def compiled(x):
    return opir.compile(lambda x: mark(x))(x)

def by_name(x):
    return torch.compile(lambda x: mark(x), backend="opir")(x)

def decorated(x):
    class Model(torch.nn.Module):
        def forward(self, x: torch.Tensor):
            return mark(x)

    return opir.support_torch_compile(Model)()(x)

def explained(x):
    (selection,) = opir.explain(lambda x: mark(x), x).selections
    return x + int(selection.provider[1:])

def trained(x):
    result = mark(x.clone().requires_grad_())
    result.sum().backward()
    return result

def on_triton(x):
    with opir.ir.set_priority(["liger", "vllm", "triton"], strict=True):
        x = opir.ir.ops.rms_norm(x, None, 1.0)
    return mark(x)

def slow_down(owner, name, when=lambda *args: True):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args: (when(*args) and time.sleep(0.5), real(*args))[1])

# Each comes between a check and the act that relies on it.
slow_down(importlib.metadata.EntryPoint, "load")
slow_down(sysconfig, "_init_posix")
slow_down(importlib.machinery.SourceFileLoader, "create_module", lambda _, spec: spec.name == "opir.lowering")
uses, start = [USES] * 8, threading.Barrier(8)

def work(n):
    start.wait()
    with opir.ir.set_priority(mark=[f"p{n}"]):
        return int(uses[n](torch.zeros(2, 8))[0, 0].item())

sys.setswitchinterval(1e-5)
with ThreadPoolExecutor(8) as pool:
    calls = [pool.submit(work, n) for n in range(8)]
    # An error must not end the threads early: on torch 2.11 with no GPU, that crashes those that still compile.
    wait(calls)
print([call.result() for call in calls])
"""


@pytest.mark.parametrize("uses", ["by_name, on_triton", "compiled, explained, decorated, trained"])
@pytest.mark.slow
def test_each_thread_gets_its_own_provider(uses):
    printed = run_python(PROGRAM.replace("USES", uses), OPIR_PRIORITY="native", TRITON_INTERPRET="1")
    assert printed.strip() == str(list(range(8)))
