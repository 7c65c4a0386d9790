"""asyncuda on Dask workers.

    client.register_plugin(asyncuda.dask.DevicePlugin())

    async def task(a):
        return await asyncuda.dask.device().upload(a)

    def plain_task(a):
        return asyncuda.dask.blocking_device().upload(a).result()

Importing this makes a worker's `DeviceArray` serializable. It arrives on another worker as a
`DeviceArray` on that worker's device, and where there is no device, as a NumPy array.
"""

import asyncio
import copyreg
import errno
import gc
import itertools
import logging
import os
import socket
import sys
import traceback
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn
from weakref import WeakKeyDictionary, WeakValueDictionary

from dask.sizeof import sizeof
from distributed import Status, Worker, WorkerPlugin, get_worker
from distributed.sizeof import safe_sizeof
from distributed.spill import SpillBuffer
from numpy.typing import NDArray

import asyncuda

from ._arrays.array import become, holder_of, layout_of, owner_of
from ._arrays.layout import array_layout
from ._copies.builder import TIGHT, Padding
from ._loop.shared import BorrowedLoop
from ._scheduler.failure import copy_of

__all__ = ["DevicePlugin", "blocking_device", "device"]


@dataclass
class _WorkerDevice:
    gpu: asyncuda.Device
    blocking: asyncuda.BlockingDevice  # The same device, for threads.
    loop: asyncio.AbstractEventLoop
    number: int
    claim: socket.socket
    settings: dict[str, Any]  # The arguments that `gpu` was opened with.
    # By id, the arrays that have arrived and found no room.
    homeless: WeakValueDictionary[int, asyncuda.DeviceArray] = field(
        default_factory=WeakValueDictionary
    )

    def download(self, array: asyncuda.DeviceArray) -> NDArray[Any]:
        """Block until it is down. Dask serializes in threads, but small messages on its loop."""
        if asyncio._get_running_loop() is not self.loop:
            return self.blocking.download(array).result()  # type: ignore[no-any-return]
        op = self.gpu.download(array)
        self.gpu._scheduler.wakeups.block_loop_until(op.done)
        return op.result()

    def is_usable(self) -> bool:
        try:
            self.gpu.empty(0, "uint8")
        except (asyncuda.ClosedError, asyncuda.DeviceLostError):
            return False
        return True


_worker_devices: dict[Worker, _WorkerDevice] = {}
# Two clients may register at once, and opening takes a while.
_locks: WeakKeyDictionary[Worker, asyncio.Lock] = WeakKeyDictionary()
_weighing_for_spill = ContextVar("_weighing_for_spill", default=False)


class DevicePlugin(WorkerPlugin):
    """Opens a device on each worker's loop. The arguments are those of `asyncuda.open`.

    With no `device` and no `ASYNCUDA_DEVICE`, the workers of a host are spread over its GPUs.

    Registering it again keeps each worker's device and arrays. With other arguments it opens a new
    device, or raises `RuntimeError` and keeps the old one if that still has arrays.
    """

    name = "asyncuda"

    def __init__(
        self,
        device: int | Literal["sim"] | None = None,
        *,
        pinned_limit: int | None = None,
        device_limit: int | None = None,
        copy_threads: int | None = None,
    ) -> None:
        self._device = device
        self._options: dict[str, Any] = {
            "pinned_limit": pinned_limit,
            "device_limit": device_limit,
            "copy_threads": copy_threads,
        }
        asyncuda.open(device, **self._options)  # Only checks them: nothing opens unless awaited.

    async def setup(self, worker: Worker) -> None:
        if isinstance(worker.data, SpillBuffer):
            worker.data.weight = worker.data.fast.weight = _host_bytes
        async with _locks.setdefault(worker, asyncio.Lock()):
            entry = _worker_devices.get(worker)
            if entry and entry.is_usable():
                settings = await self._settings(entry.number)
                if settings == entry.settings:
                    return
                _check_unused(entry, settings)
            try:
                await _close(worker)
            except asyncuda.AsyncudaError:
                logging.getLogger(__name__).exception("The replaced device had an unseen error.")
            await self._open(worker)

    async def teardown(self, worker: Worker) -> None:
        others = [each for each in worker.plugins.values() if each is not self]
        is_wanted = any(isinstance(each, DevicePlugin) for each in (*others, _plugin_being_added()))
        if worker.status == Status.closing or not is_wanted:
            async with _locks.setdefault(worker, asyncio.Lock()):
                await _close(worker)

    def transition(self, key: object, start: str, finish: str, **kwargs: object) -> None:
        """Before a task starts, there may be room for the arrays that had found none."""
        for entry in _worker_devices.values() if finish == "executing" else ():
            for at, array in list(entry.homeless.items()):
                holder: Any = holder_of(array)
                with suppress(asyncuda.AsyncudaError):
                    become(array, _upload(entry, holder.content, holder.padding))
                    del entry.homeless[at]

    async def _settings(self, number: int) -> dict[str, Any]:
        chosen = self._device
        if chosen is None and not os.environ.get("ASYNCUDA_DEVICE"):
            chosen = number % max(len(await asyncio.to_thread(asyncuda.devices)), 1)
        return {"device": chosen, **self._options}

    async def _open(self, worker: Worker) -> None:
        number, claim = _claim_a_number()
        try:
            settings = await self._settings(number)
            loop = BorrowedLoop()
            gpu = await asyncuda.open(**settings)._open(loop)
        except BaseException:
            claim.close()
            raise
        _worker_devices[worker] = _WorkerDevice(
            gpu,
            asyncuda.BlockingDevice(gpu, loop),
            asyncio.get_running_loop(),
            number,
            claim,
            settings,
        )


async def _close(worker: Worker) -> None:
    if entry := _worker_devices.pop(worker, None):
        entry.claim.close()
        await entry.gpu.aclose()


def _plugin_being_added() -> object:
    """The plugin that replaces ours, if any. Only the stack tells replacing from removing.

    Waiting to see whether a `setup` follows would let unregistering return before the device is
    closed, and lose the errors that closing raises.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_qualname == "Worker.plugin_add":
            return frame.f_locals.get("plugin")
    return None


def _check_unused(entry: _WorkerDevice, wanted: dict[str, Any]) -> None:
    if entry.gpu.statistics().device_in_use:
        gc.collect()  # A failed task's traceback may be all that holds them.
    if held := entry.gpu.statistics().device_in_use:
        changes = ", ".join(
            f"{name}={value!r} (it has {entry.settings[name]!r})"
            for name, value in wanted.items()
            if value != entry.settings[name]
        )
        raise RuntimeError(
            f"DevicePlugin cannot reopen this worker's device with {changes}, since it holds "
            f"{held:,} bytes of arrays. They and the device are unchanged; release their futures "
            "and register again."
        )


def _claim_a_number() -> tuple[int, socket.socket]:
    """Claim the lowest number that is free on this host. Linux frees it if the worker dies."""
    for number in itertools.count():
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(
                f"\0asyncuda-worker-{os.getuid()}-{number}"
            )  # Only a name: it never listens.
        except OSError as error:
            claim.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            break
    return number, claim


def device() -> asyncuda.Device:
    """This worker's device. Call it in an `async def` task, which runs on the worker's loop."""
    return _this_workers().gpu


def blocking_device() -> asyncuda.BlockingDevice:
    """The same device, with the same arrays, for a plain `def` task."""
    return _this_workers().blocking


def _this_workers() -> _WorkerDevice:
    try:
        entry = _worker_devices.get(get_worker())
    except ValueError:  # It is outside a task, as under `client.run` or on a task's own thread.
        entries = list(_worker_devices.values())
        if len(entries) != 1:
            raise RuntimeError(
                f"This is no task, and its process has {len(entries)} workers with a device. Call "
                "it in a task; map_blocks needs dtype= or meta=, or it tries the function here."
            ) from None
        [entry] = entries
    if entry is None:
        raise RuntimeError(
            "This worker has no device; call client.register_plugin(asyncuda.dask.DevicePlugin())."
        )
    return entry


@dataclass
class _Undelivered:
    """Stands for the memory of an array that could not be sent or received.

    Dask retries a failed transfer for ever, so the error waits for the task that uses the array.
    """

    content: NDArray[Any] | Exception  # What to send on, to a worker that may have room.
    padding: Padding
    error: Exception

    @property
    def item(self) -> NoReturn:
        raise copy_of(self.error)

    def end(self) -> None:
        """It has no memory to free."""


def _take_apart(array: asyncuda.DeviceArray) -> tuple[Any, ...]:
    owner, holder, layout = owner_of(array), holder_of(array), layout_of(array)
    entry = next(
        (entry for entry in list(_worker_devices.values()) if entry.gpu._scheduler is owner), None
    )
    if entry is None:
        raise TypeError(f"{array!r} is not on a worker's device; download it, and send that.")
    if isinstance(holder, _Undelivered):
        return _put_together, (holder.content, layout.shape, layout.dtype, holder.padding)
    try:
        content: object = entry.download(array)
    except (asyncuda.AsyncudaError, ValueError) as error:
        content = bare = copy_of(error)
        bare.__cause__ = bare.__context__ = None  # A user's class may not survive pickling.
    padding = (layout.pitch, layout.row_axis) if layout.padded else TIGHT
    return _put_together, (content, layout.shape, layout.dtype, padding)


def _put_together(
    content: NDArray[Any] | Exception, shape: tuple[int, ...], dtype: Any, padding: Padding
) -> object:
    entries = list(_worker_devices.values())
    if not entries:
        if isinstance(content, Exception):
            raise content
        return content
    entry = next((each for each in entries if each.loop is asyncio._get_running_loop()), entries[0])
    if isinstance(content, Exception):
        holder = _Undelivered(content, padding, content)
    else:
        try:
            return _upload(entry, content, padding)
        except asyncuda.AsyncudaError as error:
            error.add_note("The array came from another worker, and this one could not take it.")
            holder = _Undelivered(content, padding, copy_of(error))
    array = asyncuda.DeviceArray(entry.gpu._scheduler, holder, array_layout(dtype, shape), 0)
    if not isinstance(content, Exception):
        entry.homeless[id(array)] = array
    return array


def _upload(entry: _WorkerDevice, host: NDArray[Any], padding: Padding) -> asyncuda.DeviceArray:
    align, axis = padding
    array: asyncuda.DeviceArray = entry.blocking.empty_like(host, row_align=align, row_axis=axis)
    entry.blocking.upload(host, out=array)  # Whoever uses the array follows this.
    return array


def _size(array: asyncuda.DeviceArray) -> int:
    """Dask needs the whole size to place tasks, and to serialize big arrays off its loop."""
    return sys.getsizeof(array) if _weighing_for_spill.get() else array.nbytes


def _host_bytes(key: object, value: object) -> int:
    """What spilling a value would free. Its device arrays may lie at any depth."""
    token = _weighing_for_spill.set(True)
    try:
        return int(safe_sizeof(value))
    finally:
        _weighing_for_spill.reset(token)


copyreg.pickle(asyncuda.DeviceArray, _take_apart)
sizeof.register(asyncuda.DeviceArray, _size)
