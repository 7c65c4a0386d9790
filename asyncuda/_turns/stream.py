"""The streams that a caller has current, and making them current on a thread of ours."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._arrays.dlpack import LEGACY_STREAM, stream_handle
from .._cuda.backend import Backend
from .._interop import cupy, pytorch
from .._interop.streams import stream_in
from .._scheduler.lane import Streams
from .._util import brief

_thread = threading.local()


@dataclass(frozen=True)
class Stream:
    """A CUDA stream, which may be used until the function that asked for it returns."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def current_stream() -> Stream:
    """Inside a function that `gpu.run` or `gpu.capture` calls: the stream to queue its work on."""
    handle: int = getattr(_thread, "handle", 0)
    if not handle:
        raise RuntimeError(
            "current_stream() works only inside a function that gpu.run() or gpu.capture() is "
            "calling, and on that function's own thread."
        )
    return Stream(handle)


def is_inside_run() -> bool:
    return bool(getattr(_thread, "handle", 0))


def show_stream(handle: int) -> None:
    """Set what `current_stream` gives on this thread; with 0, nothing."""
    _thread.handle = handle


class CurrentStreams(NamedTuple):
    """PyTorch's and CuPy's, which are usually both the default one."""

    main: int  # The one of them that is not the default, if there is one.
    all: Streams
    torch: int = 0  # 0 on the simulator.
    cupy: Any = None

    @classmethod
    def of_this_thread(cls, backend: Backend) -> "CurrentStreams":
        if backend.is_simulated:
            return _SIMULATED
        torch = pytorch.current_stream(backend.ordinal)
        theirs = cupy.current_stream(backend.ordinal)
        if torch != LEGACY_STREAM and pytorch.is_capturing(torch):
            raise RuntimeError(
                "The current stream is recording a CUDA graph, which this work would join at some "
                "later time; make the call outside `torch.cuda.graph`, or use gpu.capture()."
            )
        if torch == LEGACY_STREAM and (theirs is None or not theirs.ptr):
            return _default_streams(theirs)
        if theirs is None:
            return cls(torch, {torch: None}, torch)
        other = stream_handle(theirs.ptr)
        main = other if torch == LEGACY_STREAM else torch
        return cls(main, {torch: None, other: theirs}, torch, theirs)

    @classmethod
    def of(cls, stream: object, backend: Backend) -> "CurrentStreams":
        """One stream for both libraries."""
        found = stream_in(stream)
        if found is None:
            raise TypeError(
                f"gpu.run(): stream must be a PyTorch or CuPy stream, not {brief(stream)}."
            )
        if backend.is_simulated:
            return _SIMULATED
        handle = stream_handle(int(found))
        return cls(
            handle, {handle: stream}, handle, cupy.stream_for(backend.ordinal, Stream(handle))
        )

    @contextmanager
    def entered(self, ordinal: int) -> Iterator[None]:
        """For a thread of the program's, which gets its own streams back."""
        with ExitStack() as stack:
            if self.torch and (torch := pytorch.with_cuda()):
                stack.enter_context(torch.cuda.stream(pytorch.stream_for(ordinal, self.torch)))
            if self.cupy is not None:
                stack.enter_context(sys.modules["cupy"].cuda.Device(ordinal))
                stack.enter_context(self.cupy)
            yield

    def use(self, ordinal: int, *, may_start: bool = True) -> None:
        """For a thread of ours, since nothing is put back.

        A loader's thread must not start PyTorch's CUDA, which its forked workers would inherit.
        """
        if self.torch and (may_start or pytorch.has_started()):
            pytorch.use_stream(ordinal, self.torch)
        if self.cupy is not None:
            cupy.use_stream(ordinal, self.cupy)


def _default_streams(theirs: Any) -> CurrentStreams:
    """Nearly every call finds these."""
    streams = _defaults[0]
    if streams.cupy is not theirs:
        streams = _defaults[0] = streams._replace(cupy=theirs)
    return streams


_defaults = [CurrentStreams(LEGACY_STREAM, {LEGACY_STREAM: None}, LEGACY_STREAM)]
_SIMULATED = CurrentStreams(LEGACY_STREAM, {LEGACY_STREAM: None})
