"""Positions and partial rotations, on every form with a rotary table."""

import itertools

import pytest
import torch

import opir
from opir import OpirError
from opir.ir import ops
from opir.layers import RotaryEmbedding
from tests.faults.forms import FORMS, Call, make, placed
from tests.helpers import DEVICE, assert_identical, outputs

LOOKING_UP = ["rotary", "norms_rotary"]


@pytest.mark.parametrize(
    ("form", "way"), [*itertools.product(LOOKING_UP, ["eager", "compiled"]), ("rotary", "in place")]
)
def test_a_position_outside_the_table(provider, form, way):
    call = make(form, tokens=2, width=8).dense()
    call = call.replace(cos_sin_cache=torch.cat([call.tensors["cos_sin_cache"]] * 2)[16:32])
    op = call.op
    compiled = opir.compile(lambda *args: op.signature.call(op, args))
    run = {"eager": Call.__call__, "in place": Call.inplace, "compiled": lambda given: compiled(*given.args)}[way]

    def at(position, dtype=torch.int64):
        fresh = {name: tensor.clone() for name, tensor in call.tensors.items() if name in call.op.rowwise.inputs}
        return call.replace(positions=torch.tensor([position, 0], dtype=dtype, device=DEVICE), **fresh)

    at(15).assert_right()
    assert all(output.isfinite().all() for output in run(at(15)))
    outside = [at(16), at(-1), at(2**32 + 1)] + [at(16, torch.int32), at(-(2**31), torch.int32)] * (way != "compiled")
    for bad in outside:
        if DEVICE == "cpu":
            before, kind = bad.dense(), RuntimeError if (way, provider) == ("compiled", "native") else OpirError
            with pytest.raises(kind, match="outside cos_sin_cache"):
                run(bad)
            assert_identical(bad.tensors, before.tensors)
        else:
            assert [output.isnan().flatten(1).all(-1).tolist() for output in run(bad)] == [[True, False]] * 2


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("form", LOOKING_UP)
def test_too_few_or_too_many_positions(provider, form, count):
    with pytest.raises(OpirError, match="a position for each token"):
        make(form, tokens=2).replace(positions=torch.zeros(count, dtype=torch.int64, device=DEVICE))()


@pytest.mark.parametrize(
    ("neox", "expected"),
    [(True, [-1.9841, 1.9599, 2.4624, 4.0198, 5, 6, 7, 8]), (False, [-1.1426, 1.9221, 2.9599, 4.0298, 5, 6, 7, 8])],
)
def test_a_partial_rotation_by_hand(provider, neox, expected):
    query, at = torch.arange(1.0, 9, device=DEVICE)[None], torch.ones(1, dtype=torch.int64, device=DEVICE)
    rope = RotaryEmbedding(8, 4, 4, 10000, neox, torch.float32).to(DEVICE)
    cos, sin = (half.repeat(2) if neox else half.repeat_interleave(2) for half in rope.cos_sin_cache[1].chunk(2))
    native = torch.compile(rope.forward_native, backend="eager", fullgraph=True)
    for rotated in (native(at, query), ops.apply_rotary(query, cos, sin, neox), rope(at, query.clone())):
        assert outputs(rotated)[0][0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "form", [form for form in FORMS if "rotary" in form or ("normed" in form and "recurrent" not in form)]
)
def test_a_partial_rotation(provider, form):
    call = make(form, width=16)

    def turning(size):
        tables = {name: tensor for name, tensor in call.tensors.items() if {"cos", "sin"} & {*name.split("_")}}
        return call.replace(**{name: placed(torch.cat([t, t], -1)[..., :size]) for name, t in tables.items()})

    turning(6).assert_right()
    for size in (5, 18):
        with pytest.raises(OpirError, match="must be even, and no larger than a head"):
            turning(size)()
