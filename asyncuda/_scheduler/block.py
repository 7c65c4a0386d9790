"""Who reads and writes a block of device memory, and so what each new operation must follow.

Most blocks are only ever used whole, which takes a few integers. One that is used in parts keeps
an access log, until the next write to all of it.
"""

from collections.abc import Callable

from .export_rule import Record, all_awaited
from .failure import Failure
from .lane import FEWEST_TO_PRUNE, READ, Dependencies, Lane, Streams
from .memory_usage import MemoryUsage
from .region import Region
from .slice_dependencies import AccessLog
from .standing_reads import StandingReads

_MOST_WAITS = 64


class ExportState:
    """Which exports of a block are still held, and on which streams it may be in use."""

    def __init__(self) -> None:
        self.tokens: set[int] = set()  # One for each export that is still held.
        self.streams: Streams = {}  # Replaced and never changed, since any thread may export.
        self.is_dropped = False
        self.standing: StandingReads | None = None


class Block:
    """One allocation, which all views of an array share."""

    __slots__ = (
        "access_log",
        "address",
        "export_state",
        "is_read_only",
        "map_failure",
        "on_idle",
        "prune_at",
        "readers",
        "ready_after",
        "size",
        "usage",
        "uses",
        "waits",
        "whole",
        "write_failure",
        "writer",
        "writer_lane",
    )

    def __init__(self, address: int, size: int) -> None:
        self.address = address
        self.size = size
        self.is_read_only = False
        self.usage: MemoryUsage | None = None
        self.uses = 0  # Operations that may still touch it.
        self.on_idle: Callable[[Block], None] | None = None
        self.ready_after: list[int] | None = None  # Its pages are not usable before these.
        self.map_failure: Failure | None = None  # Its pages could not be mapped.
        self.whole: Region | None = None  # Its elements; known once there is a view of a part.
        self.export_state: ExportState | None = None
        self.waits: list[Record] | None = None  # The latest gpu.wait() calls on it.
        self.writer = 0
        self.writer_lane: Lane | None = None
        self.write_failure: Failure | None = None  # How `writer` failed.
        self.readers: dict[Lane, int] | None = None  # Each lane's latest read since `writer`.
        self.prune_at = FEWEST_TO_PRUNE
        self.access_log: AccessLog | None = None

    def access(self, dependencies: Dependencies, region: Region | None, mode: int) -> None:
        """Record this access, and add what it must follow. No region means the whole block."""
        if self.ready_after or self.export_state is not None:
            self._follow_readiness(dependencies)
            if mode != READ and self.export_state and self.export_state.standing:
                self.export_state.standing.follow(dependencies, region, writes=True)
        if (region is not None or self.access_log is not None) and self._use_access_log(
            dependencies, region, mode
        ):
            return
        if self.writer:
            if mode & READ:
                dependencies.needs.append(self.writer)
                if self.write_failure is not None:
                    dependencies.failed_input = dependencies.failed_input or self.write_failure
            else:
                dependencies.after.append(self.writer)
        readers = self.readers
        if mode != READ:
            if readers:
                dependencies.after += readers.values()
            self.writer, self.writer_lane = dependencies.id, dependencies.lane
            self.readers = self.write_failure = self.access_log = None
        elif readers is None:
            self.readers = {dependencies.lane: dependencies.id}
        else:
            if len(readers) >= self.prune_at:
                readers = {
                    lane: id for lane, id in readers.items() if id in dependencies.unfinished
                }
                self.readers, self.prune_at = readers, 2 * len(readers) + FEWEST_TO_PRUNE
            readers[dependencies.lane] = dependencies.id

    def follow(
        self, dependencies: Dependencies, region: Region | None, *, strict: bool, reads: bool = True
    ) -> None:
        """Follow the writes to the region, and its `reads`. If `strict`, fail if a write did."""
        dependencies.after += self.ready_after or ()
        if strict:
            self._follow_readiness(dependencies)
        if reads and self.export_state and self.export_state.standing:
            self.export_state.standing.follow(dependencies, region, writes=False)
        if region is not None and not region.run:
            return
        if self.access_log is not None:
            self.access_log.follow(
                dependencies, region or self._whole(), reads=strict, writes=reads
            )
            return
        dependencies.after.append(self.writer)
        if reads and self.readers:
            dependencies.after += self.readers.values()
        if strict:
            dependencies.needs.append(self.writer)
            dependencies.failed_input = dependencies.failed_input or self.write_failure

    def standing_reads(self) -> StandingReads:
        """Only while it is exported or held, since only then does `access` look there."""
        assert self.export_state is not None
        self.export_state.standing = self.export_state.standing or StandingReads()
        return self.export_state.standing

    def has_failures(self) -> bool:
        """Whether any write to it may have failed."""
        return bool(
            self.map_failure or self.write_failure or (self.access_log and self.access_log.failed)
        )

    def reset(self) -> None:
        """Forget its past, so that it can serve a new array."""
        self.writer = 0
        self.readers = self.write_failure = self.access_log = self.whole = None
        self.writer_lane = self.waits = self.on_idle = None

    def note_wait(self, wait: Record) -> None:
        self.waits = [*(self.waits or [])[-_MOST_WAITS:], wait]

    def records(self, region: Region | None) -> list[Record]:
        if self.access_log is not None:
            return self.access_log.records(region or self._whole())
        reads = [Record(id, lane, None, False) for lane, id in list((self.readers or {}).items())]
        return [Record(self.writer, self.writer_lane, None, True), *reads]

    def was_awaited(self, region: Region | None) -> bool:
        lane = self.writer_lane
        if lane and lane.awaited >= self.writer > 0 and not (self.readers or self.access_log):
            return True
        return all_awaited(self.records(region), self.waits or [])

    def mark_failed(self, id: int, failure: Failure) -> None:
        """Mark what that operation should have written."""
        if self.access_log is not None:
            self.access_log.failed[id] = failure
        elif id == self.writer:
            self.write_failure = failure

    def _use_access_log(self, dependencies: Dependencies, region: Region | None, mode: int) -> bool:
        """Log the access. Return False for a write to the whole block, which makes the log moot."""
        if region is not None and not region.run:
            return True
        if self.access_log is None:
            access_log = AccessLog({self.writer: self.write_failure} if self.write_failure else {})
            access_log.note(self.writer, self.writer_lane, self._whole(), writes=True)
            for lane, id in (self.readers or {}).items():
                access_log.note(id, lane, self._whole(), writes=False)
            self.access_log, self.writer, self.readers, self.write_failure = (
                access_log,
                0,
                None,
                None,
            )
        if region is None and mode != READ:
            self.access_log.follow(
                dependencies, self._whole(), reads=bool(mode & READ), writes=True
            )
            return False
        self.access_log.access(dependencies, region or self._whole(), mode)
        return True

    def _whole(self) -> Region:
        assert self.whole is not None
        return self.whole

    def _follow_readiness(self, dependencies: Dependencies) -> None:
        if self.export_state is not None:
            dependencies.streams = self.export_state.streams | (dependencies.streams or {})
        if self.map_failure:
            dependencies.failed_input = self.map_failure
        elif self.ready_after:
            self.ready_after = [id for id in self.ready_after if id in dependencies.unfinished]
            dependencies.needs += self.ready_after


Access = tuple[Block, Region | None, int]
