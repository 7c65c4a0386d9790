"""Backs the device pool with pages, which can move to wherever a new array needs them.

Mapping waits for no kernel, and copies span mappings at full speed, so live arrays never move.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from .._cuda.address_space import AddressSpace
from .._engine.steps import map_step, release_step
from .._scheduler.block import Block
from .._scheduler.failure import Failure
from .._scheduler.lane import Lane
from .._scheduler.scheduler import Scheduler
from .._util import round_up
from .free_ranges import FreeRanges


@dataclass(eq=False)
class _Growth:
    pages: range
    reused: int  # How many of them existed before.
    mapped_by: int = 0
    blocks: list[Block] = field(default_factory=list)


class PagedBacking:
    """Decides where pages go at once, on the loop. The pager maps them later, in `lane`'s order."""

    def __init__(
        self,
        scheduler: Scheduler,
        space: AddressSpace,
        limit: int,
        free: FreeRanges,
        lane: Lane,
        on_map_failure: Callable[[list[Block]], None],
    ) -> None:
        self.held = 0
        self._scheduler = scheduler
        self._page = space.page_bytes
        self._most = round_up(limit, self._page)
        self._free = free
        self._lane = lane
        self._on_map_failure = on_map_failure
        self._holes = FreeRanges()  # Addresses with no page behind them.
        self._holes.add(space.start, space.size)
        self._space = space
        self._mapped: set[int] = set()
        self._unsure: list[int] = []  # The pages that an update is changing, until it is over.
        self._spare = 0  # Pages that a failed growth left unmapped.
        self._unready: dict[int, _Growth] = {}  # By page address.

    def grow(self, size: int) -> bool:
        """Make a free range of that size, from free pages before new ones, if there are enough."""
        hole = self._holes.best_fit(round_up(size, self._page))
        if hole is None:
            return False
        if self._grow_at(hole, size):
            return True
        # That may have been one page short. A hole right after a partly free page needs one fewer.
        holes = [at for at, room in self._holes.at_least(1) if self._shortfall(at, size) <= room]
        return self._grow_at(
            max(holes, key=lambda at: self._free.size_ending_at(at) % self._page), size
        )

    def _shortfall(self, hole: int, size: int) -> int:
        return round_up(size - self._free.size_ending_at(hole), self._page)

    def _grow_at(self, hole: int, size: int) -> bool:
        needed = self._shortfall(hole, size)
        kept = hole - self._free.size_ending_at(hole)  # The new range will start there.
        spare = min(self._spare, needed // self._page)
        movable = self._whole_pages(needed // self._page - spare, besides=kept)
        reused = spare + sum(len(pages) for _, pages in movable)
        created = needed - reused * self._page
        if self.held + created > self._most:
            return False
        growth = _Growth(range(hole, hole + needed, self._page), reused)
        self._unsure = [*growth.pages, *(page for _, pages in movable for page in pages)]
        self._holes.cut(hole, hole, needed)
        step = map_step(hole, needed, self._vacate(movable))
        on_done = partial(self._grown, growth)
        growth.mapped_by = self._scheduler.memory_step(
            self._lane, "Mapping device memory", step, on_done
        ).id
        self._unready.update(dict.fromkeys(growth.pages, growth))
        self._mapped.update(growth.pages)
        self._free.add(hole, needed)
        self._spare -= spare
        self.held += created
        self._unsure = []
        return True

    def _whole_pages(self, most: int, besides: int | None = None) -> list[tuple[int, range]]:
        """Up to `most` wholly free pages, with the free range that each stretch is in."""
        found = []
        for start, size in self._free.at_least(self._page):
            if most == 0:
                break
            pages = range(round_up(start, self._page), start + size - self._page + 1, self._page)
            if pages and start != besides:
                found.append((start, pages[-most:]))
                most -= len(found[-1][1])
        return found

    def _vacate(self, stretches: list[tuple[int, range]]) -> list[int]:
        addresses: list[int] = []
        for start, pages in stretches:
            self._free.cut(start, pages[0], len(pages) * self._page)
            self._holes.add(pages[0], len(pages) * self._page)
            addresses += pages
        for address in addresses:
            self._unready.pop(address, None)
        self._mapped.difference_update(addresses)
        return addresses

    def mappings_for(self, block: Block) -> list[int]:
        """What must finish before this new block's pages are there."""
        if not self._unready:
            return []
        first = block.address // self._page * self._page
        pages = range(first, block.address + block.size, self._page)
        growths = {self._unready[page] for page in pages if page in self._unready}
        for growth in growths:
            growth.blocks.append(block)
        return [growth.mapped_by for growth in growths]

    def _grown(self, growth: _Growth, failure: Failure | None) -> None:
        pages = [page for page in growth.pages if self._unready.get(page) is growth]
        if failure is None:
            for page in pages:
                del self._unready[page]
            return
        for block in growth.blocks:
            block.map_failure = block.map_failure or failure
        self._on_map_failure(growth.blocks)
        self._unsure = pages
        lost = set(pages)
        for start, stretch in self._whole_pages(self._most // self._page):
            # From the top, so that the range keeps its start.
            self._vacate([(start, range(page, page + 1)) for page in stretch[::-1] if page in lost])
        spared = min(growth.reused, len(pages))
        self._spare += spared
        self.held -= (len(pages) - spared) * self._page
        self._unsure = []

    def trim(self, most_bytes: int | None = None) -> Awaitable[None]:
        stretches = self._whole_pages((most_bytes or self._most) // self._page)
        self._unsure = [page for _, pages in stretches for page in pages]
        self._vacate(stretches)
        return self._release_unsure()

    def repair(self) -> list[tuple[int, int]]:
        """Return the ranges that have memory behind them."""
        # The engine may or may not have been told of these pages. Releasing is right either way.
        self._mapped.difference_update(self._unsure)
        for page in self._unsure:
            self._unready.pop(page, None)
        if self._unsure and self._scheduler.stop_reason is None:
            self._release_unsure()
        self.held = (len(self._mapped) + self._spare) * self._page
        mapped = [(page, self._page) for page in self._mapped]
        self._holes.reset([(self._space.start, self._space.size)], mapped)
        return mapped

    def _release_unsure(self) -> Awaitable[None]:
        op = self._scheduler.memory_step(self._lane, "gpu.trim()", release_step(self._unsure))
        self.held, self._spare, self._unsure = len(self._mapped) * self._page, 0, []
        return op
