"""What an access to a part of a block must follow, by a log of its reads and writes."""

from .byte_set import ByteSet
from .export_rule import Record
from .failure import Failure
from .lane import FEWEST_TO_PRUNE, READ, Dependencies, Lane
from .region import Region
from .region_index import RegionIndex

_MOST_SETTLED = 4
_FEWEST_TO_SPLIT = 8


class _Entry:
    __slots__ = ("covers", "id", "lane", "left", "region", "writes")

    def __init__(self, id: int, lane: Lane | None, region: Region, writes: bool) -> None:
        self.id = id
        self.lane = lane
        self.region = region
        self.writes = writes
        # Later writes that replace a part of this one. Most writes succeed unread, so these are
        # taken out of `left` only once it has failed.
        self.covers: RegionIndex[Region] | None = None
        self.left: ByteSet | None = None  # None for all of `region`.

    def add_cover(self, region: Region) -> None:
        if self.covers is None:
            self.covers = RegionIndex()
        self.covers.add(region, region)

    def is_latest_in(self, region: Region) -> bool:
        """Whether any byte of the region has had no later write than this."""
        # Read before `left`, which the loop's thread replaces first.
        covers = [] if self.covers is None else self.covers.near(region)
        if any(cover.surely_contains(region) for cover in covers):
            return False
        left = self.left or ByteSet((self.region,))
        return left.overlaps(region) and left.without_all(covers).overlaps(region)

    def apply_covers(self) -> ByteSet:
        self.left = (self.left or ByteSet((self.region,))).without_all(list(self.covers or ()))
        self.covers = None
        return self.left


class AccessLog:
    def __init__(self, failed: dict[int, Failure]) -> None:
        self.failed = failed
        self._entries: RegionIndex[_Entry] = RegionIndex()
        # Scatters into one array all span it, so each would be compared with all the others. Once
        # they outnumber its rows, a scatter is logged here instead, row by row.
        self._rows: RegionIndex[_Entry] = RegionIndex()
        self._prune_at = FEWEST_TO_PRUNE

    def note(self, id: int, lane: Lane | None, region: Region, *, writes: bool) -> None:
        self._entries.add(_Entry(id, lane, region, writes), region)

    def access(self, dependencies: Dependencies, region: Region, mode: int) -> None:
        writes = mode != READ
        if self._is_settled(dependencies):
            entries: RegionIndex[_Entry] = RegionIndex()
            entries.add(_Entry(dependencies.id, dependencies.lane, region, writes), region)
            self._entries = entries
            return
        near, rows = self._entries.near(region), None
        if region.offsets is not None:
            is_crowded = len(near) + len(self._rows) > len(region.offsets.rows) + _FEWEST_TO_SPLIT
            rows = region.split() if is_crowded else None
        self._log(self._entries, near, dependencies, region, mode, is_noted=not rows)
        for row in rows or ([region] if self._rows else ()):
            self._log(
                self._rows, self._rows.near(row), dependencies, row, mode, is_noted=bool(rows)
            )
        if len(self._entries) + len(self._rows) + len(self.failed) >= self._prune_at:
            self._prune(dependencies)

    def _log(
        self,
        index: RegionIndex[_Entry],
        near: list[_Entry],
        dependencies: Dependencies,
        region: Region,
        mode: int,
        *,
        is_noted: bool,
    ) -> None:
        writes = mode != READ
        followed = self._follow(dependencies, region, near, bool(mode & READ), writes)
        if is_noted:
            index.add(_Entry(dependencies.id, dependencies.lane, region, writes), region)
        for earlier in followed if writes else ():
            if earlier.writes:
                earlier.add_cover(region)
        for earlier in near:
            is_implied = writes or (not earlier.writes and earlier.lane is dependencies.lane)
            if is_implied and region.surely_contains(earlier.region):
                index.remove(earlier)

    def _is_settled(self, dependencies: Dependencies) -> bool:
        """Whether its accesses all succeeded and were awaited. A busy device asks only a few."""
        is_long = dependencies.unfinished and len(self._entries) > _MOST_SETTLED
        if self.failed or self._rows or is_long:
            return False
        for entry in self._entries:
            if (
                not entry.lane
                or entry.lane.awaited < entry.id
                or entry.id in dependencies.unfinished
            ):
                return False
        return True

    def follow(
        self, dependencies: Dependencies, region: Region, *, reads: bool, writes: bool
    ) -> None:
        """Add what such an access must follow to `dependencies`, without recording it."""
        if dependencies.unfinished or self.failed:
            near = self._entries.near(region) + self._rows.near(region)
            self._follow(dependencies, region, near, reads, writes)

    def _follow(
        self,
        dependencies: Dependencies,
        region: Region,
        near: list[_Entry],
        reads: bool,
        writes: bool,
    ) -> list[_Entry]:
        followed = []
        for entry in near:
            if not (writes or entry.writes):
                continue
            failure = self.failed.get(entry.id) if entry.writes else None
            if not (
                (failure or entry.id in dependencies.unfinished) and entry.region.overlaps(region)
            ):
                continue
            followed.append(entry)
            is_whole = entry.covers is None and entry.left is None
            if entry.writes and reads and (is_whole or entry.is_latest_in(region)):
                dependencies.needs.append(entry.id)
                dependencies.failed_input = dependencies.failed_input or failure
            else:
                dependencies.after.append(entry.id)
        return followed

    def records(self, region: Region) -> list[Record]:
        met = self._entries.overlapping(region) + self._rows.overlapping(region)
        return [Record(entry.id, entry.lane, entry.region, entry.writes) for entry in met]

    def _prune(self, dependencies: Dependencies) -> None:
        """Keep what is unfinished, and failed writes that have not been wholly replaced."""
        for index in (self._entries, self._rows):
            for entry in list(index):
                if entry.id == dependencies.id or entry.id in dependencies.unfinished:
                    continue
                has_failed = entry.writes and entry.id in self.failed
                if not has_failed or entry.apply_covers().is_empty():
                    index.remove(entry)
        kept = [entry.id for entry in (*self._entries, *self._rows)]
        self.failed = {id: self.failed[id] for id in kept if id in self.failed}
        self._prune_at = 2 * (len(kept) + len(self.failed)) + FEWEST_TO_PRUNE
