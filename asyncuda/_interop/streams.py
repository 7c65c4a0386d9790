"""Other libraries' streams and events."""

from collections.abc import Collection
from typing import Any

from cuda.bindings import driver as cuda

from .._arrays.dlpack import stream_handle
from .._engine.steps import Step, event_fence, stream_fence
from .._scheduler.lane import Streams
from .._scheduler.scheduler import Scheduler
from . import cupy, pytorch


def consumer_streams(ordinal: int, named: int | None) -> Streams:
    """The stream that a consumer named, or if it could name none, all that are current."""
    streams: Streams = {named or stream_handle(None): None}
    if named is None:
        streams[pytorch.current_stream(ordinal)] = None  # PyTorch never destroys a stream.
    owner = cupy.current_stream(ordinal)
    if owner is not None and named in (None, stream_handle(owner.ptr)):
        streams[stream_handle(owner.ptr)] = owner
    return streams


class TorchMark:
    """The point that PyTorch's current stream has reached, marked once for all of a call's tensors.

    A copy waits for it in a first step of its own. Anything else follows a separate fence, since
    the engine issues only a lone kernel or run right behind the one before. Work that goes on the
    caller's own streams needs neither.
    """

    __slots__ = ("fences", "followed", "is_callers", "keep", "steps")

    def __init__(self, *, as_fence: bool = False, callers: Collection[int] = ()) -> None:
        self.steps: tuple[Step, ...] = ()
        self.keep: object = None
        self.followed = callers  # The streams that the operation follows by this.
        self.is_callers = bool(callers)
        self.fences: list[int] | None = [] if as_fence else None

    def set(self, scheduler: Scheduler, ordinal: int) -> None:
        step, self.keep, stream = pytorch.mark_current_stream(ordinal)
        self.followed = (stream,)
        if self.fences is None:
            self.steps = (step,)
        else:
            self.fences.append(scheduler.fence(step, keep=self.keep))


def fences_on(thing: Any) -> list[Step] | None:
    """The steps that wait for a stream or an event, or None if it is neither."""
    if (stream := stream_in(thing)) is not None:
        return [stream_fence(stream_handle(int(stream)))]
    if (event := _event_in(thing)) is not None:
        return [event_fence(event)] if event else []  # One that was never recorded may be 0.
    return None


def stream_in(thing: Any) -> Any:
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
