"""Python's own state, which a graph would freeze: it is noticed, or refused."""

import argparse
import asyncio
import configparser
import contextvars
import gc
import glob
import itertools
import json
import logging
import multiprocessing
import os
import random
import time
import warnings
from collections import deque
from contextlib import ExitStack, closing
from datetime import datetime
from functools import cached_property, partial
from logging.handlers import RotatingFileHandler
from types import MappingProxyType

import numpy as np
import pytest
from support import Gate

import asyncuda

torch = pytest.importorskip("torch")
nn = torch.nn
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
pytestmark = pytest.mark.anyio


@pytest.fixture
def x(gpu):
    return torch.ones(2, device="cpu" if gpu.simulated else "cuda")


def changes(x):
    """By what the error says: a function, and a change after which its answer is another."""
    bias, steering, options, active = {0: 1.0}, {}, {"min": 0}, {"a"}
    table, window, config = [1.0] * 999, deque([1.0, 1.0], 2), argparse.Namespace(min=0)
    extras = nn.ParameterDict({"a": x.clone()})
    weight = nn.Parameter(x.clone())
    weight.gain = 1

    class Base(nn.Module):
        scale = 1

        def forward(self, x):
            return x * getattr(self, f"w{0}") * (self.mask if hasattr(self, "mask") else 1)

    class Model(Base):
        @classmethod
        def scaled(cls, x):
            return x * cls.scale

    model = Model()
    model.w0 = 1
    return {
        "bias has gained": (lambda x: x + sum(bias.values()), partial(bias.update, {1: 2.0})),
        "steering has gained": (
            lambda x: x + steering.get(0, 0),
            lambda: steering.update({0: x}),
        ),
        "options has gained": (lambda x: x.clamp(**options), partial(options.update, max=0)),
        "an item of active": (
            lambda x: x + ("a" in active),
            lambda: active.symmetric_difference_update("ab"),
        ),
        "an item of table": (lambda x: x * table[3], partial(table.__setitem__, 3, 2.0)),
        r"window\[1\] went": (lambda x: x * sum(window), partial(window.append, 5.0)),
        "config.min went": (lambda x: x.clamp(**vars(config)), partial(setattr, config, "min", 2)),
        "extras._parameters": (
            lambda x: x + sum(extras.values()),
            partial(extras.update, {"b": x}),
        ),
        "weight.gain went": (lambda x: x * weight.gain, partial(setattr, weight, "gain", 2)),
        "Model.scale went": (lambda x: Model.scaled(x), partial(setattr, Base, "scale", 2)),
        "w0 went": (model, partial(setattr, model, "w0", 2)),
        "_buffers has gained": (model, partial(model.register_buffer, "mask", x * 2)),
        "Base.forward was replaced": (model, partial(setattr, Base, "forward", lambda _, x: -x)),
    }


@pytest.mark.parametrize("name", changes(torch.ones(2)))
async def test_a_change_that_alters_the_answer_is_noticed(gpu, x, name):
    fn, change = changes(x)[name]
    graph, before = await gpu.capture(fn, x), fn(x).tolist()
    assert (await gpu.download(await graph(x))).tolist() == before
    change()
    assert fn(x).tolist() != before
    with pytest.raises(RuntimeError, match=f"{name}.*capture it again"):
        await graph(x)


def settings(monkeypatch, stack):
    """By what the error says: how a number is looked up, and how it is then changed."""
    pd, pydantic = pytest.importorskip("pandas"), pytest.importorskip("pydantic")

    class Options(pydantic.BaseModel, extra="allow"):
        pass

    options, parser, schedule = Options(gain=1), configparser.ConfigParser(), np.ones(5000)
    frame, series = pd.DataFrame({"gain": [1.0], "name": ["a"]}), pd.Series({"gain": 1.0})
    variable, shared = contextvars.ContextVar("gain", default=1), multiprocessing.Value("d", 1)
    frozen, lone = MappingProxyType(plain := {"gain": 1}), multiprocessing.RawValue("d", 1)
    prices, region, tables = {"eu": pd.DataFrame({"a": [1.0]})}, "eu", [np.ones(2000)]
    parser["model"], identity = {"gain": "1"}, nn.Identity()
    hook = partial(nn.modules.module.register_module_forward_hook, lambda *_: 2)
    return {
        "GAIN'] went": (
            lambda: int(os.getenv("GAIN", "1")),
            lambda: monkeypatch.setenv("GAIN", "2"),
        ),
        "variable went": (lambda: variable.get(), lambda: variable.set(2)),
        "item of PyTorch.*hooks": (lambda: identity(1), lambda: stack.enter_context(hook())),
        "item of frame": (lambda: frame.loc[0, "gain"], lambda: frame.update({"gain": [2.0]})),
        "item of series": (lambda: series["gain"], lambda: series.update({"gain": 2.0})),
        "parser.* went": (
            lambda: parser.getint("model", "gain"),
            lambda: parser.set("model", "gain", "2"),
        ),
        "options.* went": (lambda: options.gain, lambda: setattr(options, "gain", 2)),
        r"item of prices.'eu": (
            lambda: prices[region].loc[0, "a"],
            lambda: prices["eu"].update({"a": [2.0]}),
        ),
        r"tables\[0], which": (lambda: tables[0][3], lambda: tables[0].put(3, 2)),
        "schedule, which": (lambda: schedule[4000], lambda: schedule.put(4000, 2)),
        "item of shared": (lambda: shared.value, lambda: setattr(shared, "value", 2)),
        "item of lone": (lambda: lone.value, lambda: setattr(lone, "value", 2)),
        "frozen.* went": (lambda: frozen["gain"], lambda: plain.update(gain=2)),
    }


async def test_a_setting_that_a_library_looks_up_is_noticed(gpu, x, monkeypatch):
    with ExitStack() as stack:
        for name, (look_up, change) in settings(monkeypatch, stack).items():
            graph = await gpu.capture(lambda x, look_up=look_up: x * float(look_up()), x)
            assert (await gpu.download(await graph(x))).tolist() == [1, 1]
            change()
            assert look_up() == 2
            with pytest.raises(RuntimeError, match=f"{name}.*capture it again"):
                await graph(x)


def test_a_context_variable_counts_as_each_caller_has_it(device):
    gain, depth = contextvars.ContextVar("gain", default=2), contextvars.ContextVar("depth")

    def fn(x):
        depth.set(1)
        return x * gain.get()

    def call(value):
        gain.set(value)
        return blocking.download(graph(np.ones(2, "f4")).result()).result().tolist()

    with asyncuda.open_blocking(device) as blocking:
        graph = blocking.capture(fn, np.ones(2, "f4"), convert=asyncuda.to_torch)
        with pytest.raises(RuntimeError, match="gain went from 2 to 3"):
            contextvars.Context().run(call, 3)
        assert contextvars.Context().run(call, 2) == [2, 2]


async def test_a_cache_may_gain_other_entries_and_a_log_may_turn_over(gpu, x):
    tables, log = {}, deque([0], 1)

    def fn(x):
        if len(x) not in tables:
            tables[len(x)] = torch.rand(1).item() * 0 + torch.ones_like(x)
        log.append(log[0] + 1)
        return x + tables[len(x)]

    graph = await gpu.capture(fn, x)
    fn(x[:1])
    assert (await gpu.download(await graph(x))).tolist() == [2, 2]


@pytest.mark.parametrize("source", ["random", "numpy.random", "generator", "rand"])
async def test_a_draw_is_refused_although_the_trials_agree(gpu, x, source):
    dice = np.random.default_rng(0)
    fn = {
        "random": lambda x: x * (random.uniform(0, 1) < 2),
        "numpy.random": lambda x: x * bool(np.random.rand() < 2),
        "generator": lambda x: x * bool(dice.uniform() < 2),
        "rand": lambda x: x * bool(torch.rand(1) < 2),
    }[source]
    with pytest.raises(asyncuda.CudaError, match="draws random numbers from .*pass them in"):
        await gpu.capture(fn, x)


def lookups(folder):
    """What the error says, and a look-up whose answer would be another at a later call."""
    text, array, start = folder / "gain.json", folder / "gain.npy", time.monotonic() - 1e6
    text.write_text("1")
    np.save(array, 1.0)
    steps = itertools.count(10**6)
    return [
        ("another number at every call", lambda: time.monotonic() - start),
        ("another number at every call", lambda: 1 / next(steps)),
        ("reads the clock", lambda: int(time.time())),
        (r"clock, at .*state.py:\d+", lambda: datetime.now().hour * 60 + datetime.now().minute),
        ("reads the clock", lambda: int(time.strftime("%H"))),
        ("reads the clock", lambda: time.localtime().tm_wday),
        ("reads the clock", lambda: time.time() > 0),
        ("uses a file", lambda: json.loads(text.read_text())),
        ("uses a file", lambda: float(np.load(array))),
        (r"uses a file.*state.py:\d+", lambda: os.path.exists(text)),
        ("uses a file", lambda: len(glob.glob(f"{folder}/*"))),
    ]


async def test_the_clock_a_file_or_a_hidden_counter_is_refused(gpu, x, tmp_path):
    for message, look_up in lookups(tmp_path):
        with pytest.raises(asyncuda.CudaError, match=message):
            await gpu.capture(lambda x, look_up=look_up: x * look_up(), x)
    with pytest.raises(asyncuda.CudaError, match="(?s)reads the clock.*capture=False"):
        await gpu.batcher(lambda x: x - int(time.time()), torch.ones(2))


async def test_a_model_may_time_itself_log_to_a_file_and_load_lazily(gpu, x, tmp_path):
    np.save(tmp_path / "gain.npy", 2.0)
    log, loaded = logging.Logger("model"), {}
    log.addHandler(handler := RotatingFileHandler(tmp_path / "log", maxBytes=999, backupCount=1))
    handler.format = lambda record: f"{datetime.now()} {record.getMessage()}"

    def fn(x):
        start = time.time()
        if not loaded:
            loaded["gain"] = float(np.load(tmp_path / "gain.npy"))
            return x + x
        y = x * loaded["gain"] + x.new_full((), float("nan")).nan_to_num()
        for _ in range(2):
            log.info("It has taken %f seconds.", time.time() - start)
        return y

    with closing(handler):
        graph = await gpu.capture(fn, x)
        assert (await gpu.download(await graph(x))).tolist() == [2, 2]


async def test_state_that_is_rebound_or_logged_is_refused_and_left_as_it_was(gpu, x):
    average, losses = torch.zeros_like(x), deque(maxlen=9)

    def averaging(x):
        average.data = 0.9 * average.data + 0.1 * x

    with pytest.raises(asyncuda.CudaError, match=r"gives average other memory.*copy_"):
        await gpu.capture(averaging, x)
    with pytest.raises(asyncuda.CudaError, match=r"new array in losses\[1\] at every call"):
        await gpu.capture(lambda x: losses.append(x.sum()), x)
    assert average.tolist() == [0, 0] and not losses


async def test_a_gradient_that_was_dropped_under_a_graph_is_explained(gpu, x):
    weight = nn.Parameter(x.clone())
    weight.grad = torch.zeros_like(x)
    graph = await gpu.capture(lambda x: (weight * x).sum().backward(), x)
    weight.grad = None
    with pytest.raises(RuntimeError, match=r"weight\.grad was replaced.*set_to_none=False"):
        await graph(x)


async def test_a_function_may_go_through_the_activations_that_it_leaves(gpu, x):
    seen = {}

    def fn(x):
        seen["first"], seen["second"] = x + 1, x + 2
        return sum(seen.values())

    graph = await gpu.capture(fn, x)
    for _ in range(2):
        assert (await gpu.download(await graph(x))).tolist() == [5, 5]


async def test_a_models_caches_logs_and_idle_draws_do_not_stop_its_batcher(gpu):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.masks, self.scales, self.t0 = [{}, {}], {}, 0
            self.times, self.sizes = deque([0.0] * 999, 999), deque([2, 2], 2)

        def forward(self, x):
            rows = len(x)
            self.times.append(time.perf_counter())
            self.sizes.append(rows)
            if random.random() < 0.5 and self.training:
                return x
            for layer in range(2 if rows < 4 else 0):
                if rows not in self.masks[layer]:
                    self.masks[layer][rows] = x.new_ones(rows, 1)
            return x.t().t() * self.scales.setdefault(rows, 2.0)

    model = Model().eval()
    async with gpu.batcher(model, torch.tensor([1.0, 3.0]), max_batch=4) as serve:
        model.t0 = 1
        answers = await asyncio.gather(*(serve(torch.ones(2)) for _ in range(7)))
    assert [each.tolist() for each in answers] == [[2, 2]] * 7


@pytest.mark.parametrize("trains", [False, True])
async def test_a_capture_never_asks_for_the_gradients_of_a_model_beside_its_own(gpu, x, trains):
    """Another task may be dropping them, and PyTorch crashes on a read at that moment."""

    class Weight(nn.Parameter):
        @property
        def grad(self):
            reads.append(self)
            return super().grad

    reads, agent = [], nn.ParameterDict({"actor": x.clone(), "learner": Weight(x.clone())})
    agent["actor"].grad = torch.zeros_like(x)

    def fn(x):
        with torch.no_grad():
            target = agent["learner"] * x
        loss = (agent["actor"] * target).sum()
        return loss.backward() if trains else loss

    graph = await gpu.capture(fn, x)
    await graph(x)
    assert not reads and agent["actor"].grad.tolist() == [trains] * 2


@pytest.mark.parametrize("through", ["a call", "a checkpoint"])
async def test_a_capture_leaves_the_gradients_of_a_scripted_model_as_they_were(gpu, x, through):
    model = nn.Linear(2, 1, bias=False).to(x.device)
    model.weight.grad = torch.zeros_like(model.weight)
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(model)
    checkpointed = partial(checkpoint, scripted, use_reentrant=True, preserve_rng_state=False)
    forward = scripted if through == "a call" else checkpointed
    graph = await gpu.capture(lambda x: forward(x.clone().requires_grad_()).sum().backward(), x)
    assert model.weight.grad.tolist() == [[0, 0]]
    await graph(x)
    assert model.weight.grad.tolist() == [[1, 1]]


async def test_a_capture_computes_no_property_that_the_function_leaves_alone(gpu, x):
    class Service:
        gain = 2

        @cached_property
        def database(self):
            raise ConnectionError

        def forward(self, x):
            return x * self.gain

    graph = await gpu.capture(Service().forward, x)
    assert (await gpu.download(await graph(x))).tolist() == [2, 2]


async def test_what_lies_unread_beside_a_model_may_change_during_a_capture_and_after(gpu, x):
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.actions, self.rewards = torch.zeros_like(x), np.zeros(2048)
            self.values, self.critic = np.zeros(2048), nn.BatchNorm1d(2).to(x.device)

        def forward(self, x):
            rewards = x.max(-1).values
            return {"actions": rewards}

    steps, request = multiprocessing.Value("i", 0), contextvars.ContextVar("request")
    run, gate = {"agent": Agent(), "losses": np.zeros(9999), "steps": steps, "id": request}, Gate()

    def work():
        run["agent"].critic(torch.stack([x, x]))
        run["agent"].values[0] = run["losses"][0] = steps.value = steps.value + 1
        run["agent"].rewards[0] = run["agent"].actions[0] = steps.value
        request.set(steps.value)

    capturing = asyncio.create_task(gpu.capture(lambda x: gate.wait() or run["agent"](x), x))
    await gate.until_reached()
    work()
    gate.open()
    graph = await capturing
    assert run["agent"].actions.tolist() == [1, 0]
    work()
    assert await gpu.download(await graph(x)) == {"actions": 1}
    assert run["agent"].critic.num_batches_tracked == steps.value == 2


async def test_a_pass_from_an_edge_leaves_the_gradients_as_they_were(gpu, x):
    weight = nn.Parameter(x.clone())
    weight.grad = torch.zeros_like(x)

    def step(x):
        torch.autograd.backward([torch.autograd.graph.get_gradient_edge(weight * x)], [x])

    await gpu.capture(step, x)
    assert weight.grad.tolist() == [0, 0]


async def test_gradients_that_only_a_first_step_would_use_are_kept(gpu, x):
    weight = nn.Parameter(x.clone())
    weight.grad, optimizer = x * 5, torch.optim.SGD([weight], lr=1)

    def step(x):
        (weight * x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with pytest.raises(asyncuda.CudaError, match=r"only its first call sets .*\.grad"):
        await gpu.capture(step, x)
    assert weight.grad.tolist() == [5, 5] and weight.tolist() == [1, 1]


@pytest.mark.parametrize("kind", ["dict", "deque", "attributes"])
async def test_a_container_may_grow_while_a_capture_looks_through_it(gpu, x, kind):
    """A collection can let another thread in at any allocation. Here it does the work itself."""
    sessions, log, owner = {}, deque(), argparse.Namespace()
    holder = vars(owner) if kind == "attributes" else sessions

    def grow(*_):
        if len(log) + len(holder) < 15_000:
            log.append(0) if kind == "deque" else holder.update({f"s{len(holder)}": 0})

    for _ in range(5000):
        grow()
    model = nn.Linear(2, 2).to(x.device)
    state = {"model": model, "sessions": sessions, "log": log, "owner": owner}
    gc.callbacks.append(grow)
    try:
        graph = await gpu.capture(lambda x: state["model"](x), x)
    finally:
        gc.callbacks.remove(grow)
    assert np.allclose(await gpu.download(await graph(x)), model(x).tolist())
