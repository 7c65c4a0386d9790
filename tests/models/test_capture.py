"""`gpu.capture`. On the simulator, each call runs the function on CPU tensors."""

import gc
import weakref

import anyio
import numpy as np
import pytest
from support import assert_same, every_loop, in_task, let_device_work, noise, until_empty
from support.kernels import fill_on_stream

import asyncuda
from asyncuda import to_torch

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.anyio


@pytest.fixture
def where(gpu):
    return "cpu" if gpu.simulated else "cuda"


@every_loop
async def test_many_tasks_get_their_own_answers_from_a_model(gpu, where):
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 64))
    model.eval().to(where)
    images = noise((24, 1, 3, 8, 8)) / 2**20
    with torch.inference_mode():
        expected = [model(torch.from_numpy(each).to(where)).cpu() for each in images]
        graph = await gpu.capture(model, images[0], copies=3, convert=to_torch)
    assert isinstance(graph, asyncuda.Graph)

    async def client(number):
        for _ in range(5):
            scores = await gpu.download(await graph(images[number]), convert=to_torch)
            torch.testing.assert_close(scores, expected[number], atol=1e-4, rtol=1e-3)

    async with anyio.create_task_group() as tasks:
        for number in range(len(images)):
            tasks.start_soon(client, number)


async def test_a_call_takes_any_arrays_like_the_examples_and_gives_the_structure(gpu, where):
    def fn(x, more, power):
        x = x + 1
        return {"pair": (x.T, x**power + more["y"]), "empty": x[:0], "sum": x.sum(), "n": power}

    a = noise((4, 6)) % 100
    graph = await gpu.capture(fn, a, {"y": a, "z": "text"}, 2, convert=to_torch)
    x, padded = await gpu.upload(a), await gpu.upload(a, row_align=64)
    tensor = torch.tensor(a, device=where)
    alike = [a.astype(">f4"), np.asfortranarray(a), x, padded, tensor, tensor.T.contiguous().T]
    for given in [*alike, torch.tensor(a)]:
        result = await graph(given, {"z": "text", "y": given}, 2)
        assert type(result["sum"]) is asyncuda.DeviceArray
        back = await gpu.download(result)
        assert_same(back["pair"][0], a.T + 1)
        assert_same(back["pair"][1], (a + 1) ** 2 + a)
        assert (back["empty"].shape, back["sum"], back["n"]) == ((0, 6), (a + 1).sum(), 2)
    assert_same(await gpu.download(x), a)


async def test_channels_last_examples_stay_that_way(gpu):
    example = torch.from_numpy(noise((2, 3, 4, 5))).contiguous(memory_format=torch.channels_last)
    graph = await gpu.capture(lambda x: x + x.stride(1), example, convert=to_torch)
    for given in (example, noise((2, 3, 4, 5))):
        assert_same(await gpu.download(await graph(given)), noise((2, 3, 4, 5)) + 1)


async def test_a_call_unlike_the_examples_is_refused_and_leaks_nothing(gpu):
    a = noise(4)
    graph = await gpu.capture(lambda x, options: x + 1, a, {"k": 1}, convert=to_torch)
    await gpu.wait()
    for args, message in [
        ((noise(5), {"k": 1}), r"args\[0\] has shape \(5,\).*captured for \(4,\)"),
        ((a.astype("f8"), {"k": 1}), "float64.*float32"),
        ((a, {"k": 2}), r"args\[1\]\['k'\] is 2.*captured with 1"),
        ((a, {"k": a}), r"args\[1\]\['k'\] is array"),
        ((a, {"k": 1, "more": 1}), "not in the examples"),
        ((a, None), "must be a dict"),
        ((3, {"k": 1}), "must be an array"),
        ((a,), "2 arguments, but 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            graph(*args)
    assert_same(await gpu.download(await graph(a, {"k": 1})), a + 1)
    graph.free()
    with pytest.raises(ValueError, match="already freed"):
        graph(a, {"k": 1})
    await until_empty(gpu)


@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("ours", [True, False])
async def test_weights_may_be_uploaded_again(gpu, kernels, where, ours, is_declared):
    w = await gpu.upload(np.ones(8, "f4")) if ours else torch.ones(8, device=where)
    tensor, x = to_torch(w), gpu.zeros(8, "f4")
    graph = await gpu.capture(
        lambda x: x * tensor, noise(8), reads=[w] * is_declared, convert=to_torch
    )
    await gpu.download(await graph(x))
    async with kernels.held(x, x, 2):
        early = await in_task(graph, x)
        upload = await in_task(gpu.upload, np.full(8, 5, "f4"), out=w)
        late, wait = await in_task(graph, np.ones(8, "f4")), await in_task(gpu.wait, w)
        await let_device_work(gpu)
        assert not (upload.done() or late.done() or wait.done())
    assert [(await gpu.download(await op))[0] for op in (early, late)] == [2, 5]


async def test_a_failed_upload_of_weights_fails_calls_until_it_is_mended(gpu, kernels):
    w, y = await gpu.upload([np.ones(8, "f4"), np.ones(8, "f4")]), gpu.zeros(8, "f4")
    graph = await gpu.capture(lambda: to_torch(w[0]) + to_torch(w[1]), reads=w)
    async with kernels.held(y, y, 1):
        with anyio.move_on_after(0):
            await gpu.upload(noise(8), out=w[0])
    for mended in (w[1], w[0]):
        for _ in range(2):
            with pytest.raises(asyncuda.AbortedError, match="cancelled"):
                await graph()
        gpu.upload(noise(8), out=mended)
    assert_same(await gpu.download(await graph()), 2 * noise(8))


async def test_calls_that_write_take_turns(gpu):
    total = gpu.zeros(4, "f4")
    graph = await gpu.capture(
        lambda x: to_torch(total).add_(x) * 1, noise(4), writes=[total], convert=to_torch
    )
    gpu.upload(np.zeros(4, "f4"), out=total)
    ops = [await in_task(graph, np.ones(4, "f4")) for _ in range(20)]
    assert [(await gpu.download(await op))[0] for op in ops] == list(range(1, 21))


async def test_a_graph_keeps_what_it_reads_and_a_call_keeps_the_graph(gpu, kernels):
    w, y = await gpu.upload(noise(8)), gpu.zeros(8, "f4")

    class Model:
        def __init__(self):
            self.weight = to_torch(w)

        def __call__(self, x):
            return x + self.weight

    model = Model()
    graph, alive = (
        await gpu.capture(model, noise(8), reads=[w], convert=to_torch),
        weakref.ref(model),
    )
    async with kernels.held(y, y, 1):
        op = graph(y)
        w.free()
        del model, graph
        gc.collect()
        await (await in_task(gpu.upload, [-noise(8)] * 8))
    assert_same(await gpu.download(await op), noise(8) + 1)
    del op, y
    await until_empty(gpu, kernels.pinned_bytes)
    assert alive() is None


async def test_a_call_that_waits_for_its_input_holds_up_no_other(gpu, kernels):
    graph, x = (
        await gpu.capture(torch.neg, noise(8), copies=1, convert=to_torch),
        gpu.zeros(8, "f4"),
    )
    async with kernels.held(x, x, 1):
        stuck, withdrawn = await in_task(graph, x), await in_task(graph, x)
        ops = [await in_task(graph, noise(8)) for _ in range(4)]
        await (await in_task(gpu.wait, *ops))
        withdrawn.cancel()
        with pytest.raises(asyncuda.AbortedError):
            await withdrawn
    assert (await gpu.download(await stuck) == -1).all()


async def test_a_capture_that_fails_leaks_nothing(gpu):
    class Cache:
        def __init__(self, x):
            self.keys = x

    for fn, example, error, message in [
        (lambda x: x.reshape(3), noise(4), RuntimeError, "invalid for input"),
        (Cache, noise(4), TypeError, "holds a Cache"),
        (torch.neg, Cache(noise(4)), TypeError, "frozen"),
    ]:
        with pytest.raises(error, match=message):
            await gpu.capture(fn, example, convert=to_torch)
    with pytest.raises(ValueError, match="copies.*not 0"):
        await gpu.capture(torch.neg, noise(4), copies=0)
    with anyio.move_on_after(0):
        await gpu.capture(torch.neg, noise(4), convert=to_torch)
    await until_empty(gpu)


async def test_autocast_is_captured_and_follows_new_weights(gpu, where):
    layer = torch.nn.Linear(8, 8, bias=False, device=where)
    with torch.autocast(where, torch.bfloat16):
        graph = await gpu.capture(layer, noise((1, 8)), reads=layer.parameters(), convert=to_torch)
    gpu.upload(np.eye(8, dtype="f4"), out=layer.weight)
    result = await gpu.download(await graph(np.full((1, 8), 3, "f4")), convert=to_torch)
    assert result.dtype == torch.bfloat16 and (result == 3).all()


async def test_a_result_holds_the_work_that_was_queued_for_it(gpu):
    graph = await gpu.capture(lambda x: fill_on_stream(gpu, x, 0) or x, noise(1 << 18))
    for _ in range(20):
        assert not (await gpu.download(await graph(noise(1 << 18)))).any()
