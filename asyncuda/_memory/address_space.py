"""The address range that device pages are mapped into. For the loader thread."""

from .._checks import round_up
from .._driver import Driver
from .._tuning import MiB

# Small pages waste less beside arrays, but mapping costs per page, not per byte.
_MOST_PAGES = 16384
# Addresses are plentiful, and spare ones let free pages be laid side by side again.
_ADDRESSES_PER_BYTE = 32
_MOST_ADDRESSES = 2 << 40


class AddressSpace:
    """Empty on a device that has no virtual memory."""

    def __init__(self, driver: Driver, ordinal: int, limit: int) -> None:
        self._driver = driver
        self.start, self.size, self.page_bytes = 0, 0, 2 * MiB
        if not driver.has_virtual_memory(ordinal):
            return
        self.page_bytes = driver.page_granularity(ordinal)
        while self.page_bytes * _MOST_PAGES < limit:
            self.page_bytes *= 2
        limit = round_up(limit, self.page_bytes)
        self.size = max(4 * limit, min(limit * _ADDRESSES_PER_BYTE, _MOST_ADDRESSES))
        self.start = driver.reserve(self.size, self.page_bytes)

    def unreserve(self) -> None:
        if self.size:
            self._driver.unreserve(self.start, self.size)
