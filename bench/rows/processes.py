"""Several processes on one host, which share its cores and here also one link."""

import asyncio
import subprocess
import sys
import time
from contextlib import ExitStack
from typing import Literal

import asyncuda

from ..context import Context, MiB, noise
from ..results import Figure, Row
from ..timing import OURS

_PROCESSES = 4


async def processes(bench: Context) -> Row:
    row = Row("Four processes on one GPU, each uploading 256 MiB flat out for 2 s")
    arguments = (
        "sim" if bench.gpu.simulated else bench.gpu.ordinal,
        bench.scaled(256 * MiB),
        bench.scaled(2000) / 1000,
    )
    program = f"import asyncio, {__name__} as row; asyncio.run(row.upload_flat_out{arguments})"
    results = sorted(await asyncio.to_thread(_run_together, program))
    together = sum(speed for speed, _ in results), sum(cores for _, cores in results)
    cases = {"the slowest": results[0], "the fastest": results[-1], "together": together}
    for case, (speed, cores) in cases.items():
        row.figures.append(Figure(case, OURS, speed / 1e9, "GB/s", cores))
    return row


def _run_together(program: str) -> list[tuple[float, float]]:
    """Each one's bytes a second, and its cores."""
    command, pipe = [sys.executable, "-c", program], subprocess.PIPE
    with ExitStack() as stack:
        children = [
            stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
            for _ in range(_PROCESSES)
        ]
        for child in children:
            assert child.stdout
            child.stdout.readline()
        for child in children:
            assert child.stdin
            child.stdin.close()
        reports = [child.stdout.read().split() for child in children if child.stdout]
    if any(child.returncode for child in children):
        raise AssertionError("a process failed")
    return [(float(speed), float(cores)) for speed, cores in reports]


async def upload_flat_out(device: Literal["sim"] | int, nbytes: int, seconds: float) -> None:
    async with asyncuda.open(device) as gpu:
        sources = [noise(nbytes), -noise(nbytes)]
        x = await gpu.upload(sources[0])
        print("ready", flush=True)
        sys.stdin.read()  # Ends when all are ready.
        cpu, start, count = time.process_time(), time.perf_counter(), 0
        while (wall := time.perf_counter() - start) < seconds or not count:
            count += 1
            await gpu.upload(sources[count % 2], out=x)
        cpu = time.process_time() - cpu
        if not (await gpu.download(x) == sources[count % 2]).all():
            raise AssertionError("the wrong bytes arrived")
    print(count * nbytes / wall, cpu / wall)
