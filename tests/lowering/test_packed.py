"""Packed products join the stages around them as dense ones do."""

import pytest
import torch
import torch.nn.functional as F

import opir
from opir import _torch
from opir.ir import ops
from tests.helpers import DEVICE, randn
from tests.providers.packed_calls import STORAGES, Storage

ACTIVATIONS = {
    "halves": lambda sums: F.silu(sums.chunk(2, -1)[0]) * sums.chunk(2, -1)[1],
    "alternating": lambda sums: ops.clamped_silu_and_mul.native(sums[..., ::2], sums[..., 1::2]),
    "up first": lambda sums: F.silu(sums[..., 1::2]) * sums[..., ::2],
    "ungated": F.relu,
}


@pytest.fixture(autouse=True)
def no_inductor(monkeypatch):
    monkeypatch.setattr(_torch, "inductor_compile", lambda graph, *_: graph.forward)


def mixture(storage, activation, tokens):
    width = 128 if activation is F.relu else 256
    up, down = (storage.weight((4, n, k), torch.bfloat16, DEVICE) for n, k in ((width, 64), (64, 128)))

    def model(x, logits):
        shares, indices = ops.route(logits, 2, dtype=x.dtype)
        hidden = activation(storage.op("experts_up")(x, indices, **up).flatten(0, 1))
        return storage.op("experts_down")(hidden.reshape(*indices.shape, 128), indices, shares, **down)

    return model, (randn(tokens, 64), torch.rand(tokens, 4, device=DEVICE).argsort().bfloat16())


@torch.no_grad()
def launches(model, args):
    compiled = opir.compile(model)
    torch.testing.assert_close(compiled(*args), model(*args), atol=2**-7, rtol=2**-6)
    (report,) = opir.reports(compiled)
    return [[member for member in s.op.split("__") if hasattr(ops, member)] for s in report.selections]


@pytest.mark.parametrize(
    ("storage", "activation", "stage"),
    [
        ("int4", "halves", "silu_and_mul"),
        ("mxfp4", "alternating", "clamped_silu_and_mul"),
        ("fp8_block", "alternating", "clamped_silu_and_mul"),
        ("int4", "ungated", "relu"),
    ],
)
def test_a_mixture_is_two_launches(storage, activation, stage, cuda_or_stand_in):
    found = launches(*mixture(STORAGES[storage], ACTIVATIONS[activation], tokens=2))
    assert found == [["route", f"{storage}_experts_up", stage], [f"{storage}_experts_down"]]


@pytest.mark.parametrize(("activation", "tokens"), [("up first", 2), ("alternating", 40)])
def test_an_activation_that_no_launch_takes_stays_apart(activation, tokens, cuda_or_stand_in):
    found = launches(*mixture(STORAGES["int4"], ACTIVATIONS[activation], tokens))
    assert [launch[-1] for launch in found if "int4_experts_up" in launch] == ["int4_experts_up"]


@pytest.mark.parametrize("packed", [False, True])
def test_a_stage_after_the_activation_of_halves_joins_too(packed, cuda_or_stand_in):
    given = STORAGES["int4"].weight((4, 64, 128), torch.bfloat16, DEVICE)
    up, given = (
        (ops.int4_experts_up, given) if packed else (ops.experts_up, {"weight": ops.int4_unpack.native(**given)})
    )

    def model(x, indices):
        return ops.relu(ops.silu_and_mul(*up(x, indices, **given).chunk(2, -1)))

    args = randn(2, 128), torch.tensor([[0, 1], [2, 3]], device=DEVICE)
    assert launches(model, args) == [[up.name, "silu_and_mul", "relu"]]


def test_a_write_between_a_product_and_its_activation_keeps_them_apart(cuda_or_stand_in):
    given = STORAGES["int4"].weight((4, 64, 128), torch.bfloat16, DEVICE)

    def model(x, indices):
        sums = ops.int4_experts_up(x, indices := indices.clone(), **given)
        indices.zero_()
        return ops.silu_and_mul(sums[..., ::2], sums[..., 1::2])

    args = randn(2, 128), torch.tensor([[0, 1], [2, 3]], device=DEVICE)
    assert launches(model, args) == [["int4_experts_up"], ["silu_and_mul"]]


@pytest.mark.parametrize(
    ("rows", "group", "reasons"),
    [
        (2, 32, {}),
        (17, 32, {"cuda's matrix-vector kernel": "up to 16 rows"}),
        (2, 16, {"cuda's matrix-vector kernel": "multiple of 32", "cuda's tiled kernel": "multiple of 32"}),
    ],
)
def test_the_report_says_why_a_slower_kernel_serves(rows, group, reasons, cuda_or_stand_in):
    weight = Storage("int4", group).weight((8, 64), torch.bfloat16, DEVICE)
    with torch.no_grad():
        (selection,) = opir.explain(lambda x: ops.int4_linear(x, **weight), randn(rows, 64)).selections
    assert selection.provider == "cuda" and selection.passed_over.keys() == reasons.keys()
    assert all(words in selection.passed_over[kernel] for kernel, words in reasons.items())
