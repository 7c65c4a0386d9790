"""Choosing a device and opening it."""

import os
from collections.abc import Callable, Generator
from functools import partial
from types import TracebackType
from typing import Any, Literal

from .._copies.copy_kernels import load_copy_kernels
from .._cuda.backend import Backend
from .._cuda.resources import Limits, Resources
from .._cuda.teardown import Teardown
from .._engine.tuning import SMALLEST_PINNED_LIMIT
from .._errors import DeviceLostError
from .._interop.streams import consumer_streams
from .._loop.backends import LateLoop, Loop, load_anyio, running_loop
from .._loop.wakeups import Wakeups
from .._scheduler.scheduler import Scheduler
from .._sim import Simulator
from .._util import whole_number
from .close import Closer
from .device import Device

_MOST_THREADS = 256


def open(
    device: int | Simulator | Literal["sim"] | None = None,
    *,
    pinned_limit: int | None = None,
    device_limit: int | None = None,
    copy_threads: int | None = None,
    run_threads: int = 1,
) -> "Opening":
    """Open a GPU, by `async with`, or by `await` and later `await gpu.aclose()`.

    Args:
        device: An ordinal, a `Simulator` or `"sim"`. By default `ASYNCUDA_DEVICE`, or else 0.
        pinned_limit: The most host memory to pin, in bytes. By default 4 GiB or a quarter of the
            process's memory, whichever is less.
        device_limit: The most device memory for arrays, in bytes. By default all of it.
        copy_threads: Threads that stage pageable memory. By default seven for every eight CPUs,
            up to 14.
        run_threads: Threads that call the functions given to `run`. More help only if those block.
    """
    if pinned_limit is not None:
        pinned_limit = whole_number(pinned_limit, "pinned_limit, in bytes,", SMALLEST_PINNED_LIMIT)
    if device_limit is not None:
        device_limit = whole_number(device_limit, "device_limit, in bytes,", 1)
    if copy_threads is not None:
        copy_threads = whole_number(copy_threads, "copy_threads", 1, _MOST_THREADS)
    run_threads = whole_number(run_threads, "run_threads", 1, _MOST_THREADS)
    return Opening(_choose(device), Limits(pinned_limit, device_limit, copy_threads, run_threads))


def _choose(device: object) -> int | Simulator:
    if device is None:
        setting = os.environ.get("ASYNCUDA_DEVICE", "").strip() or "0"
        if setting != "sim" and not setting.isdecimal():
            raise ValueError(f'ASYNCUDA_DEVICE must be an ordinal or "sim", not {setting!r}')
        device = setting if setting == "sim" else int(setting)
    if isinstance(device, Simulator):
        return device
    if isinstance(device, str):
        if device != "sim":
            raise ValueError(f'device must be an ordinal, a Simulator or "sim", not {device!r}')
        return Simulator()
    return whole_number(device, "The device's ordinal", 0)


class Opening:
    """What `open` returns: await it, or enter it."""

    def __init__(self, device: int | Simulator, limits: Limits) -> None:
        self._device = device
        self._limits = limits

    def __await__(self) -> Generator[Any, Any, Device]:
        return self._open(None).__await__()

    async def __aenter__(self) -> Device:
        self._opened = await self._open(None)
        return self._opened

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not isinstance(error, GeneratorExit):  # There is no loop left to wait on.
            await self._opened._closer.close(error)

    async def _open(self, loop: Loop | None) -> Device:
        wakeups, closer, acquire = _prepare(self._device, self._limits, loop or running_loop())
        try:
            resources = await wakeups.run(closer.driver_thread.submit, acquire)
            return _assemble(wakeups, resources, closer)
        except BaseException as error:
            await closer.close(error)
            raise


def open_without_loop(device: int | Simulator) -> Device:
    """Block until it is open. It joins the first loop that uses it."""
    wakeups, closer, acquire = _prepare(device, Limits(), LateLoop())
    try:
        resources = closer.driver_thread.call(acquire)
    except BaseException:
        closer.close_without_loop()
        raise
    return _assemble(wakeups, resources, closer)


def _prepare(
    device: int | Simulator, limits: Limits, loop: Loop
) -> tuple[Wakeups, Closer, Callable[[], Resources]]:
    """The function that it returns does the slow part of opening, on the driver thread."""
    backend = device._backend if isinstance(device, Simulator) else Backend(device)
    wakeups, teardown = Wakeups(loop), Teardown()
    find_streams = partial(consumer_streams, backend.ordinal)

    def acquire() -> Resources:
        load_anyio(loop.library)
        return Resources(
            backend, limits, teardown, wakeups.wakeup_fd, find_streams, load_copy_kernels
        )

    return wakeups, Closer(wakeups, backend, teardown), acquire


def _assemble(wakeups: Wakeups, resources: Resources, closer: Closer) -> Device:
    on_fault = partial(_on_fault, resources.backend)
    closer.scheduler = Scheduler(
        wakeups, resources.engine, resources.exports, on_fault, resources.tuning.stays_awake
    )
    return Device(closer.scheduler, resources, closer)


def _on_fault(backend: Backend, error: DeviceLostError) -> None:
    backend.explain(error)
    backend.driver.faults.setdefault(backend.ordinal, error)
