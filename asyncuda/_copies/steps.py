"""How a copy between two layouts travels: the engine's steps for it."""

import math
from typing import Any

from numpy.typing import NDArray

from .._arrays.array import DeviceArray
from .._engine import address, flat_address
from .._engine.steps import (
    APART,
    COPY,
    DOWNLOAD,
    UPLOAD,
    ZERO,
    KernelOrder,
    Segment,
    Staging,
    Step,
    copy_step,
    segment,
    zeros,
)
from .._layout.layout import array_layout
from .._memory.device_pool import DevicePool
from .._memory.pinned_pool import PinnedPool
from .._ordering.block import Access
from .._ordering.dependencies import OVERWRITE
from .._resources.resources import Resources
from .._scheduler.op import KERNEL
from .._scheduler.scheduler import Scheduler
from .._util.units import KiB
from .axis_order import AxisOrder, Side, along_rows, order_axes, order_by_first
from .row_index import Index, Rows
from .strategy import (
    checked_swap,
    choose_plan,
    rows_need_kernel,
    suits_cuda,
    within_needs_kernel,
)

_FAIR_BLOCK = 32 * KiB  # Rows this big lose little by being copied one at a time.
_Rows = tuple[int, tuple[int, ...], Rows | None]  # An address, strides, and the rows to take.


class CopySteps:
    """The work of one operation, which may copy many arrays."""

    __slots__ = (
        "accesses",
        "down",
        "first_up",
        "indices",
        "keep",
        "rows_on_device",
        "scratch",
        "up",
        "within",
        "zero",
    )

    def __init__(self) -> None:
        self.zero: list[Segment] = []
        self.indices: list[Segment] = []  # Rows' positions, for the kernels that follow.
        self.rows_on_device: dict[Rows | None, int] = {None: 0}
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

    def add_scratch(self, array: DeviceArray) -> None:
        self.accesses.append((array._live_block("A copy"), None, OVERWRITE))
        self.scratch.append(array)

    def add_first(self, first: "CopySteps") -> None:
        """Take over uploads that the rest of the operation must follow."""
        self.indices += first.indices
        self.first_up += first.up
        self.accesses += first.accesses
        self.scratch += first.scratch
        self.keep += first.keep

    def in_order(self) -> list[Step]:
        in_order = (
            (ZERO, self.zero),
            (UPLOAD, self.indices),
            (UPLOAD, self.first_up),
            (COPY, self.within),
            (DOWNLOAD, self.down),
            (UPLOAD, self.up),
        )
        return [copy_step(kind, segments) for kind, segments in in_order if segments]


class StepPlanner:
    def __init__(
        self, scheduler: Scheduler, pool: DevicePool, pinned: PinnedPool, resources: Resources
    ) -> None:
        self._scheduler = scheduler
        self._pool = pool
        self._pinned = pinned
        self._slot_bytes = resources.tuning.slot_bytes
        self._has_kernels = bool(resources.copy_kernels.arrange)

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
        chosen = choose_plan(
            *case, is_pinned, not self._may_wait_for_sms(device), self._has_kernels
        )
        if chosen.scratch is not None:
            scratch = self._pool.try_new_array(chosen.scratch, reclaim=False)
            if scratch is None:
                chosen = choose_plan(*case, is_pinned, False, self._has_kernels)
        if new and not chosen.carries_padding:
            steps.zero_padding(device)
        device_side, host_side = chosen.device.moved(device._ptr), chosen.host.moved(start)
        if scratch is None:
            order = chosen.by_kernel
            by_kernel = order and (order[0].moved(device._ptr), order[1].moved(start), 0)
            link.append(
                segment(
                    device_side, host_side, chosen.nbytes, APART, chosen.staging, None, by_kernel
                )
            )
        else:
            steps.add_scratch(scratch)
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
            staging, by_kernel = Staging(direct, period, words), None
            in_order = order_by_first(
                device.shape[1:], host.itemsize, host.strides[1:], device.strides[1:]
            )[::-1]
            may_gather = device_rows is None and not self._pinned.holds(address(host))
            if rows_need_kernel(
                row, in_order[1], index.count, nbytes // index.count, may_gather=may_gather
            ):
                by_kernel = self._rows_by_kernel(steps, index, in_order, *sides)
            rows = segment(device_side, host_side, nbytes, APART, staging, None, by_kernel)
            (steps.up if up else steps.down).append(rows)

    def indexed_within(
        self, steps: CopySteps, src: DeviceArray, out: DeviceArray, index: Index, *, new: bool
    ) -> None:
        sides = (out._ptr, out.strides, index.out), (src._ptr, src.strides, index.src)
        if planned := _plan_rows(steps, out, index, *sides, other_is_host=False, new=new):
            row, out_side, src_side, nbytes = planned
            by_kernel = None
            if within_needs_kernel(row, index.count, False):
                in_order = order_by_first(
                    out.shape[1:], out.dtype.itemsize, out.strides[1:], src.strides[1:]
                )
                by_kernel = self._rows_by_kernel(steps, index, in_order, *sides)
            steps.within.append(segment(out_side, src_side, nbytes, by_kernel=by_kernel))

    def _rows_by_kernel(
        self, steps: CopySteps, index: Index, row: tuple[Side, Side], device: _Rows, other: _Rows
    ) -> KernelOrder | None:
        """None if there is no kernel, or no room on the device for the rows' positions."""
        if not (
            self._has_kernels and all(self._send_rows(steps, each[2]) for each in (device, other))
        ):
            return None
        on_device = steps.rows_on_device
        device_side = along_rows(row[0], index.count, device[1][0], on_device[device[2]])
        other_side = along_rows(row[1], index.count, other[1][0], _positions_at(other[2]))
        return device_side.moved(device[0]), other_side.moved(other[0]), on_device[other[2]]

    def _send_rows(self, steps: CopySteps, rows: Rows | None) -> bool:
        """Upload the positions once, however many arrays share them."""
        if rows is None or rows in steps.rows_on_device:
            return True
        positions = rows.positions
        array = self._pool.try_new_array(
            array_layout(positions.dtype, positions.shape), reclaim=False
        )
        if array is None:
            return False
        steps.add_scratch(array)
        steps.indices.append(segment(array._ptr, address(positions), positions.nbytes))
        steps.rows_on_device[rows] = array._ptr
        return True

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
        if new:
            steps.zero_padding(out)
        shape, itemsize, by_kernel = src.shape, src.dtype.itemsize, None
        sides = (out._ptr, out.strides), (src._ptr, src.strides)
        plan = order_axes(shape, itemsize, *sides, other_is_host=False)
        is_padded = src._layout.padded or out._layout.padded
        if self._has_kernels and within_needs_kernel(plan, 1, is_padded):
            out_side, src_side = order_by_first(shape, itemsize, out.strides, src.strides)
            by_kernel = out_side.moved(out._ptr), src_side.moved(src._ptr), 0
        steps.within.append(segment(plan.device, plan.other, src.nbytes, by_kernel=by_kernel))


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
    *sides: _Rows,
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
        along_rows(side, index.count, strides[0], _positions_at(rows))
        for side, (_, strides, rows) in zip(row[:2], sides, strict=True)
    )
    return row, first, second, nbytes


def _positions_at(rows: Rows | None) -> int:
    return address(rows.positions) if rows else 0
