"""A thread for calls that are too slow for the loop."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

_T = TypeVar("_T")
_log = logging.getLogger("asyncuda")


class Worker:
    """Runs jobs in order. An error that a job lets out is logged.

    Unlike an executor's, the thread is a daemon: a driver call stuck behind an endless kernel
    must not hold up exit. `submit` and `stop` are safe in a finalizer.
    """

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._later: tuple[float, Callable[[], object]] | None = None
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def submit_later(self, seconds: float, job: Callable[[], object]) -> None:
        """It replaces any other such job."""
        self.submit(partial(setattr, self, "_later", (time.monotonic() + seconds, job)))

    def call(self, job: Callable[[], _T]) -> _T:
        """Run `job` and block until it is over."""
        outcome: Future[_T] = Future()

        def run() -> None:
            try:
                outcome.set_result(job())
            except BaseException as error:
                outcome.set_exception(error)

        self.submit(run)
        return outcome.result()

    def stop(self) -> None:
        """End the thread after the jobs submitted so far."""
        self._jobs.put(None)

    def join(self, timeout: float | None = None) -> None:
        if not self.is_this_thread():
            self._thread.join(timeout)

    def is_this_thread(self) -> bool:
        return self._thread.ident == threading.get_ident()

    def _next_job(self) -> Callable[[], object] | None:
        if self._later is None:
            return self._jobs.get()
        try:
            return self._jobs.get(timeout=max(0, self._later[0] - time.monotonic()))
        except Empty:
            (_, job), self._later = self._later, None
            return job

    def _run(self) -> None:
        while (job := self._next_job()) is not None:
            try:
                job()
            except BaseException:  # Later jobs, closing among them, need this thread.
                _log.exception("A job on the thread %s raised.", self._thread.name)
            del job  # It may hold memory, and the next one may be long in coming.
