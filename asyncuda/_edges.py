"""What a new operation must follow.

Operations appear as ids, so that a block keeps no result alive. The engine ignores the ids of
those that are over.
"""

from collections.abc import Container

from ._failure import Failure

READ, OVERWRITE, UPDATE = 1, 2, 3  # UPDATE is both.
FEWEST_TO_PRUNE = 64  # Records of finished work are swept out each time their number doubles.


class Edges:
    __slots__ = ("after", "id", "lane", "needs", "spoiled_by", "unfinished")

    def __init__(self, id: int, lane: int, unfinished: Container[int]) -> None:
        self.id = id
        self.lane = lane
        self.unfinished = unfinished
        self.after: list[int] = []
        self.needs: list[int] = []  # If one of these fails, so does the operation.
        self.spoiled_by: Failure | None = None  # One that has failed already.
