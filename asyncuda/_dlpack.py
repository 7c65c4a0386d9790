"""DLPack's view of an array, in NumPy's terms."""

import importlib
from typing import Any, NamedTuple

import numpy as np

from ._engine import read_capsule
from ._layout import tight_strides

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2

_NUMPY_TYPES = {
    "bool": (6, 8),
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
}
_FP8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_TYPES = {
    **_NUMPY_TYPES,
    "bfloat16": (4, 16),
    **{f"float8_{name}": (code, 8) for code, name in enumerate(_FP8, start=7)},
}
_NAMES = {(*kind, 1): name for name, kind in _TYPES.items()}


class Description(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    dtype: np.dtype[Any]
    read_only: bool
    owner: object  # Keeps the memory alive.


def type_code(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype.name not in _TYPES:
        raise BufferError(f"DLPack has no type for {dtype}; export array.view() as one it has.")
    return _TYPES[dtype.name]


def stream_handle(stream: int | None) -> int:
    """The legacy stream stands in for a per-thread one, since it waits for all of those."""
    return LEGACY_STREAM if stream in (None, 0, _PER_THREAD_STREAM) else int(stream or 0)


def is_immutable(array: object) -> bool:
    """JAX's arrays are, though its capsules do not say so."""
    return type(array).__module__.startswith("jax")


def describe(array: Any, stream: int | None = None) -> Description:
    """Borrow an array. Its producer makes `stream` wait for the work on its current stream."""
    if getattr(array, "requires_grad", False):
        array = array.detach()
    if getattr(array, "is_neg", bool)():
        raise ValueError("the tensor is negated lazily; pass tensor.resolve_neg().")
    try:
        capsule = _export(array, stream)
    except BufferError as error:
        raise TypeError(f"this {type(array).__name__} cannot share its memory: {error}") from None
    address, kind, shape, steps, read_only = read_capsule(capsule)
    dtype = _dtype(kind)
    if steps is None:
        strides = tight_strides(shape, dtype.itemsize)
    else:
        strides = tuple(step * dtype.itemsize for step in steps)
    return Description(address, shape, strides, dtype, read_only, capsule)


def _export(array: Any, stream: int | None) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # From before DLPack 1.
        return array.__dlpack__(stream=stream)


def _dtype(kind: tuple[int, int, int]) -> np.dtype[Any]:
    if kind not in _NAMES:
        raise TypeError(f"NumPy has no dtype for DLPack's (code, bits, lanes) of {kind}.")
    name = _NAMES[kind]
    if name in _NUMPY_TYPES:
        return np.dtype(name)
    try:
        dtype: np.dtype[Any] = np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise TypeError(f"{name} needs a recent ml_dtypes; pip install ml_dtypes.") from None
    return dtype
