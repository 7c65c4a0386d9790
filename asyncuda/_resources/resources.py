"""All that an open device holds outside the loop: its context, streams, memory and threads."""

import atexit
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from .._arrays.dlpack import CPU, CUDA
from .._arrays.exports import Exports, FindStreams
from .._cuda.driver import Driver
from .._engine import Engine, WakeupFd
from .._errors import CudaError
from .._layout.region import Region
from .._loop.worker import Worker
from .._ordering.dependencies import Streams
from .._ordering.failure import Failure
from .._sim import Simulator
from . import tuning
from .address_space import AddressSpace
from .host_memory import Mapping

_NORMAL_STREAMS = 32
_OTHER_STREAMS = 8  # Of each other kind.
_EXIT_PATIENCE = 2.0  # Seconds, for an engine that is stuck in the driver.


class Resources:
    """The constructor is for the loop, and the other calls for `driver_thread`."""

    def __init__(
        self,
        driver: Driver,
        ordinal: int,
        simulator: Simulator | None,
        wakeup_fd: WakeupFd,
        find_streams: FindStreams,
    ) -> None:
        self.driver = driver
        self.ordinal = ordinal
        self.simulator = simulator
        self._wakeup_fd = wakeup_fd
        self._cleanups: list[Callable[[], object]] = []
        self.exports = Exports(wakeup_fd, (CPU, 0) if simulator else (CUDA, ordinal), find_streams)
        self.exported: list[Region] = []  # What other libraries still hold at release.
        self._exported_streams: Streams = {}
        self._last_cleanups: list[Callable[[], object]] = []  # For when they have let go.
        self._threads: list[threading.Thread] = []
        self.pinned: set[Mapping] = set()  # All that may be pinned, kept mapped until it is not.
        self.driver_thread = Worker("asyncuda-driver")

    def acquire(
        self, pinned_limit: int | None, device_limit: int | None, copy_threads: int | None
    ) -> None:
        """If this fails, `release` undoes the part that was done."""
        driver, ordinal = self.driver, self.ordinal
        if ordinal in driver.faults:
            raise Failure(driver.faults[ordinal]).error()
        self.info = driver.find(ordinal)
        self.launch_limits = driver.launch_limits(ordinal)
        self.pinned_limit = pinned_limit or tuning.default_pinned_limit()
        self.device_limit = min(device_limit or self.info.memory, self.info.memory)
        self.tuning = tuning.tune(self.pinned_limit, copy_threads, self.simulator is not None)

        context = driver.retain_context(ordinal)
        self.after_exports(partial(driver.release_context, ordinal))
        driver.enter_context(context)
        self.context = context
        self.space = AddressSpace(driver, ordinal, self.device_limit)
        self.device_limit = self.space.limit
        self.after_exports(self.space.unreserve)
        self.at_release(self._unpin_all)
        self.compilers = ThreadPoolExecutor(tuning.usable_cpus(), "asyncuda-compiler")
        self.at_release(partial(self.compilers.shutdown, wait=False, cancel_futures=True))
        self._start_engine(context)

    def _start_engine(self, context: int) -> None:
        ring = Mapping(self.tuning.ring_bytes)
        ring.hide_from_forks()
        ring.touch()
        self.pinned.add(ring)
        self.driver.pin(ring.address, ring.size)
        least, greatest = self.driver.stream_priorities()
        self.engine = Engine(
            entry_points=self.driver.entry_points(),
            context=context,
            ordinal=self.ordinal,
            page_bytes=self.space.page_bytes,
            wakeup_fd=self._wakeup_fd.fd,
            ring=ring.address,
            link_streams=self._streams(4, greatest),
            # Copies on the device use the SMs, so they go ahead of every kernel.
            utility_streams=self._streams(_OTHER_STREAMS, greatest),
            high_streams=self._streams(_OTHER_STREAMS, max(least - 2, greatest)),
            normal_streams=self._streams(_NORMAL_STREAMS, max(least - 1, greatest)),
            low_streams=self._streams(_OTHER_STREAMS, least),
            **dataclasses.asdict(self.tuning),
        )
        if self.simulator is not None:
            self.at_release(self.simulator._attach(self.engine))
        self.at_release(self._release_pages)
        self.handover_streams = self._streams(_OTHER_STREAMS, least)
        _running.add(self)
        engine = self.engine
        for name, serve in (
            ("engine", engine.run),
            ("pager", engine.run_pager),
            ("pinner", engine.run_pinner),
        ):
            thread = threading.Thread(target=serve, name=f"asyncuda-{name}", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _streams(self, count: int, priority: int) -> list[int]:
        streams = []
        for _ in range(count):
            streams.append(self.driver.create_stream(priority))
            self.at_release(partial(self.driver.destroy_stream, streams[-1]))
        return streams

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Around a call that blocks other threads' copies and launches.

        The engine then only queries, so what is already running still reaches its waiters.
        """
        self.engine.hold(True)
        try:
            yield
        finally:
            self.engine.hold(False)

    def _unpin_all(self) -> None:
        for mapping in list(self.pinned):
            self.at_release(partial(self._unpin, mapping))

    def _unpin(self, mapping: Mapping) -> None:
        self.driver.unpin(mapping.address)
        self.pinned.discard(mapping)

    def at_release(self, cleanup: Callable[[], object]) -> None:
        self._cleanups.append(cleanup)

    def after_exports(self, cleanup: Callable[[], object]) -> None:
        self._last_cleanups.append(cleanup)

    def release_memory(self, start: int, size: int, *cleanups: Callable[[], object]) -> None:
        """Each is a cleanup of its own, so that one refusal does not leak the rest."""
        is_held = any(each.start < start + size and start < each.stop for each in self.exported)
        (self._last_cleanups if is_held else self._cleanups).extend(cleanups)

    def _release_pages(self) -> None:
        pages: list[tuple[int, int]] = []
        self.engine.list_pages(pages)
        size = self.space.page_bytes
        for address, handle in pages:
            unmap = [partial(self.driver.unmap, address, size)] if address else []
            self.release_memory(address, size, partial(self.driver.release_page, handle), *unmap)

    def release(self) -> CudaError | None:
        """Wait for the engine's work, then give everything back. Return the first error."""
        if self in _running:
            self.engine.stop(False)
            for thread in self._threads:
                thread.join()
            _running.discard(self)
        self.exported, self._exported_streams = self.exports.close()
        self._wait_for_consumers()
        error = _clean_up(self._cleanups)
        if self.exported:
            self.driver_thread.submit(self._release_exported)
        else:
            last_error = _clean_up(self._last_cleanups)
            error = error or last_error
        self.driver_thread.stop()
        return error

    def _release_exported(self) -> None:
        self.exports.wait_until_returned()
        self._wait_for_consumers()
        _clean_up(self._last_cleanups)

    def _wait_for_consumers(self) -> None:
        _clean_up([partial(self.driver.synchronize, each) for each in self._exported_streams])


def _clean_up(cleanups: list[Callable[[], object]]) -> CudaError | None:
    first_error = None
    while cleanups and not _exiting.is_set():
        try:
            cleanups.pop()()
        except CudaError as error:
            first_error = first_error or error
    return first_error


_running: set[Resources] = set()
_exiting = threading.Event()


@atexit.register
def _stop_engines() -> None:
    """Copy threads must stop before the interpreter frees the arrays they work on."""
    _exiting.set()  # Kernels may still run, so nothing is freed: exit does that.
    running = list(_running)
    for resources in running:
        resources.engine.stop(True)
    deadline = time.monotonic() + _EXIT_PATIENCE
    for resources in running:
        for thread in resources._threads:
            thread.join(max(0, deadline - time.monotonic()))


os.register_at_fork(after_in_child=_running.clear)
