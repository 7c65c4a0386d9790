"""Uploads, downloads and copies on the device: checked here, carried out by the engine."""

from typing import Any

import numpy as np

from ._array import DeviceArray
from ._engine import COPY, DOWNLOAD, UPLOAD, ZERO, flat_address
from ._errors import BufferOverflowError
from ._hazards import OVERWRITE, READ
from ._host_array import as_host_array
from ._layout import Layout, new_layout
from ._memory.device import DevicePool
from ._memory.host import SLOW_TO_FREE, pageable_array, releaser
from ._memory.pinned import PinnedPool
from ._op import BORROWING, DEVICE_ONLY, Op
from ._scheduler import Scheduler
from ._tuning import KiB
from ._worker import Worker

_SMALLEST_LENT = 128 * KiB


class Transfers:
    def __init__(
        self, scheduler: Scheduler, pool: DevicePool, pinned: PinnedPool, pager: Worker
    ) -> None:
        self._scheduler = scheduler
        self._pool = pool
        self._pinned = pinned
        self._pager = pager

    def upload(self, src: object, out: DeviceArray | None) -> Op[DeviceArray]:
        name, scheduler = "gpu.upload()", self._scheduler
        task = scheduler.enter()
        host = as_host_array(src, f"{name}: the source")
        layout = new_layout(host.shape, host.dtype)
        address = _host_address(host, name)
        out = self._destination(out, layout, name)
        accesses = [(out._block_on(scheduler, name), None, OVERWRITE)]
        steps = [(UPLOAD, [(out._ptr, address, layout.nbytes)])] if layout.nbytes else []
        op = scheduler.submit(task, name, BORROWING, steps, accesses, out, host)
        if layout.nbytes >= SLOW_TO_FREE:
            op._on_done = releaser(host, self._pager)
        return op

    def download(self, src: DeviceArray, out: Any) -> Op[Any]:
        name, scheduler = "gpu.download()", self._scheduler
        task = scheduler.enter()
        _check_on_device(src, f"{name}: the source")
        accesses = [(src._block_on(scheduler, name), None, READ)]
        layout, after = src._layout, []
        if out is not None:
            host = as_host_array(out, f"{name}: out")
            _check_match(layout, new_layout(host.shape, host.dtype), name)
            if not host.flags.writeable:
                raise ValueError(f"{name}: out is read-only; pass a writable array, or no out.")
        elif layout.nbytes >= _SMALLEST_LENT and (lent := self._pinned.lend(layout)):
            out = host = lent[0]
            after.append(lent[1]._id)
        else:
            out = host = pageable_array(layout, scheduler.portal, self._pager)
        segment = (src._ptr, _host_address(host, name), layout.nbytes)
        steps = [(DOWNLOAD, [segment])] if layout.nbytes else []
        return scheduler.submit(task, name, BORROWING, steps, accesses, out, host, after)

    def copy(self, src: DeviceArray, out: DeviceArray | None) -> Op[DeviceArray]:
        name, scheduler = "gpu.copy()", self._scheduler
        task = scheduler.enter()
        _check_on_device(src, f"{name}: the source")
        source, layout = src._block_on(scheduler, name), src._layout
        out = self._destination(out, layout, name)
        target = out._block_on(scheduler, name)
        if source is target:
            raise ValueError(f"{name}: the source and out overlap; copy to a new array first.")
        accesses = [(source, None, READ), (target, None, OVERWRITE)]
        steps = [(COPY, [(out._ptr, src._ptr, layout.nbytes)])] if layout.nbytes else []
        return scheduler.submit(task, name, DEVICE_ONLY, steps, accesses, out)

    def empty(self, layout: Layout, *, zeroed: bool = False) -> DeviceArray:
        task = self._scheduler.enter()
        array = self._pool.new_array(layout)
        if zeroed and layout.nbytes:
            name = "gpu.zeros()"
            accesses = [(array._live_block(name), None, OVERWRITE)]
            steps = [(ZERO, [(array._ptr, 0, layout.nbytes)])]
            self._scheduler.submit(task, name, DEVICE_ONLY, steps, accesses, None)
        return array

    def wait(self, things: tuple[DeviceArray, ...]) -> Op[None]:
        name, scheduler = "gpu.wait()", self._scheduler
        task = scheduler.enter()
        for thing in things:
            _check_on_device(thing, f"{name}: each argument")
        return scheduler.follow(task, [(x._block_on(scheduler, name), None) for x in things])

    def _destination(self, out: DeviceArray | None, layout: Layout, name: str) -> DeviceArray:
        if out is None:
            return self._pool.new_array(layout)
        _check_on_device(out, f"{name}: out")
        _check_match(layout, out._layout, name)
        return out


def _host_address(host: np.ndarray[Any, Any], name: str) -> int:
    if not (host.flags.c_contiguous and host.dtype.isnative):
        raise ValueError(f"{name}: the host array must be C-contiguous, in native byte order.")
    return flat_address(host)


def _check_on_device(value: object, what: str) -> None:
    if not isinstance(value, DeviceArray):
        raise TypeError(f"{what} must be a DeviceArray, not {type(value).__name__}.")


def _check_match(src: Layout, out: Layout, name: str) -> None:
    if src.dtype != out.dtype:
        raise TypeError(f"{name}: the source is {src.dtype} but out is {out.dtype}.")
    if src.shape != out.shape:
        error = BufferOverflowError if src.nbytes > out.nbytes else ValueError
        raise error(
            f"{name}: the source has shape {src.shape} ({src.nbytes:,} bytes) but out has shape "
            f"{out.shape} ({out.nbytes:,} bytes); slice or reshape one to match the other."
        )
