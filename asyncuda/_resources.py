"""All that an open device holds outside the loop: its context, streams, memory and threads."""

import atexit
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

from . import _tuning
from ._driver import Driver
from ._engine import Bell, Engine
from ._errors import CudaError
from ._failure import Failure
from ._memory.host import Mapping
from ._memory.pages import AddressSpace
from ._sim import Simulator
from ._worker import Worker

_NORMAL_STREAMS = 32
_OTHER_STREAMS = 8  # Of each other kind.
_EXIT_PATIENCE = 2.0  # Seconds, for an engine that is stuck in the driver.


class Resources:
    """The constructor is for the loop; `acquire`, `release` and the slow calls for `loader`."""

    def __init__(
        self, driver: Driver, ordinal: int, simulator: Simulator | None, bell: Bell
    ) -> None:
        self.driver = driver
        self.ordinal = ordinal
        self.simulator = simulator
        self._bell = bell
        self._cleanups: list[Callable[[], object]] = []
        self._pinned: dict[int, Mapping] = {}
        # Loading and pinning can wait for running kernels; mapping pages must not wait with them.
        self.loader = Worker("asyncuda-loader")

    def acquire(
        self, pinned_limit: int | None, device_limit: int | None, copy_threads: int | None
    ) -> None:
        """If this fails, `release` undoes the part that was done."""
        driver, ordinal = self.driver, self.ordinal
        if ordinal in driver.faults:
            raise Failure(driver.faults[ordinal]).error()
        self.info = driver.find(ordinal)
        self.launch_limits = driver.launch_limits(ordinal)
        self.pinned_limit = pinned_limit or _tuning.default_pinned_limit()
        self.device_limit = min(device_limit or self.info.memory, self.info.memory)
        self.tuning = _tuning.tune(self.pinned_limit, copy_threads, self.simulator is not None)

        context = driver.retain_context(ordinal)
        self.at_release(partial(driver.release_context, ordinal))
        driver.enter_context(context)
        self.space = AddressSpace(driver, ordinal, self.device_limit)
        self.at_release(self.space.close)
        self.at_release(self._unpin_all)
        self._start_pager(context)
        self.compilers = ThreadPoolExecutor(_tuning.usable_cpus(), "asyncuda-compiler")
        self.at_release(partial(self.compilers.shutdown, wait=False, cancel_futures=True))
        self._start_engine(context)

    def _start_pager(self, context: int) -> None:
        self.pager = Worker("asyncuda-pager")
        self.at_release(self.pager.join)
        self.at_release(self.pager.stop)
        self.pager.call(partial(self.driver.enter_context, context))

    def _start_engine(self, context: int) -> None:
        ring = Mapping(self.tuning.ring_bytes)
        ring.hide_from_forks()
        ring.touch()
        self._register(ring)
        least, greatest = self.driver.stream_priorities()
        self.engine = Engine(
            entry_points=self.driver.entry_points(),
            context=context,
            bell=self._bell.fd,
            ring=ring.address,
            upload_stream=self._streams(1, greatest)[0],
            download_stream=self._streams(1, greatest)[0],
            # Copies on the device use the SMs, so they go ahead of every kernel.
            utility_streams=self._streams(_OTHER_STREAMS, greatest),
            high_streams=self._streams(_OTHER_STREAMS, max(least - 2, greatest)),
            normal_streams=self._streams(_NORMAL_STREAMS, max(least - 1, greatest)),
            low_streams=self._streams(_OTHER_STREAMS, least),
            **dataclasses.asdict(self.tuning),
        )
        if self.simulator is not None:
            self.at_release(self.simulator._attach(self.engine))
        self._engine_thread = threading.Thread(
            target=self.engine.run, name="asyncuda-engine", daemon=True
        )
        self._engine_thread.start()
        _running.add(self)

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

    def pin(self, mapping: Mapping) -> None:
        mapping.touch()
        with self.exclusive():
            self._register(mapping)

    def unpin(self, mapping: Mapping) -> None:
        """If the driver refuses, `release` tries again and reports it."""
        if mapping.address in self._pinned:
            with self.exclusive(), suppress(CudaError):
                self._unregister(mapping.address)

    def _register(self, mapping: Mapping) -> None:
        self.driver.pin(mapping.address, mapping.size)
        self._pinned[mapping.address] = mapping

    def _unregister(self, address: int) -> None:
        self.driver.unpin(address)
        del self._pinned[address]

    def _unpin_all(self) -> None:
        for address in self._pinned:
            self.at_release(partial(self._unregister, address))

    def at_release(self, cleanup: Callable[[], object]) -> None:
        self._cleanups.append(cleanup)

    def release(self) -> CudaError | None:
        """Wait for the engine's work, then give everything back. Return the first error."""
        if self in _running:
            self.engine.stop(False)
            self._engine_thread.join()
            _running.discard(self)
        first_error = None
        while self._cleanups and not _exiting.is_set():
            try:
                self._cleanups.pop()()
            except CudaError as error:
                first_error = first_error or error
        self.loader.stop()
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
    for resources in running:
        resources._engine_thread.join(_EXIT_PATIENCE)


os.register_at_fork(after_in_child=_running.clear)
