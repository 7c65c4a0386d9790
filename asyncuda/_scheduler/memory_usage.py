"""The memory that one item of a pipeline holds and waits for."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol


class Pool(Protocol):
    limit: int

    def live_bytes(self) -> int: ...


@dataclass(eq=False)
class Request:
    pool: Pool
    size: int
    owner: "MemoryUsage | None"
    go_first: Callable[["Request"], None]


class Watcher(Protocol):
    def notify(self) -> None: ...


class MemoryUsage:
    """An item's usage includes that of the items of any pipeline that it runs."""

    def __init__(self, watcher: Callable[[], Watcher | None], parent: "MemoryUsage | None") -> None:
        """`watcher` is a weak reference.

        Arrays point at their usage through a lease, which the garbage collector cannot see
        through. A strong reference would close a cycle whenever a pipeline's function holds one.
        """
        self.held: Counter[Pool] = Counter()
        self.requests: dict[Request, None] = {}
        self._watcher = watcher
        self._parent = parent

    def lineage(self) -> Iterator["MemoryUsage"]:
        usage: MemoryUsage | None = self
        while usage is not None:
            yield usage
            usage = usage._parent

    def charge(self, pool: Pool, size: int) -> None:
        self.held[pool] += size
        if self._parent is not None:
            self._parent.charge(pool, size)

    def begin_waiting(self, request: Request) -> None:
        for usage in self.lineage():
            usage.requests[request] = None
            if watcher := usage._watcher():
                watcher.notify()

    def end_waiting(self, request: Request) -> None:
        for usage in self.lineage():
            usage.requests.pop(request, None)
