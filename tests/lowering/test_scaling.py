"""The passes' work grows linearly with a model's depth. It is counted in Python calls, which no load can change."""

import gc
import itertools
import math
import sys

import pytest
import torch
import torch.nn.functional as F

from opir.ir import ops
from opir.lowering import Report
from tests.helpers import DEVICE, randn
from tests.lowering import hidden
from tests.lowering.test_launches import all_passes

pytestmark = pytest.mark.usefixtures("cuda_or_stand_in")
SHAPES = [shape for shape in itertools.product((1, 2, 4, 8, 16), repeat=4) if math.prod(shape) == 64]
NEXT_SHAPE = dict(itertools.pairwise([(2, 32), *SHAPES]))


def decode_layer(x, residual, norm, weight, keys, values, length):
    wide = (x + residual).float()
    x = norm * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
    heads, at = F.linear(x, weight).view(x.shape[0], 2, 1, 16), torch.arange(1, device=DEVICE) + length
    length.add_(1)
    keys.index_copy_(2, at, heads)
    values.index_copy_(2, at, heads)
    return F.scaled_dot_product_attention(heads, keys, values).reshape(x.shape)


def in_place_layer(x, residual, norm, weight, *_):
    x, _ = ops.fused_add_rms_norm.inplace(F.linear(x, weight), residual, norm, 1e-6)
    return ops.rms_norm.inplace(torch.cat([x, x], -1)[:, :32], norm, 1e-6) * 2


def training_layer(x, residual, norm, weight, keys, values, length):
    length.add_(1)
    heads = F.rms_norm(x, (32,), norm).view(1, 1, -1, 32)
    mask = torch.ones(2, 2, dtype=torch.bool, device=DEVICE).tril()
    return F.scaled_dot_product_attention(heads, heads, heads, mask).view(x.shape)


def viewing_layer(x, *_):
    """No two of the chain's views are alike."""
    for _ in range(4):
        x = x.view(NEXT_SHAPE[tuple(x.shape)])
    return x.view(x.shape).view(x.shape)


def sibling_layer(x, residual, norm, weight, keys, values, length):
    """All layers read one tensor."""
    return x + F.linear(residual, weight) * F.linear(residual, weight)


def barrier_layer(x, residual, *state):
    return hidden.keep(decode_layer(x, residual, *state))


def work(layer, depth, dynamic):
    """The calls that the passes make, and their rewrites."""
    calls, report = [], Report()

    def backend(graph, example_inputs):
        outer = sys.getprofile()
        gc.disable()  # a collection calls finalisers
        sys.setprofile(lambda frame, event, _: calls.append(event))
        try:
            for graph_pass in all_passes():
                graph_pass(graph, report)
        finally:
            sys.setprofile(outer)
            gc.enable()
        return lambda *_: [None]

    def model(x, layers):
        residual = x * 2
        for state in layers:
            x = layer(x, residual, *state)
        return x

    def state():
        norm, length = randn(32, requires_grad=layer is training_layer), torch.tensor(0, device=DEVICE)
        return norm, randn(32, 32), randn(2, 2, 4, 16), randn(2, 2, 4, 16), length

    x, layers = randn(2, 32), [state() for _ in range(depth)]
    for rows in (x, *(cache for own in layers for cache in own[2:4])) if dynamic else ():
        torch._dynamo.mark_dynamic(rows, 0)
    torch.compiler.reset()
    torch.compile(model, backend=backend, fullgraph=True)(x, layers)
    return len(calls), len(report.rewrites)


@pytest.mark.parametrize(
    ("layer", "dynamic"),
    [
        (decode_layer, False),
        (decode_layer, True),
        (in_place_layer, False),
        (training_layer, False),
        (viewing_layer, False),
        (sibling_layer, False),
        (barrier_layer, False),
    ],
)
def test_each_layer_adds_the_same_work(layer, dynamic):
    _, shallow, middle, deep = (work(layer, depth, dynamic) for depth in (3, 3, 9, 15))  # the first fills caches
    assert deep[1] - middle[1] == middle[1] - shallow[1] >= 12
    assert deep[0] - middle[0] <= 1.01 * (middle[0] - shallow[0])
