"""The arithmetic of a grouped product: a tile of one expert's rows times its matrix, and each token's weighted sum."""

import triton
import triton.language as tl

from opir.providers.triton.language import INTERPRETED, widen


@triton.jit
def _outputs(
    tile: tl.tensor, columns: tl.constexpr, width: tl.constexpr, stride: tl.constexpr, apart: tl.constexpr
) -> tuple:
    """Where the tile's outputs lie along a weight or a bias, and which exist.

    With `apart`, each has a partner so far behind it. Both share one accumulator, since wide products are the fastest.
    """
    if apart is None:
        column = tile.to(tl.int64) * columns + tl.arange(0, columns)
        place, inside = column * stride, column < width
    elif 2 * apart == stride:
        column = tile.to(tl.int64) * (2 * columns) + tl.arange(0, 2 * columns)
        place, inside = column * apart, column < 2 * width
    else:
        own = tl.arange(0, 2 * columns).to(tl.int64)
        column = tile.to(tl.int64) * columns + own % columns
        place, inside = column * stride + own // columns * apart, column < width
    return place[None, :], inside[None, :]


@triton.jit
def _parted(both: tl.tensor, stride: tl.constexpr, apart: tl.constexpr) -> tuple:
    """The outputs and their partners. A thread already holds both of a pair, so no value moves."""
    if apart is None:
        parts = (both,)
    elif 2 * apart == stride:
        parts = tl.split(tl.reshape(both, (both.shape[0], both.shape[1] // 2, 2)))
    else:
        parts = tl.split(tl.permute(tl.reshape(both, (both.shape[0], 2, both.shape[1] // 2)), (0, 2, 1)))
    return parts


@triton.jit
def multiply(
    rows: tl.tensor,
    live: tl.tensor,
    matrix: tl.tensor,
    chosen: tl.tensor,
    tile: tl.tensor,
    columns: tl.constexpr,
    depth: tl.constexpr,
    width: tl.constexpr,
    k: tl.constexpr,
    row_step: tl.constexpr,
    stride: tl.constexpr,
    step: tl.constexpr,
    apart: tl.constexpr,
) -> tuple:
    """The sums of the `live` ones of `rows`, or zeros unless `chosen`. Steps are along K, and `stride` along N."""
    place, inside = _outputs(tile, columns, width, stride, apart)
    along = tl.arange(0, depth)
    rows += along.to(tl.int64)[None, :] * row_step
    matrix += place + along.to(tl.int64)[:, None] * step
    sums = tl.zeros((rows.shape[0], place.shape[1]), tl.float32)
    if chosen:
        for start in range(0, k, depth):
            # Masks that cannot be false fold away.
            left = along < (k - start if k % depth else depth)
            x = tl.load(rows, live & left[None, :], 0.0)
            weight = tl.load(matrix, (inside | (width % columns == 0)) & left[:, None], 0.0)
            if INTERPRETED or x.dtype == tl.float32:
                # One chain over all of K loses more than cuBLAS does. Triton would fold a plain add into the dot.
                sums = tl.fma(tl.dot(widen(x), widen(weight), input_precision="ieee"), 1.0, sums)
            else:
                sums = tl.dot(x, weight, sums)
            rows += depth * row_step
            matrix += depth * step
    return _parted(sums, stride, apart)


@triton.jit
def biases(
    bias: tl.tensor,
    chosen: tl.tensor,
    tile: tl.tensor,
    columns: tl.constexpr,
    width: tl.constexpr,
    stride: tl.constexpr,
    apart: tl.constexpr,
) -> tuple:
    place, inside = _outputs(tile, columns, width, stride, apart)
    added = tl.zeros(place.shape, tl.float32)
    if chosen:
        added = widen(tl.load(bias + place, inside, 0.0))
    return _parted(added, stride, apart)


@triton.jit
def weighted_sum(
    outputs: tl.tensor,
    index: tl.tensor,
    index_step: tl.tensor,
    shares: tl.tensor,
    share_step: tl.tensor,
    live: tl.tensor,
    inside: tl.tensor,
    width: tl.constexpr,
    slots: tl.constexpr,
    experts: tl.constexpr,
) -> tl.tensor:
    """The pointers are to each token's first slot. The outputs of a slot that chose no expert were never written."""
    total = tl.zeros(outputs.shape, tl.float32)
    for _ in tl.range(slots, loop_unroll_factor=min(slots, 8)):
        expert = tl.load(index, live, -1)
        chosen = (expert >= 0) & (expert < experts)
        share = widen(tl.load(shares, chosen, 0.0))
        total += widen(tl.load(outputs, chosen[:, None] & inside, 0.0)) * share[:, None]
        outputs += width
        index += index_step
        shares += share_step
    return total
