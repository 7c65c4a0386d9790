"""Waiting for a device, and calling it from other tasks and threads."""

import gc
import threading
from contextlib import contextmanager

import anyio
import anyio.from_thread
import numpy as np
import pytest

import asyncuda

LOOPS = {
    "asyncio": ("asyncio", {}),
    "uvloop": ("asyncio", {"use_uvloop": True}),
    "trio": ("trio", {}),
}
every_loop = pytest.mark.parametrize("anyio_backend", LOOPS.values(), ids=LOOPS)
only_simulated = pytest.mark.parametrize("device", ["sim"], indirect=True)


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.001)


async def until_empty(gpu, pinned=0):
    def is_empty():
        gc.collect()  # A cancellation's traceback holds the frames, and they the arrays.
        now = gpu.statistics()
        assert min(now.device_in_use, now.pinned_in_use) >= 0
        return now.device_in_use == now.pinned_in_use - pinned == now.ops_in_flight == 0

    await until(is_empty)


async def download_until_lent(gpu, x):
    """Drop results until the pinned pool has grown for them, and return the first that it lends."""
    before = gpu.statistics().pinned_in_use
    with anyio.fail_after(20):
        while True:
            result = await gpu.download(x)
            if gpu.statistics().pinned_in_use > before:
                return result
            del result


async def is_pinned(gpu, array):
    """Ask the driver, once the pool has no more pinning to do."""
    gpu.statistics()
    await gpu._scheduler.follow(gpu._pinned._lane, ())
    resources, address = gpu._resources, array.ctypes.data
    found = resources.driver_thread.call(lambda: resources.driver.allocation_at(address))
    return bool(found) and address + array.nbytes - 1 in found


async def in_task(function, *args, **kwargs):
    """Call from another task, and so in another lane. An operation is returned, not awaited."""
    results = []

    async def call():
        results.append(function(*args, **kwargs))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call)
    return results[0]


async def let_device_work(gpu):
    """Finish some unrelated work, which gives anything that is free to run the time to."""
    for _ in range(3):
        await (await in_task(gpu.upload, np.zeros(4, np.float32)))


@contextmanager
def device_in_thread(device, **options):
    """For Hypothesis, which is synchronous. Gives `call(function, *args)` and the device."""
    with anyio.from_thread.start_blocking_portal() as portal:
        with portal.wrap_async_context_manager(asyncuda.open(device, **options)) as gpu:
            yield portal.call, gpu


class Gate:
    """Holds a function still on its thread."""

    def __init__(self):
        self._reached, self._open = threading.Event(), threading.Event()
        self.open = self._open.set

    def wait(self, *_):
        self._reached.set()
        assert self._open.wait(20)

    async def until_reached(self):
        await until(self._reached.is_set)
