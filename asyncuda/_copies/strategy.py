"""Chooses how an array travels. It touches no memory, so each choice can be cached.

Rows that lie apart on the device can cross the link in three ways:

- as a 2D copy, which is slow for narrow rows;
- with their padding, which the copy threads add or drop, at the price of staging and of the
  padding's share of the link;
- tight, with a 2D copy on the device before or after, which needs scratch memory and free SMs.

What is permuted, reversed, indexed or finely strided goes by a built-in kernel instead. Such a plan
also has a way without it, which the engine takes if the GPU is full.
"""

import enum
from typing import Any, NamedTuple

import numpy as np

from .._engine.steps import Staging, Words
from .._layout.layout import Layout, new_layout
from .._util.memo import memoized
from .._util.units import KiB
from .axis_order import AxisOrder, Side, order_axes, order_by_first, plan_swap

_SMALL = 256 * KiB  # Below this, a second step costs more than a slow copy.
# With rows this wide, a 2D copy across the link is about as fast as a flat one.
_WIDE_ROW_UP, _WIDE_ROW_DOWN = 2 * KiB, 16 * KiB
_FAIR_ROW = 512  # From this width, CUDA gathers host rows as fast as the copy threads do.
_NARROW_ROW = 128  # Below this width, a 2D copy is slower than staging.
_MOST_PADDING = 1.34  # Padding may cross the link if pitch / row bytes is at most this.
# A kernel costs about as much as this many driver calls, or runs on a copy thread.
_FEW_COPIES, _FEW_RUNS = 12, 16_384
_FAIR_COPY = 512 * KiB  # The link carries this much in the time that a few driver calls take.
_FAIR_BLOCK = 64 * KiB  # The same for indexed rows, which share a call.
_FEW_ROWS = 32


class Strategy(enum.Enum):
    AS_2D = enum.auto()
    WITH_PADDING = enum.auto()
    TIGHT = enum.auto()
    BY_KERNEL = enum.auto()


class CopyPlan(NamedTuple):
    """A segment for the engine, with its addresses counted from the arrays' first elements."""

    device: Side
    host: Side
    nbytes: int  # The bytes that cross the link, including any padding.
    staging: Staging
    carries_padding: bool = False
    scratch: Layout | None = None  # If set, it crosses tight, to or from such an array.
    by_kernel: tuple[Side, Side] | None = None  # The device's side and the host's, in its order.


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
    sides = (0, layout.strides), (0, host_strides)
    order = order_axes(layout.shape, layout.dtype.itemsize, *sides, other_is_host=True)
    can_stage_rows = layout.padded and layout.pitch <= slot_bytes and layout.pitch % period == 0
    by_kernel = order_by_first(layout.shape, layout.dtype.itemsize, host_strides, layout.strides)[
        ::-1
    ]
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
    is_in_order = host[1:3] == host_in_order[1:3]
    return not is_in_order and host.run < _WIDE_ROW_UP and nbytes > _FEW_RUNS * host.run


def rows_need_kernel(
    row: AxisOrder, host_in_order: Side, count: int, row_bytes: int, *, may_gather: bool
) -> bool:
    """For `index=` across the link. With `may_gather`, the copy threads gather or scatter them."""
    copies = count * row.copies
    is_fine = copies >= _FEW_ROWS and row_bytes < _FAIR_BLOCK * row.copies
    is_narrow = row.device.axes and count * row_bytes > _FEW_RUNS * row.device.run
    return bool(
        (is_fine and (row.copies > 1 or not may_gather))
        or is_narrow
        or _is_shuffled(row.other, host_in_order, count * row_bytes)
    )


def within_needs_kernel(order: AxisOrder, count: int, is_padded: bool) -> bool:
    """For `count` copies of this order on the device. Pad and depad stay one 2D copy."""
    is_narrow = (order.device.axes or order.other.axes) and not is_padded
    is_narrow = is_narrow and min(order.device.run, order.other.run) < _FAIR_ROW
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
