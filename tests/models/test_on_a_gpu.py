"""What only real streams and real graphs can show."""

import asyncio
import gc
import warnings

import anyio
import numpy as np
import pytest
from support import Gate, MiB, assert_same, in_task, noise, run_child, until_empty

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


async def test_the_callers_streams_are_current_in_both_libraries(gpu):
    cp = pytest.importorskip("cupy")

    def handles():
        ours = asyncuda.current_stream().handle
        return ours, torch.cuda.current_stream().cuda_stream, cp.cuda.get_current_stream().ptr

    assert await gpu.run(handles) == (1, 0, 0)
    side, theirs = torch.cuda.Stream(), cp.cuda.Stream(non_blocking=True)
    with torch.cuda.stream(side), theirs:
        both = gpu.run(handles)
    assert await both == (side.cuda_stream, side.cuda_stream, theirs.ptr)
    assert await gpu.run(handles, stream=side) == (side.cuda_stream,) * 3
    assert await gpu.run(handles, stream=theirs) == (theirs.ptr,) * 3
    assert await gpu.run(handles) == (1, 0, 0)


async def test_a_turn_follows_the_last_ones_stream_unless_given_its_own(gpu, kernels):
    w = torch.zeros(8, device="cuda")
    await gpu.run(lambda: torch.cuda._sleep(1) or w.add_(0).clone())
    with torch.cuda.stream(torch.cuda.Stream()):
        first = gpu.run(lambda: torch.cuda._sleep(LONG) or w.add_(1))
    assert (await (await in_task(gpu.run, w.clone))).tolist() == [1] * 8
    await first
    async with kernels.stream_holder() as hold_stream:
        held = await in_task(gpu.run, hold_stream)
        await hold_stream.until_started(1)
        assert await gpu.run(int, "3", stream=torch.cuda.Stream()) == 3 and not held.done()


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
        assert_same((to_torch(await gpu.copy(x)) - 1).cpu().numpy(), noise(16 * MiB))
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
        assert not any(op.done() for op in ops)
    assert [(await gpu.download(await op))[0] for op in ops] == [1, 2, 3, 4]


@pytest.mark.parametrize("trains", [False, True])
async def test_freed_graphs_give_their_memory_back(gpu, trains):
    reserved, layer = [], torch.nn.Linear(1024, 1024).cuda().requires_grad_(trains)

    def fn(x):
        y = layer(x @ layer.weight)
        return torch.autograd.grad(y.sum(), layer.weight)[0] if trains else y

    a = noise((1024, 1024)) % 8
    for _ in range(7):
        graph = await gpu.capture(fn, a, convert=to_torch)
        answer = await gpu.download(await graph(a))
        np.testing.assert_allclose(answer, fn(torch.tensor(a).cuda()).cpu(), 1e-3, 1e-2)
        graph.free()
        await until_empty(gpu)
        gc.collect()
        await anyio.to_thread.run_sync(gpu._resources.driver_thread.call, torch.cuda.empty_cache)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[3]


async def test_pool_memory_can_serve_rdma_where_the_gpu_can(gpu):
    x = await gpu.allocate(8, "f4")
    attribute = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE
    status, is_capable = cuda.cuPointerGetAttribute(attribute, x.ptr)
    assert (int(status), bool(is_capable)) == (0, gpu._resources.driver.has_rdma(0))


async def test_sixteen_tasks_take_the_memory_of_one(gpu):
    def model():
        torch.cuda._sleep(LONG // 100)
        return torch.ones(128 * MiB, device="cuda").sum()

    torch.cuda.empty_cache()
    await gpu.run(model)
    reserved = torch.cuda.memory_reserved()
    await asyncio.gather(*[await in_task(gpu.run, model) for _ in range(16)])
    assert torch.cuda.memory_reserved() <= reserved + 2 * MiB


async def test_twelve_shapes_take_little_more_than_the_largest(gpu):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(256, 8192), nn.GELU(), nn.Linear(8192, 256)).cuda()
    graphs, reserved = [], []
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for rows in range(12 * 512, 0, -512):
        with torch.no_grad():
            graphs.append(await gpu.capture(model, noise((rows, 256)), convert=to_torch))
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved() - before)
    assert reserved[-1] <= 1.25 * reserved[0]
    inputs = [noise((rows, 256), seed=rows) / MiB for rows in range(12 * 512, 0, -512)]
    ops = [await in_task(graph, a) for graph, a in zip(graphs, inputs, strict=True)]
    for op, a in zip(ops, inputs, strict=True):
        torch.testing.assert_close(to_torch(await op), model(torch.from_numpy(a).cuda()))


@pytest.mark.parametrize("copies", [1, 4])
async def test_graphs_of_an_fft_share_no_plan(gpu, copies):
    cp = pytest.importorskip("cupy")
    inputs = [noise(3 * MiB + 1, np.complex64, seed) / MiB for seed in range(4)]
    graph = await gpu.capture(cp.fft.fft, inputs[0], copies=copies, convert=cp.from_dlpack)

    async def client(a):
        x = await gpu.upload(a)
        expected = cp.fft.fft(cp.asarray(a)).get()
        for _ in range(10):
            await gpu.run(cp.fft.fft, cp.asarray(a))
            assert_same(await gpu.download(await graph(await gpu.copy(x))), expected)

    await asyncio.gather(*map(client, inputs))


async def test_cupys_state_and_arguments_behave_as_they_do_eagerly(gpu):
    cp = pytest.importorskip("cupy")
    total, x = cp.zeros(4, "f4"), cp.zeros(4, "f4")

    def step(x):
        x *= 2
        cp.add(total, 1, out=total)
        return total + x

    graph = await gpu.capture(step, x)
    x += 1
    assert [(await gpu.download(await graph(x)))[0] for _ in range(3)] == [3, 6, 11]
    assert (total.tolist(), x.tolist()) == ([3] * 4, [8] * 4)
    with pytest.raises(asyncuda.CudaError, match=r"cupy\.random"):
        await gpu.capture(lambda x: x + 1e-9 * cp.random.rand(4, dtype="f4"), x)


def test_cupy_is_captured_with_no_pytorch(device):
    pytest.importorskip("cupy")
    program = """
        import cupy
        with asyncuda.open_blocking() as gpu:
            graph = gpu.capture(lambda x: 2 * x + 1, cupy.zeros(4))
            print(gpu.download(graph(np.arange(4.0)).result()).result(), "torch" in sys.modules)
    """
    child = run_child(device, program)
    assert child.stdout == "[1. 3. 5. 7.] False\n", child.stderr


@pytest.mark.filterwarnings("ignore")
async def test_a_compiled_model_is_captured_and_outlives_the_clearing_of_workspaces(gpu):
    weight = torch.randn(65_536, 64, device="cuda")
    a = noise((64, 65_536)) / MiB
    compiled = torch.compile(lambda x: (x @ weight).relu() + 1)
    for fn in (lambda x: x @ weight, compiled):
        graph = await gpu.capture(fn, a, convert=to_torch)
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        weight.neg_()
        expected = fn(torch.from_numpy(a).cuda())
        torch.testing.assert_close(to_torch(await graph(a)), expected, atol=1e-2, rtol=1e-3)
    weight.data = weight.clone()
    with pytest.raises(RuntimeError, match="weight was given other memory"):
        await graph(a)


async def test_a_capture_with_too_little_memory_or_a_pinned_temporary_says_so(gpu):
    def greedy(x):
        if torch.cuda.is_current_stream_capturing():
            torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
        return x + 1

    def pinning(x):
        return x + torch.ones(8).pin_memory().to("cuda", non_blocking=True)

    with pytest.raises(asyncuda.OutOfMemoryError, match="greedy ran out of memory"):
        await gpu.capture(greedy, noise(8), convert=to_torch)
    with pytest.raises(asyncuda.CudaError, match="pins host memory"):
        await gpu.capture(pinning, noise(8), convert=to_torch)
    assert torch.ones(8).pin_memory().is_pinned()
    await until_empty(gpu)


def test_capture_works_with_cudas_own_allocator(device, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    program = """
        import torch
        layer = torch.nn.Linear(64, 64).cuda()
        with asyncuda.open_blocking() as gpu, torch.no_grad():
            graph = gpu.capture(layer, torch.zeros(8, 64))
            for _ in range(3):
                x = torch.randn(8, 64, device="cuda")
                torch.testing.assert_close(asyncuda.to_torch(graph(x).result()), layer(x))
    """
    child = run_child(device, program)
    assert child.returncode == 0, child.stderr


async def test_a_big_models_memory_is_not_doubled(gpu):
    layers = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(8))).cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        await gpu.capture(layers, noise((1, 4096)), convert=to_torch)
    assert torch.cuda.max_memory_allocated() < before + 128 * MiB


async def test_a_copys_call_fails_rather_than_see_half_of_an_update(gpu):
    w = torch.zeros(8, device="cuda")
    graph = await gpu.capture(lambda: torch.cuda._sleep(LONG // 10) or w + 1, copies=2)
    op = graph()
    update = await in_task(gpu.run, lambda: w.add_(1))
    assert (await gpu.download(await op))[0] == 1
    await update
    op = graph()
    w.add_(1)
    with pytest.raises(RuntimeError, match="w was changed before the call had used it"):
        await op


async def test_overlapping_calls_share_a_check_only_with_those_made_before_it(gpu):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout()).cuda().eval()
    x, gate = noise((1, 8)), Gate()
    with torch.no_grad():
        graph = await gpu.capture(model, x, copies=2, convert=to_torch)
        expected = model(torch.from_numpy(x).cuda()).cpu().numpy()
    gpu.run(gate.wait)
    before, _, after = [graph(x) for _ in range(3)], gpu.run(model.train), graph(x)
    gate.open()
    for op in before:
        np.testing.assert_allclose(await gpu.download(await op), expected, rtol=1e-5)
    with pytest.raises(RuntimeError, match="training went from False to True"):
        await after
    model.eval()
    await graph(x)
    model.train()
    with pytest.raises(RuntimeError, match="training went from False to True"):
        await graph(x)
