"""The blocking face: a big upload, and what a small call costs."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import asyncuda

from ..context import SOURCE, Context, GiB, KiB, _twice_twin, noise, size_name
from ..results import Figure, Row
from ..timing import OURS, Contestant, race

_BLOCKING, _AWAITED = f"{OURS}, blocking", f"{OURS}, awaited"


async def blocking(bench: Context) -> Row:
    row = Row("Through `open_blocking`, beside the same calls awaited")
    with asyncuda.open_blocking("sim" if bench.gpu.simulated else bench.gpu.ordinal) as gpu:
        await _big_upload(bench, gpu, row)
        await _small_calls(bench, gpu, row)
        _many_threads(bench, gpu, row)
    return row


async def _big_upload(bench: Context, gpu: asyncuda.BlockingDevice, row: Row) -> None:
    a = noise(bench.scaled(GiB))
    here, there = gpu.empty_like(a), bench.gpu.empty_like(a)

    async def blocked() -> Any:
        return gpu.upload(a, out=here).result()

    async def check(who: str, x: Any) -> None:
        await bench.check(a, who, gpu.download(x).result() if who == _BLOCKING else x)

    contestants: dict[str, Contestant] = {
        _BLOCKING: blocked,
        _AWAITED: partial(bench.gpu.upload, a, out=there),
    }
    timings = await race(contestants, check, budget=1)
    timings.report_speed(row, f"{size_name(a.nbytes)} up", a.nbytes)
    ratio = timings[_AWAITED].seconds / timings[_BLOCKING].seconds
    row.at_least("a big upload's speed over the awaited one's", ratio, 0.95)


async def _small_calls(bench: Context, gpu: asyncuda.BlockingDevice, row: Row) -> None:
    a, twice = noise(4 * KiB), gpu.kernel(SOURCE, "twice", cpu=_twice_twin)
    here, there = gpu.empty_like(a), bench.gpu.empty_like(a)
    out = np.empty_like(a)

    async def trip_blocked() -> Any:
        gpu.upload(a, out=here)
        twice.launch(here, a.size, grid=1, block=1024)
        return gpu.download(here, out=out).result()

    async def trip_awaited() -> Any:
        bench.gpu.upload(a, out=there)
        bench.twice.launch(there, a.size, grid=1, block=1024)
        return await bench.gpu.download(there, out=out)

    async def down_blocked() -> Any:
        return gpu.download(here, out=out).result()

    cases: dict[str, dict[str, Contestant]] = {
        "4 KiB up, kernel, down": {_BLOCKING: trip_blocked, _AWAITED: trip_awaited},
        "4 KiB down": {
            _BLOCKING: down_blocked,
            _AWAITED: partial(bench.gpu.download, there, out=out),
        },
    }
    for case, contestants in cases.items():
        timings = await race(contestants, partial(bench.check, 2 * a))
        timings.report(row, case, "µs", lambda seconds: seconds * 1e6)


def _many_threads(bench: Context, gpu: asyncuda.BlockingDevice, row: Row) -> None:
    a, calls = noise(4 * KiB), bench.scaled(4096)
    x = gpu.upload(a).result()

    def download(count: int) -> Any:
        out = np.empty_like(a)
        for _ in range(count):
            gpu.download(x, out=out).result()
        return out

    rates = {}
    for threads in (1, 2, 8):
        each = max(1, calls // threads)
        with ThreadPoolExecutor(threads) as pool:
            cpu, start = time.process_time(), time.perf_counter()
            outs = list(pool.map(download, [each] * threads))
            wall, cpu = time.perf_counter() - start, time.process_time() - cpu
        if not all(np.array_equal(out, a) for out in outs):
            raise AssertionError("a thread got the wrong bytes")
        case, rate = f"4 KiB down, {threads} at once", each * threads / wall
        row.figures.append(Figure(case, _BLOCKING, rate, "a second", cpu / wall))
        rates[threads] = rate
    row.at_least("4 KiB down, eight threads over one", rates[8] / rates[1], 0.7)
