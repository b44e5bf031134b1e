"""The passes' keys call two values equal only after comparing them."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from opir.lowering.nodes import described


class Opaque:
    def __repr__(self):
        return "opaque"


def pairs():
    with FakeTensorMode():
        x, y = torch.empty(4), torch.empty(4)
        yield from [((x, x), (x, y)), (x[:2], x[2:]), (torch.tensor(0.5), torch.tensor(2.0))]
    long = torch.zeros(2000)
    yield long, long.index_fill(0, torch.tensor(1000), 1)
    yield from [(0.0, -0.0), (1, True), (1, 1.0), (None, "None"), ([1], (1,)), ({"a": 0}, {"a": False})]
    yield from [(slice(0, 2), slice(3, 5)), (Opaque(), Opaque()), (torch.relu, torch.tanh)]


def test_values_that_only_look_alike_have_different_keys():
    for first, second in list(pairs()):
        assert len({described(first), described(first), described(second)}) == 2, (first, second)


@pytest.mark.parametrize("constants", [(), (float("nan"), [1, None], slice(1, 2), torch.float16)])
def test_calls_of_one_kind_share_a_key(constants):
    with FakeTensorMode():
        assert described((torch.empty(2, 3).t(), *constants)) == described((torch.empty(2, 3).t(), *constants))
