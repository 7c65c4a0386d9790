"""Ten times the work must cost about ten times as much. Calls are counted, and nothing is timed."""

import sys
from contextlib import contextmanager

import anyio
import numpy as np
import pytest
from support import assert_same, only_simulated

import asyncuda

pytestmark = [pytest.mark.anyio, only_simulated]


@contextmanager
def counting_calls(counts):
    counts.append(0)

    def count(*_):
        counts[-1] += 1

    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)


async def test_converting_many_views_of_one_array(gpu):
    def export_all(views):
        with counting_calls(counts):
            return [view.__dlpack__() for view in views] and None

    counts = []
    for rows in (100, 1000):
        x = gpu.zeros((rows, 4), "f4")
        await gpu.run(export_all, list(x))
        await gpu.run(lambda x=x: export_all(list(x)), reads=list(x))
    assert counts[2] < 15 * counts[0] and counts[3] < 15 * counts[1]


@pytest.mark.parametrize("is_crowded", [False, True])
async def test_many_cancelled_scatters_into_one_array(gpu, sim, is_crowded):
    counts, dice, a = [], np.random.default_rng(0), np.ones((4, 2), "f4")
    for scatters in (100, 1000):
        x = await gpu.upload(np.zeros((64 if is_crowded else 8 * scatters, 2), "f4"))
        rows = [dice.choice(len(x) - 1, 4, replace=False) for _ in range(scatters)]
        with sim.paused():
            with counting_calls(counts):
                ops = [gpu.upload(a, out=x, index=(None, each)) for each in rows]
            for op in reversed(ops):
                op.cancel()
            for op in ops:
                with pytest.raises(asyncuda.AbortedError):
                    await op
        for each in (rows[0], rows[-1]):
            with pytest.raises(asyncuda.AbortedError, match="never written"):
                await gpu.download(x[int(each[0])])
            gpu.upload(2 * a, out=x, index=(None, each))
            assert_same(await gpu.download(x, index=(each, None)), 2 * a)
        assert not (await gpu.download(x[-1])).any()
    assert counts[1] < 15 * counts[0]


async def test_a_deep_map(gpu):
    counts = []
    for depth in (200, 2000):
        is_full = anyio.Event()

        async def item(number, is_full=is_full, depth=depth):
            await is_full.wait() if number < depth - 1 else is_full.set()

        async def arrays(depth=depth):
            for number in range(depth):
                yield np.array(number)

        with counting_calls(counts):
            async with gpu.map(item, arrays(), depth=depth) as results:
                assert len([each async for each in results]) == depth
    assert counts[1] < 15 * counts[0]
