"""The dtypes that NumPy, DLPack and PyTorch share, by the names that NumPy and PyTorch agree on."""

import importlib
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
# NumPy has no type for two 4-bit floats in a byte, so a record of one byte stands for it.
_PACKED_FP4 = "float4_e2m1fn_x2"
_CODES = {name: (*kind, 1) for name, kind in _TYPES.items()} | {_PACKED_FP4: (17, 4, 2)}
_NAMES = {code: name for name, code in _CODES.items()}


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """Anything that NumPy takes for a dtype, or one of PyTorch's."""
    return from_torch(dtype) if type(dtype).__module__ == "torch" else np.dtype(dtype)


def from_torch(dtype: Any) -> np.dtype[Any]:
    found = _from_torch(dtype)
    return found if found.names is None else _named(_PACKED_FP4)  # A record can be renamed.


@cache
def _from_torch(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if name not in _CODES:
        raise TypeError(f"NumPy has no dtype for {dtype}; pass tensor.view() as one that it has.")
    return _named(name)


def from_code(code: tuple[int, int, int]) -> np.dtype[Any]:
    if code not in _NAMES:
        raise TypeError(f"NumPy has no dtype for DLPack's (code, bits, lanes) of {code}.")
    return _named(_NAMES[code])


def name_of(dtype: np.dtype[Any]) -> str:
    return _PACKED_FP4 if dtype.names == (_PACKED_FP4,) and dtype.itemsize == 1 else dtype.name


def is_numpys_own(dtype: np.dtype[Any]) -> bool:
    return dtype.isbuiltin == 1 or dtype.name in _NUMPY_TYPES


def type_code(dtype: np.dtype[Any]) -> tuple[int, int, int]:
    """DLPack's code, bits and lanes."""
    name = name_of(dtype)
    if name not in _CODES:
        raise BufferError(f"DLPack has no type for {dtype}; export array.view() as one it has.")
    return _CODES[name]


def _named(name: str) -> np.dtype[Any]:
    if name == _PACKED_FP4:
        return np.dtype([(name, np.uint8)])
    if name in _NUMPY_TYPES:
        return np.dtype(name)
    try:
        dtype: np.dtype[Any] = np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise TypeError(f"{name} needs a recent ml_dtypes; pip install ml_dtypes.") from None
    return dtype


def scalar_as(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A Python float is rounded to a float dtype, as NumPy does. Anything else must stay exact."""
    with np.errstate(all="ignore"):
        if np.iscomplexobj(value) and dtype.kind != "c":
            raise TypeError("A complex number does not fit.")
        array = np.array(value).astype(dtype)
        is_rounded = type(value) in (float, complex) and dtype.kind in "fcV" and np.isfinite(array)
        # NumPy would compare the two in `dtype`, where a number that overflows is infinite too.
        if dtype.kind in "fc" and np.isinf(array) and not np.isinf(complex(value)):
            raise ValueError("The number is too large.")
        if not (is_rounded or array == value or (array != array and value != value)):
            raise ValueError("The number does not fit.")
    return array
