"""What is particular to PyTorch. It is used only if the program has imported it."""

import importlib
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._arrays import dlpack, dtypes
from .._arrays.array import DeviceArray, capsule_of, owner_of
from .._arrays.layout import Layout, strided_layout
from .._engine.steps import Step, event_fence, stream_fence
from .._scheduler.lane import Streams
from .._util import brief, per_class
from .private_calls import stream_getter

_streams: dict[tuple[int, int], Any] = {}  # By ordinal and handle.
_getters: list[Callable[[int], int]] = []  # One, once PyTorch uses CUDA.
os.register_at_fork(after_in_child=_getters.clear)
_T = TypeVar("_T")


@per_class
def is_tensor_type(cls: type) -> bool:
    """Whether `describe` can read it. It cannot read a subclass with its own `__dlpack__`."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and issubclass(cls, tensor) and cls.__dlpack__ is tensor.__dlpack__  # type: ignore[attr-defined]


def describe(tensor: Any) -> tuple[Layout, int, Any]:
    """Its layout, its address and its storage. No stream is ordered.

    Hold the storage and not the tensor, since `tensor.data = ...` swaps a tensor's storage.
    """
    torch, cls = sys.modules["torch"], type(tensor)
    if tensor.layout is not torch.strided or tensor.is_nested:
        way = "unbind()" if tensor.is_nested else "to_dense()"
        raise TypeError(
            f"this {cls.__name__} is sparse or nested, so it has no strides; pass its {way}."
        )
    if tensor.is_neg():
        raise ValueError("the tensor is negated lazily; pass tensor.resolve_neg().")
    if tensor.is_conj():
        raise TypeError("the tensor is conjugated lazily; pass tensor.resolve_conj().")
    layout, reach = _layout_of(tensor.dtype, tensor.shape, tensor.stride())
    if layout.dtype.names is not None:  # A record can be renamed, so each needs its own.
        layout = strided_layout(dtypes.from_torch(tensor.dtype), layout.shape, layout.strides)
    try:
        storage = tensor.untyped_storage()
        is_plain = cls is torch.Tensor or cls is torch.nn.Parameter
        has_memory = is_plain or (storage.device.type != "meta" and storage.data_ptr())
        address = tensor.data_ptr() if has_memory else 0
    except RuntimeError:  # Its values are held elsewhere.
        storage, address = None, 0
    if address < dlpack.LOWEST_ADDRESS:
        dlpack.check_has_memory(tensor, address, layout.shape)
    if reach and tensor.storage_offset() * layout.dtype.itemsize + reach > storage.nbytes():
        raise ValueError(
            f"the storage of this {cls.__name__} of shape {layout.shape} was resized to "
            f"{storage.nbytes():,} bytes; restore it first."
        )
    return layout, address, storage


@lru_cache(maxsize=4096)
def _layout_of(theirs: Any, shape: tuple[int, ...], steps: tuple[int, ...]) -> tuple[Layout, int]:
    """With the bytes from the start of its first element to the end of its last."""
    dtype = dtypes.from_torch(theirs)
    layout = strided_layout(dtype, tuple(shape), tuple(step * dtype.itemsize for step in steps))
    return layout, layout.size and layout.region(0).stop


def to_torch(array: Any) -> Any:
    """A tensor over a `DeviceArray` or a NumPy array, with no copy. It imports PyTorch.

    It takes any dtype that both know, bfloat16, fp8 and packed fp4 too. It is the quickest
    `convert=`.
    """
    torch = sys.modules.get("torch") or importlib.import_module("torch")
    if type(array) is DeviceArray:
        # Older versions take no fp8 through DLPack, although they have the dtypes.
        name = array.dtype.name if array.dtype.kind in "Vf" and array.dtype.itemsize == 1 else ""
        if name.startswith("float8") and hasattr(torch, name):
            return to_torch(array.view(np.uint8)).view(getattr(torch, name))
        return torch.from_dlpack(capsule_of(array, _streams_using(array)))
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


def _streams_using(array: DeviceArray) -> Streams:
    kind, ordinal = owner_of(array).exports.device
    return {current_stream(ordinal): None} if kind == dlpack.CUDA else {}


def current_stream(ordinal: int) -> int:
    """The handle of this thread's, which is the legacy one while PyTorch is not using CUDA."""
    if not _getters:
        if not has_started():
            return dlpack.LEGACY_STREAM
        _getters.append(stream_getter())
    handle = _getters[0](ordinal) or dlpack.LEGACY_STREAM
    if (ordinal, handle) not in _streams:
        _streams[ordinal, handle] = sys.modules["torch"].cuda.current_stream(ordinal)
    return handle


def stream_for(ordinal: int, handle: int) -> Any:
    """PyTorch's object for a stream."""
    stream = _streams.get((ordinal, handle))
    if stream is None:
        cuda = sys.modules["torch"].cuda
        is_default = handle == dlpack.LEGACY_STREAM
        stream = (
            cuda.default_stream(ordinal) if is_default else cuda.ExternalStream(handle, ordinal)
        )
        _streams[ordinal, handle] = stream
    return stream


def is_capturing(handle: int) -> bool:
    """Whether this thread's current stream, whose handle that is, is recording a graph."""
    return (
        handle != dlpack.LEGACY_STREAM and sys.modules["torch"].cuda.is_current_stream_capturing()
    )


def mark_current_stream(ordinal: int) -> tuple[Step, object, int]:
    """A step that waits for the stream's work so far, an object to keep, and the stream."""
    handle = current_stream(ordinal)
    if is_capturing(handle):
        return stream_fence(handle), None, handle  # The engine marks it after the capture.
    event = sys.modules["torch"].cuda.Event()
    event.record(_streams[ordinal, handle])
    return event_fence(event.cuda_event), event, handle


def has_started() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized())


def with_cuda() -> Any:
    """PyTorch, if the program has imported it and it can use CUDA."""
    torch = sys.modules.get("torch")
    return torch if torch and (torch.cuda.is_initialized() or torch.cuda.is_available()) else None


def use_stream(ordinal: int, handle: int) -> None:
    """Make it current, and its device too, on a thread of ours."""
    if torch := with_cuda():
        torch.cuda.set_stream(stream_for(ordinal, handle))


def on_stream(ordinal: int, function: Callable[[], _T], handle: int) -> _T:
    """Call it with that stream current, on a thread of the program's."""
    before = current_stream(ordinal)
    if before == handle:
        return function()
    cuda = sys.modules["torch"].cuda
    device = cuda.current_device()
    try:
        cuda.set_stream(stream_for(ordinal, handle))
        return function()
    finally:
        cuda.set_stream(_streams[ordinal, before])
        if device != ordinal:
            cuda.set_device(device)


class Modes(NamedTuple):
    """What PyTorch keeps for each thread, and a thread of ours must take over from its caller."""

    grad: bool
    inference: bool
    autocast: tuple[Any, Any]  # For the CPU and for CUDA: a dtype, or False.
    device: Any  # The default one, or None.

    @classmethod
    def of_this_thread(cls) -> "Modes | None":
        torch = sys.modules.get("torch")
        if torch is None:
            return None
        is_on, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
        autocast = is_on("cpu") and dtype("cpu"), is_on("cuda") and dtype("cuda")
        # A default device is a function mode, and asking for those is far quicker.
        device = torch.empty(0).device if torch.overrides.has_torch_function((0,)) else None
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, device)

    def call(self, function: Callable[[], _T]) -> _T:
        """Autocast's cache of weights is turned off, since all threads share it."""
        torch, now = sys.modules["torch"], Modes.of_this_thread()
        assert now is not None
        was_caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            if self == now:
                return function()
            with ExitStack() as stack:
                if self.inference != now.inference:
                    stack.enter_context(torch.inference_mode(self.inference))
                stack.enter_context(torch.set_grad_enabled(self.grad))
                for kind, dtype, was in zip(
                    ("cpu", "cuda"), self.autocast, now.autocast, strict=True
                ):
                    if dtype != was:
                        stack.enter_context(torch.autocast(kind, dtype or None, bool(dtype)))
                if self.device is not None:
                    stack.enter_context(self.device)
                return function()
        finally:
            torch.set_autocast_cache_enabled(was_caching)


def is_cuda_tensor(value: Any) -> bool:
    return is_tensor_type(type(value)) and bool(value.is_cuda)


def is_storage(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and type(value) is torch.UntypedStorage
