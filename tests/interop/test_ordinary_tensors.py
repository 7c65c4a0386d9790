"""Results are tensors like any other, and a download gives the values as of its call."""

import asyncio
import threading
from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
from support import (
    Gate,
    GiB,
    Kernels,
    MiB,
    assert_same,
    in_task,
    noise,
    only_simulated,
    run_child,
    until,
    until_empty,
)

import asyncuda
from asyncuda import to_torch

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.anyio
on_a_gpu = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
SLOW = 100_000_000  # Cycles.


@pytest.fixture
def where(gpu):
    where = "cpu" if gpu.simulated else "cuda"
    torch.ones(4, device=where).add_(1).clone()  # Loading a kernel would hide a race.
    return where


@pytest.mark.parametrize("convert", [to_torch, torch.from_dlpack])
@pytest.mark.parametrize("count", [1, 3, 40])
async def test_results_are_pytorchs_own_and_independent(gpu, convert, count):
    sources = [noise((2, 3), seed=seed) for seed in range(count)]
    results = [
        await gpu.upload(sources[0], convert=convert),
        *await gpu.upload(sources, convert=convert),
        await gpu.upload(sources[0].T, row_align=1024, convert=convert),
        await gpu.stack(sources, convert=convert),
    ]
    assert gpu.statistics().device_in_use == 0 and results[-2].data_ptr() % 1024 == 0
    for tensor, expected in zip(
        results, [sources[0], *sources, sources[0].T, np.stack(sources)], strict=True
    ):
        assert tensor.untyped_storage().resizable()
        assert tensor.tolist() == expected.tolist()
    loss = (results[1].requires_grad_() ** 2).sum()
    results[2].add_(1)
    loss.backward()


@on_a_gpu
async def test_record_stream_keeps_a_prefetched_tensor_for_a_side_stream(gpu, where):
    side, firsts, before = torch.cuda.Stream(), [], torch.cuda.memory_allocated()
    batches = [np.full(MiB, number, "f4") for number in range(12)]
    async with gpu.prefetch(batches, convert=to_torch) as tensors:
        async for tensor in tensors:
            assert torch.cuda.memory_allocated() >= before + tensor.nbytes
            with torch.cuda.stream(side):
                torch.cuda._sleep(SLOW // 4)
                firsts.append(tensor[:1].clone())
            tensor.record_stream(side)
    side.synchronize()
    assert torch.cat(firsts).tolist() == list(range(12))


async def test_an_upload_follows_the_fill_of_deterministic_mode(gpu):
    torch.use_deterministic_algorithms(True)
    try:
        for size in (8, 64 * MiB):
            assert (await gpu.upload(np.ones(size, "f4"), convert=to_torch)).eq(1).all()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("size", [8, 4 * MiB])
@pytest.mark.parametrize("way", ["alone", "structure", "strided", "indexed", "into out"])
async def test_a_download_gives_the_values_as_of_its_call(gpu, where, size, way):
    a = noise((4, size))
    weights, step = torch.tensor(a, device=where), torch.tensor(0.0)
    op = {
        "alone": lambda: gpu.download(weights),
        "structure": lambda: gpu.download({"w": weights.T, "step": step, "np": step.numpy()}),
        "strided": lambda: gpu.download(weights[:, ::2]),
        "indexed": lambda: gpu.download([weights], index=([3, 1], None)),
        "into out": lambda: gpu.download(weights, out=np.zeros_like(a[:2]), index=([3, 1], [1, 0])),
    }[way]()
    for _ in range(50):
        weights += 1
        step += 1
    expected = {
        "alone": a,
        "structure": {"w": a.T, "step": 0, "np": 0},
        "strided": a[:, ::2],
        "indexed": [a[[3, 1]]],
        "into out": a[[1, 3]],
    }
    result = await op
    if way == "structure":
        result["step"] = float(result["step"])
    np.testing.assert_equal(result, expected[way])


@pytest.mark.parametrize("size", [8, MiB])
async def test_downloads_behind_the_tasks_other_copies_do_too(gpu, where, size):
    weights, step = torch.zeros(size, device=where), torch.tensor(0.0)
    ops = [gpu.upload(noise(16 * MiB))]
    for _ in range(3):
        ops.append(gpu.download({"weights": weights, "step": step}))
        weights += 1
        step += 1
    await ops[-1]
    assert all(op.done() for op in ops)
    for number, op in enumerate(ops[1:]):
        assert set(op.result()["weights"]) == {number} and op.result()["step"] == number


@on_a_gpu
@pytest.mark.parametrize("size", [8, 4 * MiB])
async def test_a_download_of_cupys_arrays_does_too(gpu, size):
    cp = pytest.importorskip("cupy")
    a = noise((4, size))
    with cp.cuda.Stream(non_blocking=True):
        weights = cp.asarray(a)
        ops = [gpu.download(each) for each in (weights, weights[::-1, ::2])]
        ops.append(gpu.download(weights, index=([3, 1], None)))
        for _ in range(50):
            weights += 1
    np.testing.assert_equal([await op for op in ops], [a, a[::-1, ::2], a[[3, 1]]])


async def test_no_run_tears_a_download(gpu, where):
    weights = [torch.zeros(MiB, device=where) for _ in range(8)]

    async def train():
        while True:
            await gpu.run(lambda: [each.add_(1) for each in weights])

    training, steps = asyncio.create_task(train()), set()
    while len(steps) < 5:
        [step] = {float(value) for each in await gpu.download(weights) for value in each[::4099]}
        steps.add(step)
    training.cancel()


async def test_a_download_follows_our_own_unfinished_work(gpu, where):
    w, gate = torch.zeros(MiB, device=where), Gate()
    gpu.run(lambda: gate.wait() or w.add_(1))
    after_the_run = gpu.download(w)
    gpu.upload(noise(MiB), out=w)
    after_the_upload = await in_task(gpu.download, w)
    gate.open()
    assert (await after_the_run == 1).all()
    assert_same(await after_the_upload, noise(MiB))


async def test_a_change_that_gets_ahead_of_a_waiting_download_is_an_error(gpu, where):
    w, gate = torch.zeros(8, device=where), Gate()
    gpu.run(gate.wait)
    op = gpu.download(w)
    w += 1
    gate.open()
    with pytest.raises(RuntimeError, match=r"shape \(8,\) was changed.*Await it before"):
        await op


@pytest.mark.parametrize("is_changed", [False, True])
async def test_with_no_room_for_a_snapshot_a_change_is_an_error(
    gpu, where, monkeypatch, is_changed
):
    monkeypatch.setattr(gpu._resources.backend, "free_bytes", lambda _: 0)
    state = [torch.ones(20 * MiB, device=where), torch.ones(3, dtype=torch.cdouble, device=where)]
    op = gpu.download(state)
    if is_changed:
        state[0].data[-1] = 2
        with pytest.raises(RuntimeError, match="no room for a snapshot.*Await the download"):
            await op
    else:
        assert all((each == 1).all() for each in await op)
    await until_empty(gpu)


@on_a_gpu
@pytest.mark.parametrize("is_aside", [False, True])
async def test_a_result_is_not_reused_under_pytorchs_copy_of_it(gpu, where, is_aside):
    first, second = gpu.zeros(4 * MiB, "f4"), await gpu.upload(np.ones(4 * MiB, "f4"))
    for _ in range(4):
        result = await gpu.download(first, convert=to_torch)
        with torch.cuda.stream(torch.cuda.Stream() if is_aside else None):
            torch.cuda._sleep(SLOW)
            back = result.to("cuda", non_blocking=True)
        del result
        await gpu.wait()
        await gpu.download(second)
        torch.cuda.synchronize()
        assert not back.any()


@on_a_gpu
async def test_memory_that_one_pool_has_dropped_serves_the_other(gpu):
    torch.cuda.empty_cache()
    size = int(0.6 * torch.cuda.mem_get_info()[0])
    await gpu.allocate(size, "u1")
    await until(lambda: torch.cuda.mem_get_info()[0] > size + GiB)
    torch.empty(size, dtype=torch.uint8, device="cuda")
    x = await gpu.allocate(size, "u1")
    with pytest.raises(asyncuda.OutOfMemoryError, match="PyTorch has no room"):
        gpu.upload(np.broadcast_to(np.uint8(1), size), convert=to_torch)
    assert len(x) == size


async def test_pages_that_lie_idle_are_given_back(gpu):
    kept = await gpu.allocate(8, "u1")
    await gpu.allocate(256 * MiB, "u1")
    assert gpu.statistics().device_bytes > 256 * MiB
    await until(lambda: gpu.statistics().device_bytes <= 32 * MiB)
    await gpu.upload(np.ones(8, "u1"), out=kept)


async def test_dropped_results_serve_again_once_the_gpu_is_shared(gpu, monkeypatch):
    monkeypatch.setattr(gpu._transfers.results, "_is_shared", lambda: True)
    x, addresses = await gpu.upload(noise(MiB)), set()
    kept = await gpu.download(x)
    for _ in range(6):
        addresses.add((await gpu.download(gpu.zeros(MiB, "f4"))).ctypes.data)
        await asyncio.sleep(0.001)
    assert len(addresses) <= 3 and gpu.statistics().pinned_in_use == 0
    assert_same(kept, noise(MiB))


async def test_a_fused_step_that_gets_ahead_of_a_waiting_download_is_an_error(gpu, where):
    weight, gate = torch.nn.Parameter(torch.ones(4, device=where)), Gate()
    optimizer, weight.grad = torch.optim.Adam([weight], fused=True), torch.ones_like(weight)
    gpu.run(gate.wait)
    op = gpu.download({"weight": weight.detach()})
    optimizer.step()
    gate.open()
    with pytest.raises(RuntimeError, match="was changed while the download waited"):
        await op


async def test_a_state_that_is_all_on_the_cpu_is_taken_as_of_the_call_too(gpu):
    average = torch.zeros(4)
    op = gpu.download({"average": average, "ours": gpu.zeros(2, "f4")}, convert=to_torch)
    average += 1
    assert (await op)["average"].tolist() == [0] * 4


@only_simulated
@pytest.mark.parametrize("is_awaited", [True, False])
async def test_a_snapshot_that_fails_ahead_of_other_copies_gives_its_own_error(sim, is_awaited):
    gpu = await asyncuda.open(sim)
    kernels, x = await Kernels.load(gpu), gpu.zeros(8, "f4")
    await gpu.wait(x)
    _, release = await asyncio.create_task(kernels.start_held(x, x, 1))
    earlier = gpu.download(x)
    sim.fail_next("copy")
    op = gpu.download(torch.ones(8))
    release()
    await earlier
    with pytest.raises(asyncuda.CudaError, match="a copy on the caller's stream"):
        await (op if is_awaited else gpu.aclose())
    await gpu.aclose()


async def test_small_tensors_count_and_fail_as_other_copies_do(gpu, device):
    before = gpu.statistics()
    for seed in range(20):
        a = noise(8, seed=seed)
        assert_same(await gpu.download(await gpu.upload(a, convert=to_torch)), a)
    after = gpu.statistics()
    assert after.ops_done - before.ops_done == 40
    assert (after.bytes_uploaded, after.bytes_downloaded) == (640, 640)
    if gpu.simulated:
        for call in (lambda: gpu.upload(a, convert=to_torch), lambda: gpu.download(torch.ones(8))):
            device.fail_next("copy")
            with pytest.raises(asyncuda.CudaError):
                await call()


async def test_awaiting_a_small_tensor_counts_for_the_tasks_earlier_work(gpu):
    x = gpu.zeros(4, "f4")
    await until(lambda: not gpu.statistics().ops_in_flight)
    await gpu.upload(noise(4), convert=to_torch)
    assert to_torch(x).tolist() == [0] * 4


@on_a_gpu
async def test_small_tensors_neither_wait_for_a_step_nor_block_behind_it(gpu, where):
    a, ended = noise(8), torch.cuda.Event()
    await gpu.download(await gpu.upload(a, convert=to_torch))
    torch.cuda._sleep(10 * SLOW)
    ended.record()
    tensor = await gpu.upload(a, convert=to_torch)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert tensor.tolist() == a.tolist()
    op = gpu.download(tensor.add_(1))
    tensor.add_(1)
    assert not (ended.query() or op.done())
    assert_same(await op, a + 1)


ANOTHER_THREADS_CAPTURE = """
import torch

async def main():
    async with asyncuda.open() as gpu:
        x = await gpu.upload(noise(8), convert=asyncuda.to_torch)
        y, graph, gate = torch.zeros(4, device="cuda").add_(0), torch.cuda.CUDAGraph(), Gate()

        def capture():
            with torch.cuda.graph(graph):
                y.add_(1)
                gate.wait()

        capturing = asyncio.create_task(asyncio.to_thread(capture))
        await gate.until_reached()
        assert_same(await gpu.download(x), noise(8))
        gate.open()
        await capturing
        graph.replay()
        assert y.tolist() == [1] * 4

asyncio.run(main())
"""


@on_a_gpu
def test_small_tensors_leave_another_threads_capture_whole(device):
    """In its own process, since JAX, once loaded, breaks such a capture by polling its streams."""
    child = run_child(device, ANOTHER_THREADS_CAPTURE)
    assert child.returncode == 0, child.stderr


@on_a_gpu
async def test_a_source_may_refill_a_cuda_tensor_in_any_container(gpu, where):
    def batches():
        tensor = torch.zeros(4, device=where)
        for number in range(6):
            yield OrderedDict(there=tensor.fill_(number), here=np.full(4, number))

    async with gpu.prefetch(batches(), convert=to_torch) as items:
        seen = [(each["there"], each["here"]) async for each in items]
    assert [(a[0].item(), b[0].item()) for a, b in seen] == [(n, n) for n in range(6)]


@pytest.mark.parametrize("call", ["upload", "stack"])
async def test_a_tensor_is_never_cut_off_from_its_gradients_in_silence(gpu, call):
    weight = torch.ones(3, requires_grad=True)
    move = partial(getattr(gpu, call), convert=to_torch)
    with pytest.raises(ValueError, match=r"\['x'\].*gradients.*detach"):
        move([{"x": weight * 2}])
    with pytest.raises(ValueError, match=r"1.*\['x'\].*gradients.*detach"):
        move([{"x": torch.ones(3)}, {"x": weight * 2}])
    sources = [weight * 2]
    with torch.no_grad():
        assert (await move(sources))[0].tolist() == [2, 2, 2]
    assert (await move([weight]))[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("call", ["upload", "download", "copy", "stack"])
async def test_autograd_notices_that_out_was_overwritten(gpu, where, call):
    out, source = {
        "upload": (torch.zeros(1, 3, device=where), np.ones((1, 3), "f4")),
        "download": (torch.zeros(1, 3), gpu.zeros((1, 3), "f4")),
        "copy": (torch.zeros(1, 3, device=where), gpu.zeros((1, 3), "f4")),
        "stack": (torch.zeros(1, 3, device=where), np.ones(3, "f4")),
    }[call]
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    with pytest.raises(ValueError, match="must match"):
        getattr(gpu, call)([{"x": source}] if call == "stack" else {"x": source}, out={"y": out})
    loss.backward(retain_graph=True)
    await getattr(gpu, call)([{"x": source}] if call == "stack" else {"x": source}, out={"x": out})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


async def test_an_upload_behind_a_training_step_or_a_graph_does_not_fail_them(gpu, where):
    x, gate = torch.ones(3, device=where), Gate()
    weight = torch.ones_like(x, requires_grad=True)

    def step(x):
        loss = (weight * x).sum()
        gate.wait()
        loss.backward()

    stepping = gpu.run(step, x)
    await gate.until_reached()
    uploading = gpu.upload(np.full(3, 2, "f4"), out=x)
    gate.open()
    await stepping, await uploading
    assert weight.grad.tolist() == [1] * 3
    graph = await gpu.capture(lambda big: x + 0, noise(MiB))
    before = graph(noise(MiB))
    await gpu.upload(np.full(3, 3, "f4"), out=x)
    assert (await gpu.download(await before)).tolist() == [2] * 3


@pytest.mark.parametrize("is_in_a_run", [False, True])
async def test_autograd_notices_an_overwrite_behind_an_unfinished_run(gpu, where, is_in_a_run):
    x, gate = torch.ones(3, device=where), Gate()
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    gpu.run(gate.wait)
    await gate.until_reached()
    uploading = gpu.upload(np.full(3, 2, "f4"), out=x)
    later = gpu.run(loss.backward) if is_in_a_run else uploading
    gate.open()
    await until(later.done)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        later.result() if is_in_a_run else loss.backward()


async def test_autograd_notices_an_overwritten_slice_while_a_runs_work_goes_on(gpu, where, kernels):
    x = torch.ones(2, 3, device=where)
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    async with kernels.stream_holder() as hold:
        running = gpu.run(hold)
        await until(gpu._transfers._turns.is_free)
        uploading = gpu.upload(np.full(3, 2, "f4"), out=x[1])
        assert not running.done()
    await uploading
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


async def test_one_half_of_a_buffer_may_be_filled_while_a_step_uses_the_other(gpu, where):
    buffer, gate = torch.ones(2, 3, device=where), Gate()
    weight = torch.ones_like(buffer[0], requires_grad=True)

    def step(x):
        loss = (weight * x).sum()
        gate.wait()
        loss.backward()

    async def fill():
        await gpu.upload(np.full(3, 2, "f4"), out=buffer[1])

    stepping = gpu.run(step, buffer[0])
    await gate.until_reached()
    await asyncio.create_task(fill())
    gate.open()
    await stepping
    assert weight.grad.tolist() == [1] * 3


async def test_steps_that_are_queued_between_uploads_each_get_their_own_batch(gpu, where):
    x, gate = torch.zeros(3, device=where), Gate()
    weight = torch.ones_like(x, requires_grad=True)
    gpu.run(gate.wait)
    for number in range(1, 21):
        gpu.upload(np.full(3, number, "f4"), out=x)
        last = gpu.run(lambda x: (weight * x).sum().backward(), x)
    gate.open()
    await last
    assert weight.grad.tolist() == [210] * 3


async def test_a_download_behind_a_backward_pass_never_asks_for_its_gradients(gpu, where):
    """PyTorch crashes if one thread reads `.grad` while another sets it to None."""

    class Weight(torch.nn.Parameter):
        @property
        def grad(self):
            readers.add(threading.current_thread())
            return super().grad

    weight, gate, readers = Weight(torch.ones(3, device=where)), Gate(), set()
    weight.sum().backward()
    gradient = weight.grad
    readers.clear()
    gpu.run(lambda: gate.wait() or weight.sum().backward())
    op = gpu.download(gradient)
    gate.open()
    await until(op.done)
    assert (await op).tolist() == [2] * 3 and not readers
