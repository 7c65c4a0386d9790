"""Padded rows on the device, and tight ones in pinned host memory."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial

import asyncuda

from ..context import Context, MiB, noise
from ..results import Row
from ..timing import LINK, OURS, Contestant, race

_WIDTHS = (12, 28, 56, 220, 892, 4092)
_DIRECT = "direct 2D copy"


@asynccontextmanager
async def _gpu_filled(bench: Context) -> AsyncIterator[None]:
    """Kernels of 2 ms blocks, with several always queued, keep every SM full."""
    seconds = 0.0002 if bench.gpu.simulated else 0.002

    async def fill() -> None:
        launches: deque[asyncuda.Op[None]] = deque()
        while not stopping:
            launches.append(bench.spin.launch(seconds, None, grid=4096, block=1024))
            if len(launches) > 3:
                await launches.popleft()
        await bench.gpu.wait()

    stopping, task = False, asyncio.create_task(fill())
    await asyncio.sleep(0.01)
    try:
        yield
    finally:
        stopping = True
        await task


async def depad(bench: Context) -> Row:
    row, gpu = Row("64 MiB of rows aligned to 16 bytes, from and to tight pinned memory"), bench.gpu
    data = noise(bench.scaled(64 * MiB))
    for width in _WIDTHS:
        columns = width // 4
        a = data[: data.size // columns * columns].reshape(-1, columns)
        host, x = await gpu.pinned(a.shape, a.dtype), gpu.empty_like(a, row_align=16)
        for filled in (False, True):
            async with _gpu_filled(bench) if filled else nullcontext():
                for up in (True, False):
                    host[:] = a if up else 0
                    ours = (
                        partial(gpu.upload, host, out=x)
                        if up
                        else partial(gpu.download, x, out=host)
                    )
                    contestants: dict[str, Contestant] = {OURS: ours}
                    if bench.link:
                        flat = bench.link.between(host, bench.link.device)
                        contestants[LINK] = partial(flat.copy, up, a.nbytes)
                        contestants[_DIRECT] = partial(
                            bench.link.between(host, x.ptr).copy_2d, up, len(a), width, x.pitch
                        )
                    timings = await race(contestants, partial(bench.check, a), rounds=7)
                    case = f"{width} B {'up' if up else 'down'}{', GPU full' * filled}"
                    timings.report_speed(row, case, a.nbytes)
                    if bench.link and not filled:
                        target = 0.65 if width == 12 else 0.80
                        row.at_least(f"{case}, share of the link", timings.share_of_link(), target)
                    if speedup := timings.speedup(_DIRECT):
                        row.at_least(f"{case}, times one {_DIRECT}", speedup, 0.9)
    return row
