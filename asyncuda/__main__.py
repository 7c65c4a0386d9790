"""`python -m asyncuda`: CUDA's versions, the GPUs and their links' speed, or what to mend."""

import argparse
import asyncio
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import asyncuda

from ._cuda.driver import REAL_DRIVER
from ._cuda.versions import Version, nvrtc_mismatch
from ._kernels import toolkit
from ._kernels.targets import choose_target
from ._util import GiB, MiB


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


def _driver_version() -> Version | None:
    try:
        return REAL_DRIVER.version()
    except asyncuda.CudaError:
        return None  # Looking for a GPU says why.


def _check_compiler(driver: Version | None) -> Iterator[str | None]:
    try:
        nvrtc = toolkit.nvrtc_version()
    except asyncuda.CompileError as error:
        yield str(error)
        return
    print(f"NVRTC {nvrtc}")
    yield nvrtc_mismatch(driver, REAL_DRIVER.bindings_version, nvrtc)
    yield toolkit.missing_headers()


def _check_gpus() -> Iterator[str]:
    try:
        REAL_DRIVER.find(0)
    except asyncuda.CudaError as error:
        yield str(error)
    for info in asyncuda.devices():
        own = "sm_{}{}".format(*info.compute_capability)
        print(f"GPU {info.ordinal}: {info.name}, {info.memory / GiB:.0f} GiB, {own}")
        try:
            nvrtc = toolkit.nvrtc_version()
            target = choose_target(info.compute_capability, toolkit.architectures(), nvrtc)
            if target != own:
                print(f"  NVRTC {nvrtc} does not know it, so kernels are compiled for {target}")
            asyncio.run(_measure(info.ordinal))
        except asyncuda.AsyncudaError as error:
            yield str(error)


def main() -> int:
    argparse.ArgumentParser("python -m asyncuda", description=__doc__).parse_known_args()
    if driver := _driver_version():
        print(f"Driver for CUDA {driver}")
    print(f"cuda-bindings {REAL_DRIVER.bindings_version}")
    problems = dict.fromkeys(filter(None, [*_check_compiler(driver), *_check_gpus()]))
    for problem in problems:
        print(problem)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
