"""Programs that once hung, or held on to memory."""

import asyncio
import gc
import threading
import time
import weakref

import anyio
import numpy as np
import pytest
from support import (
    KiB,
    MiB,
    assert_same,
    download_until_lent,
    every_loop,
    in_task,
    noise,
    only_simulated,
    until,
    until_empty,
)

import asyncuda

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("alone_on_the_gpu")]


@pytest.mark.parametrize("kind", ["allocate", "pinned"])
async def test_an_array_that_a_pipeline_closes_over_is_freed(gpu, kind):
    async def run():
        kept = [await getattr(gpu, kind)(100, "f4")]

        async def step(_):
            kept.append(await getattr(gpu, kind)(100, "f4"))
            await gpu.upload(noise(100), out=kept[0] if kind == "allocate" else None)

        async with gpu.map(step, range(3)) as results:
            assert [each async for each in results] == [None] * 3

    for _ in range(20):
        await run()
    await until_empty(gpu)


@every_loop
async def test_a_finalizer_of_a_source_may_call_the_device(gpu):
    x, seen = gpu.zeros(8, "f4"), []
    for _ in range(5):
        a = noise(8)
        weakref.finalize(a, lambda: seen.append((gpu.statistics(), gpu.download(x))))
        op = gpu.upload(a, out=x)
        del a
        await op
    assert [statistics.ops_in_flight for statistics, _ in seen] == [0] * 5
    assert_same(await seen[-1][1], noise(8))
    await gpu.wait()
    assert gpu.statistics().ops_in_flight == 0


async def test_a_collection_in_the_middle_of_a_call_may_read_the_statistics(gpu):
    refusals, loop_thread = [], threading.current_thread()

    def on_collection(*_):
        if threading.current_thread() is loop_thread and asyncio._get_running_loop():
            gpu.statistics()
            try:
                gpu.empty(3, "f4")
            except RuntimeError as error:
                refusals.append(str(error))

    await gpu.wait()
    thresholds = gc.get_threshold()
    gc.callbacks.append(on_collection)
    gc.set_threshold(1, 1000, 1000)
    try:
        arrays = [await gpu.upload([noise(n), noise(100 * n)]) for n in range(1, 20)]
    finally:
        gc.callbacks.remove(on_collection)
        gc.set_threshold(*thresholds)
    assert refusals and all("finalizer" in each for each in refusals)
    for n, pair in enumerate(await gpu.download(arrays), 1):
        assert_same(pair[1], noise(100 * n))
    del arrays, pair
    await until_empty(gpu)


async def test_an_operation_that_ends_as_its_waiter_goes_to_sleep_wakes_it(gpu, monkeypatch):
    """A collection may run at any moment, and a finalizer then look at the device."""
    op, loop = gpu.upload(noise(8)), gpu._scheduler.loop
    make_waiter = loop.waiter

    def waiter():
        while not op.done():
            time.sleep(0.001)
        return make_waiter()

    monkeypatch.setattr(loop, "waiter", waiter)
    with anyio.fail_after(20):
        await op


@pytest.mark.parametrize("keep", ["download", "pinned"])
async def test_a_small_array_does_not_tie_up_a_big_pinned_one(device, keep):
    async with asyncuda.open(device, pinned_limit=256 * MiB) as gpu:
        await gpu.pinned(128 * MiB, "u1")
        if keep == "download":
            x = gpu.zeros(2 * MiB, "u1")
            kept = await download_until_lent(gpu, x)
        else:
            kept = await gpu.pinned(2 * MiB, "u1")
        with anyio.fail_after(20):
            await gpu.pinned(128 * MiB, "u1")
            await gpu.pinned(180 * MiB, "u1")
        assert gpu.statistics().pinned_in_use == kept.nbytes


@every_loop
@pytest.mark.parametrize("kind", ["generator", "blocked generator", "async generator"])
async def test_closing_under_a_pipeline_reaches_its_consumer(device, kind):
    release, gpu = threading.Event(), await asyncuda.open(device)

    def generator():
        while True:
            yield noise(3)
            if kind == "blocked generator":
                release.wait()

    async def async_generator():
        yield noise(3)
        await anyio.sleep_forever()

    source = async_generator() if kind == "async generator" else generator()
    with anyio.fail_after(20), pytest.raises(asyncuda.ClosedError):  # noqa: PT012
        async with gpu.prefetch(source) as batches:
            async for _ in batches:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(gpu.aclose)
    release.set()


async def test_a_pipeline_inside_another_reports_a_shortage_as_a_flat_one_does(device):
    async with asyncuda.open(device, device_limit=6 * MiB) as gpu:
        later_ones_hold = anyio.Event()

        async def inner(number):
            if number == 0:
                await later_ones_hold.wait()
            x = await gpu.allocate(3 * MiB, "u1")
            if gpu.statistics().device_in_use == 6 * MiB:
                later_ones_hold.set()
            return x

        async def outer(number):
            async with gpu.map(inner, [number]) as results:
                return [each async for each in results]

        with anyio.fail_after(20), pytest.raises(asyncuda.OutOfMemoryError, match="item 0 waits"):
            async with gpu.map(outer, range(3)) as results:
                await anext(results)


async def test_a_pipeline_that_reads_another_reports_a_shortage_too(device):
    async with asyncuda.open(device, device_limit=6 * MiB) as gpu:

        async def load(_):
            return await gpu.allocate(2 * MiB, "u1")

        async def use(x):
            await until(lambda: gpu.statistics().device_in_use == 6 * MiB)
            return x, await load(x)

        with anyio.fail_after(20), pytest.raises(asyncuda.OutOfMemoryError):
            async with gpu.map(load, range(9)) as loaded, gpu.map(use, loaded, depth=1) as results:
                await anext(results)


async def test_an_inner_item_that_will_free_its_memory_is_no_shortage(device):
    async with asyncuda.open(device, device_limit=4 * MiB) as gpu:

        async def inner(number):
            x = await gpu.allocate(3 * MiB, "u1")
            await anyio.sleep(0.15)  # Long enough for the pipeline to look several times.
            x.free()
            return number

        async def outer(_):
            async with gpu.map(inner, range(2)) as results:
                return [each async for each in results]

        async with gpu.map(outer, [0]) as results:
            assert [each async for each in results] == [[0, 1]]


@every_loop
@pytest.mark.parametrize("ending", ["break", "raise", "fail"])
async def test_a_deep_pipeline_starts_and_cancels_its_tasks_a_few_at_a_time(gpu, ending):
    running, most_in_a_turn, all_started = [0], [0], anyio.Event()

    async def step(number):
        running[0] += 1
        try:
            if running[0] == 2000:
                all_started.set()
            await (anyio.sleep_forever() if number else all_started.wait())
            return 1 / (ending != "fail")
        finally:
            running[0] -= 1

    async def watch():
        while True:
            before = running[0]
            await anyio.lowlevel.checkpoint()
            most_in_a_turn[0] = max(most_in_a_turn[0], abs(running[0] - before))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        try:
            async with gpu.map(step, range(2000), depth=2000) as results:
                1 / (await anext(results) * (ending != "raise"))
        except ZeroDivisionError:
            assert ending != "break"
        tasks.cancel_scope.cancel()
    assert running == [0] and 0 < most_in_a_turn[0] < 500


@every_loop
async def test_a_dropped_device_warns_and_closes_after_its_last_use(device):
    def ours():  # Trio has a thread of its own, which may start at any time.
        return {each for each in threading.enumerate() if each.name.startswith("asyncuda")}

    before = ours()
    gpu = await asyncuda.open(device)
    x = await gpu.upload(noise(MiB))
    download, loader = gpu.download(x), gpu._resources.driver_thread
    with pytest.warns(ResourceWarning, match="aclose"):
        del gpu
    assert_same(await download, noise(MiB))
    await anyio.wait_all_tasks_blocked()
    assert x.__dlpack__() is not None  # It is still open, since an array is left.
    assert ours() - before
    del x
    await until(lambda: ours() <= before)
    loader.join()
    assert not device or device._api.retains == 0


async def withdraw(gpu, sim, *args, **kwargs):
    with sim.paused():
        op = gpu.upload(*args, **kwargs)
        op.cancel()
        with pytest.raises(asyncuda.AbortedError):
            await op


@pytest.mark.parametrize("halves", [np.s_[:25_000, 25_000:], ((..., slice(1)), (..., slice(1, 3)))])
async def test_a_withdrawn_write_of_many_rows_is_mended_in_halves(gpu, kernels, halves):
    a, y = noise((50_000, 3)), gpu.zeros(8, "f4")
    x = gpu.empty_like(a, row_align=16)
    async with kernels.held(y, y, 1):
        with anyio.move_on_after(0):
            await gpu.upload(a, out=x)
    for half in halves:
        with pytest.raises(asyncuda.AbortedError):
            await gpu.download(x)
        await gpu.upload(a[half], out=x[half])
    assert_same(await gpu.download(x), a)


@only_simulated
async def test_the_record_of_failed_writes_does_not_grow(gpu, sim):
    x, row, random = gpu.zeros((4 * KiB, 2), "f4"), noise((1, 2)), np.random.default_rng(0)

    def remembered():
        ledger = x._lease.item.access_log
        return len(ledger.failed) + sum(1 + len(entry.covers or ()) for entry in ledger._entries)

    for _ in range(500):
        await withdraw(gpu, sim, row, out=x[:1])
    assert remembered() < 200
    await withdraw(gpu, sim, noise((8, 2)), out=x, index=(None, range(0, 16, 2)))
    for _ in range(500):
        rows = [2, *random.permutation(np.arange(16, 4 * KiB))[:3]]
        await (await in_task(gpu.upload, noise((4, 2)), out=x, index=(None, rows)))
    assert remembered() < 200
    await gpu.download(x[1:4])
    with pytest.raises(asyncuda.AbortedError):
        await gpu.download(x[4])
