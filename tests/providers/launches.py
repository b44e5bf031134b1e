"""The calls that a decode step joins into one launch, for the kernels' tests and the compile test."""

import torch

from opir import ir
from opir.ir import ops
from opir.ir.fused import op_of
from opir.ir.group import Group, Member, Port
from opir.ir.ops.attention import cached_attention
from tests.helpers import outputs


def joined(members, links=(), shared=(), kept=()):
    sources = {slot: Port(*port) for slot, port in links} | dict(shared)

    def member(number, op):
        return Member(
            op, tuple((name, sources[number, name]) for name in op.signature.names if (number, name) in sources)
        )

    return op_of(Group(tuple(map(member, range(len(members)), members)), frozenset(Port(*port) for port in kept)))


def _fan(norm, count, *after):
    links = [((1 + n, "x"), (0, 0)) for n in range(count)]
    links += [((1 + count, name), (1 + n, 0)) for n, name in enumerate(("gate", "up")) if after]
    return joined([norm, *[ops.linear] * count, *after], links)


QKV = joined([ops.linear] * 3, shared=[((1, "x"), (0, "x")), ((2, "x"), (0, "x"))])
GATED = joined(
    [ops.linear, ops.linear, ops.silu_and_mul], [((2, "gate"), (0, 0)), ((2, "up"), (1, 0))], [((1, "x"), (0, "x"))]
)
NORM_QKV = _fan(ops.fused_add_rms_norm, 3)
NORM_GATED = _fan(ops.fused_add_rms_norm, 2, ops.silu_and_mul)
_CHAIN = [((n + 1, "x"), (n, 0)) for n in range(3)]
ADD_NORM_GELU = joined([ops.residual_add, ops.layer_norm, ops.linear, ops.gelu], _CHAIN, kept=[(0, 0)])
ADD_NORM_MATMUL = joined([ops.residual_add, ops.layer_norm, ops.matmul, ops.relu], _CHAIN, kept=[(0, 0)])
MATMULS = joined([ops.matmul] * 2, shared=[((1, "x"), (0, "x"))])


def linear_call(name, rows, depth, width, dtype, device):
    """The op, arguments and keywords. `rows` is the leading shape."""

    def new(*shape, scale=1.0):
        return (torch.randn(*shape, device=device) * scale).to(dtype)

    def weights(*widths):
        return [new(count, depth, scale=depth**-0.5) for count in widths]

    x, norm = new(*rows, depth), (new(*rows, depth), 1 + new(depth, scale=0.1), 1e-5)
    narrow, whole = max(width // 4, 1), -(-width // 8) * 8
    layer_norm = (*norm[:2], new(depth, scale=0.1), 1e-5)

    def k_outer(*widths):
        return [weight.t().contiguous() for weight in weights(*widths)]

    calls = {
        "plain": lambda: (ops.linear, (x, *weights(width)), {}),
        "bias": lambda: (ops.linear, (x, *weights(width), new(width)), {}),
        "residual": lambda: (ir.compose(ops.linear, ops.residual_add), (x, *weights(width), new(*rows, width)), {}),
        "halves": lambda: (
            ir.compose(ops.linear, ops.gelu_and_mul),
            (x, *weights(2 * width)),
            {"bias": new(2 * width)},
        ),
        "qkv": lambda: (QKV, (x, *weights(width, narrow, narrow)), {"linear_1_bias": new(narrow)}),
        "gated": lambda: (GATED, (x, *weights(width, width)), {}),
        "norm": lambda: (ir.compose(ops.rms_norm, ops.linear), (x, *norm[1:], *weights(width)), {}),
        "norm_qkv": lambda: (NORM_QKV, (x, *norm, *weights(width, narrow, narrow)), {}),
        "norm_gated": lambda: (NORM_GATED, (x, *norm, *weights(width, width)), {}),
        "layer_norm_gelu": lambda: (ADD_NORM_GELU, (x, *layer_norm, *weights(width)), {"linear_bias": new(width)}),
        "matmul": lambda: (ops.matmul, (x, *k_outer(whole), new(whole)), {}),
        "matmuls": lambda: (MATMULS, (x, *k_outer(whole, 8 * narrow)), {"matmul_1_bias": new(8 * narrow)}),
        "matmul_halves": lambda: (ir.compose(ops.matmul, ops.silu_and_mul), (x, *k_outer(2 * whole)), {}),
        "layer_norm_matmul": lambda: (ADD_NORM_MATMUL, (x, *layer_norm, *k_outer(whole)), {"matmul_bias": new(whole)}),
    }
    return calls[name]()


def _scaled_fan(before, count, *after):
    """`count` scaled linears on what the ops `before` make: rows, and a scale if the last is `dynamic_quant`."""
    first = len(before)
    links = [((n + 1, "x"), (n, 0)) for n in range(first - 1)]
    links += [((first + n, "x"), (first - 1, 0)) for n in range(count)]
    links += [((first + n, "x_scale"), (first - 1, 1)) for n in range(count) if before[-1] is ops.dynamic_quant]
    links += [((first + count, name), (first + n, 0)) for n, name in enumerate(("gate", "up")) if after]
    return joined([*before, *[ops.scaled_linear] * count, *after], links)


def fp8_call(name, rows, depth, width, device):
    x, residual = torch.randn(2, *rows, depth, device=device).bfloat16()
    norm, bias = (1 + torch.randn(depth, device=device).bfloat16() / 10, 1e-5), torch.randn(width, device=device)
    first, second, third = (
        ops.dynamic_quant.native(torch.randn(width, depth, device=device) / depth**0.5) for _ in "qkv"
    )
    rows8, one = ops.dynamic_quant.native(x), torch.full((1,), 0.01, device=device)
    both = ops.fused_add_rms_norm, ops.dynamic_quant
    return {
        "per_token": (ops.scaled_linear, (*rows8, *first), {"bias": bias.bfloat16()}),
        "per_tensor": (ops.scaled_linear, (rows8[0], one, first[0], one / 50), {"dtype": torch.float16}),
        "halves": (ir.compose(ops.scaled_linear, ops.silu_and_mul), (*rows8, *first), {}),
        "static": (_scaled_fan([ops.static_quant], 1), (x, one, one, *first), {}),
        "quant": (_scaled_fan([ops.dynamic_quant], 1), (x, *first), {}),
        "norm_qkv": (_scaled_fan(both, 3), (x, residual, *norm, *first, *second, *third), {}),
        "norm_gated": (_scaled_fan(both, 2, ops.silu_and_mul), (x, residual, *norm, *first, *second), {}),
    }[name]


FP8_DIRECT = ["per_token", "per_tensor", "halves"]
FP8_STAGED = ["static", "quant", "norm_qkv", "norm_gated"]
DIRECT = ["plain", "bias", "residual", "halves", "qkv", "gated"]
STAGED = ["norm", "norm_qkv", "norm_gated", "layer_norm_gelu"]
K_OUTER = ["matmul", "matmuls", "matmul_halves", "layer_norm_matmul"]

_ROTARY_CACHED = ir.compose(ops.apply_rotary, cached_attention, into=("query", "key"))
_NORMED_CACHED = ir.compose(ir.compose(ops.rms_norm, ops.apply_rotary), cached_attention, into=("query", "key"))
_LATENT_CACHED = ir.compose(ops.rms_norm, _ROTARY_CACHED, into="value")


def attention_call(name, batch, heads, key_heads, size, tokens, dtype, device, position=None, queries=1):
    """The op and its arguments for so many `queries` from `position` on, each of which sees those before it."""

    def new(*shape):
        return torch.randn(*shape, device=device).to(dtype)

    position = tokens // 2 if position is None else position
    query, key, value = (new(batch, queries, count, size).transpose(1, 2) for count in (heads, key_heads, key_heads))
    caches = new(batch, key_heads, tokens, size), new(batch, key_heads, tokens, size)
    index = torch.arange(position, position + queries, device=device)
    mask = {"mask": (torch.arange(tokens, device=device) <= index[:, None]).expand(batch, 1, queries, tokens)}
    angles = 6 * torch.rand(batch, 1, queries, size // 2, device=device).repeat(1, 1, 1, 2)
    turn, norm = (angles.cos().to(dtype), angles.sin().to(dtype)), (1 + new(size) / 10, 1e-6)
    if name == "rotary_latent":
        narrow = [part[..., :64] for part in (query, *turn, key, *turn, caches[0])]
        wide = min(2 * size, 512)
        fresh, latents = new(batch, key_heads, 1, wide), new(batch, key_heads, tokens, wide)
        options = mask | {"value_query": new(batch, 1, heads, wide).transpose(1, 2)}
        return _LATENT_CACHED, (fresh, 1 + new(wide) / 10, 1e-6, *narrow, latents, index), options
    rest = (value, *caches, index)
    # With a soft cap and sinks, and with values of another size than the keys.
    capped = mask | {"softcap": 3.0, "sinks": new(heads) + 2}
    other = size + 8 if size % 16 else size // 2
    others = new(batch, queries, key_heads, other).transpose(1, 2), caches[0], new(batch, key_heads, tokens, other)
    return {
        "plain": (ops.attention, (query, *caches), mask),
        "capped": (ops.attention, (query, *others[1:]), capped),
        "rotary_capped": (_ROTARY_CACHED, (query, *turn, key, *turn, *others, index), capped),
        "rotary": (ir.compose(ops.apply_rotary, ops.attention), (query, *turn, *caches), mask),
        "cached": (cached_attention, (query, key, *rest), mask),
        "rotary_cached": (_ROTARY_CACHED, (query, *turn, key, *turn, *rest), mask),
        "normed_cached": (_NORMED_CACHED, (query, *norm, *turn, key, *norm, *turn, *rest), mask),
    }[name]


ATTENTIONS = ["plain", "rotary", "cached", "rotary_cached", "normed_cached", "capped", "rotary_capped", "rotary_latent"]


def assert_as_exact_as_native(op, actual, args, options):
    """Each output lies as near to float64's as native's does, and no element stands out."""

    def wide(value):
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    exact = op.native(*map(wide, args), **{name: wide(value) for name, value in options.items()})
    for got, native, wanted in zip(*map(outputs, (actual, op.native(*args, **options), exact)), strict=True):
        assert (got.shape, got.dtype) == (native.shape, native.dtype)
        unit = torch.finfo(got.dtype).eps * wanted.abs().max()
        assert (got - wanted).norm() <= 1.25 * (native - wanted).norm() + unit
        assert (got - wanted).abs().max() <= (native - wanted).abs().max() + 2 * unit
