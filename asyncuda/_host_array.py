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
