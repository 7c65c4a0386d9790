"""Many blocks as one operation."""

import statistics
import time
from functools import partial

import numpy as np

from ..context import Context, KiB, noise
from ..results import Figure, Row
from ..timing import OURS, Contestant, race

_BLOCK = 64 * KiB


async def scatter(bench: Context) -> Row:
    row = Row(
        "256 random blocks of 64 KiB from each of 32 device arrays, to pinned memory and back"
    )
    gpu, layers, blocks = bench.gpu, bench.scaled(32), bench.scaled(256)
    data = noise(layers * 2 * blocks * _BLOCK).reshape(layers, 2 * blocks, -1)
    cache = await gpu.upload(list(data))
    host = [await gpu.pinned((blocks, _BLOCK // 4), np.float32) for _ in range(layers)]
    random, nbytes = np.random.default_rng(0), layers * blocks * _BLOCK
    on_device, on_host = random.permutation(2 * blocks)[:blocks], random.permutation(blocks)
    loop_seconds: list[float] = []

    async def ours(up: bool) -> bool:
        start = time.perf_counter()
        if up:
            op = gpu.upload(host, out=cache, index=(on_host, on_device))
        else:
            op = gpu.download(cache, out=host, index=(on_device, on_host))
        loop_seconds.append(time.perf_counter() - start)
        await op
        return up

    async def check(who: str, up: bool) -> None:
        if who == OURS:
            arrived = (
                await gpu.download(cache[-1], index=(on_device, None)) if up else host[-1][on_host]
            )
            await bench.check(data[-1, on_device], OURS, arrived)

    for up in (False, True):
        if up:
            await gpu.copy([gpu.zeros(x.shape, x.dtype) for x in cache], out=cache)
        contestants: dict[str, Contestant] = {OURS: partial(ours, up), **bench.bare(up, nbytes)}
        if bench.link:
            layer = np.arange(layers)[:, None] * blocks
            offsets = (2 * layer + on_device).ravel() * _BLOCK, (layer + on_host).ravel() * _BLOCK
            contestants["cuMemcpyBatchAsync"] = partial(
                bench.link.copy_blocks, up, *offsets, _BLOCK
            )
        loop_seconds.clear()
        timings, case = await race(contestants, check), "up" if up else "down"
        timings.report_speed(row, case, nbytes)
        loop_ms = statistics.median(loop_seconds) * 1e3
        row.figures.append(Figure(f"{case}, in the call", OURS, loop_ms, "ms"))
        row.at_most(f"{case}, ms of the loop's time in the call", loop_ms, 5)
        if bench.link:
            row.at_least(f"{case}, share of the link", timings.share_of_link(), 0.70)
    return row
