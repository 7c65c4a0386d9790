"""A DataLoader under a training step, through both faces."""

import math
import multiprocessing
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import asyncuda
from asyncuda import to_torch

from ..context import Context
from ..results import Figure, Row
from ..timing import OURS, Contestant

_STEP, _BATCH_SHAPE = 0.025, (128, 3, 224, 224)


class _Batches:
    """Each item is a whole batch, made in shared memory as the default collate function does."""

    def __len__(self) -> int:
        return 48

    def __getitem__(self, number: int) -> Any:
        import torch

        storage = torch.UntypedStorage._new_shared(4 * math.prod(_BATCH_SHAPE))
        return torch.empty(0).set_(storage).view(_BATCH_SHAPE).fill_(number)


class _Slow:
    """A source with no workers, which takes 15 ms to refill its one buffer."""

    def __init__(self, torch: Any) -> None:
        self._batch = torch.empty(_BATCH_SHAPE)

    def __iter__(self) -> Iterator[Any]:
        for number in range(32):
            time.sleep(0.015)
            self._batch[-1, -1] = number
            yield self._batch


def _loader(torch: Any, **options: bool) -> Any:
    # Forking this process, with all that the other rows have pinned, takes seconds for each worker.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", __name__])
    return torch.utils.data.DataLoader(
        _Batches(), batch_size=None, num_workers=10, multiprocessing_context=context, **options
    )


async def loader(bench: Context) -> Row:
    if not bench.torch:
        return Row("A DataLoader under a training step: left out, since it needs PyTorch and a GPU")
    row = Row("A DataLoader's 77 MB batches under a 25 ms step that never awaits")
    torch, cycles = bench.torch.torch, bench.torch.cycles_in(_STEP)
    ends: list[tuple[float, float]] = []

    def step(images: Any) -> None:
        torch.cuda._sleep(cycles)
        if images[-1, -1, -1, -1].item() != len(ends):
            raise AssertionError(f"batch {len(ends)} is wrong")
        ends.append((time.perf_counter(), time.process_time()))

    async def awaited(source: Callable[[Any], Any]) -> None:
        async with bench.gpu.prefetch(source(torch), convert=to_torch) as batches:
            async for images in batches:
                step(images)

    async def blocked(source: Callable[[Any], Any]) -> None:
        with asyncuda.open_blocking(bench.gpu.ordinal) as gpu:
            for images in gpu.prefetch(source(torch), convert=to_torch):
                step(images)

    async def plain(**options: bool) -> None:
        for images in _loader(torch, **options):
            step(images.to("cuda", non_blocking=True))

    contestants: list[tuple[str, str, Contestant, float]] = [
        ("15 ms a batch, with no workers", OURS, partial(awaited, _Slow), 1.15),
        ("15 ms a batch, with no workers", f"{OURS}, blocking", partial(blocked, _Slow), 1.15),
        ("a batch", OURS, partial(awaited, _loader), 1.25),
        ("a batch", f"{OURS}, blocking", partial(blocked, _loader), 1.25),
        ("a batch", "PyTorch, pin_memory", partial(plain, pin_memory=True), 0),
        ("a batch", "PyTorch", plain, 0),
    ]
    for case, who, run, target in contestants:
        ends.clear()
        await run()
        (start, cpu), (stop, last_cpu) = ends[11], ends[-2]  # The workers start and stop outside.
        seconds, cores = (stop - start) / (len(ends) - 13), (last_cpu - cpu) / (stop - start)
        row.figures.append(Figure(case, who, seconds * 1e3, "ms", cores))
        if who.startswith(OURS):
            face = "awaited" if who == OURS else "blocking"
            row.at_most(f"{case}, {face}, time over the step's", seconds / _STEP, target)
    return row
