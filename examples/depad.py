"""A kernel writes NCHW with rows aligned to 16 bytes, and the host receives it tight.

The rows are aligned for the tensor memory accelerator (TMA), which stores each tile through a
tensor map on sm_90 and later. Each batch's download runs in a task of its own, and so overlaps the
next batch's kernel.
"""

import asyncio
import ctypes
import math
import time

import numpy as np
from any_device import any_device
from cuda.bindings import driver as cuda
from numpy.typing import NDArray

import asyncuda

SOURCE = r"""
#include <cuda.h>

// Halves each image's height and width, by the largest of each 2x2 square. A block makes one tile.
// The map points at dst. Both are passed, since a pointer inside a struct orders nothing.
__global__ void max_pool(const float* src, float* dst, const __grid_constant__ CUtensorMap map,
                         long dst_pitch, int channels, int height, int width) {
    int left = blockIdx.y * TILE_WIDTH, top = blockIdx.z * TILE_HEIGHT;
    int x = left + threadIdx.x, y = top + threadIdx.y;
    long plane = blockIdx.x;  // Counted through all images and channels.
    bool inside = x < width / 2 && y < height / 2;
    const float* at = src + (plane * height + 2 * y) * width + 2 * x;
    float largest = inside ? max(max(at[0], at[1]), max(at[width], at[width + 1])) : 0;
#if __CUDA_ARCH__ >= 900
    __shared__ __align__(128) float tile[TILE_HEIGHT][TILE_WIDTH];
    tile[threadIdx.y][threadIdx.x] = largest;
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // Lets the TMA see that store.
    __syncthreads();
    if (threadIdx.x == 0 && threadIdx.y == 0) {  // The TMA clips the tile at the image's edges.
        asm volatile(
            "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
            "cp.async.bulk.commit_group;"
            "cp.async.bulk.wait_group 0;"
            :: "l"(&map), "r"(left), "r"(top), "r"(int(plane % channels)),
               "r"(int(plane / channels)), "r"(unsigned(__cvta_generic_to_shared(tile)))
            : "memory");
    }
#else
    if (inside) ((float*)((char*)dst + (plane * (height / 2) + y) * dst_pitch))[x] = largest;
#endif
}
"""
BATCHES, SHAPE = 8, (16, 16, 110, 110)  # Rows of 55 floats come out: 220 bytes, padded to 224.
TILE_WIDTH, TILE_HEIGHT = 32, 8
TENSOR_MAP = np.dtype("V128")
Tensor = NDArray[np.float32]


def max_pool_in_numpy(x: Tensor) -> Tensor:
    rows = np.maximum(x[:, :, ::2], x[:, :, 1::2])
    return np.maximum(rows[..., ::2], rows[..., 1::2])


def max_pool_twin(src: Tensor, dst: Tensor, *rest: object) -> None:
    dst[...] = max_pool_in_numpy(src)


def tensor_map(y: asyncuda.DeviceArray) -> NDArray[np.void]:
    """CUDA lists axes from the innermost out, and refuses strides that are no multiple of 16."""
    status, encoded = cuda.cuTensorMapEncodeTiled(
        cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        len(y.shape),
        y.ptr,
        [cuda.cuuint64_t(size) for size in reversed(y.shape)],
        [cuda.cuuint64_t(stride) for stride in reversed(y.strides[:-1])],
        [cuda.cuuint32_t(size) for size in (TILE_WIDTH, TILE_HEIGHT, 1, 1)],
        [cuda.cuuint32_t(1) for _ in y.shape],
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise RuntimeError(f"CUDA made no tensor map for {y}: {status.name}")
    return np.frombuffer(ctypes.string_at(encoded.getPtr(), TENSOR_MAP.itemsize), TENSOR_MAP)


async def pool_all(gpu: asyncuda.Device, batches: list[Tensor]) -> list[Tensor]:
    options = [f"-DTILE_WIDTH={TILE_WIDTH}", f"-DTILE_HEIGHT={TILE_HEIGHT}"]
    max_pool = await gpu.kernel(SOURCE, "max_pool", options=options, cpu=max_pool_twin)
    has_tma = not gpu.simulated and asyncuda.devices()[gpu.ordinal].compute_capability >= (9, 0)
    print("The TMA stores each tile." if has_tma else "There is no TMA here, so threads store.")

    async def download(y: asyncuda.DeviceArray) -> Tensor:
        return await gpu.download(y)  # It follows the kernel that writes y, and drops the padding.

    downloads, started = [], time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for batch in batches:
            n, c, h, w = batch.shape
            x = await gpu.upload(batch)
            y = gpu.empty((n, c, h // 2, w // 2), np.float32, row_align=16)
            # gpu.run makes the driver call off the loop, on a thread that has CUDA's context.
            y_map = await gpu.run(tensor_map, y) if has_tma else np.zeros(1, TENSOR_MAP)
            grid = (n * c, math.ceil(w // 2 / TILE_WIDTH), math.ceil(h // 2 / TILE_HEIGHT))
            block = (TILE_WIDTH, TILE_HEIGHT)
            max_pool.launch(x, y, y_map, y.pitch, c, h, w, grid=grid, block=block)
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
