"""Each op in float64, as the interval that its documented roundings allow. Nothing here calls an op's native.

A fixed tolerance cannot follow magnitudes up to a dtype's largest: sums cancel, fp32 overflows, and a quantisation
magnifies the last bit. An interval does, and is a single number wherever the op's arithmetic is exact.
"""

import math

import attrs
import torch
from torch.utils._pytree import tree_map_only

from tests.helpers import outputs

F32, FP8 = torch.float32, torch.float8_e4m3fn
SUM = 2.0**-19
"""The error of an fp32 sum in any order, over the sum of its terms' magnitudes."""
LIBRARY_SUM = 2.0**-7
"""What cuBLAS may add by keeping partial sums in fewer bits, over the size of such a sum."""
FUNCTION = 2.0**-20
"""The relative error of a few fp32 steps, or of an approximate fp32 function."""


@attrs.frozen
class Bounds:
    """Where `low` or `high` is NaN, as after infinity times zero, any value is allowed."""

    low: torch.Tensor
    high: torch.Tensor
    dtype: torch.dtype = F32

    @classmethod
    def of(cls, value):
        if isinstance(value, Bounds):
            return value
        if not torch.is_tensor(value):
            return cls(*[torch.tensor(value, dtype=F32).double()] * 2)
        return cls(value.double(), value.double(), value.dtype)

    def each(self, function):
        """For a function that never falls, or only moves elements."""
        return Bounds(function(self.low), function(self.high), self.dtype)

    def __getitem__(self, index):
        return self.each(lambda end: end[index])

    def __neg__(self):
        return Bounds(-self.high, -self.low, self.dtype)

    def __add__(self, other):
        other = Bounds.of(other)
        return Bounds(self.low + other.low, self.high + other.high)

    def __sub__(self, other):
        return self + -Bounds.of(other)

    def __mul__(self, other):
        return self._corners(Bounds.of(other), torch.mul)

    def __truediv__(self, other):
        return self._corners(Bounds.of(other), torch.div)

    def _corners(self, other, combine):
        corners = torch.stack([combine(a, b) for a in (self.low, self.high) for b in (other.low, other.high)])
        return Bounds(corners.amin(0), corners.amax(0))

    @property
    def shape(self):
        return self.low.shape

    @property
    def size(self):
        return torch.maximum(self.low.abs(), self.high.abs())

    def to(self, dtype):
        if dtype == torch.int8:
            rounded = self.each(lambda end: end.float().round().clamp(-128, 127).double())
        else:
            largest = 448 if dtype == FP8 else math.inf
            rounded = self.each(lambda end: end.float().clamp(-largest, largest).to(dtype).double())
        return attrs.evolve(rounded, dtype=dtype)

    def give_or_take(self, error):
        error = torch.where((self.low == self.high) & self.low.isinf() & ~error.isnan(), 0, error)
        return Bounds(self.low - error, self.high + error)

    def roughly(self):
        return self.give_or_take(FUNCTION * self.size).to(F32)

    def maybe(self, dtype):
        """Rounded or not."""
        return self.either(self.to(dtype))

    def either(self, other):
        return Bounds(torch.minimum(self.low, other.low), torch.maximum(self.high, other.high))


def _cat(parts):
    return Bounds(*(torch.cat([getattr(part, end) for part in parts], -1) for end in ("low", "high")), parts[0].dtype)


def _summed(total, magnitudes):
    """If the magnitudes overflow fp32, the order decides whether the sum does."""
    return total.give_or_take(torch.where(magnitudes < 3.4e38, SUM * magnitudes, torch.nan)).to(F32)


def _mean(terms):
    return (
        _summed(terms.each(lambda end: end.sum(-1, keepdim=True)), terms.size.sum(-1, keepdim=True)) / terms.shape[-1]
    )


def _inverse_rms(x, epsilon):
    # Squares never cancel, so their sum overflows in any order or in none.
    squares = (x * x).each(lambda end: end.clamp(min=0).sum(-1, keepdim=True))
    variance = squares.give_or_take(SUM * squares.size).to(F32) / x.shape[-1] + epsilon
    return Bounds(variance.high.rsqrt(), variance.low.rsqrt()).roughly()


def _factor(weight, offset, in_fp32):
    return (weight + offset).to(F32 if in_fp32 else weight.dtype)


def rms_norm(x, weight, epsilon, variance_size, offset, in_fp32):
    normed = (x * _inverse_rms(x[..., :variance_size], epsilon)).to(F32)
    if weight is None:
        return normed.to(x.dtype)
    return ((normed if in_fp32 else normed.to(x.dtype)) * _factor(weight, offset, in_fp32)).to(x.dtype)


def layer_norm(x, weight, bias, epsilon, in_fp32):
    centred = (x - _mean(x).roughly()).roughly()
    # Whether squares that overflow give zeros or NaN depends on how the variance is summed.
    overflows = Bounds.of(torch.where(4 * (x.size**2).sum(-1, keepdim=True) < 3.4e38, 0.0, torch.nan))
    inverse = _inverse_rms(centred, epsilon)
    # PyTorch scales the row and its mean apart, and subtracts afterwards.
    normed = (centred * inverse + overflows).give_or_take(FUNCTION * x.size * inverse.size).roughly()
    if not in_fp32:
        normed = normed.to(x.dtype)
    product = normed if weight is None else normed * weight
    if weight is not None:
        normed = product.to(F32 if in_fp32 else torch.promote_types(x.dtype, weight.dtype))
    if bias is None:
        return normed.to(x.dtype)
    apart = (normed + bias).roughly()
    # A fused multiply-add does not round its product, so the bias can undo an overflow.
    fused = (product + bias).roughly() if in_fp32 else apart
    return apart.either(fused).to(x.dtype)


def scaled_add(x, other, scale):
    return (x + (other * scale).to(other.dtype)).to(x.dtype)


def residual_add(x, residual):
    return (x + residual).to(x.dtype)


def fused_add_rms_norm(x, residual, *rest):
    return rms_norm(residual_add(x, residual), *rest), residual_add(x, residual)


def rms_norm_backward(x, grad, weight, epsilon, residual_grad, terms, offset, in_fp32):
    scale = _inverse_rms(x, epsilon)
    normed, by_normed = (x * scale).to(F32), grad if weight is None else (grad * _factor(weight, offset, in_fp32))
    by_normed = by_normed.to(F32)
    by_x = ((by_normed - (normed * _mean(by_normed * normed)).roughly()).to(F32) * scale).to(F32)
    by_x = (by_x if residual_grad is None else by_x + residual_grad).to(x.dtype)
    if weight is None or not terms:
        return by_x, None
    shares = grad * (normed if in_fp32 else normed.to(x.dtype))
    return by_x, shares.to(F32 if in_fp32 or weight.dtype != x.dtype else x.dtype)


def _share(gate, kind):
    """An activation is `gate * share`. This is the share, and its derivative."""
    if kind == "silu":
        share = gate.each(torch.sigmoid)
        # An exponential magnifies its argument's error, and ends where fp32's normal numbers do.
        share = share.give_or_take(
            FUNCTION * share.size * (1 + gate.size.clamp(max=90) / 4) + 2.0**-126 * (gate.size < 200)
        )
        return share, share * (-share + 1).give_or_take(FUNCTION * (gate.size < 200))
    # GELU's share is 1 plus a function near -1, so its error is not relative. Past 15 its tail is 0 in fp32.
    error = FUNCTION / 4 * (gate.size < 15)
    if kind == "none":
        density = (-(gate * gate)).each(lambda end: (end / 2).exp() / math.sqrt(2 * math.pi))
        return gate.each(torch.special.ndtr).give_or_take(error), density.roughly().give_or_take(error)
    near, factor = gate.each(lambda end: end.clamp(-20, 20)), math.sqrt(8 / math.pi)
    share = near.each(lambda g: torch.sigmoid(factor * (g + 0.044715 * g**3))).give_or_take(error)
    return share, share * (-share + 1) * (near * near * (3 * 0.044715) + 1) * factor


def gelu(x, kind):
    return (x * _share(x, kind)[0]).roughly().to(x.dtype)


def silu(x):
    return gelu(x, "silu")


def relu(x):
    return x.each(torch.relu)


def gated_rms_norm(x, gate, weight, epsilon):
    normed = rms_norm(x, None, epsilon, None, 0.0, False)
    weighted = (normed * weight).to(torch.promote_types(x.dtype, weight.dtype))
    return (weighted * silu(gate.to(F32))).to(x.dtype)


def squared_relu(x):
    return (relu(x) * relu(x)).to(x.dtype)


def gelu_and_mul(gate, up, kind):
    if up is None:
        gate, up = gate[..., : gate.shape[-1] // 2], gate[..., gate.shape[-1] // 2 :]
    return (gelu(gate, kind) * up).to(gate.dtype)


def silu_and_mul(gate, up):
    return gelu_and_mul(gate, up, "silu")


def clamped_silu_and_mul(gate, up, alpha, limit):
    if up is None:
        gate, up = gate[..., : gate.shape[-1] // 2], gate[..., gate.shape[-1] // 2 :]
    dtype = gate.dtype
    gate, up = gate.each(lambda end: end.clamp(max=limit)).to(dtype), up.each(lambda end: end.clamp(-limit, limit))
    share = _share((gate * alpha).to(dtype), "silu")[0].to(dtype)
    return ((up.to(dtype) + 1).to(dtype) * (gate * share).to(dtype)).to(dtype)


def gelu_and_mul_backward(gate, up, grad, kind):
    share, slope = _share(gate, kind)
    by_gate = (grad * up).to(F32) * (share + (gate * slope).roughly()).roughly()
    return by_gate.to(gate.dtype), (grad * (gate * share).roughly()).to(gate.dtype)


def silu_and_mul_backward(*args):
    return gelu_and_mul_backward(*args, "silu")


def static_quant(x, scale, dtype):
    return (x / scale.each(lambda end: end.reshape(()))).to(dtype)


def dynamic_quant(x, dtype, group_size, scale_ub):
    groups = x.each(lambda end: end.unflatten(-1, (-1, group_size or end.shape[-1])))
    least = torch.maximum(groups.low, -groups.high).clamp(min=0)
    cap = torch.finfo(F32).max if scale_ub is None else scale_ub.low.item()
    largest = Bounds(least, groups.size).each(lambda end: end.amax(-1).clamp(max=cap))
    scale = (largest / (448 if dtype == FP8 else 127)).to(F32).each(lambda end: end.clamp(min=2.0**-60))
    return (groups / scale[..., None]).to(dtype).each(lambda end: end.flatten(-2)), scale


def _partners(x, is_neox):
    half = x.shape[-1] // 2
    column = torch.arange(2 * half, device=x.low.device)
    partner, first = ((column + half) % (2 * half), column < half) if is_neox else (column ^ 1, column % 2 == 0)
    return x[..., partner] * (1.0 - 2 * first)


def _turned(x, cos, sin, is_neox, products):
    turning, passing = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    turned = (turning * cos).to(products) + (_partners(turning, is_neox) * sin).to(products)
    return _cat([turned.to(x.dtype), passing])


def apply_rotary(x, cos, sin, is_neox):
    return _turned(x, cos, sin, is_neox, torch.promote_types(x.dtype, cos.dtype))


def apply_rotary_backward(grad, cos, sin, is_neox):
    products, size = torch.promote_types(grad.dtype, cos.dtype), cos.shape[-1]
    turning = grad[..., :size]
    turned = (turning * cos).to(products) - _partners((turning * sin).to(products), is_neox)
    return _cat([turned.to(grad.dtype), grad[..., size:]])


def rotary_embedding(positions, query, key, head_size, table, is_neox):
    half = table.shape[-1] // 2
    column = torch.arange(2 * half, device=positions.device)
    angle, at = column % half if is_neox else column // 2, positions.long().clamp(0, table.shape[0] - 1)
    rows = (table[at] + torch.where(at == positions, 0.0, torch.nan)[..., None])[..., None, :]

    def turn(x):
        heads = x.each(lambda end: end.reshape(*positions.shape, -1, head_size))
        return _turned(heads, rows[..., angle], rows[..., half + angle], is_neox, F32).each(
            lambda end: end.reshape(x.shape)
        )

    return turn(query), key and turn(key)


def _product(a, b, library=False):
    """`a @ b`, from their centres and radii."""
    (a_mid, a_radius), (b_mid, b_radius) = (((x.low + x.high) / 2, (x.high - x.low) / 2) for x in (a, b))
    total = Bounds.of(a_mid @ b_mid).give_or_take(a_radius @ b.size + a.size @ b_radius)
    if library:
        total = total.give_or_take(LIBRARY_SUM * (a.size**2 @ b.size**2).sqrt().maximum(total.size))
    return _summed(total, a.size @ b.size)


def _with_bias(sums, bias, dtype, library):
    sums = sums.maybe(dtype) if library else sums
    return (sums if bias is None else sums + bias).roughly().to(dtype)


def linear(x, weight, bias, library):
    return _with_bias(_product(x, weight.each(torch.t), library), bias, x.dtype, library)


def matmul(x, weight, bias, library):
    return linear(x, weight.each(torch.t), bias, library)


def scaled_linear(x, x_scale, weight, weight_scale, bias, dtype, library):
    by_row = x_scale if x_scale.low.numel() > 1 else x_scale.each(lambda end: end.reshape(()))
    sums = (_product(x, weight.each(torch.t), library) * by_row).roughly() * weight_scale.each(torch.flatten)
    return _with_bias(sums.roughly(), bias, dtype, library)


def widened_linear(x, weight, bias, dtype, library):
    return _with_bias(_product(x, weight.each(torch.t)), bias, dtype, False)


def head_linear(x, weight, transposed, library):
    sums = _product(x[..., None, :], weight if transposed else weight.each(lambda end: end.mT), library)
    return sums[..., 0, :].to(x.dtype)


def _by_expert(rows, indices, weight, bias, transposed):
    """The fp32 sums of `rows`, (tokens, k or 1, inputs), and whether each slot has an expert."""
    found = (indices >= 0) & (indices < weight.shape[0])
    at, weight = indices.long() * found, weight if transposed else weight.each(lambda end: end.mT)
    sums = _product(rows[..., None, :], weight[at])[..., 0, :]
    return _with_bias(sums, bias and bias[at], F32, False), found[..., None]


def experts_up(x, indices, weight, bias, transposed, interleaved, library):
    sums, found = _by_expert(x[:, None], indices, weight, bias, transposed)
    sums = sums.each(lambda end: torch.where(found, end, 0)).to(x.dtype)
    return _cat([sums[..., ::2], sums[..., 1::2]]) if interleaved else sums


def experts_down(x, indices, shares, weight, bias, transposed, library):
    sums, found = _by_expert(x, indices, weight, bias, transposed)
    terms = (sums.maybe(x.dtype) * shares[..., None]).each(lambda end: torch.where(found, end, 0))
    return _summed(terms.each(lambda end: end.sum(1)), terms.size.sum(1)).to(x.dtype)


def experts(x, indices, shares, gate_up, down, up_bias, down_bias, name, transposed, interleaved, *options):
    _, alpha, limit, library = options
    sums = experts_up(x, indices, gate_up, up_bias, transposed, interleaved, library)
    hidden = globals()[name](sums, None, *([alpha, limit] if name == "clamped_silu_and_mul" else []))
    return experts_down(hidden, indices, shares, down, down_bias, transposed, library)


def _nibbles(codes):
    return torch.stack([codes % 16, codes // 16], -1).flatten(-2).long()


def _by_weight(groups, shape, size, rows):
    """Each weight's element of a tensor that has one for each group."""
    n, k = (torch.arange(count, device=groups.device) for count in shape[-2:])
    return groups[..., n[:, None] // rows, k // size]


def int4_linear(x, weight, scale, zero, bias, size, rows, library):
    codes = _nibbles(weight)
    steps = codes - _by_weight(zero, codes.shape, size, rows).long() % 16
    exact = Bounds.of(steps.double()) * scale.each(lambda end: _by_weight(end, codes.shape, size, rows))
    # A scale of another dtype is multiplied by in two parts, of which the smaller is rounded.
    matrix = exact if scale.dtype == x.dtype else exact.give_or_take(2.0**-15 * exact.size)
    return linear(x, matrix.to(x.dtype), bias, library)


def mxfp4_experts_up(x, indices, weight, scale, zero, bias, size, rows, interleaved, library):
    codes, sizes = _nibbles(weight), x.low.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    powers = (_by_weight(scale, codes.shape, size, rows).double() - 127).exp2()
    matrices = Bounds.of(torch.cat([sizes, -sizes])[codes] * powers).to(x.dtype)
    sums, found = _by_expert(x if len(x.shape) == 3 else x[:, None], indices, matrices, bias, False)
    return sums.each(lambda end: torch.where(found, end, 0)).to(x.dtype)


def fp8_block_experts_down(x, indices, shares, weight, scale, zero, bias, size, rows, library):
    matrices = (weight * scale.each(lambda end: _by_weight(end, weight.shape, size, rows))).to(x.dtype)
    return experts_down(x, indices, shares, matrices, bias, False, library)


def route(logits, k, *_):
    """Only the softmax of the best `k`. Of equal logits, any may be chosen."""
    best, numbers = logits.low.topk(k).values, torch.arange(logits.shape[-1], device=logits.low.device).double()
    equal = logits.low[..., None, :] == best[..., None]
    ends = torch.where(equal, numbers, math.inf).amin(-1), torch.where(equal, numbers, -1).amax(-1)
    weights = Bounds.of(best.softmax(-1))
    flushed = weights.each(lambda end: end * (end >= 2.0**-126))  # an exponential ends where the normal numbers do
    return weights.give_or_take(4 * FUNCTION * weights.size).either(flushed).to(F32), Bounds(*ends, torch.int64)


def sample(logits, noise, seen, penalty, *_):
    """With only the penalty set. Of tokens whose odds differ by no more than rounding, any may be drawn."""
    scores = logits.low
    if seen is not None:
        scores = torch.where(seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
    odds, numbers = scores - noise.low.log(), torch.arange(scores.shape[-1], device=scores.device).double()
    slack = 4 * FUNCTION * (1 + scores.amax(-1, keepdim=True).abs())
    near = odds >= odds.amax(-1, keepdim=True) - slack
    ends = torch.where(near, numbers, math.inf).amin(-1), torch.where(near, numbers, -1).amax(-1)
    valid, drawn = scores.amax(-1).float().isfinite(), ((noise.low > 1e-30) & (noise.low < 1e30)).all(-1)
    return Bounds(*(torch.where(valid, torch.where(drawn, end, math.nan), -1) for end in ends), torch.int64)


def attention(query, key, value, mask, is_causal, scale, softcap, sinks, value_query, library):
    group = query.shape[1] // key.shape[1]
    if value_query is not None:
        query, key = _cat([query, value_query]), _cat([key, value])
    key, value = (heads.each(lambda end: end.repeat_interleave(group, 1)) for heads in (key, value))
    scores = _product(query, key.each(lambda end: end.mT)) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = (scores.roughly() / softcap).roughly().each(torch.tanh).roughly() * softcap
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.low.device).tril()
    if torch.is_tensor(mask):
        mask = Bounds.of(torch.where(mask, 0.0, -torch.inf))
    scores = (scores.roughly() if mask is None else scores.roughly() + mask).roughly()
    logits = scores
    if sinks is not None:
        logits = _cat([scores, sinks.roughly().each(lambda end: end[:, None, None].expand(*scores.shape[:-1], 1))])
    weights = Bounds(
        *(
            (own - other.logsumexp(-1, keepdim=True)).exp()
            for own, other in ((scores.low, logits.high), (scores.high, logits.low))
        )
    ).each(lambda end: torch.where(scores.high == -torch.inf, 0, end.clamp(max=1)))
    # The weights may be rounded to the dtype, before they are divided by their sum or after.
    kind = torch.finfo(query.dtype)
    rounding = (kind.eps + 32 * FUNCTION) * weights.size + max(kind.eps * kind.tiny, 2.0**-126) * (
        scores.high > -torch.inf
    )
    overflows = Bounds.of(torch.where(value.size.sum(-2, keepdim=True) < 3.4e38, 0.0, torch.nan))
    return (_product(weights.give_or_take(rounding), value) + overflows).roughly().to(query.dtype)


def cached_attention(
    query, key, value, key_cache, value_cache, index, mask, scale, softcap, sinks, value_query, tokens_first, library
):
    def written(cache, rows):
        ends = (getattr(cache, end).index_copy(2, index.long(), getattr(rows, end)) for end in ("low", "high"))
        return Bounds(*ends, cache.dtype)

    keys, values = written(key_cache, key), written(value_cache, value)
    attended = attention(query, keys, values, mask, False, scale, softcap, sinks, value_query, library)
    return attended.each(lambda end: end.transpose(1, 2)) if tokens_first else attended, keys, values


def write_paged_cache(key, value, key_cache, value_cache, slots, library):
    kept = (slots >= 0) & (slots < math.prod(key_cache.shape[:2]))

    def written(cache, rows):
        ends = [end.flatten(0, 1).clone() for end in (cache.low, cache.high)]
        for end, new in zip(ends, (rows.low, rows.high), strict=True):
            end[slots[kept]] = new.reshape(len(slots), *cache.shape[2:])[kept]
        return Bounds(*(end.view(cache.shape) for end in ends), cache.dtype)

    return written(key_cache, key), written(value_cache, value)


def paged_attention(query, keys, values, tables, lengths, starts, scale, window, softcap, sinks, library):
    low = query.low.new_zeros(*query.shape[:2], values.shape[-1])
    high, (pages, size) = low.clone(), keys.shape[:2]
    for table, length, start, end in zip(tables, lengths.tolist(), starts.tolist(), starts[1:].tolist(), strict=False):
        end = min(end, len(low))
        if (start := max(start, end - length)) >= end:
            continue
        key = torch.arange(max(length - (end - start) + 1 - (window or length), 0), length, device=low.device)
        if length > len(table) * size or not all(0 <= page < pages for page in table[key // size].tolist()):
            low[start:end] = torch.nan
            continue
        behind = torch.arange(length - (end - start), length, device=low.device)[:, None] - key
        heads = query[start:end], keys[table[key // size], key % size], values[table[key // size], key % size]
        batched = (part.each(lambda end: end.transpose(0, 1)[None]) for part in heads)
        mask = (behind >= 0) & (behind < (window or length))
        attended = attention(*batched, mask, False, scale, softcap, sinks, None, library)
        low[start:end], high[start:end] = (end[0].transpose(0, 1) for end in (attended.low, attended.high))
    return Bounds(low, high, query.dtype)


def causal_conv1d_update(x, state, weight, bias, with_silu, library):
    window = _cat([state, x[..., None]])
    terms = window[..., -weight.shape[-1] :] * weight
    y = _with_bias(_summed(terms.each(lambda end: end.sum(-1)), terms.size.sum(-1)), bias, x.dtype, False)
    return silu(y) if with_silu else y, window[..., 1:]


def _step(x):
    """A few fp32 steps, whose result may be too small for fp32's normal numbers."""
    return x.give_or_take(torch.full_like(x.low, 2.0**-126)).roughly()


def _softplus(x):
    return _step(x.each(lambda end: end.logaddexp(torch.zeros_like(end))))


def gated_delta_rule(query, key, value, g, beta, state, scale, normalize, a_log, dt_bias, sigmoid_beta, library):
    """The output may also be `q @ decayed + (q . k) * delta`, and `q` and `k` may be scaled after the sums."""
    (batch, heads, size, value_size), dtype = state.shape, query.dtype
    if key is None:
        keys = (query.shape[1] - heads * value_size) // 2
        query, key, value = query[:, :keys], query[:, keys : 2 * keys], query[:, 2 * keys :]
        query, key = (x.each(lambda end: end.reshape(batch, keys // size, size)) for x in (query, key))
        value = value.each(lambda end: end.reshape(batch, heads, value_size))
    q, k = (x.each(lambda end: end.repeat_interleave(heads // end.shape[1], 1)[..., None, :]) for x in (query, key))
    if a_log is not None:
        g = -(_step(a_log.each(torch.exp)) * _softplus((g + dt_bias).to(F32))).roughly()
    if sigmoid_beta:
        beta = _share(beta, "silu")[0].to(beta.dtype)
    decayed = _step(state * _step(g.each(torch.exp))[..., None, None])
    given_q, given_k = q.size, k.size
    if normalize:
        q, k = (x * _inverse_rms(x, 1e-6 / size) / size**0.5 for x in (q, k))
    q, k = _step(q * (size**-0.5 if scale is None else scale)), _step(k)
    delta = _step((value[..., None, :] - _product(k, decayed)).roughly() * beta[..., None, None])
    column = k.each(lambda end: end.mT)
    largest = decayed.size + column.size * delta.size
    output = (_product(q, decayed) + _product(q, column) * delta).give_or_take(FUNCTION * (q.size @ largest))

    def overflows(*magnitudes):
        """Each order has steps that may overflow where those of the other do not."""
        return Bounds.of(torch.where(sum(magnitudes) < 3.4e38, 0.0, torch.nan))

    recalled = overflows(given_k @ decayed.size)
    output += recalled + overflows((given_q + q.size + 1) @ largest, given_q @ given_k.mT)
    # A product that would overflow on its own does not in a fused multiply-add.
    apart, fused = (_step(decayed + product + recalled) for product in (_step(column * delta), column * delta))
    updated = apart.either(fused)
    return _step(output)[..., 0, :].to(dtype), updated.to(state.dtype)


def bounds_of(op, args, library=False):
    """The bounds of each output. `library` says that cuBLAS may do the products."""

    def member(part, given):
        return globals()[part.name](*given, *([] if part.rowwise else [library]))

    given = tree_map_only(
        torch.Tensor, lambda tensor: Bounds.of(tensor) if tensor.is_floating_point() else tensor, args
    )
    return outputs(op.evaluate(given, member))


def assert_within(result, allowed):
    """Returns the share of elements that are held to a sixteenth of their row's largest, or closer."""
    held = []
    for number, (output, bounds) in enumerate(zip(outputs(result), allowed, strict=True)):
        assert (output is None) == (bounds is None)
        if output is None:
            continue
        assert (output.shape, output.dtype) == (bounds.shape, bounds.dtype)
        got, low, high = output.double(), bounds.low, bounds.high
        # Between bounds that are both infinite, an overflow may have met another.
        free = low.isnan() | high.isnan() | ((low == -math.inf) & (high == math.inf))
        wrong = ~(free | ((low <= got) & (got <= high)))
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"Output {number}: {int(wrong.sum())} of {wrong.numel()} are wrong. "
                f"At {at} it is {got[at].item()!r}, outside {low[at].item()!r} to {high[at].item()!r}."
            )
        if output.numel():
            narrow = high - low <= torch.minimum(low.abs(), high.abs()).nan_to_num(0.0).amax(-1, keepdim=True) / 16
            held.append((narrow | (low == high)).double().mean().item())
    return min(held, default=1.0)
