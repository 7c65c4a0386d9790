"""Keeps the loop awake while a completion is near, at the price of a core.

A loop that sleeps through a copy loses up to 300 µs to waking and to cold caches.
"""

from collections.abc import Callable, Generator
from typing import Any

from .._engine import Engine
from .._loop.backends import Loop, Waiter

_ARRIVED = 2
_MOST_WITHOUT_A_TURN = 3


class SpinWait:
    """One waiter at a time looks for completions itself, between turns of the loop.

    It resumes the moment its own arrives. Waking it through the eventfd takes two more turns.
    """

    def __init__(
        self,
        loop: Loop,
        engine: Engine,
        reap: Callable[[], None],
        is_enabled: bool,
        runs: Callable[[], int],
    ) -> None:
        self.can_spin = is_enabled
        self.has_woken = False  # The scheduler sets it whenever it wakes a waiter.
        self.runs_are_short = False  # If the last one was, the next is worth one turn's wait.
        self._loop = loop
        self._stay_awake = engine.stay_awake
        self._reap = reap
        self._runs = runs  # While there are any, each further turn would take the GIL from them.

    def spin(self, waiter: Waiter) -> Generator[Any, Any, None]:
        """Yields at least once, and returns when the wait is over or its end is not near."""
        self.can_spin = False
        try:
            is_near = self.runs_are_short or not self._runs()
            while is_near and not waiter.done():
                yield from self._loop.checkpoint()
                self.has_woken, nearness = False, _ARRIVED
                # A completion that wakes no one, such as the task's kernel, is worth no turn.
                for _ in range(_MOST_WITHOUT_A_TURN):
                    if nearness != _ARRIVED or self.has_woken or waiter.done():
                        break
                    nearness = self._stay_awake(True)
                    self._reap()
                is_near = bool(nearness) and not self._runs()
        finally:
            self.can_spin = True

    def needs_signal(self) -> bool:
        """Whether the wake-up descriptor must stay readable, to keep the loop turning."""
        return self.can_spin and not self._runs() and bool(self._stay_awake(False))
