"""Calls with big or awkward arguments: how long each holds the loop, at two sizes."""

import asyncio
import gc
import time
from collections import UserDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import numpy as np

import asyncuda

from ..context import SOURCE, Context, noise
from ..results import Figure, Row
from ..timing import OURS

Case = Callable[[Context, int], Awaitable[float]]
_WORTH_REPEATING = 1.5  # Seconds. A quicker case runs twice, and the better run counts.


@asynccontextmanager
async def _turns() -> AsyncIterator[list[float]]:
    """Gives the length of each turn of the loop inside the block."""
    lengths: list[float] = []

    async def watch() -> None:
        while True:
            start = time.perf_counter()
            await asyncio.sleep(0)
            lengths.append(time.perf_counter() - start)
            time.sleep(0)  # The simulator's threads need the GIL.

    watcher = asyncio.create_task(watch())
    await asyncio.sleep(0)
    yield lengths
    await asyncio.sleep(0)
    watcher.cancel()


async def _longest_turn(call: Callable[[], Awaitable[Any]]) -> float:
    async with _turns() as lengths:
        await call()
    return max(lengths)


async def _lists(bench: Context, size: int) -> float:
    batch = UserDict(x=noise(4096), ids=[list(range(2048)) for _ in range(size)])
    return await _longest_turn(lambda: bench.gpu.upload(batch))


async def _encoding(bench: Context, size: int) -> float:
    """Shaped like a tokenizer's BatchEncoding."""
    keys = ("input_ids", "token_type_ids", "attention_mask")
    batch: Any = UserDict({key: np.ones((size, 512), np.int64) for key in keys})
    batch.encodings = [{"offsets": [(at, at) for at in range(8)]} for _ in range(size)]
    return await _longest_turn(lambda: bench.gpu.upload(batch))


async def _columns(bench: Context, size: int) -> float:
    x = bench.gpu.zeros((64, size), np.float32)
    sources, outs = list(noise(256 * size).reshape(size, 64)), [x[:, at] for at in range(size)]
    return await _longest_turn(lambda: bench.gpu.upload(sources, out=outs))


async def _export(bench: Context, size: int) -> float:
    gpu, row = bench.gpu, noise(16)
    x = await gpu.allocate((size, 4), np.float32)

    async def write() -> None:
        for at in range(size):
            gpu.upload(row, out=x[at])

    with gpu._resources.exclusive():  # So that all of the writes are still on record.
        await asyncio.create_task(write())
        reads = [gpu.download(x[at]) for at in range(size)]
    await reads[-1]
    start = time.perf_counter()
    x.__dlpack__(stream=-1)
    return time.perf_counter() - start


async def _patched_rows(bench: Context, size: int) -> float:
    gpu, a = bench.gpu, noise(32 * size).reshape(-1, 4)
    x = gpu.empty_like(a)
    with gpu._resources.exclusive():
        gpu.upload(a, out=x)
        rows = [x[2 * at] for at in range(size)]
        gpu.upload([a[0]] * size, out=rows)
        start = time.perf_counter()
        op = gpu.download([x, *rows])
        seconds = time.perf_counter() - start
    await op
    return seconds


async def _gathers(bench: Context, size: int) -> float:
    gpu, random = bench.gpu, np.random.default_rng(0)
    x = gpu.zeros((2 * size, 4), np.float32)
    with gpu._resources.exclusive():
        ops = []
        for rows in [random.permutation(2 * size)[:size] for _ in range(30)]:
            start = time.perf_counter()
            ops.append(gpu.download(x, index=(rows, None)))
            seconds = time.perf_counter() - start
        for op in ops:
            op.cancel()
    await gpu.wait()
    return seconds


async def _waiters(bench: Context, size: int) -> float:
    """Beyond what asyncio takes to cancel as many tasks that wait on futures."""

    async def cancel_all(waited: Callable[[], Awaitable[Any]]) -> float:
        async def wait() -> None:
            await waited()

        tasks = [asyncio.create_task(wait()) for _ in range(size)]
        await asyncio.sleep(0.01)
        for task in reversed(tasks):
            task.cancel()
        start = time.perf_counter()
        await asyncio.sleep(0)
        seconds = time.perf_counter() - start
        await asyncio.wait(tasks)
        return seconds

    ours, bare = [], []
    for _ in range(3):
        with bench.gpu._resources.exclusive():
            ours.append(
                await cancel_all(partial(_same, bench.spin.launch(0.0, None, grid=1, block=1)))
            )
        bare.append(await cancel_all(asyncio.Future))
    return max(min(ours) - min(bare), 0)


def _same(op: asyncuda.Op[None]) -> asyncuda.Op[None]:
    return op


async def _deep_map(bench: Context, size: int) -> float:
    async def run() -> None:
        async with bench.gpu.map(asyncio.sleep, [0] * size, depth=size) as results:
            assert len([each async for each in results]) == size

    return await _longest_turn(run)


async def _record(bench: Context, size: int) -> float:
    a = np.ones(1, [("samples", ">f4", size // 4)])
    return await _longest_turn(lambda: bench.gpu.upload(a))


async def _blank_lines(bench: Context, size: int) -> float:
    source = "\n" * size + SOURCE
    return await _longest_turn(lambda: bench.gpu.kernel(source, "spin"))


async def _long_index(bench: Context, size: int) -> float:
    gpu, rows = bench.gpu, np.random.default_rng(0).permutation(size)
    x, a = gpu.zeros(size, np.uint8), np.ones(size, np.uint8)
    with gpu._resources.exclusive():
        start = time.perf_counter()
        op: asyncuda.Op[Any] = gpu.upload(a, out=x, index=(None, rows))
        seconds = time.perf_counter() - start
        op.cancel()
    await gpu.wait()
    return seconds


_CASES: dict[str, tuple[Case, int, int]] = {  # With its size, and its limit in ms.
    "beside {:,} lists of 2,048 ints": (_lists, 256, 50),
    "a tokenizer's batch of {:,} x 512": (_encoding, 256, 50),
    "into {:,} column views": (_columns, 1000, 50),
    "an export after {:,} writes": (_export, 4000, 50),
    "reading {:,} rows that were just patched": (_patched_rows, 1000, 50),
    "the 30th gather of {:,} rows": (_gathers, 60_000, 50),
    "cancelling {:,} waiters": (_waiters, 30_000, 50),
    "a map of depth {:,}": (_deep_map, 50_000, 50),
    "a big-endian field of {:,} bytes": (_record, 4_000_000, 50),
    "a kernel after {:,} blank lines": (_blank_lines, 20_000, 50),
    "an index of {:,} rows": (_long_index, 10_000_000, 200),
}


async def turns(bench: Context) -> Row:
    row = Row("The longest turn of the loop under an awkward call, with the collector off")
    gc.disable()
    try:
        for name, (case, full, limit) in _CASES.items():
            full = max(bench.scaled(full), 40)
            times = []
            for size in (full // 10, full):
                start, seconds = time.perf_counter(), await case(bench, size)
                if time.perf_counter() - start < _WORTH_REPEATING:
                    seconds = min(seconds, await case(bench, size))
                times.append(seconds * 1e3)
                row.figures.append(Figure(name.format(size), OURS, times[-1], "ms"))
                gc.collect()
            row.at_most(f"{name.format(full)}, in ms", times[1], limit)
    finally:
        gc.enable()
    return row
