"""How a copy between two layouts travels: the engine's steps for it."""

from typing import Any

from numpy.typing import NDArray

from .._arrays.array import DeviceArray, access_to, block_of, layout_of, ptr_of
from .._arrays.layout import Layout, array_layout
from .._cuda.resources import Resources
from .._engine import address, flat_address
from .._engine.steps import (
    APART,
    COPY,
    DOWNLOAD,
    UPLOAD,
    ZERO,
    Segment,
    Step,
    copy_step,
    segment,
    zeros,
)
from .._memory.device_pool import DevicePool
from .._memory.pinned_pool import PinnedPool
from .._scheduler.block import Access
from .._scheduler.lane import OVERWRITE, READ
from .._scheduler.op import KERNEL
from .._scheduler.scheduler import Scheduler
from .row_index import Index, Rows
from .strategy import CopyPlan, Picked, choose_plan, choose_plan_within, choose_rows_plan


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
        if layout_of(array).padded:
            self.zero.append(zeros(ptr_of(array), layout_of(array).span))

    def add_scratch(self, array: DeviceArray) -> None:
        self.accesses.append((block_of(array), None, OVERWRITE))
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
        layout, link = layout_of(device), steps.up if up else steps.down
        if not layout.nbytes:
            return
        if layout.is_flat and host.dtype is layout.dtype and (flat := flat_address(host)):
            slack = slack_after(access_to(device, self._scheduler, "A copy", READ), layout, up=up)
            link.append(segment(ptr_of(device), flat, layout.nbytes, slack))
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
        if scratch is None:
            link.append(self._segment(steps, chosen, ptr_of(device), start))
        else:
            steps.add_scratch(scratch)
            device_side, host_side = chosen.device.moved(ptr_of(device)), chosen.other.moved(start)
            link.append(
                segment(
                    ptr_of(scratch), host_side, chosen.nbytes, APART, chosen.staging, device_side
                )
            )

    def indexed_across(
        self,
        steps: CopySteps,
        devices: list[DeviceArray],
        hosts: list[NDArray[Any]],
        index: Index,
        *,
        up: bool,
        new: bool = False,
    ) -> None:
        """The arrays on each side have one layout. Only a lone one may be `new`."""
        if not _begin_rows(steps, devices[0], index, new=new):
            return
        rows = (index.out, index.src) if up else (index.src, index.out)
        picked = Picked(index.count, rows[0] is not None, rows[1] is not None)
        case = hosts[0].dtype, layout_of(devices[0]), hosts[0].strides, picked, self._slot_bytes
        link, plans = steps.up if up else steps.down, dict[bool, CopyPlan]()
        for device, start in zip(devices, map(address, hosts), strict=True):
            is_pinned = self._pinned.holds(start)
            if is_pinned not in plans:
                plans[is_pinned] = choose_rows_plan(*case, is_pinned, self._has_kernels)
            link.append(self._segment(steps, plans[is_pinned], ptr_of(device), start, *rows))

    def within(self, steps: CopySteps, src: DeviceArray, out: DeviceArray, *, new: bool) -> None:
        """Add a copy on the device. If `out` is `new`, zero its padding."""
        if src.nbytes:
            if new:
                steps.zero_padding(out)
            plan = choose_plan_within(layout_of(out), layout_of(src), None, self._has_kernels)
            steps.within.append(self._segment(steps, plan, ptr_of(out), ptr_of(src)))

    def indexed_within(
        self, steps: CopySteps, src: DeviceArray, out: DeviceArray, index: Index, *, new: bool
    ) -> None:
        if _begin_rows(steps, out, index, new=new):
            picked = Picked(index.count, index.out is not None, index.src is not None)
            plan = choose_plan_within(layout_of(out), layout_of(src), picked, self._has_kernels)
            steps.within.append(
                self._segment(steps, plan, ptr_of(out), ptr_of(src), index.out, index.src)
            )

    def _segment(
        self,
        steps: CopySteps,
        plan: CopyPlan,
        device: int,
        other: int,
        device_rows: Rows | None = None,
        other_rows: Rows | None = None,
    ) -> Segment:
        """The plan at these addresses. It loses its kernel if the rows' positions find no room."""
        other_positions = other_rows.address if other_rows else 0
        by_kernel = None
        if (
            plan.by_kernel
            and self._send_rows(steps, device_rows)
            and self._send_rows(steps, other_rows)
        ):
            sent = steps.rows_on_device
            by_kernel = (
                plan.by_kernel[0].moved(device, sent[device_rows]),
                plan.by_kernel[1].moved(other, other_positions),
                sent[other_rows],
            )
        device_side = plan.device.moved(device, device_rows.address if device_rows else 0)
        other_side = plan.other.moved(other, other_positions)
        return segment(device_side, other_side, plan.nbytes, APART, plan.staging, None, by_kernel)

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
        steps.indices.append(segment(ptr_of(array), rows.address, positions.nbytes))
        steps.rows_on_device[rows] = ptr_of(array)
        return True

    def _may_wait_for_sms(self, device: DeviceArray) -> bool:
        """Whether kernels are in flight, besides one that the copy must follow anyway."""
        kernels = self._scheduler.in_flight[KERNEL]
        if kernels != 1:
            return kernels > 1
        writer = self._scheduler.ops.get(block_of(device).writer)
        return writer is None or writer.kind != KERNEL


def slack_after(access: Access, layout: Layout, *, up: bool = False) -> int:
    """The bytes after an array that a copy may also touch, so that neighbours can go as one."""
    block, region, _ = access
    if not block.size:  # Another library's, whose allocations are unknown.
        return APART
    fills_its_block = region is None and not layout.alignment
    return layout.block_bytes - layout.nbytes if fills_its_block and not up else 0


def _begin_rows(steps: CopySteps, device: DeviceArray, index: Index, *, new: bool) -> bool:
    """Returns whether anything moves."""
    if not (index.count and device.size):
        return False
    steps.keep.append(index)
    if new:
        steps.zero_padding(device)
    return True
