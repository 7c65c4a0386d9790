"""One job run serially and through `gpu.map`, with a timeline of each.

python examples/overlap.py [--out folder]
"""

import argparse
import asyncio
import time
from pathlib import Path

import numpy as np
from any_device import any_device
from numpy.typing import NDArray

import asyncuda

# Enough arithmetic for the kernel to take about as long as a copy does.
SOURCE = r"""
__global__ void count_up(float* x, long n, int steps, float step) {
    long i = blockIdx.x * (long)blockDim.x + threadIdx.x;
    if (i >= n) return;
    float value = x[i];
    for (int done = 0; done < steps; ++done) value += step;
    x[i] = value;
}
"""
BATCHES, STEPS = 10, 2500
Batch = NDArray[np.float32]


def count_up_twin(x: Batch, n: int, steps: int, step: float) -> None:
    x += steps * step


async def compare(gpu: asyncuda.Device, out: Path) -> None:
    count_up = await gpu.kernel(SOURCE, "count_up", cpu=count_up_twin)
    size = 1 << (20 if gpu.simulated else 24)
    batches = [np.full(size, n, np.float32) for n in range(BATCHES)]

    async def step(batch: Batch) -> Batch:
        x = await gpu.upload(batch)
        count_up.launch(x, x.size, STEPS, 1.0, grid=x.size // 256, block=256)
        return await gpu.download(x)

    async def serial() -> list[float]:
        return [(await step(batch))[-1] for batch in batches]

    async def overlapped() -> list[float]:
        async with gpu.map(step, batches, depth=4) as results:
            return [result[-1] async for result in results]

    for job in (serial, overlapped):
        for _ in range(2):  # So that both pools have grown.
            await job()
        started = time.perf_counter()
        with gpu.trace() as trace:
            lasts = await asyncio.create_task(job(), name=job.__name__)
        print(f"{job.__name__}: {(time.perf_counter() - started) * 1e3:.1f} ms")
        np.testing.assert_array_equal(lasts, np.arange(BATCHES) + STEPS)
        for suffix in (".svg", ".json"):
            trace.save(out / f"{job.__name__}{suffix}")
    print(f"{BATCHES} batches of {4 * size >> 20} MiB on {gpu}; the timelines are in {out}.")


async def main() -> None:
    parser = argparse.ArgumentParser(description="Overlap copies with kernels.")
    parser.add_argument("--out", type=Path, default=Path("out/overlap"))
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    async with any_device() as gpu:
        await compare(gpu, out)


if __name__ == "__main__":
    asyncio.run(main())
