"""How a copy between two layouts travels: the engine's steps for it.

Rows that lie apart on the device can cross the link in three ways:

- as a 2D copy, which is slow for narrow rows;
- with their padding, which the copy threads add or drop, at the price of staging and of the
  padding's share of the link;
- tight, with a 2D copy on the device before or after, which needs scratch memory and free SMs.
"""

import enum
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._array import DeviceArray
from ._edges import OVERWRITE
from ._engine import COPY, DOWNLOAD, UPLOAD, ZERO, Segment, Step, address, flat_address
from ._hazards import Access
from ._index import Index, Rows
from ._layout import new_layout
from ._memory.device import DevicePool
from ._memory.pinned import PinnedPool
from ._op import KERNEL
from ._plan import Plan, Side, along_rows, plan_copy, plan_swap
from ._scheduler import Scheduler
from ._tuning import KiB

_SMALL = 256 * KiB  # Below this, a second step costs more than a slow copy.
# From these, a 2D copy across the link is about as fast as a flat one.
_WIDE_ROW_UP, _WIDE_ROW_DOWN = 2 * KiB, 16 * KiB
_FAIR_ROW = 512  # From here, it reads gappy host rows as fast as the copy threads do.
_NARROW_ROW = 128  # Below this, it is slower than staging.
_FAIR_BLOCK = 32 * KiB  # From here, a copy of its own costs a block little.
_MOST_PADDING = 1.34  # Pitch over row bytes, up to which the padding may cross the link.
_MOST_SMALL_COPIES = 1024


class Crossing(enum.Enum):
    AS_2D = enum.auto()
    WITH_PADDING = enum.auto()
    TIGHT = enum.auto()


@dataclass
class Route:
    """The work of one operation, which may copy many arrays, in the order of these fields."""

    zero: list[Segment] = field(default_factory=list)
    within: list[Segment] = field(default_factory=list)
    down: list[Segment] = field(default_factory=list)
    up: list[Segment] = field(default_factory=list)
    accesses: list[Access] = field(default_factory=list)
    keep: list[object] = field(default_factory=list)  # Until the operation is done.
    scratch: list[DeviceArray] = field(default_factory=list)  # Until it is submitted.

    def zero_padding(self, array: DeviceArray) -> None:
        if array._layout.padded:
            self.zero.append((array._ptr, 0, array._layout.span))

    def steps(self) -> list[Step]:
        kinds = (ZERO, COPY, DOWNLOAD, UPLOAD)
        stages = (self.zero, self.within, self.down, self.up)
        return [(kind, segments) for kind, segments in zip(kinds, stages, strict=True) if segments]


class Router:
    def __init__(
        self, scheduler: Scheduler, pool: DevicePool, pinned: PinnedPool, slot_bytes: int
    ) -> None:
        self._scheduler = scheduler
        self._pool = pool
        self._pinned = pinned
        self._slot_bytes = slot_bytes

    def across(
        self, route: Route, device: DeviceArray, host: NDArray[Any], *, up: bool, new: bool = False
    ) -> None:
        """Add a copy to or from the host. If the device array is `new`, zero its padding."""
        layout, link = device._layout, route.up if up else route.down
        if not layout.nbytes:
            return
        if layout.is_flat and host.dtype is layout.dtype and (flat := flat_address(host)):
            link.append((device._ptr, flat, layout.nbytes, 0 if up else _unused_tail(device)))
            return
        period, words = self._plan_swap(host)
        plan = _plan_across(device, host)
        crossing = self._choose(device, plan, period, self._pinned.holds(address(host)), up, new)
        if crossing is Crossing.WITH_PADDING:
            padding = (layout.row_bytes, layout.pitch)
            link.append((device._ptr, plan.other, layout.span, 0, False, *padding, period, words))
            return
        if new:
            route.zero_padding(device)
        scratch = self._scratch(route, layout.nbytes) if crossing is Crossing.TIGHT else None
        if scratch is None:
            direct = not words and _suits_cuda(plan.other, plan.device.run)
            link.append((plan.device, plan.other, layout.nbytes, 0, direct, 0, 0, period, words))
        else:
            direct = not words and _suits_cuda(plan.other, layout.nbytes)
            link.append(
                (scratch, plan.other, layout.nbytes, 0, direct, 0, 0, period, words, plan.device)
            )

    def indexed_across(
        self,
        route: Route,
        device: DeviceArray,
        host: NDArray[Any],
        index: Index,
        *,
        up: bool,
        new: bool = False,
    ) -> None:
        device_rows, host_rows = (index.out, index.src) if up else (index.src, index.out)
        sides = (device._ptr, device.strides, device_rows), (address(host), host.strides, host_rows)
        if planned := _plan_rows(route, device, index, *sides, other_is_host=True, new=new):
            row, (device_side, host_side, nbytes) = planned
            period, words = self._plan_swap(host)
            # Rows that are scattered only on the host are quicker to gather than to copy singly.
            is_fair = device_rows is not None or nbytes // index.count >= _FAIR_BLOCK
            direct = is_fair and not words and _suits_cuda(row.other, row.device.run)
            segment = (device_side, host_side, nbytes, 0, direct, 0, 0, period, words)
            (route.up if up else route.down).append(segment)

    def indexed_within(
        self, route: Route, src: DeviceArray, out: DeviceArray, index: Index, *, new: bool
    ) -> None:
        sides = (out._ptr, out.strides, index.out), (src._ptr, src.strides, index.src)
        if planned := _plan_rows(route, out, index, *sides, other_is_host=False, new=new):
            route.within.append(planned[1])

    def _plan_swap(self, host: NDArray[Any]) -> tuple[int, list[tuple[int, int]]]:
        period, words = plan_swap(host.dtype)
        if period > self._slot_bytes:
            raise ValueError(
                f"items of {period:,} bytes are too large to byte-swap on the way; convert the "
                'array with astype(array.dtype.newbyteorder("=")).'
            )
        return period, words

    def _choose(
        self, device: DeviceArray, plan: Plan, period: int, is_pinned: bool, up: bool, new: bool
    ) -> Crossing:
        layout, width = device._layout, plan.device.run
        is_small = layout.span < _SMALL
        may_carry_padding = (
            layout.padded
            and layout.pitch <= self._slot_bytes
            and layout.pitch % period == 0
            and (is_small or layout.pitch <= _MOST_PADDING * layout.row_bytes)
        )
        if may_carry_padding and (is_small or not is_pinned):
            return Crossing.WITH_PADDING
        if is_small or not plan.device.axes or width >= (_WIDE_ROW_UP if up else _WIDE_ROW_DOWN):
            return Crossing.AS_2D
        if plan.copies == 1 and not self._may_wait_for_sms(device):
            return Crossing.TIGHT
        if may_carry_padding and (new or width < _NARROW_ROW):
            return Crossing.WITH_PADDING
        return Crossing.AS_2D

    def _may_wait_for_sms(self, device: DeviceArray) -> bool:
        """Whether kernels are in flight, besides one that the copy must follow anyway."""
        writer = self._scheduler.ops.get(device._live_block("A copy").writer)
        return self._scheduler.in_flight[KERNEL] > (writer is not None and writer._kind == KERNEL)

    def _scratch(self, route: Route, nbytes: int) -> int | None:
        scratch = self._pool.try_new_array(new_layout(nbytes, np.uint8), reclaim=False)
        if scratch is None:
            return None
        route.accesses.append((scratch._live_block("A copy"), None, OVERWRITE))
        route.scratch.append(scratch)
        return scratch._ptr

    def within(self, route: Route, src: DeviceArray, out: DeviceArray, *, new: bool) -> None:
        """Add a copy on the device. If `out` is `new`, zero its padding."""
        if not src.nbytes:
            return
        plan = _plan_within(out, src)
        if plan.copies > _MOST_SMALL_COPIES and src.nbytes // plan.copies < 4 * KiB:
            # CUDA cannot reverse or transpose; the copy threads can, far faster than item by item.
            host = np.empty(src.shape, src.dtype)
            route.keep.append(host)
            self.across(route, src, host, up=False)
            self.across(route, out, host, up=True, new=new)
            return
        if new:
            route.zero_padding(out)
        route.within.append((plan.device, plan.other, src.nbytes))


def _unused_tail(array: DeviceArray) -> int:
    """The rest of its block, which lets a download of neighbouring arrays go as one copy."""
    layout = array._layout
    fills_own_block = array._region is None and array._live_block("A copy").size
    return layout.block_bytes - layout.nbytes if fills_own_block and not layout.alignment else 0


def _plan_rows(
    route: Route,
    device: DeviceArray,
    index: Index,
    *sides: tuple[int, tuple[int, ...], Rows | None],
    other_is_host: bool,
    new: bool,
) -> tuple[Plan, Segment] | None:
    """The plan for one row, and the segment for all; None if there is nothing to move."""
    shape, itemsize = device.shape[1:], device.dtype.itemsize
    nbytes = index.count * math.prod(shape) * itemsize
    if not nbytes:
        return None
    route.keep.append(index)
    if new:
        route.zero_padding(device)
    inner = [(start, strides[1:]) for start, strides, _ in sides]
    row = plan_copy(shape, itemsize, inner[0], inner[1], other_is_host=other_is_host)
    whole = (
        along_rows(side, index.count, strides[0], address(rows.positions) if rows else 0)
        for side, (_, strides, rows) in zip(row[:2], sides, strict=True)
    )
    return row, (*whole, nbytes)


def _plan_across(device: DeviceArray, host: NDArray[Any]) -> Plan:
    sides = (device._ptr, device.strides), (address(host), host.strides)
    return plan_copy(device.shape, device.dtype.itemsize, *sides, other_is_host=True)


def _plan_within(out: DeviceArray, src: DeviceArray) -> Plan:
    sides = (out._ptr, out.strides), (src._ptr, src.strides)
    return plan_copy(src.shape, src.dtype.itemsize, *sides, other_is_host=False)


def _suits_cuda(host: Side, device_run: int) -> bool:
    """Whether CUDA can read this host layout itself, about as fast as it would a staging slot."""
    if not host.axes or host.run >= _SMALL:
        return True
    rows, pitch = host.axes[0]
    return (
        host.run >= min(device_run, _FAIR_ROW) and pitch >= host.run and rows * host.run >= _SMALL
    )
