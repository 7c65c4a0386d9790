"""Physical pages of device memory, and their place in one big reserved address range.

All of this makes driver calls, so it runs on a worker. Each page records where it really is, and
each request names only where pages should be; so one that fails cannot mislead the next.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from .._checks import round_up
from .._driver import Driver
from .._errors import CudaError

# Small pages waste less beside arrays, but mapping costs per page, not per byte.
_MOST_PAGES = 16384
# Addresses are plentiful, and spare ones let free pages be laid side by side again.
_ADDRESSES_PER_BYTE = 32
_MOST_ADDRESSES = 2 << 40


class Page:
    __slots__ = ("address", "handle")

    def __init__(self) -> None:
        self.handle: int | None = None
        self.address: int | None = None


class AddressSpace:
    def __init__(self, driver: Driver, ordinal: int, limit: int) -> None:
        self._driver = driver
        self._ordinal = ordinal
        self._pages: set[Page] = set()
        self.page_bytes = driver.page_granularity(ordinal)
        while self.page_bytes * _MOST_PAGES < limit:
            self.page_bytes *= 2
        limit = round_up(limit, self.page_bytes)
        self.size = max(4 * limit, min(limit * _ADDRESSES_PER_BYTE, _MOST_ADDRESSES))
        self.start = driver.reserve(self.size, self.page_bytes)

    def place(self, pages: Sequence[Page], start: int) -> None:
        """Map the pages side by side from `start`, creating those that do not exist yet.

        If that fails, the new ones are released and the others are left unmapped.
        """
        new = [page for page in pages if page.handle is None]
        try:
            for page in new:
                page.handle = self._driver.create_page(self._ordinal, self.page_bytes)
                self._pages.add(page)
            for page in pages:
                self._unmap(page)
            for index, page in enumerate(pages):
                assert page.handle is not None
                address = start + index * self.page_bytes
                self._driver.map(address, self.page_bytes, page.handle)
                page.address = address
            self._driver.allow_access(self._ordinal, start, len(pages) * self.page_bytes)
        except CudaError:
            for page in pages:
                with suppress(CudaError):
                    self._unmap(page)
            with suppress(CudaError):
                self.release(new)
            raise

    def release(self, pages: Iterable[Page]) -> None:
        """Give the pages back to the driver: all that it will take, even after an error."""
        errors = []
        for page in pages:
            try:
                self._unmap(page)
                if page.handle is not None:
                    self._driver.release_page(page.handle)
                    page.handle = None
                self._pages.discard(page)
            except CudaError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def close(self) -> None:
        self.release(list(self._pages))
        self._driver.unreserve(self.start, self.size)

    def _unmap(self, page: Page) -> None:
        if page.address is not None:
            self._driver.unmap(page.address, self.page_bytes)
            page.address = None
