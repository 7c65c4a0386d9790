"""The batchers that `gpu.batcher` is measured against."""

import asyncio
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from .peers import Array

Request = tuple[Array, "asyncio.Future[Array]"]


@dataclass
class Served:
    """A model whose samples are one array each. Ragged ones are padded with 0."""

    fn: Callable[[Any], Any]
    samples: list[Array]
    max_batch: int
    lengths: tuple[int, ...] | None = None

    def shapes(self) -> list[tuple[int, ...]]:
        sizes = [1 << power for power in reversed(range(self.max_batch.bit_length()))]
        rests = (
            [(each,) for each in self.lengths[::-1]] if self.lengths else [self.samples[0].shape]
        )
        return [(size, *rest) for size in sizes for rest in rests]

    def fill(self, batch: Array, samples: list[Array]) -> None:
        if self.lengths is None:
            np.concatenate(samples, out=batch[: len(samples)].reshape(-1, *batch.shape[2:]))
            return
        batch[: len(samples)] = 0
        for row, sample in zip(batch, samples, strict=False):
            row[: len(sample)] = sample

    def eagerly(self, torch: Any, samples: list[Array]) -> list[Array]:
        longest = max(samples, key=len)
        batch = np.empty((len(samples), *longest.shape), longest.dtype)
        self.fill(batch, samples)
        with torch.inference_mode():
            return list(self.fn(torch.from_numpy(batch).cuda()).cpu().numpy())


class Usual:
    """It takes whatever has come, and calls the model on a thread."""

    def __init__(self, torch: Any, model: Served, thread: ThreadPoolExecutor) -> None:
        self._torch, self._model, self._thread = torch, model, thread
        self._queue: deque[Request] = deque()
        self._task: asyncio.Task[None] | None = None

    def __call__(self, sample: Array) -> "asyncio.Future[Array]":
        future: asyncio.Future[Array] = asyncio.get_running_loop().create_future()
        self._queue.append((sample, future))
        self._task = self._task or asyncio.create_task(self._serve())
        return future

    async def _serve(self) -> None:
        loop, queue, model = asyncio.get_running_loop(), self._queue, self._model
        while queue:
            taken = [queue.popleft() for _ in range(min(len(queue), model.max_batch))]
            samples = [sample for sample, _ in taken]
            answers = await loop.run_in_executor(self._thread, model.eagerly, self._torch, samples)
            for (_, future), answer in zip(taken, answers, strict=True):
                future.set_result(answer)
            await asyncio.sleep(0)
        self._task = None


class Graphs:
    """Two for each shape, with their copies from and to pinned memory inside, in one pool."""

    def __init__(self, torch: Any, model: Served) -> None:
        self.model, self.events = model, [torch.cuda.Event(), torch.cuda.Event()]
        self.by_shape: dict[tuple[int, ...], list[tuple[Any, Array, Array]]] = {}
        pool = torch.cuda.graph_pool_handle()
        for shape in model.shapes():
            for _ in range(2):
                staged = torch.from_numpy(np.ones(shape, model.samples[0].dtype)).pin_memory()
                graph = torch.cuda.CUDAGraph()
                with torch.inference_mode():
                    result = model.fn(staged.cuda()).cpu().pin_memory()
                    with torch.cuda.graph(graph, pool):
                        result.copy_(
                            model.fn(staged.to("cuda", non_blocking=True)), non_blocking=True
                        )
                self.by_shape.setdefault(shape, []).append((graph, staged.numpy(), result.numpy()))


class Expert:
    """Two batches in flight on one stream, polled, from one queue or from one for each length."""

    def __init__(self, graphs: Graphs, *, by_length: bool) -> None:
        self._graphs, self._model = graphs, graphs.model
        self._lengths = graphs.model.lengths if by_length else None
        self._queues = [deque[Request]() for _ in self._lengths or [0]]
        self._new_future = asyncio.get_running_loop().create_future
        self._task: asyncio.Task[None] | None = None
        self._next = 0

    def __call__(self, sample: Array) -> "asyncio.Future[Array]":
        future: asyncio.Future[Array] = self._new_future()
        self._queues[bisect_left(self._lengths, len(sample)) if self._lengths else 0].append(
            (sample, future)
        )
        self._task = self._task or asyncio.create_task(self._serve())
        return future

    async def _serve(self) -> None:
        flying: deque[tuple[Any, Array, list[Request]]] = deque()
        most, free = self._model.max_batch, 0
        while flying or any(self._queues):
            if flying and flying[0][0].query():
                _, result, taken = flying.popleft()
                for (_, future), answer in zip(taken, result[: len(taken)].copy(), strict=True):
                    future.set_result(answer)
                await asyncio.sleep(0)  # Those who were just answered may join the next batch.
            while len(flying) < 2 and (queue := self._choose(most if flying else 1)):
                flying.append(
                    self._launch([queue.popleft() for _ in range(min(len(queue), most))], free)
                )
                free ^= 1
            await asyncio.sleep(0)
        self._task = None

    def _choose(self, fewest: int) -> deque[Request] | None:
        """The queues take turns. With several, a second batch need not be full."""
        for _ in self._queues:
            self._next = (self._next + 1) % len(self._queues)
            if len(self._queues[self._next]) >= (1 if self._lengths else fewest):
                return self._queues[self._next]
        return None

    def _launch(self, taken: list[Request], which: int) -> tuple[Any, Array, list[Request]]:
        model, samples = self._model, [sample for sample, _ in taken]
        rest = samples[0].shape
        if model.lengths:
            rest = (model.lengths[bisect_left(model.lengths, max(map(len, samples)))],)
        graph, staged, result = self._graphs.by_shape[1 << (len(taken) - 1).bit_length(), *rest][
            which
        ]
        model.fill(staged, samples)
        graph.replay()
        self._graphs.events[which].record()
        return self._graphs.events[which], result, taken
