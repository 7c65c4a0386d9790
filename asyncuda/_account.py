"""The memory that one item of a pipeline holds and waits for."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol


class Pool(Protocol):
    limit: int

    def live_bytes(self) -> int: ...


@dataclass(eq=False)
class Request:
    pool: Pool
    size: int
    go_first: Callable[[], None]


class Account:
    def __init__(self, on_wait: Callable[[], None]) -> None:
        self.held: Counter[Pool] = Counter()
        self.requests: list[Request] = []
        self.on_wait = on_wait
