"""Light, steady loads, where the cost is CPU time rather than speed."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from ..context import Context, noise
from ..peers import Array
from ..results import Figure, Row
from ..timing import OURS

Upload = Callable[[Array], Awaitable[Any]]
_LOADS = (4_000, 1000), (600_000, 1000), (600_000, 200), (6_000_000, 60), (6_000_000, 240)
_EXPERT, _ROUNDS, _SECONDS = "PyTorch, reused pinned buffer", 3, 0.3


async def _pace(upload: Upload, sources: list[Array], rate: int, count: int) -> tuple[float, float]:
    """The CPU time of an upload, with the sleep after it, and the median time until it is done."""
    waits, cpu, start = [], time.process_time(), time.perf_counter()
    for number in range(count):
        began = time.perf_counter()
        await upload(sources[number % len(sources)])
        now = time.perf_counter()
        waits.append(now - began)
        await asyncio.sleep(max(start + (number + 1) / rate - now, 0))
    return (time.process_time() - cpu) / count, statistics.median(waits)


def _peers(torch: Any, like: Array) -> dict[str, Upload]:
    staged, x = torch.from_numpy(like).pin_memory(), torch.from_numpy(like).cuda()
    view, stream = staged.numpy(), torch.cuda.current_stream()

    def through_pinned(a: Array) -> Any:
        np.copyto(view, a)  # PyTorch's own copy would leave a team of threads spinning.
        x.copy_(staged, non_blocking=True)
        stream.synchronize()
        return x

    return {
        _EXPERT: lambda a: asyncio.to_thread(through_pinned, a),
        "PyTorch, to_thread": lambda a: asyncio.to_thread(lambda: torch.from_numpy(a).cuda()),
    }


async def paced(bench: Context) -> Row:
    row = Row("Uploads at a steady rate from rotating sources, each awaited. Peers use `to_thread`")
    for nbytes, rate in _LOADS:
        case = f"{nbytes // 1000:,} kB, {rate:,} a second"
        sources = [noise(max(bench.scaled(nbytes), 256)) + number for number in range(16)]
        uploads: dict[str, Upload] = {OURS: bench.gpu.upload}
        if bench.torch:
            uploads |= _peers(bench.torch.torch, sources[0])
        samples: dict[str, list[tuple[float, float]]] = {who: [] for who in uploads}
        for who, upload in uploads.items():
            await bench.check(sources[1], who, await upload(sources[1]))
        await asyncio.sleep(
            bench.scaled(200) / 1000
        )  # The check's downloads may have started pinning.
        for _ in range(_ROUNDS):
            for who, upload in uploads.items():
                count = bench.scaled(round(rate * _SECONDS))
                samples[who].append(await _pace(upload, sources, rate, count))
        cpu = {who: statistics.mean(each[0] for each in taken) for who, taken in samples.items()}
        wait = {who: statistics.median(each[1] for each in taken) for who, taken in samples.items()}
        row.figures += [
            Figure(case, who, wait[who] * 1e6, "µs", cpu[who] * rate) for who in uploads
        ]
        if bench.torch:
            row.at_most(f"{case}, CPU over the pinned peer's", cpu[OURS] / cpu[_EXPERT], 1.5)
            row.at_most(f"{case}, time over the pinned peer's", wait[OURS] / wait[_EXPERT], 1)
    return row
