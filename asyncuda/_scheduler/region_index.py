"""Finds the things whose regions overlap a given one, without looking at the rest."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from .region import Region

_T = TypeVar("_T")
# A grid's cell size as a power of two, its stripes' period, and their width as a power of two.
_Grid = tuple[int, int, int]


class RegionIndex(Generic[_T]):
    """A region lies in the finest grid whose cells exceed its span, in the cell where it starts.

    A cell is divided again by where a region starts within its period (see `Region.stripe`).
    Any thread may search while another adds or removes, and Ctrl-C leaves the index usable.
    """

    def __init__(self) -> None:
        self._grids: dict[_Grid, dict[int, dict[int, dict[_T, Region]]]] = {}
        self._places: dict[_T, tuple[Region, _Grid, int, int]] = {}

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[_T]:
        return iter(self._places)

    def __contains__(self, thing: object) -> bool:
        return thing in self._places

    def add(self, thing: _T, region: Region) -> None:
        level = (region.stop - region.start).bit_length() | 3  # Every grid slows a search.
        period, width = region.stripe() if region.axes else (0, 0)
        grid, cell = (level, period, width.bit_length()), region.start >> level
        part = period and region.start % period >> grid[2]
        self._places[thing] = region, grid, cell, part
        self._grids.setdefault(grid, {}).setdefault(cell, {}).setdefault(part, {})[thing] = region

    def remove(self, thing: _T) -> None:
        _, grid, cell, part = self._places[thing]
        cells = self._grids.get(grid, {})
        parts = cells.get(cell, {})
        things = parts.get(part, {})
        things.pop(thing, None)
        if not things:
            parts.pop(part, None)
        if not parts:
            cells.pop(cell, None)
        if not cells:
            self._grids.pop(grid, None)
        del self._places[thing]

    def overlapping(self, region: Region) -> list[_T]:
        return [thing for thing, at in self._near(region) if at.overlaps(region)]

    def near(self, region: Region) -> list[_T]:
        """All that overlap it, and perhaps others whose first-to-last spans meet its own."""
        return [thing for thing, _ in self._near(region)]

    def _near(self, region: Region) -> list[tuple[_T, Region]]:
        # Each dict is copied before it is walked, since another thread may change it.
        start, stop = region.start, region.stop
        found = []
        for (level, period, width_level), cells in list(self._grids.items()):
            first, last = (start >> level) - 1, stop >> level
            if last - first < len(cells):
                near = list(filter(None, map(cells.get, range(first, last + 1))))
            else:
                near = [parts for cell, parts in list(cells.items()) if first <= cell <= last]
            wanted = _parts_meeting(region, period, width_level) if period and near else None
            for parts in near:
                for things in list(parts.values()) if wanted is None else map(parts.get, wanted):
                    for pair in list(things.items()) if things else ():
                        if pair[1].start < stop and start < pair[1].stop:
                            found.append(pair)
        return found


def _parts_meeting(region: Region, period: int, level: int) -> set[int] | None:
    """The parts of a cell whose stripes may meet the region, or None if that is many of them."""
    own_period, width = region.stripe()
    if not own_period or own_period % period:
        width = region.stop - region.start
    reach = 1 << level
    if width > 16 * reach or width + reach >= period:
        return None
    first, last = (region.start - reach) % period, (region.start + width - 1) % period
    spans = [(first, last)] if first <= last else [(first, period - 1), (0, last)]
    return {part for low, high in spans for part in range(low >> level, (high >> level) + 1)}
