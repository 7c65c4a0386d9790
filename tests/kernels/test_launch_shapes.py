"""Grids, blocks, shared memory, clusters and cooperative launches."""

import asyncio
import ctypes
import itertools

import numpy as np
import pytest
from support import assert_same, only_simulated

import asyncuda
from asyncuda._cuda.binaries import kernels_in
from asyncuda._kernels.compiler import Source, compile_kernel
from asyncuda._sim.functions import Function

pytestmark = pytest.mark.anyio

SOURCE = """
__global__ void count(int* n) { atomicAdd(n, 1); }
__global__ void __launch_bounds__(80) bounded(int* n) { *n = 1; }
__global__ void roomy(int* n) {
    __shared__ volatile int own[10001];
    own[threadIdx.x + *n] = 1;
    *n = own[threadIdx.x];
}
__global__ void hungry(int* n) {  // Its registers limit its blocks.
    int kept[100];
    for (int i = 0; i < 100; ++i) kept[i] = ((volatile int*)n)[0];
    for (int i = 0; i < 100; ++i) ((volatile int*)n)[0] = kept[99 - i];
}
#if __CUDA_ARCH__ >= 900
__global__ void __cluster_dims__(2, 3) clustered(int* n) { *n = 1; }
#endif
"""
FORMS = pytest.mark.parametrize("options", [[], ["-arch=compute_90"]], ids=["cubin", "ptx"])


async def load(gpu, name, options=()):
    if (options or name == "clustered") and gpu._resources.info.compute_capability < (9, 0):
        pytest.skip("needs sm_90")
    return await gpu.kernel(SOURCE, name, options=options, cpu=lambda n: n.fill(1))


@FORMS
@pytest.mark.parametrize(
    ("name", "good", "bad", "message"),
    [
        ("bounded", {"block": 80}, {"block": 81}, "81 threads.*allows 80"),
        ("bounded", {"block": (8, 10)}, {"block": (9, 9)}, "81 threads.*allows 80"),
        ("clustered", {"grid": (4, 3)}, {"grid": (4, 2)}, r"\(4, 2\).*dims__\(2, 3, 1\)"),
        ("clustered", {"grid": (2, 6)}, {"grid": 6}, r"grid 6.*dims__\(2, 3, 1\)"),
    ],
)
async def test_a_kernels_own_bounds_are_checked(gpu, options, name, good, bad, message):
    kernel, n = await load(gpu, name, options), gpu.zeros((), "i4")
    with pytest.raises(ValueError, match=message):
        kernel.launch(n, **{"grid": 1, "block": 1, **bad})
    kernel.launch(n, **{"grid": 1, "block": 1, **good})
    assert await gpu.download(n) == 1


@FORMS
async def test_static_and_dynamic_shared_memory_share_one_limit(gpu, options):
    kernel, n = await load(gpu, "roomy", options), gpu.zeros((), "i4")
    left = gpu._resources.launch_limits.shared - 40_004
    with pytest.raises(ValueError, match="shared.*own 40,004"):
        kernel.launch(n, grid=1, block=1, shared=left + 1)
    kernel.launch(n, grid=1, block=1, shared=left)
    assert await gpu.download(n) == 1


async def test_ptx_that_demands_one_block_size_loads(gpu):
    ptx = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry k() .reqntid 64 { ret; }"
    calls = []
    kernel = await gpu.kernel(ptx, "k", signature="", cpu=lambda: calls.append(1))
    await kernel.launch(grid=kernel.max_cooperative_grid(64), block=64, cooperative=True)
    assert len(calls) == gpu.simulated


async def test_registers_limit_a_block(gpu):
    kernel, n = await load(gpu, "hungry"), gpu.zeros((), "i4")
    with pytest.raises(ValueError, match="1,024 threads, and this kernel allows 512"):
        kernel.launch(n, grid=1, block=1024)
    await kernel.launch(n, grid=1, block=512)


async def test_every_spelling_of_a_shape_launches_the_same_threads(gpu, monkeypatch):
    shapes, kernel = [], await load(gpu, "count")
    monkeypatch.setattr(Function, "check_launch", lambda _, shape, *a, **k: shapes.append(shape))
    spellings = [(3, 1, 1), 3, (3,), [3], np.int64(3), (3, 2), [3, 2], (3, np.int8(2)), (3, 2, 4)]
    for grid, block in itertools.product(spellings, spellings):
        n = gpu.zeros((), "i4")
        await kernel.launch(n, grid=grid, block=block)
        if gpu.simulated:
            assert shapes.pop() == (*[*np.ravel(grid), 1, 1][:3], *[*np.ravel(block), 1, 1][:3], 0)
        else:
            assert await gpu.download(n) == np.prod(grid) * np.prod(block)


@only_simulated
@pytest.mark.parametrize(
    ("shape", "error", "message"),
    [
        ({"grid": ()}, ValueError, "one to three"),
        ({"grid": (1, True)}, TypeError, "grid y"),
        ({"grid": (1, 1, 1.0)}, TypeError, "grid z"),
        ({"grid": (1, 1, 65536)}, ValueError, "grid z"),
        ({"grid": (0, -1)}, ValueError, "grid y"),
        ({"grid": ((1, 1),)}, TypeError, "grid x"),
        ({"block": 0}, ValueError, "block x"),
        ({"block": (-2, -2)}, ValueError, "block x"),
        ({"block": (2, -2, -2)}, ValueError, "block y"),
        ({"block": (1, 1, 65)}, ValueError, "block z"),
        ({"block": (1, 2.0)}, TypeError, "block y"),
        ({"cooperative": "yes"}, TypeError, "cooperative must be True or False, not 'yes'"),
    ],
)
async def test_wrong_shapes(gpu, shape, error, message):
    kernel = await load(gpu, "count")
    with pytest.raises(error, match=message):
        kernel.launch(None, **{"grid": 1, "block": 1, **shape})


@pytest.mark.parametrize("grid", [0, (0, 5), (5, 1, 0)])
async def test_a_grid_of_no_blocks_does_nothing(gpu, grid):
    kernel, n = await load(gpu, "count"), gpu.zeros((), "i4")
    with gpu.trace():
        assert await kernel.launch(n, grid=grid, block=1) is None
        await kernel.launch(gpu.empty(0, "i4"), grid=grid, block=1, cooperative=True)
    assert await gpu.download(n) == 0
    with pytest.raises(TypeError, match="float32"):
        kernel.launch(gpu.empty(0, "f4"), grid=grid, block=1)


async def test_a_grid_of_no_blocks_keeps_its_place_in_the_task(gpu, kernels):
    kernel, x = await load(gpu, "count"), gpu.zeros(4, "f4")
    async with kernels.held(x, x, 1) as earlier:
        empty = kernel.launch(None, grid=0, block=1)
        assert not empty.done()
    await empty
    assert earlier.done()


@pytest.mark.parametrize(
    ("name", "block", "shared"),
    [("count", 1, 0), ("count", (33, 5), 0), ("roomy", 32, 9000), ("hungry", 96, 0)],
)
async def test_a_cooperative_grid_may_fill_the_gpu_and_no_more(gpu, name, block, shared):
    kernel, n = await load(gpu, name), gpu.zeros((), "i4")
    most, rest = kernel.max_cooperative_grid(block, shared), {"block": block, "shared": shared}
    await kernel.launch(n, grid=most, cooperative=True, **rest)
    with pytest.raises(ValueError, match=f"{most + 1:,} blocks.*holds {most:,}"):
        kernel.launch(n, grid=(1, most + 1), cooperative=True, **rest)
    await kernel.launch(n, grid=most + 1, **rest)

    # The driver draws the line at the same place, which also shows that it gets the flag.
    resident = tuple(blocks + 1 for blocks in kernel._function.rules.resident)
    object.__setattr__(kernel._function.rules, "resident", resident)
    object.__setattr__(kernel._function.rules, "static_shared", 0)
    with pytest.raises(asyncuda.CudaError, match="COOPERATIVE_LAUNCH_TOO_LARGE"):
        await kernel.launch(n, grid=most + 1, cooperative=True, **rest)


async def test_a_cooperative_launch_beside_a_running_kernel_does_not_stop_copies(gpu, kernels):
    kernel, n, x = await load(gpu, "count"), gpu.zeros((), "i4"), gpu.zeros(4, "f4")
    await gpu.wait()
    held, release = await asyncio.create_task(kernels.start_held(x, x, 1))
    try:
        grid = kernel.max_cooperative_grid(1024)

        async def launch():
            return [kernel.launch(n, grid=grid, block=1024, cooperative=True)]

        [launched] = await asyncio.create_task(launch())
        for _ in range(20):
            assert_same(await gpu.download(await gpu.upload(np.arange(9))), np.arange(9))
        assert not held.done()
    finally:
        release()
    await launched


@pytest.mark.parametrize("name", ["count", "bounded", "roomy", "hungry", "clustered"])
async def test_the_limits_are_those_that_the_driver_gives(gpu, name):
    """On an H100 or an H200, this also holds the simulator to the real thing."""
    kernel, resources = await load(gpu, name), gpu._resources
    function, driver = kernel._function, resources.driver
    compiled = compile_kernel(Source(SOURCE), name, (), resources.info.compute_capability)
    simulated = Function(name, kernels_in(compiled.image)[compiled.symbol])
    sizes = (0, 1, 6271, 6272, 6273, 30_000, 75_000, function.rules.most_shared)
    cases = list(itertools.product((1, 32, 33, 80, function.rules.most_threads), sizes))

    def ask_the_driver():
        call = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        return [driver._call(call, function.handle, *case) for case in cases]

    resident, sms = await gpu.run(ask_the_driver), resources.launch_limits.multiprocessors
    assert [kernel.max_cooperative_grid(*case) for case in cases] == [n * sms for n in resident]
    if resources.info.compute_capability == (9, 0):
        assert [simulated.blocks_per_multiprocessor(*case) for case in cases] == resident
        assert simulated.attribute("MAX_THREADS_PER_BLOCK") == function.rules.most_threads
        assert simulated.attribute("SHARED_SIZE_BYTES") == function.rules.static_shared


@pytest.mark.parametrize(
    ("name", "shape", "status"),
    [
        ("bounded", (1, 1, 1, 81, 1, 1, 0), 1),
        ("roomy", (1, 1, 1, 1, 1, 1, 200_000), 1),
        ("clustered", (2, 2, 1, 1, 1, 1, 0), 912),
    ],
)
async def test_the_driver_refuses_those_launches_too(gpu, name, shape, status):
    kernel, library = await load(gpu, name), gpu._resources.driver._library

    def launch():
        function, stream = kernel._function.handle, asyncuda.current_stream().handle
        if gpu.simulated:
            return library.cuLaunchKernel(function, shape, stream, bytes(16))
        return library.cuLaunchKernel(function, *shape, stream, ((0,), (ctypes.c_uint64,)), 0)

    assert (await gpu.run(launch))[0] == status
