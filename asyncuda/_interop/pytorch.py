"""What is particular to PyTorch. It is used only if the program has imported it."""

import sys
from functools import lru_cache
from typing import Any

import numpy as np

from .._arrays import dlpack
from .._arrays.dlpack import Description
from .._engine.steps import Step, event_fence, stream_fence
from .._util.memo import per_class

_streams: dict[tuple[int, int], Any] = {}  # By ordinal and handle.
_MOST_STREAMS = 256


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
    dtype, shape = numpy_dtype(tensor.dtype), tuple(tensor.shape)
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


@lru_cache(maxsize=64)
def _plain_dtype(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if not dlpack.knows(name):
        raise TypeError(f"NumPy has no dtype for {dtype}; pass tensor.view() as one that it has.")
    return dlpack.dtype_named(name)


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    found = _plain_dtype(dtype)
    return found if found.names is None else _plain_dtype.__wrapped__(dtype)


def current_stream(ordinal: int) -> int | None:
    """This thread's current stream, or None if PyTorch is not using CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    return int(torch._C._cuda_getCurrentRawStream(ordinal))


def mark_current_stream(ordinal: int) -> tuple[Step, object]:
    """A step that waits for what the stream has been given so far, and an object to keep."""
    torch = sys.modules["torch"]
    handle = torch._C._cuda_getCurrentRawStream(ordinal)
    stream = _streams.get((ordinal, handle))
    if stream is None:  # Asking PyTorch for it costs more than all the rest.
        if len(_streams) >= _MOST_STREAMS:
            _streams.clear()
        stream = _streams[ordinal, handle] = torch.cuda.current_stream(ordinal)
    if handle and torch.cuda.is_current_stream_capturing():
        return stream_fence(handle), stream  # The engine marks it once the capture is over.
    event = torch.cuda.Event()
    event.record(stream)
    return event_fence(event.cuda_event), event
