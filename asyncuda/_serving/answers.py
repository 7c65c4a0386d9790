"""Splits what `fn` gives for a batch into an answer for each request."""

from collections.abc import Collection, Iterable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._cuda.backend import Backend
from .._interop.host_arrays import as_host_array, is_host_array
from .._models.outputs import is_array, on_device, on_host
from .._stack.sample_tree import SampleTree
from .._structures.left_behind import looks_like_data
from .._structures.state import are_equal
from .._util import KiB, brief
from .samples import BATCHER

_MOST_SHARED = 64 * KiB


class Result:
    """What one call of `fn` gave, taken apart. The lists at the paths in `whole` stay whole."""

    def __init__(self, value: object, whole: Collection[str] = ()) -> None:
        self.tree = SampleTree([value], is_array, BATCHER, (), whole)
        columns = self.tree.columns()
        self.leaves = [column.values[0] for column in columns]
        self.paths = [column.path for column in columns]
        self.list_lengths = self.tree.list_lengths()
        for path, leaf in zip(self.paths, self.leaves, strict=True):
            if type(leaf) is list:
                self.list_lengths[path] = len(leaf)
        self.tree.plan_rebuilding(lambda *_: None)

    def with_whole(self, lists: Collection[str]) -> "Result":
        is_so = all(path in self.paths for path in lists)
        return self if is_so else Result(self.tree.rebuild(self.leaves), lists)


def bring_down(value: object, backend: Backend, stream: int) -> Result:
    """Its arrays become NumPy's. This is for a run thread, since it blocks."""
    result = Result(value)
    for at, leaf in enumerate(result.leaves):
        if is_host_array(leaf):
            result.leaves[at] = as_host_array(leaf, "the result").copy()
        elif is_array(leaf):
            result.leaves[at] = _read(leaf, backend, stream)
    return result


def _read(array: object, backend: Backend, stream: int) -> NDArray[Any]:
    if backend.is_simulated:
        backend.driver.synchronize(stream)
    layout, start, _owner = (on_host if backend.is_simulated else on_device)(array)
    if not layout.nbytes:
        return np.empty(layout.shape, layout.dtype)
    return backend.read(start, layout.nbytes, stream).view(layout.dtype).reshape(layout.shape)


class Answers:
    """It learns the result's form from calls that differ in their rows, and in their length."""

    def __init__(self, one: Result, row_lists: list[str]) -> None:
        """`row_lists` are the paths of lists with an item for each row, such as decoded texts."""
        self._one, self.row_lists = one, row_lists
        self.arrays = [at for at, leaf in enumerate(one.leaves) if isinstance(leaf, np.ndarray)]
        self._lists = [at for at, path in enumerate(one.paths) if path in row_lists]
        self.cut_axes: dict[int, list[int]] = {}
        self._has_fixed_shapes = False
        self._is_lone = one.paths == [""]
        for at, leaf in enumerate(one.leaves):
            if at not in self.arrays and at not in self._lists and looks_like_data(leaf):
                raise TypeError(
                    f"{BATCHER}: the result{one.paths[at]} is a {type(leaf).__name__}, whose "
                    "arrays cannot be split between requests; leave it out, or return them in a "
                    "dict."
                )

    def check_rows(self, result: Result, rows: int) -> None:
        if result.paths != self._one.paths:
            raise ValueError(
                f"{BATCHER}: the result has {brief(self._one.paths)} for one row, but "
                f"{brief(result.paths)} for {rows}; return arrays whose first axis is the batch's."
            )
        for at, (leaf, first) in enumerate(zip(result.leaves, self._one.leaves, strict=True)):
            if at in self.arrays:
                shape = getattr(leaf, "shape", ())
                if shape[:1] != (rows,):
                    raise _cannot_split(result, at, rows, f"has shape {shape}")
                if self._has_fixed_shapes:
                    self._check_shape(result, at)
            elif at in self._lists:
                if type(leaf) is not list or len(leaf) != rows:
                    raise _cannot_split(result, at, rows, f"is {brief(leaf)}")
            elif not are_equal(leaf, first):
                raise _cannot_split(result, at, rows, f"is a {type(leaf).__name__} that varies")

    def fix_shapes(self, results: Iterable[Result]) -> None:
        """In these results and all later ones, only the axes that are cut may vary."""
        self._has_fixed_shapes = True
        for result in results:
            for at in self.arrays:
                self._check_shape(result, at)

    def _check_shape(self, result: Result, at: int) -> None:
        if self._varying_axes(result, at).keys() - self.cut_axes.get(at, ()):
            raise self._unknown_part(result, at)

    def learn_axes(self, other: Result, lengths: tuple[int, int]) -> None:
        """`lengths` are those of the first call and of this one. Only those may change an axis."""
        for at in self._lists if lengths[0] != lengths[1] else ():
            shapes = (_shape_of(each.leaves[at][0]) for each in (self._one, other))
            pairs = enumerate(zip(*shapes, strict=False))
            if axes := [axis for axis, pair in pairs if pair == lengths]:
                self.cut_axes[at] = axes
        for at in self.arrays:
            if varying := self._varying_axes(other, at):
                if any(sizes != lengths for sizes in varying.values()):
                    raise self._unknown_part(other, at)
                self.cut_axes[at] = list(varying)

    def _varying_axes(self, other: Result, at: int) -> dict[int, tuple[int, int]]:
        """Those of a row, each with its size in the first call and in this one."""
        one, its = self._one.leaves[at].shape, other.leaves[at].shape
        if len(one) != len(its):
            raise self._unknown_part(other, at)
        pairs = enumerate(zip(one[1:], its[1:], strict=True))
        return {axis: sizes for axis, sizes in pairs if sizes[0] != sizes[1]}

    def _unknown_part(self, other: Result, at: int) -> ValueError:
        one, its = self._one.leaves[at].shape, other.leaves[at].shape
        return ValueError(
            f"{BATCHER}: the result{other.paths[at]} has shape {one} for one batch and {its} for "
            "another, so a request's own part of it is unknown. Past the first, an axis must stay "
            "the same or be as long as the padded input, as by total_length=. Otherwise return a "
            "list with each row's own part, and pass capture=False."
        )

    def columns(
        self, values: list[Any], lengths: Sequence[int], *, must_copy: bool
    ) -> list[list[Any]]:
        """Each request's part of each value. `values` are the arrays alone, or all the leaves."""
        places = self.arrays if len(values) < len(self._one.leaves) else range(len(values))
        given, count = dict(zip(places, values, strict=True)), len(lengths)
        columns = []
        for at, first in enumerate(self._one.leaves):
            value, copies_rows = given.get(at, first), must_copy and at in self.arrays
            # A row keeps what it is a view of alive, so only small ones share one copy.
            if copies_rows and value[:count].nbytes <= _MOST_SHARED:
                value, copies_rows = value[:count].copy(), False
            if at not in self.arrays and at not in self._lists:
                is_mutable = type(first) in (list, set, bytearray)
                column = [deepcopy(first) for _ in lengths] if is_mutable else [first] * count
            elif axes := self.cut_axes.get(at):
                column = [
                    _cut(row, axes, length) for row, length in zip(value, lengths, strict=False)
                ]
            elif at in self.arrays and value.ndim == 1:
                column = [value[row, ...] for row in range(count)]
            else:
                column = list(value[:count])
            columns.append(list(map(_copy, column)) if copies_rows else column)
        return columns

    def split(self, values: list[Any], lengths: Sequence[int], *, must_copy: bool) -> list[Any]:
        if self._is_lone and self.arrays and not self.cut_axes:
            rows = values[0][: len(lengths)]
            if must_copy and rows.ndim > 1 and rows.nbytes <= _MOST_SHARED:  # The usual answer.
                return [*rows.copy()]
        columns = self.columns(values, lengths, must_copy=must_copy)
        if self._is_lone:
            return columns[0]
        return [self._one.tree.rebuild(list(row)) for row in zip(*columns, strict=True)]


_copy = np.ndarray.copy


def _cannot_split(result: Result, at: int, rows: int, found: str) -> ValueError:
    return ValueError(
        f"{BATCHER}: for a batch of {rows}, the result{result.paths[at]} {found}, so it cannot be "
        "split between requests; its first axis must be the batch's."
    )


def _shape_of(item: Any) -> tuple[int, ...]:
    """Of what a list has for one row."""
    return (len(item),) if type(item) is list else item.shape if type(item) is np.ndarray else ()


def _cut(row: Any, axes: list[int], length: int) -> Any:
    if type(row) is np.ndarray and axes != [0]:
        return row[tuple(slice(length if axis in axes else None) for axis in range(row.ndim))]
    return row[:length] if _shape_of(row) else row  # A list may have None for a row.
