"""Kernels as people write them. Each compiles for the simulator, and matches NumPy on a GPU."""

import numpy as np
import pytest
from support import ROOT, run_python

from asyncuda._kernels import toolkit

pytestmark = pytest.mark.anyio

SOFTMAX = """
#include <float.h>
#include <math.h>

__global__ void softmax(const float* x, float* y, int width) {  // A warp for each row.
    x += blockIdx.x * width, y += blockIdx.x * width;
    float top = -INFINITY, sum = 0;
    for (int i = threadIdx.x; i < width; i += 32) top = fmaxf(top, x[i]);
    for (int lane = 16; lane; lane /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, lane));
    top = fmaxf(top, -FLT_MAX);
    for (int i = threadIdx.x; i < width; i += 32) sum += expf(x[i] - top);
    for (int lane = 16; lane; lane /= 2) sum += __shfl_xor_sync(~0u, sum, lane);
    for (int i = threadIdx.x; i < width; i += 32) y[i] = expf(x[i] - top) / sum;
}
"""
PRODUCT = """
#include <mma.h>
using namespace nvcuda::wmma;

__global__ void product(const half* a, const half* b, float* c, int n, int k) {
    fragment<matrix_a, 16, 16, 16, half, row_major> left;
    fragment<matrix_b, 16, 16, 16, half, row_major> right;
    fragment<accumulator, 16, 16, 16, float> sum;
    int row = blockIdx.y * 16, column = blockIdx.x * 16;
    fill_fragment(sum, 0);
    for (int i = 0; i < k; i += 16) {
        load_matrix_sync(left, a + row * k + i, k);
        load_matrix_sync(right, b + i * n + column, n);
        mma_sync(sum, left, right, sum);
    }
    store_matrix_sync(c + row * n + column, sum, n, mem_row_major);
}
"""
CENTRE = """
#include <stdint.h>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
namespace cg = cooperative_groups;

// Subtracts the total from each element, so every block needs every other block's sum.
__global__ void subtract_total(int64_t* x, unsigned long long* total, int64_t n) {
    auto grid = cg::this_grid();
    auto warp = cg::tiled_partition<32>(cg::this_thread_block());
    int64_t sum = 0;
    for (int64_t i = grid.thread_rank(); i < n; i += grid.size()) sum += x[i];
    sum = cg::reduce(warp, sum, cg::plus<int64_t>());
    if (warp.thread_rank() == 0) atomicAdd(total, sum);
    grid.sync();
    for (int64_t i = grid.thread_rank(); i < n; i += grid.size()) x[i] -= *total;
}
"""


def softmax_twin(x, y, width):
    np.exp(x - x.max(1, keepdims=True), out=y)
    y /= y.sum(1, keepdims=True)


async def assert_softmax_works(gpu):
    a = np.random.default_rng(0).normal(-500, 9, (37, 1000)).astype("f4")
    a[:, 3] = -np.inf
    kernel, x = await gpu.kernel(SOFTMAX, "softmax", cpu=softmax_twin), await gpu.upload(a)
    y, expected = gpu.empty_like(x), np.exp(a.astype("f8"))
    kernel.launch(x, y, 1000, grid=37, block=32)
    expected /= expected.sum(1, keepdims=True)
    np.testing.assert_allclose(await gpu.download(y), expected, rtol=1e-4, atol=1e-30)
    return kernel


async def test_a_softmax(gpu):
    await assert_softmax_works(gpu)


async def test_a_gpu_newer_than_nvrtc_runs_ptx(gpu, monkeypatch):
    if gpu._resources.info.compute_capability < (8, 0):
        pytest.skip("needs an older architecture to compile for")
    monkeypatch.setattr(toolkit, "architectures", lambda: (75,))
    await assert_softmax_works(gpu)
    assert [b".target sm_75" in image for image in gpu._kernels._modules].count(True) == 1


def test_depad_also_compiles_and_runs_without_the_tma(device):
    program = f"""if True:
        import runpy, sys
        from asyncuda._kernels import toolkit
        toolkit.architectures = lambda: (75,)
        sys.path.insert(0, {str(ROOT / "examples")!r})
        runpy.run_module("depad", run_name="__main__")
    """
    child = run_python(device, "-c", program)
    assert "All match NumPy" in child.stdout, child.stderr


async def test_a_product_on_tensor_cores(gpu):
    def twin(a, b, c, n, k):
        c[...] = a.astype("f4") @ b.astype("f4")

    random = np.random.default_rng(0)
    a, b = (random.integers(-8, 9, shape).astype("f2") for shape in ((48, 80), (80, 64)))
    kernel, c = await gpu.kernel(PRODUCT, "product", cpu=twin), gpu.empty((48, 64), "f4")
    kernel.launch(*await gpu.upload((a, b)), c, 64, 80, grid=(4, 3), block=32)
    np.testing.assert_array_equal(await gpu.download(c), a.astype(int) @ b.astype(int))


async def test_a_reduction_across_the_grid(gpu):
    def twin(x, total, n):
        x -= x.sum()

    a = np.random.default_rng(0).integers(0, 2**30, 3_000_001)
    kernel, x = await gpu.kernel(CENTRE, "subtract_total", cpu=twin), await gpu.upload(a)
    grid = kernel.max_cooperative_grid(256)
    kernel.launch(x, gpu.zeros((), "u8"), a.size, grid=grid, block=256, cooperative=True)
    np.testing.assert_array_equal(await gpu.download(x), a - a.sum())


async def test_the_constants_of_math(gpu):
    pi = np.pi
    constants = {"M_E": np.e, "M_LOG2E": np.log2(np.e), "M_LOG10E": np.log10(np.e)}
    constants |= {"M_LN2": np.log(2), "M_LN10": np.log(10), "M_PI": pi, "M_PI_2": pi / 2}
    constants |= {"M_PI_4": pi / 4, "M_1_PI": 1 / pi, "M_2_PI": 2 / pi, "M_2_SQRTPI": 2 / pi**0.5}
    constants |= {"M_SQRT2": 2**0.5, "M_SQRT1_2": 0.5**0.5, "NAN": np.nan, "HUGE_VALF": np.inf}
    body = "".join(f"*x++ = {name};" for name in constants)
    expected, x = list(constants.values()), gpu.empty(len(constants), "f8")
    source = f"#include <cmath>\n__global__ void k(double* x) {{ {body} }}"
    (await gpu.kernel(source, "k", cpu=lambda x: np.copyto(x, expected))).launch(x, grid=1, block=1)
    np.testing.assert_allclose(await gpu.download(x), expected, rtol=1e-15)
