"""Sixteen clients of a PyTorch model, each sending one input at a time."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

import asyncuda

from ..context import Context
from ..peers import Array
from ..results import Figure, Row
from ..timing import OURS, lateness_during, percentile

Serve = Callable[[Array], Awaitable[Array]]
_CLIENTS, _ROUNDS, _SECONDS = 16, 3, 0.5
_ONE_THREAD, _GRAPHS = "PyTorch, one thread", "PyTorch, four graphs, polled"


@dataclass
class _Served:
    rate: float
    cores: float
    late_ms: float


@cache
def models() -> dict[str, tuple[Callable[[Any], Any], list[Array]]]:
    """Each with an input for every client."""
    import torchvision
    from transformers import BertConfig, BertModel

    random = np.random.default_rng(0)
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    bert = BertModel(BertConfig(**sizes)).eval().cuda()
    images = random.random((_CLIENTS, 1, 3, 224, 224), np.float32)
    tokens = random.integers(1000, 30_000, (_CLIENTS, 1, 128))
    return {
        "ResNet-50": (torchvision.models.resnet50().eval().cuda(), list(images)),
        "6-layer BERT": (lambda ids: bert(ids).pooler_output, list(tokens)),
    }


async def _compare(
    row: Row, case: str, servers: dict[str, Serve], inputs: list[Array]
) -> dict[str, _Served]:
    expected = [await servers[_ONE_THREAD](each) for each in inputs]
    calls = 0

    async def client(serve: Serve, number: int, until: float) -> None:
        nonlocal calls
        answer = await serve(inputs[number])
        calls += 1
        while time.perf_counter() < until:
            answer = await serve(inputs[number])
            calls += 1
        if np.abs(answer - expected[number]).max() > 2e-3 * np.abs(expected[number]).max():
            raise AssertionError(f"client {number} got a wrong answer")

    async def crowd(serve: Serve, seconds: float) -> tuple[float, float]:
        nonlocal calls
        calls, cpu, start = 0, time.process_time(), time.perf_counter()
        await asyncio.gather(*(client(serve, at, start + seconds) for at in range(_CLIENTS)))
        wall = time.perf_counter() - start
        samples.append((calls / wall, (time.process_time() - cpu) / wall))
        return samples[-1]

    all_samples: dict[str, list[tuple[float, float]]] = {who: [] for who in servers}
    lateness: dict[str, list[float]] = {who: [] for who in servers}
    for number in range(_ROUNDS + 1):
        for who, serve in servers.items():
            samples = all_samples[who] if number else []  # The first round only warms up.
            late = await lateness_during(crowd(serve, _SECONDS if number else 0.1))
            lateness[who] += late if number else []
    served = {}
    for who, samples in all_samples.items():
        rate, cores = map(statistics.median, zip(*samples, strict=True))
        served[who] = _Served(rate, cores, percentile(lateness[who], 0.99))
        row.figures.append(Figure(case, who, rate, "calls/s", cores))
        row.figures.append(Figure(f"{case}, loop late at p99", who, served[who].late_ms, "ms"))
    row.at_most(f"{case}, ms that the loop is late at p99", served[OURS].late_ms, 2)
    return served


def _calling(torch: Any, fn: Callable[[Any], Any]) -> Callable[..., Any]:
    def call(a: Array) -> Any:
        with torch.inference_mode():
            return fn(torch.from_numpy(a).cuda()).cpu().numpy()

    return call


def _on_one_thread(torch: Any, fn: Callable[[Any], Any], thread: ThreadPoolExecutor) -> Serve:
    return partial(asyncio.get_running_loop().run_in_executor, thread, _calling(torch, fn))


async def model(bench: Context) -> Row:
    if not bench.torch:
        return Row("Models through `gpu.run`: left out, since it needs PyTorch and a GPU")
    row, gpu, torch = Row("16 clients, batch 1, through `gpu.run`"), bench.gpu, bench.torch.torch

    async def ours(fn: Callable[[Any], Any], a: Array) -> Any:
        x = await gpu.upload(a)
        with torch.inference_mode():
            run = gpu.run(fn, x, convert=asyncuda.to_torch)
        return await gpu.download(await run)

    with ThreadPoolExecutor(1) as thread:
        for name, (fn, inputs) in models().items():
            servers: dict[str, Serve] = {
                OURS: partial(ours, fn),
                _ONE_THREAD: _on_one_thread(torch, fn, thread),
                "PyTorch, to_thread": partial(asyncio.to_thread, _calling(torch, fn)),
            }
            served = await _compare(row, name, servers, inputs)
            ratio = served[OURS].rate / served[_ONE_THREAD].rate
            row.at_least(f"{name}, times PyTorch on one thread", ratio, 0.9)

    cycles, waits, side = bench.torch.cycles_in(0.001), [], torch.cuda.Stream()

    async def long_call() -> None:
        await gpu.run(torch.cuda._sleep, 200 * cycles)

    for _ in range(5):
        other = asyncio.create_task(long_call())
        await asyncio.sleep(0.02)
        start = time.perf_counter()
        await gpu.run(torch.cuda._sleep, cycles, stream=side)
        waits.append((time.perf_counter() - start) * 1e3)
        await other
    row.figures.append(
        Figure("a 1 ms call with `stream=` beside a 200 ms one", OURS, max(waits), "ms")
    )
    row.at_most("ms for a 1 ms call with `stream=` beside a 200 ms one, at worst", max(waits), 5)
    return row


def _graphs_by_hand(torch: Any, fn: Callable[[Any], Any], example: Array) -> Serve:
    """Each graph holds its copies from and to pinned memory too, so a call is a single launch."""
    free: asyncio.Queue[tuple[Any, ...]] = asyncio.Queue()
    for _ in range(4):
        stream, recording = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        staged = torch.from_numpy(example).pin_memory()
        with torch.inference_mode(), torch.cuda.stream(stream):
            result = [fn(staged.cuda()).cpu() for _ in range(3)][-1].pin_memory()
            with torch.cuda.graph(recording, stream=stream):
                result.copy_(fn(staged.to("cuda", non_blocking=True)), non_blocking=True)
        free.put_nowait((stream, recording, staged.numpy(), result.numpy(), torch.cuda.Event()))
    default = torch.cuda.current_stream()

    async def serve(a: Array) -> Any:
        stream, recording, staged, result, event = parts = await free.get()
        staged[...] = a
        torch.cuda.set_stream(stream)
        recording.replay()
        event.record(stream)
        torch.cuda.set_stream(default)
        while not event.query():
            await asyncio.sleep(0)
        answer = result.copy()
        free.put_nowait(parts)
        return answer

    return serve


async def graph(bench: Context) -> Row:
    if not bench.torch:
        return Row("Models through `gpu.capture`: left out, since it needs PyTorch and a GPU")
    row, gpu = Row("16 clients, batch 1, through `gpu.capture` with four copies"), bench.gpu
    torch = bench.torch.torch

    async def ours(fast: asyncuda.Graph, a: Array) -> Any:
        return await gpu.download(await fast(a))

    with ThreadPoolExecutor(1) as thread:
        for name, (fn, inputs) in models().items():
            with torch.inference_mode():
                fast = await gpu.capture(fn, inputs[0], copies=4, convert=asyncuda.to_torch)
                in_turn = await gpu.capture(fn, inputs[0], convert=asyncuda.to_torch)
            servers: dict[str, Serve] = {
                OURS: partial(ours, fast),
                f"{OURS}, one copy": partial(ours, in_turn),
                _GRAPHS: _graphs_by_hand(torch, fn, inputs[0]),
                _ONE_THREAD: _on_one_thread(torch, fn, thread),
            }
            served = await _compare(row, name, servers, inputs)
            for who, target in ((_GRAPHS, 0.85), (_ONE_THREAD, 10)):
                row.at_least(f"{name}, times {who}", served[OURS].rate / served[who].rate, target)
    return row
