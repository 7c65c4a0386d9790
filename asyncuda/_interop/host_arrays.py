"""Users' host memory, seen as NumPy arrays."""

import math
import sys
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import dlpack
from .._arrays.array import DeviceArray
from .._arrays.layout import may_overlap_itself
from .._scheduler.region import array_at
from . import pytorch


def is_host_array(value: Any) -> bool:
    """Whether a leaf of a structure is a host array. Buffers and scalars there are not."""
    return isinstance(value, np.ndarray) or is_cpu_tensor(value)


def is_cpu_tensor(value: Any) -> bool:
    if pytorch.is_tensor_type(type(value)) and (value.is_cpu or value.is_cuda):
        return bool(value.is_cpu)
    return (
        hasattr(type(value), "__dlpack_device__")
        and not isinstance(value, np.ndarray | DeviceArray)
        and value.__dlpack_device__()[0] in (dlpack.CPU, dlpack.CUDA_HOST)
    )


def as_host_array(
    value: Any, what: str, *, may_write: bool = False, way_out: str = ""
) -> NDArray[Any]:
    """A plain array over the same memory.

    `what` names the argument in errors, and `way_out` replaces their advice, which is for copies.
    """
    if isinstance(value, np.ndarray | np.generic):
        masked = sys.modules.get("numpy.ma")
        if masked and isinstance(value, masked.MaskedArray):
            raise TypeError(
                f"{what} is a masked array, and the device has no mask; "
                "pass array.filled(value) or array.data."
            )
        array = np.asarray(value)
        if may_write and isinstance(value, np.generic):
            array.flags.writeable = False  # It is a copy, so a write to it would be lost.
        return array
    if is_cpu_tensor(value):
        if pytorch.is_tensor_type(type(value)):
            layout, address, owner, read_only = *pytorch.describe(value), False
        else:
            layout, address, owner, read_only = dlpack.describe(value, may_write=may_write)
        if not layout.size:
            return np.empty(layout.shape, layout.dtype)
        array = array_at(address, layout.shape, layout.strides, layout.dtype, owner)
        array.flags.writeable = not read_only
        return array
    if hasattr(type(value), "__dlpack_device__") or hasattr(value, "__cuda_array_interface__"):
        way_out = way_out or "use gpu.copy() between device arrays"
        raise TypeError(f"{what} is in device memory; {way_out}.")
    check_not_future(value, what)
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        is_model = hasattr(type(value), "state_dict")
        usual = "pass its state_dict()" if is_model else "convert it with numpy.asarray()"
        if not is_model and getattr(value, "__dict__", None) and not hasattr(value, "__array__"):
            usual = "for arrays inside an object, see asyncuda.register_structure()"
        raise TypeError(
            f"{what} must be a NumPy array, a CPU tensor or a buffer, not {type(value).__name__}; "
            f"{way_out or usual}."
        ) from None


def check_not_future(value: object, what: str) -> None:
    if isinstance(value, Future):
        raise TypeError(f"{what} is a future; pass its result().")


def check_writable(host: NDArray[Any]) -> None:
    flags = host.flags
    if not flags.writeable:
        raise ValueError(
            "out is read-only, or its library lent only a copy of it; pass a writable array, or "
            "no out."
        )
    if not flags.c_contiguous and may_overlap_itself(host.shape, host.strides, host.itemsize):
        raise ValueError(
            f"out, with strides {host.strides}, has elements that share memory; pass a copy of it."
        )


def may_hide_fields(host: NDArray[Any]) -> bool:
    """Whether its records have gaps that may be other fields, as in `records[["a", "c"]]`."""
    dtype, owner = host.dtype, host
    if dtype.names is None or _bytes_in_fields(dtype) >= dtype.itemsize:
        return False
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return not (owner.flags.owndata and owner.dtype == dtype)


def _bytes_in_fields(dtype: np.dtype[Any]) -> int:
    if dtype.base.names is None:
        return dtype.itemsize
    return math.prod(dtype.shape) * sum(_bytes_in_fields(dtype.base[at]) for at in dtype.base.names)
