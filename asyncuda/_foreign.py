"""Other libraries' device arrays, streams and events."""

import sys
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from . import _dlpack
from ._array import DeviceArray
from ._awaited import Record
from ._dlpack import Description
from ._edges import Edges
from ._engine import EVENT_FENCE, STREAM_FENCE, Step
from ._failure import Failure
from ._hazards import Block, ReadOnly
from ._layout import checked_dtype, may_overlap_itself, tight_strides, view_layout
from ._ledger import Ledger
from ._op import Op
from ._region import Region
from ._resources import Resources
from ._scheduler import Scheduler


class _Borrowed(Block):
    """Holds a foreign array for as long as operations hold this. Its hazards are kept by address:
    in our own block if it is a view of one, and otherwise in a ledger that never marks garbage."""

    __slots__ = ("_keep", "_ledger", "_own")

    def __init__(
        self, owner: object, whole: Region, ledger: Ledger, own: Block | None, keep: object
    ) -> None:
        super().__init__(owner, whole.start, 0)
        self.whole = whole
        self._ledger = ledger
        self._own = own
        self._keep = keep

    def access(self, edges: Edges, region: Region | None, mode: int) -> None:
        region = region or self._whole()
        if self._own is not None:
            self._own.access(edges, region, mode)
        elif region.run:
            needs, edges.needs = edges.needs, edges.after
            self._ledger.access(edges, region, mode)
            edges.needs = needs
        self._follow_gates(edges)

    def follow(self, edges: Edges, region: Region | None, *, strict: bool) -> None:
        region = region or self._whole()
        if self._own is not None:
            self._own.follow(edges, region, strict=strict)
        else:
            self._ledger.follow(edges, region, reads=False, writes=True)
        self._follow_gates(edges)

    def spoil(self, id: int, failure: Failure) -> None:
        if self._own is not None:
            self._own.spoil(id, failure)

    def records(self, region: Region | None) -> list[Record]:
        work = (self._own or self._ledger).records(region or self._whole())
        return [Record(0, None, None, True), *work]


class _Loan:
    """Shaped like the pool's leases, but with nothing to give back."""

    def __init__(self, block: Block) -> None:
        self.item: Block | None = block

    def end(self) -> None:
        self.item = None


class Foreign:
    def __init__(self, scheduler: Scheduler, resources: Resources) -> None:
        self._scheduler = scheduler
        self._resources = resources
        self._ledger = Ledger({})
        # Producers make one of these wait for their work. Each maps to its last fence.
        self._handovers = dict.fromkeys(resources.handover_streams, 0)

    def is_array(self, value: Any) -> bool:
        """Whether it is a device array, ours or not. On the simulator, CPU tensors are."""
        if isinstance(value, DeviceArray | np.ndarray | np.generic | type):
            return isinstance(value, DeviceArray)
        if hasattr(value, "__dlpack_device__"):
            on_host = value.__dlpack_device__()[0] in (_dlpack.CPU, _dlpack.CUDA_HOST)
            return not on_host or self._resources.simulator is not None
        return hasattr(value, "__cuda_array_interface__")

    def array(self, value: Any, what: str) -> DeviceArray:
        """Ours as it is; or a foreign one, ordered after its producer's current stream."""
        if type(value) is DeviceArray:
            return value
        if not self.is_array(value):
            if isinstance(value, Op):
                raise TypeError(f"{what} is an operation; await it to get its array.")
            raise TypeError(
                f"{what} must be a DeviceArray, or another library's device array, not "
                f"{type(value).__name__}; for host memory, use `await gpu.upload(...)`."
            )
        found, stream = self._describe(value, what)
        row_axis = max(len(found.shape) - 1, 0)
        pitch = (
            found.strides[-2] if len(found.shape) > 1 else sum(found.shape) * found.dtype.itemsize
        )
        layout = view_layout(found.shape, found.dtype, found.strides, row_axis, pitch, False)
        whole, simulator = layout.region(found.address), self._resources.simulator
        keep = (found.owner, simulator and simulator._admit(whole))
        own = self._resources.exports.block_at(whole) if whole.run else None
        block = _Borrowed(self._scheduler, whole, self._ledger, own, keep)
        if (
            found.read_only
            or _dlpack.is_immutable(value)
            or may_overlap_itself(layout.shape, layout.strides, layout.dtype.itemsize)
        ):
            block.owner = ReadOnly(self._scheduler)
        if stream is not None:
            fence = self._scheduler.fence((STREAM_FENCE, stream), keep=found.owner)
            block.gates = [fence]
            if stream in self._handovers:
                del self._handovers[stream]
                self._handovers[stream] = fence
        return DeviceArray(_Loan(block), layout, found.address)  # type: ignore[arg-type]

    def _describe(self, value: Any, what: str) -> tuple[Description, int | None]:
        """With the stream that its first use must follow."""
        if not hasattr(value, "__dlpack_device__"):
            return _describe_interface(value, what)
        kind, ordinal = value.__dlpack_device__()
        if self._resources.simulator is not None:
            if kind not in (_dlpack.CPU, _dlpack.CUDA_HOST):
                raise ValueError(f"{what} is on a real GPU, but this device is the simulator.")
            return _dlpack.describe(value), None
        if kind not in (_dlpack.CUDA, _dlpack.CUDA_MANAGED):
            raise ValueError(f"{what} is on DLPack device type {int(kind)}, which is not CUDA.")
        if ordinal != self._resources.ordinal:
            raise ValueError(
                f"{what} is on GPU {ordinal}, but this device is GPU {self._resources.ordinal}; "
                f"move it, or use asyncuda.open({ordinal})."
            )
        idle = (each for each, fence in self._handovers.items() if fence not in self._scheduler.ops)
        stream = next(idle, next(iter(self._handovers)))
        return _dlpack.describe(value, stream), stream

    def wait(self, things: tuple[Any, ...]) -> Op[None]:
        name, scheduler = "gpu.wait()", self._scheduler
        lane = scheduler.enter()
        work, fences = [], []
        for thing in things:
            if step := _fence_on(thing):
                fences.append((step, thing))
            elif self.is_array(thing):
                array = self.array(thing, name)
                work.append((array._block_on(scheduler, name), array._region))
            else:
                raise TypeError(f"{name} takes device arrays, streams and events, not {thing!r}.")
        needs = [scheduler.fence(step, keep=thing) for step, thing in fences if step[1]]
        return scheduler.follow(lane, work, needs=needs)


def _describe_interface(value: Any, what: str) -> tuple[Description, int | None]:
    interface = value.__cuda_array_interface__
    given = np.dtype(
        interface["descr"] if len(interface.get("descr") or ()) > 1 else interface["typestr"]
    )
    if interface.get("mask") is not None or given != checked_dtype(given):
        raise TypeError(f"{what} is masked, or not in native byte order; pass a plain array.")
    shape, (address, read_only) = tuple(interface["shape"]), interface["data"]
    strides = tuple(interface.get("strides") or tight_strides(shape, given.itemsize))
    found = Description(address or 0, shape, strides, given, read_only, value)
    # Before version 3 no stream is named, and the legacy one is the best guess.
    stream = interface.get("stream", _dlpack.LEGACY_STREAM)
    return found, None if stream is None else _dlpack.stream_handle(stream)


def _fence_on(thing: Any) -> Step | None:
    """For a stream or an event. An event that was never recorded may have the handle 0."""
    cupy = sys.modules.get("cupy")
    if hasattr(thing, "__cuda_stream__"):
        protocol = thing.__cuda_stream__
        stream = (protocol() if callable(protocol) else protocol)[1]
    elif hasattr(thing, "cuda_stream"):
        stream = thing.cuda_stream
    elif isinstance(thing, cuda.CUstream):
        stream = int(thing)
    elif hasattr(thing, "cuda_event"):
        return EVENT_FENCE, int(thing.cuda_event)
    elif cupy and isinstance(thing, cupy.cuda.Event):
        return EVENT_FENCE, int(thing.ptr)
    elif isinstance(event := getattr(thing, "handle", thing), cuda.CUevent):
        return EVENT_FENCE, int(event)
    else:
        return None
    return STREAM_FENCE, _dlpack.stream_handle(int(stream))
