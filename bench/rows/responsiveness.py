"""What the GPU's work does to the loop, and the loop's work to the GPU's."""

import asyncio
import time
import uuid
from functools import partial

import numpy as np

from ..context import SOURCE, Context, GiB, MiB, noise
from ..results import Figure, Row
from ..timing import OURS, Contestant, lateness_during, percentile, race


async def stall(bench: Context) -> Row:
    row = Row(
        "A 1 ms ticker during 1 GiB copies, a 1 s kernel, first allocations, frees, a compile"
    )
    a, second = noise(bench.scaled(GiB)), bench.scaled(1000) / 1000
    out, results = np.ones_like(a), []

    async def ours() -> None:
        async with bench.open_another() as gpu:
            spin = await gpu.kernel(f"{SOURCE}// {uuid.uuid4()}", "spin", cpu=lambda *_: None)
            for _ in range(3):
                x = await gpu.upload(a)
                await gpu.download(x, out=out)
                results.append((await gpu.download(x))[-1])
            kernel = spin.launch(second, None, grid=1, block=1)
            del x
            await kernel

    async def blocking() -> None:
        assert bench.torch
        bench.torch.torch.from_numpy(a).cuda().cpu()

    cases = {"idle loop": asyncio.sleep(second), OURS: ours()}
    if bench.torch:
        cases["PyTorch, blocking (one round trip)"] = blocking()
    p99 = {}
    for who, work in cases.items():
        late = await lateness_during(work)
        p99[who] = percentile(late, 0.99)
        row.figures += [
            Figure("p99 lateness", who, p99[who], "ms"),
            Figure("worst", who, max(late), "ms"),
        ]
    await bench.check(a, OURS, out)
    await bench.check(a[[-1] * 3], OURS, np.array(results))
    row.at_most("p99 lateness over an idle loop's, in ms", p99[OURS] - p99["idle loop"], 1)
    return row


async def _beside_busy_task(run: Contestant, pause: float) -> object:
    async def hog() -> None:
        while True:
            until = time.perf_counter() + 100e-6
            while time.perf_counter() < until:
                pass
            await asyncio.sleep(pause)

    task = asyncio.create_task(hog())
    try:
        return await run()
    finally:
        task.cancel()


async def busy(bench: Context) -> Row:
    row = Row("A 256 MiB upload while another task runs Python flat out, yielding every 100 µs")
    a = noise(bench.scaled(256 * MiB))
    rivals = bench.rivals(lambda peer: peer.upload(a))
    alone: dict[str, Contestant] = {OURS: partial(bench.gpu.upload, a)}
    alone |= {who: run for who, run in rivals.items() if "to_thread" in who}
    pause = 0.001 if bench.gpu.simulated else 0  # The simulator needs the GIL.
    busy: dict[str, Contestant] = {
        f"{who}, busy loop": partial(_beside_busy_task, run, pause) for who, run in alone.items()
    }
    timings = await race(alone | busy, partial(bench.check, a), budget=0.2)
    timings.report_speed(row, "256 MiB", a.nbytes)
    kept = timings[OURS].seconds / timings[f"{OURS}, busy loop"].seconds
    row.at_least("share of its idle rate", kept, 0.8)
    return row
