"""New host arrays for downloads."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._layout.layout import Layout, array_layout
from .._loop.wakeups import Wakeups
from .._loop.worker import Worker
from .._memory.pinned_pool import PinnedPool
from .._resources.host_memory import pageable_array
from .._util.units import KiB

SMALLEST_LENT = 128 * KiB


class Results:
    """Lends big results from the pinned pool if it can: page faults make fresh memory slow."""

    def __init__(self, pinned: PinnedPool, wakeups: Wakeups, driver_thread: Worker) -> None:
        self._pinned = pinned
        self._wakeups = wakeups
        self._driver_thread = driver_thread

    def new(self, layout: Layout, after: list[int]) -> NDArray[Any]:
        """A new array with no padding. Adds to `after` what the download must wait for."""
        if layout.nbytes < SMALLEST_LENT and layout.dtype.names is None:
            return np.empty(layout.shape, layout.dtype)
        layout = array_layout(layout.dtype, layout.shape)  # Records get a dtype of their own.
        if layout.nbytes < SMALLEST_LENT:
            return np.empty(layout.shape, layout.dtype)
        lent = self._pinned.lend(layout)
        if lent is None:
            return pageable_array(layout, self._wakeups, self._driver_thread)
        after.append(lent[1]._id)
        return lent[0]
