"""The small calls that a PyTorch program makes most, each awaited before the next."""

import asyncio
import statistics
import time
from functools import partial
from typing import Any

import numpy as np

from asyncuda import to_torch

from ..context import Context, GiB, KiB, noise
from ..results import Figure, Row
from ..timing import LINK, OURS, Contestant, blocking, race

_LEFT_OUT = "left out, since it needs PyTorch and a GPU"
_BLOCKING = "PyTorch, blocking"


def _on_host(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_host(each) for key, each in value.items()}
    return value.cpu().numpy() if hasattr(value, "cpu") else value


async def _against(
    row: Row, case: str, ours: Contestant, peer: tuple[str, Contestant], target: float
) -> None:
    expected = _on_host(await peer[1]())

    async def check(_: str, result: Any) -> None:
        np.testing.assert_equal(_on_host(result), expected)

    timings = await race({OURS: ours, peer[0]: peer[1]}, check)
    timings.report(row, case, "µs", lambda seconds: seconds * 1e6)
    row.at_most(f"{case}, time over the peer's", 1 / (timings.speedup() or 1), target)


async def tensor(bench: Context) -> Row:
    if not bench.torch:
        return Row(f"A small trip through a tensor: {_LEFT_OUT}")
    row, gpu, torch = Row("A tensor of 4 KiB"), bench.gpu, bench.torch.torch
    a = noise(4 * KiB)
    x = torch.from_numpy(a).cuda()

    async def ours() -> Any:
        return await gpu.download((await gpu.upload(a, convert=to_torch)).add_(1))

    trip = blocking(lambda: torch.from_numpy(a).cuda().add_(1).cpu().numpy())
    await _against(row, "up, `add_` and down", ours, (_BLOCKING, trip), 1.75)
    await _against(
        row, "down", partial(gpu.download, x), (_BLOCKING, blocking(lambda: x.cpu().numpy())), 2
    )
    return row


def _tokens() -> dict[str, Any]:
    return {key: np.arange(64) + at for at, key in enumerate(("ids", "mask", "types"))}


async def tokens(bench: Context) -> Row:
    if not bench.torch:
        return Row(f"Small structures, as tensors: {_LEFT_OUT}")
    row, gpu, torch = Row("Small structures up, as tensors"), bench.gpu, bench.torch.torch
    arrays, samples = _tokens(), [{"x": noise(4 * KiB) + n, "label": n} for n in range(8)]
    plain = blocking(lambda: {key: torch.from_numpy(a).cuda() for key, a in arrays.items()})
    ours = partial(gpu.upload, arrays, convert=to_torch)
    await _against(row, "three arrays of 512 B", ours, (_BLOCKING, plain), 1.25)
    collate = torch.utils.data.default_collate
    collated = blocking(lambda: {key: each.cuda() for key, each in collate(samples).items()})
    ours = partial(gpu.stack, samples, convert=to_torch)
    await _against(row, "a stack of eight dicts", ours, ("`default_collate`", collated), 1.5)
    return row


async def replay(bench: Context) -> Row:
    if not bench.torch:
        return Row(f"A small graph: {_LEFT_OUT}")
    row, gpu, torch = (
        Row("A dict of three arrays into a graph, and its result down"),
        bench.gpu,
        bench.torch.torch,
    )
    arrays = _tokens()

    def fn(batch: dict[str, Any]) -> Any:
        return batch["ids"] * batch["mask"] + batch["types"]

    async def ours() -> Any:
        return await gpu.download(await graph(arrays))

    graph = await gpu.capture(fn, arrays, convert=to_torch)
    eager = blocking(
        lambda: fn({key: torch.from_numpy(a).cuda() for key, a in arrays.items()}).cpu().numpy()
    )
    await _against(row, "back to back", ours, ("PyTorch, eager and blocking", eager), 1)
    return row


async def run(bench: Context) -> Row:
    row, gpu = Row("A short function through `gpu.run`"), bench.gpu
    await _against(
        row, "empty", partial(gpu.run, int), ("to_thread", partial(asyncio.to_thread, int)), 1
    )
    if not bench.torch:
        return row
    torch, a = bench.torch.torch, noise(KiB)[None]
    model = (
        torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3)))
        .cuda()
        .requires_grad_(False)
    )

    async def ours() -> Any:
        return await gpu.download(await gpu.run(model, await gpu.upload(a, convert=to_torch)))

    plain = partial(asyncio.to_thread, lambda: model(torch.from_numpy(a).cuda()).cpu().numpy())
    await _against(row, "up, three layers and down", ours, ("to_thread", plain), 1.6)
    return row


async def notice(bench: Context) -> Row:
    if not bench.torch:
        return Row(f"Noticing a kernel's end: {_LEFT_OUT}")
    row, gpu, torch = (
        Row("The same work again and again, beside polling"),
        bench.gpu,
        bench.torch.torch,
    )
    event = torch.cuda.Event()

    async def polled(graph: Any) -> None:
        graph.replay()
        event.record()
        while not event.query():
            await asyncio.sleep(0)

    async def no_check(*_: object) -> None:
        pass

    for ms in (0.5, 1, 3, 10):
        sleep, by_hand = (
            partial(torch.cuda._sleep, bench.torch.cycles_in(ms / 1e3)),
            torch.cuda.CUDAGraph(),
        )
        with torch.cuda.graph(by_hand):
            sleep()
        timings = await race(
            {OURS: await gpu.capture(sleep), "polled": partial(polled, by_hand)}, no_check, rounds=5
        )
        timings.report(row, f"{ms} ms", "µs", lambda seconds: seconds * 1e6)
        allowed = 1.03 * timings["polled"].seconds + 25e-6
        row.at_most(
            f"{ms} ms, time over polling's plus 3% and 25 µs", timings[OURS].seconds / allowed, 1
        )
        if ms >= 1:
            row.at_most(f"{ms} ms, cores", timings[OURS].cores, 0.5)
    return row


async def checkpoint(bench: Context) -> Row:
    if not (bench.torch and bench.link):
        return Row(f"A checkpoint under training: {_LEFT_OUT}")
    row, gpu, torch = (
        Row("2 GiB of live state down, under a step that changes it"),
        bench.gpu,
        bench.torch.torch,
    )
    state = [torch.zeros(8 << 20, device="cuda") for _ in range(64)]
    pinned = [torch.empty(8 << 20).pin_memory() for _ in state]

    async def plain() -> Any:
        return pinned

    def start_plain() -> Any:
        for host, each in zip(pinned, state, strict=True):
            host.copy_(each, non_blocking=True)
        return plain()

    held, took = dict[str, float](), dict[str, float]()
    for who, begin in (
        (OURS, partial(gpu.download, state)),
        ("PyTorch, into pinned memory", start_plain),
    ):
        samples = []
        for _ in range(5):
            value, start = state[0][0].item(), time.perf_counter()
            op = begin()
            torch._foreach_add_(state, 1)
            torch.cuda.current_stream().synchronize()
            stepped = time.perf_counter() - start
            saved = await op
            samples.append((stepped, time.perf_counter() - start))
            if any(each[-1] != value for each in saved):
                raise AssertionError(f"{who} saved a torn state")
            del op, saved
            await asyncio.sleep(0.01)
        held[who], took[who] = map(statistics.median, zip(*samples, strict=True))
        row.figures.append(Figure("until the next step is over", who, held[who] * 1e3, "ms"))
        row.figures.append(Figure("the download", who, 2 * GiB / took[who] / 1e9, "GB/s"))
    await bench.link.copy(False, GiB)
    start = time.perf_counter()
    await bench.link.copy(False, GiB)
    bare = 2 * (time.perf_counter() - start)
    row.figures.append(Figure("the download", LINK, 2 * GiB / bare / 1e9, "GB/s"))
    row.at_least("share of the link", bare / took[OURS], 0.85)
    row.at_most("training held up, over the peer's", held.pop(OURS) / max(held.values()), 0.1)
    return row
