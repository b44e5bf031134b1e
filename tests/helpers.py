import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from opir import Report, _torch, ir
from opir.testing import TestBackend

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float16, torch.bfloat16, torch.float32]
TINY_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 100,
    "pad_token_id": 0,
}
ROOT = Path(__file__).parent.parent
_numbers = itertools.count()


def randn(*shape, dtype=torch.bfloat16, **options):
    return torch.randn(*shape, dtype=dtype, device=DEVICE, **options)


def unique(name):
    return f"{name}_{next(_numbers)}"


def scale_op():
    """A new op with no provider but native."""

    @ir.register_op(name=unique("scale"))
    def scale(x: Tensor, factor: float = 2.0) -> Tensor:
        return x * factor

    return scale


def add_marked(op, provider, mark, **options):
    """A provider of a `scale_op` whose result shows that it ran."""
    return op.register_impl(provider, **options)(lambda x, factor=2.0: x * factor + mark)


def outputs(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def assert_identical(actual, expected):
    def comparable(tensor):
        return tensor.half() if tensor.dtype == torch.float8_e4m3fn else tensor

    assert [getattr(leaf, "dtype", None) for leaf in tree_leaves(actual)] == [
        getattr(leaf, "dtype", None) for leaf in tree_leaves(expected)
    ]
    torch.testing.assert_close(*tree_map_only(Tensor, comparable, (actual, expected)), rtol=0, atol=0, equal_nan=True)


def assert_agrees(op, actual, expected):
    """Within the op's own tolerance."""
    for got, wanted in zip(outputs(actual), outputs(expected), strict=True):
        if wanted is None:
            assert got is None
            continue
        tolerance = op.tolerance(wanted.dtype)
        assert got.dtype == wanted.dtype
        torch.testing.assert_close(
            got.double(), wanted.double(), atol=tolerance.atol, rtol=tolerance.rtol, equal_nan=True
        )


def assert_matches_native(op, *args, **kwargs):
    actual = op(*args, **kwargs)
    assert_agrees(op, actual, op.native(*args, **kwargs))
    assert all(output is None or output.is_contiguous() for output in outputs(actual))
    return actual


class PassesOnly(TestBackend):
    """Runs the rewritten graph as it is. That is quick, and keeps eager's roundings."""

    def __call__(self, graph, example_inputs):
        self.report = Report()
        self._run(graph.graph, post_grad=False)
        return graph.forward


def run_passes(function, passes, *args, dynamic=None, **kwargs):
    backend = PassesOnly(*passes)
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(*args, **kwargs), backend


def without_inductor():
    """A block, or a decorator, in which the real backend stops after AOTAutograd."""
    from torch._dynamo.backends.debugging import aot_eager

    return mock.patch.object(_torch, "inductor_compile", lambda graph, inputs, _: aot_eager(graph, inputs))


def start_python(code, cwd=ROOT, **environment):
    """A second process. A variable given as None is unset."""
    merged = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    merged = {name: str(value) for name, value in merged.items() if value is not None}
    command = [sys.executable, str(code)] if isinstance(code, Path) else [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(command, cwd=cwd, env=merged, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process):
    out, errors = process.communicate()
    assert process.returncode == 0, errors[-12000:]
    return out, errors


def run_python(code, cwd=ROOT, **environment):
    return finish(start_python(code, cwd, **environment))[0]
