"""Copies, fills and launches, checked as the real driver checks them and queued on a stream."""

import ctypes
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._cuda.driver import LARGEST_UNPINNED
from .._scheduler.region import Region, array_at
from . import status_codes
from .functions import Function
from .memory import Memory
from .status_codes import require
from .streams import LEGACY_STREAM, Streams, Touch, Work

_MAX_PITCH = 2**31 - 1
_TOKEN_BYTES = 8
_ASKED_FOR = "fault_next_launch() was set."
_SAMPLED_BYTES = 4096
# From a built-in kernel's arguments: what to run, the bytes that it needs, and what it touches.
CopyTwin = Callable[[bytes], tuple[Callable[[], object], list[Region], list[Touch]]]


@dataclass
class Twin:
    run: Callable[[], object]
    touches: list[Touch]


@dataclass(frozen=True)
class Side:
    address: int
    pitch: int
    on_host: bool


class Issuer:
    def __init__(self, memory: Memory, streams: Streams) -> None:
        self.faulty_launches = 0
        self.copy_twins: dict[int, CopyTwin] = {}
        self._memory = memory
        self._streams = streams
        # Weak, since a launch that is withdrawn never comes for its twin.
        self._twins: weakref.WeakValueDictionary[bytes, Twin] = weakref.WeakValueDictionary()
        self._tokens = itertools.count()

    def copy(self, dst: Side, src: Side, width: int, rows: int, stream: int) -> None:
        is_pinned = self._memory.pinned.holds(src.address, src.address + width)
        if stream == LEGACY_STREAM and src.on_host and width <= LARGEST_UNPINNED and not is_pinned:
            return self._copy_taken_along(dst, ctypes.string_at(src.address, width), stream)
        require(rows == 1 or all(width <= side.pitch <= _MAX_PITCH for side in (dst, src)))
        target, source = (self._checked_region(side, width, rows) for side in (dst, src))
        require(not target.overlaps(source))
        to, of = (array_at(side.address, (rows, width), (side.pitch, 1)) for side in (dst, src))
        before = sample(of) if src.on_host else None

        def run() -> None:
            if before is not None and sample(of) != before:
                explanation = "A pinned host array was changed while an upload was reading it."
                self._streams.lose(status_codes.ILLEGAL_ADDRESS, explanation)
            to[...] = of

        self._streams.enqueue(stream, Work("a copy", run, [(target, True), (source, False)]))

    def _copy_taken_along(self, dst: Side, data: bytes, stream: int) -> None:
        touches = [(self._checked_region(dst, len(data), 1), True)]
        move = partial(ctypes.memmove, dst.address, data, len(data))
        self._streams.enqueue(stream, Work("a copy", move, touches))

    def copy_by_kernel(
        self, move: Callable[[], object], needs: list[Region], touches: list[Touch], stream: int
    ) -> None:
        def run() -> None:
            memory = self._memory
            if all(
                memory.is_on_device(at) or memory.pinned.holds(at.start, at.stop) for at in needs
            ):
                move()
            else:
                explanation = "A built-in kernel was given memory that is not mapped."
                self._streams.lose(status_codes.ILLEGAL_ADDRESS, explanation)

        self._streams.enqueue(stream, Work("a copy by kernel", run, touches, needs_sm=True))

    def fill(self, address: int, value: int, size: int, stream: int) -> None:
        region = self._checked_region(Side(address, size, False), size, 1)
        work = Work("a fill", lambda: ctypes.memset(address, value, size), [(region, True)])
        self._streams.enqueue(stream, work)

    def _checked_region(self, side: Side, width: int, rows: int) -> Region:
        region = Region(side.address, width, [(rows, side.pitch)])
        if side.on_host:
            # Stricter than the real driver, which takes pageable memory too, but blocks.
            require(self._memory.pinned.holds(region.start, region.stop))
        else:
            require(self._memory.is_on_device(region))
        return region

    def stage(self, run: Callable[[], object], touches: list[Touch]) -> tuple[bytes, object]:
        """A token to pass after the launch's arguments, and the twin, to keep until then."""
        token = next(self._tokens).to_bytes(_TOKEN_BYTES)
        twin = self._twins[token] = Twin(run, touches)
        return token, twin

    def launch_elsewhere(self, stream: int) -> None:
        if self.faulty_launches:
            self.faulty_launches -= 1
            lose = partial(self._streams.lose, status_codes.LAUNCH_FAILED, _ASKED_FOR)
            self._streams.enqueue(stream, Work("a launch", lose, []))

    def launch(self, function: Function, stream: int, arguments: bytes) -> None:
        size = sum(function.parameters[-1]) if function.parameters else 0
        require(len(arguments) == size + _TOKEN_BYTES, status_codes.LAUNCH_OUT_OF_RESOURCES)
        twin = self._twins[arguments[size:]]
        name = f"the twin of {function.symbol}"
        faulty = self.faulty_launches > 0
        self.faulty_launches -= faulty

        def run() -> None:
            with self._streams.changed:
                if faulty:
                    return self._streams.lose(status_codes.LAUNCH_FAILED, _ASKED_FOR)
                if not all(self._memory.is_on_device(region) for region, _ in twin.touches):
                    explanation = f"Use after free: {name} was given memory that is not mapped."
                    return self._streams.lose(status_codes.ILLEGAL_ADDRESS, explanation)
            twin.run()

        self._streams.enqueue(stream, Work(name, run, twin.touches, is_kernel=True))


def sample(array: NDArray[Any]) -> bytes:
    """Evenly spread elements: enough to notice most changes, at a cost that does not grow."""
    count = min(array.size, max(1, _SAMPLED_BYTES // array.itemsize))
    return array.flat[np.linspace(0, array.size - 1, count, dtype=np.intp)].tobytes()
