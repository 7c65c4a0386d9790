"""Users' host memory, seen as NumPy arrays."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._array import DeviceArray


def as_host_array(value: object, what: str) -> NDArray[Any]:
    """A plain array over the same memory. `what` names the argument in errors."""
    if isinstance(value, np.ndarray | np.generic):
        masked = sys.modules.get("numpy.ma")
        if masked and isinstance(value, masked.MaskedArray):
            raise TypeError(
                f"{what} is a masked array, and the device has no mask; "
                "pass array.filled(value) or array.data."
            )
        return np.asarray(value)
    if isinstance(value, DeviceArray):
        raise TypeError(f"{what} is in device memory; use gpu.copy() between device arrays.")
    try:
        return np.asarray(memoryview(value))  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(
            f"{what} must be a NumPy array or a buffer, not {type(value).__name__}; "
            "convert it with numpy.asarray()."
        ) from None


def is_host_array_type(kind: type) -> bool:
    """Inside a structure. There, buffers and scalars pass untouched."""
    return issubclass(kind, np.ndarray)


def check_writable(host: NDArray[Any], given: object) -> None:
    flags = host.flags
    if not flags.writeable or isinstance(given, np.generic):
        raise ValueError("out is read-only; pass a writable array, or no out.")
    if not flags.c_contiguous and _may_overlap_itself(host):
        raise ValueError(
            f"out, with strides {host.strides}, has elements that share memory; pass a copy of it."
        )


def _may_overlap_itself(array: NDArray[Any]) -> bool:
    reach = array.itemsize
    for stride, count in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if count > 1 and stride < reach:
            return True
        reach += (count - 1) * stride
    return False
