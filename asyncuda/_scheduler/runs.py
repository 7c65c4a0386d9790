"""Any set of addresses, spelled out as runs in NumPy arrays."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Addresses = NDArray[np.int64]


class Runs(NamedTuple):
    """In ascending order, with a gap after each."""

    starts: Addresses
    stops: Addresses

    @classmethod
    def merged(cls, starts: Addresses, stops: Addresses) -> "Runs":
        """Merge one or more runs, which may come in any order, and may touch or overlap."""
        if (starts[1:] < starts[:-1]).any():
            starts, stops = np.sort(starts), np.sort(stops)
        else:
            stops = np.maximum.accumulate(stops)
        gaps = starts[1:] > stops[:-1]
        return cls(starts[np.append(True, gaps)], stops[np.append(gaps, True)])

    def meets(self, other: "Runs") -> bool:
        few, many = (self, other) if len(self.starts) < len(other.starts) else (other, self)
        # For each run of `few`, only the first run of `many` that ends after its start matters.
        nearest = many.stops.searchsorted(few.starts, "right")
        count = nearest.searchsorted(len(many.stops))
        return bool((many.starts[nearest[:count]] < few.stops[:count]).any())

    def without(self, other: "Runs") -> "Runs":
        # What is left starts where one of ours starts or one of theirs stops, and the reverse.
        starts = np.concatenate([self.starts, other.stops])
        stops = np.concatenate([self.stops, other.starts])
        starts = starts[self._holds(starts) & ~other._holds(starts)]
        stops = stops[self._holds(stops - 1) & ~other._holds(stops - 1)]
        return Runs(_distinct(starts), _distinct(stops))

    def _holds(self, addresses: Addresses) -> NDArray[np.bool_]:
        begun = self.starts.searchsorted(addresses, "right")
        return np.greater(begun, self.stops.searchsorted(addresses, "right"))


def _distinct(addresses: Addresses) -> Addresses:
    """Like `np.unique`, but linear: a stable sort only has to merge the two ascending halves."""
    addresses.sort(kind="stable")
    return addresses[np.diff(addresses, prepend=-1) > 0]
