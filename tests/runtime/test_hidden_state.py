"""A splitting op sees, through the forward context, the tensors as the model has left them at that point."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import opir
from opir import _torch, compilation_counter
from opir.layers import RMSNorm
from tests.helpers import DEVICE
from tests.runtime.models import Lambda, make

every_split = pytest.mark.parametrize("partition", [False, True], ids=["pieces", "partition"])


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@torch.library.custom_op("tests::times_length", mutates_args=())
def times_length(x: Tensor, layer: int) -> Tensor:
    return x * opir.get_forward_context().metadata[layer]


@torch.library.custom_op("tests::attend_to_cache", mutates_args=("cache", "out"))
def attend(query: Tensor, key: Tensor, value: Tensor, cache: Tensor, out: Tensor) -> None:
    out.copy_(query * cache.copy_(key + value))


@torch.library.custom_op("tests::advance", mutates_args=())
def advance(x: Tensor) -> Tensor:
    opir.get_forward_context().metadata.add_(1)
    return x * 2


for op in (times_length, advance):
    op.register_fake(lambda x, *_: torch.empty_like(x))


@opir.support_torch_compile
class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.tensor(0))

    def forward(self, x):
        for layer, length in enumerate((self.first, self.second)):
            length.add_(1)
            x = times_length(x, layer) + 1
        return x


@every_split
def test_it_sees_each_write_before_it(partition):
    model = make(Counting, splitting_ops=[times_length], use_inductor_graph_partition=partition)
    with opir.set_forward_context([model.first, model.second]):
        assert [model(torch.ones(2, device=DEVICE))[0].item() for _ in range(3)] == [3, 7, 13]
    assert ["writes to an input" in note.detail for note in opir.reports(model)[0].fallbacks] == [True] * partition


def read_before(x, state):
    old = state * 3
    return advance(x) + old


def read_after(x, state):
    return advance(x), state * 3


def result_unused(x, state):
    advance(x)
    return x + 1


def residual(x, state):
    hidden = F.embedding(state.long(), x[:, None])[:, 0]
    return advance(hidden + 1) + hidden


@pytest.mark.parametrize("model", [read_before, read_after, result_unused, residual])
def test_inductor_cuts_only_where_no_read_can_cross(model):
    def run(function):
        x, state = torch.arange(4.0, device=DEVICE), torch.ones(4, device=DEVICE)
        with opir.set_forward_context(state):
            return function(x, state), state

    compiled = make(Lambda, model, splitting_ops=[advance], use_inductor_graph_partition=True)
    torch.testing.assert_close(run(compiled), run(model))
    assert ("use_inductor_graph_partition" in str(opir.reports(compiled)[0])) == (model is not residual)


def test_inductor_cuts_an_ordinary_decoder(monkeypatch):
    monkeypatch.setattr(_torch, "inductor_compile", lambda graph, *_: graph.forward)
    norm, cache, weight = RMSNorm(8).to(DEVICE), torch.zeros(4, 8, device=DEVICE), torch.ones(8, 24, device=DEVICE)

    def decoder(x):
        x = residual = x * 2
        for _ in range(3):
            x, residual = norm(x, residual)
            query, key, value = (x @ weight).chunk(3, -1)
            attend(query, key, value, cache, x := torch.empty_like(x))
        return x + residual

    model = make(Lambda, decoder, splitting_ops=[attend], use_inductor_graph_partition=True)
    with compilation_counter.expect(num_piecewise_graphs_seen=1):
        model(torch.ones(4, 8, device=DEVICE))
    assert opir.reports(model)[0].fallbacks == []


def test_a_higher_order_op_that_holds_one_is_cut_out_whole():
    def model(x, length):
        length.add_(1)
        return checkpoint(lambda x: times_length(x, 0), x, use_reentrant=False) + 1

    compiled, length = opir.compile(model, opir.CompilationConfig(splitting_ops=[times_length])), torch.tensor(1)
    with opir.set_forward_context([length]):
        assert compiled(torch.ones(2), length).tolist() == [3, 3]
    assert "holds a splitting op" in str(opir.reports(compiled)[0])


def test_pieces_are_compared_by_their_subgraphs():
    def model(x):
        for function in (torch.sin, torch.sin, torch.cos):
            x = times_length(checkpoint(function, x, use_reentrant=False), 0)
        return x

    compiled, x = opir.compile(model, opir.CompilationConfig(splitting_ops=[times_length])), torch.ones(2)
    with opir.set_forward_context([2]), compilation_counter.expect(num_backend_compilations=2):
        torch.testing.assert_close(compiled(x), model(x))


def test_a_piece_that_addresses_a_view_sees_its_offset():
    def model(x):
        part = (x * 2)[4:]
        return times_length(x, 0)[:2] + part.as_strided((2,), (1,), 1)

    compiled, x = opir.compile(model, opir.CompilationConfig(splitting_ops=[times_length])), torch.arange(8.0)
    with opir.set_forward_context([2]):
        torch.testing.assert_close(compiled(x), model(x))
