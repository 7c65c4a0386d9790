"""Pinned places for big samples, so that the copy made at a request's call is the only one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays.layout import Layout, new_layout, offsets_of
from .._engine import Lease, WakeupFd
from .._memory.pinned_pool import PinnedPool
from .._util import KiB, MiB

_SMALLEST, _MOST_BYTES = 32 * KiB, 256 * MiB
_BATCHES = 4  # Two are under way, and the rest gather. Further requests take ordinary memory.


class PinnedRows:
    def __init__(self, memory: NDArray[np.uint8], layouts: list[Layout], fd: WakeupFd) -> None:
        offsets = offsets_of(layouts)
        places = [slice(at, at + each.nbytes) for each, at in zip(layouts, offsets, strict=False)]
        self._free = [[row[place] for place in places] for row in memory]
        self._lease = fd.lease

    @classmethod
    async def for_samples(
        cls, layouts: list[Layout], most_rows: int, pool: PinnedPool, fd: WakeupFd
    ) -> "PinnedRows | None":
        """`layouts` are those of a batch of one. None if they are small, or there is no room."""
        size = sum(each.block_bytes for each in layouts)
        rows = min(_BATCHES * most_rows, min(_MOST_BYTES, pool.limit // 16) // max(size, 1))
        if size < _SMALLEST or not rows:
            return None
        memory = await pool.spare_array(new_layout((rows, size), np.uint8))
        return None if memory is None else cls(memory, layouts, fd)

    def take(self) -> "Lease[Any] | None":
        """Its item has the bytes of each of a sample's arrays, until the lease is dropped."""
        return self._lease(self._free.pop(), self._free, False) if self._free else None
