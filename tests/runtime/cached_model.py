"""Run as a second process: compiles each variant named in VARIANTS under the cache in CACHE, and prints what it saw."""

import json
import os

import attrs
import torch
from torch._dynamo.utils import counters

import opir
from opir.ir import ops
from tests.runtime.models import fresh, make, rows

BASE = {"eps": 1e-6, "factor": 2, "dtype": "float32", "priority": "native", "body": 1, "lifting": True, "other": False}
body = {}


@ops.silu_and_mul.register_impl("edited")
def _(gate, up=None):
    return ops.silu_and_mul.native(gate, up) + body["adds"]


@opir.support_torch_compile
class Model(torch.nn.Module):
    def __init__(self, eps, factor):
        super().__init__()
        self.eps, self.factor = eps, factor

    def forward(self, x):
        wide = x.float()
        x = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)
        return fresh(ops.silu_and_mul(x) * self.factor)[0]


class Other(Model):
    def forward(self, x):
        return super().forward(-x)


@torch.no_grad()
def run(change):
    settings = BASE | change
    body["adds"] = settings["body"]
    model = make(
        Other if settings["other"] else Model,
        settings["eps"],
        settings["factor"],
        priority=[settings["priority"]],
        pass_config=opir.PassConfig(enable_lifting=settings["lifting"]),
        splitting_ops=[fresh],
        cache_dir=os.environ["CACHE"],
    )
    x, hits = rows(3).to(getattr(torch, settings["dtype"])), counters["aot_autograd"]["autograd_cache_hit"]
    with opir.compilation_counter.expect(num_graphs_seen=1, num_backend_compilations=1):
        actual = model(x)
    with opir.ir.set_priority([settings["priority"]]):
        torch.testing.assert_close(actual, type(model).forward(model, x), rtol=0.01, atol=0.01)
    records = repr(attrs.evolve(opir.reports(model)[0], seconds={}))
    return {"hit": counters["aot_autograd"]["autograd_cache_hit"] > hits, "records": records}


print(json.dumps([run(change) for change in json.loads(os.environ["VARIANTS"])]))
