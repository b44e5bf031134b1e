import pytest
import torch
import torch.nn.functional as F

from opir.ir import ops
from opir.lowering import LiftPass
from tests.helpers import DEVICE, DTYPES, assert_identical, randn, run_passes
from tests.lowering.test_lift import run_without_new_guards

pytestmark = pytest.mark.usefixtures("native")

SPELLINGS = {
    "positional": lambda x, w, b: F.linear(x, w, b),
    "keywords": lambda x, w, b: F.linear(bias=b, input=x, weight=w),
    "no_bias": lambda x, w, b: F.linear(x, w),
    "one_row": lambda x, w, b: F.linear(x[0, 0], w, b),
    "strided": lambda x, w, b: F.linear(x.transpose(0, 1), w, b),
    "t": lambda x, w, b: x @ w.t(),
    "T": lambda x, w, b: torch.matmul(x, w.T),
    "mm": lambda x, w, b: x[0].mm(w.transpose(-1, -2)),
}


def inputs(dtype=torch.bfloat16):
    return randn(3, 5, 16, dtype=dtype), randn(8, 16, dtype=dtype), randn(8, dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_lifted(name, dtype):
    args = inputs(dtype)
    result, backend = run_passes(SPELLINGS[name], [LiftPass()], *args)
    assert backend.op_count(ops.linear) == 1
    assert_identical(result, SPELLINGS[name](*args))


def test_sizes_may_be_symbolic():
    args = inputs()
    result, backend = run_without_new_guards(SPELLINGS["positional"], *args, dynamic=True)
    assert backend.op_count(ops.linear) == 1
    assert_identical(result, F.linear(*args))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x, w, b: F.linear(x.double(), w.double()), "torch.float64"),
        (lambda x, w, b: F.linear(x, w[0]), "weight has shape (16,)"),
        (lambda x, w, b: F.linear(x[0], w, b[None]), "bias has shape (1, 8)"),
        (lambda x, w, b: x @ x.mT, None),
    ],
    ids=["double", "vector", "matrix_bias", "batched"],
)
def test_a_near_miss_stays_as_it_is_and_says_why(model, reason):
    args = inputs()
    result, backend = run_passes(model, [LiftPass()], *args)
    assert backend.report.rewrites == []
    assert reason is None or reason in str(backend.report)
    assert_identical(result, model(*args))


@pytest.mark.parametrize("grad", [True, False])
def test_it_is_lifted_only_where_no_gradient_is_needed(grad):
    layer, x = torch.nn.Linear(16, 8, device=DEVICE), randn(3, 16, dtype=torch.float32)
    with torch.set_grad_enabled(grad):
        result, backend = run_passes(lambda x: layer(x), [LiftPass()], x)
    assert (backend.op_count(ops.linear), result.requires_grad) == (not grad, grad)
    assert ("a gradient is needed" in str(backend.report)) == grad


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_is_lifted_only_where_autocast_casts_nothing(dtype, inside):
    def model(*args):
        with torch.autocast(DEVICE, torch.float16, enabled=inside or torch.is_autocast_enabled(DEVICE)):
            return F.linear(*args)

    args = inputs(dtype)
    with torch.autocast(DEVICE, torch.float16, enabled=not inside):
        result, backend = run_passes(model, [LiftPass()], *args)
        assert_identical(result, model(*args))
    assert backend.op_count(ops.linear) == (dtype == torch.float16)
    assert ("autocast casts" in str(backend.report)) == (dtype != torch.float16)
