"""A task's lane, and the record in which a new operation gathers what it must follow.

Operations appear as ids, so that a block keeps no result alive. The engine ignores the ids of
those that are over.
"""

import itertools
from collections.abc import Container

from .failure import Failure
from .memory_usage import MemoryUsage

READ, OVERWRITE, UPDATE = 1, 2, 3  # UPDATE is both.
FEWEST_TO_PRUNE = 64  # Records of finished work are swept out each time their number doubles.
# Other libraries' streams by handle, each with an object that keeps it alive, if one is known.
Streams = dict[int, object]
_lane_ids = itertools.count(1)


class Lane:
    """The operations of one task, which run in order."""

    __slots__ = ("awaited", "download", "filler", "id", "kernel", "last", "usage")

    def __init__(self) -> None:
        self.id = next(_lane_ids)
        self.awaited = 0  # Someone has seen this operation succeed, so all up to it are over.
        self.last = 0
        self.filler = 0  # Its latest run or wait, after which any host memory may have changed.
        self.kernel = 0  # Its latest, which may write through a pointer that we know nothing of.
        self.download = 0  # Its latest into the caller's own memory.
        self.usage: MemoryUsage | None = None  # Set if the task works for a pipeline's item.


class Dependencies:
    __slots__ = ("after", "failed_input", "id", "lane", "needs", "streams", "unfinished")

    def __init__(
        self, id: int, lane: Lane, unfinished: Container[int], after: list[int], needs: list[int]
    ) -> None:
        self.id = id
        self.lane = lane
        self.unfinished = unfinished
        self.after = after
        self.needs = needs  # If one of these fails, so does the operation.
        self.failed_input: Failure | None = None  # One that has failed already.
        self.streams: Streams | None = None
