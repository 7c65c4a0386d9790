"""`gpu.pinned_numpy`: pins the buffers that NumPy's allocator hook maps, and takes idle ones back.

The hook cannot wait for the loop, so an array has its buffer before the pool hears of it. Until
the buffer is pinned, copies of the array are staged like any other.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from .._cuda.resources import Resources
from .._engine import NumpyHeap, end_numpy_handler, get_numpy_handler, set_numpy_handler
from .._scheduler.failure import Failure
from .._scheduler.op import Operation
from .._scheduler.scheduler import Scheduler
from .pinned_pool import PinnedPool
from .registration import Registration

_Name = tuple[int, int, int]  # The heap's name for a buffer: its address, its size and a serial.


class _Buffer(Registration):
    def __init__(self, name: _Name) -> None:
        super().__init__(*name[:2])
        self.name = name
        self.is_leaving = self.is_disowned = False  # Set first, so that a repair can finish.


class PinnedNumpy:
    def __init__(self, scheduler: Scheduler, resources: Resources, pool: PinnedPool) -> None:
        self._scheduler = scheduler
        self._resources = resources
        self._pool = pool
        self._heap: NumpyHeap | None = None  # Made by the first block.
        self._buffers: dict[_Name, _Buffer] = {}
        self._new: list[_Name] = []
        self._collect = scheduler.guard.protect(self._take_in_new)
        scheduler.on_repair(self._repair)

    @contextmanager
    def block(self) -> Iterator[None]:
        self._scheduler.enter()
        heap = self._heap or self._make_heap()
        self._pool.cache = self
        self._pool.collect()
        previous, handler = get_numpy_handler(), heap.handler()
        try:
            set_numpy_handler(handler)
            yield
        finally:
            end_numpy_handler(handler)  # Child tasks and threads have copies of the context.
            set_numpy_handler(previous)

    def _make_heap(self) -> NumpyHeap:
        # Even with the pool full of idle buffers, there is room for new ones to replace them.
        most_kept = self._pool.limit + self._pool.most_lent
        heap = NumpyHeap(self._scheduler.wakeups.wakeup_fd.fd, min(most_kept, 1 << 62))
        self._resources.teardown.after_exports(heap.close)  # Everything is unpinned by then.
        self._scheduler.on_stop.append(lambda _: heap.stop())
        self._heap = heap
        return heap

    def in_use(self) -> int:
        return self._heap.in_use() if self._heap else 0

    def allow(self, nbytes: int) -> None:
        if self._heap:
            self._heap.allow(min(nbytes, 1 << 62))

    def collect(self) -> bool:
        """Returns whether an array may have been freed that a task is waiting for."""
        has_news = self._heap is not None and self._heap.take_new(self._new)
        if self._new and self._scheduler.guard.settle():
            self._collect()
        return has_news

    def idle(self) -> list[Registration]:
        names = self._heap.idle() if self._heap else []
        known = (self._buffers.get(name) for name in names)
        return [buffer for buffer in known if buffer and buffer.pinning]

    def give_back(self, buffer: Registration) -> Operation[None] | None:
        """Unpin an idle buffer, unless another thread has just made an array in it."""
        assert self._heap is not None and isinstance(buffer, _Buffer)
        buffer.is_leaving = True
        if not self._heap.withdraw(buffer.name, False):
            buffer.is_leaving = False
            return None
        op = self._pool.unpin(buffer, partial(self._unpinned, buffer))
        self._forget(buffer)
        return op

    def _take_in_new(self) -> None:
        new = self._new.copy()  # They leave the list last, so that Ctrl-C loses none.
        for name in new:
            if name not in self._buffers:
                self._buffers[name] = _Buffer(name)
        del self._new[: len(new)]
        for name in new:
            self._take_in(self._buffers[name])

    def _take_in(self, buffer: _Buffer) -> None:
        if self._scheduler.stop_reason is not None:
            return
        if self._pool.add(buffer, None, is_in_use=False):
            self._pool.pin(buffer, "gpu.pinned_numpy()", partial(self._pinned, buffer))
        else:
            self._disown(buffer)

    def _pinned(self, buffer: _Buffer, failure: Failure | None) -> None:
        # When the device is lost or closed, a pin that is reported as failed may yet succeed.
        if failure is not None and self._scheduler.stop_reason is None:
            self._disown(buffer)

    def _unpinned(self, buffer: _Buffer, failure: Failure | None) -> None:
        if failure is None:  # Otherwise closing tries again.
            self._disown(buffer)

    def _disown(self, buffer: _Buffer) -> None:
        """An array that has the buffer keeps it, as ordinary memory."""
        assert self._heap is not None
        buffer.is_disowned = True
        self._heap.withdraw(buffer.name, True)
        self._resources.pinned.discard(buffer.pages)
        self._resources.driver_thread.submit(partial(self._heap.disown, buffer.name))
        self._forget(buffer)

    def _forget(self, buffer: _Buffer) -> None:
        self._pool.remove(buffer)
        self._buffers.pop(buffer.name, None)

    def _repair(self) -> None:
        for buffer in list(self._buffers.values()):
            if buffer.is_disowned:
                self._disown(buffer)
            elif buffer.is_leaving and self._scheduler.stop_reason is None:
                self.give_back(buffer)
            elif buffer.pinning is None:
                self._take_in(buffer)
