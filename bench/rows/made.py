"""Arrays that are made on the host just before they go up."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ..context import Context, MiB, noise
from ..peers import Array
from ..results import Row
from ..timing import OURS, Contestant, race

_USUAL, _STAGED = "PyTorch, to_thread", f"{OURS}, without pinned_numpy"


async def made(bench: Context) -> Row:
    row, gpu = Row("Make 64 MiB with NumPy under `gpu.pinned_numpy`, and upload it"), bench.gpu
    a = noise(bench.scaled(64 * MiB))
    samples = np.split(a.copy(), 64)

    async def staged(make: Callable[[], Array]) -> Any:
        return await gpu.upload(make())

    async def ours(make: Callable[[], Array]) -> Any:
        with gpu.pinned_numpy():
            return await staged(make)

    async def usual(torch: Any, make: Callable[[], Array]) -> Any:
        return await asyncio.to_thread(torch.from_numpy(make()).cuda)

    with TemporaryDirectory() as folder:
        np.save(path := Path(folder, "a.npy"), a)
        makers: dict[str, Callable[[], Array]] = {
            "np.stack": lambda: np.stack(samples).reshape(-1),
            "np.load": partial(np.load, path),
            "arithmetic": lambda: a * 1,
        }
        for case, make in makers.items():
            contestants: dict[str, Contestant] = {
                OURS: partial(ours, make),
                _STAGED: partial(staged, make),
            }
            if bench.torch:
                contestants[_USUAL] = partial(usual, bench.torch.torch, make)
            timings = await race(contestants, partial(bench.check, a), rounds=7)
            timings.report(row, case, "ms", lambda seconds: seconds * 1e3)
            if speedup := timings.speedup():
                cpu = timings[OURS].cpu_seconds / timings[_USUAL].cpu_seconds
                row.at_least(f"{case}, times the usual code", speedup, 1.7)
                row.at_most(f"{case}, CPU time over the usual code's", cpu, 0.5)
    return row
