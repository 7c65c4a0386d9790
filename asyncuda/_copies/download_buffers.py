"""New host arrays for downloads."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays.layout import Layout, array_layout
from .._cuda.resources import Resources
from .._engine import address
from .._loop.wakeups import Wakeups
from .._memory.pageable import PageableArrays
from .._memory.pinned_pool import PinnedPool
from .._scheduler.region import array_at
from .._util import KiB

SMALLEST_LENT = 128 * KiB


@dataclass(eq=False, slots=True)
class _Miss:
    """A result that is an ordinary array only because the pool had no room ready."""

    size: int


class Results:
    """Lends big results from the pinned pool if it can: page faults make fresh memory slow.

    Pinning is slower still, and pays only for memory that is used again. So no result waits for
    it, and the pool grows only when one is asked for after another of about its size was dropped.

    Once another library uses the GPU, none is lent. Its copies from pinned memory are only queued,
    on streams that we cannot see, and a result could be reused under one. Dropped results' ordinary
    memory is then used again instead, which spares the page faults but not the staging.
    """

    def __init__(self, pinned: PinnedPool, wakeups: Wakeups, resources: Resources) -> None:
        self._pinned = pinned
        self._wakeups = wakeups
        self._is_shared = resources.backend.is_shared
        self._pageable = PageableArrays(wakeups, resources.driver_thread)
        self._returned: list[_Miss] = []
        self._dropped: Counter[int] = Counter()  # By the bit length of their sizes.
        self._repeats: set[_Miss] = set()  # The live ones that took a dropped one's place.

    def new(self, layout: Layout) -> NDArray[Any]:
        """A new array with no padding."""
        if layout.nbytes < SMALLEST_LENT and layout.dtype.names is None:
            return np.empty(layout.shape, layout.dtype)
        layout = array_layout(layout.dtype, layout.shape)  # Records get a dtype of their own.
        if layout.nbytes >= SMALLEST_LENT and self._is_shared():
            return self._pageable.new(layout, self._pinned.most_lent)
        return self.new_private(layout)

    def new_private(self, layout: Layout) -> NDArray[Any]:
        """For an array that no other library will see, such as our copy of an index."""
        if layout.nbytes < SMALLEST_LENT:
            return np.empty(layout.shape, layout.dtype)
        if not self._pinned.may_lend(layout.block_bytes):
            return self._pageable.new(layout, 0)
        lent = self._pinned.lend(layout)
        return self._missed(layout) if lent is None else lent

    def trim(self) -> None:
        self._pageable.keep_at_most(0)

    def _missed(self, layout: Layout) -> NDArray[Any]:
        while self._returned:
            self._repeats.discard(self._returned[-1])
            self._dropped[self._returned.pop().size.bit_length()] += 1
        host = self._pageable.new(layout, 0)
        miss = _Miss(layout.block_bytes)
        lease = self._wakeups.wakeup_fd.lease(miss, self._returned, False)
        if self._dropped[miss.size.bit_length()]:
            self._dropped[miss.size.bit_length()] -= 1
            self._repeats.add(miss)
            # A loop may come round many times while one arena is pinned, and needs only that one.
            self._pinned.grow_in_background(miss.size, sum(each.size for each in self._repeats))
        return array_at(address(host), layout.shape, None, layout.dtype, (host, lease))
