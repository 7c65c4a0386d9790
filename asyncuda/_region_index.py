"""Finds the things whose regions overlap a given one, without looking at the rest."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from ._region import Region

_T = TypeVar("_T")


class RegionIndex(Generic[_T]):
    """A grid for each power of two. A region lies in the one whose cells just exceed its span."""

    def __init__(self) -> None:
        self._grids: dict[int, dict[int, dict[_T, Region]]] = {}
        self._regions: dict[_T, Region] = {}

    def __len__(self) -> int:
        return len(self._regions)

    def __iter__(self) -> Iterator[_T]:
        return iter(self._regions)

    def __contains__(self, thing: _T) -> bool:
        return thing in self._regions

    def add(self, thing: _T, region: Region) -> None:
        level = (region.stop - region.start).bit_length()
        self._grids.setdefault(level, {}).setdefault(region.start >> level, {})[thing] = region
        self._regions[thing] = region

    def remove(self, thing: _T) -> None:
        region = self._regions.pop(thing)
        level = (region.stop - region.start).bit_length()
        grid, cell = self._grids[level], region.start >> level
        del grid[cell][thing]
        if not grid[cell]:
            del grid[cell]
        if not grid:
            del self._grids[level]

    def overlapping(self, region: Region) -> list[_T]:
        return [thing for thing in self.near(region) if self._regions[thing].overlaps(region)]

    def near(self, region: Region) -> list[_T]:
        """Those whose first-to-last spans meet the region's."""
        start, stop = region.start, region.stop
        found = []
        for level, grid in list(
            self._grids.items()
        ):  # Copies, since an export may look from any thread.
            cells = range((region.start >> level) - 1, (region.stop >> level) + 1)
            for cell in cells if len(cells) < len(grid) else list(grid):
                if cell in cells and (things := grid.get(cell)):
                    found += [
                        thing
                        for thing, at in list(things.items())
                        if at.start < stop and start < at.stop
                    ]
        return found
