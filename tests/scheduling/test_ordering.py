from types import SimpleNamespace

import anyio
import numpy as np
import pytest
from support import MiB, assert_same, every_loop, in_task, let_device_work, noise, only_simulated

pytestmark = pytest.mark.anyio


@every_loop
async def test_a_task_runs_in_order_without_awaiting(gpu, kernels):
    a = noise(1000)
    x = gpu.empty_like(a)
    gpu.upload(a, out=x)
    for _ in range(100):
        kernels.add(x, x, 1)
    assert_same(await gpu.download(await gpu.copy(x)), a + 100)


async def test_unrelated_operations_of_one_task_keep_their_order(gpu, kernels):
    x = gpu.zeros(8, np.float32)
    async with kernels.held(x, x, 1):
        later = gpu.upload(noise(8))
        await let_device_work(gpu)
        assert not later.done()
    await later


async def test_a_read_in_another_task_follows_the_write(gpu, kernels):
    x = gpu.zeros(MiB, np.float32)
    out = await gpu.pinned(MiB, np.float32)
    out[:] = -1
    async with kernels.held(x, x, 5):
        read = await in_task(gpu.download, x, out=out)
        await let_device_work(gpu)
        assert not read.done()
    await read
    assert out[-1] == 5
    assert (out == 5).all()


async def test_a_write_in_another_task_follows_the_read(gpu, kernels):
    a = noise(1000)
    x, y = await gpu.upload(a), gpu.empty_like(a)
    async with kernels.held(x, y, 1):
        write = await in_task(gpu.upload, -a, out=x)
        await let_device_work(gpu)
        assert not write.done()
    assert_same(await gpu.download(y), a + 1)
    assert_same(await gpu.download(x), -a)


async def test_writes_in_two_tasks_land_in_call_order(gpu, kernels):
    x = gpu.zeros(1000, np.float32)
    async with kernels.held(x, x, 1):
        await in_task(gpu.upload, noise(1000), out=x)
        await let_device_work(gpu)
    assert_same(await gpu.download(x), noise(1000))


async def test_reads_and_unrelated_work_do_not_wait(gpu, kernels):
    a = noise(1000)
    x, y, z = await gpu.upload(a), gpu.empty_like(a), gpu.empty_like(a)
    async with kernels.held(x, y, 1) as slow:
        await in_task(kernels.add, x, z, 2)
        assert_same(await (await in_task(gpu.download, z)), a + 2)
        assert not slow.done()


async def test_dropped_memory_is_not_reused_under_a_reader(gpu, kernels):
    a = noise(1000)
    x, y = await gpu.upload(a), gpu.empty_like(a)
    _, release = await kernels.start_held(x, y, 0)
    del x
    await (await in_task(gpu.upload, -a))
    release()
    assert_same(await gpu.download(y), a)


async def test_wait_covers_the_task_and_the_given_arrays(gpu, kernels):
    x = gpu.zeros(8, np.float32)
    async with kernels.held(x, x, 1):
        own, on_array = gpu.wait(), await in_task(gpu.wait, x)
        await (await in_task(gpu.wait))
        await let_device_work(gpu)
        assert not own.done()
        assert not on_array.done()
    assert await own is await on_array is None


@every_loop
async def test_more_tasks_than_streams(gpu, kernels):
    total = gpu.zeros(64, np.float32)

    async def trip(seed):
        a = noise(64, seed=seed)
        x = await gpu.upload(a)
        kernels.add(x, x, seed)
        kernels.add(total, total, 1)
        assert_same(await gpu.download(x), a + seed)

    async with anyio.create_task_group() as tasks:
        for seed in range(100):
            tasks.start_soon(trip, seed)
    assert (await gpu.download(total) == 100).all()


@only_simulated
@pytest.mark.parametrize("kind", ["cuda_stream", "cuda_event"])
async def test_a_foreign_stream_or_event_holds_back_the_task_that_waits(gpu, sim, kernels, kind):
    """A held kernel's stream plays the foreign one. test_interop_gpu.py uses PyTorch's."""
    x, api = gpu.zeros(8, np.float32), sim._api

    def wait_and_upload(foreign):
        gpu.wait(foreign)
        return gpu.upload(noise(8))

    async with kernels.held(x, x, 1):
        (handle,) = (key for key, stream in api.streams.streams.items() if stream.running)
        if kind == "cuda_event":
            api.cuCtxSetCurrent(gpu._resources.context)
            stream, handle = handle, api.cuEventCreate(0)[1]
            api.cuEventRecord(handle, stream)
        upload = await in_task(wait_and_upload, SimpleNamespace(**{kind: handle}))
        await let_device_work(gpu)
        assert not upload.done()
    assert_same(await gpu.download(await upload), noise(8))
