"""`index=`: which rows of the source go to which rows of `out`."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays.layout import Layout, array_layout
from .._engine import address
from .._errors import BufferOverflowError
from .._scheduler.region import Offsets
from .._util import brief

_DENSE = 16
_INT64 = np.dtype(np.int64)
NewArray = Callable[[Layout], NDArray[Any]]  # Long indices cross sooner from pinned memory.


class Rows:
    def __init__(self, given: NDArray[Any], what: str, new_array: NewArray) -> None:
        self.positions = new_array(array_layout(_INT64, given.shape))  # The engine reads our copy.
        self.positions[:] = given
        self.address = address(self.positions)
        self._lowest, self.highest = (int(given.min()), int(given.max())) if given.size else (0, -1)
        if self._lowest < 0:
            raise ValueError(
                f"{what} has {self._lowest}, which is out of range: rows count from 0."
            )
        self._offsets: dict[int, Offsets] = {}

    def offsets(self, stride: int) -> Offsets:
        """The rows' byte offsets. Cached, since the arrays of one call tend to share a stride."""
        if stride not in self._offsets:
            self._offsets[stride] = Offsets(self.positions, self._lowest, self.highest, stride)
        return self._offsets[stride]

    def find_repeated(self) -> int | None:
        positions = self.positions
        if self.highest < _DENSE * len(positions):  # Then ticking rows off is quicker than sorting.
            ticked = np.zeros(self.highest + 1, bool)
            ticked[positions] = True
            if np.count_nonzero(ticked) == len(positions):
                return None
        ordered = np.sort(positions)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        return int(repeated[0]) if repeated.size else None


class Index:
    """The rows of `src` and of `out`. Either is None if that side is taken in order."""

    def __init__(self, given: Any, name: str, new_array: NewArray) -> None:
        if (
            not isinstance(given, tuple | list)
            or len(given) != 2
            or all(side is None for side in given)
            or all(isinstance(side, int | np.integer) for side in given)
        ):
            raise TypeError(
                f"{name}: index must be (src_rows, out_rows), of which one may be None, "
                f"not {brief(given)}. To pick rows of the source, pass index=(rows, None)."
            )
        self.src = _rows(given[0], f"{name}: src_rows", new_array)
        self.out = _rows(given[1], f"{name}: out_rows", new_array)
        counts = [len(side.positions) for side in (self.src, self.out) if side]
        if counts[0] != counts[-1]:
            raise ValueError(f"{name}: index has {counts[0]} src_rows but {counts[1]} out_rows.")
        self.count = counts[0]
        if self.out and (repeated := self.out.find_repeated()) is not None:
            raise ValueError(f"{name}: out_rows names row {repeated} twice; keep one.")

    def halves(self) -> "tuple[Index, Index]":
        """One that gathers the rows into a tight array, and one that scatters them from it."""
        gather, scatter = copy.copy(self), copy.copy(self)
        gather.out = scatter.src = None
        return gather, scatter

    def moved_shape(self, shape: tuple[int, ...], rows: Rows | None, what: str) -> tuple[int, ...]:
        """The shape of what is taken from, or put in, an array of this shape."""
        if not shape:
            raise ValueError(f"{what} has no axes, so it has no rows for index= to pick.")
        if rows is not None and rows.highest >= shape[0]:
            raise ValueError(f"{what} has {shape[0]} rows, so row {rows.highest} is out of range.")
        if rows is None and shape[0] != self.count:
            overflows = (shape[0] > self.count) == (self.src is None)
            error = BufferOverflowError if overflows else ValueError
            way_out = "slice it" if shape[0] > self.count else "name fewer, or pass a larger array"
            raise error(f"{what} has {shape[0]} rows, but index names {self.count}; {way_out}.")
        return (self.count, *shape[1:])


def _rows(given: Any, what: str, new_array: NewArray) -> Rows | None:
    if given is None:
        return None
    try:
        array = (
            np.arange(given.start, given.stop, given.step)
            if type(given) is range
            else np.asarray(given)
        )
    except ValueError as error:  # It is ragged.
        raise ValueError(_not_flat(given, what)) from error
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        way_out = " For a mask, pass numpy.flatnonzero(mask)." if array.dtype == bool else ""
        raise TypeError(_not_flat(given, what) + way_out)
    return Rows(array, what, new_array)


def _not_flat(given: object, what: str) -> str:
    return f"{what} must be a flat sequence of integers, not {brief(given)}."
