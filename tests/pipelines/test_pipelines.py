import asyncio
import itertools
import threading

import anyio
import numpy as np
import pytest
from support import MiB, assert_same, every_loop, noise, only_simulated, until, until_empty

import asyncuda

pytestmark = pytest.mark.anyio


def plain(items):
    yield from items


async def asynchronous(items):
    for item in items:
        await anyio.sleep(0)
        yield item


any_source = pytest.mark.parametrize("source", [plain, asynchronous])


@every_loop
@pytest.mark.parametrize("source", [list, plain, asynchronous])
async def test_map_gives_results_in_order(gpu, kernels, source):
    async def step(n):
        x = await gpu.upload(noise(1 + 50_000 * (n % 3), seed=n))
        kernels.add(x, x, n)
        return await gpu.download(x)

    async with gpu.map(step, source(range(10))) as results:
        got = [result async for result in results]
    for n, result in zip(range(10), got, strict=True):
        assert_same(result, noise(1 + 50_000 * (n % 3), seed=n) + n)


@every_loop
@any_source
@only_simulated
async def test_no_more_than_depth_items_are_pulled(gpu, sim, source):
    pulled = []
    items = source(pulled.append(n) or noise(8) for n in itertools.count())
    async with gpu.map(gpu.upload, items, depth=4) as results:
        with sim.paused():
            await until(lambda: gpu.statistics().ops_in_flight == 4)
            await anyio.wait_all_tasks_blocked()
            assert len(pulled) == 4
        for taken in range(1, 200):
            await anext(results)
            assert len(pulled) <= taken + 4
            assert gpu.statistics().device_in_use <= 5 * 256
    await until_empty(gpu)


async def test_a_result_does_not_wait_for_later_items(gpu):
    async def source():
        yield noise(8)
        await anyio.sleep_forever()

    for pipeline in (gpu.map(gpu.upload, source()), gpu.prefetch(source())):
        async with pipeline as results:
            assert (await anext(results)).shape == (8,)


@every_loop
async def test_a_failure_is_raised_at_its_place_and_cancels_the_rest(gpu):
    got, cancelled, failed = [], [], anyio.Event()

    async def step(n):
        x = await gpu.upload(noise(8))
        if n == 2:
            failed.set()
            raise KeyError(n)
        try:
            await (failed.wait() if n < 2 else anyio.sleep_forever())
        except anyio.get_cancelled_exc_class():
            cancelled.append(n)
            raise
        return n, x.shape

    async def consume():
        async with gpu.map(step, range(100), depth=5) as results:
            async for n, _ in results:
                got.append(n)

    with pytest.raises(KeyError):
        await consume()
    assert got == [0, 1]
    assert set(cancelled) <= {3, 4}
    await until_empty(gpu)


@every_loop
@any_source
async def test_a_failure_in_the_source_comes_after_the_items_before_it(gpu, source):
    async with gpu.prefetch(source(noise(1 // n) for n in (1, 1, 0))) as results:
        assert [(await anext(results)).shape for _ in range(2)] == [(1,), (1,)]
        with pytest.raises(ZeroDivisionError):
            await anext(results)
        assert await anext(results, "over") == "over"


@every_loop
@any_source
@pytest.mark.parametrize("how", ["break", "raise", "cancel"])
async def test_leaving_early_ends_every_task_and_returns_all_memory(gpu, source, how):
    await gpu.wait()
    tasks, items = len(anyio.get_running_tasks()), source(noise(MiB) for _ in itertools.count())

    async def step(a):
        return await gpu.download(await gpu.upload(a))

    async def consume():
        with anyio.CancelScope() as scope:
            async with gpu.map(step, items) as results:
                async for _ in results:
                    if how == "break":
                        break
                    if how == "raise":
                        raise KeyError
                    scope.cancel()

    if how == "raise":
        with pytest.raises(KeyError):
            await consume()
    else:
        await consume()
    assert len(anyio.get_running_tasks()) == tasks
    await until(lambda: (items.gi_frame if source is plain else items.ag_frame) is None)
    await until_empty(gpu)


async def test_a_source_that_blocks_holds_up_neither_the_loop_nor_leaving(gpu):
    release = threading.Event()

    def source():
        yield noise(8)
        release.wait()

    async with gpu.prefetch(source()) as results:
        await anext(results)
        with anyio.move_on_after(0):
            await anext(results)
    release.set()


@every_loop
async def test_prefetch_submits_the_next_uploads_before_it_yields(gpu):
    batches = [{"x": noise(64, seed=n), "name": n} for n in range(5)]
    async with gpu.prefetch(batches, depth=2, convert=lambda x: [x]) as results:
        async for batch in results:
            n = batch["name"]
            assert gpu.statistics().device_in_use == 256 * min(3, 5 - n)
            while gpu.statistics().ops_in_flight:  # A step that never awaits.
                pass
            assert_same(await gpu.download(batch["x"][0]), batches[n]["x"])


@pytest.mark.parametrize("kind", ["allocate", "pinned"])
async def test_the_oldest_item_raises_rather_than_wait_for_later_ones(device, kind):
    async with asyncuda.open(device, device_limit=6 * MiB, pinned_limit=8 * MiB) as gpu:
        later_has_it = anyio.Event()

        async def step(n):
            if n == 0:
                await later_has_it.wait()
            array = await getattr(gpu, kind)(4 * MiB, np.uint8)
            later_has_it.set()
            return array

        async with gpu.map(step, range(3)) as results:
            with pytest.raises(asyncuda.OutOfMemoryError, match="item 0 waits.*depth from 3"):
                await anext(results)
        await until_empty(gpu)


async def test_the_oldest_item_may_wait_for_others_and_pass_later_ones(device):
    async with asyncuda.open(device, device_limit=8 * MiB) as gpu:
        outside, in_line = gpu.empty(6 * MiB, np.uint8), anyio.Event()

        async def step(n):
            await in_line.wait() if n == 0 else in_line.set()
            return len(await gpu.allocate((MiB, 5 * MiB)[n], np.uint8))

        async with gpu.map(step, range(2)) as results:
            assert await anext(results) == MiB
            with anyio.move_on_after(0.1):  # Several looks for a deadlock, which this is not.
                await anext(results)
            outside.free()
            assert await anext(results) == 5 * MiB


@pytest.mark.parametrize("where", ["fn", "source"])
async def test_a_stray_cancellation_is_an_error_at_its_place(gpu, where):
    async def step(n, place="fn"):
        if n == 2 and place == where:
            raise asyncio.CancelledError
        return n

    async with gpu.map(step, (await step(n, "source") for n in range(5))) as results:
        got = [await anext(results), await anext(results)]
        with pytest.raises(asyncuda.AbortedError, match="was cancelled"):
            await anext(results)
        got.append("the block went on")
    assert got == [0, 1, "the block went on"]


async def test_odd_errors_are_neither_swallowed_nor_wrapped(gpu):
    async def source():
        try:
            while True:
                yield 0
        finally:
            raise OSError("closing")

    async def stop(_):
        raise StopAsyncIteration

    async def consume():
        async with gpu.map(stop, source()) as results:
            async for _ in results:
                pass

    with pytest.raises(RuntimeError, match="(?s)StopAsyncIteration.*closing"):
        await consume()


async def test_mistakes(gpu):
    with pytest.raises(ValueError, match="depth must be at least 1, not 0"):
        gpu.prefetch([], depth=0)
    with pytest.raises(TypeError, match="iterable, not 3"):
        gpu.map(gpu.upload, 3)
    async with gpu.map(len, [[]]) as results:
        with pytest.raises(TypeError, match="must be async"):
            await anext(results)


async def test_iterating_without_entering_says_to_use_async_with(gpu):
    with pytest.raises(TypeError, match=r"async with gpu.prefetch\(...\) as results"):
        async for _ in gpu.prefetch([]):
            pass
