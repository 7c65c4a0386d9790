"""`gpu.statistics()`."""

from dataclasses import dataclass, field

from .._engine import Engine
from .._engine.steps import DOWNLOAD, UPLOAD
from .._memory.device_pool import DevicePool
from .._memory.pinned_pool import PinnedPool
from .._scheduler.op import INTERNAL
from .._scheduler.scheduler import Scheduler


@dataclass(frozen=True)
class Statistics:
    """A snapshot of a device's memory, in bytes, and its work.

    The running totals take no part in `==`, so equal snapshots mean that nothing has leaked.
    """

    device_bytes: int
    """Device memory that the pool holds, in use or cached."""
    device_in_use: int
    """Held by arrays, and by dropped arrays whose work is not over."""
    pinned_bytes: int
    """All pinned memory, staging included."""
    pinned_in_use: int
    """Held by arrays from `pinned`, `pinned_numpy` and `download`, and by `pin_in_place`."""
    ops_in_flight: int
    bytes_uploaded: int = field(default=0, compare=False)
    """By all transfers that ran to their end."""
    bytes_downloaded: int = field(default=0, compare=False)
    ops_done: int = field(default=0, compare=False)
    """All operations that are over, in any way."""
    ops_failed: int = field(default=0, compare=False)
    """Those of them that ended in an error, other than through cancelling or closing."""


def statistics_of(
    scheduler: Scheduler, engine: Engine, pool: DevicePool, pinned: PinnedPool
) -> Statistics:
    if scheduler.loop.is_current():
        scheduler.reap()
        pool.collect()
        pinned.collect()
        device_in_use, pinned_in_use = pool.in_use, pinned.in_use
    else:  # Another thread only reads, so that it never waits for a loop that is busy or stuck.
        device_in_use, pinned_in_use = pool.in_use_once_collected(), pinned.in_use_once_collected()
    now = pool.held, device_in_use, pinned.held, pinned_in_use, _of_users(scheduler.in_flight)
    return Statistics(
        *((0, 0, 0, 0, 0) if scheduler.wakeups.closed else now),
        bytes_uploaded=engine.bytes_moved(True) + scheduler.moved_by_callers[UPLOAD],
        bytes_downloaded=engine.bytes_moved(False) + scheduler.moved_by_callers[DOWNLOAD],
        ops_done=_of_users(scheduler.ended),
        ops_failed=scheduler.errors.failed_ops,
    )


def _of_users(by_kind: list[int]) -> int:
    counts = by_kind.copy()  # In one step, since the loop may be changing them.
    return sum(counts) - counts[INTERNAL]
