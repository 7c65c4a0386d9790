"""Sets of bytes, as strided views cover them, and whether two of them meet."""

import math
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_OVERLAP_WORK = 10_000
_MOST_RUNS = 1 << 17


class Offsets:
    """Byte offsets, counted from the lowest of them."""

    def __init__(self, offsets: NDArray[np.int64]) -> None:
        self.lowest = int(offsets.min())
        self.reach = int(offsets.max()) - self.lowest
        self.values = offsets - self.lowest
        self.fingerprint = self.values.tobytes()


class Region:
    """Runs of `run` bytes, laid out from `start` along `axes`: (count, stride), innermost first.

    With `offsets`, that pattern is repeated at each of them.
    """

    __slots__ = ("__weakref__", "_stand_in", "axes", "offsets", "run", "start", "stop")

    def __init__(self, address: int, run: int, axes: Iterable[tuple[int, int]] = ()) -> None:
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
        self.offsets: Offsets | None = None
        self._stand_in: NDArray[Any] | None = None

    def repeated_at(self, offsets: Offsets) -> "Region":
        repeated = Region(self.start + offsets.lowest, self.run, self.axes)
        repeated.offsets = offsets
        repeated.stop += offsets.reach
        return repeated

    def overlaps(self, other: "Region") -> bool:
        """Exact, but for layouts too tangled to work out quickly: those count as overlapping."""
        if self.stop <= other.start or other.stop <= self.start:
            return False
        if self.offsets is not None or other.offsets is not None:
            return not is_covered(self, other, ())
        if self.start == other.start or not (self.axes or other.axes):
            return True
        try:
            return bool(np.shares_memory(self._array(), other._array(), _MOST_OVERLAP_WORK))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def surely_contains(self, other: "Region") -> bool:
        """Only the easy cases. `is_covered` is the exact test."""
        if not self.axes and self.offsets is None:
            return self.start <= other.start and other.stop <= self.stop
        if (self.start, self.run, self.axes) != (other.start, other.run, other.axes):
            return False
        if self.offsets is None or other.offsets is None:
            return other.offsets is None
        return self.offsets.fingerprint == other.offsets.fingerprint

    def count_runs(self) -> int:
        repeats = 1 if self.offsets is None else len(self.offsets.values)
        return repeats * math.prod(count for count, _ in self.axes)

    def run_starts(self) -> NDArray[np.int64]:
        starts = self.start + (
            np.zeros(1, np.int64) if self.offsets is None else self.offsets.values
        )
        for count, stride in self.axes:
            starts = (np.arange(count)[:, None] * stride + starts).ravel()
        return starts

    def _array(self) -> NDArray[Any]:
        """An array over these addresses, only ever to be compared."""
        if self._stand_in is None:
            counts, strides = zip((self.run, 1), *self.axes, strict=True)
            self._stand_in = array_at(self.start, counts, strides)
        return self._stand_in


def is_covered(first: Region, second: Region, covers: Sequence[Region]) -> bool:
    """Whether each byte that is in both regions is in a cover. If too costly to tell, no."""
    if any(cover.surely_contains(first) or cover.surely_contains(second) for cover in covers):
        return True
    if sum(each.count_runs() for each in (first, second, *covers)) > _MOST_RUNS:
        return False
    ones, others, covering = _Runs([first]), _Runs([second]), _Runs(covers)
    # The first bare byte, if there is one, starts a run of a region or follows a run of a cover.
    suspects = np.concatenate([ones.starts, others.starts, covering.stops])
    return not (ones.hold(suspects) & others.hold(suspects) & ~covering.hold(suspects)).any()


class _Runs:
    def __init__(self, regions: Sequence[Region]) -> None:
        starts = [region.run_starts() for region in regions]
        stops = [each + region.run for each, region in zip(starts, regions, strict=True)]
        none = np.empty(0, np.int64)
        self.starts = np.sort(np.concatenate([none, *starts]))
        self.stops = np.sort(np.concatenate([none, *stops]))

    def hold(self, addresses: NDArray[np.int64]) -> NDArray[np.bool_]:
        begun = np.searchsorted(self.starts, addresses, "right")
        return begun > np.searchsorted(self.stops, addresses, "right")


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
