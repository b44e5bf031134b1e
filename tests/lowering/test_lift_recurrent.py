"""Lifting a recurrent layer's step and joining it into one launch, and above all where that must not be done."""

import pytest
import torch
import torch.nn.functional as F

from opir import ir
from opir.ir import ops
from opir.lowering import LaunchFusionPass, WriteForwardingPass
from opir.lowering.nodes import Call
from opir.lowering.views import keeps_order
from tests.helpers import randn, run_passes, run_python
from tests.lowering.test_launches import all_passes, launches
from tests.lowering.test_patterns import declare, forget_new_patterns, lifted  # noqa: F401

pytestmark = pytest.mark.usefixtures("cuda_or_stand_in")
CONVOLUTION, RULE, NORM = "causal_conv1d_update", "gated_delta_rule", "gated_rms_norm"


def floats(*shapes):
    return [randn(*shape, dtype=torch.float32) / 2 for shape in shapes]


def rewritten(function, args, share=lambda args: args, **options):
    """The launches and the near misses, once the results and the arguments have been found to be eager's."""
    ours, theirs = (share([arg.clone() for arg in args]) for _ in range(2))
    actual, backend = run_passes(function, [WriteForwardingPass(), *all_passes()], *ours, **options)
    torch.testing.assert_close((actual, ours), (function(*theirs), theirs))
    return launches(backend.report), "\n".join(note.detail for note in backend.report.near_misses), backend


def copies(backend):
    return str(backend.graph_post_pass).count("target=copy_")


# The convolution


def convolution(x, state, weight, bias=None, *, between=lambda: None, kept=None, taken=None, **options):
    window = torch.cat([state, x], -1)
    state.copy_(window[:, :, kept or slice(-state.shape[-1], None)])
    seen = between()
    y = F.conv1d(window, weight, bias, groups=x.shape[1], **options)[:, :, taken or slice(-x.shape[-1], None)]
    return F.silu(y), seen


def convolution_inputs(tokens=1, remembered=4, weight=(8, 1, 4)):
    return floats((3, 8, tokens), (3, 8, remembered), weight)


@pytest.mark.parametrize(("remembered", "dynamic"), [(3, False), (4, True)])
def test_the_convolution_updates_its_state_in_place(remembered, dynamic):
    args = [*convolution_inputs(remembered=remembered), *floats((8,))]
    found, _, backend = rewritten(convolution, args, dynamic=dynamic)
    assert (found, copies(backend)) == ({CONVOLUTION: 1}, 0)
    assert "silu" not in str(backend.graph_post_pass) and not backend.report.near_misses


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"tokens": 2}, {}),
        ({"tokens": 2}, {"taken": slice(-1, None)}),
        ({"weight": (16, 1, 4)}, {}),
        ({}, {"taken": slice(1)}),
        ({}, {"kept": slice(4)}),
        ({}, {"padding": 1}),
        ({}, {"stride": 2}),
        ({"weight": (8, 1, 2)}, {"dilation": 2}),
    ],
    ids=str,
)
def test_another_convolution_stays(sizes, options):
    assert not rewritten(lambda *args: convolution(*args, **options), convolution_inputs(**sizes))[0]


def test_a_window_with_the_new_token_first_stays():
    def model(x, state, weight):
        window = torch.cat([x, state], -1)
        state.copy_(window[:, :, -4:])
        return F.silu(F.conv1d(window, weight, groups=8)[:, :, -1:])

    assert not rewritten(model, convolution_inputs())[0]


@pytest.mark.parametrize(
    "use",
    [lambda state, view: state + 0, lambda state, view: view + 0, lambda state, view: view.mul_(2).sum()],
    ids=["read", "read through an older view", "written"],
)
def test_a_state_that_is_used_between_its_store_and_the_convolution(use):
    def model(x, state, weight):
        view = state[0]
        return convolution(x, state, weight, between=lambda: use(state, view))

    found, misses, _ = rewritten(model, convolution_inputs())
    assert (found, "part-way" in misses) == ({}, True)


def test_a_weight_that_lies_in_the_state_is_read_after_the_store():
    found, misses, _ = rewritten(lambda x, state: convolution(x, state, state[0, :, None]), convolution_inputs()[:2])
    assert (found, "part-way" in misses) == ({}, True)


def test_a_token_that_lies_in_the_state_is_not_updated_in_place():
    found, _, backend = rewritten(convolution, convolution_inputs(), lambda args: [args[1][..., :1], *args[1:]])
    assert (found, copies(backend)) == ({CONVOLUTION: 1}, 1)


def test_a_store_into_another_tensor_leaves_the_state():
    def model(x, state, weight, other):
        window = torch.cat([state, x], -1)
        other.copy_(window[:, :, -4:])
        return F.silu(F.conv1d(window, weight, groups=8)[:, :, -1:])

    found, _, backend = rewritten(model, [*convolution_inputs(), *floats((3, 8, 4))])
    assert (found, copies(backend)) == ({CONVOLUTION: 1}, 1)


def test_a_store_after_the_convolution_stays_with_it():
    def model(x, state, weight):
        window = torch.cat([state, x], -1)
        y = F.silu(F.conv1d(window, weight, groups=8)[:, :, -1:])
        state.copy_(window[:, :, -4:])
        return y

    found, misses, _ = rewritten(model, convolution_inputs())
    assert (found, "strides" in misses) == ({}, True)


@pytest.mark.parametrize(
    ("use", "is_lifted"),
    [
        (lambda y, x: (x * y).view(-1), True),
        (lambda y, x: y, False),
        (lambda y, x: y.mul_(x), False),
        (lambda y, x: y.as_strided((3,), (2,)) * 2, False),
    ],
    ids=["multiplied", "returned", "written", "read by its strides"],
)
def test_a_result_with_gaps_is_lifted_where_only_arithmetic_reads_it(use, is_lifted):
    def model(x, state, weight):
        window = torch.cat([state, x], -1)
        state.copy_(window[:, :, -4:])
        return use(F.conv1d(window, weight, groups=8)[:, :, -1:], x)

    assert rewritten(model, convolution_inputs())[0] == ({CONVOLUTION: 1} if is_lifted else {})


def test_two_steps_on_one_state():
    def model(x, state, weight):
        return convolution(convolution(x, state, weight)[0], state, weight)

    assert rewritten(model, convolution_inputs())[0] == {CONVOLUTION: 2}


def test_a_convolution_that_needs_a_gradient_stays():
    def model(x, state, weight):
        return convolution(x, state, weight.mul(1))[0]

    x, state, weight = convolution_inputs()
    found, misses, _ = rewritten(model, [x, state, weight.requires_grad_()])
    assert (found, "a gradient is needed" in misses) == ({}, True)


# The delta rule


def rule(query, key, value, g, beta, state, *, epsilon=1e-6, power=0.5, stale=False, first=0, heads=lambda x: x):
    query, key, value, beta, g = (x.transpose(1, 2).float() for x in (heads(query), heads(key), value, beta, g))
    query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + epsilon) for x in (query, key))
    query, new, out = query / query.shape[-1] ** power, state, torch.zeros_like(value)
    for i in range(first, value.shape[2]):
        q, k = query[:, :, i].unsqueeze(-1), key[:, :, i].unsqueeze(-1)
        decayed = new * g[:, :, i].exp()[..., None, None]
        delta = (value[:, :, i] - ((new if stale else decayed) * k).sum(-2)) * beta[:, :, i].unsqueeze(-1)
        new = decayed + k * delta.unsqueeze(-2)
        out[:, :, i] = (new * q).sum(-2)
    state.copy_(new)
    return out.transpose(1, 2)


def rule_inputs(tokens=1, key_heads=4, gates=4):
    keys, by_head = (3, tokens, key_heads, 8), (3, tokens, gates)
    return floats(keys, keys, (3, tokens, 4, 8), by_head, by_head, (3, 4, 8, 8))


@pytest.mark.parametrize(("key_heads", "heads"), [(4, lambda x: x), (2, lambda x: x.repeat_interleave(2, dim=2))])
def test_the_rule_updates_its_state_in_place(key_heads, heads):
    found, _, backend = rewritten(lambda *args: rule(*args, heads=heads), rule_inputs(key_heads=key_heads))
    assert (found, copies(backend)) == ({RULE: 1}, 0)
    assert "repeat_interleave" not in str(backend.graph_post_pass)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"tokens": 2}, {}),
        ({"tokens": 2}, {"first": 1}),
        ({"gates": 1}, {}),
        ({}, {"epsilon": 1e-2}),
        ({}, {"power": 1.0}),
        ({}, {"stale": True}),
    ],
    ids=str,
)
def test_another_recurrence_stays(sizes, options):
    assert not rewritten(lambda *args: rule(*args, **options), rule_inputs(**sizes))[0]


def test_a_value_with_no_dimension_for_the_tokens_stays():
    def model(query, key, value, g, beta, state):
        query, key, value, beta, g = (x.transpose(1, 2) for x in (query, key, value, beta, g))
        query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (query, key))
        q, k, v, beta, g = (x[:, :, 0] for x in (query / 8**0.5, key, value, beta, g))
        decayed = state * g.exp()[..., None, None]
        delta = (v - (decayed * k.unsqueeze(-1)).sum(-2)) * beta.unsqueeze(-1)
        new = decayed + k.unsqueeze(-1) * delta.unsqueeze(-2)
        return (new * q.unsqueeze(-1)).sum(-2).unsqueeze(2).transpose(1, 2), new

    query, key, value, *rest = (x[:1] for x in rule_inputs())
    assert rewritten(model, [query, key, value, *rest])[0] == {RULE: 1}
    assert not rewritten(model, [query, key, value[:, 0], *rest], dynamic=False)[0]


def test_key_heads_that_are_tiled_are_not_taken_for_shared_ones():
    found, _, backend = rewritten(lambda *args: rule(*args, heads=lambda x: x.repeat(1, 1, 2, 1)), rule_inputs(1, 2))
    assert (found, "repeat" in str(backend.graph_post_pass)) == ({RULE: 1}, True)


@pytest.mark.parametrize(("order", "is_joined"), [((0, 1, 2), True), ((1, 0, 2), False), ((2, 1, 0), False)])
def test_the_parts_of_one_projection_are_joined_only_in_the_ops_order(order, is_joined):
    def model(joined, *rest):
        parts = torch.split(joined, [32, 32, 32], dim=-1)
        return rule(*(parts[n].reshape(3, 1, -1, 8) for n in order), *rest)

    found, _, backend = rewritten(model, [*floats((3, 1, 96)), *rule_inputs()[3:]])
    assert (found, "split" not in str(backend.graph_post_pass)) == ({RULE: 1}, is_joined)


@pytest.mark.parametrize(("options", "is_taken_in"), [({}, True), ({"beta": 2}, False), ({"threshold": 0.1}, False)])
def test_only_the_usual_softplus_is_taken_into_the_op(options, is_taken_in):
    def model(query, key, value, a, b, state, a_log, dt_bias):
        g = -a_log.float().exp() * F.softplus(a.float() + dt_bias, **options)
        return rule(query, key, value, g, b.sigmoid(), state)

    found, _, backend = rewritten(model, [*rule_inputs(), *floats((4,), (4,))])
    assert (found, "softplus" not in str(backend.graph_post_pass)) == ({RULE: 1}, is_taken_in)


def test_a_rule_that_needs_a_gradient_stays():
    def model(query, *rest):
        return rule(query.mul(1), *rest)

    query, *rest = rule_inputs()
    assert not rewritten(model, [query.requires_grad_(), *rest])[0]


def test_a_pattern_that_does_not_fit_its_arguments_logs_nothing(caplog):
    """In fp32 no cast marks where the gate begins, so the norm is also tried on the gate's earlier shape."""

    def model(x, gate, weight):
        return ops.gated_rms_norm.native(x.reshape(12, 8), gate.reshape(12, 8), weight, 1e-6)

    logger = torch._subclasses.fake_tensor.log
    logger.addHandler(caplog.handler)
    try:
        assert rewritten(model, floats((3, 4, 8), (3, 32), (8,)))[0] == {NORM: 1}
    finally:
        logger.removeHandler(caplog.handler)
    assert not caplog.records


# The gated norm


def test_a_users_gated_norm_that_calls_rms_norm_is_still_found():
    def own(x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        return (ops.rms_norm(x, weight, epsilon) * F.silu(gate.float())).to(x.dtype)

    def model(*args):
        return ops.gated_rms_norm.native(*args, 1e-6)

    args = randn(3, 8), randn(3, 8), randn(8)
    assert lifted(model, *args).op_count(ops.gated_rms_norm) == 1
    op = declare(own)
    assert lifted(model, *args).op_count(op) == 1


@pytest.mark.slow
def test_a_users_op_of_its_name_and_spelling_is_lifted_in_its_place():
    code = """
        import torch
        from opir import ir
        from opir.lowering import LiftPass
        from tests.helpers import randn, run_passes

        op = ir.register_op(lift=True)(ir.ops.gated_rms_norm.native)
        backend = run_passes(op.native, [LiftPass()], randn(3, 8), randn(3, 8), randn(8), 1e-6)[1]
        print(*(note.detail for note in backend.report.rewrites))
    """
    assert run_python(code).split() == [NORM]


# One launch


def layer(x, window, weight, g, beta, state, gate, gain, *, between=lambda *_: None, view=lambda y: y):
    mixed = ops.causal_conv1d_update.inplace(x, window, weight, silu=True)[0]
    seen = between(mixed, window, state)
    y = ops.gated_delta_rule.inplace(mixed, None, None, g, beta, state)[0]
    return ops.gated_rms_norm(view(y), view(gate), gain, 1e-6), seen


def layer_inputs(batch=4):
    by_head = (batch, 4)
    return floats((batch, 96), (batch, 96, 4), (96, 4), by_head, by_head, (*by_head, 8, 8), (*by_head, 8), (8,))


def test_the_three_are_one_launch_that_updates_both_states():
    found, _, backend = rewritten(layer, layer_inputs())
    assert (found, copies(backend)) == ({f"{CONVOLUTION} {RULE} {NORM} chain": 1}, 0)


@pytest.mark.parametrize(
    "between",
    [
        lambda mixed, window, state: mixed + 0,
        lambda mixed, window, state: mixed.mul_(2).sum(),
        lambda mixed, window, state: window + 0,
        lambda mixed, window, state: window.zero_().sum(),
        lambda mixed, window, state: state.mul_(2).sum(),
    ],
    ids=["its output is read", "or written", "its state is read", "or written", "the next state is written"],
)
def test_the_convolution_stays_apart_if(between):
    assert rewritten(lambda *args: layer(*args, between=between), layer_inputs())[0] == {
        CONVOLUTION: 1,
        f"{RULE} {NORM}": 1,
    }


def test_gates_that_are_read_from_the_convolutions_new_state():
    def model(x, window, weight, g, *rest):
        return layer(x, window, weight, window[:, :4, -1], *rest)

    assert rewritten(model, layer_inputs())[0] == {CONVOLUTION: 1, f"{RULE} {NORM}": 1}


def test_a_gate_that_is_read_from_the_rules_new_state():
    def model(*args):
        return layer(*args[:6], args[5][:, :, 0], args[7])

    assert rewritten(model, layer_inputs())[0] == {f"{CONVOLUTION} {RULE}": 1, NORM: 1}


def test_a_transposition_that_keeps_the_shape_still_keeps_the_norm_apart():
    found = rewritten(lambda *args: layer(*args, view=lambda y: y.transpose(0, 1)), layer_inputs())[0]
    assert found == {f"{CONVOLUTION} {RULE}": 1, NORM: 1}


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_tensor_that_a_stage_shares_with_the_rule_counts_for_the_alignment(is_shared):
    """The skeleton reads `value` an element at a time, and the stage reads it in vectors."""

    def model(query, key, value, g, beta, state, other):
        y = ops.gated_delta_rule(query, key, value, g, beta, state)[0]
        return ops.residual_add(y, value if is_shared else other)

    args = floats(*[(3, 4, 8)] * 3, (3, 4), (3, 4), (3, 4, 8, 8), (3, 4, 8))
    backend = run_passes(model, [LaunchFusionPass()], *args)[1]
    (call,) = filter(None, map(Call.of, backend.graph_post_pass.nodes))
    plan = call.op.impls["cuda"].kernels.plan(call.values())
    (load,) = plan.program.part.loads
    assert (load.pointer == plan.program.heads[2].pointer, load.vector) == (is_shared, 8)
    assert 0 < plan.narrow <= load.pointer


def test_which_transpositions_keep_the_order():
    def model(x):
        return x.transpose(1, 2), x.permute(1, 0, 2), x.transpose(0, 2), x.permute(2, 1, 0), x.view(-1)

    graph = run_passes(model, [], randn(3, 1, 3))[1].graph_post_pass
    assert [keeps_order(view) for view in graph.output_node().args[0]] == [True, True, False, False, True]


def test_a_state_in_16_bits_is_left_to_native():
    args = layer_inputs()
    with ir.set_priority(["cuda", "native"]):
        found, _, backend = rewritten(layer, [*args[:5], args[5].bfloat16(), *args[6:]])
    assert (found, "a state in float32" in str(backend.report)) == ({CONVOLUTION: 1, NORM: 1}, True)
