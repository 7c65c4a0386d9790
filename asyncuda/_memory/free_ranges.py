"""A set of free address ranges, with best-fit search and merging of neighbours."""

from bisect import bisect_left, insort
from collections.abc import Iterator


class FreeRanges:
    def __init__(self) -> None:
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}  # By the range's end.
        self._starts_by_size: dict[int, dict[int, None]] = {}
        self._sizes: list[int] = []  # Distinct sizes only, so it stays short.

    def add(self, start: int, size: int) -> None:
        stop = start + size
        if start in self._start_before:
            start = self._start_before[start]
            self.pop(start)
        if stop in self._size_at:
            stop += self.pop(stop)
        self._insert(start, stop - start)

    def reset(self, whole: list[tuple[int, int]], used: list[tuple[int, int]]) -> None:
        """Become `whole` without `used`, which lies inside it. Both are starts and sizes."""
        for table in (self._size_at, self._start_before, self._starts_by_size, self._sizes):
            table.clear()
        starts = [start for start, _ in whole] + [start + size for start, size in used]
        stops = [start + size for start, size in whole] + [start for start, _ in used]
        for start, stop in zip(sorted(starts), sorted(stops), strict=True):
            if start < stop:
                self.add(start, stop - start)

    def best_fit(self, size: int) -> int | None:
        """The start of the smallest range of at least `size` bytes."""
        index = bisect_left(self._sizes, size)
        if index == len(self._sizes):
            return None
        return next(reversed(self._starts_by_size[self._sizes[index]]))

    def take(self, size: int) -> int | None:
        start = self.best_fit(size)
        if start is not None:
            self.cut(start, start, size)
        return start

    def cut(self, range_start: int, start: int, size: int) -> None:
        """Remove part of the range that begins at `range_start`."""
        range_stop = range_start + self.pop(range_start)
        if range_start < start:
            self._insert(range_start, start - range_start)
        if start + size < range_stop:
            self._insert(start + size, range_stop - start - size)

    def pop(self, start: int) -> int:
        """Remove a whole range, and return its size."""
        size = self._size_at.pop(start)
        del self._start_before[start + size]
        starts = self._starts_by_size[size]
        del starts[start]
        if not starts:
            del self._starts_by_size[size]
            del self._sizes[bisect_left(self._sizes, size)]
        return size

    def size_ending_at(self, stop: int) -> int:
        return stop - self._start_before.get(stop, stop)

    def size_starting_at(self, start: int) -> int:
        return self._size_at.get(start, 0)

    def at_least(self, size: int) -> Iterator[tuple[int, int]]:
        """The start and size of each range that is as big, smallest first."""
        for found in self._sizes[bisect_left(self._sizes, size) :]:
            for start in self._starts_by_size[found]:
                yield start, found

    def _insert(self, start: int, size: int) -> None:
        self._size_at[start] = size
        self._start_before[start + size] = start
        starts = self._starts_by_size.get(size)
        if starts is None:
            starts = self._starts_by_size[size] = {}
            insort(self._sizes, size)
        starts[start] = None
