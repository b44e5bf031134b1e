import json

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opir
from opir import ir
from opir.ir import ops
from opir.lowering import LiftPass, LoweringPass
from opir.testing import TestBackend
from tests.helpers import PassesOnly, add_marked, assert_agrees, assert_identical, randn, run_passes, scale_op


class ThreeNorms(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(randn(16), requires_grad=False)

    def forward(self, x):
        x = ops.rms_norm(x + 4.0, self.weight, 1e-5)
        x = ops.rms_norm(x * 5.0, None, 1e-5)
        return ops.rms_norm(x / 2.0, self.weight, 1e-5, variance_size=8) + 3.0


@pytest.mark.parametrize("name", ops.rms_norm.supported_providers())
def test_each_node_gets_the_first_provider_that_takes_it(name):
    model, x, lowering, unlowered = ThreeNorms(), randn(8, 16), LoweringPass(), TestBackend()
    backend = TestBackend(lowering)
    with ops.rms_norm.set_priority([name, "native"]), ir.enable_torch_wrap(True):
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        actual = compiled(x)
        opaque = torch.compile(model, backend=unlowered, fullgraph=True)(x)

    assert lowering.selected_impls["rms_norm"] == {"rms_norm": name, "rms_norm_1": name, "rms_norm_2": "native"}
    assert (backend.op_count(ops.rms_norm, before=True), backend.op_count(ops.rms_norm)) == (3, 0)
    assert unlowered.op_count(ops.rms_norm) == 3
    # Inductor skips roundings in what it can see, so compare whole tensors.
    assert (actual - opaque).float().norm() < 0.01 * opaque.float().norm()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(compiled(x), actual)


def test_the_report_says_what_was_passed_over_and_where():
    op = scale_op()
    add_marked(op, "absent", 1, supported=ir.Reject("needs a TPU"))
    add_marked(op, "picky", 2, supports_args=lambda x, factor: ir.Reject("only factor 7"))
    add_marked(op, "willing", 3)

    def model(x):
        return op(x)

    with op.set_priority(["absent", "picky", "willing"]):
        result, backend = run_passes(model, [LoweringPass()], torch.zeros(2, 3))

    assert result.unique() == 3
    assert json.loads(backend.report.to_json())["selections"] == [
        {
            "node": op.name,
            "op": op.name,
            "provider": "willing",
            "candidates": ["willing"],
            "passed_over": {"absent": "needs a TPU", "picky": "only factor 7"},
            "shapes": ["float32[2, 3]"],
            "source": f"{__file__}:{model.__code__.co_firstlineno + 1}",
        }
    ]
    assert "absent: needs a TPU; picky: only factor 7" in str(backend.report)


@pytest.mark.parametrize("dynamic", [None, True])
def test_kernels_are_chosen_for_any_number_of_tokens(kernel, dynamic):
    def model(x, w):
        return ops.silu_and_mul(ops.fused_add_rms_norm(x, x, w, 1e-6)[0])

    x, w, backend = randn(5, 3, 32), torch.nn.Parameter(randn(32), requires_grad=False), opir.Backend()
    torch._dynamo.mark_dynamic(x, 0)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    for given in (x, randn(70, 3, 32)):
        assert_identical(compiled(given, w), model(given, w))
    assert [selection.provider for report in backend.reports for selection in report.selections] == [kernel] * 2


@pytest.mark.parametrize(
    "few",
    [lambda x, factor: x.shape[0] < 4, lambda x, factor: len(x) < 4, lambda x, factor: bool((x + 1).sum() < 4)],
    ids=["size", "len", "value"],
)
def test_a_predicate_that_needs_the_real_tensor_is_asked_at_run_time(few):
    op, backend = scale_op(), opir.Backend()
    add_marked(op, "few", 1, supports_args=few)
    with op.set_priority(["few"]):
        compiled = torch.compile(lambda x: op(x), backend=backend, fullgraph=True, dynamic=True)
        assert compiled(torch.zeros(2))[0] == 1
    assert [compiled(torch.zeros(size))[0] for size in (9, 3)] == [0, 1]
    (report,) = backend.reports
    assert (report.selections[0].provider, report.selections[0].candidates) == ("runtime", ("few", "native"))
    assert "runtime: few, native" in str(report)


def test_a_provider_is_never_given_what_it_would_decline(caplog):
    op, buffer = scale_op(), torch.zeros(8)
    add_marked(op, "unshifted", 1, supports_args=lambda x, factor: x.storage_offset() == 0)
    compiled = torch.compile(lambda x: op(x), backend=PassesOnly(LoweringPass()))
    with op.set_priority(["unshifted"]):
        assert (compiled(buffer[:4])[0], compiled(buffer[4:])[0]) == (1, 0)
    assert "declined a call" in caplog.text


def test_a_misaligned_input_after_an_aligned_one(provider):
    compiled, buffer = opir.compile(lambda x: ops.rms_norm(x, None, 1e-6)), randn(257)
    for x in (buffer[:256].view(4, 64), buffer[1:].view(4, 64)):
        assert_agrees(ops.rms_norm, compiled(x), ops.rms_norm.native(x, None, 1e-6))


def test_strict_stops_a_compile_that_would_fall_back(kernel):
    with pytest.raises(opir.OpirError, match="variance_size"):
        opir.explain(ThreeNorms(), randn(8, 16))


def test_ops_in_a_checkpointed_region_are_lifted_and_lowered(provider):
    def block(x):
        return torch.nn.functional.silu(x) * x.cos()

    x, backend = randn(4, 8, dtype=torch.float32, requires_grad=True), TestBackend(LiftPass(), LoweringPass())
    compiled = torch.compile(lambda x: checkpoint(block, x, use_reentrant=False).sum(), backend=backend, fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(block(x).sum(), x))
    assert backend.report.selected_impls == {"silu_and_mul": {"silu_and_mul": provider}}
