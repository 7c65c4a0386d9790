"""The device pool: hands out addresses at once, and has a worker map pages behind them."""

from functools import partial

from .._array import DeviceArray
from .._checks import round_up
from .._errors import OutOfMemoryError
from .._failure import Failure
from .._hazards import Block
from .._layout import Layout
from .._scheduler import Scheduler
from .._worker import Worker
from .pages import AddressSpace, Page
from .ranges import FreeRanges


class DevicePool:
    def __init__(
        self, scheduler: Scheduler, pager: Worker, space: AddressSpace, limit: int
    ) -> None:
        self.in_use = 0
        self.held = 0
        self._scheduler = scheduler
        self._pager = pager
        self._space = space
        self._limit = limit
        self._free = FreeRanges()
        self._dropped: list[Block] = []
        self._growing: dict[int, list[Block]] = {}

    def new_array(self, layout: Layout) -> DeviceArray:
        self.collect()
        size = layout.block_bytes
        if self.in_use + size > self._limit:
            raise OutOfMemoryError(
                f"Cannot allocate {size:,} bytes on the device: {self.in_use:,} are in use, "
                f"and the limit is {self._limit:,}."
            )
        address = self._free.take(size) if size else 0
        if address is None:
            self._grow(size)
            address = self._free.take(size)
            assert address is not None
        block = Block(self._scheduler, address, size)
        block.gates = list(self._growing)
        for blocks in self._growing.values():
            blocks.append(block)
        self.in_use += size
        lease = self._scheduler.portal.bell.lease(block, self._dropped, False)
        return DeviceArray(lease, layout, address)

    def collect(self) -> None:
        while self._dropped:
            block = self._dropped.pop()
            if block.uses:
                block.on_idle = self._release
            else:
                self._release(block)

    def _release(self, block: Block) -> None:
        self.in_use -= block.size
        if block.size and not block.broken:
            self._free.add(block.address, block.size)

    def _grow(self, size: int) -> None:
        start = self._space.start + self.held
        size = round_up(size, self._space.page_bytes)
        pages = [Page() for _ in range(size // self._space.page_bytes)]
        job = partial(self._space.place, pages, start)
        gate = self._scheduler.gate("mapping device memory", self._pager.submit, job)
        gate._on_done = partial(self._grown, gate._id)
        self._growing[gate._id] = []
        self._free.add(start, size)
        self.held += size

    def _grown(self, gate: int, failure: Failure | None) -> None:
        for block in self._growing.pop(gate):
            block.broken = block.broken or failure
        if failure is not None:
            # Only the newest range can reach into the pages that are missing.
            size = self._free.size_ending_at(self._space.start + self.held)
            if size:
                self._free.pop(self._space.start + self.held - size)
