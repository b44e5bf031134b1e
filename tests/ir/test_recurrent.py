"""What the recurrent ops compute, and what they refuse."""

import inspect
import math

import pytest
import torch
from transformers.models.qwen3_next import modeling_qwen3_next as reference

from opir.errors import ArgumentError
from opir.ir import ops
from tests.helpers import DEVICE, assert_agrees, assert_identical, randn

F32 = torch.float32
every_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, F32])


def tensor(values):
    return torch.tensor(values, dtype=F32, device=DEVICE)


def test_the_convolution_by_hand(provider):
    x, state = tensor([[4, -1]]), tensor([[[1, 2, 3], [5, 6, 7]]])
    weight, bias = tensor([[100, 10, 1], [0, 1, 7]]), tensor([0.5, 1])
    y, new = ops.causal_conv1d_update(x, state, weight, bias)
    assert (y.tolist(), new.tolist()) == ([[234.5, 1]], [[[2, 3, 4], [6, 7, -1]]])
    assert state.tolist() == [[[1, 2, 3], [5, 6, 7]]]
    y, shorter = ops.causal_conv1d_update(x, state[..., 1:], weight, bias, silu=True)
    assert (y[0].tolist(), shorter.tolist()) == (pytest.approx([234.5, 1 / (1 + math.exp(-1))]), [[[3, 4], [7, -1]]])


def test_the_delta_rule_by_hand(provider):
    """Halved, the state has rows of 1 and 2. The key recalls 2, so it learns half of 10 - 2."""
    state = tensor([2, 4]).view(1, 1, 2, 1).repeat(1, 1, 1, 8)
    query, key, value = tensor([[[3, 4]]]), tensor([[[0, 1]]]), torch.full((1, 1, 8), 10.0, device=DEVICE)
    g, beta = tensor([[math.log(0.5)]]), tensor([[0.5]])

    def step(*args, **options):
        y, new = ops.gated_delta_rule(*args, **options)
        return [y.unique().item(), *new.unique(dim=-1).flatten().tolist()]

    assert step(query, key, value, g, beta, state, 1.0, normalize=False) == pytest.approx([27, 1, 6])
    assert step(query, 7 * key, value, g, beta, state) == pytest.approx([27 / 5 / math.sqrt(2), 1, 6])
    # The softplus of 0 is log 2, and the sigmoid of 0 is a half.
    raw = {"a_log": tensor([0]), "dt_bias": tensor([-3]), "sigmoid_beta": True}
    joined = torch.cat([query, key, value], -1)[0]
    assert step(joined, None, None, tensor([[3]]), 0 * beta, state, 5.0, **raw) == pytest.approx([27, 1, 6])


def test_the_gated_norm_by_hand(provider):
    y = ops.gated_rms_norm(tensor([[1, -7]]), tensor([[30, math.log(3)]]), tensor([2, 10]), 0.0)
    assert y[0].tolist() == pytest.approx([12, -14 * 0.75 * math.log(3)])


@every_dtype
@pytest.mark.parametrize("activation", [None, "silu"])
def test_the_convolution_is_transformers_own(provider, dtype, activation):
    _, state, weight, bias, _ = ops.causal_conv1d_update.generate_inputs(3, 24, dtype, DEVICE)
    theirs = state.clone()
    for x in randn(5, 3, 24, dtype=dtype):
        wanted = inspect.unwrap(reference.causal_conv1d_update)(x[..., None], theirs, weight, bias, activation)
        y, same = ops.causal_conv1d_update.inplace(x, state, weight, bias, silu=bool(activation))
        assert_agrees(ops.causal_conv1d_update, y, wanted[..., 0])
        assert same is state
        assert_identical(state, theirs)


@every_dtype
@pytest.mark.parametrize(("key_heads", "normalize"), [(6, False), (2, True)])
def test_steps_of_the_delta_rule_are_transformers_own_sequence(provider, dtype, key_heads, normalize):
    (query, key), value = randn(2, 3, 5, key_heads, 12, dtype=dtype) / 4, randn(3, 5, 6, 16, dtype=dtype)
    g, beta = -randn(3, 5, 6, dtype=F32).abs(), randn(3, 5, 6, dtype=dtype).sigmoid()
    state = randn(3, 6, 12, 16, dtype=F32)
    wanted = inspect.unwrap(reference.torch_recurrent_gated_delta_rule)(
        *(x.repeat_interleave(6 // key_heads, 2) for x in (query, key)),
        *(value, g, beta),
        initial_state=state.clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=normalize,
    )
    tokens = zip(*(x.unbind(1) for x in (query, key, value, g, beta)), strict=True)
    steps = [ops.gated_delta_rule.inplace(*token, state, normalize=normalize)[0] for token in tokens]
    assert_agrees(ops.gated_delta_rule, (torch.stack(steps, 1), state), wanted)


@every_dtype
@torch.no_grad()
def test_the_gated_norm_is_transformers_own(native, dtype):
    norm = reference.Qwen3NextRMSNormGated(24, eps=0.1).to(DEVICE, dtype)
    (x, gate), weight = randn(2, 5, 24, dtype=dtype), norm.weight.normal_()
    assert_identical(ops.gated_rms_norm(x, gate, weight, 0.1), norm(x, gate))


def test_the_gradients_of_the_delta_rule(native):
    args = [x.double().requires_grad_() for x in ops.gated_delta_rule.generate_inputs(1, 2, F32, DEVICE)]
    assert torch.autograd.gradcheck(ops.gated_delta_rule, args, fast_mode=True)


CONVOLUTION, RULE, NORM = ops.causal_conv1d_update, ops.gated_delta_rule, ops.gated_rms_norm


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (CONVOLUTION, {"x": (3, 8, 1)}, r"x has shape \(3, 8, 1\).*which is \(3, 8\)"),
        (CONVOLUTION, {"state": (3, 8, 2)}, "at least taps - 1"),
        (CONVOLUTION, {"weight": (8, 1, 4)}, r"Pass weight as \(channels, taps\)"),
        (CONVOLUTION, {"weight": (8, 0)}, "at least one tap"),
        (CONVOLUTION, {"weight": (1, 4)}, r"weight has shape \(1, 4\)"),
        (CONVOLUTION, {"bias": (1,)}, "a value for each channel"),
        (CONVOLUTION, {"state": F32}, "x is torch.bfloat16, state is torch.float32"),
        (RULE, {"key": None}, "only one of key and value"),
        (RULE, {"a_log": (4,)}, "only one of a_log and dt_bias"),
        (RULE, {"a_log": (4,), "dt_bias": (1,)}, "dt_bias has shape.*a value for each head"),
        (RULE, {"query": (3, 3, 16), "key": (3, 3, 16)}, "divides its 4 heads"),
        (RULE, {"query": (3, 1, 2, 16)}, r"Pass query as \(batch, key heads, key size\)"),
        (RULE, {"query": (3, 2 * 32 + 33), "key": None, "value": None}, "channels of query, key and value"),
        (RULE, {"query": (3, 32), "key": None, "value": None}, "channels of query, key and value"),
        (RULE, {"key": (3, 4, 16)}, "the shape of query"),
        (RULE, {"value": (3, 2, 8)}, r"value has shape.*\(3, 4, 8\)"),
        (RULE, {"value": F32}, "Cast them to one dtype"),
        (RULE, {"g": (3, 1)}, "g has shape"),
        (RULE, {"beta": (4,)}, "beta has shape"),
        (RULE, {"state": (3, 4, 128)}, r"Pass \(batch, heads, key size, value size\)"),
        (RULE, {"state": torch.int32}, "state is torch.int32"),
        (NORM, {"gate": (1, 8)}, "nothing is broadcast"),
        (NORM, {"weight": (4,)}, "weight"),
    ],
)
def test_an_error_says_what_to_pass(op, changes, message):
    given = dict(zip(op.signature.names, op.generate_inputs(3, 8, torch.bfloat16, DEVICE), strict=False))
    for name, change in changes.items():
        given[name] = given[name].to(change) if isinstance(change, torch.dtype) else change and randn(*change)
    with pytest.raises(ArgumentError, match=f"{op.name}: .*{message}"):
        op(**given)


def test_a_state_that_the_batch_shares_is_not_updated_in_place(provider):
    *given, state = RULE.generate_inputs(3, 8, F32, DEVICE)
    before = state.clone()
    with pytest.raises(ArgumentError, match="twice"):
        RULE.inplace(*given, state[:1].expand_as(state))
    assert_identical(state, before)


def test_a_token_that_lies_in_its_own_state(provider):
    _, state, *rest = CONVOLUTION.generate_inputs(3, 8, F32, DEVICE)
    expected = CONVOLUTION(state[..., 0].clone(), state, *rest)
    assert_identical(CONVOLUTION.inplace(state[..., 0], state, *rest), expected)
