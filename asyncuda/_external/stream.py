"""The stream that a run is lent, and making it current in every library."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from .._interop import cupy, pytorch
from .._resources.backend import Backend

_thread = threading.local()


@dataclass(frozen=True)
class Stream:
    """A CUDA stream, which may be used until the function that asked for it returns."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def current_stream() -> Stream:
    """Inside a function that `gpu.run` or `gpu.capture` calls: the stream to queue its work on."""
    stream: Stream | None = getattr(_thread, "stream", None)
    if stream is None:
        raise RuntimeError(
            "current_stream() works only inside a function that gpu.run() or gpu.capture() is "
            "calling, and on that function's own thread."
        )
    return stream


def is_inside_run() -> bool:
    return getattr(_thread, "stream", None) is not None


@contextmanager
def on_stream(backend: Backend, handle: int) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(setattr, _thread, "stream", getattr(_thread, "stream", None))
        _thread.stream = stream = Stream(handle)
        if not backend.is_simulated:
            pytorch.enter_stream(stack, backend.ordinal, handle)
            cupy.enter_stream(stack, backend.ordinal, stream)
        yield
