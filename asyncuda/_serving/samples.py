"""A batcher's requests: checking each against the example, and laying them out as a batch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arrays.layout import Layout, array_layout, checked_dtype
from .._interop.host_arrays import as_host_array, is_cpu_tensor, is_host_array
from .._stack import sample_numbers
from .._stack.sample_tree import Column, SampleTree, is_list_of_scalars
from .._stack.stack import checked_keys, fill_value, pad_for
from .._structures.tree import name_the_leaf
from .._util import brief
from .pinned_rows import PinnedRows

BATCHER = "gpu.batcher()"
# One for each field: an array's bytes, or any other value as it is. If the bytes lie in a pinned
# row, its lease comes last.
Parts = list[Any]


class Field(NamedTuple):
    """One place in a sample."""

    column: Column
    dtype: Any  # None if it is no array.
    shape: tuple[int, ...]  # Without the first axis, if that is padded.
    fill: bytes | None  # One step along that axis.


class Samples:
    """A request is copied during its call, so that its memory is its own again at once."""

    def __init__(self, example: object, pad: object, longest: int, *, takes_others: bool) -> None:
        """`longest` is 0 if no axis may vary."""
        self._tree = tree = SampleTree([example], is_host_array, BATCHER, ())
        columns = tree.columns()
        keys = checked_keys(columns, pad, BATCHER)
        self.has_tensors = any(is_cpu_tensor(column.values[0]) for column in columns)
        self.fields = [_field(column, pad, takes_others) for column in columns]
        self.arrays = [at for at, field in enumerate(self.fields) if field.dtype is not None]
        if longest and all(field.fill is None for field in self.fields):
            raise ValueError(
                f"{BATCHER}: the example must have an array whose first axis pad= applies to, but "
                f"is {brief(example)}."
            )
        if not self.fields:
            raise ValueError(f"{BATCHER}: the example must hold a value, but is {brief(example)}.")
        self._longest, self._must_agree = longest, not isinstance(pad, Mapping)
        self._way_out = ", or name the arrays that vary in a dict for pad="
        is_flat = type(example) is dict and len(example) == len(columns) == len(keys)
        self._keys = [column.keys[0] for column in columns] if is_flat else None
        self.pinned_rows: PinnedRows | None = None
        self._is_lone = columns[0].place is None
        tree.plan_rebuilding(lambda *_: None)

    def has_axes(self) -> bool:
        return any(field.shape or field.fill is not None for field in self.fields)

    def need_one_length(self) -> None:
        """The result follows the length, and there is no telling which array's."""
        self._must_agree = True
        self._way_out = ", since the result is cut back to that length"

    def read(self, sample: Any, name: str) -> tuple[Parts, int]:
        """Its parts and its length, or an error that names the key at fault."""
        if self._is_lone:
            leaves = [sample]
        elif type(sample) is dict and [*sample] == self._keys:
            leaves = [*sample.values()]
        else:
            leaves = self._tree.counterparts(sample, f"{name}: the sample", "the example")[0]
        length, at = -1, 0
        row: Any = self.pinned_rows and self.pinned_rows.take()
        try:
            for _, dtype, shape, fill in self.fields:
                if dtype is not None:
                    array = leaves[at]
                    if type(array) is not np.ndarray or array.dtype is not dtype:
                        array = _as_array(array, dtype)
                    if fill is None:
                        if array.shape != shape:
                            raise _wrong_shape(array.shape, shape)
                    elif not array.ndim or array.shape[1:] != shape:
                        raise _wrong_shape(array.shape, ("any", *shape))
                    elif len(array) != length:
                        length = self._longer(length, len(array))
                    if row is None:
                        leaves[at] = array.tobytes()
                    else:
                        leaves[at] = place = row.item[self.arrays.index(at)]
                        np.ndarray(shape, dtype, place)[...] = array
                else:
                    leaves[at] = _own(leaves[at])
                at += 1
        except (TypeError, ValueError, OverflowError) as error:
            name_the_leaf(
                error, f"{name}: the sample", self.fields[at].column.place, may_skip=False
            )
            raise
        if row is not None:
            leaves.append(row)
        return leaves, length if length > 0 else 0

    def _longer(self, known: int, length: int) -> int:
        if length > self._longest:
            raise ValueError(
                f"it has length {length:,}, but the longest of lengths= is {self._longest:,}; cut "
                "it short."
            )
        if known >= 0 and self._must_agree:
            raise ValueError(
                f"it has length {length:,}, but an earlier array has {known:,}; make them agree"
                f"{self._way_out}."
            )
        return max(known, length)

    def are_pinned(self, samples: Sequence[Parts]) -> bool:
        return bool(self.pinned_rows) and min(map(len, samples)) > len(self.fields)

    def layouts(self, rows: int, length: int) -> list[Layout]:
        """Of a batch's arrays."""
        return [
            array_layout(dtype, (rows, *shape) if fill is None else (rows, length, *shape))
            for _, dtype, shape, fill in self.fields
            if dtype is not None
        ]

    def columns(self, samples: Sequence[Parts], rows: int, length: int) -> list[list[bytes]]:
        """Each row's bytes, for each array. Spare rows repeat the first."""
        columns = []
        for at in self.arrays:
            if (step := self.fields[at].fill) is None:
                column = [parts[at] for parts in samples]
            else:
                fill = step * length
                column = [(part := parts[at]) + fill[len(part) :] for parts in samples]
            columns.append(column + column[:1] * (rows - len(column)))
        return columns

    def on_host(self, samples: Sequence[Parts], rows: int, length: int) -> list[NDArray[Any]]:
        """A batch's arrays."""
        pairs = zip(self.columns(samples, rows, length), self.layouts(rows, length), strict=True)
        return [
            np.frombuffer(bytearray().join(column), layout.dtype).reshape(layout.shape)
            for column, layout in pairs
        ]

    def batch(self, arrays: list[Any], samples: Sequence[Parts]) -> Any:
        """What `fn` takes: those arrays, and lists of the other values."""
        leaves: list[Any] = [
            [_own(parts[at]) for parts in samples] if field.dtype is None else None
            for at, field in enumerate(self.fields)
        ]
        for at, array in zip(self.arrays, arrays, strict=True):
            leaves[at] = array
        return self._tree.rebuild(leaves)


def _own(value: Any) -> Any:
    """A list of text may be refilled by its caller, or edited by a call that is then repeated."""
    return value.copy() if type(value) is list else value


def _field(column: Column, pad: object, takes_others: bool) -> Field:
    [value] = column.values
    is_numbers = is_list_of_scalars(value) and sample_numbers.holds_numbers(value)
    try:
        if not (is_host_array(value) or is_numbers or sample_numbers.is_number(value)):
            if takes_others:
                return Field(column._replace(values=[]), None, (), None)
            raise TypeError(
                f"it is {brief(value)}, but a graph takes only host arrays and numbers; leave it "
                "out, or pass capture=False to get such values as lists."
            )
        array = as_host_array(value, "it") if is_host_array(value) else np.asarray(value)
        dtype, column = checked_dtype(array.dtype), column._replace(values=[])
        pad = pad_for(column, pad)
        if pad is None or not array.ndim:
            return Field(column, dtype, array.shape, None)
        shape = array.shape[1:]
        return Field(column, dtype, shape, fill_value(pad, dtype).tobytes() * math.prod(shape))
    except (TypeError, ValueError) as error:
        name_the_leaf(error, f"{BATCHER}: the example", column.place, may_skip=False)
        raise


def _as_array(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Python's own numbers take the example's dtype, if it holds them. Arrays are never cast."""
    if is_host_array(value):
        array = as_host_array(value, "it")
        if array.dtype.newbyteorder("=") != dtype:
            raise TypeError(
                f"it is {array.dtype}, but the example's is {dtype}, and nothing is cast; convert "
                "it with astype()."
            )
        return array.astype(dtype, copy=False)
    is_number = sample_numbers.is_number(value)
    if not (is_number or is_list_of_scalars(value)):
        raise TypeError(f"it is a {type(value).__name__}, where the example has a host array.")
    array = sample_numbers.list_as_array([value] if is_number else value)
    try:
        return sample_numbers.converted(array, dtype).reshape(() if is_number else array.shape)
    except ValueError as error:
        raise ValueError(f"{error} Give the example a dtype that can, as 1.0 for 1.") from None


def _wrong_shape(shape: tuple[int, ...], wanted: tuple[object, ...]) -> ValueError:
    text = str(wanted).replace("'", "")
    return ValueError(
        f"it has shape {shape}, but the example's is {text}. Only a first axis may vary, and only "
        "with lengths= and pad=."
    )
