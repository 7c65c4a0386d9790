"""Uploads, downloads and copies on the device: checked here, carried out by the engine."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._array import DeviceArray
from ._edges import OVERWRITE, READ
from ._engine import DOWNLOAD, UPLOAD, flat_address
from ._errors import BufferOverflowError
from ._host_array import as_host_array
from ._layout import Layout, new_layout
from ._memory.device import DevicePool
from ._memory.host import SLOW_TO_FREE, pageable_array, releaser
from ._memory.pinned import PinnedPool
from ._op import BORROWING, DEVICE_ONLY, Op
from ._resources import Resources
from ._routes import Route, Router
from ._scheduler import Scheduler
from ._tuning import KiB

_SMALLEST_LENT = 128 * KiB
Rows = tuple[int | None, int]  # row_align and row_axis.


class Transfers:
    def __init__(
        self, scheduler: Scheduler, pool: DevicePool, pinned: PinnedPool, resources: Resources
    ) -> None:
        self._scheduler = scheduler
        self._pool = pool
        self._pinned = pinned
        self._janitor = resources.loader
        self._router = Router(scheduler, pool, pinned, resources.tuning.slot_bytes)

    def upload(self, src: object, out: DeviceArray | None, rows: Rows) -> Op[DeviceArray]:
        name, scheduler = "gpu.upload()", self._scheduler
        task = scheduler.enter()
        host = src if type(src) is np.ndarray else as_host_array(src, f"{name}: the source")
        target = self._destination(out, host.shape, host.dtype, rows, name)
        layout = target._layout
        access = (target._block_on(scheduler, name), target._region, OVERWRITE)
        if layout.is_flat and host.dtype is layout.dtype and (address := flat_address(host)):
            steps = ((UPLOAD, ((target._ptr, address, layout.nbytes),)),)
            op = scheduler.submit(task, name, BORROWING, steps, (access,), target, host)
        else:
            route = Route(accesses=[access])
            self._router.across(route, target, host, up=True, new=out is None)
            op = scheduler.submit(
                task, name, BORROWING, route.steps(), route.accesses, target, host
            )
        if layout.nbytes >= SLOW_TO_FREE:
            op._on_done = releaser(host, self._janitor)
        return op

    def download(self, src: DeviceArray, out: Any) -> Op[Any]:
        name, scheduler = "gpu.download()", self._scheduler
        task = scheduler.enter()
        if type(src) is not DeviceArray:
            raise _not_on_device(src, f"{name}: the source")
        access = (src._block_on(scheduler, name), src._region, READ)
        layout = src._layout
        after: list[int] = []
        if out is None:
            out = host = self._new_result(layout, after)
        else:
            host = _host_destination(out, layout, name)
        if layout.is_flat and host.dtype is layout.dtype and (address := flat_address(host)):
            steps = ((DOWNLOAD, ((src._ptr, address, layout.nbytes),)),)
            return scheduler.submit(task, name, BORROWING, steps, (access,), out, host, after)
        route = Route(accesses=[access])
        self._router.across(route, src, host, up=False)
        return scheduler.submit(
            task, name, BORROWING, route.steps(), route.accesses, out, host, after
        )

    def copy(self, src: DeviceArray, out: DeviceArray | None, rows: Rows) -> Op[DeviceArray]:
        name, scheduler = "gpu.copy()", self._scheduler
        task = scheduler.enter()
        if type(src) is not DeviceArray:
            raise _not_on_device(src, f"{name}: the source")
        source = src._block_on(scheduler, name)
        target = self._destination(out, src.shape, src.dtype, rows, name)
        block = target._block_on(scheduler, name)
        if block is source and src._layout.region(src._ptr).overlaps(
            target._layout.region(target._ptr)
        ):
            raise ValueError(f"{name}: the source and out overlap; copy to a new array first.")
        route = Route(accesses=[(source, src._region, READ), (block, target._region, OVERWRITE)])
        self._router.within(route, src, target, new=out is None)
        return scheduler.submit(
            task, name, DEVICE_ONLY, route.steps(), route.accesses, target, route.keep
        )

    def wait(self, things: tuple[DeviceArray, ...]) -> Op[None]:
        name, scheduler = "gpu.wait()", self._scheduler
        task = scheduler.enter()
        for thing in things:
            if type(thing) is not DeviceArray:
                raise _not_on_device(thing, f"{name}: each argument")
        return scheduler.follow(task, [(x._block_on(scheduler, name), x._region) for x in things])

    def _destination(
        self,
        out: DeviceArray | None,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        rows: Rows,
        name: str,
    ) -> DeviceArray:
        if out is None:
            return self._pool.new_array(new_layout(shape, dtype, *rows))
        if type(out) is not DeviceArray:
            raise _not_on_device(out, f"{name}: out")
        if rows[0] is not None:
            raise ValueError(f"{name}: out already has its layout, so leave out row_align.")
        if out._layout.shape != shape or out._layout.dtype is not dtype:
            _check_match(new_layout(shape, dtype), out._layout, name)
        return out

    def _new_result(self, layout: Layout, after: list[int]) -> NDArray[Any]:
        if layout.nbytes < _SMALLEST_LENT:
            return np.empty(layout.shape, layout.dtype)
        layout = new_layout(layout.shape, layout.dtype)
        lent = self._pinned.lend(layout)
        if lent is None:
            return pageable_array(layout, self._scheduler.portal, self._janitor)
        after.append(lent[1]._id)
        return lent[0]


def _not_on_device(value: object, what: str) -> TypeError:
    advice = "await it to get its array" if isinstance(value, Op) else "gpu.upload() makes one"
    return TypeError(f"{what} must be a DeviceArray, not {type(value).__name__}; {advice}.")


def _host_destination(out: object, src: Layout, name: str) -> NDArray[Any]:
    host = as_host_array(out, f"{name}: out")
    _check_match(src, new_layout(host.shape, host.dtype), name)
    flags = host.flags
    if not flags.writeable or isinstance(out, np.generic):
        raise ValueError(f"{name}: out is read-only; pass a writable array, or no out.")
    if not flags.c_contiguous and _may_overlap_itself(host):
        raise ValueError(
            f"{name}: out, with strides {host.strides}, has elements that share memory; "
            "pass a copy of it."
        )
    return host


def _may_overlap_itself(array: NDArray[Any]) -> bool:
    reach = array.itemsize
    for stride, count in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if count > 1 and stride < reach:
            return True
        reach += (count - 1) * stride
    return False


def _check_match(src: Layout, out: Layout, name: str) -> None:
    if src.dtype != out.dtype:
        raise TypeError(
            f"{name}: the source is {src.dtype} but out is {out.dtype}, and nothing is cast; "
            "convert with astype(), or reinterpret with view()."
        )
    if src.shape != out.shape:
        error = BufferOverflowError if src.nbytes > out.nbytes else ValueError
        raise error(
            f"{name}: the source has shape {src.shape} ({src.nbytes:,} bytes) but out has shape "
            f"{out.shape} ({out.nbytes:,} bytes); slice or reshape one to match the other."
        )
