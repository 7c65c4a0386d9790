"""Uploads, downloads and copies on the device. One plain host array takes a short cut."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .._arrays.array import DeviceArray
from .._engine import flat_address
from .._engine.steps import DOWNLOAD, UPLOAD, flat_copy_step
from .._interop.foreign import Foreign
from .._layout.layout import array_layout
from .._memory.device_pool import DevicePool
from .._memory.pinned_pool import PinnedPool
from .._ordering.block import Access
from .._ordering.dependencies import OVERWRITE, READ, Lane
from .._resources.host_memory import SLOW_TO_FREE, releaser
from .._resources.resources import Resources
from .._scheduler.op import BORROWING, NO_HOOKS, Hooks, Op
from .._scheduler.scheduler import Scheduler
from .._structures.left_behind import LeftBehind
from .._structures.tree import checked_skip
from .._util.checks import brief
from .builder import CopyBuilder
from .download_buffers import Results
from .nested import Convert, Direction, NestedCopy
from .row_index import Index
from .steps import CopySteps, StepPlanner

Padding = tuple[int | None, int]  # row_align and row_axis.
_TIGHT = (None, -1)
_UPLOAD, _DOWNLOAD = Direction.UP.value, Direction.DOWN.value


class Transfers:
    def __init__(
        self,
        scheduler: Scheduler,
        pool: DevicePool,
        pinned: PinnedPool,
        foreign: Foreign,
        resources: Resources,
    ) -> None:
        self._scheduler = scheduler
        self._pool = pool
        self._foreign = foreign
        self._driver_thread = resources.driver_thread
        self._results = Results(pinned, scheduler.wakeups, resources.driver_thread)
        self._planner = StepPlanner(scheduler, pool, pinned, resources.tuning.slot_bytes)
        self._warnings = LeftBehind()

    def upload(
        self,
        src: Any,
        out: Any,
        padding: Padding,
        index: object,
        convert: Convert | None,
        skip: object,
    ) -> Op[Any]:
        scheduler = self._scheduler
        lane = scheduler.enter()
        if type(src) is np.ndarray and index is None and convert is None and padding == _TIGHT:
            dtype = src.dtype
            layout = out._layout if type(out) is DeviceArray else array_layout(dtype, src.shape)
            if (
                layout.dtype is dtype
                and (out is None or (type(out) is DeviceArray and layout.shape == src.shape))
                and (address := flat_address(src))
            ):
                if out is None:
                    out = self._pool.new_array(layout)
                access = (out._block_on(scheduler, _UPLOAD, True), out._region, OVERWRITE)
                hooks = NO_HOOKS
                if layout.nbytes >= SLOW_TO_FREE:
                    hooks = Hooks(release=releaser([src], self._driver_thread))
                if not layout.is_flat:
                    return self._submit_routed(lane, access, out, src, up=True, hooks=hooks)
                steps = (flat_copy_step(UPLOAD, out._ptr, address, layout.nbytes),)
                return scheduler.submit(
                    lane, _UPLOAD, BORROWING, steps, (access,), out, src, (), hooks
                )
        return self._copy_any(lane, Direction.UP, src, out, padding, index, convert, skip)

    def download(self, src: Any, out: Any, index: object, skip: object) -> Op[Any]:
        scheduler = self._scheduler
        lane = scheduler.enter()
        if type(src) is DeviceArray and index is None:
            layout = src._layout
            access = (src._block_on(scheduler, _DOWNLOAD), src._region, READ)
            after: list[int] = []
            host = self._results.new(layout, after) if out is None else out
            if out is None or (
                type(out) is np.ndarray
                and out.dtype is layout.dtype
                and out.shape == layout.shape
                and out.flags.carray
                and layout.dtype.names is None
            ):
                if not layout.is_flat:
                    return self._submit_routed(lane, access, src, host, up=False, after=after)
                steps = (flat_copy_step(DOWNLOAD, src._ptr, flat_address(host), layout.nbytes),)
                return scheduler.submit(
                    lane, _DOWNLOAD, BORROWING, steps, (access,), host, None, after
                )
        return self._copy_any(lane, Direction.DOWN, src, out, _TIGHT, index, None, skip)

    def copy(self, src: Any, out: Any, padding: Padding, index: object, skip: object) -> Op[Any]:
        lane = self._scheduler.enter()
        return self._copy_any(lane, Direction.WITHIN, src, out, padding, index, None, skip)

    def _submit_routed(
        self,
        lane: Lane,
        access: Access,
        device: DeviceArray,
        host: Any,
        *,
        up: bool,
        after: Iterable[int] = (),
        hooks: Hooks = NO_HOOKS,
    ) -> Op[Any]:
        steps = CopySteps()
        steps.accesses.append(access)
        self._planner.across(steps, device, host, up=up)
        name, result = (_UPLOAD, device) if up else (_DOWNLOAD, host)
        return self._scheduler.submit(
            lane, name, BORROWING, steps.in_order(), steps.accesses, result, host, after, hooks
        )

    def _copy_any(
        self,
        lane: Lane,
        direction: Direction,
        src: object,
        out: object,
        padding: Padding,
        index: object,
        convert: Convert | None,
        skip: object,
    ) -> Op[Any]:
        name = direction.value
        if convert is not None and not callable(convert):
            raise TypeError(f"{name}: convert must be a function, not {brief(convert)}.")
        rows = None if index is None else Index(index, name)
        builder = CopyBuilder(
            self._scheduler, self._pool, self._results, self._planner, self._foreign, rows, padding
        )
        skipped = checked_skip(skip, name)
        nested = NestedCopy(direction, src, skipped, builder, self._foreign, self._warnings)
        result, steps = nested.route(out, convert, self._pool), builder.steps
        big = [host for host in steps.keep if getattr(host, "nbytes", 0) >= SLOW_TO_FREE]
        release = releaser(big, self._driver_thread) if direction is Direction.UP else None
        hooks = Hooks(release=release, make=result.make if result else None)
        return self._scheduler.submit(
            lane,
            name,
            BORROWING,
            steps.in_order(),
            steps.accesses,
            out,
            steps.keep,
            builder.after,
            hooks,
        )
