"""What is particular to CuPy. It is used only if the program has imported it."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any


def _cuda() -> Any:
    return getattr(sys.modules.get("cupy"), "cuda", None)


def is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def device_of(value: Any) -> AbstractContextManager[object]:
    """CuPy exports on the current device's stream, whichever device the array is on."""
    return _cuda().Device(value.device.id) if is_array(value) else nullcontext()


def current_stream(ordinal: int) -> Any:
    """This thread's stream object, which destroys its stream when dropped; None without CuPy."""
    cuda = getattr(sys.modules.get("cupy"), "cuda", None)
    return cuda and cuda.get_current_stream(ordinal)


def event_handle(thing: Any) -> int | None:
    cuda = _cuda()
    return int(thing.ptr) if cuda and isinstance(thing, cuda.Event) else None


def stream_for(ordinal: int, stream: Any) -> Any:
    """CuPy's object for one that has `__cuda_stream__`; None without CuPy."""
    cuda = _cuda()
    if not cuda:
        return None
    with cuda.Device(ordinal):
        if hasattr(cuda.Stream, "from_external"):  # CuPy 14 warns of ExternalStream.
            return cuda.Stream.from_external(stream)
        return cuda.ExternalStream(stream.handle, ordinal)


def use_stream(ordinal: int, stream: Any) -> None:
    """Make one of CuPy's own stream objects current on a thread of ours."""
    _cuda().Device(ordinal).use()
    stream.use()


def private_memory(keep: list[object]) -> AbstractContextManager[object]:
    """Give what is allocated inside to a graph, which goes on using it after it is dropped."""
    cuda = _cuda()
    if not cuda:
        return nullcontext()
    keep.append(pool := cuda.MemoryPool())
    allocating: AbstractContextManager[object] = cuda.using_allocator(pool.malloc)
    return allocating


@contextmanager
def private_fft_plans(keep: list[object]) -> Iterator[None]:
    """A plan has a work area, and CuPy shares it between all of a thread's streams."""
    if not _cuda():
        yield
        return
    cache = sys.modules["cupy"].fft.config.get_plan_cache()
    size = cache.get_size()
    cache.clear()
    cache.set_size(-1)
    try:
        yield
        keep += [node.plan for _, node in cache]
    finally:
        cache.clear()
        cache.set_size(size)
