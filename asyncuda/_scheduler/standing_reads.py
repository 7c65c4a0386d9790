"""Arrays that many operations read, such as the weights of a captured model.

Recording each call on each of hundreds of arrays would cost more than the call itself. So the calls
are recorded once, on a stand-in, and whoever writes one of the arrays looks there.
"""

from typing import Protocol

from .lane import Dependencies
from .region import Region
from .region_index import RegionIndex


class Reader(Protocol):
    def follow_calls(self, dependencies: Dependencies, *, writes: bool) -> None:
        """Add the calls that are under way. If `writes`, later calls must follow this in turn."""


class StandingReads:
    def __init__(self) -> None:
        self.index: RegionIndex[tuple[Reader, Region]] = RegionIndex()

    def add(self, reader: Reader, region: Region) -> None:
        self.index.add((reader, region), region)

    def remove(self, reader: Reader, region: Region) -> None:
        if (reader, region) in self.index:
            self.index.remove((reader, region))

    def follow(self, dependencies: Dependencies, region: Region | None, *, writes: bool) -> None:
        found = list(self.index) if region is None else self.index.overlapping(region)
        for reader in {reader for reader, _ in found}:
            reader.follow_calls(dependencies, writes=writes)
