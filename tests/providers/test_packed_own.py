"""A user's own product by a packed weight, and the stage of a user's format."""

import pytest
import torch
from torch import Tensor

from opir import ir
from opir.errors import RegistrationError
from opir.ir import ops
from opir.ir.operands import Decline
from opir.providers import cuda
from opir.providers.cuda import compiler
from tests.helpers import unique
from tests.ir.fixtures import forget_new_ops  # noqa: F401
from tests.providers.build_kernels import skeleton_source
from tests.providers.launches import joined
from tests.providers.packed_calls import STORAGES, assert_as_exact_as_eager
from tests.providers.test_packed import on_cuda, plan_of

BF16, INT4 = torch.bfloat16, ir.formats.find("int4")


def doubled(x: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None, group_size: int, group_rows: int) -> Tensor:
    return 2 * ops.int4_linear.native(x, weight, scale, zero, None, group_size, group_rows)


def with_stage(function=doubled, format=INT4):
    op = ir.register_op(name=unique("doubled"), role=ir.Product(format=format))(function)
    cuda.register_stage(op, f"auto {op.name}(auto sums) {{ return sums + sums; }}")
    return op


def arguments(device="cpu"):
    weight = STORAGES["int4 in 32 with zeros"].weight((24, 256), BF16, device)
    return {"x": torch.randn(2, 256, dtype=BF16, device=device), **weight}


def test_its_kernel_builds_alone_and_beside_a_product_of_the_format():
    op, given = with_stage(), arguments()
    both = joined([ops.relu, op, ops.int4_linear], [((n, "x"), (0, 0)) for n in (1, 2)])
    named = {name: given[own] for (_, own), name in both.group.input_names.items() if own in given}
    for plan in plan_of(op, op.signature.bind(**given)), plan_of(both, both.signature.bind(**named)):
        assert compiler.compile_source(skeleton_source(plan, 90, aligned=True), 90, ptx=True)


@pytest.mark.gpu
def test_its_kernel_is_right():
    op = with_stage()
    args = op.signature.bind(**arguments("cuda"))
    assert_as_exact_as_eager(op, args, on_cuda(op, args))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"scale": torch.ones(24, 2, dtype=BF16), "zero": None}, "scale to have one element for each group"),
        ({"zero": torch.ones(1, 8, dtype=torch.uint8)}, "zero to have one element for each group"),
        ({"zero": torch.ones(24, 8)}, "not to be float32"),
        ({"group_rows": 0}, "groups that are not empty"),
    ],
)
def test_scales_that_do_not_fit_the_weight_are_declined(change, reason):
    op = with_stage()
    with pytest.raises(Decline, match=reason):
        plan_of(op, op.signature.bind(**arguments() | change))


def test_its_stage_needs_the_sizes_of_the_groups():
    def without_sizes(x: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
        return doubled(x, weight, scale, zero, 128, 1)

    with pytest.raises(RegistrationError, match="Add `group_size: int` and `group_rows: int`"):
        with_stage(without_sizes)


def test_its_stage_needs_that_of_its_format():
    format = ir.register_format(bits=8, name=unique("format"))(lambda codes, scale, _: codes * scale)
    with pytest.raises(RegistrationError, match="Register that of the format first"):
        with_stage(format=format)


def test_a_format_that_was_replaced_takes_no_stage():
    options = {"bits": 8, "name": unique("format"), "replace": True}
    old, new = (ir.register_format(**options)(lambda codes, scale, _: codes * scale) for _ in range(2))
    with pytest.raises(RegistrationError, match="has been replaced"):
        cuda.register_stage(old, "Run decode();")
    assert "cuda" not in new.ops["linear"].impls


def test_it_loses_its_kernel_when_its_format_is_replaced():
    options = {"bits": 4, "name": unique("format"), "zero_dtypes": [torch.uint8], "replace": True}
    cuda.register_stage(format := ir.register_format(**options)(INT4.dequantise), "Run decode();")
    op = with_stage(format=format)
    plan_of(op, args := op.signature.bind(**arguments()))
    ir.register_format(**options)(lambda *given: -INT4.dequantise(*given))
    with pytest.raises(Decline, match="before it was replaced"):
        plan_of(op, args)
