"""Uploads, downloads and copies on the device. One plain host array takes a short cut."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from ._array import DeviceArray
from ._batch import Batch
from ._edges import OVERWRITE, READ, Lane
from ._engine import DOWNLOAD, UPLOAD, flat_address
from ._foreign import Foreign
from ._hazards import Access
from ._host_array import is_host_array
from ._index import Index
from ._layout import new_layout
from ._memory.device import DevicePool
from ._memory.host import SLOW_TO_FREE, releaser
from ._memory.pinned import PinnedPool
from ._memory.results import Results
from ._op import BORROWING, Op
from ._resources import Resources
from ._routes import Route, Router
from ._scheduler import Scheduler
from ._tree import Tree

Padding = tuple[int | None, int]  # row_align and row_axis.
Convert = Callable[[DeviceArray], object]
_TIGHT = (None, -1)
_UPLOAD, _DOWNLOAD, _COPY = "gpu.upload()", "gpu.download()", "gpu.copy()"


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
        self._janitor = resources.loader
        self._results = Results(pinned, scheduler.portal, resources.loader)
        self._router = Router(scheduler, pool, pinned, resources.tuning.slot_bytes)

    def upload(
        self, src: Any, out: Any, padding: Padding, index: object, convert: Convert | None
    ) -> Op[Any]:
        scheduler = self._scheduler
        lane = scheduler.enter()
        if type(src) is np.ndarray and index is None and convert is None and padding == _TIGHT:
            dtype = src.dtype
            layout = out._layout if type(out) is DeviceArray else new_layout(src.shape, dtype)
            if (
                layout.dtype is dtype
                and (out is None or (type(out) is DeviceArray and layout.shape == src.shape))
                and (address := flat_address(src))
            ):
                if out is None:
                    out = self._pool.new_array(layout)
                access = (out._block_on(scheduler, _UPLOAD, True), out._region, OVERWRITE)
                if layout.is_flat:
                    steps = ((UPLOAD, ((out._ptr, address, layout.nbytes),)),)
                    op = scheduler.submit(lane, _UPLOAD, BORROWING, steps, (access,), out, src)
                else:
                    op = self._submit_routed(lane, access, out, src, up=True)
                if layout.nbytes >= SLOW_TO_FREE:
                    op._on_done = releaser([src], self._janitor)
                return op
        return self._upload_any(lane, src, out, padding, index, convert)

    def _upload_any(
        self,
        lane: Lane,
        src: Any,
        out: Any,
        padding: Padding,
        index: object,
        convert: Convert | None,
    ) -> Op[Any]:
        if convert is not None and not callable(convert):
            raise TypeError(f"{_UPLOAD}: convert must be a function, not {convert!r}.")
        tree = Tree(src, np.ndarray, is_host_array, f"{_UPLOAD}: the source")
        batch = self._batch(index, padding, _UPLOAD)
        packed, unpack = batch.pack(tree.leaves) if out is None else ([], list)
        arrays = _route_each(batch.upload, tree, out, _UPLOAD, packed)
        big = [host for host in batch.route.keep if getattr(host, "nbytes", 0) >= SLOW_TO_FREE]
        op = self._submit(lane, _UPLOAD, batch, tree, arrays, out)
        if packed or convert is not None:
            op._result = arrays
            op._make = partial(_assemble, tree, packed, unpack, convert, [])
        op._on_done = releaser(big, self._janitor)
        return op

    def download(self, src: Any, out: Any, index: object) -> Op[Any]:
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
            ):
                if not layout.is_flat:
                    return self._submit_routed(lane, access, src, host, up=False, after=after)
                steps = ((DOWNLOAD, ((src._ptr, flat_address(host), layout.nbytes),)),)
                return scheduler.submit(
                    lane, _DOWNLOAD, BORROWING, steps, (access,), host, None, after
                )
        tree = Tree(src, DeviceArray, self._foreign.is_array, f"{_DOWNLOAD}: the source")
        batch = self._batch(index, _TIGHT, _DOWNLOAD)
        arrays = _route_each(batch.download, tree, out, _DOWNLOAD)
        return self._submit(lane, _DOWNLOAD, batch, tree, arrays, out)

    def copy(self, src: Any, out: Any, padding: Padding, index: object) -> Op[Any]:
        lane = self._scheduler.enter()
        tree = Tree(src, DeviceArray, self._foreign.is_array, f"{_COPY}: the source")
        batch = self._batch(index, padding, _COPY)
        arrays = _route_each(batch.copy, tree, out, _COPY)
        return self._submit(lane, _COPY, batch, tree, arrays, out)

    def _submit_routed(
        self,
        lane: Lane,
        access: Access,
        device: DeviceArray,
        host: Any,
        *,
        up: bool,
        after: Iterable[int] = (),
    ) -> Op[Any]:
        route = Route()
        route.accesses.append(access)
        self._router.across(route, device, host, up=up)
        name, result = (_UPLOAD, device) if up else (_DOWNLOAD, host)
        return self._scheduler.submit(
            lane, name, BORROWING, route.steps(), route.accesses, result, host, after
        )

    def _batch(self, index: object, padding: Padding, name: str) -> Batch:
        rows = None if index is None else Index(index, name)
        return Batch(
            self._scheduler, self._pool, self._results, self._router, self._foreign, rows, padding
        )

    def _submit(
        self,
        lane: Lane,
        name: str,
        batch: Batch,
        tree: Tree,
        arrays: list[Any],
        out: Any,
    ) -> Op[Any]:
        route = batch.route
        tree.leaves = []  # The result must not keep the source alive.
        op = self._scheduler.submit(
            lane, name, BORROWING, route.steps(), route.accesses, out, route.keep, batch.after
        )
        if out is None:
            op._result, op._make = arrays, tree.rebuild
        return op


def _route_each(
    route: Callable[[Any, Any], Any],
    tree: Tree,
    out: Any,
    name: str,
    skipped: list[int] | None = None,
) -> list[Any]:
    leaves = tree.leaves
    outs = [None] * len(leaves) if out is None else tree.counterparts(out, f"{name}: out")
    arrays: list[Any] = [None] * len(leaves)
    if skipped and len(skipped) == len(leaves):
        return arrays
    for position in sorted(set(range(len(leaves))).difference(skipped or ())):
        try:
            if out is not None and outs[position] is None:
                raise TypeError("out has None in the place of an array.")
            arrays[position] = route(leaves[position], outs[position])
        except (TypeError, ValueError) as error:
            path = tree.path_of(position)
            error.args = (f"{name}{path and ' at '}{path}: {error}",)
            raise
    return arrays


def _assemble(
    tree: Tree,
    packed: list[int],
    unpack: Callable[[], list[DeviceArray]],
    convert: Convert | None,
    converted: list[object],
    arrays: list[Any],
) -> Any:
    """If `convert` raises, the next waiter goes on from there."""
    if packed:
        parted = unpack()
        if len(parted) == len(arrays):
            arrays[:] = parted
        else:
            for position, array in zip(packed, parted, strict=True):
                arrays[position] = array
        packed.clear()
    if convert is None:
        return tree.rebuild(arrays)
    for array in arrays[len(converted) :]:
        converted.append(convert(array))
    return tree.rebuild(converted)
