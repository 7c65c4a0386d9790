"""Sharing the GPU: copies beside kernels, and small copies beside big ones."""

import asyncio
import random
import time
from functools import partial
from typing import Any

import numpy as np

from ..context import Context, GiB, KiB, MiB, noise
from ..link import Link
from ..peers import Array
from ..results import Figure, Row
from ..timing import LINK, OURS, Contestant, percentile, race

_BATCHES, _DISTINCT, _DEPTH = 64, 16, 6
_COPIES = f"{OURS}, both copies alone"


async def overlap(bench: Context) -> Row:
    row = Row("Up, a kernel and down, of equal length, over 64 pageable batches of 64 MiB")
    gpu, data = bench.gpu, noise(bench.scaled(_DISTINCT * 64 * MiB)).reshape(_DISTINCT, -1)
    batches = [data[n % _DISTINCT] for n in range(_BATCHES)]
    x, y = await gpu.upload(batches[0]), await gpu.upload(batches[-1])

    async def check(who: str, last: Any) -> None:
        await bench.check(batches[-1], who, last)

    async def uploads() -> Any:
        return [await gpu.upload(batch, out=x) for batch in batches][-1]

    async def downloads() -> Any:
        for _ in batches:
            last = await gpu.download(y)
        return last

    async def both_copies() -> Any:
        return (await asyncio.gather(uploads(), downloads()))[1]

    kernel_seconds = (await race({OURS: uploads}, check, rounds=2))[OURS].seconds / _BATCHES

    async def step(batch: Array) -> Array:
        x = await gpu.upload(batch)
        # More blocks than fit beside another launch, so that kernels take turns as real ones do.
        bench.spin.launch(kernel_seconds / 8, None, grid=8 * bench.full_grid, block=1024)
        return await gpu.download(x)

    async def ours() -> Array:
        async with gpu.map(step, batches, depth=_DEPTH) as results:
            async for result in results:
                last = result
        return last

    contestants: dict[str, Contestant] = {OURS: ours, _COPIES: both_copies}
    for peer in bench.peers:
        if pipeline := peer.pipeline(batches, kernel_seconds):
            contestants[f"{peer.name}, double-buffered"] = pipeline
    timings = await race(contestants, check, rounds=5, budget=0.6)
    timings.report(row, "64 batches", "ms", lambda seconds: seconds * 1e3)
    row.figures.append(Figure("64 batches", "kernels alone", kernel_seconds * _BATCHES * 1e3, "ms"))
    slowest = max(kernel_seconds * _BATCHES, timings[_COPIES].seconds)
    row.at_most("time over the slowest stage's", timings[OURS].seconds / slowest, 1.15)
    if speedup := timings.speedup():
        row.at_least("times the best double-buffered peer", speedup, 1.5)
    return row


def _plain_waits(link: Link, big: int, small: int) -> list[float]:
    """The small copy has a high-priority stream, and comes at any point of a big one."""
    waits = []
    for _ in range(40):
        link.start(True, big)
        time.sleep(random.uniform(0, big / 60e9))
        start = time.perf_counter()
        link.start(True, small, stream=1)
        link.finish(1)
        waits.append(time.perf_counter() - start)
        link.finish()
    return waits


async def urgent(bench: Context) -> Row:
    row, gpu = Row("A high-priority 256 KiB upload under a stream of 1 GiB uploads"), bench.gpu
    big = await gpu.pinned(bench.scaled(GiB), np.uint8)
    small = await gpu.pinned(64 * KiB, np.float32)
    big[:], small[:] = 1, noise(small.nbytes)
    x, y, waits = gpu.empty_like(big), gpu.empty_like(small), []

    async def interrupt(bulk: asyncio.Task[Any]) -> None:
        with gpu.priority("high"):
            while not bulk.done():
                start = time.perf_counter()
                await gpu.upload(small, out=y)
                waits.append(time.perf_counter() - start)
                await asyncio.wait([bulk], timeout=0.001)

    async def interrupted() -> Any:
        bulk = asyncio.create_task(gpu.upload(big, out=x))
        await asyncio.create_task(interrupt(bulk))
        return y

    async def check(who: str, result: Any) -> None:
        await bench.check(small, who, result)
        waits.clear()  # Those of the warm-up.

    await gpu.wait(x, y)
    link = bench.link and bench.link.between(big, x.ptr)
    bare: dict[str, Contestant] = {LINK: partial(link.copy, True, big.nbytes)} if link else {}
    timings = await race({OURS: interrupted, **bare}, check, rounds=bench.scaled(40), budget=2)
    timings.report_speed(row, "bulk", big.nbytes)

    all_waits = {OURS: waits}
    if link:
        all_waits["plain CUDA streams"] = plain = _plain_waits(link, big.nbytes, small.nbytes)
        ratio = percentile(plain, 0.99) / percentile(waits, 0.99)
        row.at_least("plain streams' p99 over ours", ratio, 50)
        row.at_least("bulk's share of the link", timings.share_of_link(), 0.90)
    for case, share in (("median wait", 0.5), ("p99 wait", 0.99)):
        for who, each in all_waits.items():
            row.figures.append(Figure(case, who, percentile(each, share) * 1e6, "µs"))
    return row
