"""The device pool: hands out addresses at once, and reuses memory as soon as that is safe."""

import sys
from collections.abc import Awaitable
from functools import partial
from typing import Any

from .._arrays.array import DeviceArray, block_of, layout_of, ptr_of
from .._arrays.layout import Layout
from .._cuda.resources import Resources
from .._engine.steps import ZERO, copy_step, stream_fence, zeros
from .._errors import OutOfMemoryError
from .._scheduler.block import Block
from .._scheduler.export_rule import SETTLED
from .._scheduler.failure import Failure
from .._scheduler.lane import OVERWRITE, Lane, Streams
from .._scheduler.op import DEVICE_ONLY, INTERNAL
from .._scheduler.scheduler import Scheduler
from .._util import KiB, MiB, round_up
from .free_ranges import FreeRanges
from .paged import PagedBacking
from .plain import PlainBacking
from .wait_queue import WaitQueue

_MOST_CACHED = 256
_SMALL, _MOST_UNFENCED = 64 * KiB, 32
# Idle pages go back to the driver after this many seconds, so that another library can have them.
_IDLE_SECONDS, _FEWEST_GIVEN_BACK = 1.0, 64 * MiB
_WAKES_LOOP = 4 * MiB  # Dropping an array this big does, or an idle loop would never notice.
_BULK = 16  # More dropped arrays than this bypass the cache.
_BATCH = 128  # Dropped arrays taken back at a time, so that dropping many does not stall the loop.


class DevicePool:
    def __init__(self, scheduler: Scheduler, resources: Resources) -> None:
        self.in_use = 0
        self._scheduler = scheduler
        self.limit = resources.device_limit
        self._exports = scheduler.exports
        self._lease = scheduler.wakeups.wakeup_fd.lease
        # The blocks of live arrays, and of dropped ones that are still in use. After Ctrl-C,
        # `_repair` works out the rest of the pool's state from these.
        self._blocks: set[Block] = set()
        self._free = FreeRanges()
        self._cache: dict[int, list[Block]] = {}  # Idle blocks by size, not yet merged into _free.
        self._cached = 0
        self._dropped: list[Block] = []
        self._draining: dict[Block, None] = {}  # Dropped, but with work in flight.
        self._draining_bytes = 0
        # Dropped, but perhaps still in use on another library's stream. Small ones wait to share a
        # fence, which costs as much as a copy.
        self._unfenced: dict[Block, None] = {}
        self._is_fence_due = False
        self._barrier = 0  # The operation that follows all work on memory that was reused early.
        self._peak: int | None = None  # The most in use since idle pages were noticed.
        self._driver_thread = resources.driver_thread
        self._lane = Lane()
        self._usage = scheduler.usage.get
        self._wait_queue = WaitQueue(scheduler, self, "device_limit", self.live_bytes)
        self._backing: PagedBacking | PlainBacking
        if resources.space.size:
            self._backing = PagedBacking(
                scheduler, resources.space, self.limit, self._free, self._lane, self._give_up
            )
        else:
            self._backing = PlainBacking(
                scheduler, resources, self._free, lambda: not self._barrier
            )
        protect = scheduler.guard.protect
        self.try_new_array = protect(self._try_new_array)
        self._collect = protect(self._take_back)
        scheduler.on_repair(self._repair)
        scheduler.wakeups.listeners.append(self.collect_some)

    @property
    def held(self) -> int:
        return self._backing.held

    def empty(self, layout: Layout, zeroed: bool = False) -> DeviceArray:
        lane = self._scheduler.enter()
        array = self.new_array(layout)
        if zeroed or layout.padded:
            self._zero(lane, array)
        return array

    async def allocate(self, layout: Layout) -> DeviceArray:
        self._scheduler.enter()
        if layout.block_bytes > self.limit:
            raise self._out_of_memory(layout.block_bytes)
        array = await self._wait_queue.take(partial(self.try_new_array, layout), layout.block_bytes)
        block = block_of(array, "gpu.allocate()")
        try:
            # In a lane of its own, to wait for the memory and not for the task's other work.
            lane = Lane()
            if layout.padded:
                self._zero(lane, array)
            await self._scheduler.follow(lane, [(block, None)], kind=INTERNAL)
            self._scheduler.enter()
            if block.map_failure:
                raise block.map_failure.error()
        except BaseException:
            array.free()
            raise
        return array

    def _zero(self, lane: Lane, array: DeviceArray) -> None:
        if array.size:
            name = "Zeroing a new array"
            accesses = [(block_of(array, name), None, OVERWRITE)]
            steps = [copy_step(ZERO, [zeros(ptr_of(array), layout_of(array).span)])]
            self._scheduler.submit(lane, name, DEVICE_ONLY, steps, accesses)

    def new_array(self, layout: Layout) -> DeviceArray:
        """The caller must zero any padding."""
        array = self.try_new_array(layout)
        if array is None:
            raise self._out_of_memory(layout.block_bytes)
        return array

    def _try_new_array(self, layout: Layout, reclaim: bool = True) -> DeviceArray | None:
        if self._dropped:
            self._take_back(_BATCH)
        size = layout.block_bytes
        cached = self._cache.get(size)
        if cached and self.in_use + size <= self.limit:
            block = cached.pop()
            self._cached -= 1
        else:
            address = self._find_room(size, reclaim) if size else 0
            if address is None:
                return None
            block = self._new_block(address, size)
        self.in_use += size
        if self._peak is not None and self.in_use > self._peak:
            self._peak = self.in_use
        block.usage = usage = self._usage()
        if usage is not None:
            usage.charge(self, size)
        ptr = round_up(block.address, layout.alignment) if layout.alignment else block.address
        lease = self._lease(block, self._dropped, size >= _WAKES_LOOP)
        array = DeviceArray(self._scheduler, lease, layout, ptr)
        self._blocks.add(block)  # After it has a lease, or nothing would ever take it out.
        return array

    def split(
        self, pack: DeviceArray, layouts: list[Layout], positions: list[int], arrays: list[Any]
    ) -> None:
        """Cut an idle array into those `arrays`, each freed by itself. Safe to repeat."""
        whole, guard = block_of(pack, "Unpacking"), self._scheduler.guard

        def cut() -> None:
            owner, address, usage = self._scheduler, whole.address, whole.usage
            lease, dropped, changed = self._lease, self._dropped, {whole}
            for at in positions:
                block = Block(address, layouts[at].block_bytes)
                block.usage, block.writer_lane = usage, SETTLED
                changed.add(block)
                arrays[at] = DeviceArray(owner, lease(block, dropped, False), layouts[at], address)
                address += block.size
            self._blocks ^= changed  # One step, so that Ctrl-C finds the whole or its parts.

        def cut_once() -> None:
            if guard.settle() and whole in self._blocks:
                guard.protect(cut)()

        self._scheduler.loop.in_turn(cut_once)  # A blocking caller makes its result itself.

    def wait_until_mapped(self, arrays: list[DeviceArray]) -> None:
        """It blocks, but only while the pool grows, and never behind other work."""
        scheduler = self._scheduler
        ids = [id for x in arrays for id in block_of(x, "Mapping").ready_after or ()]

        def is_over() -> bool:
            scheduler.reap()
            return all(id not in scheduler.ops or scheduler.ops[id].is_done for id in ids)

        if ids and not self._barrier:
            scheduler.wakeups.block_loop_until(is_over)

    def is_empty(self) -> bool:
        self.collect()
        return not self._blocks

    def live_bytes(self) -> int:
        self.collect()
        return self.in_use - self._draining_bytes

    def in_use_once_collected(self) -> int:
        """`in_use`, less the dropped arrays that are idle. It only reads, so any thread may ask."""
        in_use = self.in_use
        dropped = self._blocks.intersection([*self._dropped, *self._unfenced])
        idle = (each for each in dropped if not (each.uses or _is_exported(each)))
        return max(0, in_use - sum(block.size for block in idle))

    def _new_block(self, address: int, size: int) -> Block:
        block = Block(address, size)
        if size:
            block.ready_after = self._backing.mappings_for(block)
            if self._barrier:
                block.ready_after.append(self._barrier)
        return block

    def _find_room(self, size: int, reclaim: bool) -> int | None:
        """Cheapest first: a free range, then what is cached or dropped, then more pages."""
        address = self._take(size)
        if address is None:
            self._take_back(0, True)
        while address is None and (self._cached or self._dropped):
            self._take_back(_BATCH, True)
            self._flush_cache()
            address = self._take(size)
        while address is None:
            if self.in_use + size <= self.limit and self._backing.grow(size):
                return self._take(size)
            live = self.in_use - self._draining_bytes
            if not (reclaim and self._draining and live + size <= self.limit):
                return None
            self._reclaim(size)
            address = self._take(size)
        return address

    def _take(self, size: int) -> int | None:
        return self._free.take(size) if self.in_use + size <= self.limit else None

    def _reclaim(self, size: int) -> None:
        """Reuse dropped arrays before their work is over; whoever gets them waits for that work.

        So whether an allocation succeeds depends on what is live, and not on timing.
        """
        blocks = []
        for block in self._draining:
            blocks.append(block)
            size -= block.size
            if size <= 0:
                break
        work, ids = [(block, None) for block in blocks], list[int]()
        on_done = partial(self._passed, ids)
        ids.append(self._scheduler.follow(self._lane, work, kind=INTERNAL, on_done=on_done).id)
        self._barrier = ids[0]
        self._give_up(blocks)

    def _passed(self, ids: list[int], _: Failure | None) -> None:
        if self._barrier in ids:
            self._barrier = 0
            self._wait_queue.wake_first()

    def _give_up(self, blocks: list[Block]) -> None:
        """Free the blocks' ranges now, so that nothing is freed again when their leases end."""
        for block in blocks:
            if block in self._blocks:
                self._disown(block)
                self._uncache(block)
        self._wait_queue.wake_first()

    def collect(self) -> None:
        if self._scheduler.guard.settle():
            self._collect(sys.maxsize, True)

    def collect_some(self) -> None:
        if self._dropped or self._exports.has_loans():
            self._collect(_BATCH)
            if self._dropped:
                self._scheduler.wakeups.wakeup_fd.signal()
        if self._peak is None and self._backing.held - self.in_use >= _FEWEST_GIVEN_BACK:
            self._watch_idle_pages()

    def _watch_idle_pages(self) -> None:
        self._peak = self.in_use
        post = partial(self._scheduler.wakeups.post, self._give_back_idle)
        self._driver_thread.submit_later(_IDLE_SECONDS, post)

    def _give_back_idle(self) -> None:
        self.collect()
        peak, self._peak, backing = self._peak or 0, None, self._backing
        if self._scheduler.stop_reason is None and isinstance(backing, PagedBacking):
            if backing.held - peak >= _FEWEST_GIVEN_BACK:
                self._scheduler.guard.protect(self._flush_cache)()
                self._scheduler.guard.protect(backing.trim)(backing.held - peak)
            if peak - self.in_use >= _FEWEST_GIVEN_BACK:
                self._watch_idle_pages()

    def _take_back(self, most: int, is_urgent: bool = False) -> None:
        self._exports.collect(self._dropped, self._follow_streams)
        # They leave the list only when all are handled, so that Ctrl-C loses none.
        taken = self._dropped[:most]
        is_bulk = len(self._dropped) > _BULK
        start = stop = 0  # Arrays dropped together often lie together, and go back as one range.
        for block in reversed(taken):
            if block not in self._blocks:
                continue
            size = block.size
            if block.usage is not None:
                block.usage.charge(self, -size)
                block.usage = None
            if block.export_state is not None and not self._retire_export(block):
                continue
            if block.uses:
                self._drain(block)
            elif not (is_bulk and size):
                self._release(block)
            else:
                self._disown(block)
                block.size = 0
                if block.address == stop:
                    stop += size
                elif block.address + size == start:
                    start -= size
                else:
                    if start < stop:
                        self._free.add(start, stop - start)
                    start, stop = block.address, block.address + size
        if start < stop:
            self._free.add(start, stop - start)
        del self._dropped[: len(taken)]
        if self._unfenced and (self._is_fence_due or is_urgent or self._wait_queue.waiting):
            self._fence_dropped_exports()
        if taken and self._wait_queue.waiting:
            self._wait_queue.wake_first()

    def _retire_export(self, block: Block) -> bool:
        """Whether it may be reused once our own work on it is over."""
        export_state = block.export_state
        assert export_state is not None
        export_state.is_dropped = True
        if export_state.tokens:
            return False
        if export_state.streams and self._scheduler.stop_reason is None:
            self._unfenced[block] = None
            self._is_fence_due |= block.size > _SMALL or len(self._unfenced) >= _MOST_UNFENCED
            return False
        self._exports.retire(block)
        return True

    def _fence_dropped_exports(self) -> None:
        """Any access follows a block's streams, and it is not reused before that is over."""
        blocks = list(self._unfenced)
        if self._scheduler.stop_reason is None:
            self._scheduler.fence(accesses=[(block, None, OVERWRITE) for block in blocks])
        for block in blocks:
            self._exports.retire(block)
            self._drain(block) if block.uses else self._release(block)
        self._unfenced.clear()
        self._is_fence_due = False

    def _follow_streams(self, block: Block, streams: Streams) -> None:
        fence = self._scheduler.fence(*map(stream_fence, streams), keep=streams)
        block.ready_after = [*(block.ready_after or ()), fence]

    def _drain(self, block: Block) -> None:
        if block not in self._draining:
            block.on_idle = self._drained
            self._draining[block] = None
            self._draining_bytes += block.size

    def _drained(self, block: Block) -> None:
        if block in self._blocks:
            self._release(block)
            self._wait_queue.wake_first()

    def _disown(self, block: Block) -> None:
        self._blocks.remove(block)
        self.in_use -= block.size
        if block.on_idle is not None:
            del self._draining[block]
            self._draining_bytes -= block.size

    def _release(self, block: Block) -> None:
        self._disown(block)
        size = block.size
        if block.ready_after or not size or self._cached >= _MOST_CACHED:
            return self._uncache(block)
        block.reset()
        self._cached += 1
        cached = self._cache.get(size)
        if cached is None:
            self._cache[size] = [block]
        else:
            cached.append(block)

    def _uncache(self, block: Block) -> None:
        if block.size:
            self._free.add(block.address, block.size)
            block.size = 0

    def _flush_cache(self) -> None:
        for blocks in self._cache.values():
            for block in blocks:
                self._uncache(block)
        self._cache.clear()
        self._cached = 0

    def _repair(self) -> None:
        # Cached blocks are never used again, so a late lease on one gives nothing back.
        self._cache.clear()
        self._cached = 0
        self._exports.collect(self._dropped, self._follow_streams)
        blocks, count = self._blocks, len(self._dropped)
        live = {block for block in blocks if block.on_idle is None}
        self._unfenced = {block: None for block in self._unfenced if block in live}
        live.difference_update(self._unfenced)
        self._dropped[:count] = dict.fromkeys(filter(live.__contains__, self._dropped[:count]))
        self._draining = {block: None for block in blocks if block.on_idle is not None}
        self._draining_bytes = sum(block.size for block in self._draining)
        self.in_use = sum(block.size for block in blocks)
        used = [(block.address, block.size) for block in blocks if block.size]
        self._free.reset(self._backing.repair(), used)
        self._wait_queue.wake_first()

    async def trim(self) -> None:
        self.collect()
        await self._scheduler.guard.protect(self._start_trim)()

    def _start_trim(self) -> Awaitable[None]:
        self._flush_cache()
        return self._backing.trim()

    def _out_of_memory(self, size: int) -> OutOfMemoryError:
        live = self.live_bytes()
        advice = "Free some arrays, lower a pipeline's depth, or await gpu.allocate() to wait."
        return OutOfMemoryError(
            f"Cannot allocate {size:,} bytes on the device: {live:,} are live, "
            f"{self.held - live:,} are cached, and device_limit is {self.limit:,}. "
            + ("It can never fit." if size > self.limit else advice)
        )


def _is_exported(block: Block) -> bool:
    export_state = block.export_state
    return export_state is not None and bool(export_state.tokens)
