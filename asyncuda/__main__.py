"""`python -m asyncuda`: the driver, the GPUs and the speed of their links, or what is missing."""

import asyncio
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from cuda.bindings import nvrtc

import asyncuda

from ._cuda.driver import REAL_DRIVER
from ._util.units import GiB, MiB


async def _speed(copy: Callable[[], asyncuda.Op[Any]], nbytes: int) -> str:
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        await copy()
        seconds.append(time.perf_counter() - start)
    return f"{nbytes / min(seconds) / 1e9:.1f} GB/s"


async def _measure(ordinal: int) -> None:
    async with asyncuda.open(ordinal) as gpu:
        pageable = np.ones(128 * MiB, np.uint8)
        x = await gpu.upload(pageable)
        for kind, host in (("pinned", await gpu.pinned(x.shape, x.dtype)), ("pageable", pageable)):
            down = await _speed(partial(gpu.download, x, out=host), x.nbytes)
            up = await _speed(partial(gpu.upload, host, out=x), x.nbytes)
            print(f"  {kind} memory: {up} up, {down} down")


def main() -> int:
    healthy = True
    try:
        print("NVRTC {}.{}".format(*nvrtc.nvrtcVersion()[1:]))
    except RuntimeError as error:
        print(
            f"NVRTC is missing, so kernels cannot compile; pip install nvidia-cuda-nvrtc. {error}"
        )
        healthy = False
    try:
        REAL_DRIVER.find(0)
        version = REAL_DRIVER.version()
        print(f"Driver for CUDA {version // 1000}.{version % 1000 // 10}")
        for info in asyncuda.devices():
            capability = "{}{}".format(*info.compute_capability)
            print(f"GPU {info.ordinal}: {info.name}, {info.memory / GiB:.0f} GiB, sm_{capability}")
            asyncio.run(_measure(info.ordinal))
    except asyncuda.CudaError as error:
        print(error)
        healthy = False
    return 0 if healthy else 1


if __name__ == "__main__":
    sys.exit(main())
