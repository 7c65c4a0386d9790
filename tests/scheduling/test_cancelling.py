import anyio
import numpy as np
import pytest
from support import (
    MiB,
    assert_same,
    every_loop,
    in_task,
    let_device_work,
    noise,
    only_simulated,
    until_empty,
)

import asyncuda

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("either_wait")]


@every_loop
async def test_a_queued_copy_is_withdrawn_while_the_kernel_before_it_runs(gpu, kernels):
    x, out = gpu.zeros(8, np.float32), np.full(8, -1, np.float32)
    async with kernels.held(x, x, 1) as slow:
        op = gpu.download(x, out=out)
        with anyio.move_on_after(0):
            await op
        assert op.done()
        assert not slow.done()
    with pytest.raises(asyncuda.AbortedError, match="cancelled"):
        await op
    assert (await gpu.download(x) == 1).all()
    assert (out == -1).all()


@every_loop
async def test_the_waiter_of_a_running_kernel_leaves_at_once(gpu, kernels):
    x = gpu.zeros(8, np.float32)
    async with kernels.held(x, x, 1) as slow:
        with anyio.move_on_after(0) as scope:
            await slow
        assert scope.cancelled_caught
        assert not slow.done()
    assert (await gpu.download(x) == 1).all()


async def test_what_follows_a_withdrawn_operation_still_follows_its_predecessors(gpu, kernels):
    x = gpu.zeros(8, np.float32)
    async with kernels.held(x, x, 1):
        withdrawn = await in_task(gpu.upload, noise(8), out=x)
        withdrawn.cancel()
        with pytest.raises(asyncuda.AbortedError):
            await withdrawn
        later = await in_task(gpu.upload, noise(8, seed=1), out=x)
        await let_device_work(gpu)
        assert not later.done()
    assert_same(await gpu.download(x), noise(8, seed=1))


@pytest.mark.parametrize("known_at_the_call", [False, True])
async def test_a_withdrawn_write_spoils_all_downstream_until_overwritten(
    gpu, kernels, known_at_the_call
):
    w, x, y = (gpu.zeros(8, np.float32) for _ in range(3))
    async with kernels.held(w, w, 1):
        upload = gpu.upload(noise(8), out=x)
        if known_at_the_call:
            with anyio.move_on_after(0):
                await upload
        launch, download = kernels.add(x, y, 1), await in_task(gpu.download, y)
        upload.cancel()
        for op in (launch, download, gpu.download(y), gpu.wait(x)):
            with pytest.raises(asyncuda.AbortedError, match="never written") as caught:
                await op
            assert "gpu.upload() was cancelled" in str(caught.value.__cause__)
    gpu.upload(noise(8), out=y)
    assert_same(await gpu.download(y), noise(8))


@only_simulated
async def test_a_big_copy_stops_at_its_next_chunk(gpu, sim):
    x = gpu.empty(64 * MiB, np.uint8)
    pause = sim.paused()

    def pause_after_three_chunks(call):
        if call == "cuMemcpyHtoDAsync" and sim._api.calls[call] == 3:
            pause.__enter__()
        return 0

    sim._api.call_hooks.append(pause_after_three_chunks)
    op = gpu.upload(np.zeros(x.shape, np.uint8), out=x)
    while sim._api.calls["cuMemcpyHtoDAsync"] < 3:
        await anyio.sleep(0)
    op.cancel()
    with pytest.raises(asyncuda.AbortedError):
        await op
    pause.__exit__(None, None, None)
    assert sim._api.calls["cuMemcpyHtoDAsync"] <= 4


@every_loop
@only_simulated
async def test_cancelling_ends_on_a_paused_device(gpu, sim):
    x = gpu.zeros(8, np.float32)
    with sim.paused():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(gpu.download, x)
            tasks.start_soon(gpu.upload, noise(8))
            await anyio.wait_all_tasks_blocked()
            assert gpu.statistics().ops_in_flight >= 2
            tasks.cancel_scope.cancel()
    await gpu.wait()
    assert gpu.statistics().ops_in_flight == 0


@every_loop
@pytest.mark.parametrize("sizes", [(MiB, 16 * MiB), (16 * MiB, MiB)])
async def test_a_cancelled_group_returns_each_buffer_once(gpu, sizes):
    async def up():
        await gpu.upload(await gpu.pinned(sizes[0], np.uint8))
        tasks.cancel_scope.cancel()

    async def down():
        await gpu.download(gpu.zeros(sizes[1], np.uint8))
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(up)
        tasks.start_soon(down)
    await until_empty(gpu)
