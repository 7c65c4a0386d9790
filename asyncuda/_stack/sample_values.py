"""Checks the values that `gpu.stack` found at one place in each sample, and finds their memory."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._arrays.layout import Layout, checked_dtype
from .._engine import flat_address
from .._interop.host_arrays import as_host_array, is_host_array
from .._interop.new_tensors import check_needs_no_gradient
from .._interop.pytorch import describe, is_tensor_type
from .._structures.kinds import kind_of
from .._structures.tree import name_the_leaf
from .._util import brief
from . import sample_numbers
from .sample_tree import Column, is_list_of_scalars

STACK = "gpu.stack()"
_T = TypeVar("_T")
_PYTHON_NUMBERS = {bool, int, float, complex}
_dtype, _shape = attrgetter("dtype"), attrgetter("shape")


class Samples(NamedTuple):
    """Arrays of one dtype and one number of axes."""

    dtype: np.dtype[Any]
    shapes: Sequence[tuple[int, ...]]
    addresses: Sequence[int] | None  # Only if each is contiguous, and in native byte order.
    owners: Sequence[object]
    arrays: Callable[[], list[NDArray[Any]]]  # Slow for tensors, and needed only with no addresses.


def stackable(column: Column, pad: object, out: Layout | None) -> Samples | NDArray[Any] | None:
    """Numbers come back as one array. None if the column is to stay a list.

    Every sample has a say, so that shuffling them changes nothing. Python's own numbers have no
    dtype, and take that of the other samples' arrays, or else that of `out`.
    """
    if column.is_skipped:
        return None
    types = set(map(type, column.values))
    if types == {np.ndarray}:
        return _checked(column, _of_arrays(column.values))
    if types <= _PYTHON_NUMBERS:
        return _numbers(column, types, out)
    examples = {type(value): value for value in column.values}
    if any(map(sample_numbers.is_number, examples.values())):
        return _numbers(column, types, out)
    has_arrays = any(map(is_host_array, examples.values()))
    if any(kind_of(cls) and not is_host_array(value) for cls, value in examples.items()):
        lists = _lists(column, has_arrays, pad, out)
        return None if lists is None else _checked(column, _of_arrays(lists))
    if column.place is not None and not has_arrays:
        return None
    return _checked(column, _of_tensors(column) or _of_arrays(_host_arrays(column)))


def check_need_no_gradients(column: Column) -> None:
    if any(map(is_tensor_type, set(map(type, column.values)))):
        _each(column, check_needs_no_gradient, may_skip=False)


def sample_name(column: Column, number: int) -> str:
    return f"{STACK}: sample {number}{column.path}"


def _numbers(column: Column, types: set[type], out: Layout | None) -> NDArray[Any]:
    if not types <= _PYTHON_NUMBERS:
        if len(types) == 1:
            return np.array(column.values)
        numbers = _each(column, sample_numbers.as_number)
        dtype = _batch_dtype(column, numbers, out.dtype if out else None)
        convert = partial(sample_numbers.converted, dtype=dtype)
        return np.array(_each(column._replace(values=numbers), convert))
    try:
        array = sample_numbers.list_as_array(column.values)
        return array if out is None else sample_numbers.converted(array, out.dtype)
    except ValueError:  # One by one, to find the sample at fault.
        lists = column._replace(values=[[value] for value in column.values])
    return np.concatenate(_of_one_dtype(lists, out.dtype if out else None))


def _lists(
    column: Column, has_arrays: bool, pad: object, out: Layout | None
) -> list[NDArray[Any]] | None:
    """An empty list takes the others' dtype and axes, or else those of `out` or `pad`."""
    values = column.values
    if has_arrays or any(map(_is_list_of_numbers, values)):
        return _of_one_dtype(column, out.dtype if out else None)
    are_empty = all(type(each) is list and not each for each in values)
    if are_empty and (out or pad is not None or not column.place):
        dtype = np.asarray(pad if sample_numbers.is_number(pad) else 0.0).dtype
        shape = (0,) * (max(len(out.shape) - 1, 1) if out else 1)
        return [np.empty(shape, out.dtype if out else dtype)] * len(values)
    if not column.place:
        raise TypeError(f"{STACK} needs arrays or numbers, but sample 0 is {brief(values[0])}.")
    for number, value in enumerate(values):
        if kind_of(type(value)) and not is_list_of_scalars(value):
            raise TypeError(
                f"{sample_name(column, number)} is {brief(value)}, but sample 0 has "
                f"{brief(values[0])} there; the two must match. To have them in a list, pass "
                f"skip={brief([column.keys[0]])}."
            )
    return None


def _is_list_of_numbers(value: object) -> bool:
    return is_list_of_scalars(value) and sample_numbers.holds_numbers(value)


def _list_as_array(value: object) -> NDArray[Any]:
    if is_host_array(value):
        value = as_host_array(value, "it")
    elif not is_list_of_scalars(value):
        raise TypeError(
            f"it is {brief(value)}, where other samples have numbers in a list or array."
        )
    return sample_numbers.list_as_array(value)


def _of_one_dtype(column: Column, wanted: np.dtype[Any] | None) -> list[NDArray[Any]]:
    arrays = _each(column, _list_as_array)
    dtype = _batch_dtype(column, arrays, wanted)
    axes = next((each for each in arrays if each.size), arrays[0]).ndim
    empty = np.empty((0,) * axes, dtype)
    return _each(
        column._replace(values=arrays),
        lambda each: empty if each.shape == (0,) else sample_numbers.converted(each, dtype),
    )


def _batch_dtype(
    column: Column, arrays: list[NDArray[Any]], wanted: np.dtype[Any] | None
) -> np.dtype[Any]:
    """That of the samples that have their own, or else `wanted`, or else one that holds them all.

    `arrays` has every sample, as an array.
    """
    examples = {type(value): value for value in column.values}
    typed = {
        cls for cls, each in examples.items() if isinstance(each, np.generic) or is_host_array(each)
    }
    if typed:
        own = {at: arrays[at].dtype for at, each in enumerate(column.values) if type(each) in typed}
        return _agreed_dtype(column, own)
    if wanted is not None:
        return wanted
    return sample_numbers.common_dtype([each for each in arrays if each.size] or arrays)


def _agreed_dtype(column: Column, dtypes: dict[int, np.dtype[Any]]) -> np.dtype[Any]:
    first = next(iter(dtypes))
    dtype = dtypes[first].newbyteorder("=")
    for number, other in dtypes.items():
        if other.newbyteorder("=") != dtype:
            raise TypeError(
                f"{sample_name(column, number)} is {other}, but sample {first} is {dtypes[first]}, "
                "and nothing is cast; convert it with astype()."
            )
    return dtype


def _host_arrays(column: Column) -> list[NDArray[Any]]:
    return _each(column, _host_array if column.place else partial(as_host_array, what="it"))


def _host_array(value: object) -> NDArray[Any]:
    if not is_host_array(value):
        raise TypeError(f"it is a {type(value).__name__}, where other samples have an array.")
    return as_host_array(value, "it")


def _each(column: Column, function: Callable[[Any], _T], *, may_skip: bool = True) -> list[_T]:
    results: list[_T] = []
    try:
        results.extend(map(function, column.values))
    except (TypeError, ValueError, OverflowError) as error:
        name_the_leaf(error, f"{STACK}: sample {len(results)}", column.place, may_skip=may_skip)
        raise
    return results


_Found = tuple[Sequence[np.dtype[Any]], Samples]


def _of_arrays(arrays: list[NDArray[Any]]) -> _Found:
    dtypes, addresses = list(map(_dtype, arrays)), [0]
    if all(each.isnative and each.names is None and not each.hasobject for each in set(dtypes)):
        addresses = list(map(flat_address, arrays))
    shapes = list(map(_shape, arrays))
    return dtypes, Samples(
        dtypes[0], shapes, addresses if all(addresses) else None, arrays, arrays.copy
    )


def _of_tensors(column: Column) -> _Found | None:
    if not all(is_tensor_type(type(each)) and each.is_cpu for each in column.values):
        return None
    try:
        layouts, addresses, owners = zip(*map(describe, column.values), strict=True)
    except (TypeError, ValueError):  # `_host_arrays` will name the sample.
        return None
    if not all(each.is_flat for each in set(layouts)):
        return None
    dtypes, shapes = [each.dtype for each in layouts], [each.shape for each in layouts]
    return dtypes, Samples(dtypes[0], shapes, addresses, owners, lambda: _host_arrays(column))


def _checked(column: Column, found: _Found) -> Samples:
    dtypes, samples = found
    try:
        dtype = checked_dtype(dtypes[0])
    except TypeError as error:
        name_the_leaf(error, f"{STACK}: sample 0", column.place, may_skip=True)
        raise
    if dtypes.count(dtypes[0]) < len(dtypes):
        _agreed_dtype(column, dict(enumerate(dtypes)))
    if len(set(map(len, samples.shapes))) > 1:
        shapes = samples.shapes
        number = next(at for at, shape in enumerate(shapes) if len(shape) != len(shapes[0]))
        raise ValueError(
            f"{sample_name(column, number)} has shape {shapes[number]}, but sample 0 has shape "
            f"{shapes[0]}; give them the same number of axes."
        )
    return samples if dtype is samples.dtype else samples._replace(dtype=dtype)
