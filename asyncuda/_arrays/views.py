"""The layouts of views, by NumPy's rules. None of them copies."""

import copy
import math
import operator
from functools import lru_cache
from typing import Any

import numpy as np

from .._util import brief
from .dtypes import as_dtype
from .layout import Layout, checked_dtype, checked_shape, tight_strides, view_layout


def sliced(layout: Layout, key: Any) -> tuple[Layout, int]:
    """The layout that basic indexing gives, and its offset in bytes."""
    if type(key) is int and layout.shape and 0 <= key < layout.shape[0]:
        return _first_rows(layout, None), key * layout.strides[0]
    if type(key) is slice and layout.shape and key.step is None:
        taken = range(layout.shape[0])[key]
        return _first_rows(layout, len(taken)), taken.start * layout.strides[0] if taken else 0
    return _sliced(layout, key)


@lru_cache(maxsize=4096)
def _first_rows(layout: Layout, count: int | None) -> Layout:
    """Any `count` rows have the same layout as these. With None, it is that of one row."""
    return _sliced(layout, 0 if count is None else slice(count))[0]


def _sliced(layout: Layout, key: Any) -> tuple[Layout, int]:
    shape: list[int] = []
    strides: list[int] = []
    offset = axis = row_axis = 0
    for item in _expanded(key, layout.shape):
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        count, stride = layout.shape[axis], layout.strides[axis]
        if isinstance(item, slice):
            taken = range(count)[item]
            shape.append(len(taken))
            strides.append(stride * taken.step if len(taken) > 1 else stride)
            offset += taken.start * stride if taken else 0
        elif -count <= item < count:
            offset += item % count * stride
        else:
            raise IndexError(f"Index {item} is out of range for axis {axis}, of size {count}.")
        axis += 1
        if axis <= layout.row_axis:
            row_axis = len(shape)
    return _derived(layout, tuple(shape), layout.dtype, tuple(strides), row_axis), offset


def _expanded(key: Any, shape: tuple[int, ...]) -> list[int | slice | None]:
    items: list[Any] = list(key) if isinstance(key, tuple) else [key]
    for position, item in enumerate(items):
        if item is None or item is Ellipsis or isinstance(item, slice):
            continue
        if isinstance(item, bool) or not isinstance(item, int | np.integer):
            raise TypeError(
                f"A DeviceArray takes integers, slices, None and ... as indices, not "
                f"{brief(item)}; to pick rows, use gpu.copy(x, index=(rows, None))."
            )
        items[position] = operator.index(item)
    if Ellipsis not in items:
        items.append(Ellipsis)
    missing = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or items.count(Ellipsis) > 1:
        raise IndexError(f"{key!r} has too many indices for an array of shape {shape}.")
    at = items.index(Ellipsis)
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


def reshaped(layout: Layout, wanted: Any) -> Layout:
    shape = checked_shape(wanted, least=-1)
    known = math.prod(count for count in shape if count != -1)
    if shape.count(-1) == 1 and known:
        shape = tuple(layout.size // known if count == -1 else count for count in shape)
    if -1 in shape or math.prod(shape) != layout.size:
        raise ValueError(f"An array of shape {layout.shape} cannot take the shape {wanted!r}.")
    itemsize = layout.dtype.itemsize
    strides = tight_strides(shape, itemsize) if layout.contiguous else _restrided(layout, shape)
    row_axis = max(len(shape) - 1, 0)
    if layout.padded or not layout.contiguous:
        tails = range(len(shape), -1, -1)
        same_rows = (at for at in tails if math.prod(shape[at:]) * itemsize == layout.row_bytes)
        row_axis = next(same_rows, row_axis)
    return _derived(layout, shape, layout.dtype, strides, row_axis)


def _restrided(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Strides for `shape`, cut from the old axes' evenly spaced stretches, innermost first."""
    stretches: list[tuple[int, int]] = []
    for count, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        if stretches and stride == math.prod(stretches[-1]):
            stretches[-1] = (stretches[-1][0] * count, stretches[-1][1])
        elif count > 1:
            stretches.append((count, stride))
    strides, left, stride = [], 1, layout.dtype.itemsize
    for count in reversed(shape):
        if left == 1 and stretches:
            left, stride = stretches.pop(0)
        if left % count:
            raise ValueError(
                f"A view of shape {layout.shape} and strides {layout.strides} cannot take the "
                f"shape {shape} without a copy; gpu.copy() it first."
            )
        strides.append(stride)
        left, stride = left // count, stride * count
    return tuple(reversed(strides))


def retyped(layout: Layout, wanted: Any) -> Layout:
    dtype, old = checked_dtype(wanted), layout.dtype.itemsize
    if not as_dtype(wanted).isnative:
        raise ValueError(f"The device is little-endian, so it cannot be viewed as {wanted!r}.")
    shape, strides = layout.shape, layout.strides
    if dtype.itemsize != old:
        if not shape or (shape[-1] > 1 and strides[-1] != old) or shape[-1] * old % dtype.itemsize:
            raise ValueError(
                f"To view {layout.dtype} as {dtype}, the last axis must be contiguous and a "
                f"multiple of {dtype.itemsize} bytes; its shape is {shape}, its strides {strides}."
            )
        shape = (*shape[:-1], shape[-1] * old // dtype.itemsize)
        strides = (*strides[:-1], dtype.itemsize)
    return _derived(layout, shape, dtype, strides, layout.row_axis)


def field_of(layout: Layout, name: str) -> tuple[Layout, int]:
    """The layout of one field of its records, and its offset in bytes."""
    assert layout.dtype.fields is not None
    field, offset = layout.dtype.fields[name][:2]
    shape, dtype = layout.shape + field.shape, field.base
    strides = layout.strides + tight_strides(field.shape, dtype.itemsize)
    return _derived(layout, shape, dtype, strides, len(layout.shape)), offset


def launchable(layout: Layout) -> Layout:
    allowed = copy.copy(layout)
    allowed.launchable = True
    return allowed


def _derived(
    parent: Layout,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    strides: tuple[int, ...],
    row_axis: int,
) -> Layout:
    row_bytes = math.prod(shape[row_axis:]) * dtype.itemsize
    outer = [strides[axis] for axis in range(row_axis) if shape[axis] > 1]
    keeps_rows = parent.padded and row_bytes == parent.row_bytes
    pitch = outer[-1] if outer else parent.pitch if keeps_rows else row_bytes
    return view_layout(dtype, shape, strides, row_axis, pitch, keeps_rows and pitch == parent.pitch)
