"""The pinned pool: host arrays that cross the link without staging."""

import mmap
from bisect import bisect_right, insort
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._arrays.layout import Layout
from .._cuda.host_pages import Mapping
from .._cuda.resources import Resources
from .._engine.steps import pin_step, unpin_step
from .._errors import OutOfMemoryError
from .._scheduler.failure import Failure
from .._scheduler.lane import Lane
from .._scheduler.memory_usage import MemoryUsage
from .._scheduler.op import OnDone, Operation
from .._scheduler.region import array_at
from .._scheduler.scheduler import Scheduler
from .._util import MiB, round_up
from .free_ranges import FreeRanges
from .registration import Registration, find_unrecorded_steps
from .wait_queue import WaitQueue

_T = TypeVar("_T")
_LARGEST_SLAB = 2 * MiB
_address, _size = attrgetter("address"), attrgetter("size")


class _Arena:
    """One registration with the driver. CUDA refuses a copy that spans two."""

    def __init__(self, mapping: Mapping, free: FreeRanges) -> None:
        self.mapping = mapping
        self.address = mapping.address
        self.size = mapping.size
        self.free = free
        self.ready: Operation[None] | None = (
            None  # Pins it. None while it is being made or given back.
        )
        self.loans: set[_Loan] = set()
        self.failed = False

    def is_pinned(self) -> bool:
        return self.ready is not None and self.ready.is_done


@dataclass(eq=False, slots=True)
class _Loan:
    arena: _Arena
    address: int
    size: int
    usage: MemoryUsage | None


class Cache(Protocol):
    """Lends registrations of its own, on any thread, and keeps those that are idle."""

    def in_use(self) -> int: ...
    def allow(self, nbytes: int) -> None: ...
    def collect(self) -> bool: ...
    def idle(self) -> list[Registration]: ...
    def give_back(self, idle: Registration, /) -> Operation[None] | None: ...


class PinnedPool:
    def __init__(self, scheduler: Scheduler, resources: Resources) -> None:
        self.cache: Cache | None = None
        self.changes = 0  # Counts the registrations that have come and gone.
        self._in_use = 0  # Apart from the cache's.
        self._scheduler = scheduler
        self._resources = resources
        self._budget = resources.pinned_limit
        self._staging = self.held = resources.tuning.ring_bytes
        self.limit = (self._budget - self._staging) // mmap.PAGESIZE * mmap.PAGESIZE  # For arrays.
        self.most_lent = self._budget // 2  # Downloads and NumPy leave the rest to those who ask.
        self._slab_bytes = min(_LARGEST_SLAB, round_up(self._budget // 32, mmap.PAGESIZE))
        # Kept apart, so that a small array never stops a big arena from being given back.
        self._slab_ranges, self._big_ranges = FreeRanges(), FreeRanges()
        self._arenas: list[_Arena] = []
        self._registrations: list[Registration] = []
        self._returned: list[_Loan] = []
        self._wait_queue = WaitQueue(scheduler, self, "pinned_limit", self.in_use_once_collected)
        self._lane = Lane()
        self._take = scheduler.guard.protect(self._lend_out)
        self._take_ready = scheduler.guard.protect(self._lend_ready)
        self._collect = scheduler.guard.protect(self._take_back)
        scheduler.on_repair(self._repair)
        scheduler.wakeups.listeners.append(self.collect)

    @property
    def in_use(self) -> int:
        return self._in_use + (self.cache.in_use() if self.cache else 0)

    def in_use_once_collected(self) -> int:
        """`in_use`, less the arrays that were dropped. It only reads, so any thread may ask."""
        in_use = self.in_use
        dropped = (loan for loan in self._returned.copy() if loan in loan.arena.loans)
        return max(0, in_use - sum(map(_size, dropped)))

    def check_size(self, nbytes: int, name: str, way_out: str) -> None:
        if nbytes > self.limit:
            raise OutOfMemoryError(
                f"{name}: {nbytes:,} bytes can never fit: pinned_limit is {self._budget:,}, of "
                f"which staging keeps {self._staging:,}. Raise pinned_limit, {way_out}."
            )

    async def when_there_is_room(self, attempt: Callable[[], _T | None], size: int) -> _T:
        def try_now() -> _T | None:
            self.collect()  # The cache must know that we wait, or its frees would not wake us.
            return attempt()

        try:
            return await self._wait_queue.take(try_now, size)
        finally:
            self._update_allowance()

    async def new_array(self, layout: Layout) -> NDArray[Any]:
        """A new pinned array. If there is no room, wait for it."""
        self._scheduler.enter()
        way_out = "or use an ordinary array, which may be of any size"
        self.check_size(layout.nbytes, "gpu.pinned()", way_out)
        if not layout.nbytes:
            await self._scheduler.follow(Lane(), ())
            return np.empty(layout.shape, layout.dtype)
        array, ready = await self.when_there_is_room(
            partial(self._take, layout), layout.block_bytes
        )
        try:
            await ready
        except BaseException:
            del array  # Or the traceback would keep it.
            raise
        return array

    async def spare_array(self, layout: Layout) -> NDArray[Any] | None:
        """For what can do without: it waits for no room, and leaves half of the pool to others."""
        with suppress(OutOfMemoryError):
            if self.may_lend(layout.block_bytes) and (found := self._take(layout)):
                await found[1]
                return found[0]
        return None

    def may_lend(self, size: int) -> bool:
        self.collect()
        return not self._wait_queue.waiting and self.in_use + size <= self.most_lent

    def lend(self, layout: Layout) -> NDArray[Any] | None:
        """An array for a download's result, if there is room that is already pinned."""
        return self._take_ready(layout)

    def grow_in_background(self, size: int, most_pending: int) -> None:
        """Start to pin room for a result, unless `most_pending` bytes are already on their way."""
        pending = sum(arena.size for arena in self._arenas if not arena.is_pinned())
        if pending < most_pending and self.in_use + pending + size <= self.most_lent:
            self._scheduler.guard.protect(self._grow_for_result)(size)

    def add(self, new: Registration, usage: MemoryUsage | None, *, is_in_use: bool) -> bool:
        """Count it against the limit, if room can be made. Call this inside a guarded update."""
        if self._place_of(new) is not None:
            return True
        if self._returned:
            self._take_back()
        self._make_room(new.size)
        if self.held + new.size > self._budget:
            return False
        new.is_in_use, new.usage = is_in_use, usage
        insort(self._registrations, new, key=_address)
        self._count(new, new.size)
        return True

    def remove(self, old: Registration) -> None:
        if (place := self._place_of(old)) is not None:
            del self._registrations[place]
            self._count(old, -old.size)
            self._wait_queue.wake_first()

    def pin(self, new: Registration, name: str, on_done: OnDone) -> None:
        self._resources.pinned.add(new.pages)
        new.pin(self._scheduler, self._lane, name, on_done)

    def unpin(self, idle: Registration, on_done: OnDone) -> Operation[None]:
        return idle.unpin(self._scheduler, self._lane, "gpu.trim()", on_done, ())

    def _place_of(self, registration: Registration) -> int | None:
        index = bisect_right(self._registrations, registration.address, key=_address) - 1
        return index if index >= 0 and self._registrations[index] is registration else None

    def _count(self, registration: Registration, size: int) -> None:
        self.changes += 1
        self.held += size
        if registration.is_in_use:
            self._charge(registration.usage, size)

    def _charge(self, usage: MemoryUsage | None, size: int) -> None:
        self._in_use += size
        if usage is not None:
            usage.charge(self, size)
        self._update_allowance()

    def _update_allowance(self) -> None:
        if self.cache:
            self.cache.allow(0 if self._wait_queue.waiting else self.most_lent - self._in_use)

    def holds(self, address: int) -> bool:
        arena = self._arena_at(address)
        if arena is not None and address < arena.address + arena.size:
            return True
        index = bisect_right(self._registrations, address, key=_address)
        return index > 0 and self._registrations[index - 1].holds(address, address + 1)

    def _arena_at(self, address: int) -> _Arena | None:
        index = bisect_right(self._arenas, address, key=_address)
        return self._arenas[index - 1] if index else None

    def live_bytes(self) -> int:
        self.collect()
        return self._in_use

    def trim(self) -> list[Operation[None]]:
        self.collect()
        evict = self._scheduler.guard.protect(self._evict)
        return [op for idle in self._idle() if (op := evict(idle)) is not None]

    def collect(self) -> None:
        if self._returned and self._scheduler.guard.settle():
            self._collect()
        if self.cache:
            self._update_allowance()
            if self.cache.collect():
                self._wait_queue.wake_first()

    def _take_back(self) -> None:
        taken = self._returned.copy()  # They leave the list last, so that Ctrl-C loses none.
        for loan in taken:
            arena = loan.arena
            if loan not in arena.loans:
                continue
            arena.loans.remove(loan)
            self._charge(loan.usage, -loan.size)
            if not arena.failed:
                arena.free.add(loan.address, loan.size)
            elif not arena.loans:
                self._discard(arena)
        del self._returned[: len(taken)]
        self._wait_queue.wake_first()

    def _lend_out(self, layout: Layout) -> tuple[NDArray[Any], Operation[None]] | None:
        if self._returned:
            self._take_back()
        found = self._find_room(layout.block_bytes)
        if found is None:
            return None
        ready = found[0].ready
        assert ready is not None
        return self._loan(layout, *found), ready

    def _lend_ready(self, layout: Layout) -> NDArray[Any] | None:
        size = layout.block_bytes
        own = self._ranges_for(size)
        for free in (own, self._big_ranges if own is self._slab_ranges else self._slab_ranges):
            if found := self._best_fit(free, size, self._largest_for(size), only_pinned=True):
                return self._loan(layout, *found)
            if self.held + round_up(size, mmap.PAGESIZE) <= self._budget:
                break  # The pool can still grow, so keep small and big arrays apart.
        return None

    def _loan(self, layout: Layout, arena: _Arena, address: int) -> NDArray[Any]:
        size = layout.block_bytes
        arena.free.cut(address, address, size)
        loan = _Loan(arena, address, size, self._scheduler.usage.get())
        self._charge(loan.usage, size)
        lease = self._scheduler.wakeups.wakeup_fd.lease(loan, self._returned, False)
        arena.loans.add(loan)  # After it has a lease, or nothing would ever take it out.
        return array_at(address, layout.shape, None, layout.dtype, lease)

    def _ranges_for(self, size: int) -> FreeRanges:
        return self._slab_ranges if size <= self._slab_bytes // 2 else self._big_ranges

    def _largest_for(self, size: int) -> int:
        """A live array keeps its whole arena pinned, so do not put it in a far bigger one."""
        return size + max(size // 8, self._budget // 32, self._slab_bytes)

    def _find_room(self, size: int) -> tuple[_Arena, int] | None:
        free, largest = self._ranges_for(size), self._largest_for(size)
        if found := self._best_fit(free, size, largest):
            return found
        self._make_room(round_up(size, mmap.PAGESIZE))
        if self._grow_if_room(size):
            return self._best_fit(free, size, largest)
        both = (self._slab_ranges, self._big_ranges)  # Any arena is better than waiting.
        return next(filter(None, (self._best_fit(each, size, self._budget) for each in both)), None)

    def _best_fit(
        self, free: FreeRanges, size: int, largest: int, *, only_pinned: bool = False
    ) -> tuple[_Arena, int] | None:
        for start, room in free.at_least(size):
            arena = self._arena_at(start)
            if room > largest:
                break
            if arena and arena.size <= largest and (not only_pinned or arena.is_pinned()):
                return arena, start
        return None

    def _grow_for_result(self, size: int) -> None:
        tight, largest = round_up(size, mmap.PAGESIZE), self._largest_for(size)
        # Unpinning stalls the device, so do it only for memory that no such result could use.
        if any(not isinstance(each, _Arena) or each.size > largest for each in self._idle()):
            self._make_room(tight)
        with suppress(OutOfMemoryError):  # The result does not need it.
            self._grow_if_room(size)

    def _grow_if_room(self, size: int) -> bool:
        tight, free = round_up(size, mmap.PAGESIZE), self._ranges_for(size)
        room = (self._budget - self.held) // mmap.PAGESIZE * mmap.PAGESIZE
        if tight <= room:
            self._grow(min(self._slab_bytes, room) if free is self._slab_ranges else tight, free)
        return tight <= room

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

    def _idle(self) -> list[_Arena | Registration]:
        cached = self.cache.idle() if self.cache else []
        return [*(arena for arena in self._arenas if not arena.loans), *cached]

    def _make_room(self, size: int) -> None:
        if self.held + size <= self._budget:
            return
        idle = sorted(self._idle(), key=_size)
        if self.held - sum(map(_size, idle)) + size <= self._budget:
            while idle and self.held + size > self._budget:
                self._evict(idle.pop())

    def _evict(self, idle: _Arena | Registration) -> Operation[None] | None:
        if isinstance(idle, _Arena):
            return self._give_back(idle)
        return self.cache.give_back(idle) if self.cache else None

    def _give_back(self, arena: _Arena) -> Operation[None]:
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
        find_unrecorded_steps(self._scheduler)
        self.held = self._staging + sum(map(_size, [*self._arenas, *self._registrations]))
        self._in_use = sum(loan.size for arena in self._arenas for loan in arena.loans)
        self._in_use += sum(each.size for each in self._registrations if each.is_in_use)
        for free in (self._slab_ranges, self._big_ranges):
            usable = [each for each in self._arenas if each.free is free and not each.failed]
            used = [(loan.address, loan.size) for arena in usable for loan in arena.loans]
            free.reset([(arena.address, arena.size) for arena in usable], used)
        for arena in list(self._arenas):
            is_useless = arena.ready is None or (arena.failed and not arena.loans)
            if is_useless and self._scheduler.stop_reason is None:
                self._give_back(arena)
        self._wait_queue.wake_first()
