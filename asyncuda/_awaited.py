"""Whether all work on some bytes has been awaited. That, and never timing, allows an export."""

import sys
from typing import NamedTuple

from ._edges import Lane
from ._region import Region

SETTLED = Lane()  # For memory that was handed over ready.
SETTLED.awaited = sys.maxsize


class Record(NamedTuple):
    id: int
    lane: Lane | None  # None for the allocation itself.
    region: Region | None  # None for all of the block.
    writes: bool

    def was_awaited(self) -> bool:
        return self.lane is not None and self.lane.awaited >= self.id

    def follows(self, other: "Record") -> bool:
        meets = not (self.region and other.region) or self.region.overlaps(other.region)
        return self.id > other.id and (self.writes or other.writes) and meets


def all_awaited(work: list[Record], waits: list[Record]) -> bool:
    """Awaiting an operation counts for all before it in its task, and for all that it follows."""
    witnesses = [record for record in (*work, *waits) if record.was_awaited()]
    return all(
        record.was_awaited() or any(witness.follows(record) for witness in witnesses)
        for record in work
    )
