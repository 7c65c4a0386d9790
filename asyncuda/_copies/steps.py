"""How a copy between two layouts travels: the engine's steps for it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays.array import DeviceArray
from .._engine import address, flat_address
from .._engine.steps import (
    APART,
    COPY,
    DOWNLOAD,
    UPLOAD,
    ZERO,
    Segment,
    Staging,
    Step,
    copy_step,
    segment,
    zeros,
)
from .._memory.device_pool import DevicePool
from .._memory.pinned_pool import PinnedPool
from .._ordering.block import Access
from .._ordering.dependencies import OVERWRITE
from .._scheduler.op import KERNEL
from .._scheduler.scheduler import Scheduler
from .._util.units import KiB
from .axis_order import AxisOrder, Side, along_rows, order_axes
from .row_index import Index, Rows
from .strategy import checked_swap, choose_plan, suits_cuda

_FAIR_BLOCK = 32 * KiB  # Rows this big lose little by being copied one at a time.
_MOST_SMALL_COPIES = 1024


class CopySteps:
    """The work of one operation, which may copy many arrays."""

    __slots__ = ("accesses", "down", "first_up", "keep", "scratch", "up", "within", "zero")

    def __init__(self) -> None:
        self.zero: list[Segment] = []
        self.first_up: list[Segment] = []  # Host arrays on their way to other host arrays.
        self.within: list[Segment] = []
        self.down: list[Segment] = []
        self.up: list[Segment] = []
        self.accesses: list[Access] = []
        self.keep: list[object] = []  # Until the operation is done.
        self.scratch: list[DeviceArray] = []  # Until it is submitted.

    def zero_padding(self, array: DeviceArray) -> None:
        if array._layout.padded:
            self.zero.append(zeros(array._ptr, array._layout.span))

    def in_order(self) -> list[Step]:
        in_order = (
            (ZERO, self.zero),
            (UPLOAD, self.first_up),
            (COPY, self.within),
            (DOWNLOAD, self.down),
            (UPLOAD, self.up),
        )
        return [copy_step(kind, segments) for kind, segments in in_order if segments]


class StepPlanner:
    def __init__(
        self, scheduler: Scheduler, pool: DevicePool, pinned: PinnedPool, slot_bytes: int
    ) -> None:
        self._scheduler = scheduler
        self._pool = pool
        self._pinned = pinned
        self._slot_bytes = slot_bytes

    def across(
        self,
        steps: CopySteps,
        device: DeviceArray,
        host: NDArray[Any],
        *,
        up: bool,
        new: bool = False,
    ) -> None:
        """Add a copy to or from the host. If the device array is `new`, zero its padding."""
        layout, link = device._layout, steps.up if up else steps.down
        if not layout.nbytes:
            return
        if layout.is_flat and host.dtype is layout.dtype and (flat := flat_address(host)):
            link.append(segment(device._ptr, flat, layout.nbytes, _slack(device, up)))
            return
        start = address(host)
        case = (host.dtype, layout, host.strides, self._slot_bytes, up, new)
        is_pinned, scratch = self._pinned.holds(start), None
        chosen = choose_plan(*case, is_pinned, not self._may_wait_for_sms(device))
        if chosen.scratch is not None:
            scratch = self._pool.try_new_array(chosen.scratch, reclaim=False)
            if scratch is None:
                chosen = choose_plan(*case, is_pinned, False)
        if new and not chosen.carries_padding:
            steps.zero_padding(device)
        device_side, host_side = chosen.device.moved(device._ptr), chosen.host.moved(start)
        if scratch is None:
            link.append(segment(device_side, host_side, chosen.nbytes, APART, chosen.staging))
        else:
            steps.accesses.append((scratch._live_block("A copy"), None, OVERWRITE))
            steps.scratch.append(scratch)
            link.append(
                segment(scratch._ptr, host_side, chosen.nbytes, APART, chosen.staging, device_side)
            )

    def indexed_across(
        self,
        steps: CopySteps,
        device: DeviceArray,
        host: NDArray[Any],
        index: Index,
        *,
        up: bool,
        new: bool = False,
    ) -> None:
        device_rows, host_rows = (index.out, index.src) if up else (index.src, index.out)
        sides = (device._ptr, device.strides, device_rows), (address(host), host.strides, host_rows)
        if planned := _plan_rows(steps, device, index, *sides, other_is_host=True, new=new):
            row, device_side, host_side, nbytes = planned
            period, words = checked_swap(host.dtype, self._slot_bytes)
            # Rows that are scattered only on the host are quicker to gather than to copy singly.
            is_fair = device_rows is not None or nbytes // index.count >= _FAIR_BLOCK
            direct = is_fair and not words and suits_cuda(row.other, row.device.run)
            rows = segment(device_side, host_side, nbytes, APART, Staging(direct, period, words))
            (steps.up if up else steps.down).append(rows)

    def indexed_within(
        self, steps: CopySteps, src: DeviceArray, out: DeviceArray, index: Index, *, new: bool
    ) -> None:
        sides = (out._ptr, out.strides, index.out), (src._ptr, src.strides, index.src)
        if planned := _plan_rows(steps, out, index, *sides, other_is_host=False, new=new):
            steps.within.append(segment(*planned[1:]))

    def _may_wait_for_sms(self, device: DeviceArray) -> bool:
        """Whether kernels are in flight, besides one that the copy must follow anyway."""
        kernels = self._scheduler.in_flight[KERNEL]
        if kernels != 1:
            return kernels > 1
        writer = self._scheduler.ops.get(device._live_block("A copy").writer)
        return writer is None or writer._kind != KERNEL

    def within(self, steps: CopySteps, src: DeviceArray, out: DeviceArray, *, new: bool) -> None:
        """Add a copy on the device. If `out` is `new`, zero its padding."""
        if not src.nbytes:
            return
        plan = _plan_within(out, src)
        if plan.copies > _MOST_SMALL_COPIES and src.nbytes // plan.copies < 4 * KiB:
            # CUDA cannot reverse or transpose; the copy threads can, far faster than item by item.
            host = np.empty(src.shape, src.dtype)
            steps.keep.append(host)
            self.across(steps, src, host, up=False)
            self.across(steps, out, host, up=True, new=new)
            return
        if new:
            steps.zero_padding(out)
        steps.within.append(segment(plan.device, plan.other, src.nbytes))


def _slack(array: DeviceArray, up: bool) -> int:
    """The bytes after it that a copy may also touch, so that neighbours can go as one copy."""
    layout = array._layout
    if not array._live_block("A copy").size:  # Another library's, whose allocations are unknown.
        return APART
    fills_its_block = array._region is None and not layout.alignment
    return layout.block_bytes - layout.nbytes if fills_its_block and not up else 0


def _plan_rows(
    steps: CopySteps,
    device: DeviceArray,
    index: Index,
    *sides: tuple[int, tuple[int, ...], Rows | None],
    other_is_host: bool,
    new: bool,
) -> tuple[AxisOrder, Side, Side, int] | None:
    """One row's axis order, then both sides and the bytes of all rows. None if nothing moves."""
    shape, itemsize = device.shape[1:], device.dtype.itemsize
    nbytes = index.count * math.prod(shape) * itemsize
    if not nbytes:
        return None
    steps.keep.append(index)
    if new:
        steps.zero_padding(device)
    inner = [(start, strides[1:]) for start, strides, _ in sides]
    row = order_axes(shape, itemsize, inner[0], inner[1], other_is_host=other_is_host)
    first, second = (
        along_rows(side, index.count, strides[0], address(rows.positions) if rows else 0)
        for side, (_, strides, rows) in zip(row[:2], sides, strict=True)
    )
    return row, first, second, nbytes


def _plan_within(out: DeviceArray, src: DeviceArray) -> AxisOrder:
    sides = (out._ptr, out.strides), (src._ptr, src.strides)
    return order_axes(src.shape, src.dtype.itemsize, *sides, other_is_host=False)
