"""4 KiB up, a kernel, and down: the cost of an operation."""

import asyncio
import statistics
import sys
import time
from functools import partial
from typing import Any

import numpy as np

from ..context import Context, KiB, noise
from ..experts import REUSED, lone_trip, trips_with_one_poller
from ..peers import Array
from ..results import Figure, Row
from ..timing import OURS, Contestant, race

_DATA = noise(4 * KiB)


def _trips(bench: Context) -> dict[str, Contestant]:
    """One for each contestant, each with a device array of its own."""
    return {OURS: _our_trip(bench), **bench.rivals(lambda peer: peer.trip(_DATA, kernel=True))}


def _our_trip(bench: Context) -> Contestant:
    gpu, twice, x = bench.gpu, bench.twice, bench.gpu.empty_like(_DATA)

    async def trip() -> Array:
        gpu.upload(_DATA, out=x)
        twice.launch(x, 1024, grid=4, block=256)
        return await gpu.download(x)

    return trip


async def _repeat(trip: Contestant, count: int) -> Any:
    for _ in range(count):
        result = await trip()
    return result


async def _together(trips: list[Contestant], count: int) -> Any:
    return (await asyncio.gather(*(_repeat(trip, count) for trip in trips)))[-1]


async def latency(bench: Context) -> Row:
    row = Row("4 KiB up, a kernel and down, with one await")
    trips, count = _trips(bench), bench.scaled(200)
    if bench.torch:
        trips[REUSED] = lone_trip(bench.torch.torch, _DATA)
    repeated: dict[str, Contestant] = {
        who: partial(_repeat, trip, count) for who, trip in trips.items()
    }
    timings = await race(repeated, partial(bench.check, 2 * _DATA), rounds=9, budget=0.15)
    timings.report(row, "back to back", "µs", lambda seconds: seconds / count * 1e6)
    for who, trip in trips.items():
        samples = []
        for _ in range(bench.scaled(11)):
            await asyncio.sleep(0.005)
            start = time.perf_counter()
            await trip()
            samples.append(time.perf_counter() - start)
        row.figures.append(Figure("after 5 ms idle", who, statistics.median(samples) * 1e6, "µs"))
    if speedup := timings.speedup(REUSED):
        row.at_most("time over that of PyTorch with reused buffers", 1 / speedup, 1.2)
    return row


async def tasks(bench: Context) -> Row:
    row = Row("Many tasks, each sending 4 KiB up, through a kernel and down, again and again")
    few, many, count = bench.scaled(256), bench.scaled(10_000), 3
    each_task = [_trips(bench) for _ in range(few)]
    crowds: dict[str, Contestant] = {
        who: partial(_together, [trips[who] for trips in each_task], count)
        for who in each_task[0]
        if who in (OURS, "PyTorch, to_thread", "PyTorch pinned, polled", "CuPy pinned, polled")
    }
    if bench.torch:
        polled = trips_with_one_poller(bench.torch.torch, _DATA, few)
        crowds[REUSED] = partial(_together, polled, count)
    check = partial(bench.check, 2 * _DATA)
    timings = await race(crowds, check, rounds=7, budget=0.3)
    timings.report(row, f"{few} tasks", "trips/s", lambda seconds: few * count / seconds)

    throng = partial(_together, [_our_trip(bench) for _ in range(many)], count)
    crowded = await race({OURS: throng}, check, rounds=2)
    crowded.report(row, f"{many:,} tasks", "trips/s", lambda seconds: many * count / seconds)

    if speedup := timings.speedup():
        row.at_least("times the best peer", speedup, 1.3)
    kept = many / crowded[OURS].seconds / (few / timings[OURS].seconds)
    row.at_least(f"share of that rate kept with {many:,} tasks", kept, 0.7)
    return row


async def queue(bench: Context) -> Row:
    row, gpu = (
        Row("Operations queued behind a held device, each on its own slice of one array"),
        bench.gpu,
    )
    costs = []
    for count in (bench.scaled(10_000), bench.scaled(100_000)):
        x, a = await gpu.allocate((count, 4), np.float32), _DATA[:4]
        before, start = sys.getallocatedblocks(), time.perf_counter()
        with gpu._resources.exclusive():
            for n in range(count):
                gpu.upload(a, out=x[n])
            grown = sys.getallocatedblocks() - before
        await bench.check(np.tile(a, (count, 1)), OURS, x)
        costs.append((time.perf_counter() - start) / count * 1e6)
        row.figures.append(Figure(f"{count:,} queued", OURS, costs[-1], "µs each"))
        row.figures.append(
            Figure(f"{count:,} queued, memory", OURS, grown / count, "Python objects each")
        )
    row.at_most("time for each of 100,000 over that for each of 10,000", costs[1] / costs[0], 2)
    return row
