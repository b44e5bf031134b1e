"""From a lowered graph to the function that runs it: pieces, Inductor, CUDA graphs."""

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import attrs
from torch import fx

from opir import _torch
from opir.dispatch.arguments import tensors_in
from opir.ir import Reject, read_only
from opir.lowering import Report, ScatterSplitReplacementPass
from opir.lowering.copies import compute_shared_inputs_once, drop_round_trips
from opir.lowering.read_only import written_inputs
from opir.lowering.report import Note
from opir.runtime import ahead, cache, layers, partition, progress, recipes, splitting
from opir.runtime.config import CompilationConfig, CUDAGraphMode
from opir.runtime.counter import compilation_counter
from opir.runtime.cudagraphs import layout, recording
from opir.runtime.cudagraphs.replayer import Replayer, Settings

_WARNED: dict[int, set[str]] = {}
_WARNED_LOCK = threading.Lock()


def build(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    config: CompilationConfig,
    splitting_ops: frozenset[str],
    patches: dict[str, Any],
    report: Report,
    by_layer: bool = False,
) -> Callable[..., Any]:
    ahead.start_builds(graph.graph)
    cuts = [node for node in graph.graph.nodes if splitting.is_cut(node, splitting_ops)]
    mode = config.cudagraph_mode
    # mode="reduce-overhead". Inductor's own graphs serve only where there is a backward, which ours do not record.
    if patches.get("triton.cudagraphs") and not layout.needs_gradient(graph.graph):
        patches = patches | {"triton.cudagraphs": False}
        if mode is CUDAGraphMode.NONE:
            mode = CUDAGraphMode.PIECEWISE
    if config.pass_config.enable_noop and not report.at_limit:
        # These do not run on a cache hit, so they stay out of the report, and count as one rewrite after the last.
        patches = _torch.with_post_grad(patches, _tidy_post_grad, cache.source_digest())

    warn = functools.partial(_warn_once, config, report)
    found = None if mode is CUDAGraphMode.NONE else layout.of_graph(graph.graph)
    if isinstance(found, Reject):
        recipes.do(warn, found.reason)

    def inductor(piece: fx.GraphModule, inputs: Sequence[Any], **more: Any) -> Callable[..., Any]:
        progress.phase("Inductor")
        with report.timing("inductor"), _torch.bundling(recipes.are_noted()):
            run = cache.compile_in(config.cache_dir, lambda: _torch.inductor_compile(piece, inputs, patches | more))
        # Partitions are wrapped as Inductor loads its code.
        return run if more else recipes.note(run, lambda: _saved(run))

    def announced(piece: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        written = _written_inputs(piece, inputs, report)
        return recipes.make(read_only.announcing, inductor(piece, inputs), written)

    def wrap(function: Callable[..., Any], between: bool) -> Callable[..., Any]:
        if not found:
            return function
        return recipes.make(recording.captured_piece if between else recording.eager_piece, function)

    whole = not cuts or config.use_inductor_graph_partition
    if cuts and whole and (refusal := partition.pin_order(graph, cuts)) is not None:
        why = f"opir makes the cuts in spite of use_inductor_graph_partition: {refusal.reason}."
        report.fallbacks.append(Note("split", why, ""))
        whole = False
    if not whole:
        with report.timing("split"):
            split = splitting.compile_pieces(graph, cuts, announced, wrap, report)
    else:
        names = sorted({_torch.op_name(cut.target) or "" for cut in cuts})
        cutting: Any = (
            _torch.partitioned(names, recording.captured_partition) if cuts and found else contextlib.nullcontext({})
        )
        written = _written_inputs(graph, example_inputs, report)
        with report.timing("split") if by_layer else contextlib.nullcontext():
            run = layers.compile_layers(graph, inductor) if by_layer and not cuts else None
        with cutting as more:
            run = run or inductor(graph, example_inputs, **more)
        split = splitting.Split(recipes.make(read_only.announcing, run, written), 1, 1, 1)
    recipes.do(_count, split.pieces, split.capturable, split.compiled)
    if not isinstance(found, layout.Layout):
        return split.run
    if config.cudagraph_padding:
        padding = layout.padding_of(graph.graph, found, config.cudagraph_capture_sizes)
        if isinstance(padding, Reject):
            recipes.do(warn, f"calls cannot be padded, since {padding.reason}")
        else:
            found = attrs.evolve(found, padding=padding)
    settings = Settings(mode, config.cudagraph_capture_sizes, config.cudagraph_borrow_outputs)
    replayer = functools.partial(Replayer, arity=len(example_inputs), has_pieces=bool(cuts), warn=warn)
    return recipes.make(replayer, split.run, found, settings)


def _count(pieces: int, capturable: int, compiled: int) -> None:
    compilation_counter.add(
        num_graphs_seen=1,
        num_piecewise_graphs_seen=pieces,
        num_piecewise_capturable_graphs_seen=capturable,
        num_backend_compilations=compiled,
    )


def _saved(compiled: Any) -> recipes.Call:
    return _torch.load_inductor_code, (_torch.saved_inductor_code(compiled),)


def _written_inputs(piece: fx.GraphModule, inputs: Sequence[Any], report: Report) -> tuple[int, ...] | None:
    found = written_inputs(piece.graph)
    if not isinstance(found, Reject):
        return found
    if report.selections and any(tensor.is_cuda for tensor in tensors_in(inputs)):
        report.near_misses.append(Note("early_loads", f"No weight is loaded early in this graph: {found.reason}.", ""))
    return None


def _tidy_post_grad(graph: fx.Graph) -> None:
    ScatterSplitReplacementPass()(graph)
    drop_round_trips(graph)
    compute_shared_inputs_once(graph)


def _warn_once(config: CompilationConfig, report: Report, why: str) -> None:
    """In each report, and as one warning for all the models that share a config."""
    with _WARNED_LOCK:
        if (note := Note("cudagraphs", why, "")) not in report.fallbacks:
            report.fallbacks.append(note)
        if id(config) not in _WARNED:
            weakref.finalize(config, _WARNED.pop, id(config))
        if why in _WARNED.setdefault(id(config), set()):
            return
        _WARNED[id(config)].add(why)
    warnings.warn(f"Running without CUDA graphs: {why}.", stacklevel=2)
