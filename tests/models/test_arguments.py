"""What a function does to its arguments reaches its caller, or is refused by name."""

import asyncio
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
from support import Gate

import asyncuda
from asyncuda import to_torch

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.anyio


@dataclass
class Cache:
    keys: object
    position: int = 0
    past: list = field(default_factory=list)


async def answer(gpu, op):
    return (await gpu.download(await op)).tolist()


async def test_a_run_changes_its_callers_containers_although_it_gets_copies(gpu):
    def step(state, *, cache):
        state["h"] = state["h"] + state.pop("once", 1)
        state["log"].append("called")
        state["layers"].reverse()
        cache.position += 1
        cache.past.append(cache.keys + cache.position)

    h, first, second, keys = await gpu.upload([np.full(1, n, "f4") for n in range(4)])
    state, cache = {"h": h, "once": 5, "log": [], "layers": [first, second]}, Cache(keys)
    for _ in range(3):
        await gpu.run(step, state, kwargs={"cache": cache}, convert=to_torch)
    assert state["h"].tolist() == [7] and "once" not in state and state["log"] == ["called"] * 3
    assert state["layers"][0] is second and state["layers"][1] is first and cache.keys is keys
    assert cache.position == 3 and [each.item() for each in cache.past] == [4, 5, 6]


@pytest.mark.parametrize("key", ["h", "count"])
async def test_two_runs_that_replace_one_item_lose_no_update_in_silence(gpu, key):
    def step(state):
        state[key] = state[key] + 1

    state, gate = {"h": gpu.zeros(1, "f4"), "count": 0}, Gate()
    gpu.run(gate.wait)
    ops = [gpu.run(step, state, convert=to_torch) for _ in range(2)]
    gate.open()
    with pytest.raises(RuntimeError, match=rf"args\[0\]\['{key}'\].*Await the run first"):
        await asyncio.gather(*ops)
    await asyncio.gather(*ops, return_exceptions=True)


@pytest.mark.parametrize("way", ["out", "assigned"])
async def test_the_next_batch_may_be_sent_while_a_run_prepares_this_one(gpu, way):
    def step(batch):
        gate.wait()
        batch["x"] = batch["x"] / 2
        return batch["x"].item() * batch["options"]["scale"]

    batch, answers = {"x": await gpu.upload(np.full(1, 2, "f4")), "options": {"scale": 1}}, []
    for value in (4, 6, 8):
        gate, source = Gate(), np.full(1, value, "f4")
        op = gpu.run(step, batch, convert=to_torch)
        batch["options"]["scale"] *= 10
        if way == "assigned":
            batch["x"] = gpu.empty_like(source)
        gpu.upload(source, out=batch["x"])
        gate.open()
        answers.append(await op)
    assert answers == [1, 20, 300]


async def test_runs_may_share_a_batch_that_each_prepares(gpu):
    def step(batch):
        batch["x"] = batch["x"].float()
        return (batch["x"] + batch.pop("y")).item()

    batch, gate = await gpu.upload({"x": np.ones(1, "u1"), "y": np.ones(1, "f4")}), Gate()
    gpu.run(gate.wait)
    ops = [gpu.run(step, batch, convert=to_torch) for _ in range(2)]
    gate.open()
    assert await asyncio.gather(*ops) == [2, 2]


@pytest.mark.parametrize("name", ["position", "keys", "past"])
async def test_a_capture_refuses_state_in_its_arguments_containers(gpu, name):
    def step(cache, x):
        {
            "position": lambda: setattr(cache, "position", cache.position + 1),
            "keys": lambda: setattr(cache, "keys", cache.keys + x),
            "past": lambda: cache.past.append(x + 0),
        }[name]()
        return x + 0

    cache = Cache(torch.zeros(1))
    with pytest.raises(asyncuda.CudaError, match=rf"changes args\[0\]\.{name}.*in place"):
        await gpu.capture(step, cache, torch.zeros(1))
    assert not (cache.position or cache.past)


async def test_a_captured_function_may_prepare_its_batch_in_place(gpu):
    def model(batch):
        labels = batch.pop("labels")
        batch["x"] = batch["x"].float() / 2
        batch["pair"][0] = batch["pair"][0].reshape(-1)
        batch["sum"] = batch["x"] + labels
        return batch["sum"]

    batch = {"x": np.array([2, 4], "u1"), "labels": np.ones(2, "f4"), "pair": [np.ones((1, 2))]}
    graph = await gpu.capture(model, batch, convert=to_torch)
    assert await answer(gpu, graph(batch)) == [2, 3]


async def test_a_served_function_may_replace_its_batchs_items(gpu):
    def model(batch):
        batch["x"] = batch["x"] / 2
        return batch["x"]

    async with gpu.batcher(model, {"x": np.array([1, 3], "f4")}, convert=to_torch) as serve:
        assert (await serve({"x": np.array([2, 4], "f4")})).tolist() == [1, 2]


async def test_a_config_or_a_model_among_the_arguments_is_watched(gpu):
    model, config, x = torch.nn.Dropout().eval(), SimpleNamespace(scale=2), torch.ones(2)
    graph = await gpu.capture(lambda model, x, config: model(x) * config.scale, model, x, config)
    assert await answer(gpu, graph(model, x, config)) == [2, 2]
    config.scale = 3
    with pytest.raises(RuntimeError, match=r"args\[2\]\.scale went from 2 to 3"):
        await graph(model, x, config)
    config.scale = 2
    with pytest.raises(RuntimeError, match=r"args\[0\]\.training went from False to True"):
        await graph(model.train(), x, config)


async def test_an_argument_that_needs_gradients_has_them(gpu):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    graph = await gpu.capture(lambda x: torch.autograd.grad(x.square().sum(), x)[0], x)
    assert await answer(gpu, graph(torch.tensor([3.0, 4.0]))) == [6, 8]
    with pytest.raises(asyncuda.CudaError, match=r"args\[0\]\.grad.*autograd\.grad"):
        await gpu.capture(lambda x: x.square().sum().backward(), x)


async def test_one_array_may_be_given_twice_unless_it_is_changed(gpu):
    x, y = gpu.zeros(2, "f4"), gpu.zeros(2, "f4")
    reading = await gpu.capture(lambda a, b: a + b + 1, x, y, convert=to_torch)
    assert await answer(gpu, reading(x, x)) == [1, 1]
    writing = await gpu.capture(lambda a, b: a.add_(1) + b, x, y, convert=to_torch)
    with pytest.raises(ValueError, match=r"args\[0\] and args\[1\] share memory"):
        writing(x, x)
    assert await answer(gpu, writing(x, y)) == [1, 1]
