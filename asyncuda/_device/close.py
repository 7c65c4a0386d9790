"""Closing a device: in order if there is time, and safely if there is not."""

import logging
import threading
import time
import warnings
import weakref
from collections.abc import Callable

import anyio

from .._cuda.backend import Backend
from .._cuda.teardown import Teardown
from .._errors import ClosedError, CudaError, DeviceLostError
from .._loop.backends import Waiter, wake
from .._loop.wakeups import Wakeups
from .._scheduler.failure import Failure
from .._scheduler.op import BORROWING
from .._scheduler.scheduler import Scheduler

_PATIENCE = 0.5  # Seconds that an interrupted close still gives running kernels.
_TEST_PATIENCE = 30.0
_READER_PATIENCE = 0.1  # A pipeline's source may be blocked for ever.


class _Handle:
    """Dies once nothing can start work: the Device, its kernels and its pipelines all hold it."""


class Closer:
    def __init__(self, wakeups: Wakeups, backend: Backend, teardown: Teardown) -> None:
        self.scheduler: Scheduler | None = None  # None if opening failed.
        self._wakeups = wakeups
        self._backend = backend
        self._teardown = teardown
        self.driver_thread = teardown.driver_thread
        self._waiters: list[Waiter] = []
        self._over = threading.Event()
        self._started = self._released = False
        self._release_error: CudaError | None = None
        # For a device that is dropped unclosed, after its loop has gone.
        self._finalizer = weakref.finalize(wakeups, self.driver_thread.submit, teardown.release)
        self._finalizer.atexit = False
        self._on_drop: weakref.finalize[..., _Handle] | None = None
        self._is_dropped = False

    def close_when_dropped(self, has_no_arrays: Callable[[], bool]) -> object:
        """Return a handle. If that dies first, warn, and close once the last array has gone."""

        def close_if_unused() -> None:
            if not (self._started or (self.scheduler and self.scheduler.ops)) and has_no_arrays():
                self._is_dropped = True
                self._start()

        def watch() -> None:
            self._wakeups.listen_for_leases(self, True)
            self._wakeups.listeners.append(close_if_unused)
            close_if_unused()

        handle = _Handle()
        self._wakeups.on_device_dropped = watch
        self._on_drop = weakref.finalize(handle, _warn_unclosed, weakref.ref(self._wakeups))
        self._on_drop.atexit = False
        return handle

    async def close(self, cause: BaseException | None) -> None:
        """With no `cause`, finish queued work and raise unseen errors; otherwise withdraw it."""
        self._wakeups.loop.current_task()
        self._start()
        interrupted = cause is not None and not isinstance(cause, Exception)
        try:
            if cause is not None and self.scheduler:
                self.scheduler.withdraw_all()
            if not interrupted:
                await self._wait_for_release()
        finally:
            try:
                if not self._released:
                    await self._leave_early()
            finally:
                self._detach()
        self._report(cause)

    def close_without_loop(self) -> None:
        """Block until closed. For when the loop has stopped, as it has after a test."""
        self._start()
        give_up = time.monotonic() + _TEST_PATIENCE
        while not self._over.wait(0.001) and self.scheduler and time.monotonic() < give_up:
            self.scheduler.reap()
            self._wakeups.take_turns()
        if not self._over.is_set() and self.scheduler:
            self.scheduler.withdraw_all()
            self._over.wait(_TEST_PATIENCE)
        self._detach()
        self._report(None)

    def join_threads(self) -> None:
        """After closing, wait for those that have nothing left to wait for themselves."""
        if self._released and not self._teardown._exported:
            self.driver_thread.join()
        for worker in list(self._wakeups.workers):
            worker.join(_READER_PATIENCE)

    def _start(self) -> None:
        if self._started:
            return
        self._started = True
        self._finalizer.detach()
        if self._on_drop is not None:
            self._on_drop.detach()
        if self.scheduler:
            closed = ClosedError("The device is closed; open another.")
            self.scheduler.stop_accepting(Failure(closed))
        self.driver_thread.submit(self._release)

    def _release(self) -> None:
        try:
            self._release_error = self._teardown.release()
        finally:
            self._over.set()
            self._wakeups.post(self._on_released)

    def _on_released(self) -> None:
        self._released = True
        for waiter in self._waiters:
            wake(waiter)
        if self._is_dropped:
            self._detach()
            try:
                self._report(None)
            except Exception:
                logging.getLogger("asyncuda").exception("A device that was never closed failed.")

    async def _wait_for_release(self) -> None:
        while not self._released and not self._wakeups.closed:
            self._waiters.append(self._wakeups.loop.waiter())
            await self._waiters[-1]

    async def _leave_early(self) -> None:
        """Wait for copies, which use the caller's memory. Kernels may never end, so wait less."""
        loop = self._wakeups.loop
        if self.scheduler:
            self.scheduler.withdraw_all()
            for op in list(self.scheduler.ops.values()):
                if op.kind == BORROWING:
                    await loop.wait_despite_cancellation(op.waiters, op.done)
        with anyio.move_on_after(_PATIENCE, shield=True):
            await self._wait_for_release()

    def _detach(self) -> None:
        """Leave the loop. The driver thread finishes any releasing once the kernels end."""
        if self.scheduler:
            self.scheduler.abandon()
        self._wakeups.close()
        if self._released:
            self._wakeups.wakeup_fd.close()
            self._wakeups.calls.clear()
        for waiter in self._waiters:
            wake(waiter)

    def _report(self, cause: BaseException | None) -> None:
        errors = [each.error() for each in self.scheduler.errors.unseen()] if self.scheduler else []
        release_error, self._release_error = self._release_error, None
        already_lost = self._backend.ordinal in self._backend.driver.faults
        if release_error and not (already_lost and isinstance(release_error, DeviceLostError)):
            errors.append(release_error)
        if cause is None and errors:
            cause = errors.pop(0)
            cause.add_note("No one saw this error, so it is raised when the device closes.")
            _note_others(cause, errors)
            raise cause
        if cause is not None:
            _note_others(cause, errors)


def _warn_unclosed(wakeups_ref: "weakref.ref[Wakeups]") -> None:
    if wakeups := wakeups_ref():
        wakeups.post(wakeups.on_device_dropped)
    del wakeups  # If the warning is raised, its traceback must not keep the device open.
    warnings.warn(
        "An asyncuda device was dropped without being closed; use `async with asyncuda.open()`, "
        "`await gpu.aclose()`, `with asyncuda.open_blocking()` or `gpu.close()`.",
        ResourceWarning,
        stacklevel=3,
    )


def _note_others(error: BaseException, others: list[Exception]) -> None:
    for other in others:
        error.add_note(f"Also, unseen until the device closed: {other!r}")
