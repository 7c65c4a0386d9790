"""Other libraries' streams and events."""

from typing import Any

from cuda.bindings import driver as cuda

from .._arrays.dlpack import stream_handle
from .._engine.steps import Step, event_fence, stream_fence
from .._ordering.dependencies import Streams
from . import cupy, pytorch


def consumer_streams(ordinal: int, named: int | None) -> Streams:
    """The stream that a consumer named, or if it could name none, all that are current."""
    streams: Streams = {named or stream_handle(None): None}
    if named is None and (handle := pytorch.current_stream(ordinal)):
        streams[handle] = None  # PyTorch never destroys a stream.
    owner = cupy.current_stream(ordinal)
    if owner is not None and named in (None, stream_handle(owner.ptr)):
        streams[stream_handle(owner.ptr)] = owner
    return streams


def fences_on(thing: Any) -> list[Step] | None:
    """The steps that wait for a stream or an event, or None if it is neither."""
    if (stream := _stream_in(thing)) is not None:
        return [stream_fence(stream_handle(int(stream)))]
    if (event := _event_in(thing)) is not None:
        return [event_fence(event)] if event else []  # One that was never recorded may be 0.
    return None


def _stream_in(thing: Any) -> Any:
    if hasattr(thing, "__cuda_stream__"):
        protocol = thing.__cuda_stream__
        return (protocol() if callable(protocol) else protocol)[1]
    return thing if isinstance(thing, cuda.CUstream) else getattr(thing, "cuda_stream", None)


def _event_in(thing: Any) -> int | None:
    if hasattr(thing, "cuda_event"):
        return int(thing.cuda_event)
    if isinstance(event := getattr(thing, "handle", thing), cuda.CUevent):
        return int(event)
    return cupy.event_handle(thing)
