"""Gives Python's numbers and lists of them a dtype, for `gpu.stack`."""

from numbers import Number
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from .._interop.host_arrays import as_host_array, is_host_array
from .._structures.kinds import SCALARS
from .._util import brief

_NUMERIC = "biufc"
_NUMBERS = {each for each in SCALARS if np.dtype(cast(type, each)).kind in _NUMERIC}


def is_number(value: object) -> bool:
    """An enum's member is one, but a Decimal is not."""
    return type(value) in _NUMBERS or (
        isinstance(value, Number) and np.asarray(value).dtype.kind in _NUMERIC
    )


def holds_numbers(values: Any) -> bool:
    """Whether a list of scalars, or of such lists, has some, and nothing else."""
    types = set(map(type, values))
    if types <= SCALARS:
        return bool(types) and types <= _NUMBERS
    return any(map(holds_numbers, values))


def as_number(value: object) -> NDArray[Any]:
    if is_number(value):
        return np.asarray(value)
    if is_host_array(value) and not (array := as_host_array(value, "it")).ndim:
        return array
    raise TypeError(f"it is {brief(value)}, where other samples have a number.")


def list_as_array(value: object) -> NDArray[Any]:
    array = np.asarray(value)
    if array.ndim and array.dtype.kind in "bi":
        return array
    # NumPy makes floats or objects of ints that no signed type holds.
    if array.dtype.kind == "O" or (
        array.dtype == np.float64 and array.size and array.max() >= 2**63
    ):
        items = np.array(value, object)
        if array.ndim and all(isinstance(each, int | np.integer) for each in items.flat):
            if items.min() < 0 or items.max() >= 2**64:
                value = max(items.flat, key=abs)
                raise ValueError(f"it has {brief(value)}, and no dtype holds all its numbers.")
            array = items.astype(np.uint64)
    if array.dtype in (np.float64, np.complex128) and (abs(array) >= 2**53).any():
        for item, rounded in zip(np.array(value, object).flat, array.flat, strict=True):
            if isinstance(item, int | np.integer) and int(item) != int(rounded.real):
                raise ValueError(f"it has {item}, which the floats beside it would round.")
    if array.dtype.kind not in _NUMERIC or not array.ndim:
        raise TypeError(f"it is {brief(value)}, where other samples have a list of numbers.")
    return array


def common_dtype(arrays: list[NDArray[Any]]) -> np.dtype[Any]:
    dtypes = {each.dtype for each in arrays}
    dtype = np.result_type(*dtypes)
    are_ints = all(each.kind in "biu" for each in dtypes)
    return np.dtype(np.uint64) if are_ints and dtype.kind == "f" else dtype


def converted(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Floats may lose precision, as they do when assigned to an array. Nothing else may change."""
    if array.dtype == dtype:
        return array
    is_int_as_float = array.dtype.kind in "iu" and dtype.kind in "fc"
    if array.size and (is_int_as_float or not np.can_cast(array.dtype, dtype)):
        with np.errstate(all="ignore"):
            is_complex = array.dtype.kind == "c" and dtype.kind != "c"
            new = (array.real if is_complex else array).astype(dtype)
            is_kept = new == array
            if is_int_as_float:  # NumPy compares them as floats, which round alike.
                is_kept &= new.real.astype(array.dtype) == array
            if array.dtype.kind in "fc" and dtype.kind not in "biu" and not is_complex:
                is_kept = np.isfinite(new) == np.isfinite(array)
        if not is_kept.all():
            raise ValueError(f"it has {array[~is_kept][0]}, which the batch's {dtype} cannot hold.")
        return new
    return array.astype(dtype)
