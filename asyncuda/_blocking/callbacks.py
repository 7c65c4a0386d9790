"""Calls futures' callbacks, on a thread of their own so that a slow one holds up no operation."""

import logging
import threading
from collections.abc import Callable
from functools import partial

from .._loop.worker import Worker

_thread = threading.local()


def is_inside_callback() -> bool:
    return hasattr(_thread, "is_for_callbacks")


class Callbacks:
    def __init__(self) -> None:
        self._worker: Worker | None = None  # Most programs never need it.
        self._lock = threading.RLock()

    def start(self) -> None:
        """Call it as a callback is added, since Python may start no thread once it is exiting."""
        with self._lock:
            if self._worker is None:
                self._worker = Worker("asyncuda-callbacks")
                self._worker.submit(partial(setattr, _thread, "is_for_callbacks", True))

    def submit(self, callback: Callable[[], object]) -> None:
        assert self._worker is not None
        self._worker.submit(partial(_call, callback))

    def stop(self) -> None:
        if self._worker is not None:
            self._worker.stop()

    def join(self, timeout: float | None) -> None:
        if self._worker is not None:
            self._worker.join(timeout)


def _call(callback: Callable[[], object]) -> None:
    try:
        callback()
    except BaseException:
        logging.getLogger("asyncuda").exception("A future's callback raised.")
