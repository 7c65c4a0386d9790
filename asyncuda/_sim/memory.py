"""The simulated device's memory, which is host memory, and its view of pinned host memory."""

import ctypes
import itertools
import mmap
from bisect import bisect_right, insort
from weakref import WeakSet

from .._engine import address, advise
from .._scheduler.region import Region
from .._util import round_up
from . import status_codes
from .status_codes import require

_JUNK = 0xA5
_MAP_NORESERVE = 0x4000


class Ranges:
    """Ranges that do not overlap, found by any address in them."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self._starts: list[int] = []

    def add(self, start: int, size: int) -> None:
        self.sizes[start] = size
        insort(self._starts, start)

    def remove(self, start: int) -> int:
        del self._starts[bisect_right(self._starts, start) - 1]
        return self.sizes.pop(start)

    def last_meeting(self, start: int, stop: int) -> int | None:
        index = bisect_right(self._starts, stop - 1) - 1
        found = self._starts[index] if index >= 0 else None
        return found if found is not None and found + self.sizes[found] > start else None

    def holds(self, start: int, stop: int) -> bool:
        """Whether a single range holds all of these addresses."""
        found = self.last_meeting(start, stop)
        return found is not None and found <= start and stop <= found + self.sizes[found]

    def covers(self, start: int, stop: int) -> bool:
        """Whether one or more adjacent ranges hold all of these addresses."""
        while stop > start:
            found = self.last_meeting(stop - 1, stop)
            if found is None:
                return False
            stop = found
        return True


class Memory:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.granularity = min(2 << 20, max(mmap.PAGESIZE, 1 << capacity.bit_length() >> 6))
        self.pinned = Ranges()
        self.reserved = Ranges()
        self.mapped = Ranges()
        self.pages: dict[int, int] = {}  # Sizes, by handle.
        self.foreign: WeakSet[Region] = WeakSet()  # CPU tensors, while they are borrowed.
        self.used = 0
        self._accessible = Ranges()
        self._backing: dict[int, mmap.mmap] = {}
        self._plain: dict[int, int] = {}  # The page behind each plain allocation.
        self._handles = itertools.count(1)

    def reserve(self, size: int, alignment: int) -> int:
        require(size and size % self.granularity == 0)
        alignment = max(alignment, self.granularity)
        try:
            backing = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except OSError:
            raise status_codes.Refusal(status_codes.OUT_OF_MEMORY) from None
        start = round_up(address(backing), alignment)
        advise(start, size, mmap.MADV_HUGEPAGE)
        self._backing[start] = backing
        self.reserved.add(start, size)
        return start

    def unreserve(self, start: int, size: int) -> None:
        require(self.reserved.sizes.get(start) == size)
        require(self.mapped.last_meeting(start, start + size) is None)
        self.reserved.remove(start)
        self._backing.pop(start).close()

    def create(self, size: int) -> int:
        require(size and size % self.granularity == 0)
        require(
            self.used + size <= round_up(self.capacity, self.granularity),
            status_codes.OUT_OF_MEMORY,
        )
        self.used += size
        handle = next(self._handles)
        self.pages[handle] = size
        return handle

    def release(self, handle: int) -> None:
        require(handle in self.pages)
        self.used -= self.pages.pop(handle)

    def map(self, start: int, size: int, offset: int, handle: int) -> None:
        require(offset == 0, status_codes.NOT_SUPPORTED)
        require(self.pages.get(handle) == size and start % self.granularity == 0)
        require(self.reserved.holds(start, start + size))
        require(self.mapped.last_meeting(start, start + size) is None)
        self.mapped.add(start, size)
        ctypes.memset(start, _JUNK, size)

    def allow_access(self, start: int, size: int) -> None:
        for page in self._whole_mappings(start, size):
            if page not in self._accessible.sizes:
                self._accessible.add(page, self.mapped.sizes[page])

    def unmap(self, start: int, size: int) -> None:
        for page in self._whole_mappings(start, size):
            self.mapped.remove(page)
            if page in self._accessible.sizes:
                self._accessible.remove(page)
        advise(start, size, mmap.MADV_DONTNEED)

    def _whole_mappings(self, start: int, size: int) -> list[int]:
        pages, stop = [], start + size
        while start < stop:
            require(start in self.mapped.sizes)
            pages.append(start)
            start += self.mapped.sizes[start]
        require(pages and start == stop)
        return pages

    def allocate(self, size: int) -> int:
        size = round_up(size, self.granularity)
        handle, start = self.create(size), self.reserve(size, 0)
        self.map(start, size, 0, handle)
        self.allow_access(start, size)
        self._plain[start] = handle
        return start

    def free(self, start: int) -> None:
        require(start in self._plain)
        size = self.reserved.sizes[start]
        self.unmap(start, size)
        self.unreserve(start, size)
        self.release(self._plain.pop(start))

    def is_on_device(self, region: Region) -> bool:
        """Whether one allocation holds it. CUDA refuses a copy that spans two, even neighbours."""
        span = region.start, region.stop
        return (self.reserved.holds(*span) and self._accessible.covers(*span)) or any(
            each.start <= region.start and region.stop <= each.stop for each in self.foreign
        )

    def pin(self, start: int, size: int) -> None:
        require(start and size)
        require(
            self.pinned.last_meeting(start, start + size) is None, status_codes.ALREADY_REGISTERED
        )
        self.pinned.add(start, size)

    def unpin(self, start: int) -> None:
        require(start in self.pinned.sizes, status_codes.NOT_REGISTERED)
        self.pinned.remove(start)
