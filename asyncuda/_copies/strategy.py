"""Chooses how an array crosses the link. It touches no memory, so each choice can be cached.

Rows that lie apart on the device can cross in three ways:

- as a 2D copy, which is slow for narrow rows;
- with their padding, which the copy threads add or drop, at the price of staging and of the
  padding's share of the link;
- tight, with a 2D copy on the device before or after, which needs scratch memory and free SMs.
"""

import enum
from typing import Any, NamedTuple

import numpy as np

from .._engine.steps import Staging, Words
from .._layout.layout import Layout, new_layout
from .._util.memo import memoized
from .._util.units import KiB
from .axis_order import AxisOrder, Side, order_axes, plan_swap

_SMALL = 256 * KiB  # Below this, a second step costs more than a slow copy.
# With rows this wide, a 2D copy across the link is about as fast as a flat one.
_WIDE_ROW_UP, _WIDE_ROW_DOWN = 2 * KiB, 16 * KiB
_FAIR_ROW = 512  # From this width, CUDA gathers host rows as fast as the copy threads do.
_NARROW_ROW = 128  # Below this width, a 2D copy is slower than staging.
_MOST_PADDING = 1.34  # Padding may cross the link if pitch / row bytes is at most this.


class Strategy(enum.Enum):
    AS_2D = enum.auto()
    WITH_PADDING = enum.auto()
    TIGHT = enum.auto()


class CopyPlan(NamedTuple):
    """A segment for the engine, with its addresses counted from the arrays' first elements."""

    device: Side
    host: Side
    nbytes: int  # The bytes that cross the link, including any padding.
    staging: Staging
    carries_padding: bool = False
    scratch: Layout | None = None  # If set, it crosses tight, to or from such an array.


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
) -> CopyPlan:
    period, words = checked_swap(host_dtype, slot_bytes)
    sides = (0, layout.strides), (0, host_strides)
    order = order_axes(layout.shape, layout.dtype.itemsize, *sides, other_is_host=True)
    can_stage_rows = layout.padded and layout.pitch <= slot_bytes and layout.pitch % period == 0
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
    return CopyPlan(order.device, order.other, layout.nbytes, staging, scratch=scratch)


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
