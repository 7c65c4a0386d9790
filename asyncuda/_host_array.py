"""Users' host memory, seen as NumPy arrays."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _dlpack
from ._array import DeviceArray
from ._layout import may_overlap_itself
from ._region import array_at


def is_host_array(value: Any) -> bool:
    """Inside a structure. There, buffers and scalars pass untouched."""
    return isinstance(value, np.ndarray) or is_cpu_tensor(value)


def is_cpu_tensor(value: Any) -> bool:
    return (
        hasattr(type(value), "__dlpack_device__")
        and not isinstance(value, np.ndarray | DeviceArray)
        and value.__dlpack_device__()[0] in (_dlpack.CPU, _dlpack.CUDA_HOST)
    )


def as_host_array(value: Any, what: str) -> NDArray[Any]:
    """A plain array over the same memory. `what` names the argument in errors."""
    if isinstance(value, np.ndarray | np.generic):
        masked = sys.modules.get("numpy.ma")
        if masked and isinstance(value, masked.MaskedArray):
            raise TypeError(
                f"{what} is a masked array, and the device has no mask; "
                "pass array.filled(value) or array.data."
            )
        return np.asarray(value)
    if is_cpu_tensor(value):
        found = _dlpack.describe(value)
        if 0 in found.shape:
            return np.empty(found.shape, found.dtype)
        array = array_at(found.address, found.shape, found.strides, found.dtype, found.owner)
        array.flags.writeable = not (found.read_only or _dlpack.is_immutable(value))
        return array
    if hasattr(type(value), "__dlpack_device__") or hasattr(value, "__cuda_array_interface__"):
        raise TypeError(f"{what} is in device memory; use gpu.copy() between device arrays.")
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        raise TypeError(
            f"{what} must be a NumPy array, a CPU tensor or a buffer, not {type(value).__name__}; "
            "convert it with numpy.asarray()."
        ) from None


def check_writable(host: NDArray[Any], given: object) -> None:
    flags = host.flags
    if not flags.writeable or isinstance(given, np.generic):
        raise ValueError("out is read-only; pass a writable array, or no out.")
    if not flags.c_contiguous and may_overlap_itself(host.shape, host.strides, host.itemsize):
        raise ValueError(
            f"out, with strides {host.strides}, has elements that share memory; pass a copy of it."
        )
