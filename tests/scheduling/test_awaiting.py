"""An Op among asyncio's own tools, under pytest-asyncio."""

import asyncio

import numpy as np
import pytest
from support import Kernels, MiB, assert_same, noise, only_simulated

import asyncuda

pytestmark = [pytest.mark.asyncio, pytest.mark.usefixtures("either_wait")]


async def test_an_op_works_wherever_an_awaitable_or_a_coroutine_does(gpu):
    op = gpu.upload(noise(8))
    async with asyncio.TaskGroup() as group:
        task = group.create_task(op)
        results = await asyncio.gather(
            op, asyncio.wait_for(op, 20), asyncio.ensure_future(op), asyncio.shield(op)
        )
    assert all(x is op.result() for x in [*results, task.result(), await op, await op])
    assert op.done()
    assert op.cancel() is False


async def test_awaiting_always_yields(gpu):
    op = gpu.wait()
    await op
    ran = []
    asyncio.get_running_loop().call_soon(ran.append, True)
    await op
    assert ran


async def test_awaiting_yields_even_if_the_work_is_over_but_not_reaped(gpu):
    out = np.ones(8, np.float32)
    op = gpu.download(await gpu.upload(np.zeros(8, np.float32)), out=out)
    while out[-1]:
        pass
    ran = []
    asyncio.get_running_loop().call_soon(ran.append, True)
    await op
    assert ran


@only_simulated
async def test_result_before_done_says_to_await(gpu, sim):
    with sim.paused(), pytest.raises(asyncio.InvalidStateError, match="await it"):
        gpu.upload(noise(8)).result()


async def test_polling_done_sees_progress_without_the_loop(gpu):
    op = gpu.upload(noise(8))
    while not op.done():
        pass
    assert op.result().shape == (8,)


@only_simulated
async def test_only_the_last_waiter_cancels(gpu, sim):
    with sim.paused():
        op = gpu.upload(noise(8))
        first, second = asyncio.ensure_future(op), asyncio.ensure_future(op)
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        assert not op.done()
    assert (await second).shape == (8,)


@only_simulated
async def test_a_task_cancelled_before_it_starts_cancels_its_op(gpu, sim):
    with sim.paused():
        op = gpu.upload(noise(8))
        task = asyncio.create_task(op)
        task.cancel()
        await asyncio.wait([task])
    assert task.cancelled()
    with pytest.raises(asyncuda.AbortedError):
        op.result()


async def test_a_copy_cancelled_again_and_again_still_ends_before_its_waiter(gpu):
    x = gpu.zeros(64 * MiB, np.uint8)
    await gpu.wait()
    out = np.ones(x.shape, np.uint8)
    op = gpu.download(x, out=out)

    async def wait():
        try:
            await op
        finally:
            assert op.done()

    task = asyncio.create_task(wait())
    await asyncio.sleep(0)  # A task that is cancelled before it starts never awaits the copy.
    while out[0] and not task.done():
        await asyncio.sleep(0)
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled() or task.result() is None
    out[:] = 9
    await gpu.download(x)
    assert (out == 9).all()


async def test_a_timed_out_kernel_keeps_its_memory(gpu):
    kernels = await Kernels.load(gpu)
    x = gpu.zeros(1000, np.float32)
    op, release = await kernels.start_held(x, x, 1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(op, 0.001)
    del x

    async def upload():
        return await gpu.upload(noise(1000))

    pattern = await asyncio.create_task(upload())
    assert not op.done()
    release()
    await op
    assert_same(await gpu.download(pattern), noise(1000))
