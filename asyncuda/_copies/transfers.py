"""Uploads, downloads and copies on the device. One plain host array takes a short cut."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from .._arrays.array import DeviceArray
from .._engine import flat_address
from .._engine.steps import COPY, DOWNLOAD, UPLOAD, flat_copy_step
from .._interop.foreign import Foreign
from .._interop.host_arrays import as_host_array
from .._interop.new_tensors import NewTensors, makes_tensors
from .._interop.pytorch import is_flat, is_tensor_type
from .._interop.tables import columns_of, is_table
from .._layout.layout import array_layout
from .._memory.device_pool import DevicePool
from .._memory.pinned_pool import PinnedPool
from .._ordering.block import Access
from .._ordering.dependencies import OVERWRITE, READ, Lane
from .._resources.host_memory import SLOW_TO_FREE
from .._resources.resources import Resources
from .._scheduler.op import BORROWING, NO_HOOKS, Hooks, Op
from .._scheduler.scheduler import Scheduler
from .._structures.left_behind import LeftBehind
from .._structures.tree import checked_skip, name_the_leaf
from .._turns.turns import Turns
from .._util.checks import brief
from .big_sources import releaser
from .builder import CopyBuilder
from .download_buffers import SMALLEST_LENT, Results
from .nested import Convert, Direction, NestedCopy, Result
from .row_index import Index
from .samples import STACK
from .snapshot import Snapshot
from .stack import Stack
from .steps import CopySteps, StepPlanner

Padding = tuple[int | None, int]  # row_align and row_axis.
_TIGHT = (None, -1)
_UPLOAD, _DOWNLOAD, _COPY = Direction.UP.value, Direction.DOWN.value, Direction.WITHIN.value


class Transfers:
    def __init__(
        self,
        scheduler: Scheduler,
        pool: DevicePool,
        pinned: PinnedPool,
        foreign: Foreign,
        resources: Resources,
        turns: Turns,
    ) -> None:
        self._resources, self._turns = resources, turns
        self._new_snapshot = partial(Snapshot, scheduler, resources, foreign)
        self._scheduler = scheduler
        self._pool = pool
        self._foreign = foreign
        self.results = Results(pinned, scheduler.wakeups, resources)
        self._planner = StepPlanner(scheduler, pool, pinned, resources)
        self._warnings = LeftBehind()

    def upload(
        self,
        src: Any,
        out: Any,
        padding: Padding,
        index: object,
        convert: Convert | None,
        skip: Any,
    ) -> Op[Any]:
        scheduler = self._scheduler
        lane = scheduler.enter(type(out) is DeviceArray and out._layout.nbytes < SMALLEST_LENT)
        if skip != () or convert is not None:
            skip = _checked(_UPLOAD, skip, convert)
        if type(src) is not np.ndarray and _is_plain_cpu_tensor(src):
            src = _in_call(_UPLOAD, as_host_array, src, "the source")
        if type(src) is np.ndarray and index is None and padding == _TIGHT:
            dtype = src.dtype
            layout = out._layout if type(out) is DeviceArray else array_layout(dtype, src.shape)
            if (
                layout.dtype is dtype
                and (out is None or (type(out) is DeviceArray and layout.shape == src.shape))
                and (address := flat_address(src))
            ):
                release = self._releaser([src]) if layout.nbytes >= SLOW_TO_FREE else None
                if (
                    out is None
                    and convert is not None
                    and layout.is_flat
                    and makes_tensors(convert)
                ):
                    new = NewTensors(self._resources)
                    if tensors := new.allocate([layout]):
                        step = flat_copy_step(UPLOAD, tensors[0].data_ptr(), address, layout.nbytes)
                        hooks = Hooks(None, release, partial(new.hand_over, tensors[0]))
                        return scheduler.submit(
                            lane,
                            _UPLOAD,
                            BORROWING,
                            (*new.first_steps(), step),
                            (),
                            None,
                            (src, new),
                            hooks,
                        )
                if out is None:
                    out = self._pool.new_array(layout)
                access = (out._block_on(scheduler, _UPLOAD, True), out._region, OVERWRITE)
                hooks = NO_HOOKS
                if convert is not None or release is not None:
                    hooks = Hooks(None, release, None if convert is None else partial(convert, out))
                if not layout.is_flat:
                    return self._submit_routed(lane, access, out, src, True, hooks)
                steps = (flat_copy_step(UPLOAD, out._ptr, address, layout.nbytes),)
                return scheduler.submit(lane, _UPLOAD, BORROWING, steps, (access,), out, src, hooks)
        if is_table(type(src)):
            src = columns_of(src, skip, _UPLOAD)
        return self._copy_any(lane, Direction.UP, src, out, padding, index, convert, skip)

    def download(
        self, src: Any, out: Any, index: object, convert: Convert | None, skip: Any
    ) -> Op[Any]:
        scheduler = self._scheduler
        lane = scheduler.enter(type(src) is DeviceArray and src._layout.nbytes < SMALLEST_LENT)
        if skip != () or convert is not None:
            skip = _checked(_DOWNLOAD, skip, convert)
        if (
            type(src) is not DeviceArray
            and out is None
            and index is None
            and self._foreign.is_live(src)
        ):
            snapshot = self._new_snapshot()
            _in_call(_DOWNLOAD, snapshot.add, src)
            if landed := snapshot.land():
                snapshot.make = landed.pop if convert is None else partial(convert, landed[0])
                return snapshot.submit(self._turns, lane, [], [], None)
        if type(src) is DeviceArray and index is None:
            layout = src._layout
            access = (src._block_on(scheduler, _DOWNLOAD), src._region, READ)
            host = self.results.new(layout) if out is None else out
            if out is None or (
                type(out) is np.ndarray
                and out.dtype is layout.dtype
                and out.shape == layout.shape
                and out.flags.carray
                and layout.dtype.names is None
            ):
                hooks = NO_HOOKS if convert is None else Hooks(None, None, partial(convert, host))
                if not layout.is_flat:
                    return self._submit_routed(lane, access, src, host, False, hooks)
                steps = (flat_copy_step(DOWNLOAD, src._ptr, flat_address(host), layout.nbytes),)
                return scheduler.submit(
                    lane, _DOWNLOAD, BORROWING, steps, (access,), host, None, hooks
                )
        return self._copy_any(lane, Direction.DOWN, src, out, _TIGHT, index, convert, skip)

    def copy(self, src: Any, out: Any, padding: Padding, index: object, skip: Any) -> Op[Any]:
        scheduler = self._scheduler
        lane = scheduler.enter()
        if skip != ():
            skip = _checked(_COPY, skip, None)
        if index is None and padding == _TIGHT and _are_plain_and_apart(src, out, scheduler):
            layout = src._layout
            read = (src._block_on(scheduler, _COPY), src._region, READ)
            if out is None:
                out = self._pool.new_array(array_layout(layout.dtype, layout.shape))
            written = (out._block_on(scheduler, _COPY, True), out._region, OVERWRITE)
            steps = (flat_copy_step(COPY, out._ptr, src._ptr, layout.nbytes),)
            return scheduler.submit(lane, _COPY, BORROWING, steps, (read, written), out)
        return self._copy_any(lane, Direction.WITHIN, src, out, padding, index, None, skip)

    def stack(
        self,
        samples: Any,
        pad: object,
        skip: Any,
        out: Any,
        padding: Padding,
        convert: Convert | None,
    ) -> Op[Any]:
        lane = self._scheduler.enter()
        skip = _checked(STACK, skip, convert)
        builder = self.new_builder(None, padding, convert if out is None else None)
        stack = Stack(builder, self._planner, self._foreign, self._warnings, pad)
        result = stack.route(samples, skip, out, convert, self._pool)
        op = self._submit_built(lane, STACK, builder, None, result)
        for assign in stack.assignments:
            assign()
        return op

    def new_builder(
        self, rows: Index | None = None, padding: Padding = _TIGHT, convert: object = None
    ) -> CopyBuilder:
        tensors = NewTensors(self._resources) if makes_tensors(convert) else None
        return CopyBuilder(
            self._scheduler,
            self._pool,
            self.results,
            self._planner,
            self._foreign,
            rows,
            padding,
            tensors,
        )

    def _releaser(self, sources: list[Any]) -> Callable[[], None] | None:
        big = [host for host in sources if getattr(host, "nbytes", 0) >= SLOW_TO_FREE]
        return releaser(big, self._resources.driver_thread) if big else None

    def _submit_routed(
        self,
        lane: Lane,
        access: Access,
        device: DeviceArray,
        host: Any,
        up: bool,
        hooks: Hooks,
    ) -> Op[Any]:
        steps = CopySteps()
        steps.accesses.append(access)
        self._planner.across(steps, device, host, up=up)
        name, result = (_UPLOAD, device) if up else (_DOWNLOAD, host)
        return self._scheduler.submit(
            lane, name, BORROWING, steps.in_order(), steps.accesses, result, host, hooks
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
        skip: Collection[Any],
    ) -> Op[Any]:
        name = direction.value
        rows = None if index is None else Index(index, name, self.results.new)
        builder = self.new_builder(rows, padding, convert if direction is Direction.UP else None)
        nested = NestedCopy(
            direction, src, skip, builder, self._foreign, self._warnings, self._new_snapshot
        )
        result = nested.route(out, convert, self._pool)
        op = self._submit_built(lane, name, builder, out, result, nested.snapshot)
        for assign in nested.assignments:
            assign()
        return op

    def _submit_built(
        self,
        lane: Lane,
        name: str,
        builder: CopyBuilder,
        out: object,
        result: Result | None,
        snapshot: Snapshot | None = None,
    ) -> Op[Any]:
        _in_call(name, builder.check_row_axis)
        built, mark, tensors = builder.steps, builder.mark, builder.tensors
        steps = [*mark.steps, *(tensors.first_steps() if tensors else ()), *built.in_order()]
        keep = built.keep, mark, tensors
        if snapshot is not None:
            snapshot.make = result.make if result else lambda: out
            return snapshot.submit(self._turns, lane, steps, built.accesses, keep)
        release = self._releaser(built.keep) if name in (_UPLOAD, STACK) else None
        hooks = (
            Hooks(None, release, result.make if result else None) if result or release else NO_HOOKS
        )
        return self._scheduler.submit(
            lane, name, BORROWING, steps, built.accesses, out, keep, hooks, followed=mark.followed
        )


def _checked(name: str, skip: object, convert: object) -> Collection[Any]:
    if convert is not None and not callable(convert):
        raise TypeError(f"{name}: convert must be a function, not {brief(convert)}.")
    return checked_skip(skip, name)


def _are_plain_and_apart(src: object, out: object, owner: Scheduler) -> bool:
    if type(src) is not DeviceArray or src._owner is not owner or not src._layout.is_flat:
        return False
    return out is None or (
        type(out) is DeviceArray
        and out._layout.is_flat
        and out._layout.dtype is src._layout.dtype
        and out._layout.shape == src._layout.shape
        and abs(out._ptr - src._ptr) >= src._layout.nbytes
    )


def _is_plain_cpu_tensor(value: Any) -> bool:
    return is_tensor_type(type(value)) and value.is_cpu and is_flat(value)


def _in_call(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (TypeError, ValueError) as error:
        name_the_leaf(error, name, None, may_skip=False)
        raise
