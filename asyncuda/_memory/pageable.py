"""Big host arrays that are not pinned, and letting them go without stalling the loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays.layout import Layout
from .._cuda.host_pages import HUGE_PAGE, Mapping
from .._loop.wakeups import Wakeups
from .._loop.worker import Worker
from .._scheduler.region import array_at
from .._util import MiB, round_up

SLOW_TO_FREE = 16 * MiB


class PageableArrays:
    """New arrays. The big ones' memory is used again, or else unmapped by the worker."""

    def __init__(self, wakeups: Wakeups, worker: Worker) -> None:
        self._wakeups = wakeups
        self._worker = worker
        self._idle: dict[int, list[Mapping]] = {}  # By size, the least recently dropped first.
        self._idle_bytes = 0
        wakeups.on_close.append(self._idle.clear)

    def new(self, layout: Layout, most_idle: int) -> NDArray[Any]:
        """`most_idle` is how many bytes may be kept once it is dropped."""
        if layout.nbytes < (HUGE_PAGE // 2 if most_idle else SLOW_TO_FREE):
            return np.empty(layout.shape, layout.dtype)
        size = round_up(layout.nbytes, 1 << layout.nbytes.bit_length() - 4)
        mapping = self._take(size) if size in self._idle else Mapping(size)
        dropped: Callable[[], object] = partial(self._put, mapping, most_idle)
        lease = self._wakeups.wakeup_fd.lease(dropped, self._wakeups.calls, True)
        return array_at(mapping.address, layout.shape, None, layout.dtype, lease)

    def keep_at_most(self, nbytes: int) -> None:
        while self._idle and self._idle_bytes > nbytes:
            self._worker.submit(self._take(next(iter(self._idle))).close)

    def _take(self, size: int) -> Mapping:
        mapping = self._idle[size].pop()
        if not self._idle[size]:
            del self._idle[size]
        self._idle_bytes -= size
        return mapping

    def _put(self, mapping: Mapping, most_idle: int) -> None:
        idle = self._idle.pop(mapping.size, [])
        self._idle[mapping.size] = idle if mapping in idle else [*idle, mapping]
        self._idle_bytes += mapping.size
        self.keep_at_most(most_idle)
