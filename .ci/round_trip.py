"""Run by check-installs against an installed package."""

import asyncio
import os
import sys
from pathlib import Path

import numpy as np

import asyncuda

SOURCE = """
#include <cmath>
#include <cooperative_groups.h>
#include <mma.h>
__global__ void negate(__half* x) { x[threadIdx.x] = -x[threadIdx.x]; }
"""


async def main() -> None:
    a = np.arange(32, dtype=np.float16)
    async with asyncuda.open("sim") as gpu:
        negate = await gpu.kernel(SOURCE, "negate", cpu=lambda x: np.negative(x, out=x))
        x = await gpu.upload(a)
        negate.launch(x, grid=1, block=32, cooperative=True)
        assert np.array_equal(await gpu.download(x), -a)


package = Path(asyncuda.__file__).parent
assert package.is_relative_to(sys.prefix)
assert (package / "py.typed").exists()
os.environ["ASYNCUDA_CACHE_DIR"] = os.path.join(sys.prefix, "cache")
asyncio.run(main())
print(f"The round trip works from {package}")
