"""Sharing the GPU: copies beside kernels, and small copies beside big ones."""

import asyncio
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..context import MAPPED, Context, GiB, KiB, MiB, noise
from ..experts import pipeline
from ..link import Link
from ..peers import Array
from ..results import Figure, Row
from ..timing import LINK, OURS, Contestant, blocking, percentile, race

_BATCHES, _DISTINCT, _KERNEL_SECONDS = 64, 16, 0.001
_WAITS = 300
_USUAL = "PyTorch, blocking"  # It is so slow that four batches will do.


async def overlap(bench: Context) -> Row:
    row = Row("64 pageable batches of 64 MiB up, through a 1 ms kernel and down, by `gpu.map`")
    gpu, data = bench.gpu, noise(bench.scaled(_DISTINCT * 64 * MiB)).reshape(_DISTINCT, -1)
    batches = [data[n % _DISTINCT] for n in range(_BATCHES)]

    async def step(batch: Array) -> Array:
        x = await gpu.upload(batch)
        bench.spin.launch(_KERNEL_SECONDS, None, grid=1, block=1)
        return await gpu.download(x)

    async def ours() -> Array:
        async with gpu.map(step, batches) as results:
            async for result in results:
                last = result
        return last

    contestants: dict[str, Contestant] = {OURS: ours}
    floor = f"{LINK}, both ways at once"
    if bench.link:
        contestants[floor] = partial(bench.link.both_ways, data[0].nbytes, _BATCHES)
    if peer := bench.torch:
        torch, cycles = peer.torch, peer.cycles_in(_KERNEL_SECONDS)

        def usual() -> Array:
            for batch in batches[-4:]:
                x = torch.from_numpy(batch).cuda()
                torch.cuda._sleep(cycles)
                last: Array = x.cpu().numpy()
            return last

        contestants["PyTorch, three streams and a ring"] = blocking(
            pipeline(torch, batches, cycles)
        )
        contestants[_USUAL] = blocking(usual)
    await ours()  # Results come from pinned memory only after a few have been dropped.
    timings = await race(contestants, partial(bench.check, batches[-1]), rounds=5, budget=0.6)
    for who, timing in timings.items():
        count = 4 if who == _USUAL else _BATCHES
        row.figures.append(Figure("a batch", who, timing.seconds / count * 1e3, "ms", timing.cores))
    if bench.link:
        row.at_most("time over the link's", timings[OURS].seconds / timings[floor].seconds, 1.1)
    return row


def _waits_beside_bulk(
    link: Link, big: int, count: int, start_small: Callable[[], None]
) -> list[float]:
    """The small copy has a high-priority stream, and comes at any point of a big one."""
    waits: list[float] = []
    while len(waits) < count:
        link.start(True, big)
        time.sleep(random.uniform(0.0005, 0.001))
        while len(waits) < count and link.is_busy():
            start = time.perf_counter()
            start_small()
            link.finish(1)
            waits.append(time.perf_counter() - start)
            time.sleep(0.001)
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
    timings = await race({OURS: interrupted, **bare}, check, rounds=bench.scaled(30), budget=2)
    timings.report_speed(row, "bulk", big.nbytes)

    all_waits = {OURS: waits}
    if link:
        plain = partial(link.between(small, y.ptr).start, True, small.nbytes, stream=1)
        words = y.ptr, small.ctypes.data, 0, 0, small.nbytes // 16, 0
        mapped = partial(link.launch, bench.gather, *words, stream=1)
        all_waits["a high-priority stream"] = _waits_beside_bulk(link, big.nbytes, 10, plain)
        await gpu.upload(np.zeros_like(small), out=y)
        all_waits[MAPPED] = _waits_beside_bulk(link, big.nbytes, _WAITS, mapped)
        await bench.check(small, OURS, y)
        ratio = percentile(waits, 0.99) / percentile(all_waits[MAPPED], 0.99)
        row.at_most("p99 wait, over the kernel's", ratio, 2.5)
        row.at_least("p99 wait, waits measured", len(waits), 150)
        row.at_least("bulk, share of the link", timings.share_of_link(), 0.90)
    for case, share in (("median wait", 0.5), ("p99 wait", 0.99)):
        for who, each in all_waits.items():
            row.figures.append(Figure(case, who, percentile(each, share) * 1e6, "µs"))
    return row
