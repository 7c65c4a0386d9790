"""Who reads and writes a block of device memory, and so what each new operation must follow.

Operations appear here as ids, so that a block keeps no result alive. The engine ignores the ids
of those that are over.
"""

from collections.abc import Callable, Container

from ._failure import Failure
from ._region import Region

READ, OVERWRITE, UPDATE = 1, 2, 3  # UPDATE is both.
_FEWEST_TO_PRUNE = 64


class Edges:
    """What one new operation must follow."""

    __slots__ = ("after", "id", "lane", "needs", "spoiled_by", "unfinished")

    def __init__(self, id: int, lane: int, unfinished: Container[int]) -> None:
        self.id = id
        self.lane = lane
        self.unfinished = unfinished
        self.after: list[int] = []
        self.needs: list[int] = []  # If one of these fails, so does the operation.
        self.spoiled_by: Failure | None = None  # One that has failed already.


class Block:
    """One allocation, which all views of an array share."""

    __slots__ = (
        "address",
        "broken",
        "failed",
        "gates",
        "on_idle",
        "owner",
        "prune_at",
        "readers",
        "size",
        "uses",
        "writer",
    )

    def __init__(self, owner: object, address: int, size: int) -> None:
        self.owner = owner
        self.address = address
        self.size = size
        self.uses = 0  # Operations that may still touch it.
        self.on_idle: Callable[[Block], None] | None = None
        self.gates: list[int] | None = None  # Its pages are not usable before these.
        self.broken: Failure | None = None  # Its pages could not be mapped.
        self.writer = 0
        self.readers: dict[int, int] | None = None  # The last of each lane, since `writer`.
        self.prune_at = _FEWEST_TO_PRUNE
        self.failed: dict[int, Failure] | None = None  # Writers whose bytes are garbage.

    def access(self, edges: Edges, region: Region | None, mode: int) -> None:
        """Add what this access must follow to `edges`, and record it. No region means all."""
        if self.gates:
            self._follow_gates(edges)
        if self.writer:
            (edges.needs if mode & READ else edges.after).append(self.writer)
            if self.failed and mode & READ:
                edges.spoiled_by = edges.spoiled_by or self.failed.get(self.writer)
        readers = self.readers
        if mode != READ:
            if readers:
                edges.after += readers.values()
                self.readers = None
            self.writer = edges.id
            self.failed = None
        elif readers is None:
            self.readers = {edges.lane: edges.id}
        else:
            if len(readers) >= self.prune_at:
                readers = {lane: id for lane, id in readers.items() if id in edges.unfinished}
                self.readers, self.prune_at = readers, 2 * len(readers) + _FEWEST_TO_PRUNE
            readers[edges.lane] = edges.id

    def follow(self, edges: Edges, region: Region | None, *, strict: bool) -> None:
        """Add all work on the region to `edges`. If `strict`, a failed write fails it."""
        if self.gates:
            edges.after += self.gates
            if strict:
                self._follow_gates(edges)
        edges.after += [self.writer, *(self.readers or {}).values()]
        if strict:
            edges.needs.append(self.writer)
            edges.spoiled_by = edges.spoiled_by or (self.failed or {}).get(self.writer)

    def spoil(self, id: int, failure: Failure) -> None:
        """Mark what that operation should have written."""
        if id == self.writer:
            self.failed = {id: failure}

    def _follow_gates(self, edges: Edges) -> None:
        if self.broken:
            edges.spoiled_by = self.broken
        else:
            self.gates = [gate for gate in self.gates or () if gate in edges.unfinished]
            edges.needs += self.gates


Access = tuple[Block, Region | None, int]
