"""The device pool: its speed, and how full it gets."""

import asyncio
import random
from collections.abc import Callable
from functools import partial

import numpy as np

import asyncuda

from ..context import Context, GiB, MiB
from ..results import Figure, Row
from ..timing import OURS, Contestant, race

_CALLS = 2000


async def _nothing_to_check(who: str, result: object) -> None:
    pass


async def _make_and_drop(empty: Callable[[], object]) -> None:
    for _ in range(_CALLS):
        empty()


async def _replace_some(gpu: asyncuda.Device, live: list[asyncuda.DeviceArray]) -> None:
    choose = random.randrange
    for _ in range(_CALLS):
        live[choose(len(live))] = gpu.empty(256 * choose(1, 65), np.uint8)


async def _fullest_before_failure(bench: Context) -> float:
    """32 tasks keep replacing arrays of 256 B to 256 MiB, and slowly keep more of them."""
    limit, largest = bench.scaled(16 * GiB), 64 * MiB if bench.gpu.simulated else 256 * MiB
    live, first_failure = 0, list[int]()

    async def churn(gpu: asyncuda.Device, sizes: random.Random) -> None:
        nonlocal live
        held: list[asyncuda.DeviceArray] = []
        while not first_failure:
            if held and sizes.random() < 0.9:
                live -= held.pop(sizes.randrange(len(held))).nbytes
            try:
                held.append(gpu.empty(int(256 * (largest / 256) ** sizes.random()), np.uint8))
            except asyncuda.OutOfMemoryError:
                first_failure.append(live)
                return
            live += held[-1].nbytes
            await gpu.upload(np.ones(256, np.uint8), out=held[-1][-256:])

    async with bench.open_another(device_limit=limit) as gpu:
        await asyncio.gather(*(churn(gpu, random.Random(seed)) for seed in range(32)))
    return first_failure[0] / limit


async def alloc(bench: Context) -> Row:
    row, gpu = Row("Warm `empty` and free; and mixed sizes churned by 32 tasks"), bench.gpu
    shape = (256, 256)
    contestants: dict[str, Contestant] = {
        OURS: partial(_make_and_drop, lambda: gpu.empty(shape, np.float32))
    }
    if bench.torch:
        torch = bench.torch.torch
        cuda = torch.device("cuda")
        contestants["PyTorch"] = partial(
            _make_and_drop, lambda: torch.empty(shape, dtype=torch.float32, device=cuda)
        )
    timings = await race(contestants, _nothing_to_check)
    timings.report(row, "empty and free", "µs", lambda seconds: seconds / _CALLS * 1e6)
    if speedup := timings.speedup():
        row.at_most("time over torch.empty's", 1 / speedup, 2)

    seconds = []
    for count in (bench.scaled(10_000), bench.scaled(100_000)):
        live = [gpu.empty(256 * random.randrange(1, 65), np.uint8) for _ in range(count)]
        timings = await race({OURS: partial(_replace_some, gpu, live)}, _nothing_to_check)
        timings.report(row, f"among {count:,} live", "µs", lambda each: each / _CALLS * 1e6)
        seconds.append(timings[OURS].seconds)
    row.at_most("time with 100,000 live arrays over that with 10,000", seconds[1] / seconds[0], 2)

    fullest = await _fullest_before_failure(bench)
    row.figures.append(Figure("live at first failure", OURS, fullest * 100, "% of limit"))
    row.at_least("share of device_limit live at the first failure", fullest, 0.95)
    return row
