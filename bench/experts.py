"""PyTorch tuned by hand for one job: reused pinned buffers, and bare driver calls to poll."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from .peers import Array
from .timing import Contestant

RING, REUSED = "PyTorch, pinned ring", "PyTorch, reused buffers, polled"
_SLOTS, _SLOT_BYTES = 8, 4 << 20
_STREAMS = 3
_DONE = driver.CUresult.CUDA_SUCCESS


class Ring:
    """Uploads by filling a ring of 8 x 4 MiB with PyTorch's threads, ahead of the link."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        slots = torch.empty((_SLOTS, _SLOT_BYTES // 4), pin_memory=True)
        self._slots = itertools.cycle([(slot, torch.cuda.Event()) for slot in slots])

    def start(self, a: Array, x: Any) -> None:
        """Both are contiguous."""
        torch = self._torch
        flat = torch.from_numpy(a.reshape(-1).view("f4")), x.view(-1).view(torch.float32)
        for source, target in zip(*(each.split(_SLOT_BYTES // 4) for each in flat), strict=True):
            slot, crossed = next(self._slots)
            crossed.synchronize()
            target.copy_(slot[: len(source)].copy_(source), non_blocking=True)
            crossed.record()

    def upload(self, a: Array) -> Any:
        x = self._torch.empty_like(self._torch.from_numpy(a), device="cuda")
        self.start(a, x)
        self._torch.cuda.current_stream().synchronize()
        return x


def pipeline(torch: Any, batches: list[Array], cycles: int) -> Callable[[], Array]:
    """Each batch up, through a kernel of that length, and down. It gives the last result."""
    ring, cuda, like = Ring(torch), torch.cuda, torch.from_numpy(batches[0])
    sets = [(cuda.Stream(), like.cuda(), like.pin_memory()) for _ in range(_STREAMS)]

    def run() -> Array:
        for batch, (stream, x, result) in zip(batches, itertools.cycle(sets)):
            stream.synchronize()
            with cuda.stream(stream):
                ring.start(batch, x)
                cuda._sleep(cycles)
                result.copy_(x, non_blocking=True)
        cuda.synchronize()
        last: Array = result.numpy()
        return last

    return run


def _small_trip(torch: Any, a: Array) -> tuple[Callable[[], None], Array]:
    """What queues the trip on the current stream, and where its result lands."""
    up, down = (torch.from_numpy(a).pin_memory() for _ in range(2))
    x, staged = up.cuda(), up.numpy()

    def start() -> None:
        staged[:] = a
        x.copy_(up, non_blocking=True)
        down.copy_(x.add_(x), non_blocking=True)

    return start, down.numpy()


def lone_trip(torch: Any, a: Array) -> Contestant:
    start, result = _small_trip(torch, a)
    stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)

    async def trip() -> Array:
        start()
        while driver.cuStreamQuery(stream)[0] != _DONE:
            await asyncio.sleep(0)
        return result.copy()

    return trip


def trips_with_one_poller(torch: Any, a: Array, count: int) -> list[Contestant]:
    """They share a stream, which saves switching it, so the events end in order."""
    stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    waiting: list[tuple[Any, asyncio.Future[None]]] = []
    loop = asyncio.get_running_loop()

    def poll() -> None:
        while waiting and driver.cuEventQuery(waiting[0][0])[0] == _DONE:
            waiting.pop(0)[1].set_result(None)
        if waiting:
            loop.call_soon(poll)

    def make() -> Contestant:
        start, result = _small_trip(torch, a)
        _, event = driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)

        async def trip() -> Array:
            start()
            driver.cuEventRecord(event, stream)
            if not waiting:
                loop.call_soon(poll)
            waiting.append((event, done := loop.create_future()))
            await done
            return result.copy()

        return trip

    return [make() for _ in range(count)]
