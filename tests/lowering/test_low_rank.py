"""A low-rank adapter's two products join the launches around them."""

import pytest
import torch
import torch.nn.functional as F

from opir.ir import ops
from tests.helpers import randn
from tests.lowering.test_launches import joined, launches

pytestmark = pytest.mark.usefixtures("cuda_or_stand_in")
ADAPTED = "linear linear scaled_add"


def adapted(x, weight, a, b):
    return (F.linear(x, weight) + F.linear(F.linear(x.to(a.dtype), a), b) * 0.5).to(x.dtype)


def layer(dtype, rank=8):
    return randn(128, 128) / 11, randn(rank, 128, dtype=dtype) / 11, randn(128, rank, dtype=dtype) / 3


def mlp(x, norm, gate, up, down):
    normed = ops.rms_norm(x, norm, 1e-6)
    return ops.rms_norm(x + adapted(F.silu(adapted(normed, *gate)) * adapted(normed, *up), *down), norm, 1e-6)


@pytest.mark.parametrize(("dtype", "first"), [(torch.float32, "widened_linear"), (torch.bfloat16, "linear")])
@torch.no_grad()
def test_adapters_add_one_launch_to_each_group_of_layers(dtype, first):
    report = joined(mlp, randn(1, 128), randn(128), *(layer(dtype) for _ in range(3))).report
    gated = f"{ADAPTED} {ADAPTED} silu_and_mul"
    assert launches(report) == {f"rms_norm {first} {first}": 1, gated: 1, first: 1, ADAPTED: 1, "fused_add_rms_norm": 1}


@pytest.mark.parametrize("rank", [6, 72])
@torch.no_grad()
def test_a_rank_that_the_kernel_declines_keeps_its_own_product(rank):
    report = joined(adapted, randn(1, 128), *layer(torch.float32, rank)).report
    assert ADAPTED not in launches(report)
    assert "native" in report.selected_impls["linear"].values()
