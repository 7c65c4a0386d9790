"""What is particular to PyTorch. It is used only if the program has imported it."""

import importlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._arrays import dlpack
from .._arrays.array import DeviceArray
from .._arrays.dlpack import Description
from .._engine.steps import Step, event_fence, stream_fence
from .._layout import dtypes
from .._layout.layout import Layout
from .._ordering.dependencies import Streams
from .._util.checks import brief
from .._util.memo import per_class

_streams: dict[tuple[int, int], Any] = {}  # By ordinal and handle.
_MOST_STREAMS = 256
# Address, bytes, shape, dtype, and what keeps the memory alive.
Flat = tuple[int, int, tuple[int, ...], np.dtype[Any], object]


@per_class
def is_tensor_type(cls: type) -> bool:
    """Whether `describe` can read it. It cannot read a subclass with its own `__dlpack__`."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and issubclass(cls, tensor) and cls.__dlpack__ is tensor.__dlpack__  # type: ignore[attr-defined]


def describe(tensor: Any) -> Description:
    """Borrow a tensor, ten times as fast as DLPack does. No stream is ordered."""
    torch, name = sys.modules["torch"], type(tensor).__name__
    if tensor.layout is not torch.strided or tensor.is_nested:
        way = "unbind()" if tensor.is_nested else "to_dense()"
        raise TypeError(f"this {name} is sparse or nested, so it has no strides; pass its {way}.")
    if tensor.is_neg():
        raise ValueError("the tensor is negated lazily; pass tensor.resolve_neg().")
    if tensor.is_conj():
        raise TypeError("the tensor is conjugated lazily; pass tensor.resolve_conj().")
    dtype, shape = dtypes.from_torch(tensor.dtype), tuple(tensor.shape)
    # Hold the storage and not the tensor, since `tensor.data = ...` swaps a tensor's storage.
    storage, address = _storage_of(tensor, torch)
    dlpack.check_has_memory(tensor, address, shape)
    itemsize, steps = dtype.itemsize, tensor.stride()
    if tensor.is_contiguous():
        reach = tensor.numel()
    else:
        reach = 1 + sum((count - 1) * step for count, step in zip(shape, steps, strict=True))
    if reach and (tensor.storage_offset() + reach) * itemsize > storage.nbytes():
        raise ValueError(
            f"the storage of this {name} of shape {shape} was resized to {storage.nbytes():,} "
            "bytes; restore it first."
        )
    strides = tuple([step * itemsize for step in steps])
    return Description(address, shape, strides, dtype, False, storage)


def describe_flat(values: list[Any], ordinal: int | None) -> list[Flat | None]:
    """For those that are plain, contiguous tensors on that GPU, or with no ordinal on the CPU."""
    torch = sys.modules.get("torch")
    if torch is None:
        return [None] * len(values)
    plain, strided = (torch.Tensor, torch.nn.Parameter), torch.strided

    def describe_one(t: Any) -> Flat | None:
        if type(t) not in plain or t.layout is not strided or t.is_nested or not t.is_contiguous():
            return None
        is_here = t.is_cpu if ordinal is None else t.is_cuda and t.get_device() == ordinal
        if not is_here or t.is_conj() or t.is_neg():
            return None
        try:
            storage, address, nbytes = t.untyped_storage(), t.data_ptr(), t.nbytes
            dtype = dtypes.from_torch(t.dtype)
        except (RuntimeError, TypeError):  # `describe` will say what is wrong.
            return None
        fits = t.storage_offset() * dtype.itemsize + nbytes <= storage.nbytes()
        return (address, nbytes, t.shape, dtype, storage) if nbytes and address and fits else None

    return list(map(describe_one, values))


def _storage_of(tensor: Any, torch: Any) -> tuple[Any, int]:
    """Its storage and its address. The address is 0 if its values are held elsewhere."""
    try:
        storage = tensor.untyped_storage()
        is_plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
        if not is_plain and (storage.device.type == "meta" or not storage.data_ptr()):
            return storage, 0
        return storage, tensor.data_ptr()
    except RuntimeError:
        return None, 0


def to_torch(array: Any) -> Any:
    """A tensor over a `DeviceArray` or a NumPy array, with no copy. It imports PyTorch.

    It takes any dtype that both know, bfloat16, fp8 and packed fp4 too. It is the quickest
    `convert=`.
    """
    torch = sys.modules.get("torch") or importlib.import_module("torch")
    if type(array) is DeviceArray:
        return torch._C._from_dlpack(array._capsule(_streams_using(array)))
    if isinstance(array, torch.Tensor):
        return array
    if not isinstance(array, np.ndarray):
        raise TypeError(f"to_torch() takes a DeviceArray or a NumPy array, not {brief(array)}.")
    if dtypes.is_numpys_own(array.dtype):
        return torch.from_numpy(array)
    dtype = getattr(torch, dtypes.name_of(array.dtype), None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"PyTorch has no dtype for {array.dtype}; pass array.view() as one it has.")
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(dtype)


def tensors_in(pack: DeviceArray, layouts: list[Layout]) -> list[Any]:
    """Tensors over the arrays that lie side by side in `pack`. They are freed together."""
    torch = sys.modules.get("torch") or importlib.import_module("torch")
    formats = [layout.export_format or dlpack.format_of(layout) for layout in layouts]
    sizes = [layout.block_bytes for layout in layouts[:-1]]
    addresses = list(itertools.accumulate(sizes, initial=pack._ptr))
    exports, block = pack._exporting()
    capsules = exports.lend(block, None, _streams_using(pack), addresses, formats)
    return list(map(torch._C._from_dlpack, capsules))


def _streams_using(array: DeviceArray) -> Streams:
    kind, ordinal = array._owner.exports.device
    return {current_stream(ordinal) or dlpack.LEGACY_STREAM: None} if kind == dlpack.CUDA else {}


def current_stream(ordinal: int) -> int | None:
    """The handle of this thread's, or None if PyTorch is not using CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda._initialized:
        return None
    handle: int = torch._C._cuda_getCurrentRawStream(ordinal)
    return handle


def _stream_object(ordinal: int, handle: int) -> Any:
    """For the current stream. Asking PyTorch for it costs more than all the rest of a copy."""
    stream = _streams.get((ordinal, handle))
    if stream is None:
        if len(_streams) >= _MOST_STREAMS:
            _streams.clear()
        stream = _streams[ordinal, handle] = sys.modules["torch"].cuda.current_stream(ordinal)
    return stream


def mark_current_stream(ordinal: int) -> tuple[Step, object, int]:
    """A step that waits for the stream's work so far, an object to keep, and the stream."""
    torch = sys.modules["torch"]
    handle = torch._C._cuda_getCurrentRawStream(ordinal)
    if handle and torch.cuda.is_current_stream_capturing():
        return stream_fence(handle), None, handle  # The engine marks it after the capture.
    event = torch._C._CudaEventBase()
    event.record(_stream_object(ordinal, handle))
    return event_fence(event.cuda_event), event, handle or dlpack.LEGACY_STREAM


class ThreadState(NamedTuple):
    """What PyTorch keeps for each thread, and a run must take over from its caller."""

    grad: bool
    inference: bool
    autocast: list[tuple[str, Any]]
    stream: Any  # None if PyTorch is not using CUDA.

    @classmethod
    def of_this_thread(cls, ordinal: int | None) -> "ThreadState | None":
        torch = sys.modules.get("torch")
        if torch is None:
            return None
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        autocast = [(kind, torch.get_autocast_dtype(kind)) for kind in kinds]
        stream = None
        if ordinal is not None and (handle := current_stream(ordinal)) is not None:
            stream = _stream_object(ordinal, handle)
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, stream)

    def enter_modes(self, stack: ExitStack) -> None:
        torch = sys.modules["torch"]
        if self.inference:
            stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.set_grad_enabled(self.grad))
        for kind, dtype in self.autocast:
            stack.enter_context(torch.autocast(kind, dtype))

    def use_stream(self, stack: ExitStack) -> None:
        if self.stream is not None:
            stack.enter_context(sys.modules["torch"].cuda.stream(self.stream))


def _with_cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and (torch.cuda._initialized or torch.cuda.is_available()) else None


def enter_stream(stack: ExitStack, ordinal: int, handle: int) -> None:
    if torch := _with_cuda():
        if (ordinal, handle) not in _streams:
            _streams[ordinal, handle] = torch.cuda.ExternalStream(handle, ordinal)
        torch.cuda.set_device(ordinal)
        before = _stream_object(ordinal, torch._C._cuda_getCurrentRawStream(ordinal))
        stack.callback(torch.cuda.set_stream, before)
        torch.cuda.set_stream(_streams.get((ordinal, handle)) or torch.cuda.ExternalStream(handle))


def is_cuda_tensor(value: Any) -> bool:
    return is_tensor_type(type(value)) and bool(value.is_cuda)


def is_flat(tensor: Any) -> bool:
    """Whether its elements are one run of bytes, and there are some."""
    is_strided = tensor.layout is sys.modules["torch"].strided and not tensor.is_nested
    return bool(is_strided and tensor.is_contiguous() and tensor.numel())


def hand_over(tensors: list[Any], ordinal: int, caller: ThreadState | None) -> None:
    """Keep PyTorch from reusing the tensors' memory while the caller's stream still uses it."""
    torch = sys.modules["torch"]
    stream = (caller and caller.stream) or torch.cuda.default_stream(ordinal)
    for tensor in tensors:
        with suppress(NotImplementedError, RuntimeError):  # It has no plain storage.
            tensor.record_stream(stream)


@contextmanager
def private_memory(ordinal: int, on_free: list[Callable[[], object]]) -> Iterator[None]:
    """Give what is allocated inside to a graph, which goes on using it after it is dropped.

    `torch.cuda.graph` would do this too. But it makes random numbers fail in every other thread
    while it captures, and what it captures needs its own `replay()`.
    """
    with ExitStack() as stack:
        if torch := _with_cuda():
            # Autograd uses our stream from another thread, and `fn` may fork other streams.
            for begin in (
                torch._C._cuda_beginAllocateCurrentStreamToPool,
                torch._C._cuda_beginAllocateCurrentThreadToPool,
            ):
                pool = torch.cuda.graph_pool_handle()
                begin(ordinal, pool)
                on_free.append(partial(torch._C._cuda_releasePool, ordinal, pool))
                stack.callback(torch._C._cuda_endAllocateToPool, ordinal, pool)
        yield


def forget_casts() -> None:
    """Autocast keeps its copies of weights, and a graph must make its own."""
    if torch := sys.modules.get("torch"):
        torch.clear_autocast_cache()


def clear_last_error() -> None:
    """CUDA's runtime would report a failed capture at this thread's next launch."""
    if torch := _with_cuda():
        with suppress(RuntimeError):
            torch.zeros(1, device="cuda")


def is_storage(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and type(value) is torch.UntypedStorage


def unshared_pages(storage: Any) -> tuple[int, int, int | None] | None:
    """If no tensor uses it: the address and size of pages to give back, and their file, if any."""
    if sys.modules["torch"]._C._storage_Use_Count(storage._cdata) > 1:
        return None
    if storage.is_shared():
        with suppress(RuntimeError):  # Only memory that processes share by descriptor has one.
            if (descriptor := storage._get_shared_fd()) >= 0:
                return storage.data_ptr(), storage.nbytes(), os.dup(descriptor)
    elif storage.resizable() and not storage.is_pinned():
        return storage.data_ptr(), storage.nbytes(), None
    return None
