"""PyTorch tuned by hand for one job: reused pinned buffers, and bare driver calls to poll."""

import asyncio
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from .peers import Array
from .timing import Contestant

RING, REUSED = "PyTorch, pinned ring", "PyTorch, reused buffers, polled"
_SLOTS, _SLOT_ITEMS = 8, 1 << 20
_DONE = driver.CUresult.CUDA_SUCCESS


def ring_upload(torch: Any) -> Callable[[Array], Any]:
    """A blocking upload of float32, which fills a ring of 8 x 4 MiB a chunk ahead of the link."""
    slots = [(torch.empty(_SLOT_ITEMS).pin_memory(), torch.cuda.Event()) for _ in range(_SLOTS)]

    def upload(a: Array) -> Any:
        x = torch.empty(a.shape, device="cuda")
        pieces = zip(torch.from_numpy(a).split(_SLOT_ITEMS), x.split(_SLOT_ITEMS), strict=True)
        for number, (source, target) in enumerate(pieces):
            slot, crossed = slots[number % _SLOTS]
            crossed.synchronize()
            target.copy_(slot[: len(source)].copy_(source), non_blocking=True)
            crossed.record()
        crossed.synchronize()
        return x

    return upload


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
