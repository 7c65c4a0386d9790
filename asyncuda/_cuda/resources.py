"""All that an open device holds outside the loop: its context, streams, memory and threads."""

import atexit
import dataclasses
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Protocol

from .._arrays.dlpack import CPU, CUDA
from .._engine import Engine, WakeupFd, tuning
from .._errors import OutOfMemoryError
from .._scheduler.exports import Exports, FindStreams
from .._scheduler.failure import Failure
from .._scheduler.region import Region, array_at
from .address_space import AddressSpace
from .backend import Backend
from .host_pages import Mapping
from .teardown import Teardown, clean_up, exiting

_NORMAL_STREAMS = 32
_OTHER_STREAMS = 8  # Of each other kind.
_CAPTURE_PATIENCE = 5.0  # Seconds. The thread that captures may be the one that waits to close.
_EXIT_PATIENCE = 2.0  # Seconds, for an engine that is stuck in the driver.


class Limits(NamedTuple):
    """The user's choices. None stands for the default."""

    pinned_limit: int | None = None
    device_limit: int | None = None
    copy_threads: int | None = None
    run_threads: int = 1


class CopyKernels(NamedTuple):
    """The handles of the built-in kernels."""

    arrange: int
    arrange_deep: int
    peek: int


NO_COPY_KERNELS = CopyKernels(0, 0, 0)


class Pinned(Protocol):
    """Keeps the memory at its address mapped."""

    address: int


class Resources:
    """It is made on the driver thread. If that fails, `teardown` undoes the part that was done."""

    def __init__(
        self,
        backend: Backend,
        limits: Limits,
        teardown: Teardown,
        wakeup_fd: WakeupFd,
        find_streams: FindStreams,
        load_copy_kernels: "Callable[[Resources], CopyKernels]",
    ) -> None:
        self.backend = backend
        self.driver = driver = backend.driver
        self.ordinal = ordinal = backend.ordinal
        self.teardown = teardown
        self.driver_thread = teardown.driver_thread
        if ordinal in driver.faults:
            raise Failure(driver.faults[ordinal]).error()
        self.info = driver.find(ordinal)
        self.launch_limits = driver.launch_limits(ordinal)
        self.pinned_limit = limits.pinned_limit or tuning.default_pinned_limit()
        self.tuning = tuning.tune(self.pinned_limit, limits.copy_threads, backend.is_simulated)

        self.context = driver.retain_context(ordinal)
        teardown.after_exports(partial(driver.release_context, ordinal))
        driver.enter_context(self.context)
        wanted = min(limits.device_limit or self.info.memory, self.info.memory)
        self.space = AddressSpace(driver, ordinal, wanted)
        self.device_limit = self.space.limit
        teardown.after_exports(self.space.unreserve)
        self.pinned: set[Pinned] = set()  # Keeps mapped whatever may still be pinned.
        teardown.at_release(self._unpin_all)
        self.compilers = ThreadPoolExecutor(tuning.usable_cpus(), "asyncuda-compiler")
        teardown.at_release(partial(self.compilers.shutdown, wait=False, cancel_futures=True))

        self.priorities = driver.stream_priorities()
        self.handover_streams = self.make_streams(_OTHER_STREAMS, self.priorities[0])
        self._spare_streams = spare = [driver.create_stream(self.priorities[0])]
        teardown.at_release(lambda: list(map(driver.destroy_stream, spare)))
        self.run_threads = limits.run_threads
        self.copy_kernels = load_copy_kernels(self)
        self.engine = self._make_engine(wakeup_fd)
        teardown.at_release(backend.attach(self.engine))
        teardown.at_release(self._release_pages)
        device = (CPU, 0) if backend.is_simulated else (CUDA, ordinal)
        self.exports = Exports(wakeup_fd, device, find_streams)
        self._threads: list[threading.Thread] = []
        self._start_threads()

    def _make_engine(self, wakeup_fd: WakeupFd) -> Engine:
        ring = Mapping(self.tuning.ring_bytes)
        ring.hide_from_forks()
        ring.touch()
        self.pinned.add(ring)
        self.driver.pin(ring.address, ring.size)
        least, greatest = self.priorities
        shape = self.tuning.landings, tuning.LANDING_BYTES
        start = ring.address + ring.size - math.prod(shape)
        self.landings = list(array_at(start, shape, owner=ring))
        return Engine(
            entry_points=self.driver.entry_points(),
            context=self.context,
            ordinal=self.ordinal,
            page_bytes=self.space.page_bytes,
            wakeup_fd=wakeup_fd.fd,
            ring=ring.address,
            device_ring=self._device_ring(ring.size) if self.copy_kernels.arrange else 0,
            pool_start=self.space.start,
            pool_bytes=self.space.size,
            copy_kernels=self.copy_kernels,
            link_streams=self.make_streams(4, greatest),
            # Copies on the device use the SMs, so they go ahead of every kernel.
            utility_streams=self.make_streams(_OTHER_STREAMS, greatest),
            high_streams=self.make_streams(_OTHER_STREAMS, max(least - 2, greatest)),
            normal_streams=self.make_streams(_NORMAL_STREAMS, max(least - 1, greatest)),
            low_streams=self.make_streams(_OTHER_STREAMS, least),
            rdma=bool(self.space.size) and self.driver.has_rdma(self.ordinal),
            **dataclasses.asdict(self.tuning),
        )

    def _device_ring(self, size: int) -> int:
        """Where chunks lie flat on the device, before or after a kernel arranges them."""
        if self.backend.is_simulated:  # All of a simulator's `memory` is for its user's arrays.
            ring = Mapping(size)
            kept = [ring, self.backend.admit(Region(ring.address, size))]
            self.teardown.at_release(kept.clear)
            return ring.address
        try:
            address = self.driver.allocate(size)
        except OutOfMemoryError:  # The copy threads will arrange them instead.
            return 0
        self.teardown.at_release(partial(self.driver.free, address))
        return address

    def _start_threads(self) -> None:
        self.teardown.stop_first(self.stop)
        _running.add(self)
        engine = self.engine
        for name, serve in (
            ("engine", engine.run),
            ("pager", partial(engine.run_pager, self.backend.empty_other_caches)),
            ("pinner", engine.run_pinner),
        ):
            self.start_thread(name, serve)

    def start_thread(self, name: str, serve: Callable[[], None]) -> None:
        """`serve` must return once the engine has stopped."""
        thread = threading.Thread(target=serve, name=f"asyncuda-{name}", daemon=True)
        thread.start()
        self._threads.append(thread)

    def make_streams(self, count: int, priority: int) -> list[int]:
        streams = []
        for _ in range(count):
            streams.append(self.driver.create_stream(priority))
            self.teardown.at_release(partial(self.driver.destroy_stream, streams[-1]))
        return streams

    def keep_for_good(self) -> int:
        """A stream that outlives the device, for another library to remember. There is only one."""
        self.driver_thread.submit(partial(self.driver.retain_context, self.ordinal))
        return self._spare_streams.pop()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Use this around a driver call that blocks other threads' copies and launches.

        The engine then only queries, so what is already running still reaches its waiters.
        """
        self.engine.hold(True)
        try:
            yield
        finally:
            self.engine.hold(False)

    def _unpin_all(self) -> None:
        for mapping in list(self.pinned):
            self.teardown.at_release(partial(self._unpin, mapping))

    def _unpin(self, mapping: Pinned) -> None:
        self.driver.unpin(mapping.address)
        self.pinned.discard(mapping)

    def _release_pages(self) -> None:
        pages: list[tuple[int, int]] = []
        self.engine.list_pages(pages)
        size = self.space.page_bytes
        for address, handle in pages:
            unmap = [partial(self.driver.unmap, address, size)] if address else []
            self.teardown.release_memory(
                address, size, partial(self.driver.release_page, handle), *unmap
            )

    def stop(self) -> None:
        """Wait for the engine's work, and for other libraries' work on what they were lent."""
        if self in _running:
            self.engine.stop(False)
            for thread in self._threads:
                thread.join()
            _running.discard(self)
        held, streams = self.exports.close()

        def wait_for_consumers(patience: float) -> None:
            clean_up([partial(self._wait_for, each, patience) for each in streams])

        def wait_for_exports() -> None:
            self.exports.wait_until_returned()
            wait_for_consumers(math.inf)

        self.teardown.still_exported(held, wait_for_exports)
        wait_for_consumers(_CAPTURE_PATIENCE)

    def _wait_for(self, stream: int, patience: float) -> None:
        """Its owner may be capturing a graph on it by now, which a wait would ruin."""
        give_up = time.monotonic() + patience
        while self.driver.is_capturing(stream) and time.monotonic() < give_up:
            time.sleep(0.001)
        self.driver.synchronize(stream)


_running: set[Resources] = set()


@atexit.register
def _stop_engines() -> None:
    """Copy threads must stop before the interpreter frees the arrays they work on."""
    exiting.set()
    running = list(_running)
    for resources in running:
        resources.engine.stop(True)
    deadline = time.monotonic() + _EXIT_PATIENCE
    for resources in running:
        for thread in resources._threads:
            thread.join(max(0, deadline - time.monotonic()))


os.register_at_fork(after_in_child=_running.clear)
