"""Shapes, dtypes and strides of device arrays."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from ._checks import round_up, whole_number

ALIGNMENT = 256  # Of every new array, as cuMemAlloc gives.
_LARGEST = 1 << 60  # Keeps all of the engine's arithmetic inside 64 bits.


class Layout:
    """Immutable, and shared between arrays."""

    __slots__ = ("block_bytes", "dtype", "nbytes", "pitch", "shape", "size", "strides")

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape = shape
        self.dtype = dtype
        self.strides = tight_strides(shape, dtype.itemsize)
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.pitch = math.prod(shape[-1:]) * dtype.itemsize
        self.block_bytes = round_up(self.nbytes, ALIGNMENT)


def tight_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for count in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(count, 1)
    return tuple(reversed(strides))


def new_layout(shape: Any, dtype: Any) -> Layout:
    """The layout of a new array, from a user's arguments."""
    try:
        return _cached_layout(shape, dtype)
    except TypeError:  # Unhashable, or wrong: this raises again if so.
        return _cached_layout(checked_shape(shape), checked_dtype(dtype))


@lru_cache(maxsize=4096, typed=True)
def _cached_layout(shape: Any, dtype: Any) -> Layout:
    shape, dtype = checked_shape(shape), checked_dtype(dtype)
    if math.prod(max(count, 1) for count in shape) * dtype.itemsize > _LARGEST:
        raise ValueError(f"An array of shape {shape} and dtype {dtype} is too large to address.")
    return Layout(shape, dtype)


def checked_shape(shape: Any) -> tuple[int, ...]:
    counts = tuple(shape) if np.iterable(shape) and not isinstance(shape, str) else (shape,)
    return tuple(whole_number(count, f"Each size in shape {shape!r}", 0) for count in counts)


def checked_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype as the device holds it: in native byte order."""
    checked: np.dtype[Any] = np.dtype(dtype)
    if checked.hasobject:
        raise TypeError(
            f"dtype {checked} holds Python objects, which a GPU cannot use; "
            "convert to a numeric or fixed-width dtype with astype()."
        )
    if checked.itemsize == 0:
        raise TypeError(f"dtype {checked} has no size; give one, as in 'S8'.")
    if checked.subdtype is not None:
        raise TypeError(f"dtype {checked} has a shape of its own; add that to the array's shape.")
    return checked.newbyteorder("=") if checked.fields or not checked.isnative else checked
