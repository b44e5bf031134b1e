"""Small decorated models around a splitting op."""

import torch
from torch import Tensor, nn

import opir
from tests.helpers import DEVICE

WIDTH = 32
CALLS = []


@torch.library.custom_op("tests::mix", mutates_args=("out",))
def mix(x: Tensor, out: Tensor) -> None:
    CALLS.append(opir.get_forward_context().metadata)
    out.copy_(x * 2 + (CALLS[-1] or {}).get("shift", 0))


@torch.library.custom_op("tests::fresh", mutates_args=())
def fresh(x: Tensor) -> tuple[Tensor, Tensor]:
    return x * 2, x + 1


@fresh.register_fake
def _(x):
    return torch.empty_like(x), torch.empty_like(x)


def norm(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


@opir.support_torch_compile
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.weight = nn.Parameter(torch.rand(2 * WIDTH) + 0.5)

    def forward(self, x):
        x = norm(self.before(x), self.weight)
        out = torch.empty_like(x)
        torch.ops.tests.mix(x, out)
        return self.after(norm(out, self.weight))


@opir.support_torch_compile
class ResidualBlock(Block):
    def forward(self, x):
        return super().forward(x) + x


@opir.support_torch_compile
class Base(nn.Module):
    def forward(self, x):
        return x


@opir.ignore_torch_compile
class Parent(Base):
    def __init__(self):
        super().__init__()
        with opir.set_model_tag("one"):
            self.one = Block()
        with opir.set_model_tag("two"):
            self.two = ResidualBlock()

    def forward(self, x):
        return self.two(self.one(x))


def make(cls, *args, **settings):
    torch.manual_seed(0)
    with opir.set_current_config(opir.CompilationConfig(**settings)):
        return cls(*args).to(DEVICE)


def eager(cls, *args):
    return make(cls, *args, mode=opir.CompilationMode.NONE)


@opir.support_torch_compile
class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def rows(tokens, fill=None):
    x = torch.randn(tokens, WIDTH, device=DEVICE)
    return x if fill is None else x.fill_(fill)
