import numpy as np
import pytest
from support import KiB, MiB, assert_same, download_until_lent, in_task, is_pinned, noise, until

import asyncuda
from asyncuda._arrays.layout import array_layout
from asyncuda._memory.pageable import PageableArrays

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("alone_on_the_gpu")]
U1 = np.uint8
sizes = pytest.mark.parametrize("size", [200 * KiB, 3 * MiB, 17 * MiB])


@sizes
async def test_results_that_are_kept_pin_nothing(gpu, size):
    x, before = await gpu.upload(noise(size, U1)), gpu.statistics()
    kept = [await gpu.download(x) for _ in range(3)]
    assert gpu.statistics() == before
    assert_same(kept[0], noise(size, U1))


@sizes
async def test_a_loop_of_downloads_ends_up_in_pinned_memory(gpu, size):
    x, staging = await gpu.upload(noise(size, U1)), gpu.statistics().pinned_bytes
    result = await download_until_lent(gpu, x)
    assert await is_pinned(gpu, result)
    assert_same(result, noise(size, U1))
    assert gpu.statistics().pinned_bytes - staging == max(size, 2 * MiB)


async def test_the_pool_grows_for_every_array_of_a_structure(gpu):
    arrays = [gpu.zeros(2 * MiB, U1) for _ in range(4)]
    for lent in (0, 0, 4):
        results = await gpu.download(arrays)
        assert sum([await is_pinned(gpu, each) for each in results]) == lent
        del results


async def test_a_download_does_not_wait_for_room_that_is_being_pinned(gpu, kernels):
    x, y = gpu.zeros(3 * MiB, U1), gpu.zeros(8, "f4")
    await gpu.wait()
    staging = gpu.statistics().pinned_bytes
    async with kernels.held(y, y, 1) as kernel:
        gpu._scheduler.follow(gpu._pinned._lane, (), ops=[kernel])  # Holds all pinning back.
        for _ in range(5):
            assert not (await (await in_task(gpu.download, x))).any()
        assert gpu.statistics().pinned_bytes - staging == x.nbytes


async def test_results_take_the_room_of_idle_numpy_buffers(device):
    async with asyncuda.open(device, pinned_limit=16 * MiB) as gpu:
        with gpu.pinned_numpy():
            for size in (5 * MiB, 6 * MiB):
                np.empty(size, U1)
        assert await is_pinned(gpu, await download_until_lent(gpu, gpu.zeros(4 * MiB, U1)))


async def test_idle_results_of_an_old_size_make_way_for_those_of_a_new_one(gpu):
    await gpu.wait()  # The fixture's device joins the loop at its first call.
    arrays = PageableArrays(gpu._scheduler.wakeups, gpu._resources.driver_thread)

    def new(mebibytes):
        return arrays.new(array_layout(np.dtype("u1"), (mebibytes * MiB,)), 16 * MiB)

    old = [new(2) for _ in range(8)]
    del old
    await until(lambda: not gpu._scheduler.wakeups.calls)
    new(8)[0] = 1
    await until(lambda: not gpu._scheduler.wakeups.calls)
    assert new(8)[0] == 1
