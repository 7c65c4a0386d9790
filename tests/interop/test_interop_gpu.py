"""PyTorch, CuPy and JAX on a real GPU, each as a slow producer and as a slow consumer."""

import gc
import os
import types
from contextlib import nullcontext

import numpy as np
import pytest
from support import MiB, assert_same, noise, run_child

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.gpu,
    pytest.mark.parametrize("device", ["cuda"], indirect=True),
]
SPIN = 'extern "C" __global__ void spin() { for (auto t = clock64(); clock64() - t < 300000000;); }'


def pytorch():
    torch = pytest.importorskip("torch")

    def slowly_add_one(x):
        torch.cuda._sleep(300_000_000)
        return x + 1

    def event():
        return torch.cuda.current_stream().record_event()

    stream = torch.cuda.Stream()
    return torch.from_dlpack, slowly_add_one, torch.cuda.stream(stream), stream, event


def cupy():
    cp = pytest.importorskip("cupy")
    spin = cp.RawKernel(SPIN, "spin")

    def slowly_add_one(x):
        spin((1,), (1,), ())
        return x + 1

    stream = cp.cuda.Stream(non_blocking=True)
    return cp.from_dlpack, slowly_add_one, stream, stream, stream.record


def jax():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jx = pytest.importorskip("jax")

    @jx.jit
    def slowly_add_one(x):
        matrix = jx.numpy.full((8192, 8192), x[0] * 0 + 1e-4)
        for _ in range(20):
            matrix = jx.numpy.tanh(matrix @ matrix)
        return x + (matrix[0, 0] < 2)

    return jx.dlpack.from_dlpack, slowly_add_one, nullcontext(), None, None


@pytest.fixture(params=[pytorch, cupy, jax], scope="module")
def library(request):
    names = ("borrow", "slowly_add_one", "on_side_stream", "stream", "event")
    return types.SimpleNamespace(**dict(zip(names, request.param(), strict=True)))


async def warmed(gpu, library):
    """So that no first-call compile or load hides a missing wait."""
    with library.on_side_stream:
        await gpu.download(library.slowly_add_one(library.borrow(await gpu.upload(noise(MiB)))))


async def test_a_slow_producer_is_waited_for(gpu, kernels, library):
    await warmed(gpu, library)
    a, out = noise(MiB, seed=1), gpu.empty(MiB, np.float32)
    with library.on_side_stream:
        y = library.slowly_add_one(library.borrow(await gpu.upload(a)))
        kernels.add(y, out, 1)
        download = gpu.download(y)
    del y
    assert_same(await download, a + 1)
    assert_same(await gpu.download(out), a + 2)


@pytest.mark.parametrize("then", ["overwrite", "reuse"])
async def test_a_slow_consumer_is_waited_for(gpu, library, then):
    await warmed(gpu, library)
    a = noise(MiB, seed=2)
    x = await gpu.upload(a)
    with library.on_side_stream:
        y = library.slowly_add_one(library.borrow(x))
    if then == "reuse":
        del x
        await gpu.upload([-a, -a, -a])
    elif library.stream is not None:  # Writing to memory that JAX shares is undefined.
        await gpu.upload(-a, out=x)
    with library.on_side_stream:
        assert_same(await gpu.download(y), a + 1)


@pytest.mark.parametrize("thing", ["stream", "event"])
async def test_wait_follows_a_stream_or_an_event(gpu, library, thing):
    if library.stream is None:
        pytest.skip("JAX shows no streams")
    await warmed(gpu, library)
    with library.on_side_stream:
        library.slowly_add_one(library.borrow(await gpu.upload(noise(MiB))))
        event = library.event()
    await gpu.wait(library.stream if thing == "stream" else event)
    assert event.query() if hasattr(event, "query") else event.done


async def test_the_cuda_array_interface_both_ways(gpu):
    cp = pytest.importorskip("cupy")
    _, slowly_add_one, stream, *_ = cupy()
    x = await gpu.upload(noise((4, 5)), row_align=32)
    theirs = cp.asarray(types.SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__))
    assert theirs.data.ptr == x.ptr
    with stream:
        y = slowly_add_one(theirs)
        bare = types.SimpleNamespace(__cuda_array_interface__=y.__cuda_array_interface__)
    assert_same(await gpu.download(bare), noise((4, 5)) + 1)


async def test_tensors_that_pytorch_pinned(gpu):
    torch = pytest.importorskip("torch")
    source, out = torch.from_numpy(noise(MiB)).pin_memory(), torch.zeros(MiB).pin_memory()
    await gpu.download(await gpu.upload(source), out=out)
    assert torch.equal(out, source)


TRAFFIC = """
import torch

async def main():
    async with asyncuda.open() as gpu:
        kernels = await Kernels.load(gpu)
        graph, total = torch.cuda.CUDAGraph(), torch.zeros(8, device="cuda").add_(0)
        with torch.cuda.graph(graph):
            total.add_(1)
            x = gpu.empty(8 * MiB, np.float32)  # Maps pages, and below, pins memory.
            gpu.upload(noise(8 * MiB), out=x)
            kernels.add(x, x, 1)
            download = gpu.download(x)
            while not download.done():  # Awaiting would let other tasks into the capture.
                pass
            total.add_(1)
        graph.replay()
        assert_same(await download, noise(8 * MiB) + 1)
        assert (await gpu.download(total) == 2).all()

asyncio.run(main())
"""


def test_traffic_does_not_break_a_graph_capture(device):
    """In its own process, since any thread's query breaks such a capture, and JAX's polls."""
    pytest.importorskip("torch")
    child = run_child(device, TRAFFIC)
    assert child.returncode == 0, child.stderr


async def test_a_closed_devices_last_export_may_go_during_a_capture_on_its_stream(gpu):
    torch = pytest.importorskip("torch")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    total, x = torch.zeros(8, device="cuda").add_(0), await gpu.upload(noise(MiB))
    with torch.cuda.stream(stream):
        tensor = torch.from_dlpack(x)
    await gpu.aclose()
    releasing = gpu._resources.driver_thread
    gc.collect()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
        total.add_(1)
        del tensor
        releasing.join(0.3)  # It would be over by then, if it did not wait for the capture.
        total.add_(1)
    releasing.join()
    graph.replay()
    assert total.tolist() == [2] * 8


async def test_odd_cupy_arrays_keep_their_values_and_dtype(gpu):
    cp = pytest.importorskip("cupy")
    assert (await gpu.download(cp.arange(8)[::-1])).tolist() == list(range(7, -1, -1))
    for dtype in (np.dtype([("a", "u1"), ("b", "f4")], align=True), np.dtype([("only", "f4")])):
        a = np.ones(3, dtype)
        x = await gpu.upload(a)
        bare = types.SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)
        assert_same(await gpu.download(bare), a)


@pytest.mark.parametrize("name", ["torch", "cupy"])
async def test_a_slow_reader_through_the_array_interface_is_waited_for(gpu, name):
    module = pytest.importorskip(name)
    _, slowly_add_one, on_side_stream, *_ = pytorch() if name == "torch" else cupy()
    for seed in range(2):  # The first time, loading a kernel might hide a missing wait.
        a = noise(MiB, seed=seed)
        x = await gpu.upload(a)
        with on_side_stream:
            y = slowly_add_one(getattr(module, "as_tensor", module.asarray)(x))
        del x
        await gpu.upload([-a, -a, -a])
        with on_side_stream:
            assert_same(await gpu.download(y), a + 1)


@pytest.mark.parametrize("borrow", ["from_dlpack", "asarray"])
async def test_streams_that_are_dropped_after_an_export_do_no_harm(gpu, kernels, borrow):
    cp = pytest.importorskip("cupy")
    x = await gpu.upload(noise(8))
    for _ in range(30):
        with cp.cuda.Stream(non_blocking=True):
            getattr(cp, borrow)(x)[:] += 1
        await kernels.add(x, x, 1)
    assert_same(await gpu.download(x), noise(8) + 60)
