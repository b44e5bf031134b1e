import pytest
import torch

import opir
from opir import ir
from opir.ir import ops
from opir.layers import RMSNorm, RotaryEmbedding, SiluAndMul
from opir.lowering import ActivationQuantFusionPass, FusionPass, LiftPass, LoweringPass, NoOpEliminationPass
from opir.testing import TestBackend
from tests.helpers import DEVICE, ROOT, PassesOnly, assert_identical, randn, run_passes, run_python, unique
from tests.lowering.test_lift import llama

SCALE = torch.full((1,), 0.02, device=DEVICE)


def test_silu_then_static_fp8(provider):
    activation, fused = SiluAndMul(), ir.compose(ops.silu_and_mul, ops.static_quant)

    def model(x):
        return ops.scaled_fp8_quant(activation(x), SCALE)[0]

    x, backend = randn(256, 64, dtype=torch.float16), TestBackend(ActivationQuantFusionPass())
    torch._dynamo.mark_dynamic(x, 0)
    actual = torch.compile(model, backend=backend)(x)
    assert (backend.op_count(ops.static_quant, before=True), backend.op_count(fused, before=True)) == (1, 0)
    assert (backend.op_count(ops.static_quant), backend.op_count(fused)) == (0, 1)
    torch.testing.assert_close(actual.half(), model(x).half(), atol=1e-3, rtol=1e-3)


def test_the_activation_pass_leaves_norms_alone(native):
    _, backend = run_passes(
        lambda x: ops.static_quant(ops.rms_norm(x, None, 1e-6), SCALE), [ActivationQuantFusionPass()], randn(2, 8)
    )
    assert backend.op_count(ops.static_quant) == 1


PRODUCERS = {
    "rms_norm": lambda x, w: (ops.rms_norm(epsilon=1e-8, weight=w, x=x, variance_size=None),),
    "fused_add_rms_norm": lambda x, w: (lambda total: (llama(total, w), total))(x.cos() + x),
    "silu_and_mul": lambda x, w: (torch.nn.functional.silu(x) * x.cos(),),
    "gelu_and_mul": lambda x, w: (ops.gelu_and_mul(torch.cat([x, x], -1), None, "tanh"),),
}
QUANTS = {
    "static": lambda y: ops.static_quant(y, scale=SCALE, dtype=torch.int8),
    "token": lambda y: ops.dynamic_quant(y, scale_ub=2.0),
    "group": lambda y: ops.dynamic_quant(y, group_size=64)[0],
}


@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("producer", PRODUCERS)
def test_every_producer_fuses_with_every_quantisation_through_a_view(native, producer, quant):
    def model(x, w):
        y, *rest = PRODUCERS[producer](x, w)
        return QUANTS[quant](y.view(y.shape[0] * y.size(1), y.shape[-1])), rest

    x, w, lowering = randn(3, 5, 128), randn(128), LoweringPass()
    torch._dynamo.mark_dynamic(x, [0, 1])
    result, _ = run_passes(model, [LiftPass(), FusionPass(), lowering], x, w)
    assert list(lowering.selected_impls) == [f"{producer}__{'static' if quant == 'static' else 'dynamic'}_quant"]
    assert_identical(result, model(x, w))


def heads(qkv):
    return ops.rms_norm(qkv[:, :256].view(5, 4, 64), None, 1e-6)


def written_between(qkv):
    y = ops.rms_norm(qkv, None, 1e-6)
    y[0] = 0
    return ops.static_quant(y, SCALE)


def input_written_between(qkv):
    x = qkv.clone()
    y = ops.rms_norm(x, None, 1e-6)
    x.zero_()
    return ops.static_quant(y, SCALE)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: ops.static_quant(heads(x).flatten(1), SCALE), None),
        (lambda x: ops.dynamic_quant(heads(x).flatten(1), group_size=32), None),
        (lambda x: ops.dynamic_quant(heads(x).transpose(0, 1)), None),
        (lambda x: ops.dynamic_quant(heads(x)[:].to(x.dtype).contiguous().unsqueeze(0)), None),
        (lambda x: ops.dynamic_quant(heads(x).flatten(1)), "rows of another width"),
        (lambda x: ops.dynamic_quant(heads(x).flatten(1), group_size=128), "rows of another width"),
        (lambda x: ops.static_quant(heads(x).transpose(1, 2), SCALE), "breaks up the rows"),
        (lambda x: (lambda y: (ops.static_quant(y, SCALE), y))(heads(x)), "also read elsewhere"),
        (lambda x: ops.scaled_fp8_quant(heads(x)), "also read elsewhere"),
        (written_between, "also read elsewhere"),
        (input_written_between, "writes to one of its tensors"),
    ],
)
def test_it_is_fused_or_the_report_says_why(provider, model, reason):
    x = randn(5, 384)
    result, backend = run_passes(model, [FusionPass()], x)
    assert backend.op_count(ops.rms_norm) == (reason is not None)
    assert reason is None or reason in backend.report.near_misses[0].detail
    assert_identical(result, model(x))


class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q_norm, self.k_norm = RMSNorm(64, dtype=torch.bfloat16), RMSNorm(64, 1e-5, dtype=torch.bfloat16)
        self.q_norm.weight.data.normal_()
        self.rope = RotaryEmbedding(64, 64, 16, 10000, True, torch.bfloat16)

    def forward(self, at, qkv):
        q, k, v = qkv.split([256, 128, 128], -1)
        q = self.q_norm(q.view(-1, 4, 64)).view(q.shape)
        k = self.k_norm(k.reshape(-1, 64)).view(k.shape)
        q, k = self.rope(at, q, k)
        return q.view(-1, 4, 64) + 1, k, v


@torch.no_grad()
def test_per_head_norms_fuse_with_an_inplace_rotary(kernel):
    model, args = Heads().to(DEVICE), (torch.arange(5, device=DEVICE), randn(5, 512))
    for arg in args:
        torch._dynamo.mark_dynamic(arg, 0)
    compiled = opir.compile(model, fullgraph=True)
    assert_identical(compiled(*args), model(*args))
    name = "rms_norm__rms_norm__rotary_embedding"
    assert opir.selected_impls(compiled) == {name: {name: kernel}}


def test_a_norm_fuses_with_apply_rotary_across_a_transposition(provider):
    def model(x, w, cos, sin):
        return ops.apply_rotary(ops.rms_norm(x.view(2, 4, 4, 64), w, 1e-6).transpose(1, 2), cos, sin)

    args, lowering = (randn(2, 4, 256), randn(64), randn(2, 1, 4, 64), randn(2, 1, 4, 64)), LoweringPass()
    result, _ = run_passes(model, [FusionPass(), lowering], *args)
    assert lowering.selected_impls == {"rms_norm__apply_rotary": {"rms_norm__apply_rotary": provider}}
    assert_identical(result, model(*args))


def test_the_largest_groups_that_a_kernel_takes(kernel):
    def model(at, q, k, table):
        return ops.rotary_embedding(at, ops.rms_norm(q, None, 1e-6), ops.rms_norm(k, None, 1e-6, 8), 64, table, True)

    args, lowering = (torch.arange(3, device=DEVICE), randn(3, 2, 64), randn(3, 1, 64), randn(3, 64)), LoweringPass()
    with ir.set_priority([kernel]):
        result, backend = run_passes(model, [FusionPass(), lowering], *args)
        assert_identical(result, model(*args))
    assert {op: [*nodes.values()] for op, nodes in lowering.selected_impls.items()} == {
        "rms_norm": ["native"],
        "rms_norm__rotary_embedding": [kernel],
    }
    assert "does not take variance_size" in backend.report.near_misses[0].detail


def test_a_fused_kernel_never_overrides_a_members_priority(kernel):
    mine = unique("mine")
    ops.silu_and_mul.register_impl(mine)(lambda gate, up=None: torch.ones_like(gate[..., :4]))
    try:
        lowering, x = LoweringPass(), randn(2, 8)
        compiled = torch.compile(
            lambda x: ops.static_quant(ops.silu_and_mul(x), SCALE), backend=PassesOnly(FusionPass(), lowering)
        )
        compiled(x)
        assert lowering.selected_impls == {"silu_and_mul__static_quant": {"silu_and_mul__static_quant": kernel}}
        for block, chosen in (
            (ops.silu_and_mul.set_priority(["native"]), "native"),
            (ir.set_priority([mine, kernel]), mine),
        ):
            with block:
                result = compiled(x)
            assert lowering.selected_impls == {
                "silu_and_mul": {"silu_and_mul": chosen},
                "static_quant": {"static_quant": kernel},
            }
        assert result.float().unique().tolist() == [48]
        assert "would override the priority of silu_and_mul" in str(lowering.report)
    finally:
        del ops.silu_and_mul.impls[mine]


def test_fusion_can_be_turned_off(native):
    config = opir.CompilationConfig(pass_config=opir.PassConfig(enable_fusion=False, enable_noop=False))
    compiled = opir.compile(lambda x: ops.static_quant(ops.silu_and_mul(x), SCALE), config)
    compiled(randn(2, 8))
    assert list(opir.selected_impls(compiled)) == ["silu_and_mul", "static_quant"]


def test_idle_views_go_and_others_stay():
    def model(x):
        y = x.cos()
        idle = y.reshape(-1, 8).view(y.shape)[:, 0:4].transpose(0, 1).transpose(0, 1).to(y.dtype)
        return idle + 1, y.view(-1) + 1, y[:, :3] + 1, y.detach() + 1

    x = randn(5, 4, 8, requires_grad=True)
    torch._dynamo.mark_dynamic(x, 0)
    result, backend = run_passes(model, [NoOpEliminationPass()], x)
    left = [
        getattr(node.target, "__name__", node.target) for node in backend.graph_post_pass.nodes if "call" in node.op
    ]
    assert [name for name in left if name != "add"] == ["cos", "view", "getitem", "detach"]
    assert_identical(result, model(x))


@pytest.mark.slow
def test_the_example_of_a_users_own_activation():
    printed = run_python(ROOT / "examples/own_activation.py")
    provider = "cuda" if DEVICE == "cuda" else "triton"
    assert sum(line.startswith("relu2_and_mul__") and line.split()[1] == provider for line in printed.splitlines()) == 4
    assert f"runs on {provider} and changes no bit" in printed


def test_a_returned_view_stays_another_object_than_its_source():
    def model(x):
        y = x + 1
        return x.view_as(x), y, y.view_as(y), (x * 2).view_as(x)

    x = randn(2, 3)
    (of_input, y, of_result, _), backend = run_passes(model, [NoOpEliminationPass()], x)
    x.t_(), y.t_()
    assert (of_input.shape, of_result.shape, len(backend.report.rewrites)) == ((2, 3), (2, 3), 1)


@pytest.mark.parametrize("shape", [(4, 1), (32,), (4, 32)])
def test_rows_that_a_view_merges_stay_merged_for_an_epilogue_with_operands_of_its_own(shape):
    @ir.register_op(name=unique("scale_by"), role=ir.Rowwise("x", span=1, epilogue=True))
    def scale_by(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        return x * factor

    def model(x, factor):
        return scale_by(ops.rms_norm(x, None, 1e-6).view(4, 32), factor)

    args = randn(4, 4, 8), randn(*shape)
    actual, backend = run_passes(model, [FusionPass()], *args)
    assert_identical(actual, model(*args))
    assert "merges the rows" in str(backend.report)
