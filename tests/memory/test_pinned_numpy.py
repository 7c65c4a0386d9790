import asyncio

import anyio
import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name
from support import (
    KiB,
    MiB,
    assert_same,
    every_loop,
    is_pinned,
    noise,
    only_simulated,
    run_child,
    until,
    until_empty,
)

import asyncuda

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("alone_on_the_gpu")]
U1 = np.uint8


@every_loop
async def test_big_arrays_are_pinned_and_small_ones_are_not(gpu):
    a, staging = noise(MiB), gpu.statistics().pinned_bytes
    with gpu.pinned_numpy():
        big, small = -a, np.ones(KiB)
    after = -a
    assert get_handler_name() == "default_allocator"
    assert gpu.statistics().pinned_in_use == big.nbytes
    assert_same(await gpu.download(await gpu.upload(big)), after)
    assert [await is_pinned(gpu, each) for each in (big, small, after)] == [True, False, False]
    assert gpu._pinned.holds(big.ctypes.data)
    del big
    await until_empty(gpu)
    await gpu.trim()
    assert gpu.statistics().pinned_bytes == staging


async def test_a_buffer_is_reused_with_no_turn_of_the_loop_and_zeros_are_zero(gpu):
    with gpu.pinned_numpy():
        address = np.ones(MiB, U1).ctypes.data
        zeros = np.zeros(MiB - 100, U1)
    assert zeros.ctypes.data == address and not zeros.any()


async def test_arrays_are_ordinary_past_half_the_limit(device):
    async with asyncuda.open(device, pinned_limit=16 * MiB) as gpu:
        held = await gpu.pinned(3 * MiB, U1)
        with gpu.pinned_numpy():
            arrays = [np.full(2 * MiB, n, U1) for n in range(4)]
        assert [await is_pinned(gpu, a) for a in arrays] == [True, True, False, False]
        assert gpu.statistics().pinned_in_use == held.nbytes + 4 * MiB


async def test_idle_buffers_make_way_for_other_sizes(device):
    async with asyncuda.open(device, pinned_limit=16 * MiB) as gpu:
        with gpu.pinned_numpy():
            for size in range(MiB, 8 * MiB, 700 * KiB):
                assert await is_pinned(gpu, np.ones(size, U1))
                assert gpu.statistics().pinned_bytes <= 16 * MiB
        assert await is_pinned(gpu, await gpu.pinned(12 * MiB, U1))


@every_loop
async def test_a_free_on_another_thread_wakes_a_task_that_waits_for_room(device):
    async with asyncuda.open(device, pinned_limit=16 * MiB) as gpu:
        with gpu.pinned_numpy():
            hoard = [np.ones(6 * MiB, U1)]
        with anyio.fail_after(20):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(gpu.pinned, 10 * MiB, U1)
                await until(lambda: gpu._pinned._wait_queue.waiting)
                assert await is_pinned(gpu, hoard[0])
                await anyio.to_thread.run_sync(hoard.clear)


async def test_resizing_keeps_the_values(gpu):
    values = noise(MiB, U1)
    with gpu.pinned_numpy():
        a, small = values.copy(), values[:10].copy()
        for size in (3 * MiB, 3 * MiB - 1, MiB):
            a.resize(size, refcheck=False)
            assert (a[:MiB] == values).all() and not a[MiB:].any()
            assert await is_pinned(gpu, a)
        small.resize(MiB, refcheck=False)
        parsed = np.fromstring("7 " * 100_000, sep=" ")  # Resizes without the GIL.
    a.resize(10, refcheck=False)
    assert_same(a, small[:10])
    assert parsed.sum() == 700_000
    await until_empty(gpu)


async def test_threads_share_the_block(device):
    def churn(seed):
        for size in np.random.default_rng(seed).integers(200 * KiB, 2 * MiB, 100):
            a = np.zeros(size, U1)
            assert not a.any()
            a += seed
            assert a.min() == a.max() == seed

    async with asyncuda.open(device, pinned_limit=16 * MiB) as gpu:
        with gpu.pinned_numpy():
            assert await is_pinned(gpu, await asyncio.to_thread(np.ones, MiB))
            work = asyncio.gather(*(asyncio.to_thread(churn, seed) for seed in (1, 2, 3)))
            while not work.done():
                await gpu.trim()
                assert gpu.statistics().pinned_bytes <= 16 * MiB
                await asyncio.sleep(0)
            await work
        await until_empty(gpu)


async def test_it_reaches_child_tasks_only_and_ends_for_them_too(gpu):
    async def make(event):
        await event.wait()
        return np.ones(MiB, U1)

    inside, after = asyncio.Event(), asyncio.Event()
    stranger = asyncio.create_task(make(inside))
    with gpu.pinned_numpy():
        early, late = asyncio.create_task(make(inside)), asyncio.create_task(make(after))
        with gpu.pinned_numpy():
            nested = np.ones(MiB, U1)
        inside.set()
        arrays = [nested, np.ones(MiB, U1), await early, await stranger]
    after.set()
    arrays.append(await late)
    assert [await is_pinned(gpu, a) for a in arrays] == [True, True, True, False, False]


async def test_arrays_outlive_the_device(gpu, device):
    other = await asyncuda.open(device)
    with other.pinned_numpy():
        a = np.full(MiB, 7, U1)
        assert await is_pinned(other, a)
        unseen = np.full(2 * MiB, 7, U1)
        await other.aclose()
        late = np.full(MiB, 7, U1)
    a.resize(2 * MiB, refcheck=False)
    for each in (a, unseen, late):
        assert (each[:MiB] == 7).all() and not await is_pinned(gpu, each)
    with pytest.raises(asyncuda.ClosedError), other.pinned_numpy():
        pass


@only_simulated
async def test_an_array_that_cannot_be_pinned_is_an_ordinary_one(gpu, sim):
    before = gpu.statistics()
    sim.fail_next("pin")
    with gpu.pinned_numpy():
        a = np.full(MiB, 7, U1)
    assert not await is_pinned(gpu, a) and gpu.statistics() == before
    assert set(await gpu.download(await gpu.upload(a))) == {7}


def test_a_forked_child_reads_frees_and_makes_arrays(device):
    child = run_child(
        device,
        """
        import threading

        def churn(stop):
            while not stop.is_set():
                np.empty(MiB, "u1")

        async def main():
            global kept
            async with asyncuda.open() as gpu:
                with gpu.pinned_numpy():
                    kept, stop = np.full(MiB, 7, "u1"), threading.Event()
                    assert await is_pinned(gpu, kept)
                    work = asyncio.create_task(asyncio.to_thread(churn, stop))
                    await asyncio.sleep(0)
                    for _ in range(5):
                        if not (pid := os.fork()):
                            is_right = (kept == 7).all()
                            kept[:] = 1
                            del kept
                            os._exit(0 if is_right and not np.zeros(MiB, "u1").any() else 1)
                        assert os.waitpid(pid, 0)[1] == 0
                    stop.set()
                    await work
                    print(set((await gpu.download(await gpu.upload(kept))).tolist()))

        asyncio.run(main())
        """,
    )
    assert (child.returncode, child.stdout) == (0, "{7}\n"), child.stderr
