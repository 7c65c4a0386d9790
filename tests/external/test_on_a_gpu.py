"""What only real streams and real graphs can show."""

import warnings

import anyio
import numpy as np
import pytest
from support import Gate, MiB, assert_same, in_task, noise, until_empty

import asyncuda
from asyncuda import to_torch
from asyncuda._cuda.driver import cuda
from asyncuda._kernels import toolkit

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.anyio,
    pytest.mark.gpu,
    pytest.mark.parametrize("device", ["cuda"], indirect=True),
]
LONG = 300_000_000  # Cycles.


async def test_our_stream_is_current_in_both_libraries(gpu):
    cp = pytest.importorskip("cupy")

    def handles():
        ours = asyncuda.current_stream().handle
        return {ours, torch.cuda.current_stream().cuda_stream, cp.cuda.get_current_stream().ptr}

    [handle] = await gpu.run(handles)
    assert handle > 2 and torch.cuda.current_stream().cuda_stream == 0


@pytest.mark.parametrize("side", [False, True])
async def test_a_run_and_a_graph_follow_the_callers_stream(gpu, side):
    w = torch.zeros(8, device="cuda")
    graph = await gpu.capture(lambda: w + 1, reads=[w])
    await gpu.run(lambda: w + 1)
    with torch.cuda.stream(torch.cuda.Stream() if side else None):
        torch.cuda._sleep(LONG)
        w.fill_(5)
        ops = [await in_task(gpu.run, lambda: w + 1), await in_task(graph)]
    assert [(await gpu.download(await op))[0] for op in ops] == [6, 6]


async def test_a_result_is_not_reused_under_the_callers_stream(gpu):
    for _ in range(2):  # The first time, loading a kernel might hide a missing wait.
        gate = Gate()
        made = await gpu.run(torch.ones, MiB, kwargs={"device": "cuda"})
        overwrite = gpu.run(lambda: gate.wait() or torch.zeros(MiB, device="cuda"))  # noqa: B023
        await gate.until_reached()
        torch.cuda._sleep(LONG)
        total = made.sum()
        del made
        gate.open()
        await overwrite
        assert await gpu.download(total) == MiB


async def test_an_argument_that_escapes_is_followed_on_the_callers_stream(gpu):
    for _ in range(2):
        x = await gpu.upload(noise(MiB))
        tensor = await gpu.run(lambda x: x, x, convert=to_torch)
        torch.cuda._sleep(LONG)
        copy = tensor + 0
        await gpu.upload(-noise(MiB), out=x)
        assert_same(await gpu.download(copy), noise(MiB))


async def test_what_a_run_made_outlives_the_device(device):
    weight = torch.ones(4, device="cuda", requires_grad=True)
    async with asyncuda.open(device) as gpu:
        loss = await gpu.run(lambda: (weight * 3).sum())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loss.backward()  # On the stream of the forward pass.
    assert weight.grad.tolist() == [3] * 4


async def test_cupy_functions_run_and_are_captured(gpu):
    cp = pytest.importorskip("cupy")
    if cp.cuda.runtime.runtimeGetVersion() // 1000 != toolkit.nvrtc_version()[0]:
        pytest.skip("CuPy cannot compile with another CUDA's NVRTC")

    def fn(x):
        return (2 * x + 1).T, x.sum(axis=0)

    a = noise((64, 32)) % 100
    assert_same(
        (await gpu.download(await gpu.run(fn, await gpu.upload(a), convert=cp.asarray)))[1],
        a.sum(0),
    )
    graph = await gpu.capture(fn, a, convert=cp.from_dlpack)
    ops = [await in_task(graph, a + n) for n in range(12)]
    junk = [cp.ones((64, 32), "f4") for _ in range(12)]
    for n, op in enumerate(ops):
        assert_same((await gpu.download(await op))[0], (2 * (a + n) + 1).T)
    assert all((each == 1).all() for each in junk)


async def test_a_triton_kernel_runs_and_is_captured(gpu):
    pytest.importorskip("triton")
    from support.triton_kernel import plus_one

    x = gpu.empty(1024, "f4")
    gpu.upload(noise(1024), out=x)
    assert_same(await gpu.download(await gpu.run(plus_one, x, convert=to_torch)), noise(1024) + 1)
    graph = await gpu.capture(plus_one, x, convert=to_torch)
    assert_same(await gpu.download(await graph(-noise(1024))), 1 - noise(1024))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("fn", [lambda x: x * x.sum().item(), lambda x: x[x > 0], torch.rand_like])
async def test_a_function_that_cannot_be_captured_leaves_everything_usable(gpu, fn):
    with pytest.raises(asyncuda.CudaError, match=r"cannot be captured.*gpu\.run\(\)"):
        await gpu.capture(fn, noise(8), convert=to_torch)
    await until_empty(gpu)
    assert torch.rand(4, device="cuda").isfinite().all()
    assert len(await gpu.run(fn, await gpu.upload(noise(8) + 1), convert=to_torch)) == 8
    graph = await gpu.capture(torch.neg, noise(8), convert=to_torch)
    assert_same(await gpu.download(await graph(noise(8))), -noise(8))
    with pytest.raises(TypeError, match="cannot fill"):
        await gpu.capture(lambda x: x.cpu(), noise(8), convert=to_torch)


async def test_a_capture_survives_other_tasks_traffic(gpu, kernels):
    gate, graphs = Gate(), []

    def fn(x):
        y = x + 1
        if torch.cuda.is_current_stream_capturing():
            gate.wait()
        return y * 2

    async def capture():
        graphs.append(await gpu.capture(fn, noise(8), convert=to_torch))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(capture)
        await gate.until_reached()
        x = await gpu.upload(noise(16 * MiB))  # Maps pages, and below, pins memory.
        kernels.add(x, x, 1)
        assert_same(await gpu.download(to_torch(await gpu.copy(x)) - 1), noise(16 * MiB))
        assert torch.rand(MiB, device="cuda").max() <= 1
        await gpu.kernel("__global__ void late() {}", "late")
        del x
        await gpu.trim()
        gate.open()
    torch.cuda.empty_cache()
    junk = [torch.ones(8, device="cuda") for _ in range(8)]
    assert_same(await gpu.download(await graphs[0](noise(8))), 2 * noise(8) + 2)
    assert torch.stack(junk).eq(1).all()


async def test_calls_overlap_and_wait_their_turn_for_a_copy(gpu, kernels):
    async with kernels.stream_holder() as hold_stream:

        def fn(x):
            if torch.cuda.is_current_stream_capturing():
                hold_stream()
            return x + 1

        graph = await gpu.capture(fn, noise(8), copies=2, convert=to_torch)
        ops = [await in_task(graph, np.full(8, n, "f4")) for n in range(4)]
        await hold_stream.until_started(2)
        ops[2].cancel()
        with pytest.raises(asyncuda.AbortedError):
            await ops.pop(2)
    assert [(await gpu.download(await op))[0] for op in ops] == [1, 2, 4]


async def test_freed_graphs_give_their_memory_back(gpu):
    reserved, weight = [], torch.ones(1024, 1024, device="cuda")
    for _ in range(4):
        graph = await gpu.capture(lambda x: x @ weight, noise((1024, 1024)), convert=to_torch)
        await graph(noise((1024, 1024)))
        graph.free()
        await until_empty(gpu)
        await anyio.to_thread.run_sync(gpu._resources.driver_thread.call, torch.cuda.empty_cache)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]


async def test_pool_memory_can_serve_rdma_where_the_gpu_can(gpu):
    x = await gpu.allocate(8, "f4")
    attribute = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE
    status, is_capable = cuda.cuPointerGetAttribute(attribute, x.ptr)
    assert (int(status), bool(is_capable)) == (0, gpu._resources.driver.has_rdma(0))
