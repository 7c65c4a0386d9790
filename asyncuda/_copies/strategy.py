"""Chooses how an array travels. It touches no memory, so each choice can be cached.

Rows that lie apart on the device can cross the link in three ways:

- as a 2D copy, which is slow for narrow rows: those of 12 bytes cross at 3 to 7 GB/s;
- with their padding, which the copy threads add or drop, at the price of staging and of the
  padding's share of the link;
- tight, with a 2D copy on the device before or after, which needs scratch memory and free SMs.

What is permuted, reversed, indexed or finely strided goes by a built-in kernel instead, since the
copy threads reverse an image's channels at 1 GB/s. Such a plan also has a way without it, which the
engine takes if the GPU is full.
"""

import enum
import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._arrays.layout import Layout, new_layout
from .._engine.steps import Staging, Words
from .._util import KiB, memoized
from .axis_order import AxisOrder, Side, along_rows, order_axes, order_by_first, plan_swap

_SMALL = 256 * KiB  # Below this, a second step costs more than a slow copy.
# With rows this wide, a 2D copy across the link is about as fast as a flat one.
_WIDE_ROW_UP, _WIDE_ROW_DOWN = 2 * KiB, 16 * KiB
_FAIR_ROW = 512  # From this width, CUDA gathers host rows as fast as the copy threads do.
_NARROW_ROW = 128  # Below this width, a 2D copy is slower than staging.
_MOST_PADDING = 1.34  # Padding may cross the link if pitch / row bytes is at most this.
# A kernel costs about as much as this many driver calls, or runs on a copy thread.
_FEW_COPIES, _FEW_RUNS = 12, 16_384
_FAIR_COPY = 512 * KiB  # The link carries this much in the time that a few driver calls take.
_FAIR_BLOCK = 128 * KiB  # The same for indexed rows, which share a call.
_FAIR_STAGED_BLOCK = 32 * KiB  # Pinned rows this big are not worth gathering.
_FEW_ROWS = 32


class Strategy(enum.Enum):
    AS_2D = enum.auto()
    WITH_PADDING = enum.auto()
    TIGHT = enum.auto()
    BY_KERNEL = enum.auto()


class CopyPlan(NamedTuple):
    """A segment for the engine, with its addresses counted from the arrays' first elements."""

    device: Side
    other: Side  # The host's side, or the source on the device.
    nbytes: int  # The bytes that cross the link, including any padding.
    staging: Staging | None
    carries_padding: bool = False
    scratch: Layout | None = None  # If set, it crosses tight, to or from such an array.
    by_kernel: tuple[Side, Side] | None = None  # Both sides again, in the order that suits it.


class Picked(NamedTuple):
    """How many rows `index=` moves, and on which sides it gives their positions."""

    rows: int
    on_device: bool
    on_other: bool

    def along(self, row: tuple[Side, Side], strides: tuple[int, int]) -> tuple[Side, Side]:
        return (
            along_rows(row[0], self.rows, strides[0], self.on_device),
            along_rows(row[1], self.rows, strides[1], self.on_other),
        )


@memoized
def choose_plan(
    host_dtype: np.dtype[Any],
    layout: Layout,
    host_strides: tuple[int, ...],
    slot_bytes: int,
    up: bool,
    is_new: bool,
    is_pinned: bool,
    may_use_scratch: bool,
    has_kernels: bool,
) -> CopyPlan:
    period, words = checked_swap(host_dtype, slot_bytes)
    shape, itemsize = layout.shape, layout.dtype.itemsize
    order = order_axes(shape, itemsize, layout.strides, host_strides, other_is_host=True)
    can_stage_rows = layout.padded and layout.pitch <= slot_bytes and layout.pitch % period == 0
    by_kernel = order_by_first(shape, itemsize, host_strides, layout.strides)[::-1]
    if has_kernels and _needs_kernel(layout, order, by_kernel[1], up):
        strategy = Strategy.BY_KERNEL
    else:
        strategy = _choose_strategy(
            layout, order, can_stage_rows, up, is_new, is_pinned, may_use_scratch
        )
    if strategy is Strategy.WITH_PADDING:
        padded = Staging(False, period, words, layout.row_bytes, layout.pitch)
        return CopyPlan(
            Side(0, layout.span), order.other, layout.span, padded, carries_padding=True
        )
    scratch = new_layout(layout.nbytes, np.uint8) if strategy is Strategy.TIGHT else None
    direct = not words and suits_cuda(order.other, layout.nbytes if scratch else order.device.run)
    staging = Staging(direct, period, words)
    plan = CopyPlan(order.device, order.other, layout.nbytes, staging, scratch=scratch)
    return plan._replace(by_kernel=by_kernel) if strategy is Strategy.BY_KERNEL else plan


def _needs_kernel(layout: Layout, order: AxisOrder, host_in_order: Side, up: bool) -> bool:
    nbytes, device = layout.nbytes, order.device
    is_narrow = device.axes and device.run < (_WIDE_ROW_UP if up else _WIDE_ROW_DOWN)
    return bool(
        _is_shuffled(order.other, host_in_order, nbytes)
        or order.copies > _FEW_COPIES + nbytes // _FAIR_COPY
        or (
            is_narrow
            and not layout.padded
            and (nbytes >= _SMALL or nbytes > _FEW_RUNS * device.run)
        )
    )


def _is_shuffled(host: Side, host_in_order: Side, nbytes: int) -> bool:
    """Whether the copy threads would take many short runs, and not as they lie in memory."""
    if (
        host.run >= _WIDE_ROW_UP
        or nbytes <= _FEW_RUNS * host.run
        or host[1:3] == host_in_order[1:3]
    ):
        return False
    if host.run < host_in_order.run:
        return True
    (count, stride), (_, nearest) = host.axes[0], host_in_order.axes[0]
    return abs(stride) != nearest or count * host.run < _WIDE_ROW_UP


@memoized
def choose_rows_plan(
    host_dtype: np.dtype[Any],
    layout: Layout,
    host_strides: tuple[int, ...],
    rows: Picked,
    slot_bytes: int,
    is_pinned: bool,
    has_kernels: bool,
) -> CopyPlan:
    """For `index=` across the link."""
    period, words = checked_swap(host_dtype, slot_bytes)
    inner = layout.shape[1:], layout.dtype.itemsize
    row = order_axes(*inner, layout.strides[1:], host_strides[1:], other_is_host=True)
    in_order = order_by_first(*inner, host_strides[1:], layout.strides[1:])[::-1]
    row_bytes = math.prod(inner[0]) * inner[1]
    # Rows that are scattered only on the host are quicker to gather than to copy singly.
    is_fair = rows.on_device or row_bytes >= _FAIR_STAGED_BLOCK
    staging = Staging(
        is_fair and not words and suits_cuda(row.other, row.device.run), period, words
    )
    may_gather = not (rows.on_device or is_pinned)
    needs_kernel = has_kernels and _rows_need_kernel(
        row, in_order[1], rows.rows, row_bytes, may_gather
    )
    strides = layout.strides[0], host_strides[0]
    by_kernel = rows.along(in_order, strides) if needs_kernel else None
    return CopyPlan(
        *rows.along(row[:2], strides), rows.rows * row_bytes, staging, by_kernel=by_kernel
    )


def _rows_need_kernel(
    row: AxisOrder, host_in_order: Side, count: int, row_bytes: int, may_gather: bool
) -> bool:
    is_fine = count * row.copies >= _FEW_ROWS and row_bytes < _FAIR_BLOCK * row.copies
    is_narrow = row.device.axes and count * row_bytes > _FEW_RUNS * row.device.run
    return bool(
        (is_fine and (row.copies > 1 or not may_gather))
        or is_narrow
        or _is_shuffled(row.other, host_in_order, count * row_bytes)
    )


@lru_cache(maxsize=4096)
def choose_plan_within(
    out: Layout, src: Layout, rows: Picked | None, has_kernels: bool
) -> CopyPlan:
    """For a copy on the device."""
    first = 0 if rows is None else 1
    inner = out.shape[first:], out.dtype.itemsize, out.strides[first:], src.strides[first:]
    order, by_kernel = order_axes(*inner, other_is_host=False), order_by_first(*inner)
    sides, count = order[:2], 1
    if rows is not None:
        strides, count = (out.strides[0], src.strides[0]), rows.rows
        sides, by_kernel = rows.along(sides, strides), rows.along(by_kernel, strides)
    needs_kernel = has_kernels and _within_needs_kernel(order, count, out.padded or src.padded)
    nbytes = count * math.prod(inner[0]) * inner[1]
    return CopyPlan(*sides, nbytes, None, by_kernel=by_kernel if needs_kernel else None)


def _within_needs_kernel(order: AxisOrder, count: int, is_padded: bool) -> bool:
    """Pad and depad stay one 2D copy."""
    has_gaps = (order.device.axes or order.other.axes) and not is_padded
    is_narrow = has_gaps and min(order.device.run, order.other.run) < _FAIR_ROW
    return bool(is_narrow) or count * order.copies > (1 if count == 1 else _FEW_COPIES)


def _choose_strategy(
    layout: Layout,
    order: AxisOrder,
    can_stage_rows: bool,
    up: bool,
    is_new: bool,
    is_pinned: bool,
    may_use_scratch: bool,
) -> Strategy:
    width, is_small = order.device.run, layout.span < _SMALL
    may_carry_padding = can_stage_rows and (
        is_small or layout.pitch <= _MOST_PADDING * layout.row_bytes
    )
    if may_carry_padding and (is_small or not is_pinned):
        return Strategy.WITH_PADDING
    if is_small or not order.device.axes or width >= (_WIDE_ROW_UP if up else _WIDE_ROW_DOWN):
        return Strategy.AS_2D
    if order.copies == 1 and may_use_scratch:
        return Strategy.TIGHT
    if may_carry_padding and (is_new or width < _NARROW_ROW):
        return Strategy.WITH_PADDING
    return Strategy.AS_2D


def checked_swap(dtype: np.dtype[Any], slot_bytes: int) -> tuple[int, list[Words]]:
    period, words = plan_swap(dtype)
    if period > slot_bytes:
        raise ValueError(
            f"items of {period:,} bytes are too large to byte-swap on the way; convert the "
            'array with astype(array.dtype.newbyteorder("=")).'
        )
    return period, words


def suits_cuda(host: Side, device_run: int) -> bool:
    """Whether CUDA can read this host layout itself, about as fast as it would a staging slot."""
    if not host.axes or host.run >= _SMALL:
        return True
    rows, pitch = host.axes[0]
    return (
        host.run >= min(device_run, _FAIR_ROW) and pitch >= host.run and rows * host.run >= _SMALL
    )
