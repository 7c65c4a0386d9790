"""Resident memory over calls whose shapes never repeat: python -m support.new_shapes 1000000"""

import asyncio
import math
import sys
from pathlib import Path

import numpy as np
import torch

import asyncuda

_MOST_GROWTH = 8  # MiB, after the first fifth, by which the caches are full.
_AT_ONCE = 20


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


async def five_calls(gpu, data, number):
    # A prime step visits every shape once, with big and small ones mixed throughout.
    code = number * 100_003 % 60**3
    shape = (1 + code % 60, 1 + code // 60 % 60, 1 + code // 3600)
    a = data[: math.prod(shape)].reshape(shape)
    batch = await gpu.stack([{"x": a}, {"x": a}], convert=asyncuda.to_torch)
    back = await gpu.download(await gpu.copy(await gpu.upload([a, a.T])))
    assert np.array_equal((await gpu.download(batch["x"]))[1], back[1].T)


async def main(calls):
    data, sizes = np.arange(60**3).astype("u1"), []
    async with asyncuda.open() as gpu:
        for first in range(0, calls // 5, _AT_ONCE):
            await asyncio.gather(*(five_calls(gpu, data, first + at) for at in range(_AT_ONCE)))
            if (first + _AT_ONCE) % (calls // 25) == 0:
                sizes.append(resident())
                print(f"{sizes[-1]:.1f} MiB after {5 * (first + _AT_ONCE):,} calls", flush=True)
    assert sizes[-1] - sizes[0] <= _MOST_GROWTH


if __name__ == "__main__":
    torch.set_num_threads(1)
    asyncio.run(main(int(sys.argv[1])))
