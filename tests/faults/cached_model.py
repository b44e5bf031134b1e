"""What the second processes of the cache tests do. Each checks its own results against eager."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import attrs
import torch
from torch import Tensor
from torch._dynamo.utils import counters

import opir
from opir.ir import ops
from tests.runtime.models import fresh, make, rows

BASE = {"eps": 1e-6, "factor": 2, "dtype": "float32", "priority": "native", "passes": {}, "model": "Model"}
BASE |= {"provider_adds": 1, "helper_adds": 1, "inner_factor": 2}
settings = {}


@ops.silu_and_mul.register_impl("edited")
def _(gate, up=None):
    return ops.silu_and_mul.native(gate, up) + settings["provider_adds"]


def helper(x):
    return x + settings["helper_adds"]


@opir.ir.register_op
def with_helper(x: Tensor) -> Tensor:
    return helper(x)


@opir.ir.register_op
def inner(x: Tensor) -> Tensor:
    return x * settings["inner_factor"]


@opir.ir.register_op
def outer(x: Tensor) -> Tensor:
    return inner(x)


@opir.support_torch_compile
class Model(torch.nn.Module):
    def __init__(self, eps, factor):
        super().__init__()
        self.eps, self.factor = eps, factor

    def forward(self, x):
        wide = x.float()
        x = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)
        return fresh(with_helper(ops.silu_and_mul(x)) * self.factor)[0]


class Other(Model):
    def forward(self, x):
        return super().forward(-x)


class Trained(Model):
    def forward(self, x):
        return outer(x)


def run(change, cache):
    settings.update(BASE | change)
    model = make(
        globals()[settings["model"]],
        settings["eps"],
        settings["factor"],
        priority=[settings["priority"]],
        pass_config=opir.PassConfig(**settings["passes"]),
        splitting_ops=[fresh],
        cache_dir=cache,
    )
    x = rows(3).to(getattr(torch, settings["dtype"])).requires_grad_(isinstance(model, Trained))

    def outcome(forward):
        y = forward(x)
        return y, x.requires_grad and torch.autograd.grad(y.sum(), x)

    hits = counters["aot_autograd"]["autograd_cache_hit"]
    with opir.compilation_counter.expect(num_graphs_seen=1, num_backend_compilations=1):
        actual = outcome(model)
    with opir.ir.set_priority([settings["priority"]]):
        torch.testing.assert_close(actual, outcome(model.forward.__wrapped__), rtol=0.01, atol=0.01)
    records = repr(attrs.evolve(opir.reports(model)[0], seconds={}))
    return {"hit": counters["aot_autograd"]["autograd_cache_hit"] > hits, "records": records}


def compile_variants(variants, cache=None, dies_at=None):
    if dies_at:
        die_while_writing(dies_at, cache or os.path.dirname(os.environ["TRITON_CACHE_DIR"]))
    return [run(change, cache) for change in variants]


class Retarget(opir.lowering.Pass):
    def run(self, graphs, report):
        for node in graphs[0].find_nodes(op="call_method", target="cos"):
            node.target = settings["pass"]


def extend_and_compile(cache, pattern=None, body=1, edit=None):
    """The numbers show what ran: each pattern is wrong on purpose, and so is the pass."""

    @opir.ir.register_op
    def marked(x: Tensor) -> Tensor:
        return x * 0 + body

    if pattern:
        marked.register_pattern(lambda x: getattr(x, pattern)().sinh())
    if edit:
        settings["pass"] = edit
        opir.lowering.register_pass(Retarget())
    config = opir.CompilationConfig(cache_dir=cache)
    result = opir.compile(lambda x: x.sin().sinh() + 10 * x.tan().sinh() + 100 * x.cos(), config)(torch.zeros(1))
    return result.item(), counters["aot_autograd"]["autograd_cache_hit"] > 0


def build_cubin(dies_at=None):
    from opir.providers.cuda import compiler

    if dies_at:
        die_while_writing(dies_at, os.environ["OPIR_CACHE_DIR"])
    source = 'extern "C" __global__ void tiny() {}'
    return compiler.build(source, 90) == compiler.compile_source(source, 90)


def die_while_writing(pattern, folder):
    """Kill this process when the first file in `folder` that matches is half written, under whatever name."""

    def consider(written, final):
        if str(final).startswith(folder) and re.search(pattern, str(final)) and Path(written).is_file():
            os.truncate(written, os.path.getsize(written) // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    def run_command(words, *args, **kwargs):
        done = real_run(words, *args, **kwargs)
        if "-o" in words:
            consider(*[words[words.index("-o") + 1]] * 2)
        return done

    def write_bytes(path, data):
        written = real_write(path, data)
        consider(path, path)
        return written

    real_run, real_write = subprocess.run, Path.write_bytes
    subprocess.run, Path.write_bytes = run_command, write_bytes
    sys.addaudithook(lambda event, args: event == "os.rename" and consider(*args[:2]))
