"""Failures that must be raised at close, unless someone sees them first."""

from .._ordering.failure import Failure

_MOST_UNSEEN = 1024


class ErrorLog:
    def __init__(self) -> None:
        self._failures: list[Failure] = []

    def add(self, failure: Failure) -> None:
        if len(self._failures) >= _MOST_UNSEEN:
            self._failures = self.unseen()
        if len(self._failures) < _MOST_UNSEEN and failure not in self._failures:
            self._failures.append(failure)

    def unseen(self) -> list[Failure]:
        return [failure for failure in self._failures if not failure.seen]
