"""Checks the values that `gpu.stack` found at one place in each sample, and finds their memory."""

from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._engine import flat_address
from .._interop.host_arrays import as_host_array, is_host_array
from .._interop.pytorch import describe_flat
from .._layout.layout import checked_dtype
from .._structures.samples import Column, is_list_of_scalars
from .._structures.tree import name_the_leaf
from .._util.checks import brief

STACK = "gpu.stack()"
_NUMERIC = "biufc"


class Samples(NamedTuple):
    """Arrays of one dtype and one number of axes."""

    dtype: np.dtype[Any]
    shapes: Sequence[tuple[int, ...]]
    addresses: Sequence[int] | None  # Only if each is contiguous, and in native byte order.
    owners: Sequence[object]
    arrays: Callable[[], list[NDArray[Any]]]  # Slow for tensors, and needed only with no addresses.


def stackable(column: Column) -> Samples | NDArray[Any] | None:
    """Numbers come back as one array. None if the column is to stay a list."""
    first = column.values[0]
    if column.is_skipped:
        return None
    if (isinstance(first, Number | np.bool_) and np.asarray(first).dtype.kind != "O") or type(
        first
    ) is int:
        return _numbers(column)
    if is_list_of_scalars(first):
        lists = _lists(column)
        return None if lists is None else _checked(column, _of_arrays(lists))
    if column.place is not None and not is_host_array(first):
        return None
    return _checked(column, _of_tensors(column) or _of_arrays(_host_arrays(column)))


def sample_name(column: Column, number: int) -> str:
    return f"{STACK}: sample {number}{column.path}"


def _numbers(column: Column) -> NDArray[Any]:
    """Python's own numbers have no dtype to differ in, and are promoted as NumPy does."""
    values, types = column.values, set(map(type, column.values))
    if len(types) > 1 and not types <= {bool, int, float, complex}:
        _checked(column, _of_arrays(_each(column, _as_number)))
    array = np.array(values)
    is_rounded = array.dtype.kind == "f" and all(issubclass(each, int) for each in types)
    if array.dtype.kind not in _NUMERIC or array.ndim != 1 or is_rounded:
        number = max(range(len(values)), key=lambda at: abs(values[at]))
        raise ValueError(
            f"{sample_name(column, number)} is {brief(values[number])}, which fits no dtype that "
            "the other samples' numbers fit; convert it, or name its key in skip=."
        )
    return array


def _as_number(value: object) -> NDArray[Any]:
    if isinstance(value, Number | np.bool_):
        return np.asarray(value)
    if is_host_array(value) and not (array := as_host_array(value, "it")).ndim:
        return array
    raise TypeError(f"it is {brief(value)}, where sample 0 has a number.")


def _lists(column: Column) -> list[NDArray[Any]] | None:
    """An empty list takes the others' dtype and axes."""
    model: Any = next((each for each in column.values if type(each) is not list or each), [])
    while type(model) is list and model:
        model = model[0]
    if not (isinstance(model, Number | np.bool_) or is_host_array(model) or model == []):
        return None
    arrays = _each(column, _list_as_array)
    full = [each for each in arrays if each.size] or arrays
    dtype, ndim = np.result_type(*{each.dtype for each in full}), full[0].ndim
    return [
        each.astype(dtype, copy=False) if each.shape != (0,) else np.empty((0,) * ndim, dtype)
        for each in arrays
    ]


def _list_as_array(value: object) -> NDArray[Any]:
    array = np.asarray(value)
    if array.dtype.kind not in _NUMERIC or not array.ndim:
        raise TypeError(f"it is {brief(value)}, where other samples have a list of numbers.")
    return array


def _host_arrays(column: Column) -> list[NDArray[Any]]:
    if set(map(type, column.values)) == {np.ndarray}:
        return column.values
    return _each(column, lambda value: as_host_array(value, "it"))


def _each(column: Column, function: Callable[[Any], NDArray[Any]]) -> list[NDArray[Any]]:
    arrays: list[NDArray[Any]] = []
    try:
        arrays.extend(map(function, column.values))
    except (TypeError, ValueError) as error:
        name_the_leaf(error, f"{STACK}: sample {len(arrays)}", column.place, may_skip=True)
        raise
    return arrays


_Found = tuple[Sequence[np.dtype[Any]], Samples]


def _of_arrays(arrays: list[NDArray[Any]]) -> _Found:
    dtypes = [each.dtype for each in arrays]
    addresses: list[int] | None = None
    if all(each.isnative and each.names is None and not each.hasobject for each in set(dtypes)):
        addresses = list(map(flat_address, arrays))
        addresses = addresses if all(addresses) else None
    return dtypes, Samples(
        dtypes[0], [each.shape for each in arrays], addresses, arrays, lambda: arrays
    )


def _of_tensors(column: Column) -> _Found | None:
    found = [] if type(column.values[0]) is np.ndarray else describe_flat(column.values, None)
    if not (found and all(found)):
        return None
    addresses, _, shapes, dtypes, owners = zip(*filter(None, found), strict=True)
    return dtypes, Samples(
        dtypes[0], list(map(tuple, shapes)), addresses, owners, lambda: _host_arrays(column)
    )


def _checked(column: Column, found: _Found) -> Samples:
    dtypes, samples = found
    try:
        dtype = checked_dtype(dtypes[0])
    except TypeError as error:
        name_the_leaf(error, f"{STACK}: sample 0", column.place, may_skip=True)
        raise
    if dtypes.count(dtypes[0]) < len(dtypes):
        for number, other in enumerate(dtypes):
            if other.newbyteorder("=") != dtype:
                raise TypeError(
                    f"{sample_name(column, number)} is {other}, but sample 0 is {dtypes[0]}, and "
                    "nothing is cast; convert it with astype()."
                )
    if len(set(map(len, samples.shapes))) > 1:
        shapes = samples.shapes
        number = next(at for at, shape in enumerate(shapes) if len(shape) != len(shapes[0]))
        raise ValueError(
            f"{sample_name(column, number)} has shape {shapes[number]}, but sample 0 has shape "
            f"{shapes[0]}; give them the same number of axes."
        )
    return samples._replace(dtype=dtype)
