"""Whether a model's prompt may be padded and split, as its graph and chunks of made-up tokens show."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, fx

from opir import _torch
from opir.hf import caches, chunks, longrope, support, trials
from opir.hf.library import cache_keyword
from opir.hf.refusal import Unsupported
from opir.hf.snapshot import Snapshot, held_by
from opir.hf.versions import Dynamic, Forward, Graphs, ModelBackend, Versions
from opir.lowering.nodes import source_line, tensor, value

_FIRST, _LENGTH = 4, 7
"""A trial has two chunks, which end after so many tokens."""
_FAR_POSITION = 1 << 20
_WRITES = "the model's forward changes its own state"


_ARITHMETIC = frozenset(("add", "sub", "mul", "div", "truediv", "pow", "iadd", "isub", "imul", "itruediv"))
_COMPARISONS = frozenset(("lt", "le", "gt", "ge", "eq", "ne"))
_FILLS = {"full": 1, "full_like": 1, "new_full": 2, "fill": 1, "masked_fill": 2}
"""Where each takes its value."""
_SCANS = frozenset(("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"))


class ChunkBackend(ModelBackend):
    """Refuses a graph whose result depends on how wide the chunk is. A short trial need not show that."""

    def __call__(self, graph: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Any:
        if branch := _torch.branch_on_sizes():
            raise Unsupported(f"the model branches on the size of its input, at {branch}")
        if node := next(filter(_computes_with_a_size, graph.graph.nodes), None):
            raise Unsupported(f"the model uses the size of its input as a number, at {source_line(node)}")
        if node := next(filter(_scans_tokens, graph.graph.nodes), None):
            raise Unsupported(f"the model keeps a running total over its tokens, at {source_line(node)}")
        return super().__call__(graph, example_inputs, **options)


def _computes_with_a_size(node: fx.Node) -> bool:
    """Arithmetic on whole numbers may: masks and positions are made by that."""
    if not any(_torch.symbols(value(source)) for source in node.all_input_nodes):
        return False
    if (result := tensor(node)) is None:
        return isinstance(value(node), torch.SymFloat)
    if (name := _name(node)) in _FILLS:
        filler = _argument(node, _FILLS[name], "fill_value", "value")
        return isinstance(filler, fx.Node) and bool(_torch.symbols(value(filler)))
    if name in ("tensor", "as_tensor", "scalar_tensor", *_COMPARISONS):
        return True
    return result.is_floating_point() and name in _ARITHMETIC


def _scans_tokens(node: fx.Node) -> bool:
    """As experts with a capacity do. It would count the padding, and start again in each chunk."""
    if _name(node) not in _SCANS:
        return False
    source, axis = _argument(node, 0, "input"), _argument(node, 1, "dim", "axis")
    return bool(_torch.symbols(value(source).shape[axis])) and not _comes_from_the_mask(source)


def _comes_from_the_mask(node: fx.Node) -> bool:
    """A chunk has all of the mask, which is its one input of booleans."""
    if sources := [source for source in node.all_input_nodes if tensor(source) is not None]:
        return len(sources) == 1 and _comes_from_the_mask(sources[0])
    return node.op == "placeholder" and value(node).dtype == torch.bool


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).rstrip("_")


def _argument(node: fx.Node, index: int, *names: str) -> Any:
    return node.args[index] if index < len(node.args) else next(map(node.kwargs.get, node.kwargs.keys() & names), None)


@attrs.frozen
class Findings:
    """What a trial has shown of a model's prompts."""

    layout: chunks.Layout
    slides: bool
    splits: bool


class Trial:
    """Compiles and checks a chunk of one width and capacity, for prompts with the inputs of `like`.

    It leaves the model as it was.
    """

    def __init__(self, model: Any, like: chunks.Text, width: int, capacity: int) -> None:
        self._model, self._like, self._width, self._capacity = model, like, width, capacity
        self._snapshot, self._rows = Snapshot(model), min(len(like.ids), 2)
        # Other frequencies may change the first few tokens by less than rounding does.
        self.splits = not longrope.changes(model)
        """Are a token's results the same, however far the positions of later ones go?"""
        cache = caches.dynamic(model)
        self.slides = any(caches.windows(cache))
        self._stock(self._text(0), cache, 0, _LENGTH)
        self.layout = chunks.layout_of(cache)
        if len(caches.tensors(cache)) != sum(map(len, self.layout)):
            raise Unsupported("the model's cache holds more than keys and values")
        self._buffers = chunks.Memory(self.layout, self._rows * capacity, like.ids.device).buffers(self._rows, capacity)

    def compile(self, versions: Versions, graphs: Graphs, oblivious: bool) -> Findings:
        """Add a version for the model as it is, unless there is one. If `oblivious`, it may serve any batch."""
        arguments = self._first_chunk(self._text(0))
        if version := versions.find(arguments, self._rows > 1, graphs):
            return version.found  # type: ignore[no-any-return]
        dims, before = chunks.dynamic_dims(arguments), held_by(self._model)
        batches, tokens = [(held, dim) for held, dim, _ in dims], [(held, dim) for held, _, dim in dims]
        if self._rows > 1:
            dynamic = Dynamic(oblivious=oblivious, required=batches + tokens)
        else:
            dynamic = Dynamic(batches if oblivious else (), oblivious, required=tokens)

        def check(run: Forward) -> Findings:
            if held_by(self._model) != before:
                raise Unsupported(_WRITES, of_the_call=True)
            if not any(self._agrees(run, self._text(attempt)) for attempt in range(trials.ATTEMPTS)):
                raise Unsupported("padded chunks on a static cache give other logits than the whole prompt")
            return Findings(self.layout, self.slides, self.splits)

        try:
            if not (version := versions.compile(arguments, self._rows > 1, graphs, dynamic, check)):
                raise Unsupported(_WRITES, of_the_call=True)
        finally:
            self._snapshot.restore()
        return version.found  # type: ignore[no-any-return]

    def _text(self, attempt: int) -> chunks.Text:
        ids = trials.made_up_ids(self._model, self._rows, attempt).to(self._like.ids)
        mask = torch.ones_like(ids)
        mask[0, 0] = 0
        positions = self._like.positions
        positions = torch.arange(_LENGTH).to(positions).repeat(*positions.shape[:-2], self._rows, 1)
        return attrs.evolve(self._like, ids=ids, positions=positions, mask=mask, cached=0)

    def _first_chunk(self, text: chunks.Text) -> Any:
        chunks.load(self._buffers, None, 0)
        return text.arguments(self._model, self._buffers, self._capacity, 0, _FIRST, self._width)

    def _stock(self, text: chunks.Text, cache: Any, start: int, stop: int) -> Tensor:
        given = {"input_ids": text.ids[:, start:stop], "position_ids": text.positions[..., start:stop]}
        given |= {"attention_mask": text.mask[:, :stop], cache_keyword(self._model): cache}  # type: ignore[index]
        try:
            # Only an eager forward shows each write before it happens.
            with self._snapshot.watching():
                logits = self._model(**given, **text.settings).logits[:, -1]
        finally:
            self._snapshot.restore()
        if self._snapshot.saw_writes:
            raise Unsupported(_WRITES, of_the_call=True)
        return logits

    def _agrees(self, run: Forward, text: chunks.Text) -> bool:
        model, eps = self._model, torch.finfo(self._model.dtype).eps

        def first(name: str = "", padding: int = 0) -> Tensor:
            arguments = self._first_chunk(text)
            if name:
                arguments[1][name][..., _FIRST:] = padding
            return run(*arguments)[:, 0]

        other_tokens = first("input_ids", int(text.ids[0, 0]))
        far = first("position_ids", min(support.position_limit(model), _FAR_POSITION) - 1)
        usual = first()
        if trials.distances(other_tokens, usual).max() > max(eps, 1e-5):
            return False
        self.splits &= bool(trials.distances(far, usual).max() <= max(eps, 1e-5))
        actual = run(*text.arguments(model, self._buffers, self._capacity, _FIRST, _LENGTH, self._width))[:, 0]
        expected = self._stock(text, caches.dynamic(model), 0, _LENGTH)

        def in_two() -> Tensor:
            self._stock(text, cache := caches.dynamic(model), 0, _FIRST)
            return self._stock(text, cache, _FIRST, _LENGTH)

        return trials.is_rounding(trials.distances(actual, expected).max(), model, expected, in_two)
