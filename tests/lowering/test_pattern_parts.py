"""Patterns that also return a slice of one of their steps."""

import pytest
import torch
from torch import Tensor

from opir import OpirError
from tests.helpers import randn
from tests.lowering.test_patterns import declare, forget_new_patterns, lifted, misses  # noqa: F401


def with_tail(x: Tensor) -> tuple[Tensor, Tensor]:
    step = x.sin()
    return step.cos().tanh(), step[x.shape[0] - 3 :, :]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_same_slice_is_the_second_output(dynamic):
    op = declare(with_tail)
    assert lifted(lambda x: with_tail(x)[::-1], randn(4, 8), dynamic=dynamic).op_count(op) == 1


@pytest.mark.parametrize("index", [slice(1, 4), slice(2, None, 2), 2])
def test_another_slice_is_not(index):
    op = declare(with_tail)
    backend = lifted(lambda x: ((step := x.sin()).cos().tanh(), step[index, :]), randn(5, 4))
    assert (backend.op_count(op), "also read elsewhere" in misses(backend)) == (0, True)


def test_nor_is_a_list_of_the_slices_numbers():
    def with_head(x: Tensor) -> tuple[Tensor, Tensor]:
        step = x.sin()
        return step.cos().tanh(), step[0:3:1, :]

    op = declare(with_head)
    assert lifted(with_head, randn(4, 5)).op_count(op) == 1
    assert lifted(lambda x: ((step := x.sin()).cos().tanh(), step[[0, 3, 1], :]), randn(4, 5)).op_count(op) == 0


def with_row(x: Tensor) -> tuple[Tensor, Tensor]:
    step = x.sin()
    return step.cos().tanh(), step[:1]


def test_a_write_to_the_slice_part_way_is_seen():
    def model(x):
        step = x.sin()
        row = step[:1].add_(1)
        return step.cos().tanh(), row

    op = declare(with_row)
    backend = lifted(model, randn(4, 8))
    assert (backend.op_count(op), "part-way" in misses(backend)) == (0, True)


def test_outputs_that_share_memory_stay_as_they_are():
    def with_step_and_row(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        step = x.sin()
        return step.cos().tanh(), step, step[:1]

    def model(x):
        y, step, row = with_step_and_row(x)
        return y, step.add_(1), row

    op = declare(with_step_and_row)
    backend = lifted(model, randn(4, 8))
    assert (backend.op_count(op), "shares its memory" in misses(backend)) == (0, True)


def test_a_slice_of_an_argument_stays_a_view_of_it():
    def with_column(x: Tensor) -> tuple[Tensor, Tensor]:
        step = x.t()
        return step.cos().tanh(), step[:1]

    def model(x):
        y, column = with_column(own := x + 1)
        return y, column.zero_(), own

    op = declare(with_column)
    backend = lifted(model, randn(8, 4).t())
    assert (backend.op_count(op), "shares its memory" in misses(backend)) == (0, True)


def test_an_index_that_is_a_tensor_is_refused():
    def gathering(x: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        step = x.sin()
        return torch.tanh(step * index).cos(), step[index]

    with pytest.raises(OpirError, match="a part of such a step"):
        declare(gathering)
