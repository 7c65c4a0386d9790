"""Clients who each send one sample at a time, served in batches."""

import asyncio
import importlib.util
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import asyncuda

from ..batchers import Expert, Graphs, Served, Usual
from ..context import Context, MiB
from ..peers import Array
from ..results import Figure, Row
from ..timing import OURS, lateness_during, percentile

Serve = Callable[[Array], Awaitable[Array]]
_CLIENTS, _ROUNDS, _SECONDS = (1, 16, 256), 3, 0.15
_TARGETS = {"policy": (0.6, 0.8, 1), "encoder": (0.85, 0.9, 1), "ResNet-50": (0.9, 0.9, 1)}


class _Measured(NamedTuple):
    rate: float
    p50: float
    p99: float
    cores: float
    late: float


def _models(torch: Any) -> dict[str, Served]:
    import torchvision
    from transformers import BertConfig, BertModel

    nn, random = torch.nn, np.random.default_rng(0)
    layers = nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 16)
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    bert = BertModel(BertConfig(**sizes)).eval().cuda().half()
    resnet = (
        torchvision.models.resnet50().eval().cuda().half().to(memory_format=torch.channels_last)
    )
    lengths = np.clip(random.lognormal(3.3, 0.7, 997), 8, 128).astype(int)
    return {
        "policy": Served(
            nn.Sequential(*layers).cuda(), list(random.random((997, 256), np.float32)), 64
        ),
        "encoder": Served(
            lambda ids: bert(ids, attention_mask=ids != 0).pooler_output,
            [random.integers(1000, 30_000, (length,)) for length in lengths],
            64,
            (32, 64, 128),
        ),
        "ResNet-50": Served(
            lambda images: resnet(images.permute(0, 3, 1, 2).half() / 255),
            list(random.integers(0, 256, (257, 224, 224, 3), np.uint8)),
            64,
        ),
    }


def _ours(gpu: asyncuda.Device, model: Served, **options: Any) -> Any:
    ragged: Any = {"lengths": model.lengths, "pad": 0} if model.lengths else {}
    options = {"max_batch": model.max_batch, "convert": asyncuda.to_torch, **ragged, **options}
    return gpu.batcher(model.fn, model.samples[0], **options)


async def _closed_loop(
    serve: Serve, samples: list[Array], clients: int, seconds: float
) -> _Measured:
    waits: list[float] = []
    start = wall = cpu = 0.0

    async def client(number: int) -> None:
        before = time.perf_counter()
        while before < start + seconds:
            await serve(samples[number % len(samples)])
            now = time.perf_counter()
            waits.append(now - before)
            before, number = now, number + clients

    async def crowd() -> None:
        nonlocal start, wall, cpu
        cpu, start = time.process_time(), time.perf_counter()
        await asyncio.gather(*map(client, range(clients)))
        wall, cpu = time.perf_counter() - start, time.process_time() - cpu

    late = percentile(await lateness_during(crowd()), 0.99)
    return _Measured(
        len(waits) / wall, percentile(waits, 0.5), percentile(waits, 0.99), cpu / wall, late
    )


async def _open_loop(
    serve: Serve, samples: list[Array], rate: float, seconds: float
) -> tuple[float, float]:
    """Requests come at random. Returns the answers a second, and p99 from when each was due."""
    due = np.cumsum(np.random.default_rng(0).exponential(1 / rate, int(rate * seconds))).tolist()
    waits, tasks, start = list[float](), set[asyncio.Task[None]](), time.perf_counter()

    async def wait(answer: Awaitable[Array], at: float) -> None:
        await answer
        waits.append(time.perf_counter() - start - at)

    for number, at in enumerate(due):
        while time.perf_counter() - start < at:
            await asyncio.sleep(0)
        if number % 32 == 0:
            await asyncio.sleep(0)
        with suppress(asyncuda.QueueFullError):
            tasks.add(task := asyncio.create_task(wait(serve(samples[number % len(samples)]), at)))
            task.add_done_callback(tasks.discard)
    await asyncio.gather(*tasks)
    return len(waits) / (time.perf_counter() - start), percentile(waits, 0.99)


async def _compare(row: Row, name: str, model: Served, servers: dict[str, Serve]) -> float:
    """Returns the expert's capacity."""
    expected = [await servers["usual"](each) for each in model.samples[:5]]
    for who, serve in servers.items():
        await _closed_loop(serve, model.samples, 256, 0.03)
        answers = await asyncio.gather(*map(serve, model.samples[:5]))
        if np.abs(np.subtract(answers, expected)).max() > 0.02 * np.abs(expected).max():
            raise AssertionError(f"{who} gave a wrong answer")
    for clients, target in zip(_CLIENTS, _TARGETS[name], strict=True):
        rounds: dict[str, list[_Measured]] = {who: [] for who in servers}
        for _ in range(_ROUNDS):
            for who, serve in servers.items():
                rounds[who].append(await _closed_loop(serve, model.samples, clients, _SECONDS))
        found = {who: _Measured(*np.median(each, axis=0).tolist()) for who, each in rounds.items()}
        experts = [found.pop(who) for who in servers if who.startswith("expert")]
        ours, expert = found[OURS], found.setdefault("expert", max(experts))
        case = f"{name}, {clients} at once"
        for who, each in found.items():
            row.figures.append(Figure(case, who, each.rate, "calls/s", each.cores))
        for label, field in (("p50", 1), ("p99", 2)):
            row.figures += [
                Figure(f"{case}, {label}", who, found[who][field] * 1e3, "ms")
                for who in (OURS, "expert")
            ]
        if clients == _CLIENTS[-1]:
            row.figures += [
                Figure(f"{case}, the loop's lateness", who, found[who].late, "ms")
                for who in (OURS, "expert")
            ]
        row.at_least(f"{case}, times the expert", ours.rate / expert.rate, target)
        row.at_most(f"{case}, p99 over the expert's", ours.p99 / expert.p99, 1.5)
        row.at_most(f"{case}, ms that the loop is late at p99", ours.late, 2)
    return expert.rate


async def _at_random(
    row: Row, name: str, model: Served, servers: dict[str, Serve], capacity: float
) -> None:
    p99s = {
        who: (await _open_loop(serve, model.samples, capacity / 2, 0.5))[1] * 1e3
        for who, serve in servers.items()
        if who.startswith((OURS, "expert"))
    }
    case, ours = f"{name}, at half of capacity", p99s.pop(OURS)
    row.figures += (
        Figure(f"{case}, p99", OURS, ours, "ms"),
        Figure(f"{case}, p99", "expert", min(p99s.values()), "ms"),
    )
    row.at_most(f"{case}, p99 over the expert's", ours / min(p99s.values()), 1.25)


async def _overloaded(row: Row, name: str, model: Served, serve: Serve) -> None:
    def resident() -> float:
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / MiB

    capacity = (await _closed_loop(serve, model.samples, 256, _SECONDS)).rate
    await _open_loop(serve, model.samples, 2 * capacity, 0.3)
    before = resident()
    rate, _ = await _open_loop(serve, model.samples, 2 * capacity, 0.7)
    row.figures.append(Figure(f"{name}, at twice its capacity", OURS, rate, "calls/s"))
    row.at_least(f"{name}, at twice its capacity, the share of that served", rate / capacity, 0.9)
    row.at_most(f"{name}, at twice its capacity, MiB of growth", resident() - before, 64)


async def _memory(row: Row, gpu: asyncuda.Device, torch: Any, model: Served) -> None:
    def in_use() -> int:
        torch.cuda.empty_cache()
        return int(torch.cuda.memory_reserved() + gpu.statistics().device_in_use)

    before, graphs, used = in_use(), [], []
    for shape in sorted(model.shapes(), key=np.prod, reverse=True)[:12]:
        with torch.no_grad():
            graphs.append(
                await gpu.capture(model.fn, np.ones(shape, np.int64), convert=asyncuda.to_torch)
            )
        used.append(in_use() - before)
    row.figures.append(Figure("twelve shapes of the encoder", OURS, used[-1] / MiB, "MiB"))
    row.at_most("their memory over the largest's alone", used[-1] / used[0], 1.25)


async def serve(bench: Context) -> Row:
    if not bench.torch:
        return Row("Models through `gpu.batcher`: left out, since it needs PyTorch and a GPU")
    row, torch = Row("Host arrays in and out, through `gpu.batcher`"), bench.torch.torch
    models = _models(torch)
    await _memory(row, bench.gpu, torch, models["encoder"])
    for name, model in models.items():
        with ThreadPoolExecutor(1) as thread:
            async with _ours(bench.gpu, model, max_queue=512) as ours:
                graphs = Graphs(torch, model)
                servers: dict[str, Serve] = {OURS: ours, "usual": Usual(torch, model, thread)}
                servers["expert"] = Expert(graphs, by_length=False)
                if model.lengths:
                    servers["expert, by length"] = Expert(graphs, by_length=True)
                if importlib.util.find_spec("batched"):
                    dynamically = importlib.import_module("batched").aio.dynamically
                    eagerly = partial(model.eagerly, torch)
                    servers["batched"] = dynamically(batch_size=model.max_batch, timeout_ms=0.5)(
                        lambda samples, eagerly=eagerly: eagerly(samples)
                    )
                capacity = await _compare(row, name, model, servers)
                await _at_random(row, name, model, servers, capacity)
                await _overloaded(row, name, model, ours)
    return row
