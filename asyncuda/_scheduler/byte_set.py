"""What is left of a region after others have been taken out of it."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .region import Region
from .runs import Runs

_FEW, _MOST_PIECES = 4, 32
_MOST_RUNS = 1 << 20
_MOST_INTERLEAVED = 8


class ByteSet(NamedTuple):
    """Never changed, so any thread may read one.

    Slices of rows and columns stay a few regions, whatever their size. Anything else is spelled
    out as runs, and if there are too many of those, the set keeps more bytes than it should.
    """

    pieces: tuple[Region, ...]
    runs: Runs | None = None  # Used in place of `pieces`.

    def is_empty(self) -> bool:
        return not (self.pieces if self.runs is None else len(self.runs.starts))

    def overlaps(self, region: Region) -> bool:
        if self.runs is None:
            return any(piece.overlaps(region) for piece in self.pieces)
        if region.count_runs() > _MOST_RUNS:
            return not self.is_empty()
        return self.runs.meets(region.runs())

    def without_all(self, covers: list[Region]) -> "ByteSet":
        if (
            len(covers) > _FEW
            and sum(each.count_runs() for each in (*self.pieces, *covers)) <= _MOST_RUNS
        ):
            return (
                self
                if self.is_empty()
                else ByteSet((), (self.runs or _runs_of(self.pieces)).without(_runs_of(covers)))
            )
        left = self
        for cover in covers:
            if left.overlaps(cover):
                left = left.without(cover)
        return left

    def without(self, cover: Region) -> "ByteSet":
        runs = self.runs
        if runs is None:
            left = [_cut(piece, cover) for piece in self.pieces]
            pieces = tuple(piece for each in left for piece in each or ())
            if None not in left and len(pieces) <= _MOST_PIECES:
                return ByteSet(pieces)
            if sum(each.count_runs() for each in (*self.pieces, cover)) > _MOST_RUNS:
                return self if None in left else ByteSet(pieces)
            runs = _runs_of(self.pieces)
        elif cover.count_runs() > _MOST_RUNS:
            return self
        return ByteSet((), runs.without(cover.runs()))


def _runs_of(regions: Sequence[Region]) -> Runs:
    flat = [each for each in regions if not each.axes and each.offsets is None]
    parts = [each.runs() for each in regions if each.axes or each.offsets is not None]
    starts = [np.array([each.start for each in flat], np.int64), *(part.starts for part in parts)]
    stops = [np.array([each.stop for each in flat], np.int64), *(part.stops for part in parts)]
    return Runs.merged(np.concatenate(starts), np.concatenate(stops))


class _Rectangle(NamedTuple):
    """Of memory that is seen as rows of one length."""

    top: int
    bottom: int
    left: int
    right: int

    def without(self, other: "_Rectangle") -> list["_Rectangle"]:
        top, bottom = max(self.top, other.top), min(self.bottom, other.bottom)
        left, right = max(self.left, other.left), min(self.right, other.right)
        if top >= bottom or left >= right:
            return [self]
        around = [
            self._replace(bottom=top),
            self._replace(top=bottom),
            _Rectangle(top, bottom, self.left, left),
            _Rectangle(top, bottom, right, self.right),
        ]
        return [each for each in around if each.top < each.bottom and each.left < each.right]


def _cut(piece: Region, cover: Region) -> list[Region] | None:
    """`piece` without `cover`, or None unless both are rectangles in rows of one length."""
    if cover.surely_contains(piece):
        return []
    if piece.stop <= cover.start or cover.stop <= piece.start:
        return [piece]
    if any(each.offsets is not None or len(each.axes) > 1 for each in (piece, cover)):
        return None
    strides = [stride for each in (piece, cover) for _, stride in each.axes] or [piece.run]
    row = math.lcm(*strides)
    if row > _MOST_INTERLEAVED * min(strides):
        return None
    left = list(_rectangles(piece, piece.start, row))
    for hole in _rectangles(cover, piece.start, row):
        left = [rest for each in left for rest in each.without(hole)]
    return [
        Region(piece.start + top * row + first, last - first, [(bottom - top, row)])
        for top, bottom, first, last in left
    ]


def _rectangles(region: Region, origin: int, row: int) -> Iterator[_Rectangle]:
    count, stride = region.axes[0] if region.axes else (1, row)
    per_row = row // stride
    for phase in range(min(per_row, count)):
        height = len(range(phase, count, per_row))
        top, left = divmod(region.start + phase * stride - origin, row)
        full_rows, right = divmod(left + region.run, row)
        if not full_rows:
            yield _Rectangle(top, top + height, left, right)
            continue
        yield _Rectangle(top, top + height, left, row)
        if full_rows > 1:  # Only a contiguous region has a run that long.
            yield _Rectangle(top + 1, top + full_rows, 0, row)
        if right:
            yield _Rectangle(top + full_rows, top + full_rows + height, 0, right)
