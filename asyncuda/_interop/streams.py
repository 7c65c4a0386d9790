"""Other libraries' streams and events."""

from typing import Any

from cuda.bindings import driver as cuda

from .._arrays.dlpack import stream_handle
from .._engine import EVENT_FENCE, STREAM_FENCE, Step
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


def fence_on(thing: Any) -> Step | None:
    """For a stream or an event. An event that was never recorded may have the handle 0."""
    if hasattr(thing, "__cuda_stream__"):
        protocol = thing.__cuda_stream__
        stream = (protocol() if callable(protocol) else protocol)[1]
    elif hasattr(thing, "cuda_stream"):
        stream = thing.cuda_stream
    elif isinstance(thing, cuda.CUstream):
        stream = int(thing)
    elif hasattr(thing, "cuda_event"):
        return EVENT_FENCE, int(thing.cuda_event)
    elif (event := cupy.event_handle(thing)) is not None:
        return EVENT_FENCE, event
    elif isinstance(event := getattr(thing, "handle", thing), cuda.CUevent):
        return EVENT_FENCE, int(event)
    else:
        return None
    return STREAM_FENCE, stream_handle(int(stream))
