"""`gpu.batcher`. On the simulator, its function runs on CPU tensors."""

import asyncio
import contextvars
import gc
import json
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

import anyio
import numpy as np
import pytest
from support import (
    Gate,
    assert_same,
    every_loop,
    in_task,
    noise,
    only_simulated,
    until,
    until_empty,
)

import asyncuda
from asyncuda import to_torch

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.anyio
both_ways = pytest.mark.parametrize("capture", [True, False], ids=["captured", "eager"])
RAGGED = {"lengths": (4, 8), "pad": 0, "convert": to_torch}


def twice(x):
    return x * 2


@asynccontextmanager
async def held_still(gpu):
    """Another task's run keeps the turn, so that no batch is launched."""
    gate = Gate()
    await in_task(gpu.run, gate.wait)
    await gate.until_reached()
    try:
        yield
    finally:
        gate.open()


@every_loop
@both_ways
@pytest.mark.parametrize("width", [3, 40_000], ids=["staged", "through the engine"])
async def test_every_task_gets_its_own_answer(gpu, capture, width):
    async def client(number):
        for turn in range(4):
            a = noise((1 + (number + turn) % 8, width), seed=number)
            answer = await predict({"x": a, "gain": number})
            assert_same(answer["each"], a * number)
            assert answer["pair"] == (a[0, 0], "text")
            answer["each"][:] = 0  # It is the caller's own.

    def fn(batch):
        each = batch["x"] * batch["gain"][:, None, None]
        return {"each": each, "pair": (batch["x"][:, 0, 0], "text")}

    example = {"x": noise((3, width)), "gain": 1}
    async with gpu.batcher(fn, example, max_batch=6, capture=capture, **RAGGED) as predict:
        async with anyio.create_task_group() as tasks:
            for number in range(15):
                tasks.start_soon(client, number)
    now = predict.statistics()
    assert (now.requests, now.rows, now.queued, now.running) == (60, 60, 0, 0)
    assert now.batches < 30 and now.tokens < now.padded_tokens and now.seconds_queued > 0
    assert now.padded_rows >= 60 if capture else now.padded_rows == 60
    with pytest.raises(asyncuda.ClosedError, match=r"batcher\(fn\) is closed"):
        predict(example)
    await until_empty(gpu)


@both_ways
def test_threads_share_a_batcher_on_a_blocking_device(device, capture):
    def client(number):
        return predict(np.full(1 + number % 8, number, "f4")).result(20).tolist()

    with asyncuda.open_blocking(device) as gpu:
        with gpu.batcher(twice, noise(3), capture=capture, max_batch=4, **RAGGED) as predict:
            with ThreadPoolExecutor(8) as threads:
                answers = list(threads.map(client, range(64)))
            left = [predict(noise(2)) for _ in range(9)]
        assert all(future.result(5).shape == (2,) for future in left)
    assert answers == [[2 * number] * (1 + number % 8) for number in range(64)]


@both_ways
async def test_timeouts_harm_no_other_request_and_leak_nothing(gpu, capture):
    async def client(number):
        a = np.full(4, number, "f4")
        with suppress(TimeoutError):
            async with asyncio.timeout(None if number % 5 == 0 else dice.random() / 200):
                assert_same(await predict(a), 2 * a)
                answered.append(number)

    dice = random.Random(0)
    async with gpu.batcher(
        twice, noise(4), max_batch=8, capture=capture, convert=to_torch
    ) as predict:
        for burst in range(10):
            answered = []
            await asyncio.gather(*map(client, range(200)))
            assert set(answered) >= set(range(0, 200, 5))
            await until(lambda: not predict.statistics().running)
            gc.collect()
            if burst == 1:
                before = gpu.statistics().device_in_use, len(gc.get_objects())
        assert predict.statistics().queued == 0 and predict.statistics().rows < 2000
        assert gpu.statistics().device_in_use == before[0]
        assert len(gc.get_objects()) < before[1] + 1000


async def test_a_request_is_cancelled_and_polled_as_an_operation_is(gpu):
    buffer = np.zeros(4, "f4")
    async with gpu.batcher(twice, noise(4), max_batch=4, convert=to_torch) as predict:
        async with held_still(gpu):
            ops = []
            for number in range(4):
                buffer[:] = number
                ops.append(predict(buffer))
            assert ops[0].cancel() and ops[2].cancel() and not ops[1].done()
            assert predict.statistics().queued == 2
        assert [(await asyncio.create_task(ops[at]))[0] for at in (1, 3)] == [2, 6]
        assert ops[3].result()[0] == 6 and not ops[3].cancel()
        for at in (0, 2):
            with pytest.raises(asyncuda.AbortedError, match="cancelled"):
                await ops[at]


async def test_a_bad_sample_is_refused_at_its_call_by_key(gpu):
    good = {"ids": [5, 6, 7], "mask": np.ones(3, "f4")}
    async with gpu.batcher(lambda b: b["ids"] * b["mask"], good, **RAGGED) as predict:
        for change, error, message in [
            ({"mask": np.ones(3)}, TypeError, r"\['mask'\].*float64.*float32"),
            ({"ids": [0.5, 1, 2]}, ValueError, r"\['ids'\].*0.5.*Give the example"),
            ({"ids": "abc"}, TypeError, r"\['ids'\].*str"),
            ({"ids": [1] * 9}, ValueError, r"\['ids'\].*length 9.*is 8"),
            ({"ids": [1] * 2}, ValueError, r"\['mask'\].*length 3.*has 2"),
            ({"ids": [[1]] * 3}, ValueError, r"\['ids'\].*shape \(3, 1\)"),
            ({"more": 1}, ValueError, r"\['more'\] is not in the example"),
        ]:
            with pytest.raises(error, match=message):
                predict(good | change)
        with pytest.raises(ValueError, match=r"\['mask'\] is missing"):
            predict({"ids": [1]})
        alike = {"mask": torch.ones(6)[::2], "ids": np.array([5, 6, 7], ">i8")}
        assert (await predict(alike)).tolist() == [5, 6, 7] and predict.statistics().requests == 1


@pytest.mark.parametrize("culprit", ["fn", "convert"])
async def test_only_the_sample_that_makes_the_function_raise_fails(gpu, culprit):
    def refusing(x):
        x = to_torch(x)
        if (x < 0).any():
            raise ArithmeticError(f"bad values in {x.tolist()}")
        return x

    def fn(batch):
        return {"y": refusing(batch["x"]) * 2, "names": [name.upper() for name in batch["name"]]}

    example, convert = {"x": noise(1), "name": "a"}, refusing if culprit == "convert" else None
    async with gpu.batcher(fn, example, capture=False, convert=convert) as predict:
        async with held_still(gpu):
            ops = [
                predict({"x": np.float32([n if n != 5 else -1]), "name": f"n{n}"})
                for n in range(12)
            ]
        with pytest.raises(ArithmeticError, match=r"bad values in \[\[-1.0\]\]"):
            await ops.pop(5)
        for op, number in zip(ops, (0, 1, 2, 3, 4, *range(6, 12)), strict=True):
            assert await op == {"y": [2 * number], "names": f"N{number}"}


@both_ways
async def test_sizes_that_coincide_confuse_no_axis(gpu, capture):
    def fn(x):
        same = x.sum(1)
        return {"a": x, "b": same, "c": x.transpose(1, 2), "d": x @ x.transpose(1, 2)}

    async with gpu.batcher(
        fn, noise((4, 4)) % 9, max_batch=4, capture=capture, **RAGGED
    ) as predict:
        samples = [noise((length, 4), seed=length) % 9 for length in (3, 1, 2, 4, 3)]
        async with held_still(gpu):
            ops = list(map(predict, samples))
        for op, a in zip(ops, samples, strict=True):
            np.testing.assert_equal(await op, {"a": a, "b": a.sum(0), "c": a.T, "d": a @ a.T})


async def test_an_answer_is_the_same_in_any_company_and_after_any_batch(gpu):
    def mean(batch):
        return (batch["x"] * batch["mask"]).sum(1) / batch["mask"].sum(1)

    def sample(*values):
        return {"x": np.float32(values), "mask": np.ones(len(values), "f4")}

    async with gpu.batcher(mean, sample(1, 5), max_batch=4, **RAGGED) as predict:
        for company in ([], [sample(2, 4)] * 3, [sample(*range(8))], [sample(*[np.nan] * 8)] * 4):
            async with held_still(gpu):
                ops = [predict(each) for each in (sample(0), *company, sample(2, 4))]
            assert await ops[-1] == 3


async def test_a_rare_length_waits_no_longer_than_the_flood_around_it(gpu):
    async def client(number):
        await predict(noise(8 if number == 17 else 2))
        answered.append(number)

    answered = []
    async with gpu.batcher(twice, noise(3), max_batch=4, **RAGGED) as predict:
        async with held_still(gpu):
            clients = asyncio.gather(*map(client, range(200)))
            await until(lambda: predict.statistics().requests == 200)
        await clients
    assert answered.index(17) <= 17 + 3 * 4


@both_ways
@pytest.mark.parametrize(("max_batch", "batches"), [(8, 2), (1, 5)])
async def test_those_who_come_during_a_batch_share_the_next(
    gpu, capture, max_batch, batches, tmp_path
):
    options = {"max_batch": max_batch, "capture": capture, "convert": to_torch}
    async with gpu.batcher(twice, noise(4), **options) as predict:
        with gpu.trace() as trace:
            async with held_still(gpu):
                ops = [predict(noise(4)) for _ in range(5)]
            await asyncio.gather(*ops)
        assert (predict.statistics().batches, predict.statistics().padded_rows) == (batches, 5)
    trace.save(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [each["name"] for each in events if each.get("cat") == "running"].count(
        "batcher(twice)"
    ) == batches


async def test_callers_who_were_just_answered_stay_together(gpu):
    async def client():
        for _ in range(20):
            await predict(noise(4))

    async with gpu.batcher(twice, noise(4), convert=to_torch) as predict:
        await asyncio.gather(*(client() for _ in range(8)))
        assert predict.statistics().batches <= 22


async def test_max_wait_holds_a_batch_until_it_is_full_or_its_time_is_up(gpu):
    async with gpu.batcher(twice, noise(4), max_batch=2, max_wait=60, convert=to_torch) as predict:
        first = predict(noise(4))
        await gpu.upload(noise(4))
        assert predict.statistics().queued == 1
        await asyncio.gather(first, predict(noise(4)))
        last = predict(noise(4))
    assert last.done()
    async with gpu.batcher(twice, noise(4), max_wait=0.01, convert=to_torch) as predict:
        await predict(noise(4))
        assert predict.statistics().seconds_queued >= 0.01


async def test_max_tokens_bounds_rows_times_length(gpu):
    def fn(x):
        assert x.numel() <= 16
        return x + 0

    async with gpu.batcher(fn, noise(3), max_tokens=16, **RAGGED) as predict:
        samples = [noise(1 + number % 8) for number in range(40)]
        np.testing.assert_equal(await asyncio.gather(*map(predict, samples)), samples)


async def test_a_full_queue_refuses_and_recovers(gpu):
    async with gpu.batcher(twice, noise(4), max_batch=1, max_queue=3, convert=to_torch) as predict:
        async with held_still(gpu):
            ops = [predict(noise(4)) for _ in range(5)]
            with pytest.raises(asyncuda.QueueFullError, match="3 requests are waiting"):
                predict(noise(4))
        await asyncio.gather(*ops)
        await predict(noise(4))
        assert predict.statistics().refused == 1


@only_simulated
@both_ways
@pytest.mark.parametrize("cause", [asyncuda.DeviceLostError, asyncuda.ClosedError])
async def test_everyone_learns_of_a_lost_or_closed_device(sim, capture, cause):
    gpu = await asyncuda.open(sim)
    predict = await gpu.batcher(twice, noise(4), max_batch=2, capture=capture, convert=to_torch)
    with sim.paused():
        ops = [predict(noise(4)) for _ in range(9)]
        if cause is asyncuda.DeviceLostError:
            sim.fault_next_launch()
        else:
            closing = asyncio.create_task(gpu.aclose())
            await until(ops[0].done)
    for op in ops:
        with pytest.raises(cause):
            await op
    with pytest.raises(cause):
        predict(noise(4))
    await predict.aclose()
    await (gpu.aclose() if cause is asyncuda.DeviceLostError else closing)


async def test_leaving_by_an_exception_withdraws_what_is_queued(gpu):
    with suppress(KeyError):
        async with gpu.batcher(twice, noise(4), max_wait=60, convert=to_torch) as predict:
            op = predict(noise(4))
            raise KeyError
    with pytest.raises(asyncuda.AbortedError, match="left by an exception"):
        await op
    await until_empty(gpu)


async def test_the_function_runs_as_at_the_entry_and_never_as_a_caller(gpu):
    variable, seen = contextvars.ContextVar("variable"), set()

    def fn(x):
        seen.add((variable.get(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
        return x + 0

    variable.set("entry")
    async with gpu.batcher(fn, torch.rand(4), capture=False) as predict:
        variable.set("caller")
        with torch.autocast("cpu"):
            op = predict(noise(4))
        await op
    assert seen == {("entry", False, False)}


async def test_a_model_that_moves_on_fails_its_requests_and_one_that_is_reloaded_is_followed(gpu):
    layer = torch.nn.Linear(4, 1, bias=False, device="cpu" if gpu.simulated else "cuda").eval()
    async with gpu.batcher(layer, torch.rand(4)) as predict:
        layer.load_state_dict({"weight": torch.ones(1, 4)})
        assert await predict(np.ones(4, "f4")) == 4
        layer.weight.data = layer.weight * 2
        with pytest.raises(asyncuda.AsyncudaError, match="weight was given other memory"):
            await predict(noise(4))


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda x: x - x.mean(0), {}, "depends on the other rows.*mixes"),
        (lambda x: x / x.max(), {}, "samples beside it.*maximum"),
        (lambda x: x[(x != 0).sum(1).argsort(stable=True)], {}, "samples beside it.*sorts"),
        (lambda x: x * torch.rand(len(x), 1, device=x.device), {}, "Most likely it draws"),
        (lambda x: x / len(x), {}, "depends on the size of its batch"),
        (lambda x: x.mean(1), {}, "how far it is padded.*mask"),
        (lambda x: x.softmax(1), {"lengths": [8]}, "it is padded"),
        (lambda x: {"y": x, "loss": x.sum()}, {"check": False}, r"\['loss'\] has shape \(\)"),
        (lambda x: {"t": x.T}, {}, r"\['t'\] has shape \(4, 1\)"),
        (lambda x: x[:, ::2], {}, "own part of it is unknown"),
        (lambda x: [x, float(len(x))], {}, r"\[1\] is a float that varies"),
        (twice, {"lengths": None}, "go together"),
        (twice, {"max_tokens": 7}, "max_tokens.*at least 8"),
        (twice, {"max_batch": 0}, "max_batch"),
        (twice, {"max_wait": -1}, "max_wait.*not -1"),
        (twice, {"pad": {"ids": 0}}, "pad has the key 'ids'"),
    ],
)
async def test_what_cannot_be_batched_is_refused_at_the_entry(gpu, fn, options, message):
    with pytest.raises(ValueError, match=message):
        await gpu.batcher(fn, np.float32([0.1, 0.7, 0.3]), **(RAGGED | options))
    await until_empty(gpu)


async def test_an_example_that_can_show_nothing_is_refused(gpu):
    with pytest.raises(ValueError, match="realistic"):
        await gpu.batcher(twice, np.zeros(4, "i8"), convert=to_torch)
    with pytest.raises(TypeError, match=r"\['name'\].*capture=False"):
        await gpu.batcher(twice, {"x": noise(4), "name": "a"})
    async with gpu.batcher(twice, np.zeros(4, "i8"), check=False, convert=to_torch) as predict:
        assert await predict([1, 2, 3, 4]) == pytest.approx([2, 4, 6, 8])


def place(gpu):
    return "cpu" if gpu.simulated else "cuda"


@both_ways
async def test_what_other_tasks_keep_beside_the_model_is_left_alone(gpu, capture):
    model = torch.nn.Linear(4, 2).to(place(gpu))
    state, gate = {"model": model, "hits": 0, "sessions": {}, "predict": None}, Gate()
    gate.open()

    def fn(x):
        gate.wait()
        return state["model"](x)

    async def enter():
        state["predict"] = await gpu.batcher(fn, noise(4), capture=capture, convert=to_torch)

    entering, hits = asyncio.create_task(enter()), 0
    while not entering.done():
        state["hits"] = hits = state["hits"] + 1
        state["sessions"][hits] = noise(2)
        await asyncio.sleep(0)
    await entering
    state["hits"] += 1
    state["started"] = True
    assert (await state["predict"](noise(4))).shape == (2,)
    assert state["hits"] - 1 == len(state["sessions"]) == max(state["sessions"]) == hits
    await state["predict"].aclose()


@pytest.mark.parametrize(
    ("fn", "capture", "problem"),
    [
        (lambda x: (-x).amax(1), True, "whether it is padded"),
        (lambda x: x.softmax(0)[:, 0].tolist(), False, "depends on the (other rows|size)"),
    ],
)
async def test_the_check_runs_the_example_unpadded_and_reads_lists(gpu, fn, capture, problem):
    with pytest.raises(ValueError, match=problem):
        await gpu.batcher(fn, np.float32([1, 2, 3]), capture=capture, **RAGGED)


async def test_no_padding_leaks_into_an_answer(gpu):
    example = np.float32([1, 2, 3])
    for by_row in (torch.Tensor.tolist, list):
        async with gpu.batcher(by_row, example, capture=False, **RAGGED) as listed:
            assert list(await listed(example[:2])) == [1, 2]
    async with gpu.batcher(lambda x: x[:, :4] * 2, example, **RAGGED) as head:
        assert [len(await head(noise(length))) for length in (2, 6)] == [2, 4]
    options = RAGGED | {"pad": {"q": 0, "d": 0}}
    async with gpu.batcher(lambda b: b["q"] * 2, {"q": example, "d": example}, **options) as first:
        with pytest.raises(ValueError, match="agree, since the result is cut"):
            first({"q": example[:2], "d": example})


async def test_spare_rows_never_count_in_a_models_state(gpu):
    seen = torch.zeros(4, device=place(gpu))

    def fn(x):
        seen.add_(x.sum(0))
        return x * 2

    with pytest.raises(ValueError, match="spare rows.*capture=False"):
        await gpu.batcher(fn, noise(4), convert=to_torch)
    async with gpu.batcher(fn, noise(4), capture=False, convert=to_torch) as predict:
        await asyncio.gather(*map(predict, np.ones((6, 4), "f4")))
    assert seen.tolist() == [6] * 4


@both_ways
async def test_what_a_first_call_sets_up_stays(gpu, capture):
    model, x = torch.nn.LazyLinear(2, device=place(gpu)), noise(4) % 8
    async with gpu.batcher(model, x, capture=capture, convert=to_torch) as predict:
        expected = model(torch.tensor(x, device=place(gpu))).tolist()
        assert (await predict(x)).tolist() == pytest.approx(expected, abs=1e-4)


async def test_a_sample_may_be_single_numbers(gpu):
    async with gpu.batcher(lambda b: b["a"] + b["b"], {"a": 3, "b": 4}, convert=to_torch) as add:
        assert await add({"a": 1, "b": 1}) == 2


async def test_a_request_follows_its_tasks_unfinished_work(gpu):
    weight, sample, gate = torch.ones(4, device=place(gpu)), np.zeros(4, "f4"), Gate()
    async with gpu.batcher(lambda x: x * weight, noise(4), convert=to_torch) as predict:
        x = await gpu.upload(np.full(4, 3, "f4"))
        gpu.run(gate.wait)
        gpu.download(x, out=sample)
        gpu.run(weight.fill_, 2)
        answer, unwanted = predict(sample), predict(sample)
        assert unwanted.cancel() and predict.statistics().queued == 1
        gate.open()
        assert (await answer).tolist() == [6] * 4


@pytest.mark.parametrize("clients", [1, 3, 20], ids=["alone", "a few", "more than are pinned"])
async def test_a_big_sample_is_its_callers_own_again_at_once(gpu, clients):
    async def client(number):
        sample = {"image": np.empty((200, 100), "f4").T, "gain": number}
        for turn in range(4):
            sample["image"][:] = image = noise((100, 200), seed=number + turn)
            op = predict(sample)
            sample["image"][:] = -1
            if (number + turn) % 5 == 4:
                op.cancel()
            else:
                assert_same(await op, image * number)

    def scale(batch):
        return batch["image"] * batch["gain"][:, None, None]

    example = {"image": noise((100, 200)), "gain": 2}
    async with gpu.batcher(scale, example, max_batch=4, convert=to_torch) as predict:
        await asyncio.gather(*map(client, range(clients)))
    await until(lambda: gpu.statistics().pinned_in_use == 0)


async def test_a_dropped_batcher_answers_what_was_asked_and_then_frees_its_model(gpu):
    model = torch.nn.Linear(4, 4).to(place(gpu))
    predict = await gpu.batcher(model, noise(4), max_batch=2, max_wait=0.01, convert=to_torch)
    answer, is_alive = asyncio.ensure_future(predict(noise(4))), weakref.ref(model)
    del predict, model
    gc.collect()
    assert (await answer).shape == (4,)
    del answer
    await until(lambda: gc.collect() >= 0 and is_alive() is None)
    await until_empty(gpu)


async def test_entering_never_waits_for_room_that_it_can_do_without(device):
    async with asyncuda.open(device, pinned_limit=64 << 20) as gpu:
        held, sample = await gpu.pinned(45 << 20, "u1"), {"x": noise(65536), "none": noise(0)}
        entry = gpu.batcher(lambda batch: batch["x"] * 2, sample, max_batch=4, convert=to_torch)
        async with asyncio.timeout(60), entry as predict:
            assert_same(await predict(sample), 2 * sample["x"])
        del held
