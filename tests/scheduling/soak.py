"""1,000 tasks with checksums and random timeouts. Memory must stay flat.

PYTHONPATH=tests python tests/scheduling/soak.py SECONDS
"""

import asyncio
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
from support import Kernels, MiB, noise

import asyncuda

DATA = noise(MiB)


async def task(gpu, kernels, dice, until, counts):
    while time.monotonic() < until:
        start, size = dice.randrange(MiB // 2), int(2 ** dice.uniform(0, 18))
        a, value = DATA[start : start + size], dice.randrange(100)
        counts["started"] += 1
        with suppress(TimeoutError), gpu.priority(dice.choice(["high", "normal", "low"])):
            async with asyncio.timeout(dice.expovariate(2)):
                x = await gpu.allocate(size, np.float32)
                gpu.upload(a, out=x)
                kernels.add(x, x, value)
                result = await gpu.download(x)
                assert result.sum(dtype=np.float64) == a.sum(dtype=np.float64) + value * size
                counts["checked"] += 1
        x = result = None


async def main(seconds):
    async with asyncuda.open(device_limit=64 * MiB, pinned_limit=128 * MiB) as gpu:
        kernels, until, counts = await Kernels.load(gpu), time.monotonic() + seconds, Counter()
        tasks = asyncio.gather(
            *(task(gpu, kernels, random.Random(n), until, counts) for n in range(1000))
        )
        resident = []
        for _ in range(8):
            await asyncio.wait([tasks], timeout=seconds / 8)
            now = gpu.statistics()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            resident.append((pages * 4096 - now.pinned_bytes) >> 20)
            sizes = resident[-1], now.pinned_bytes >> 20, now.device_bytes >> 20
            print(dict(counts), "MiB: {} resident, {} pinned, {} on the device".format(*sizes))
        await tasks
    assert counts["started"] > counts["checked"] > 0
    assert resident[-1] <= max(resident[:4]) + 32, resident


if __name__ == "__main__":
    asyncio.run(main(float(sys.argv[1])))
