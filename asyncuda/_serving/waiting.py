"""The requests that wait for a batch, and which of them go next."""

from itertools import islice
from typing import Any

from .._scheduler.op import Operation
from .batch_sizes import Shapes
from .samples import Parts

Request = tuple[Operation[Any], Parts, int, float]  # With its length, and the time of its call.


class Waiting:
    def __init__(self, shapes: Shapes) -> None:
        # Each holds its requests by id, oldest first.
        self.buckets: list[dict[int, Request]] = [{} for _ in shapes.lengths]
        self.count = 0
        self._most_rows = shapes.most_rows

    def remove(self, id: int) -> Request | None:
        for bucket in self.buckets:
            if id in bucket:
                self.count -= 1
                return bucket.pop(id)
        return None

    def is_full(self) -> bool:
        """Whether a batch of them would have no room for one more."""
        longest = max(at for at, bucket in enumerate(self.buckets) if bucket)
        return self.count >= self._most_rows[longest]

    def oldest(self) -> tuple[int, Request]:
        """With its bucket."""
        id, at = min((next(iter(bucket)), at) for at, bucket in enumerate(self.buckets) if bucket)
        return at, self.buckets[at][id]

    def take(self) -> tuple[list[Request], int]:
        """The oldest, those nearest to it in length, and the bucket of the longest of them.

        Shorter ones cost a batch nothing more. Longer ones lengthen every row, so they join only if
        all then fit, or if the batch would otherwise be less than half full.
        """
        buckets, most_rows = self.buckets, self._most_rows
        used = [at for at, bucket in enumerate(buckets) if bucket]
        if self.count <= most_rows[used[-1]]:
            return self.take_all(), used[-1]
        own = self.oldest()[0]
        taken: list[Request] = []
        for at in [*reversed(used[: used.index(own) + 1]), *used[used.index(own) + 1 :]]:
            if at > own and 2 * len(taken) >= most_rows[at]:
                break
            own, bucket = max(own, at), buckets[at]
            taken += map(bucket.pop, list(islice(bucket, most_rows[own] - len(taken))))
        self.count -= len(taken)
        return taken, own

    def take_all(self) -> list[Request]:
        taken: list[Request] = []
        for bucket in reversed(self.buckets):
            taken += bucket.values()
            bucket.clear()
        self.count = 0
        return taken
