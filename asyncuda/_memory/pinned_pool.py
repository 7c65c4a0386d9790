"""The pinned pool: host arrays that cross the link without staging."""

import mmap
from bisect import bisect_right, insort
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._engine.steps import pin_step, unpin_step
from .._errors import OutOfMemoryError
from .._layout.layout import Layout
from .._layout.region import array_at
from .._ordering.dependencies import Lane
from .._ordering.failure import Failure
from .._ordering.memory_usage import MemoryUsage
from .._resources.host_memory import Mapping
from .._resources.resources import Resources
from .._scheduler.op import Op
from .._scheduler.scheduler import Scheduler
from .._util.checks import round_up
from .._util.units import MiB
from .free_ranges import FreeRanges
from .wait_queue import WaitQueue

_LARGEST_SLAB = 2 * MiB
_address, _size = attrgetter("address"), attrgetter("size")


class _Arena:
    """One registration with the driver. CUDA refuses a copy that spans two."""

    def __init__(self, mapping: Mapping, free: FreeRanges) -> None:
        self.mapping = mapping
        self.address = mapping.address
        self.size = mapping.size
        self.free = free
        self.ready: Op[None] | None = None  # Pins it. None while it is being made or given back.
        self.loans: set[_Loan] = set()
        self.failed = False


@dataclass(eq=False, slots=True)
class _Loan:
    arena: _Arena
    address: int
    size: int
    usage: MemoryUsage | None


class PinnedPool:
    def __init__(self, scheduler: Scheduler, resources: Resources) -> None:
        self.in_use = 0
        self._scheduler = scheduler
        self._resources = resources
        self._budget = resources.pinned_limit
        self._staging = self.held = resources.tuning.ring_bytes
        self.limit = (self._budget - self._staging) // mmap.PAGESIZE * mmap.PAGESIZE  # For arrays.
        self._slab_bytes = min(_LARGEST_SLAB, round_up(self._budget // 32, mmap.PAGESIZE))
        # Kept apart, so that a small array never stops a big arena from being given back.
        self._slab_ranges, self._big_ranges = FreeRanges(), FreeRanges()
        self._arenas: list[_Arena] = []
        self._returned: list[_Loan] = []
        self._wait_queue = WaitQueue(scheduler, self)
        self._lane = Lane()
        self._take = scheduler.guard.protect(self._lend_out)
        self._collect = scheduler.guard.protect(self._take_back)
        scheduler.on_repair(self._repair)
        scheduler.wakeups.listeners.append(self.collect)

    async def new_array(self, layout: Layout) -> NDArray[Any]:
        """A new pinned array. If there is no room, wait for it."""
        self._scheduler.enter()
        if layout.nbytes > self.limit:
            raise OutOfMemoryError(
                f"gpu.pinned(): {layout.nbytes:,} bytes can never fit: pinned_limit is "
                f"{self._budget:,}, of which staging keeps {self._staging:,}. Raise pinned_limit, "
                "or use an ordinary array, which may be of any size."
            )
        if not layout.nbytes:
            await self._scheduler.follow(Lane(), ())
            return np.empty(layout.shape, layout.dtype)
        array, ready = await self._wait_queue.take(
            partial(self._take, layout, make_room=True), layout.block_bytes
        )
        try:
            await ready
        except BaseException:
            del array  # Or the traceback would keep it.
            raise
        return array

    def lend(self, layout: Layout) -> tuple[NDArray[Any], Op[None]] | None:
        """An array for a download's result and the operation that pins it, if there is room now."""
        self.collect()
        if self._wait_queue.waiting or self.in_use + layout.block_bytes > self._budget // 2:
            return None
        return self._take(layout, make_room=False)

    def holds(self, address: int) -> bool:
        arena = self._arena_at(address)
        return arena is not None and address < arena.address + arena.size

    def _arena_at(self, address: int) -> _Arena | None:
        index = bisect_right(self._arenas, address, key=_address)
        return self._arenas[index - 1] if index else None

    def live_bytes(self) -> int:
        self.collect()
        return self.in_use

    def trim(self) -> list[Op[None]]:
        self.collect()
        give_back = self._scheduler.guard.protect(self._give_back)
        return [give_back(arena) for arena in list(self._arenas) if not arena.loans]

    def collect(self) -> None:
        if self._returned and self._scheduler.guard.settle():
            self._collect()

    def _take_back(self) -> None:
        taken = self._returned.copy()  # They leave the list last, so that Ctrl-C loses none.
        for loan in taken:
            arena = loan.arena
            if loan not in arena.loans:
                continue
            arena.loans.remove(loan)
            self.in_use -= loan.size
            if loan.usage is not None:
                loan.usage.charge(self, -loan.size)
            if not arena.failed:
                arena.free.add(loan.address, loan.size)
            elif not arena.loans:
                self._discard(arena)
        del self._returned[: len(taken)]
        self._wait_queue.wake_first()

    def _lend_out(self, layout: Layout, *, make_room: bool) -> tuple[NDArray[Any], Op[None]] | None:
        if self._returned:
            self._take_back()
        size = layout.block_bytes
        found = self._find_room(size, make_room)
        if found is None:
            return None
        arena, address = found
        assert arena.ready is not None
        arena.free.cut(address, address, size)
        self.in_use += size
        loan = _Loan(arena, address, size, self._scheduler.usage.get())
        if loan.usage is not None:
            loan.usage.charge(self, size)
        lease = self._scheduler.wakeups.wakeup_fd.lease(loan, self._returned, False)
        arena.loans.add(loan)  # After it has a lease, or nothing would ever take it out.
        return array_at(address, layout.shape, None, layout.dtype, lease), arena.ready

    def _find_room(self, size: int, make_room: bool) -> tuple[_Arena, int] | None:
        is_small = size <= self._slab_bytes // 2
        free = self._slab_ranges if is_small else self._big_ranges
        # A live array keeps its whole arena pinned, so do not put it in a far bigger one.
        largest = size + max(size // 8, self._budget // 32, self._slab_bytes)
        if found := self._best_fit(free, size, largest):
            return found
        tight = round_up(size, mmap.PAGESIZE)
        if make_room or self._has_idle_arena_over(largest):
            self._make_room(tight)
        room = (self._budget - self.held) // mmap.PAGESIZE * mmap.PAGESIZE
        if tight <= room:
            self._grow(min(self._slab_bytes, room) if is_small else tight, free)
            return self._best_fit(free, size, largest)
        if make_room:  # Any arena is better than waiting.
            largest = self._budget
        both = (
            self._best_fit(each, size, largest) for each in (self._slab_ranges, self._big_ranges)
        )
        return next(filter(None, both), None)

    def _best_fit(self, free: FreeRanges, size: int, largest: int) -> tuple[_Arena, int] | None:
        for start, room in free.at_least(size):
            arena = self._arena_at(start)
            if room > largest:
                break
            if arena is not None and arena.size <= largest:
                return arena, start
        return None

    def _has_idle_arena_over(self, largest: int) -> bool:
        return any(arena.size > largest and not arena.loans for arena in self._arenas)

    def _grow(self, size: int, free: FreeRanges) -> None:
        arena = _Arena(Mapping(size), free)
        self._resources.pinned.add(arena.mapping)
        insort(self._arenas, arena, key=_address)
        step, on_done = pin_step(arena.address, size), partial(self._pinned, arena)
        arena.ready = self._scheduler.memory_step(self._lane, "gpu.pinned()", step, on_done)
        free.add(arena.address, size)
        self.held += size

    def _pinned(self, arena: _Arena, failure: Failure | None) -> None:
        """If pinning failed, results already lent from the arena still work: they are staged."""
        arena.failed = failure is not None
        if not arena.failed or arena not in self._arenas:
            return
        for start, _ in list(arena.free.at_least(1)):
            if 0 <= start - arena.address < arena.size:
                arena.free.pop(start)
        if not arena.loans:
            self._discard(arena)

    def _discard(self, arena: _Arena) -> None:
        self._forget(arena)
        # When the device is lost or closed, a pin that is reported as failed may yet succeed.
        if self._scheduler.stop_reason is None:
            self._resources.pinned.discard(arena.mapping)

    def _make_room(self, size: int) -> None:
        idle = sorted((arena for arena in self._arenas if not arena.loans), key=_size)
        if self.held - sum(map(_size, idle)) + size <= self._budget:
            while self.held + size > self._budget:
                self._give_back(idle.pop())

    def _give_back(self, arena: _Arena) -> Op[None]:
        arena.ready = None
        if arena.free.size_starting_at(arena.address):
            arena.free.pop(arena.address)
        # The pool's steps share a lane, so this is unpinned before its replacement is pinned.
        step, on_done = unpin_step(arena.address, arena.size), partial(self._unpinned, arena)
        op = self._scheduler.memory_step(self._lane, "gpu.trim()", step, on_done)
        self._forget(arena)
        return op

    def _unpinned(self, arena: _Arena, failure: Failure | None) -> None:
        if failure is None:  # Otherwise closing tries again.
            self._resources.pinned.discard(arena.mapping)
            self._resources.driver_thread.submit(arena.mapping.close)

    def _forget(self, arena: _Arena) -> None:
        self._arenas.remove(arena)
        self.held -= arena.size
        self._wait_queue.wake_first()

    def _repair(self) -> None:
        self.held = self._staging + sum(map(_size, self._arenas))
        self.in_use = sum(loan.size for arena in self._arenas for loan in arena.loans)
        for free in (self._slab_ranges, self._big_ranges):
            usable = [each for each in self._arenas if each.free is free and not each.failed]
            used = [(loan.address, loan.size) for arena in usable for loan in arena.loans]
            free.reset([(arena.address, arena.size) for arena in usable], used)
        for arena in list(self._arenas):
            is_useless = arena.ready is None or (arena.failed and not arena.loans)
            if is_useless and self._scheduler.stop_reason is None:
                self._give_back(arena)
        self._wait_queue.wake_first()
