"""Streams that other libraries get to see, which are handed on and never destroyed.

PyTorch and CuPy remember a stream for as long as anything made on it lives, and would crash on a
destroyed one. They also cache memory for each, so the next device to open reuses them.
"""

from collections import defaultdict
from functools import partial

from .backend import Backend
from .teardown import Teardown

_spare: defaultdict[tuple[int, str], list[int]] = defaultdict(list)  # By ordinal and purpose.
_retained: set[int] = set()


class LastingStreams:
    def __init__(self, backend: Backend, teardown: Teardown) -> None:
        self.were_shown = False
        self._backend = backend
        self._taken: dict[int, tuple[str, bool]] = {}  # With whether an earlier device showed it.
        self._idle: defaultdict[str, list[int]] = defaultdict(list)
        self._teardown = teardown
        teardown.at_release(self._release_all)

    def take(self, purpose: str, priority: int) -> int:
        """One that nothing else uses. It may make a driver call."""
        if self._idle[purpose]:
            return self._idle[purpose].pop()
        try:
            spare = [] if self._backend.is_simulated else _spare[self._backend.ordinal, purpose]
            stream, was_shown = spare.pop(0), True
        except IndexError:
            stream, was_shown = self._backend.driver.create_stream(priority), False
        self._taken[stream] = purpose, was_shown
        return stream

    def give_back(self, stream: int) -> None:
        self._idle[self._taken[stream][0]].append(stream)

    def _release_all(self) -> None:
        driver, ordinal = self._backend.driver, self._backend.ordinal
        for stream, (purpose, was_shown) in self._taken.items():
            if self._backend.is_simulated or not (was_shown or self.were_shown):
                self._teardown.at_release(partial(driver.destroy_stream, stream))
                continue
            if ordinal not in _retained:  # The streams last only as long as their context.
                driver.retain_context(ordinal)
                _retained.add(ordinal)
            _spare[ordinal, purpose].append(stream)
