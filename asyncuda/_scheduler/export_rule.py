"""An export is allowed only if all work on its bytes was awaited, so timing never decides."""

import sys
from operator import attrgetter
from typing import NamedTuple

from .lane import Lane
from .region import Region
from .region_index import RegionIndex

SETTLED = Lane()  # For memory that was handed over ready.
SETTLED.awaited = sys.maxsize


class Record(NamedTuple):
    id: int
    lane: Lane | None  # None for the allocation itself.
    region: Region | None  # None for all of the block.
    writes: bool

    def was_awaited(self) -> bool:
        return self.lane is not None and self.lane.awaited >= self.id


def all_awaited(work: list[Record], waits: list[Record]) -> bool:
    """Awaiting an operation counts for all before it in its task, and for all that it follows."""
    unawaited = [record for record in work if not record.was_awaited()]
    if not unawaited:
        return True
    awaited = [record for record in (*work, *waits) if record.was_awaited()]
    awaited.sort(key=attrgetter("id"))
    # Going from the newest to the oldest, these hold the awaited records that came later.
    later_writes, later_work = _Bytes(), _Bytes()
    for record in sorted(unawaited, key=attrgetter("id"), reverse=True):
        while awaited and awaited[-1].id > record.id:
            later = awaited.pop()
            later_work.add(later.region)
            if later.writes:
                later_writes.add(later.region)
        if not (later_work if record.writes else later_writes).meets(record.region):
            return False
    return True


class _Bytes:
    """A union of regions, in which None stands for all of the block."""

    def __init__(self) -> None:
        self._is_all = False
        self._starts: set[int] = set()
        self._unindexed: list[Region] = []  # Most questions are answered by the starts alone.
        self._regions: RegionIndex[Region] = RegionIndex()

    def add(self, region: Region | None) -> None:
        if region is None:
            self._is_all = True
        elif region.run:
            self._starts.add(region.start)
            self._unindexed.append(region)

    def meets(self, region: Region | None) -> bool:
        if self._is_all or region is None:
            return self._is_all or bool(self._starts)
        if region.start in self._starts:
            return True
        while self._unindexed:
            added = self._unindexed.pop()
            self._regions.add(added, added)
        return any(each.overlaps(region) for each in self._regions.near(region))
