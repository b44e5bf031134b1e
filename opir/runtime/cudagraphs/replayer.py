"""Picking or making the recording for each call.

A recording is found by all that it has baked in: shapes, plain values, the addresses of tensors used in place, and
the forward context if it was read. So a change leads to a new capture, and never to a stale replay.

Arguments are copied to fixed places, unless the call can also reach their memory in another way: through the forward
context, or through what its own code holds. A copy would hide the writes on one way from the reads on the other.
"""

import bisect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.ir.overlap import is_expanded
from opir.runtime.config import CUDAGraphMode
from opir.runtime.context import CONTEXT
from opir.runtime.cudagraphs.keys import addresses, baked_in, describe
from opir.runtime.cudagraphs.layout import Layout, Padding
from opir.runtime.cudagraphs.pool import Pool, address
from opir.runtime.cudagraphs.recording import ACTIVE, Recording
from opir.runtime.cudagraphs.shortcut import Places, Shortcut
from opir.runtime.fingerprint import Fingerprint, fingerprint

_LARGE_BYTES = 1 << 20
_MOST_RECORDINGS = 64
KEEPS_CHANGING = "shapes, addresses, values or the forward context keep changing, so calls run uncaptured"
_data_ptr = Tensor.data_ptr


@attrs.frozen
class Settings:
    """The part of a config that says what to capture, and how to return its results."""

    mode: CUDAGraphMode
    sizes: tuple[int, ...]
    borrow_outputs: bool


@attrs.frozen
class _Entry:
    recording: Recording
    slots: list[int]
    buffers: list[Tensor]
    """Where the arguments at `slots` are copied to."""
    written: list[tuple[int, Tensor]]
    copied_out: list[bool]


@attrs.define
class _Kind:
    """Calls of one shape."""

    large: list[int]
    """Arguments that are used in place though the caller passes them, such as a KV cache."""
    shared: tuple[int, ...]
    """Those of them that the call also reaches in another way."""
    entries: dict[Any, _Entry] = attrs.Factory(dict)


@attrs.define
class _Surroundings:
    """What a call can reach besides its tensor arguments."""

    state: Any
    memory: set[int]
    """The storages of what the function holds."""
    _metadata: Fingerprint | None = None

    def metadata(self) -> Fingerprint:
        if self._metadata is None:
            self._metadata = fingerprint(CONTEXT.forward.metadata)
        return self._metadata


class Replayer:
    """Wraps a function from flat arguments to a flat sequence of results.

    `state` is given the arguments. It returns a key for what the function holds, and the storages among that.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        layout: Layout,
        settings: Settings,
        *,
        arity: int,
        has_pieces: bool,
        warn: Callable[[str], None],
        state: Callable[[Sequence[Any]], tuple[Any, set[int]]] | None = None,
    ) -> None:
        self._function, self._layout, self._settings = function, layout, settings
        self._has_pieces, self._warn, self._state = has_pieces, warn, state
        self._fixed = list(layout.fixed)
        self._passed = sorted(set(range(arity)) - set(layout.fixed))
        self._exposed = [slot for slot in self._passed if layout.exposed is None or slot in layout.exposed]
        self._held_by_ops: set[int] = set()
        self._searches_tables = False
        self._look_into_ops()
        self._last_addresses: tuple[list[int | None], bytes] | None = None
        self._kinds: dict[Any, _Kind] = {}
        self._shortcuts: dict[int, Shortcut] = {}
        """For each number of rows, the way to the recording that was last replayed."""
        self._buffers: dict[Any, Tensor] = {}
        self._room = _MOST_RECORDINGS + 4 * len(settings.sizes)
        self._reads_context = False
        self._pool = Pool.of(layout.device)

    def anew(self) -> "Replayer":
        """One for the same function, with recordings of its own."""
        arity, settings = len(self._fixed) + len(self._passed), self._settings
        more: Any = {"has_pieces": self._has_pieces, "warn": self._warn, "state": self._state}
        return Replayer(self._function, self._layout, settings, arity=arity, **more)

    def __call__(self, *args: Any) -> Sequence[Any]:
        context, sizes, place = CONTEXT.forward, self._settings.sizes, self._layout.tokens
        mode = context.cudagraph_runtime_mode or self._settings.mode
        if mode is CUDAGraphMode.NONE or ACTIVE.inside_call or torch.cuda.is_current_stream_capturing():
            return self._run(args, None)
        rows = args[place[0]].shape[place[1]] if place else 0
        tokens = context.batch_descriptor.num_tokens if context.batch_descriptor else rows
        piecewise = mode is CUDAGraphMode.PIECEWISE and self._has_pieces
        usual = not piecewise and tokens == rows
        if usual and (shortcut := self._shortcuts.get(rows)) and shortcut.fits(args):
            return shortcut.replay(args)
        padding = self._layout.padding
        pads = (
            padding and rows and rows not in sizes and (at := bisect.bisect(padding.sizes, rows)) < len(padding.sizes)
        )
        if not pads and sizes and tokens not in sizes:
            return self._run(args, None)
        around = self._surroundings(args)
        if padding and pads:
            return self._padded(args, around, padding, rows, padding.sizes[at], piecewise)
        return self._replay(args, around, rows, piecewise, usual)

    def _run(self, args: Sequence[Any], recording: Recording | None, whole: bool = False) -> Sequence[Any]:
        outer = ACTIVE.recording, ACTIVE.inside_call
        try:
            ACTIVE.recording, ACTIVE.inside_call = None if whole else recording, outer[1] or recording is not None
            return recording.run_graph(self._function, args) if recording and whole else self._function(*args)
        finally:
            ACTIVE.recording, ACTIVE.inside_call = outer

    def _surroundings(self, args: Sequence[Any]) -> _Surroundings:
        return _Surroundings(*self._state(args)) if self._state else _Surroundings(None, self._held_by_ops)

    def _look_into_ops(self) -> None:
        """This may lead through a whole engine, so it is done for each recording and not for each call."""
        if self._exposed:
            code = [function for name in self._layout.unknown_ops for function in _torch.implementations(name)]
            self._held_by_ops |= addresses(fingerprint(code).arrays)

    def _shared(self, args: Sequence[Any], around: _Surroundings) -> tuple[int, ...]:
        if not self._exposed:
            return ()
        memory = around.memory | addresses(fingerprint(CONTEXT.forward.metadata, tables=self._searches_tables).arrays)
        return tuple(slot for slot in self._exposed if memory and _on_gpu(args[slot]) and address(args[slot]) in memory)

    def _find(
        self, args: Sequence[Any], around: _Surroundings, rows: int, piecewise: bool
    ) -> tuple[Any, _Kind, _Entry | None]:
        with _torch.no_function_modes():
            shared = self._shared(args, around)
            shape = (piecewise, shared, *[describe(args[slot]) for slot in self._passed])
            kind = self._kinds.get(shape) or _Kind(sorted({*self._large(args, rows), *shared}), shared)
            return shape, kind, kind.entries.get(self._key(args, around, kind, piecewise))

    def _replay(
        self, args: Sequence[Any], around: _Surroundings, rows: int, piecewise: bool, usual: bool = False
    ) -> Sequence[Any]:
        """A `usual` call is one that looks for a shortcut. Only such a call leaves one."""
        shape, kind, entry = self._find(args, around, rows, piecewise)
        if entry is None:
            if self._room <= 0:
                self._warn(KEEPS_CHANGING)
                return self._run(args, None)
            self._look_into_ops()
            if self._exposed:  # a replay looks into lists of numbers only if a recording has found a tensor in one
                outside = fingerprint(CONTEXT.forward.metadata, tables=False).arrays
                self._searches_tables |= len(around.metadata().arrays) > len(outside)
            shape, kind, entry = self._find(args, around, rows, piecewise)
        written = self._layout.written if entry is None else [slot for slot, _ in entry.written]
        if self._aliased(args, written, kind.large):
            return self._run(args, None)
        with self._pool.lock:
            self._pool.follow_last_call()
            if entry is None:  # another thread may have recorded it meanwhile
                kind = self._kinds.setdefault(shape, kind)
                entry = kind.entries.get(self._key(args, self._surroundings(args), kind, piecewise))
            if entry is None:
                entry, results = self._record(args, kind, rows, piecewise)
            else:
                if usual:
                    self._note_shortcut(args, kind, entry, rows)
                entry.recording.rewind()
                results = self._run(_staged(args, entry.slots, entry.buffers), entry.recording, not piecewise)
            for slot, buffer in entry.written:
                args[slot].copy_(buffer)
            return [out.clone() if copied else out for out, copied in zip(results, entry.copied_out, strict=True)]

    def _note_shortcut(self, args: Sequence[Any], kind: _Kind, entry: _Entry, rows: int) -> None:
        """There is one if the arguments alone pick the recording, and nothing is copied back into them."""
        if self._exposed or self._state or self._reads_context or entry.written:
            return
        tensors = [*entry.slots, *kind.large]
        numbers = [slot for slot in self._passed if slot not in tensors]
        simple = all(type(args[slot]) is int for slot in numbers) and not any(args[n].requires_grad for n in tensors)
        if simple and (lone := entry.recording.lone_graph()):
            places = Places(entry.slots, kind.large, self._fixed, numbers)
            self._shortcuts[rows] = Shortcut(self._pool, args, places, entry.buffers, *lone, entry.copied_out)

    def _aliased(self, args: Sequence[Any], written: Collection[int] | None, large: Collection[int]) -> bool:
        """Would copying the arguments apart hide a write to one from a read of another? If so, this warns."""
        if written is not None and not written:
            return False
        copied = [slot for slot in self._passed if _on_gpu(args[slot]) and slot not in large]
        aliased = any(
            _torch.shares_storage(args[slot], args[other])
            for slot in (self._passed if written is None else written)
            if _on_gpu(args[slot])
            for other in (range(len(args)) if slot in copied else copied)
            if other != slot and _on_gpu(args[other])
        )
        if aliased:
            self._warn("arguments that may be written share memory")
        return aliased

    def _key(self, args: Sequence[Any], around: _Surroundings, kind: _Kind, piecewise: bool) -> Any:
        context, baked = CONTEXT.forward, self._reads_context and not piecewise
        return (
            tuple([_data_ptr(args[slot]) for slot in kind.large]),
            self._fixed_addresses(args),
            baked and (baked_in(around.metadata()), context.batch_descriptor),
            around.state,
        )

    def _fixed_addresses(self, args: Sequence[Any]) -> bytes:
        """They seldom change, and comparing them takes a tenth of the time of reading them."""
        last = self._last_addresses
        if last is None or not _torch.addresses_are(list(args), last[0], self._fixed):
            found: list[int | None] = [None] * len(args)
            for slot in self._fixed:
                found[slot] = _data_ptr(args[slot])
            last = self._last_addresses = found, repr(found).encode()
        return last[1]

    def _large(self, args: Sequence[Any], rows: int) -> list[int]:
        def stays(slot: int, arg: Tensor) -> bool:
            return is_expanded(arg) or (
                arg.nbytes > _LARGE_BYTES and (slot in (self._layout.written or ()) or rows not in arg.shape)
            )

        return [slot for slot in self._passed if _on_gpu(args[slot]) and stays(slot, args[slot])]

    def _record(self, args: Sequence[Any], kind: _Kind, rows: int, piecewise: bool) -> tuple[_Entry, Sequence[Any]]:
        known = self._layout.written
        if kind.entries:
            # A large argument that has moved will move again: copy it from now on, unless it is a cache.
            before = next(iter(kind.entries))[0]
            moved = [slot for slot, was in zip(kind.large, before, strict=True) if was != _data_ptr(args[slot])]
            stay = {*(known or ()), *kind.shared}
            if copied := {slot for slot in moved if slot not in stay and not is_expanded(args[slot])}:
                kind.large, kind.entries = [slot for slot in kind.large if slot not in copied], {}
        recording = Recording(self._pool, self._buffers, rows, max(self._settings.sizes, default=0))
        in_place = [args[slot] for slot in (*self._layout.fixed, *kind.large)]
        recording.keep_in_place(in_place)
        slots = [slot for slot in self._passed if _on_gpu(args[slot]) and slot not in kind.large]
        buffers = [recording.buffer_for(slot, args[slot]) for slot in slots]
        inputs = _staged(args, slots, buffers)
        versions, reads = [_torch.version(buffer) for buffer in buffers], CONTEXT.forward_reads
        results = self._run(inputs, recording, not piecewise)
        self._reads_context |= not piecewise and CONTEXT.forward_reads > reads

        def was_written(slot: int, buffer: Tensor, version: int) -> bool:
            if known is not None:
                return slot in known
            # A raw kernel leaves the version alone.
            return _torch.version(buffer) != version or not torch.equal(_bits(buffer), _bits(args[slot]))

        written = [
            (slot, buffer)
            for slot, buffer, v in zip(slots, buffers, versions, strict=True)
            if was_written(slot, buffer, v)
        ]
        own = set(map(address, in_place))
        copies = [_on_gpu(out) and address(out) not in own and not self._settings.borrow_outputs for out in results]
        key = self._key(args, self._surroundings(args), kind, piecewise)
        entry = kind.entries[key] = _Entry(recording, slots, buffers, written, copies)
        self._room -= 1
        # Borrowed results must not hold on to their memory either.
        return entry, [self._pool.lend(out) if _on_gpu(out) and recording.in_pool(out) else out for out in results]

    def _padded(
        self, args: Sequence[Any], around: _Surroundings, padding: Padding, rows: int, size: int, piecewise: bool
    ) -> Sequence[Any]:
        def real(tensor: Tensor, dims: Sequence[int]) -> Tensor:
            for dim in dims:
                tensor = tensor.narrow(dim, 0, rows)
            return tensor

        if not padding.inputs.keys().isdisjoint(self._shared(args, around)):
            self._warn("an argument that needs padding is also reached through the forward context or a global")
            return self._run(args, None)
        if self._aliased(args, self._layout.written, [slot for slot in self._passed if slot not in padding.inputs]):
            return self._run(args, None)
        padded = list(args)
        for slot, dims in padding.inputs.items():
            padded[slot] = size
            if dims:
                padded[slot] = args[slot].new_zeros([size if d in dims else n for d, n in enumerate(args[slot].shape)])
                real(padded[slot], dims).copy_(args[slot])
        results = self._replay(padded, around, size, piecewise)
        for slot, dims in padding.inputs.items():
            if dims and (self._layout.written is None or slot in self._layout.written) and not is_expanded(args[slot]):
                args[slot].copy_(real(padded[slot], dims))
        outputs = padding.outputs or [(0,) if _on_gpu(out) and out.shape[:1] == (size,) else () for out in results]
        return [real(out, dims) for out, dims in zip(results, outputs, strict=True)]


def _on_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def _staged(args: Sequence[Any], slots: list[int], buffers: list[Tensor]) -> list[Any]:
    inputs = list(args)
    for slot, buffer in zip(slots, buffers, strict=True):
        inputs[slot] = buffer
    _torch.copy_all(buffers, [args[slot].detach() if args[slot].requires_grad else args[slot] for slot in slots])
    return inputs


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)
