"""A kernel writes NCHW with rows aligned to 16 bytes, and the host receives it tight.

Each batch's download runs in a task of its own, and so overlaps the next batch's kernel.
"""

import asyncio
import time

import numpy as np
from any_device import any_device
from numpy.typing import NDArray

import asyncuda

SOURCE = r"""
// Halves each image's height and width, by the largest of each 2x2 square.
__global__ void max_pool(const float* src, float* dst, long dst_pitch, int height, int width) {
    long row = blockIdx.x;  // Counted through all images and channels.
    const float* top = src + (row / (height / 2) * height + row % (height / 2) * 2) * width;
    float* out = (float*)((char*)dst + row * dst_pitch);
    for (int x = threadIdx.x; x < width / 2; x += blockDim.x) {
        const float* corner = top + 2 * x;
        out[x] = max(max(corner[0], corner[1]), max(corner[width], corner[width + 1]));
    }
}
"""
BATCHES, SHAPE = 8, (16, 16, 110, 110)  # Rows of 55 floats come out: 220 bytes, padded to 224.
Tensor = NDArray[np.float32]


def max_pool_in_numpy(x: Tensor) -> Tensor:
    rows = np.maximum(x[:, :, ::2], x[:, :, 1::2])
    return np.maximum(rows[..., ::2], rows[..., 1::2])


def max_pool_twin(src: Tensor, dst: Tensor, *sizes: int) -> None:
    dst[...] = max_pool_in_numpy(src)


async def pool_all(gpu: asyncuda.Device, batches: list[Tensor]) -> list[Tensor]:
    max_pool = await gpu.kernel(SOURCE, "max_pool", cpu=max_pool_twin)

    async def download(y: asyncuda.DeviceArray) -> Tensor:
        return await gpu.download(y)  # It follows the kernel that writes y, and drops the padding.

    downloads, started = [], time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for batch in batches:
            n, c, h, w = batch.shape
            x = await gpu.upload(batch)
            y = gpu.empty((n, c, h // 2, w // 2), np.float32, row_align=16)
            max_pool.launch(x, y, y.pitch, h, w, grid=n * c * (h // 2), block=64)
            downloads.append(group.create_task(download(y)))
    milliseconds = (time.perf_counter() - started) * 1e3
    print(f"{len(batches)} batches in {milliseconds:.0f} ms on {gpu}; device strides {y.strides}.")
    return [task.result() for task in downloads]


async def main() -> None:
    random = np.random.default_rng(0)
    batches = [random.random(SHAPE, np.float32) for _ in range(BATCHES)]
    async with any_device() as gpu:
        results = await pool_all(gpu, batches)
    for batch, result in zip(batches, results, strict=True):
        np.testing.assert_array_equal(result, max_pool_in_numpy(batch))
    print(f"All match NumPy; host strides {results[0].strides}.")


if __name__ == "__main__":
    asyncio.run(main())
