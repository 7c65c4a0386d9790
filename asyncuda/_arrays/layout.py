"""Shapes, dtypes and strides of device arrays."""

import math
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from .._scheduler.region import Region
from .._util import brief, memoized, round_up, whole_number
from .dtypes import as_dtype

ALIGNMENT = 256  # Of every new array, as cuMemAlloc gives.
_LARGEST = 1 << 60  # Keeps all of the engine's arithmetic inside 64 bits.
_MOST_DIMENSIONS = 64  # NumPy's limit.
_LARGEST_ROW_ALIGN = 1 << 30
_JUST_INT = frozenset({int})


class Layout:
    """Arrays share layouts, so none is ever changed. A row is `row_axis` and the axes after it."""

    __slots__ = (
        "alignment",
        "block_bytes",
        "contiguous",
        "dtype",
        "export_format",
        "is_flat",
        "launchable",
        "nbytes",
        "padded",
        "pitch",
        "row_axis",
        "row_bytes",
        "shape",
        "size",
        "span",
        "strides",
    )

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...],
        row_axis: int,
        pitch: int,
        *,
        owns_gaps: bool,
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.strides = strides
        self.row_axis = row_axis
        self.pitch = pitch
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.row_bytes = math.prod(shape[row_axis:]) * dtype.itemsize
        self.contiguous = self._has_strides(tight_strides(shape, dtype.itemsize))
        # Whole rows one pitch apart, each followed by padding that asyncuda allocated.
        self.padded = (
            owns_gaps
            and self.size > 0
            and pitch > self.row_bytes
            and self._has_strides(_padded_strides(shape, dtype.itemsize, row_axis, pitch))
        )
        self.is_flat = self.contiguous and self.size > 0 and not self.padded  # One plain copy.
        self.launchable = self.contiguous or self.padded
        self.span = math.prod(shape[:row_axis]) * pitch if self.padded else self.nbytes
        self.block_bytes = round_up(self.span, ALIGNMENT)
        self.export_format: tuple[int, ...] | None = None  # Filled in by the first export.
        self.alignment = 0  # Set if a new array needs more than ALIGNMENT.

    def _has_strides(self, wanted: tuple[int, ...]) -> bool:
        axes = zip(self.shape, self.strides, wanted, strict=True)
        return self.size == 0 or all(count == 1 or has == wants for count, has, wants in axes)

    def region(self, address: int) -> Region:
        """The bytes of its elements."""
        if self.contiguous:
            return Region(address, self.nbytes)
        return Region(address, self.dtype.itemsize, zip(self.shape, self.strides, strict=True))


def tight_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for count in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(count, 1)
    return tuple(reversed(strides))


def offsets_of(layouts: Iterable[Layout]) -> list[int]:
    """Where each starts if they lie side by side, and then where they end."""
    return list(accumulate((each.block_bytes for each in layouts), initial=0))


def may_overlap_itself(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    reach = itemsize
    for stride, count in sorted(zip(map(abs, strides), shape, strict=True)):
        if count > 1 and stride < reach:
            return 0 not in shape
        reach += (count - 1) * stride
    return False


def dense_like(layout: Layout, strides: tuple[int, ...]) -> Layout:
    """`layout` with these strides if they only reorder its axes, as channels_last does."""
    shape, itemsize = layout.shape, layout.dtype.itemsize
    reach = itemsize + sum(
        (count - 1) * stride for count, stride in zip(shape, strides, strict=True)
    )
    if (
        reach != layout.nbytes
        or min(strides, default=0) < 0
        or may_overlap_itself(shape, strides, itemsize)
    ):
        return layout
    pitch = strides[-2] if len(shape) > 1 else layout.pitch
    dense = view_layout(layout.dtype, shape, strides, layout.row_axis, pitch, False)
    return layout if dense.contiguous else dense


def _padded_strides(
    shape: tuple[int, ...], itemsize: int, row_axis: int, pitch: int
) -> tuple[int, ...]:
    return tight_strides(shape[:row_axis], pitch) + tight_strides(shape[row_axis:], itemsize)


def new_layout(shape: Any, dtype: Any, row_align: Any = None, row_axis: Any = -1) -> Layout:
    """The layout of a new array, from a user's arguments."""
    # Convert to plain ints here: a 0-d tensor could be changed after it became a cache key.
    if type(shape) is int:
        shape = (shape,)
    elif type(shape) is not tuple or not _JUST_INT.issuperset(map(type, shape)):
        shape = checked_shape(shape)
    if type(row_axis) is not int:
        row_axis = whole_number(row_axis, "row_axis", -_MOST_DIMENSIONS)
    if row_align is not None:
        row_align = whole_number(row_align, "row_align, in bytes,", 1, _LARGEST_ROW_ALIGN)
    return array_layout(as_dtype(dtype), shape, row_align, row_axis)


@memoized
def view_layout(
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    row_axis: int,
    pitch: int,
    owns_gaps: bool,
) -> Layout:
    """Cached, so that equal views share one layout, and so share its cached copy plans."""
    return Layout(shape, dtype, strides, row_axis, pitch, owns_gaps=owns_gaps)


@memoized
def strided_layout(
    dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
) -> Layout:
    """For another library's array, whose gaps are not ours to write."""
    pitch = strides[-2] if len(shape) > 1 else sum(shape) * dtype.itemsize
    return view_layout(dtype, shape, strides, max(len(shape) - 1, 0), pitch, False)


def layout_like(like: Any, row_align: Any, row_axis: Any) -> Layout:
    if not (hasattr(like, "shape") and hasattr(like, "dtype")):
        raise TypeError(
            f"gpu.empty_like() takes an array, not {brief(like)}; gpu.empty() takes a shape."
        )
    return new_layout(like.shape, like.dtype, row_align, row_axis)


@memoized
def array_layout(
    dtype: np.dtype[Any], shape: tuple[int, ...], row_align: int | None = None, row_axis: int = -1
) -> Layout:
    """`new_layout` for arguments that are already of these types, such as an array's own."""
    shape, dtype = checked_shape(shape), checked_dtype(dtype)
    axes = max(len(shape), 1)
    row_axis = whole_number(row_axis, f"row_axis, for shape {shape},", -axes, axes - 1) % axes
    step = 1 if row_align is None else math.lcm(row_align, dtype.alignment)
    pitch = round_up(math.prod(shape[row_axis:]) * dtype.itemsize, step)
    if math.prod(max(count, 1) for count in shape) * max(dtype.itemsize, step) > _LARGEST:
        raise ValueError(f"An array of shape {shape} and dtype {dtype} is too large to address.")
    strides = _padded_strides(shape, dtype.itemsize, row_axis, pitch)
    layout = Layout(shape, dtype, strides, row_axis, pitch, owns_gaps=True)
    if ALIGNMENT % step and layout.size:
        layout.alignment = step
        layout.block_bytes = round_up(layout.span + step, ALIGNMENT)
    return layout


def checked_shape(shape: Any, least: int = 0) -> tuple[int, ...]:
    counts = tuple(shape) if np.iterable(shape) and not isinstance(shape, str) else (shape,)
    if len(counts) > _MOST_DIMENSIONS:
        raise ValueError(f"A shape has at most {_MOST_DIMENSIONS} dimensions, not {len(counts)}.")
    if _JUST_INT.issuperset(map(type, counts)) and min(counts, default=least) >= least:
        return counts
    what = f"Each size in shape {brief(shape)}"
    return tuple(whole_number(count, what, least) for count in counts)


def checked_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype as the device holds it: in native byte order."""
    checked = as_dtype(dtype)
    if checked.hasobject:
        raise TypeError(
            f"dtype {checked} holds Python objects, which a GPU cannot use; "
            "convert to a numeric or fixed-width dtype with astype()."
        )
    if checked.itemsize == 0:
        raise TypeError(f"dtype {checked} has no size; give one, as in 'S8'.")
    if checked.subdtype is not None:
        raise TypeError(f"dtype {checked} has a shape of its own; add that to the array's shape.")
    # For records this also makes a copy, so that renaming the caller's fields leaves ours alone.
    return checked.newbyteorder("=") if checked.fields or not checked.isnative else checked
