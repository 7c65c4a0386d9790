"""Who reads and writes a block of device memory, and so what each new operation must follow.

Most blocks are only ever used whole, which takes a few integers. One that is used in parts keeps
a ledger, until the next write to all of it.
"""

from collections.abc import Callable

from .._layout.region import Region
from .access_log import Ledger
from .dependencies import FEWEST_TO_PRUNE, READ, Edges, Lane, Streams
from .export_rule import Record, all_awaited
from .failure import Failure
from .memory_usage import Account

_MOST_WAITS = 64


class Exposure:
    """Of a block that has been exported."""

    def __init__(self) -> None:
        self.tokens: set[int] = set()  # Of the exports that are still held.
        self.streams: Streams = {}  # Replaced and never changed, since any thread may export.
        self.is_dropped = False


class Block:
    """One allocation, which all views of an array share."""

    __slots__ = (
        "account",
        "address",
        "broken",
        "exposure",
        "gates",
        "is_read_only",
        "ledger",
        "on_idle",
        "owner",
        "prune_at",
        "readers",
        "size",
        "spoiled",
        "uses",
        "waits",
        "whole",
        "writer",
        "writer_lane",
    )

    def __init__(self, owner: object, address: int, size: int) -> None:
        self.owner = owner
        self.address = address
        self.size = size
        self.is_read_only = False
        self.account: Account | None = None
        self.uses = 0  # Operations that may still touch it.
        self.on_idle: Callable[[Block], None] | None = None
        self.gates: list[int] | None = None  # Its pages are not usable before these.
        self.broken: Failure | None = None  # Its pages could not be mapped.
        self.whole: Region | None = None  # Its elements; known once there is a view of a part.
        self.exposure: Exposure | None = None
        self.waits: list[Record] | None = None  # The latest gpu.wait() calls on it.
        self.writer = 0
        self.writer_lane: Lane | None = None
        self.spoiled: Failure | None = None  # How `writer` failed.
        self.readers: dict[Lane, int] | None = None  # The last of each lane, since `writer`.
        self.prune_at = FEWEST_TO_PRUNE
        self.ledger: Ledger | None = None

    def access(self, edges: Edges, region: Region | None, mode: int) -> None:
        """Add what this access must follow to `edges`, and record it. No region means all."""
        if self.gates or self.exposure is not None:
            self._follow_gates(edges)
        if (region is not None or self.ledger is not None) and self._use_ledger(
            edges, region, mode
        ):
            return
        if self.writer:
            if mode & READ:
                edges.needs.append(self.writer)
                if self.spoiled is not None:
                    edges.spoiled_by = edges.spoiled_by or self.spoiled
            else:
                edges.after.append(self.writer)
        readers = self.readers
        if mode != READ:
            if readers:
                edges.after += readers.values()
            self.writer, self.writer_lane = edges.id, edges.lane
            self.readers = self.spoiled = self.ledger = None
        elif readers is None:
            self.readers = {edges.lane: edges.id}
        else:
            if len(readers) >= self.prune_at:
                readers = {lane: id for lane, id in readers.items() if id in edges.unfinished}
                self.readers, self.prune_at = readers, 2 * len(readers) + FEWEST_TO_PRUNE
            readers[edges.lane] = edges.id

    def follow(self, edges: Edges, region: Region | None, *, strict: bool) -> None:
        """Add all work on the region to `edges`. If `strict`, a failed write fails it."""
        edges.after += self.gates or ()
        if strict:
            self._follow_gates(edges)
        if region is not None and not region.run:
            return
        if self.ledger is not None:
            self.ledger.follow(edges, region or self._whole(), reads=strict, writes=True)
            return
        edges.after += [self.writer, *(self.readers or {}).values()]
        if strict:
            edges.needs.append(self.writer)
            edges.spoiled_by = edges.spoiled_by or self.spoiled

    def has_failures(self) -> bool:
        """Whether any write to it may have failed."""
        return bool(self.broken or self.spoiled or (self.ledger and self.ledger.failed))

    def reset(self) -> None:
        """Forget its past, so that it can serve a new array."""
        self.writer = 0
        self.readers = self.spoiled = self.ledger = self.whole = None
        self.writer_lane = self.waits = self.on_idle = None

    def note_wait(self, wait: Record) -> None:
        self.waits = [*(self.waits or [])[-_MOST_WAITS:], wait]

    def records(self, region: Region | None) -> list[Record]:
        if self.ledger is not None:
            return self.ledger.records(region or self._whole())
        reads = [Record(id, lane, None, False) for lane, id in list((self.readers or {}).items())]
        return [Record(self.writer, self.writer_lane, None, True), *reads]

    def was_awaited(self, region: Region | None) -> bool:
        return all_awaited(self.records(region), self.waits or [])

    def spoil(self, id: int, failure: Failure) -> None:
        """Mark what that operation should have written."""
        if self.ledger is not None:
            self.ledger.failed[id] = failure
        elif id == self.writer:
            self.spoiled = failure

    def _use_ledger(self, edges: Edges, region: Region | None, mode: int) -> bool:
        """Return False for a write to all of the block, which ends the need for a ledger."""
        if region is not None and not region.run:
            return True
        if self.ledger is None:
            ledger = Ledger({self.writer: self.spoiled} if self.spoiled else {})
            ledger.note(self.writer, self.writer_lane, self._whole(), writes=True)
            for lane, id in (self.readers or {}).items():
                ledger.note(id, lane, self._whole(), writes=False)
            self.ledger, self.writer, self.readers, self.spoiled = ledger, 0, None, None
        if region is None and mode != READ:
            self.ledger.follow(edges, self._whole(), reads=bool(mode & READ), writes=True)
            return False
        self.ledger.access(edges, region or self._whole(), mode)
        return True

    def _whole(self) -> Region:
        assert self.whole is not None
        return self.whole

    def _follow_gates(self, edges: Edges) -> None:
        if self.exposure is not None:
            edges.streams = self.exposure.streams | (edges.streams or {})
        if self.broken:
            edges.spoiled_by = self.broken
        else:
            self.gates = [gate for gate in self.gates or () if gate in edges.unfinished]
            edges.needs += self.gates


Access = tuple[Block, Region | None, int]
