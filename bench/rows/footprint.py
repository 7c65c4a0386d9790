"""The CPU and the memory that asyncuda itself takes."""

import asyncio
import re
import threading
import time
from pathlib import Path

import numpy as np

from ..context import Context, GiB, MiB, noise
from ..results import Figure, Row
from ..timing import OURS


def _wake_ups() -> int:
    """Of asyncuda's threads. Python's own are not named in /proc."""
    named = {thread.native_id for thread in threading.enumerate() if "asyncuda" in thread.name}
    total = 0
    for task in Path("/proc/self/task").iterdir():
        status = (task / "status").read_text()
        if int(task.name) in named or "Name:\tasyncuda" in status:
            total += sum(map(int, re.findall(r"ctxt_switches:\s+(\d+)", status)))
    return total


async def idle(bench: Context) -> Row:
    row = Row("CPU while awaiting a 1 s kernel, and with nothing in flight")
    second = bench.scaled(1000) / 1000
    await asyncio.sleep(second / 4)
    cpu, start = time.process_time(), time.perf_counter()
    await bench.spin.launch(second, None, grid=1, block=1)
    share = (time.process_time() - cpu) / (time.perf_counter() - start) * 100
    row.figures.append(Figure("awaiting", OURS, share, "% of a core"))
    row.at_most("% of a core while awaiting", share, 5)
    if bench.torch:
        cpu, start = time.process_time(), time.perf_counter()
        bench.torch.torch.cuda._sleep(1_000_000_000)
        event = bench.torch.torch.cuda.Event(blocking=True)
        event.record()
        await asyncio.to_thread(event.synchronize)
        share = (time.process_time() - cpu) / (time.perf_counter() - start) * 100
        row.figures.append(
            Figure("awaiting", "PyTorch, blocking event, to_thread", share, "% of a core")
        )

    await asyncio.sleep(0.05)
    before = _wake_ups()
    await asyncio.sleep(second)
    woken = _wake_ups() - before
    row.figures.append(Figure("nothing in flight", OURS, woken, "wake-ups/s"))
    row.at_most("wake-ups with nothing in flight", woken, 0)
    return row


def _resident(field: str) -> int:
    [kibibytes] = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


async def memory(bench: Context) -> Row:
    row = Row("4 GiB up and down with a `pinned_limit` of 256 MiB")
    a = noise(bench.scaled(4 * GiB))
    expected = a[::1021].copy()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _resident("VmRSS")
    async with bench.open_another(pinned_limit=256 * MiB) as gpu:
        x = await gpu.upload(a)
        a[::1021] = -1
        await gpu.download(x, out=a)
    extra = (_resident("VmHWM") - before) / MiB
    await bench.check(expected, OURS, np.array(a[::1021]))
    row.figures.append(Figure("peak extra resident memory", OURS, extra, "MiB"))
    row.at_most("extra resident MiB", extra, 256 + 64)
    return row
