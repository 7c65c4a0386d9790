"""Maps host memory for CUDA to pin."""

import mmap

from .._engine import MADV_POPULATE_WRITE, address, advise
from .._errors import OutOfMemoryError
from .._util import MiB, round_up

HUGE_PAGE = 2 * MiB
_MADV_WIPEONFORK = 18


class Mapping:
    """Private anonymous memory, in huge pages where it can be. Unmapped with its last reference."""

    def __init__(self, size: int) -> None:
        # The slack also keeps two mappings from touching, so free ranges never merge across them.
        try:
            self._memory = mmap.mmap(-1, size + HUGE_PAGE + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise OutOfMemoryError(f"Cannot map {size:,} bytes of host memory: {error}.") from None
        self.address = round_up(address(self._memory), HUGE_PAGE)
        self.size = size
        advise(self.address, size, mmap.MADV_HUGEPAGE)

    def touch(self) -> None:
        """Fault the pages in now, or the driver would while it blocks every other thread."""
        advise(self.address, self.size, MADV_POPULATE_WRITE)

    def hide_from_forks(self) -> None:
        """Keep the pages out of a fork, which copies pinned ones at over a second per GiB."""
        advise(self.address, self.size, _MADV_WIPEONFORK)

    def close(self) -> None:
        if not self._memory.closed:  # Freeing all the pages at once would stall the loop.
            advise(self.address, self.size, mmap.MADV_DONTNEED)
        self._memory.close()
