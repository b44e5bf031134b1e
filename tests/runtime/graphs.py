"""The ways to run a model under CUDA graphs, and a stand-in for them on the CPU."""

import threading

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from opir import CUDAGraphMode, CUDAGraphRunner, _torch, compilation_counter
from opir.runtime.cudagraphs import layout, replayer
from tests.helpers import DEVICE
from tests.runtime.models import eager, fresh, make, mix

FULL, PIECEWISE = CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE
CUTS = {"splitting_ops": [mix, fresh], "cudagraph_capture_sizes": [2, 4]}
WAYS = {
    "full": CUTS | {"cudagraph_mode": FULL},
    "pieces": CUTS | {"cudagraph_mode": PIECEWISE},
    "partition": CUTS | {"cudagraph_mode": PIECEWISE, "use_inductor_graph_partition": True},
    "unguarded": CUTS | {"cudagraph_mode": FULL, "check_guards": False},
}
every_way = pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[pytest.mark.gpu] * (way == "partition")) for way in (*WAYS, "plain")]
)


def captured(way, cls, *args, padding=False, borrow=False):
    """The module, and what runs it with CUDA graphs."""
    if way == "plain":
        module = eager(cls, *args)
        return module, CUDAGraphRunner(module, [2, 4], padding=padding, borrow_outputs=borrow)
    module = make(cls, *args, **WAYS[way], cudagraph_padding=padding, cudagraph_borrow_outputs=borrow)
    return module, module


def captures(count):
    return compilation_counter.expect(num_cudagraph_captured=count)


def _alias(tensor):
    """The same memory, whatever is later done to the tensor's `data`."""
    return torch.empty(0, dtype=tensor.dtype).set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


class _Graph(TorchDispatchMode):
    """Like a CUDA graph, it repeats each op on the memory that the op had when it was captured."""

    def __init__(self):
        super().__init__()
        self.steps, self.written = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = dict(zip((formal.name for formal in op._schema.arguments), args, strict=False)) | (kwargs or {})
        for formal in op._schema.arguments:
            if formal.is_write:
                self.written += [(_alias(t), t.clone()) for t in tree_leaves(given[formal.name])]
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.steps.append((op, *tree_map_only(Tensor, _alias, (args, kwargs or {}, result))))
        return result

    def replay(self):
        for op, args, kwargs, result in self.steps:
            for target, made in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if target is not None:
                    target.copy_(made)


class _Pool:
    lock = threading.Lock()

    def follow_last_call(self):
        pass

    def capture(self, function, args, reserve):
        with _Graph() as graph:
            outputs = function(*args)
        for tensor, before in reversed(graph.written):  # a capture runs nothing
            tensor.copy_(before)
        compilation_counter.add(num_cudagraph_captured=1)
        return graph, outputs

    def lend(self, tensor):
        return _alias(tensor)


@pytest.fixture
def graphs_or_stand_in(monkeypatch):
    """Without a GPU, all but the pool runs as it would on one. Inductor is left out, since its code cannot be taped."""
    if DEVICE == "cpu":
        monkeypatch.setattr(Tensor, "is_cuda", Tensor.is_cpu)
        monkeypatch.setattr(_torch, "addresses_are", lambda now, old, at: all(now[n].data_ptr() == old[n] for n in at))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(layout, "_one_gpu", lambda tensors: torch.device("cpu"))
        monkeypatch.setattr(replayer.Pool, "of", lambda device: _Pool())
        monkeypatch.setattr(_torch, "inductor_compile", lambda graph, *_: graph.forward)
