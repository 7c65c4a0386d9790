"""Why an operation did not do its work."""

import copy
from collections.abc import Callable
from typing import TypeVar

from .._errors import AbortedError

_Error = TypeVar("_Error", bound=BaseException)


class Failure:
    """Shared by all who are affected, and never raised itself: each gets a fresh exception."""

    __slots__ = ("_error", "_root", "on_seen", "seen")

    def __init__(self, error: Exception, root: "Failure | None" = None) -> None:
        self._error = error.with_traceback(None)
        self._root = root
        self.seen = False
        self.on_seen: Callable[[], None] | None = None

    def error(self) -> Exception:
        """An exception to raise. The failure, and its cause, now count as seen."""
        self.seen = True
        if self.on_seen is not None:
            self.on_seen()
        error = copy_of(self._error)
        error.__cause__ = self._root.error() if self._root else self._error.__cause__
        return error

    def peek(self) -> Exception:
        """The exception, without counting it as seen."""
        return copy_of(self._error)

    def spread_to(self, name: str) -> "Failure":
        """The failure of an operation that reads what this one should have written."""
        root = self._root or self
        message = (
            f"{name} did not run, because it reads data that was never written, or only in part. "
            "Copy new data into the array to use it again. An earlier operation, which could write "
            f"it, ended with: {root._error}"
        )
        return Failure(AbortedError(message), root)


def copy_of(error: _Error) -> _Error:
    """With no traceback. A user's class may take other arguments than the `args` that it stores."""
    try:
        new = copy.copy(error)
    except Exception:
        new = type(error).__new__(type(error), *error.args)
        vars(new).update(vars(error))
    new.args = error.args
    if hasattr(error, "__notes__"):
        new.__notes__ = list(error.__notes__)
    return new
