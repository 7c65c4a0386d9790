"""Ordinary programs get the answers that plain PyTorch gives them, or a clear error."""

import asyncio
import copy
import gc
import random
import threading
import weakref
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
from support import Gate, assert_same, in_task, noise, until, until_empty

import asyncuda
from asyncuda import to_torch

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.anyio
SCALE = 1.0


@pytest.fixture
def where(gpu):
    """Kernels are loaded first, since loading one waits for the GPU and so hides a race."""
    where = "cpu" if gpu.simulated else "cuda"
    x = torch.ones(4, 4, device=where)
    (x @ x + 1).add_(1).fill_(2).mul_(2).clone()
    return where


def delay(cycles=30_000_000):
    if torch.cuda.is_available():
        torch.cuda._sleep(cycles)


async def answer(op):
    return to_torch(await op).clone()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        self.temperature, self.served = 1.0, 0
        self.settings = SimpleNamespace(shift=0)

    def forward(self, x):
        return self.layers(x) / self.temperature * SCALE + self.settings.shift


async def test_the_random_programs(gpu):
    from support.torch_programs import check_programs

    counts = await check_programs(gpu, range(30))
    assert counts["graph"] > 2 * counts["refused"] > 0


async def test_tasks_lose_no_update_to_a_shared_tensor(gpu, where):
    total = torch.zeros((), device=where)

    def step():
        old = total.clone()
        delay(1_000_000)
        total.copy_(old + 1)

    async def five_times(call):
        for _ in range(5):
            await call()

    await asyncio.gather(*(five_times(partial(gpu.run, step)) for _ in range(4)))
    assert total == 20
    graph = await gpu.capture(step, copies=4)
    assert total == 20
    await asyncio.gather(*(five_times(graph) for _ in range(4)))
    assert total == 40


async def test_a_table_that_the_first_call_builds_is_there_for_the_rest(gpu, where):
    tables = {}

    def model():
        if not tables:
            delay()
            tables["made"] = torch.full((4,), 7.0, device=where)
        return tables["made"] + 1

    for each in await asyncio.gather(*[await in_task(gpu.run, model) for _ in range(3)]):
        assert each.tolist() == [8] * 4
    tables.clear()
    assert (await answer((await gpu.capture(model))())).tolist() == [8] * 4


async def test_a_run_reads_what_it_was_given_whatever_the_program_does_next(gpu, where):
    weight, returned = torch.ones(4, device=where), []

    def model(batch):
        delay()
        returned.append(True)
        return batch * weight

    op = gpu.run(partial(model, torch.full((4,), 3.0, device=where)))
    await until(lambda: returned and not gpu._services.turns.active)
    junk = torch.full((4,), 9.0, device=where)
    weight.fill_(5)
    assert (await op).tolist() == [3] * 4 and junk[0] == 9


@pytest.mark.parametrize("is_cached", [False, True])
async def test_autocast_in_a_run_sees_each_update(gpu, where, is_cached):
    layer, x = nn.Linear(1, 1, bias=False, device=where), torch.ones(1, 1, device=where)

    def steps():
        for value in (1, 2, 3):
            nn.init.constant_(layer.weight, value)
            yield layer(x).item()

    with torch.autocast(where, torch.bfloat16, cache_enabled=is_cached):
        op = gpu.run(lambda: list(steps()))
    assert await op == [1, 2, 3]


async def test_the_default_device_carries_over(gpu):
    with torch.device("meta"):
        op = gpu.run(torch.ones, 1)
    assert (await op).is_meta and (await gpu.run(torch.ones, 1)).is_cpu


async def test_an_eager_call_under_autocast_is_right_during_a_capture(gpu, where):
    layer, x, gate = nn.Linear(4, 4, device=where), torch.ones(1, 4, device=where), Gate()

    def fn(x):
        y = layer(x)
        if gpu.simulated or torch.cuda.is_current_stream_capturing():
            pause()
        return y

    async def capture():
        with torch.autocast(where, torch.bfloat16):
            op = gpu._capturer.capture(fn, (x,), None, 1, (), (), None)
        return await op

    pause = gate.wait
    with torch.autocast(where, torch.bfloat16):
        expected = layer(x)
    capturing = asyncio.create_task(capture())
    await gate.until_reached()
    with torch.autocast(where, torch.bfloat16):
        assert layer(x).equal(expected)
    gate.open()
    assert (await answer((await capturing)(x))).equal(expected)


async def test_a_graph_follows_weights_that_are_loaded_behind_slow_work(gpu, where):
    model, new, x = Model().eval().to(where), Model().eval().to(where), torch.randn(2, 4).to(where)
    graph = await gpu.capture(model, x)
    await graph(x)
    old = model(x)
    before = graph(x)
    delay()
    model.load_state_dict(new.state_dict())
    model.served += 1  # The model's own code never reads this.
    after = graph(x)
    torch.testing.assert_close([await answer(before), await answer(after)], [old, new(x)])


@pytest.mark.parametrize("size", [4, 1 << 16], ids=["launched at once", "launched by the loop"])
async def test_a_graph_never_sees_half_of_another_tasks_update(gpu, where, size):
    first, second = (torch.zeros((), device=where) for _ in range(2))
    graph = await gpu.capture(lambda x: [first + 0, delay(300_000), second + 0], noise(size))

    async def update():
        while True:
            first.add_(1)
            pause = gpu.wait()  # Another call in between launches nothing.
            second.add_(1)
            await pause

    updating, seen = asyncio.create_task(update()), set()
    for _ in range(40):
        one, _, other = await gpu.download(await graph(noise(size)))
        assert one == other
        seen.add(int(one))
    updating.cancel()
    assert len(seen) > 10


async def test_the_callers_next_line_never_gets_ahead_of_its_call(gpu, where):
    weight, gate = torch.ones(4, device=where), Gate()
    graph = await gpu.capture(lambda: weight * 2)
    await in_task(gpu.run, gate.wait)
    await gate.until_reached()
    op = graph()
    weight.add_(1)
    gate.open()
    with pytest.raises(RuntimeError, match="weight was changed before the call.*Await"):
        await op
    gate = Gate()
    await in_task(gpu.run, lambda: gate.wait() or weight.add_(1))
    await gate.until_reached()
    op = graph()
    gate.open()
    await until(op.done)  # A change by a run is in order, however late the call is awaited.
    assert (await answer(op)).tolist() == [6] * 4


CHANGES = {
    "layers.0.weight was replaced": lambda m: m.load_state_dict(
        copy.deepcopy(m).state_dict(), assign=True
    ),
    "layers.2.bias was given other memory": lambda m: setattr(
        m.layers[2].bias, "data", m.layers[2].bias + 1
    ),
    "layers.2.weight was given another shape": lambda m: setattr(
        m.layers[2].weight, "data", m.layers[2].weight.data.t()
    ),
    "training went from False to True": lambda m: m.train(),
    "temperature went from 1.0 to 2": lambda m: setattr(m, "temperature", 2),
    "settings.shift went from 0 to 1": lambda m: setattr(m.settings, "shift", 1),
    "layers.2 was replaced": lambda m: m.layers.__setitem__(2, nn.Identity()),
    "layers._modules has gained": lambda m: m.layers.append(nn.ReLU()),
    "_forward_hooks has gained": lambda m: m.register_forward_hook(lambda *all: -all[2]),
    "has gained 'forward'": lambda m: setattr(m.layers[2], "forward", torch.neg),
    "SCALE went from 1.0 to 3.0": lambda _: globals().update(SCALE=3.0),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_a_graph_notices_that_its_model_has_moved_on(gpu, where, change, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    model, x = Model().eval().to(where), torch.randn(8, 4, device=where)
    graph = await gpu.capture(lambda x: model(x), x)
    model.temperature = float("1")  # Another object, but the same number.
    torch.testing.assert_close(await answer(graph(x)), model(x))
    CHANGES[change](model)
    with pytest.raises(asyncuda.AsyncudaError, match=f"{change}.*capture it again"):
        await graph(x)
    again = await gpu.capture(model, x)
    torch.testing.assert_close(await answer(again(x)), model(x))


async def test_a_graph_notices_a_change_in_its_closure(gpu, where):
    weight, power, gain = torch.ones(4, device=where), 1, np.ones(1)
    graph = await gpu.capture(lambda: (weight + 1) ** power * float(gain[0]))
    power = 2
    with pytest.raises(RuntimeError, match="power went from 1 to 2"):
        await graph()
    power, gain[0] = 1, 2
    with pytest.raises(RuntimeError, match="gain, which is in host memory, has changed"):
        await graph()
    gain[0] = 1
    assert (await answer(graph())).tolist() == [2] * 4
    weight = weight + 1
    with pytest.raises(RuntimeError, match="weight was replaced"):
        await graph()


@pytest.mark.parametrize("change", ["temperature", "2", "training", "_flag", "gained or lost"])
async def test_a_graph_notices_changes_wherever_a_service_keeps_things(gpu, where, change):
    settings, versions, flags, is_warm = {}, {1: nn.Identity()}, set(), threading.Event()

    @cache
    def get_model():
        return nn.BatchNorm1d(4).eval().to(where)

    def fn(x):
        y = versions[max(versions)](get_model()(x)) / settings.get("temperature", 1.0)
        return y + ("shift" in flags) + is_warm.is_set()

    x = torch.randn(8, 4, device=where)
    fn(x)
    graph = await gpu.capture(fn, x)
    settings["unrelated"] = get_model().note = 1
    torch.testing.assert_close(await answer(graph(x)), fn(x))
    {
        "temperature": partial(settings.update, temperature=2),
        "2": partial(versions.update, {2: nn.ReLU()}),
        "training": get_model().train,
        "_flag": is_warm.set,
        "gained or lost": partial(flags.add, "shift"),
    }[change]()
    with pytest.raises(RuntimeError, match=f"{change}.*capture it again"):
        await graph(x)


def training(model, optimizer, x):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
@pytest.mark.parametrize("kind", ["SGD", "Adam"])
async def test_a_captured_training_step_trains_as_the_plain_one_does(gpu, where, kind):
    options = {"momentum": 0.9} if kind == "SGD" else {"fused": True, "capturable": True}
    models = [Model().to(where)]
    models.append(copy.deepcopy(models[0]))
    optimizers = [getattr(torch.optim, kind)(each.parameters(), 0.01, **options) for each in models]
    ours, plain = (partial(training, *pair) for pair in zip(models, optimizers, strict=True))
    batches = torch.randn(4, 8, 4, device=where)
    with pytest.raises(asyncuda.CudaError, match=r"first call makes .*state.*take one step"):
        await gpu.capture(ours, batches[0])
    assert not optimizers[0].state and models[0].layers[0].weight.grad is None
    ours(batches[0]), plain(batches[0])
    graph = await gpu.capture(ours, batches[0])
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
    for x in batches[1:]:
        torch.testing.assert_close(await answer(graph(x)), plain(x))
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
    torch.testing.assert_close(*(each.layers[2].weight.grad for each in models))
    optimizers[0].param_groups[0]["lr"] = 0.5
    with pytest.raises(RuntimeError, match=r"\['lr'\] went from 0.01 to 0.5"):
        await graph(batches[0])


class Recurrent:
    def __init__(self, where):
        self.h, self.calls, self.past = torch.zeros(4, device=where), 0, []

    def rebinds(self, x):
        self.h = self.h + x
        return self.h

    def counts(self, x):
        self.calls += 1
        return x + 0

    def grows(self, x):
        self.past.append(x + 0)
        return x + 0

    def shows(self, x):
        self.last = x * 2
        self.past.append("called")
        return self.h.add_(x) + 0


@pytest.mark.parametrize(
    ("method", "name"), [("rebinds", ".h"), ("counts", ".calls"), ("grows", ".past")]
)
async def test_state_that_a_graph_cannot_carry_is_refused_by_name(gpu, where, method, name):
    cell = Recurrent(where)
    h = cell.h
    with pytest.raises(asyncuda.CudaError, match=f"{name}.* at every call"):
        await gpu.capture(getattr(cell, method), torch.ones(4))
    assert cell.h is h and not (h.any() or cell.calls or cell.past)
    await until_empty(gpu)


async def test_state_in_place_and_what_a_call_leaves_behind_are_as_when_eager(gpu, where):
    cell = Recurrent(where)
    graph, left = await gpu.capture(cell.shows, torch.zeros(4), copies=2), []
    assert not hasattr(cell, "last")
    for number in (1, 2, 3):
        assert (await answer(graph(torch.ones(4) * number)))[0] == number * (number + 1) / 2
        left.append(cell.last)
    assert [each[0] for each in left] == [2, 4, 6]


@pytest.mark.parametrize("kind", ["ours", "tensor", "strided", "host"])
async def test_an_argument_that_is_changed_in_place_is_changed_for_the_caller(gpu, where, kind):
    with torch.inference_mode():
        graph = await gpu.capture(lambda x: x.mul_(2) + 1, np.zeros(4, "f4"), convert=to_torch)
    x = {
        "ours": await gpu.upload(np.ones(4, "f4")),
        "tensor": torch.ones(4, device=where),
        "strided": (await gpu.upload(np.ones(8, "f4")))[::2],
        "host": np.ones(4, "f4"),
    }[kind]
    results = [(await answer(op))[0] for op in (graph(x), graph(x))]
    assert results == ([3, 3] if kind == "host" else [3, 5])
    assert_same(x if kind == "host" else await gpu.download(x) / 4, np.ones(4, "f4"))


async def test_no_number_and_no_draw_is_frozen(gpu, where):
    async def total():
        graph = await gpu.capture(lambda x: float(x.sum()), torch.zeros(4))
        return await graph(torch.ones(4))

    with pytest.raises((asyncuda.CudaError, ValueError), match="cannot wait|only arrays"):
        await total()
    dice = np.random.default_rng(0)
    for fn in (nn.Dropout(), lambda x: x * random.random(), lambda x: x + dice.random()):
        with pytest.raises(asyncuda.CudaError, match="draws random numbers"):
            await gpu.capture(fn, torch.ones(256))
    assert torch.rand(4, device=where).isfinite().all()


async def test_a_transformers_model_is_called_as_usual(gpu, where):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}
    model = transformers.BertModel(transformers.BertConfig(**sizes)).eval().to(where)
    ids = torch.randint(99, (2, 2, 8), device=where)
    first = {"input_ids": ids[0], "attention_mask": torch.ones_like(ids[0])}
    second = {"input_ids": ids[1], "attention_mask": (ids[1] > 20).long()}
    with torch.inference_mode():
        graph = await gpu.capture(model, kwargs=first)
    result = await graph(**second)
    torch.testing.assert_close(to_torch(result.pooler_output), model(**second).pooler_output)
    with pytest.raises(ValueError, match=r"kwargs\['attention_mask'\] is missing"):
        graph(input_ids=ids[0])


@pytest.mark.filterwarnings("ignore")
async def test_scripted_and_weight_normed_models_are_captured(gpu, where):
    x = torch.randn(8, 4, device=where)
    scripted = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(where))
    for model in (scripted, nn.utils.weight_norm(nn.Linear(4, 4, device=where))):
        state = copy.deepcopy(model.state_dict())
        with torch.no_grad():
            graph = await gpu.capture(model, x)
            torch.testing.assert_close(model.state_dict(), state)
            next(model.parameters()).mul_(2)
        torch.testing.assert_close(await answer(graph(x)), model(x))
    with torch.no_grad():
        graph = await gpu.capture(scripted, x)
    scripted.eval()
    with pytest.raises(RuntimeError, match="training went from True to False"):
        await graph(x)


async def test_an_older_pytorch_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with pytest.raises(RuntimeError, match=r"PyTorch 2\.6 or later, not 2\.5\.1"):
        await gpu.capture(torch.neg, torch.ones(1))


async def test_an_object_that_holds_its_own_graph_is_collected(gpu, where):
    cell = Recurrent(where)
    cell.fast = await gpu.capture(cell.shows, torch.zeros(4))
    await cell.fast(torch.ones(4))
    alive = weakref.ref(cell)
    del cell
    await gpu.wait()
    gc.collect()
    assert alive() is None
