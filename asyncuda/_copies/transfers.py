"""Uploads, downloads and copies on the device."""

import sys
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays.array import DeviceArray, access_to, layout_of, ptr_of
from .._arrays.layout import Layout
from .._cuda.resources import Resources
from .._engine import flat_address
from .._engine.steps import DOWNLOAD, UPLOAD, flat_copy_step
from .._interop.foreign import Foreign
from .._interop.host_arrays import is_host_array
from .._interop.new_tensors import NewTensors, makes_tensors
from .._interop.tables import columns_of, is_table
from .._memory.device_pool import DevicePool
from .._memory.pageable import SLOW_TO_FREE
from .._memory.pinned_pool import PinnedPool
from .._scheduler.block import Access
from .._scheduler.lane import OVERWRITE, READ, Lane
from .._scheduler.op import BORROWING, NO_HOOKS, Hooks, Operation
from .._scheduler.scheduler import Scheduler
from .._structures.tree import Tree, checked_skip, name_the_leaf
from .._turns.turns import Turns
from .._util import brief
from .big_sources import releaser
from .builder import TIGHT, CopyBuilder, Padding
from .download_buffers import SMALLEST_LENT, Results
from .nested import Direction, NestedCopy, check_holds_arrays
from .planned import PlannedCopies
from .result import Convert, Result
from .row_index import Index
from .snapshot import Snapshot
from .steps import CopySteps, StepPlanner

_UP, _DOWN = Direction.UP.value, Direction.DOWN.value
Planned = Callable[[Lane, str, Any, Any, Any, Any, Tree | None], Operation[Any] | None]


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
        self.scheduler, self.foreign = scheduler, foreign
        self.results = Results(pinned, scheduler.wakeups, resources)
        self.planned = PlannedCopies(scheduler, resources, pool, self.results, foreign, turns)
        self.planner = StepPlanner(scheduler, pool, pinned, resources)
        self._resources, self._turns, self._pool = resources, turns, pool
        self._new_snapshot = partial(Snapshot, scheduler, resources, foreign)

    # One array to or from one of ours is its own plan. Looking one up adds a fifth to a trip,
    # and planning a padded one afresh took an eighth off the link's speed at 64 MiB.

    def upload(
        self,
        src: Any,
        out: Any = None,
        padding: Padding = TIGHT,
        index: object = None,
        convert: Convert | None = None,
        skip: Any = (),
    ) -> Operation[Any]:
        scheduler, layout = self.scheduler, layout_of(out) if type(out) is DeviceArray else None
        lane = scheduler.enter(layout is not None and layout.nbytes < SMALLEST_LENT)
        is_plain = index is convert is None and padding == TIGHT and skip == ()
        if layout is not None and is_plain and (address := _address_if_like(src, layout)):
            access = access_to(out, scheduler, _UP, OVERWRITE)
            if not layout.is_flat or layout.nbytes >= SLOW_TO_FREE:
                return self._submit_one(lane, access, out, src, up=True)
            steps = (flat_copy_step(UPLOAD, ptr_of(out), address, layout.nbytes),)
            return scheduler.submit(lane, _UP, BORROWING, steps, (access,), result=out, keep=src)
        op = self._start(lane, _UP, self.planned.upload, src, out, padding, index, convert, skip)
        return op if out is None else self.count_as_changed(op, out, skip)

    def download(
        self, src: Any, out: Any, index: object, convert: Convert | None, skip: Any
    ) -> Operation[Any]:
        scheduler, layout = self.scheduler, layout_of(src) if type(src) is DeviceArray else None
        lane = scheduler.enter(layout is not None and layout.nbytes < SMALLEST_LENT)
        if layout is not None and index is convert is None and skip == ():
            access = access_to(src, scheduler, _DOWN, READ)
            host = self.results.new(layout) if out is None else out
            address = flat_address(host) if out is None else _address_if_like(out, layout)
            if address and (out is None or (out.flags.writeable and layout.dtype.names is None)):
                if not layout.is_flat:
                    return self._submit_one(lane, access, src, host, up=False)
                steps = (flat_copy_step(DOWNLOAD, ptr_of(src), address, layout.nbytes),)
                return scheduler.submit(lane, _DOWN, BORROWING, steps, (access,), result=host)
        op = self._start(lane, _DOWN, self.planned.download, src, out, TIGHT, index, convert, skip)
        return op if out is None else self.count_as_changed(op, out, skip)

    def copy(
        self, src: Any, out: Any, padding: Padding, index: object, skip: Any
    ) -> Operation[Any]:
        lane, name = self.scheduler.enter(), Direction.WITHIN.value
        op = self._start(lane, name, self.planned.copy, src, out, padding, index, None, skip)
        return op if out is None else self.count_as_changed(op, out, skip)

    def _submit_one(
        self, lane: Lane, access: Access, device: DeviceArray, host: NDArray[Any], *, up: bool
    ) -> Operation[Any]:
        built, name = CopySteps(), _UP if up else _DOWN
        self.planner.across(built, device, host, up=up)
        is_big = up and host.nbytes >= SLOW_TO_FREE
        release = releaser([host], self._resources.driver_thread) if is_big else None
        return self.scheduler.submit(
            lane,
            name,
            BORROWING,
            built.in_order(),
            [access, *built.accesses],
            result=device if up else host,
            keep=host,
            hooks=Hooks(None, release) if release else NO_HOOKS,
        )

    def _start(
        self,
        lane: Lane,
        name: str,
        planned: Planned,
        src: Any,
        out: Any,
        padding: Padding,
        index: object,
        convert: Convert | None,
        skip: Any,
    ) -> Operation[Any]:
        if skip != () or not (convert is None or callable(convert)):
            skip = checked_options(name, skip, convert)
        may_plan = index is None and padding == TIGHT and (out is None or convert is None)
        if may_plan and not skip and (op := planned(lane, name, src, out, out, convert, None)):
            return op
        usual = np.ndarray if name == _UP else DeviceArray
        if usual is np.ndarray and is_table(type(src)):
            src = columns_of(src, skip, name)
        is_array = is_host_array if usual is np.ndarray else self.foreign.is_array
        tree = Tree(src, usual, is_array, what := f"{name}: the source", skip)
        if out is None and convert is None:
            check_holds_arrays(tree, what)
        if not tree.is_structure and usual is np.ndarray:
            self.foreign.check_not_elsewhere(src, what)
        elif may_plan and tree.is_structure and not tree.others:
            outs, others = (None, []) if out is None else tree.counterparts(out, f"{name}: out")
            if not others and (op := planned(lane, name, tree.leaves, out, outs, convert, tree)):
                return op
        rows = None if index is None else Index(index, name, self.results.new_private)
        builder = self.new_builder(rows, padding, convert if usual is np.ndarray else None)
        nested = NestedCopy(
            Direction(name),
            tree,
            builder,
            self.foreign,
            self.planned.warnings,
            self._new_snapshot,
        )
        result = nested.route(src, skip, out, convert)
        op = self.submit_built(lane, name, builder, out, result, nested.snapshot)
        for assign in nested.assignments:
            assign()
        return op

    def count_as_changed(self, op: Operation[Any], out: object, skip: Any) -> Operation[Any]:
        """For autograd, and for the calls that are waiting to read `out`."""
        if torch := sys.modules.get("torch"):
            usual, skip = (torch.Tensor, DeviceArray, np.ndarray), checked_skip(skip, op.name)
            leaves = Tree(out, usual, torch.is_tensor, f"{op.name}: out", skip).leaves
            if tensors := [each for each in leaves if isinstance(each, torch.Tensor)]:
                self._turns.note_change(None, tensors)
                self._turns.overwrites.add(op, tensors)
        return op

    def new_builder(
        self, rows: Index | None = None, padding: Padding = TIGHT, convert: object = None
    ) -> CopyBuilder:
        tensors = NewTensors(self._resources) if makes_tensors(convert) else None
        return CopyBuilder(
            self.scheduler,
            self._pool,
            self.results,
            self.planner,
            self.foreign,
            rows,
            padding,
            tensors,
        )

    def submit_built(
        self,
        lane: Lane,
        name: str,
        builder: CopyBuilder,
        out: object,
        result: Result | None,
        snapshot: Snapshot | None = None,
    ) -> Operation[Any]:
        try:
            builder.check_row_axis()
        except (TypeError, ValueError) as error:
            name_the_leaf(error, name, None, may_skip=False)
            raise
        built, mark, tensors = builder.steps, builder.mark, builder.tensors
        steps = [*mark.steps, *(tensors.first_steps() if tensors else ()), *built.in_order()]
        keep = built.keep, mark, tensors
        if snapshot is not None:
            snapshot.make = result.make if result else lambda: out
            return snapshot.submit(self._turns, lane, steps, built.accesses, keep)
        sources = built.keep if built.up and name != _DOWN else ()
        big = [each for each in sources if getattr(each, "nbytes", 0) >= SLOW_TO_FREE]
        release = releaser(big, self._resources.driver_thread)
        hooks = Hooks(None, release, result.make if result else None)
        return self.scheduler.submit(
            lane,
            name,
            BORROWING,
            steps,
            built.accesses,
            result=out,
            keep=keep,
            hooks=hooks,
            followed=mark.followed,
        )


def _address_if_like(host: Any, layout: Layout) -> int:
    """0 unless it is contiguous, and has that shape and dtype."""
    is_like = type(host) is np.ndarray and host.dtype is layout.dtype and host.shape == layout.shape
    return flat_address(host) if is_like else 0


def checked_options(name: str, skip: object, convert: object) -> Collection[Any]:
    """Returns the keys to skip."""
    if convert is not None and not callable(convert):
        raise TypeError(f"{name}: convert must be a function, not {brief(convert)}.")
    return () if skip == () else checked_skip(skip, name)
