"""Undoes what opening a device did, however far that got."""

import threading
from collections.abc import Callable

from .._errors import CudaError
from .._loop.worker import Worker
from .._scheduler.region import Region

Cleanup = Callable[[], object]
exiting = threading.Event()  # Kernels may still run at exit, so from then on nothing is freed.


class Teardown:
    """Cleanups run on the driver thread, the last one first. One may add more."""

    def __init__(self) -> None:
        self.driver_thread = Worker("asyncuda-driver")
        self._stops: list[Cleanup] = []
        self._cleanups: list[Cleanup] = []
        self._last_cleanups: list[Cleanup] = []
        self._exported: list[Region] = []
        self._wait_for_exports: Cleanup = lambda: None

    def stop_first(self, stop: Cleanup) -> None:
        """For what must end before any cleanup runs, even one that is added later."""
        self._stops.append(stop)

    def at_release(self, cleanup: Cleanup) -> None:
        self._cleanups.append(cleanup)

    def after_exports(self, cleanup: Cleanup) -> None:
        """For what must outlive the arrays that other libraries still hold."""
        self._last_cleanups.append(cleanup)

    def still_exported(self, regions: list[Region], wait_for_them: Cleanup) -> None:
        self._exported, self._wait_for_exports = regions, wait_for_them

    def release_memory(self, start: int, size: int, *cleanups: Cleanup) -> None:
        """Each is a cleanup of its own, so that one that fails does not leak the rest."""
        is_held = any(each.start < start + size and start < each.stop for each in self._exported)
        (self._last_cleanups if is_held else self._cleanups).extend(cleanups)

    def release(self) -> CudaError | None:
        """Give everything back, and return the first error."""
        clean_up(self._stops)
        error = clean_up(self._cleanups)
        if self._exported:  # Closing must not wait for the other library to let go.
            self.driver_thread.submit(self._release_exported)
        else:
            last_error = clean_up(self._last_cleanups)
            error = error or last_error
        self.driver_thread.stop()
        return error

    def _release_exported(self) -> None:
        self._wait_for_exports()
        clean_up(self._last_cleanups)


def clean_up(cleanups: list[Cleanup]) -> CudaError | None:
    first_error = None
    while cleanups and not exiting.is_set():
        try:
            cleanups.pop()()
        except CudaError as error:
            first_error = first_error or error
    return first_error
