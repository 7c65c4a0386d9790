"""Failures that no one has seen. They are logged once no one can, and raised at close."""

import logging
import weakref
from collections.abc import Callable
from functools import partial

from .._errors import AbortedError, ClosedError
from .._loop.wakeups import Wakeups
from .failure import Failure

_log = logging.getLogger("asyncuda")
_MOST_UNSEEN = 1024


class ErrorLog:
    """It keeps a twin of each failure, so that the failure itself dies with its last holder.

    Those are the operations that it failed, and the arrays that they should have written.
    """

    def __init__(self, wakeups: Wakeups) -> None:
        self.failed_ops = 0
        self._wakeups = wakeups
        self._twins: list[Failure] = []

    def count(self, failure: Failure) -> None:
        """Count an operation that ended in this failure, unless that was only a cancellation."""
        cause = (failure._root or failure)._error
        self.failed_ops += not isinstance(cause, AbortedError | ClosedError)

    def add(self, failure: Failure) -> None:
        if failure.seen or failure.on_seen is not None:
            return
        wakeups, twin = self._wakeups, Failure(failure._error, failure._root)
        if len(self._twins) >= _MOST_UNSEEN:
            self._twins = self.unseen()
        if len(self._twins) < _MOST_UNSEEN:
            self._twins.append(twin)
        # A dropped array holds its failure until the pool takes it back, even on an idle device.
        wakeups.listen_for_leases(twin, True)
        log: Callable[[], object] = partial(_log_if_unseen, twin, weakref.ref(wakeups))
        lease = wakeups.wakeup_fd.lease(log, wakeups.calls, True)

        def on_seen() -> None:
            twin.seen = True
            lease.end()

        failure.on_seen = on_seen

    def unseen(self) -> list[Failure]:
        return [twin for twin in self._twins if not twin.seen]


def _log_if_unseen(twin: Failure, wakeups_ref: "weakref.ref[Wakeups]") -> None:
    """The reference is weak, since the garbage collector cannot see a cycle through a lease."""
    if wakeups := wakeups_ref():
        wakeups.listen_for_leases(twin, False)
    if not twin.seen:
        error = Failure(twin._error, twin._root).error()  # Logging does not count as seeing.
        message = "An operation failed, and nothing is left that could raise its error: %s"
        _log.error(message, error, exc_info=error)
