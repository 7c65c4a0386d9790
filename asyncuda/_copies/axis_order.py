"""Turns two layouts into the fewest copies. It touches no memory and calls no driver.

The engine walks each side as a stream of bytes, and issues one 2D copy for every stretch in which
both sides have evenly spaced rows. So planning is choosing the order of the axes: the contiguous
ones first, then the longest evenly spaced stretch, which becomes the rows of each copy.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._engine.steps import Strided, Words

MAX_PITCH = 2**31 - 1


class Side(NamedTuple):
    """Runs of `run` bytes along `axes`: (count, stride), innermost first."""

    address: int
    run: int
    axes: tuple[tuple[int, int], ...] = ()
    is_indexed: bool = False  # Whether positions pick the runs along the outermost axis.

    def moved(self, by: int, positions: int = 0) -> Strided:
        """This side for the engine, `by` bytes further on. `positions` is their address."""
        address, run, axes, _ = self
        return address + by, run, axes, positions


class AxisOrder(NamedTuple):
    device: Side
    other: Side
    copies: int


class _Axis(NamedTuple):
    length: int
    device: int  # The stride on each side.
    other: int


def order_axes(
    shape: tuple[int, ...],
    itemsize: int,
    device_strides: tuple[int, ...],
    other_strides: tuple[int, ...],
    *,
    other_is_host: bool,
) -> AxisOrder:
    """Addresses are from the first items. Staging rearranges a host side, so it sets no limits."""
    device_address, other_address, axes = _ascending(shape, device_strides, other_strides)

    def continues(axis: _Axis, inner: _Axis) -> bool:
        return axis.device == inner.length * inner.device and (
            other_is_host or axis.other == inner.length * inner.other
        )

    stretches = [[_Axis(itemsize, 1, 1)]]
    for axis in axes:
        if continues(axis, stretches[-1][-1]):
            stretches[-1].append(axis)
        else:
            stretches.append([axis])
    run, *outer = stretches
    width = _length(run)

    def rows_in(stretch: list[_Axis]) -> int:
        pitches = stretch[0][1:2] if other_is_host else stretch[0][1:]
        return _length(stretch) if all(width <= pitch <= MAX_PITCH for pitch in pitches) else 1

    copies = math.prod(map(_length, outer))
    if outer:
        rows = max(outer, key=rows_in)
        copies //= rows_in(rows)
        outer = [rows, *(stretch for stretch in outer if stretch is not rows)]
    ordered = [axis for stretch in (run[1:], *outer) for axis in stretch]
    return AxisOrder(
        _side(device_address, itemsize, [(axis.length, axis.device) for axis in ordered]),
        _side(other_address, itemsize, [(axis.length, axis.other) for axis in ordered]),
        copies,
    )


def order_by_first(
    shape: tuple[int, ...], itemsize: int, first: tuple[int, ...], second: tuple[int, ...]
) -> tuple[Side, Side]:
    """Both sides, given their strides, in the order in which the first lies in memory."""
    first_address, second_address, axes = _ascending(shape, first, second)
    axes.sort(key=lambda axis: not axis.device)  # A broadcast repeats whole runs, not items.
    return (
        _side(first_address, itemsize, [(axis.length, axis.device) for axis in axes]),
        _side(second_address, itemsize, [(axis.length, axis.other) for axis in axes]),
    )


def _ascending(
    shape: tuple[int, ...], leading: tuple[int, ...], following: tuple[int, ...]
) -> tuple[int, int, list[_Axis]]:
    """Where each side starts, and the axes, such that the leading side's addresses only go up."""
    leading_address = following_address = 0
    axes = []
    for length, forward, alongside in zip(shape, leading, following, strict=True):
        if length > 1:
            if forward < 0:  # CUDA takes no negative pitch, and either direction will do.
                leading_address += (length - 1) * forward
                following_address += (length - 1) * alongside
                forward, alongside = -forward, -alongside
            axes.append(_Axis(length, forward, alongside))
    return leading_address, following_address, sorted(axes, key=lambda axis: axis.device)


def along_rows(side: Side, count: int, stride: int, is_indexed: bool) -> Side:
    """Repeat a side along one more axis."""
    if is_indexed:
        return Side(side.address, side.run, (*side.axes, (count, stride)), True)
    return _side(side.address, side.run, [*side.axes, (count, stride)])


def _length(stretch: list[_Axis]) -> int:
    return math.prod(axis.length for axis in stretch)


def _side(address: int, run: int, axes: list[tuple[int, int]]) -> Side:
    merged: list[tuple[int, int]] = []
    for count, stride in axes:
        if not merged and stride == run:
            run *= count
        elif merged and stride == math.prod(merged[-1]):
            merged[-1] = (merged[-1][0] * count, merged[-1][1])
        else:
            merged.append((count, stride))
    return Side(address, run, tuple(merged))


def plan_swap(dtype: np.dtype[Any]) -> tuple[int, list[Words]]:
    """A period in bytes, and the words in it that are not in native order."""
    if dtype.isnative and dtype.fields is None:
        return 1, []
    words = sorted(set(_foreign_words(dtype, 0)))
    if words and dtype.fields is None:
        return words[0].size, [words[0]._replace(repeats=1)]
    if any(a.offset + (a.repeats - 1) * a.stride >= b.offset for a, b in pairwise(words)):
        words = _without_repeats(words)
    return dtype.itemsize if words else 1, words


def _foreign_words(dtype: np.dtype[Any], offset: int) -> list[Words]:
    if dtype.fields is not None:
        fields = dtype.fields.values()
        return [word for field in fields for word in _foreign_words(field[0], offset + field[1])]
    if dtype.subdtype is not None:
        count, step = math.prod(dtype.shape), dtype.base.itemsize
        inner = _foreign_words(dtype.base, offset) if count else []
        return [each for words in inner for each in _repeated(words, count, step)]
    if dtype.isnative:
        return []
    size = {"c": dtype.itemsize // 2, "U": 4}.get(dtype.kind, dtype.itemsize)
    return [Words(offset, size, dtype.itemsize // size, size)]


def _repeated(words: Words, count: int, step: int) -> list[Words]:
    offset, size, repeats, stride = words
    if repeats * stride == step:
        return [Words(offset, size, repeats * count, stride)]
    if repeats < count:
        return [Words(offset + at * stride, size, count, step) for at in range(repeats)]
    return [Words(offset + at * step, size, repeats, stride) for at in range(count)]


def _without_repeats(words: list[Words]) -> list[Words]:
    """Fields of a union may share a word, which must be reversed only once."""
    offsets = np.concatenate([at + np.arange(count) * stride for at, _, count, stride in words])
    if np.bincount(offsets).max() == 1:
        return words
    singles = {
        Words(at + number * stride, size, 1, size)
        for at, size, count, stride in words
        for number in range(count)
    }
    return sorted(singles)
