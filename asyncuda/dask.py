"""asyncuda on Dask workers.

    client.register_plugin(asyncuda.dask.DevicePlugin())

    async def task(a):
        return await asyncuda.dask.device().upload(a)

Importing this makes a worker's `DeviceArray` serializable. It arrives on another worker as a
`DeviceArray` on that worker's device, and where there is no device, as a NumPy array.
"""

import asyncio
import copyreg
import errno
import itertools
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from dask.sizeof import sizeof
from distributed import Worker, WorkerPlugin, get_worker
from numpy.typing import NDArray

import asyncuda

__all__ = ["DevicePlugin", "device"]

_T = TypeVar("_T")


@dataclass
class _Seat:
    gpu: asyncuda.Device
    loop: asyncio.AbstractEventLoop
    claim: socket.socket

    def call(self, function: Callable[[], _T]) -> _T:
        """Dask serializes both on its loop and in threads."""
        if asyncio._get_running_loop() is self.loop:
            return function()

        async def on_loop() -> _T:
            return function()

        return asyncio.run_coroutine_threadsafe(on_loop(), self.loop).result()


_seats: dict[Worker, _Seat] = {}


class DevicePlugin(WorkerPlugin):
    """Opens a device on each worker's loop. The arguments are those of `asyncuda.open`.

    With no `device` and no `ASYNCUDA_DEVICE`, the workers of a host are spread over its GPUs.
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
        self._options = {
            "pinned_limit": pinned_limit,
            "device_limit": device_limit,
            "copy_threads": copy_threads,
        }
        asyncuda.open(device, **self._options)  # Only checks them: nothing opens unless awaited.

    async def setup(self, worker: Worker) -> None:
        number, claim = _claim_a_number()
        try:
            chosen = self._device
            if chosen is None and not os.environ.get("ASYNCUDA_DEVICE"):
                chosen = number % max(len(await asyncio.to_thread(asyncuda.devices)), 1)
            gpu = await asyncuda.open(chosen, **self._options)
        except BaseException:
            claim.close()
            raise
        _seats[worker] = _Seat(gpu, asyncio.get_running_loop(), claim)

    async def teardown(self, worker: Worker) -> None:
        if seat := _seats.pop(worker, None):
            seat.claim.close()
            await seat.gpu.aclose()


def _claim_a_number() -> tuple[int, socket.socket]:
    """The lowest that no other worker on this host has. The kernel frees it if the worker dies."""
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
    seat = _seats.get(get_worker())
    if seat is None:
        raise RuntimeError(
            "This worker has no device; call client.register_plugin(asyncuda.dask.DevicePlugin())."
        )
    return seat.gpu


def _take_apart(array: asyncuda.DeviceArray) -> tuple[Any, ...]:
    owner = array._live_block("Serializing").owner
    seat = next((seat for seat in list(_seats.values()) if seat.gpu._scheduler is owner), None)
    if seat is None:
        raise TypeError(f"{array!r} is not on a worker's device; download it, and send that.")
    download = seat.call(lambda: seat.gpu.download(array))
    # Dask's serializers cannot await. It runs them on its loop only for messages under 10 MiB.
    while not seat.call(download.done):
        time.sleep(0.0001)
    layout = array._layout
    padding = (layout.pitch, layout.row_axis) if layout.padded else (None, -1)
    return _put_together, (seat.call(download.result), *padding)


def _put_together(host: NDArray[Any], row_align: int | None, row_axis: int) -> object:
    seats = list(_seats.values())
    if not seats:
        return host
    seat = next((each for each in seats if each.loop is asyncio._get_running_loop()), seats[0])

    def upload() -> asyncuda.DeviceArray:
        array = seat.gpu.empty_like(host, row_align=row_align, row_axis=row_axis)
        seat.gpu.upload(host, out=array)  # Whoever uses the array follows this.
        return array

    return seat.call(upload)


copyreg.pickle(asyncuda.DeviceArray, _take_apart)
sizeof.register(asyncuda.DeviceArray, lambda array: array.nbytes)
