"""Sets of bytes, as strided views cover them, and whether two of them meet."""

import math
from collections.abc import Iterable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .runs import Runs

_MOST_OVERLAP_WORK = 10_000
_MOST_RUNS = 1 << 17


class Offsets:
    """The byte offsets of some rows, counted from the lowest of them."""

    def __init__(self, rows: NDArray[np.int64], first: int, last: int, stride: int) -> None:
        """`first` and `last` are the least and the greatest of `rows`."""
        self.rows = rows
        self.stride = stride
        self.lowest = min(first * stride, last * stride)
        self.reach = (last - first) * abs(stride)

    @cached_property
    def values(self) -> NDArray[np.int64]:
        """The offsets, sorted. Worked out only on demand, since most copies overlap no other."""
        return np.sort(self.rows * self.stride - self.lowest)

    def equals(self, other: "Offsets") -> bool:
        return self is other or (
            (self.stride, self.lowest, self.reach) == (other.stride, other.lowest, other.reach)
            and np.array_equal(self.rows, other.rows)
        )


class Region:
    """Runs of `run` bytes, laid out from `start` along `axes`: (count, stride), innermost first.

    With `offsets`, that pattern is repeated at each of them.
    """

    __slots__ = (
        "__weakref__",
        "_runs",
        "_stand_in",
        "_stripe",
        "axes",
        "offsets",
        "run",
        "start",
        "stop",
    )

    def __init__(self, address: int, run: int, axes: Iterable[tuple[int, int]] = ()) -> None:
        self.offsets: Offsets | None = None
        self._stand_in: NDArray[Any] | None = None
        self._runs: Runs | None = None
        self._stripe: tuple[int, int] | None = None
        self.axes: tuple[tuple[int, int], ...] = ()
        self.start, self.run, self.stop = address, run, address + run
        if axes:
            self._spread(address, run, axes)

    def _spread(self, address: int, run: int, axes: Iterable[tuple[int, int]]) -> None:
        ascending = []
        for count, stride in axes:
            if count > 1 and stride:
                address += min(0, (count - 1) * stride)
                ascending.append((abs(stride), count))
        merged: list[tuple[int, int]] = []
        for stride, count in sorted(ascending):
            if not merged and stride <= run:
                run += (count - 1) * stride
            elif merged and stride == merged[-1][0] * merged[-1][1]:
                merged[-1] = (merged[-1][0] * count, merged[-1][1])
            else:
                merged.append((count, stride))
        self.start = address
        self.run = run
        self.axes = tuple(merged)
        self.stop = address + run + sum((count - 1) * stride for count, stride in merged)

    def repeated_at(self, offsets: Offsets) -> "Region":
        repeated = Region(self.start + offsets.lowest, self.run, self.axes)
        repeated.offsets = offsets
        repeated.stop += offsets.reach
        return repeated

    def split(self) -> "list[Region]":
        """A region for each of its offsets."""
        assert self.offsets is not None
        return [Region(self.start + at, self.run, self.axes) for at in self.offsets.values.tolist()]

    def moved(self, by: int) -> "Region":
        moved = Region(self.start + by, self.run)
        moved.axes, moved.offsets, moved.stop = self.axes, self.offsets, self.stop + by
        return moved

    def overlaps(self, other: "Region") -> bool:
        """Exact, except that layouts too tangled to work out quickly count as overlapping."""
        if self.stop <= other.start or other.stop <= self.start:
            return False
        if self.offsets is not None or other.offsets is not None:
            too_many = self.count_runs() + other.count_runs() > _MOST_RUNS
            return too_many or self.runs().meets(other.runs())
        if self.start == other.start or not (self.axes or other.axes):
            return True
        (period, width), (other_period, other_width) = self.stripe(), other.stripe()
        if period and period == other_period:
            apart = (other.start - self.start) % period
            if width <= apart <= period - other_width:
                return False
        try:
            return bool(np.shares_memory(self._array(), other._array(), _MOST_OVERLAP_WORK))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def surely_contains(self, other: "Region") -> bool:
        """True only in the cases that are cheap to prove. A `ByteSet` gives the exact answer."""
        if not self.axes and self.offsets is None:
            return self.start <= other.start and other.stop <= self.stop
        if (self.start, self.run, self.axes) != (other.start, other.run, other.axes):
            return False
        if self.offsets is None or other.offsets is None:
            return other.offsets is None
        return self.offsets.equals(other.offsets)

    def stripe(self) -> tuple[int, int]:
        """A period and a width, such that it lies in the first `width` bytes of each period.

        Periods are counted from `start`. This is the pair that covers least, or (0, 0) if none
        leaves a gap. It tells apart the columns of one array, whose address ranges all overlap.
        """
        if self._stripe is not None:
            return self._stripe
        best, width = (0, 0), self.run
        outermost = 0 if self.offsets is None else self.offsets.stride
        for index, (count, stride) in enumerate(self.axes):
            period = math.gcd(outermost, *(stride for _, stride in self.axes[index:]))
            if width < period and (not best[0] or width * best[0] < best[1] * period):
                best = period, width
            width += (count - 1) * stride
        self._stripe = best
        return best

    def count_runs(self) -> int:
        repeats = 1 if self.offsets is None else len(self.offsets.rows)
        return repeats * math.prod(count for count, _ in self.axes)

    def runs(self) -> Runs:
        if self._runs is None:
            steps = [np.arange(count) * stride for count, stride in self.axes]
            if self.offsets is not None:
                steps.append(self.offsets.values)
            starts = np.array([self.start], np.int64)
            for step in steps:
                starts = (step[:, None] + starts).ravel()
            self._runs = Runs.merged(starts, starts + self.run)
        return self._runs

    def _array(self) -> NDArray[Any]:
        """An array over these addresses, only ever to be compared."""
        if self._stand_in is None:
            counts, strides = zip((self.run, 1), *self.axes, strict=True)
            self._stand_in = array_at(self.start, counts, strides)
        return self._stand_in


class Scattered(Region):
    """Runs of any lengths, such as all the tensors of a model."""

    __slots__ = ("spans",)

    def __init__(self, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> None:
        runs = Runs.merged(starts, stops)
        super().__init__(int(runs.starts[0]), 1)
        self.spans = starts, stops
        self._runs, self.stop = runs, int(runs.stops[-1])
        self.offsets = Offsets(runs.starts, 0, 0, 0)  # Regions with these compare their runs.

    def surely_contains(self, other: Region) -> bool:
        return other is self

    def split(self) -> list[Region]:
        starts, stops = (each.tolist() for each in self.spans)
        return [Region(start, stop - start) for start, stop in zip(starts, stops, strict=True)]


def array_at(
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
    dtype: np.dtype[Any] | None = None,
    owner: object = None,
) -> NDArray[Any]:
    """A NumPy array over raw memory, of bytes by default. It and its views keep `owner` alive."""
    # The interface's type string cannot name ml_dtypes' types, but a view can.
    typestr = "|u1" if dtype is None else f"|V{dtype.itemsize}"
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": shape,
        "strides": strides,
        "typestr": typestr,
    }
    array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    return array if dtype is None else array.view(dtype)
