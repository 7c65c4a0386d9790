"""The simulated device at work: streams that advance in a seeded random order, on their own."""

import itertools
import random
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from .._scheduler.region import Region
from . import status_codes
from .status_codes import require

LEGACY_STREAM = 1
Touch = tuple[Region, bool]  # Some bytes, and whether they are written.


@dataclass
class Work:
    name: str
    run: Callable[[], object]
    touches: list[Touch]
    is_kernel: bool = False
    needs_sm: bool = False  # A built-in kernel, which counts as a copy in all else.

    def conflicts_with(self, touches: list[Touch]) -> bool:
        return any(
            (writes or other_writes) and region.overlaps(other)
            for region, writes in self.touches
            for other, other_writes in touches
        )


@dataclass(eq=False)
class Stream:
    priority: int
    queued: deque[Work] = field(default_factory=deque)
    # Work counts as in flight until the host has seen it finish, whatever the luck of the timing.
    unconfirmed: deque[Work] = field(default_factory=deque)
    issued: int = 0
    finished: int = 0
    running: bool = False


@dataclass
class Fault:
    code: int
    explanation: str
    cause: BaseException | None = None


class Streams:
    """Callers hold `changed`, which is also the lock of the whole simulator."""

    def __init__(self, seed: int) -> None:
        self.changed = threading.Condition()
        self.fault: Fault | None = None
        self.pauses = 0
        self.is_full = False  # As if someone's kernel held every SM.
        self.streams: dict[int, Stream] = {}
        self._legacy = Stream(0)
        self.events: dict[int, tuple[Stream, int] | None] = {}
        self._active: dict[Stream, None] = {}  # Those with unconfirmed work.
        self._handles = itertools.count(0x1000)
        self._random = random.Random(seed)
        self._thread: threading.Thread | None = None

    def power_on(self) -> None:
        self._thread = threading.Thread(target=self._run, name="asyncuda-simulator", daemon=True)
        self._thread.start()

    def power_off(self) -> None:
        thread, self._thread = self._thread, None
        self.changed.notify_all()
        while thread and thread.is_alive():  # A join would keep the lock that it needs to end.
            self.changed.wait(0.001)

    def create_stream(self, priority: int) -> int:
        handle = next(self._handles)
        self.streams[handle] = Stream(priority)
        return handle

    def create_event(self) -> int:
        handle = next(self._handles)
        self.events[handle] = None
        return handle

    def stream(self, handle: int) -> Stream:
        if handle == LEGACY_STREAM:
            return self._legacy
        if handle not in self.streams:
            self.lose(status_codes.ILLEGAL_ADDRESS, "A stream was used after it was destroyed.")
        require(handle in self.streams, status_codes.INVALID_HANDLE)
        return self.streams[handle]

    def enqueue(self, handle: int, work: Work) -> None:
        stream = self.stream(handle)
        if rival := self.in_flight_on(work.touches, besides=stream):
            self.lose(
                status_codes.ILLEGAL_ADDRESS,
                f"A wait is missing: {work.name} was issued while {rival.name}, on another "
                "stream, may still be using the same bytes.",
            )
        stream.queued.append(work)
        stream.unconfirmed.append(work)
        stream.issued += 1
        self._active[stream] = None
        self.changed.notify_all()

    def in_flight_on(self, touches: list[Touch], besides: Stream | None = None) -> Work | None:
        others = (stream for stream in self._active if stream is not besides)
        in_flight = (work for stream in others for work in stream.unconfirmed)
        return next((work for work in in_flight if work.conflicts_with(touches)), None)

    def record(self, event: int, handle: int) -> None:
        require(event in self.events, status_codes.INVALID_HANDLE)
        stream = self.stream(handle)
        self.events[event] = (stream, stream.issued)

    def query_event(self, event: int) -> None:
        require(event in self.events, status_codes.INVALID_HANDLE)
        if recorded := self.events[event]:
            self.confirm(*recorded)

    def confirm(self, stream: Stream, count: int) -> None:
        require(stream.finished >= count, status_codes.NOT_READY)
        while stream.issued - len(stream.unconfirmed) < count:
            stream.unconfirmed.popleft()
        if not stream.unconfirmed:
            self._active.pop(stream, None)

    def synchronize(self, stream: Stream) -> None:
        count = stream.issued
        self.changed.wait_for(lambda: self.fault or stream.finished >= count)
        if not self.fault:
            self.confirm(stream, count)

    def wait_for_kernels(self) -> None:
        """Wait, as the real driver does to load, unload or unpin. Paused kernels do not count."""
        self.changed.wait_for(lambda: not any(stream.running for stream in self._active))

    def lose(self, code: int, explanation: str, cause: BaseException | None = None) -> None:
        self.fault = self.fault or Fault(code, explanation, cause)
        self.changed.notify_all()

    def _runnable(self) -> list[Stream]:
        # Issued copies go on during a pause: cancelling has to wait for them.
        return [
            stream
            for stream in self._active
            if stream.queued
            and not stream.running
            and not (self.pauses and stream.queued[0].is_kernel)
            and not (self.is_full and stream.queued[0].needs_sm)
        ]

    def _run(self) -> None:
        while self._step():
            pass

    def _step(self) -> bool:
        with self.changed:
            while self._thread is threading.current_thread():
                if not self.fault and (runnable := self._runnable()):
                    break
                self.changed.wait()
            else:
                return False
            stream = self._random.choice(runnable)
            work = stream.queued.popleft()
            stream.running = True
            if not work.is_kernel:
                self._execute(stream, work)  # Under the lock, so a fault never interrupts a copy.
                return True
        # A twin may take long, or wait for the test, and other streams must go on meanwhile.
        threading.Thread(
            target=self._execute, args=(stream, work), name="asyncuda-twin", daemon=True
        ).start()
        return True

    def _execute(self, stream: Stream, work: Work) -> None:
        try:
            work.run()
        except BaseException as error:
            with self.changed:
                self.lose(status_codes.LAUNCH_FAILED, f"{work.name} raised {error!r}.", error)
        with self.changed:
            stream.running = False
            stream.finished += 1
            self.changed.notify_all()
