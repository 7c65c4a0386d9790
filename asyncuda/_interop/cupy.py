"""What is particular to CuPy. It is used only if the program has imported it."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from .._engine.steps import Step, event_fence, stream_fence


def _cuda() -> Any:
    return getattr(sys.modules.get("cupy"), "cuda", None)


def is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def device_of(value: Any) -> AbstractContextManager[object]:
    """CuPy exports on the current device's stream, whichever device the array is on."""
    return _cuda().Device(value.device.id) if is_array(value) else nullcontext()


def current_stream(ordinal: int) -> Any:
    """This thread's stream object, which destroys its stream when dropped; None without CuPy."""
    cuda = _cuda()
    return cuda and cuda.get_current_stream(ordinal)


def mark_current_stream(ordinal: int) -> tuple[Step, object]:
    """A step that waits for the stream's work so far, and an object to keep."""
    stream = current_stream(ordinal)
    with _cuda().Device(ordinal):
        if stream.ptr and stream.is_capturing():
            return stream_fence(stream.ptr), stream  # The engine marks it after the capture.
        event = stream.record(_cuda().Event(disable_timing=True))
    return event_fence(event.ptr), event


def event_handle(thing: Any) -> int | None:
    cuda = _cuda()
    return int(thing.ptr) if cuda and isinstance(thing, cuda.Event) else None


def enter_stream(stack: ExitStack, ordinal: int, stream: Any) -> None:
    if cuda := _cuda():
        stack.enter_context(cuda.Device(ordinal))
        if hasattr(cuda.Stream, "from_external"):  # CuPy 14 warns of ExternalStream.
            stack.enter_context(cuda.Stream.from_external(stream))
        else:
            stack.enter_context(cuda.ExternalStream(stream.handle, ordinal))


def use_stream(stack: ExitStack, ordinal: int, stream: Any) -> None:
    """Make current one of CuPy's own streams, which `current_stream` gave on another thread."""
    stack.enter_context(_cuda().Device(ordinal))
    stack.enter_context(stream)


def private_memory(on_free: list[Callable[[], object]]) -> AbstractContextManager[object]:
    """Give what is allocated inside to a graph, which goes on using it after it is dropped."""
    cuda = _cuda()
    if not cuda:
        return nullcontext()
    pool = cuda.MemoryPool()
    on_free.append(pool.free_all_blocks)
    allocating: AbstractContextManager[object] = cuda.using_allocator(pool.malloc)
    return allocating
