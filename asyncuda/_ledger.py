"""Reads and writes of parts of a block, byte for byte."""

from collections.abc import Container

from ._awaited import Record
from ._edges import FEWEST_TO_PRUNE, READ, Edges, Lane
from ._failure import Failure
from ._region import Region, is_covered
from ._region_index import RegionIndex


class _Entry:
    __slots__ = ("hides", "id", "is_partly_hidden", "lane", "region", "writes")

    def __init__(self, id: int, lane: Lane | None, region: Region, writes: bool) -> None:
        self.id = id
        self.lane = lane
        self.region = region
        self.writes = writes
        self.hides: list[_Entry] = []  # Earlier writes that this one replaced in part.
        self.is_partly_hidden = False


class Ledger:
    def __init__(self, failed: dict[int, Failure]) -> None:
        self.failed = failed
        self._entries: RegionIndex[_Entry] = RegionIndex()
        self._prune_at = FEWEST_TO_PRUNE

    def note(self, id: int, lane: Lane | None, region: Region, *, writes: bool) -> _Entry:
        entry = _Entry(id, lane, region, writes)
        self._entries.add(entry, region)
        return entry

    def access(self, edges: Edges, region: Region, mode: int) -> None:
        writes = mode != READ
        met = self.follow(edges, region, reads=bool(mode & READ), writes=writes)
        entry = self.note(edges.id, edges.lane, region, writes=writes)
        for earlier in met:
            is_implied = writes or (not earlier.writes and earlier.lane is edges.lane)
            if is_implied and region.surely_contains(earlier.region):
                self._remove(earlier)
            elif (
                writes
                and earlier.writes
                and self._may_spoil(earlier, edges.unfinished)
                and earlier.region.overlaps(region)
            ):
                earlier.is_partly_hidden = True
                entry.hides.append(earlier)
        if len(self._entries) >= self._prune_at:
            self._prune(edges)

    def follow(self, edges: Edges, region: Region, *, reads: bool, writes: bool) -> list[_Entry]:
        """Add the edges for such an access, and return the entries near it."""
        met = self._entries.near(region)
        for entry in met:
            if not (self._may_spoil(entry, edges.unfinished) and entry.region.overlaps(region)):
                continue
            if entry.writes and reads and not self._is_hidden(entry, region, met):
                edges.needs.append(entry.id)
                edges.spoiled_by = edges.spoiled_by or self.failed.get(entry.id)
            elif entry.writes or writes:
                edges.after.append(entry.id)
        return met

    def records(self, region: Region) -> list[Record]:
        met = self._entries.overlapping(region)
        return [Record(entry.id, entry.lane, entry.region, entry.writes) for entry in met]

    def _is_hidden(self, write: _Entry, region: Region, met: list[_Entry]) -> bool:
        """Whether later writes replaced all that it wrote in the region."""
        if not write.is_partly_hidden:
            return False
        later = [entry.region for entry in met if entry.writes and entry.id > write.id]
        return is_covered(write.region, region, later)

    def _may_spoil(self, entry: _Entry, unfinished: Container[int]) -> bool:
        """Whether it is unfinished, or a write that failed."""
        return entry.id in unfinished or (entry.writes and entry.id in self.failed)

    def _is_moot(self, entry: _Entry, unfinished: Container[int]) -> bool:
        return not self._may_spoil(entry, unfinished) and not any(
            hidden in self._entries and self._may_spoil(hidden, unfinished)
            for hidden in entry.hides
        )

    def _remove(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        entry.hides = []

    def _prune(self, edges: Edges) -> None:
        for entry in list(self._entries):
            if self._is_moot(entry, edges.unfinished):
                self._remove(entry)
        kept = {entry.id for entry in self._entries}
        self.failed = {id: failure for id, failure in self.failed.items() if id in kept}
        self._prune_at = 2 * len(self._entries) + FEWEST_TO_PRUNE
