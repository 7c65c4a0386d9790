"""A download of PyTorch's or CuPy's arrays gives their values as of the call.

Their later writes do not wait for our copies. So the download takes a turn, and there queues a
first step on the caller's own stream: a copy to pinned memory if they are small, and else one on
the device, which the link then carries while the program goes on.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays.array import DeviceArray
from .._arrays.layout import ALIGNMENT, Layout, array_layout, dense_like, offsets_of
from .._cuda.backend import NO_WAIT
from .._cuda.resources import Resources
from .._engine import Lease, address
from .._engine.steps import COPY, DOWNLOAD, Step, flat_copy_step
from .._engine.tuning import LANDING_BYTES
from .._errors import ChangedError, cuda_error
from .._interop import cupy
from .._interop.foreign import Foreign, Loan
from .._scheduler.block import Access, Block
from .._scheduler.lane import READ, Lane
from .._scheduler.op import BORROWING, INTERNAL, Hooks, Operation
from .._scheduler.region import Region
from .._scheduler.scheduler import Scheduler
from .._turns.stream import CurrentStreams
from .._turns.turns import Job, Turns
from .._turns.window import Window
from .._util import MiB, round_up
from .row_index import Rows

DOWNLOAD_NAME = "gpu.download()"
_ALWAYS_FITS = 64 * MiB
_SUMMED_AT_ONCE = 8 * MiB  # Items. A sum may first convert them all.


class Snapshot(Job):
    """One download's. Call `add` for each array, then `land` or `place`, and then `submit`."""

    _reads_host = False

    def __init__(
        self,
        scheduler: Scheduler,
        resources: Resources,
        foreign: Foreign,
        landing: NDArray[np.uint8] | None = None,
    ) -> None:
        """`landing` is a pinned buffer that a copy on the caller's stream may still be writing."""
        super().__init__(CurrentStreams.of_this_thread(resources.backend), None)
        self.make: Callable[[], Any] = bool
        self._scheduler, self._resources, self._foreign = scheduler, resources, foreign
        self.found: list[tuple[Any, Layout, int, object]] = []
        self._moves: list[Callable[[], object]] = []  # What its turn does.
        self._keep: list[object] = []
        self._buffer = landing
        self._landing: Lease[NDArray[np.uint8]] | None = None
        self._landed: list[tuple[NDArray[Any], int]] = []
        self._sums: Any = None  # Where no room was found: checksums from before and after.
        self._sums_on_host = np.zeros(2, np.int64)
        self._window: Window | None = None

    def add(self, array: Any) -> Layout:
        self.found.append((array, *self._foreign.describe_live(array, "the source")))
        return self.found[-1][1]

    def add_host_array(self, array: Any) -> Any:
        """Such as Adam's `step`, which belongs with the weights. Returns what will be its copy."""
        is_numpy, self._reads_host = isinstance(array, np.ndarray), True
        new = np.empty_like(array) if is_numpy else array.new_empty(array.shape)
        self._moves.append(partial(new.__setitem__, ..., array if is_numpy else array.detach()))
        return new

    def land(self) -> list[NDArray[Any]] | None:
        """The results, if they are few enough to go straight to the host."""
        resources, layouts = self._resources, [each[1] for each in self.found]
        offsets = offsets_of(layouts)
        if offsets.pop() > LANDING_BYTES or not all(at.is_flat for at in layouts):
            return None
        if self._buffer is None and not resources.landings:
            return None
        landing = resources.landings.pop() if self._buffer is None else self._buffer
        self._landing = self._scheduler.wakeups.wakeup_fd.lease(landing, resources.landings, False)
        targets = [address(landing) + offset for offset in offsets]
        sizes, sources = [each.nbytes for each in layouts], [each[2] for each in self.found]
        self._moves.append(partial(self._queue, DOWNLOAD, targets, sources, sizes))
        hosts = [np.empty(layout.shape, layout.dtype) for layout in layouts]
        self._landed, self.nbytes = list(zip(hosts, targets, strict=True)), sum(sizes)
        return hosts

    def _queue(
        self, kind: int, targets: Sequence[int], sources: Sequence[int], sizes: Sequence[int]
    ) -> None:
        queue = self._resources.backend.queue
        if status := queue(kind, self.queued_on, targets, sources, sizes, NO_WAIT):
            raise cuda_error(f"{DOWNLOAD_NAME}: a copy on the caller's stream", status)

    def place(self, rows: Rows | None) -> list[DeviceArray] | None:
        """Arrays that will hold the values, or only those rows. None if there is no room."""
        layouts = [_layout_of_copy(each[1], rows) for each in self.found]
        size = sum(layout.block_bytes for layout in layouts)
        memory = self._allocate(size)
        if memory is None:
            self._read_in_place()
            return None
        start, arrays, copies = memory[0], [], []
        lease = Loan(Block(start, size))
        self._keep.append(memory)
        for (array, layout, source, _), new in zip(self.found, layouts, strict=True):
            if not new.nbytes:
                pass
            elif rows is None and (layout.contiguous or new.strides == layout.strides):
                copies.append((start, source, new.nbytes))
            else:
                self._moves.append(partial(self._gather, array, rows, start, new.nbytes))
            arrays.append(DeviceArray(self._scheduler, lease, new, start))
            start += new.block_bytes
        if copies:
            self._moves.append(partial(self._queue, COPY, *zip(*copies, strict=True)))
        return arrays

    def _allocate(self, size: int) -> tuple[int, object] | None:
        """By the arrays' own library, whose memory is ready at once. Ours may need mapping."""
        first, resources = self.found[0][0], self._resources
        size = round_up(size + 1, ALIGNMENT)
        if size > _ALWAYS_FITS and size > resources.backend.free_bytes(resources.context) // 2:
            return None  # The next step needs the rest.
        with suppress(
            MemoryError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
        ):
            if cupy.is_array(first):
                with first.device:
                    memory = sys.modules["cupy"].empty(size, np.uint8)
                return memory.data.ptr, memory
            torch = sys.modules["torch"]
            memory = torch.empty(size, dtype=torch.uint8, device=first.device)
            return memory.data_ptr(), (
                memory,
                resources.backend.admit(Region(memory.data_ptr(), size)),
            )
        return None

    def _gather(self, array: Any, rows: Rows | None, target: int, nbytes: int) -> None:
        with self.streams.entered(self._resources.ordinal):
            if cupy.is_array(array):
                tight = (array if rows is None else array[rows.positions]).copy()
                source = tight.data.ptr
            else:
                tight = _as_integers(array)
                if rows is not None:
                    picked = sys.modules["torch"].from_numpy(rows.positions.copy())
                    tight = tight.index_select(0, picked.to(array.device, non_blocking=True))
                tight = tight.contiguous()
                source = tight.data_ptr()
        self._turns.join(self)
        self._queue(COPY, [target], [source], [nbytes])
        self._turns.join(self)  # Its library may reuse `tight` as soon as this returns.

    def _read_in_place(self) -> None:
        first = self.found[0][0]
        if cupy.is_array(first):
            self._sums = sums = sys.modules["cupy"].zeros(2, np.int64)
            self._sums_address = sums.data.ptr
        else:
            self._sums = sums = first.new_zeros(2, dtype=sys.modules["torch"].int64)
            self._sums_address = sums.data_ptr()
            self._keep.append(self._resources.backend.admit(Region(sums.data_ptr(), sums.nbytes)))
        self._moves.append(partial(self._add_up, 0))

    def _add_up(self, which: int) -> None:
        with self.streams.entered(self._resources.ordinal):
            for array, *_ in self.found:
                if cupy.is_array(array) != cupy.is_array(self._sums):
                    array = sys.modules[
                        "cupy" if cupy.is_array(self._sums) else "torch"
                    ].from_dlpack(array)
                for part in _parts_of(_as_integers(array)):
                    self._sums[which] *= 3  # Or swapping two tensors would change nothing.
                    self._sums[which] += part.sum(dtype=self._sums.dtype)
        self._turns.join(self)

    def submit(
        self, turns: Turns, lane: Lane, steps: list[Step], accesses: list[Access], keep: object
    ) -> Operation[Any]:
        self._turns, self.then = turns, steps
        if self._sums is not None:
            sums = flat_copy_step(DOWNLOAD, self._sums_address, address(self._sums_on_host), 16)
            self.then = [*steps, self.step(), sums]
        scheduler, streams = self._scheduler, self.streams.all
        layouts, sources = [each[1] for each in self.found], [each[2] for each in self.found]
        reads = self._foreign.accesses(layouts, sources, None, READ)
        is_free = turns.is_free()
        at_once = is_free and scheduler.is_ready(lane, accesses + reads, streams)
        may_pass = is_free and not at_once and self._sums is None
        may_pass = may_pass and not (self._reads_host and lane.download in scheduler.ops)
        may_pass = may_pass and scheduler.is_ready(lane, reads, streams, passes_copies=True)
        if (at_once or may_pass) and self._resources.backend.is_paused():
            while self._moves:  # It must not end, nor see a change.
                self._moves.pop()()
            at_once, self.found = False, self.found if self._sums is not None else []
        elif may_pass:  # Only the first step goes ahead of the task's other copies.
            self.then, keep = (), (keep, self._keep)
            first = turns.submit(
                Lane(), DOWNLOAD_NAME, INTERNAL, self, reads, followed=streams, at_once=True
            )
            hooks = Hooks(make=self.result, waits_for=[first])
            return scheduler.submit(
                lane,
                DOWNLOAD_NAME,
                BORROWING,
                steps,
                accesses,
                keep=keep,
                hooks=hooks,
                needs=[first.id],
            )
        op = turns.submit(
            lane,
            DOWNLOAD_NAME,
            BORROWING,
            self,
            accesses + reads,
            keep=keep,
            followed=streams,
            at_once=at_once,
        )
        if not (self.has_returned or op.is_done):
            tensors = [each[0] for each in self.found if not cupy.is_array(each[0])]
            self._window = Window(
                [each for each in tensors if not each.is_inference()], turns, self
            )
        return op

    def perform(self, turns: Turns) -> None:
        window, self._window = self._window, None
        if window is not None and (tensor := window.close()) is not None:
            raise ChangedError(
                f"{DOWNLOAD_NAME}: a tensor of shape {tuple(tensor.shape)} was changed while the "
                "download waited for earlier work. Await it before the next step."
            )
        turns.follow_last(self)
        moves, self._moves = self._moves, [partial(self._add_up, 1)]
        for move in moves:
            move()
        turns.join(self)

    def note_wait(self) -> None:
        if self._window is not None:
            self._window.close()

    def release(self) -> None:
        self.note_wait()
        if self._landing is not None and self.has_returned:
            for host, start in self._landed:
                ctypes.memmove(address(host), start, host.nbytes)
            self._scheduler.moved_by_callers[DOWNLOAD] += self.nbytes
        self.found, self._moves, self._keep, self._landed = [], [], [], []
        self._landing = self._sums = None

    def result(self) -> Any:
        if self._sums_on_host[0] != self._sums_on_host[1]:
            raise ChangedError(
                f"{DOWNLOAD_NAME}: the source changed while it was being read, and the GPU had no "
                "room for a snapshot of it. Await the download before the next step."
            )
        return self.make()


def _layout_of_copy(layout: Layout, rows: Rows | None) -> Layout:
    shape = layout.shape if rows is None else (len(rows.positions), *layout.shape[1:])
    tight = array_layout(layout.dtype, shape)
    return tight if rows is not None or layout.contiguous else dense_like(tight, layout.strides)


def _as_integers(array: Any) -> Any:
    """The same bits in a dtype that every kernel takes."""
    size = array.dtype.itemsize
    name = f"int{min(8 * size, 64)}"
    array = array[..., None] if size > 8 else array
    if cupy.is_array(array):
        return array.view(name)
    return array.detach().view(getattr(sys.modules["torch"], name))


def _parts_of(array: Any) -> list[Any]:
    count = int(np.prod(array.shape))
    if count <= _SUMMED_AT_ONCE:
        return [array]
    if len(array) == 1:
        return _parts_of(array[0])
    return _parts_of(array[: len(array) // 2]) + _parts_of(array[len(array) // 2 :])
