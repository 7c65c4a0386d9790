"""Copies whose sources and results are PyTorch's tensors."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import asyncuda
from asyncuda import to_torch

from ..context import Context, KiB, noise
from ..results import Figure, Row
from ..timing import OURS, Contestant, race

_LEFT_OUT = "left out, since it needs PyTorch and a GPU"


async def batch(bench: Context) -> Row:
    if not bench.torch:
        return Row(f"Many small arrays, as tensors: {_LEFT_OUT}")
    row, gpu = Row("A dict of 1,000 arrays of 4 KiB, up, as tensors"), bench.gpu
    torch, data = bench.torch.torch, noise(4000 * KiB).reshape(-1, KiB)
    arrays = {f"array {n}": each.copy() for n, each in enumerate(data)}
    like = [torch.from_numpy(each) for each in arrays.values()]
    staged = torch.empty(data.size).pin_memory()

    async def one_by_one() -> Any:
        moved = {
            key: torch.from_numpy(a).to("cuda", non_blocking=True) for key, a in arrays.items()
        }
        torch.cuda.synchronize()
        return moved

    async def concatenated() -> Any:
        np.concatenate(list(arrays.values()), out=staged.numpy())
        parts = torch._utils._unflatten_dense_tensors(staged.to("cuda", non_blocking=True), like)
        torch.cuda.synchronize()
        return dict(zip(arrays, parts, strict=True))

    async def check(_: str, moved: dict[str, Any]) -> None:
        await bench.check(data, OURS, torch.stack(list(moved.values())).cpu().numpy())

    contestants: dict[str, Contestant] = {
        OURS: partial(gpu.upload, arrays, convert=to_torch),
        "PyTorch, one by one": one_by_one,
        "PyTorch, concatenated": concatenated,
    }
    timings = await race(contestants, check)
    timings.report(row, "1,000 arrays", "ms", lambda seconds: seconds * 1e3)
    row.at_most("time over the concatenating peer's", 1 / (timings.speedup() or 1), 1.25)
    return row


async def state(bench: Context) -> Row:
    if not bench.torch:
        return Row(f"A model's state: {_LEFT_OUT}")
    import torchvision

    row = Row("The loop's time for each tensor of ResNet-50's `state_dict`, in the call and after")
    gpu, torch = bench.gpu, bench.torch.torch
    live = torchvision.models.resnet50().cuda().state_dict()
    host = await gpu.download(live, convert=to_torch)
    calls: dict[str, Callable[[], asyncuda.Op[Any]]] = {
        "down": partial(gpu.download, live),
        "up with out=": partial(gpu.upload, host, out=live),
        "copied on the device": partial(gpu.copy, live),
    }
    for case, call in calls.items():
        samples = []
        for _ in range(15):
            start = time.perf_counter()
            op = call()
            in_call = time.perf_counter() - start
            time.sleep(0.03)  # So that only the loop's own work is timed.
            start = time.perf_counter()
            await op
            samples.append((in_call + time.perf_counter() - start) / len(live) * 1e6)
            del op
        row.figures.append(Figure(case, OURS, statistics.median(samples), "µs"))
        if "copied" not in case:
            row.at_most(
                f"{case}, µs a tensor", statistics.median(samples), 15 if case == "down" else 20
            )
    if not all(torch.equal(live[key].cpu(), host[key]) for key in live):
        raise AssertionError("the state changed on its way")
    return row
