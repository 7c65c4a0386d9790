"""The address range that device pages are mapped into. It is reserved on the driver thread."""

from .._engine.tuning import free_addresses
from .._errors import OutOfMemoryError
from .._util import MiB, round_up
from .driver import Driver

# Small pages waste less beside arrays, but mapping costs per page, not per byte.
_MOST_PAGES = 16384
# Addresses are plentiful, and spare ones let free pages be laid side by side again.
_ADDRESSES_PER_BYTE = 32
_MOST_ADDRESSES = 2 << 40
# With fewer, a big array might find no free addresses to move its pages to.
_FEWEST_ADDRESSES_PER_BYTE = 2


class AddressSpace:
    """Empty on a device that has no virtual memory.

    `limit` is the most bytes of arrays that it can serve, which is less if addresses are scarce.
    """

    def __init__(self, driver: Driver, ordinal: int, limit: int) -> None:
        self._driver = driver
        self.start, self.size, self.page_bytes = 0, 0, 2 * MiB
        self.limit = limit
        if not driver.has_virtual_memory(ordinal):
            return
        self.page_bytes = driver.page_granularity(ordinal)
        while self.page_bytes * _MOST_PAGES < limit:
            self.page_bytes *= 2
        limit = round_up(limit, self.page_bytes)
        size = max(4 * limit, min(limit * _ADDRESSES_PER_BYTE, _MOST_ADDRESSES))
        if (free := free_addresses()) is not None:
            # Leave the process at least half, and more where ours would only be spare addresses.
            size = min(size, max(4 * limit, free // 8), free // 2)
        self._reserve(size)
        pages = self.size // self.page_bytes // _FEWEST_ADDRESSES_PER_BYTE
        self.limit = min(self.limit, pages * self.page_bytes)

    def _reserve(self, size: int) -> None:
        """Settles for less if it is refused, since not every limit on addresses can be read."""
        least = _FEWEST_ADDRESSES_PER_BYTE * self.page_bytes
        while True:
            size = max(least, size - size % self.page_bytes)
            try:
                self.start, self.size = self._driver.reserve(size, self.page_bytes), size
                return
            except OutOfMemoryError as error:
                if size == least:
                    raise OutOfMemoryError(
                        f"Cannot reserve even {size:,} bytes of addresses for device memory; "
                        "raise `ulimit -v`, or close other devices."
                    ) from error
                size //= 2

    def unreserve(self) -> None:
        if self.size:
            self._driver.unreserve(self.start, self.size)
