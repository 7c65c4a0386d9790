"""PyTorch and CuPy as users write them: blocking the loop, through a thread, or polled."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from numpy.typing import NDArray

from .timing import Contestant, blocking

Array = NDArray[Any]


@dataclass
class Started:
    finish: Callable[[], Any]  # Blocks, and gives the result.
    ready: Callable[[], bool]


# One way to do a job. It returns the result if it blocks, and Started if it does not.
Method = Callable[[], Any]


@dataclass
class Methods:
    blocking: dict[str, Method]
    non_blocking: dict[str, Callable[[], Started]]

    def contestants(self) -> dict[str, Contestant]:
        found: dict[str, Contestant] = {}
        for who, method in self.blocking.items():
            found[f"{who}, blocking"] = blocking(method)
            found[f"{who}, to_thread"] = partial(asyncio.to_thread, method)
        for who, start in self.non_blocking.items():
            found[f"{who}, polled"] = partial(_poll, start)
            found[f"{who}, to_thread"] = partial(asyncio.to_thread, _finish, start)
        return found


def _finish(start: Callable[[], Started]) -> Any:
    return start().finish()


async def _poll(start: Callable[[], Started]) -> Any:
    started = start()
    while not started.ready():
        await asyncio.sleep(0)
    return started.finish()


def _after(event: Any, ready: Callable[[], bool], result: Callable[[], Any]) -> Started:
    def finish() -> Any:
        event.synchronize()
        return result()

    return Started(finish, ready)


class Peer(Protocol):
    name: str
    version: str

    def address(self, array: Any) -> int: ...
    def upload(self, a: Array) -> Methods: ...
    def download(self, a: Array, out: Array | None) -> Methods:
        """Of a device copy of `a`, into `out` or a new array."""

    def trip(self, a: Array, *, kernel: bool) -> Methods:
        """Up, optionally doubled by a kernel, and down into an array that the caller may keep."""


class Torch:
    name = "PyTorch"

    def __init__(self) -> None:
        import torch

        self.torch, self.version = torch, str(torch.__version__)
        torch.zeros(1, device="cuda")

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def started(self, result: Callable[[], Any]) -> Started:
        event = self.torch.cuda.Event()
        event.record()
        return _after(event, event.query, result)

    def cycles_in(self, seconds: float) -> int:
        """The argument that makes `torch.cuda._sleep` last that long."""
        cuda = self.torch.cuda
        cuda._sleep(50_000_000)
        cuda.synchronize()
        start = time.perf_counter()
        cuda._sleep(50_000_000)
        cuda.synchronize()
        return int(50_000_000 * seconds / (time.perf_counter() - start))

    def upload(self, a: Array) -> Methods:
        def through_pinned() -> Started:
            x = self.torch.from_numpy(a).pin_memory().to("cuda", non_blocking=True)
            return self.started(lambda: x)

        return Methods(
            {"PyTorch": lambda: self.torch.from_numpy(a).cuda()}, {"PyTorch pinned": through_pinned}
        )

    def download(self, a: Array, out: Array | None) -> Methods:
        x = self.torch.from_numpy(a).cuda()

        def deliver(host: Any) -> Any:
            return (host if out is None else self.torch.from_numpy(out).copy_(host)).numpy()

        def through_pinned() -> Started:
            host = x.to("cpu", non_blocking=True)
            return self.started(lambda: deliver(host))

        return Methods(
            {"PyTorch": lambda: deliver(x.cpu() if out is None else x)},
            {"PyTorch pinned": through_pinned},
        )

    def trip(self, a: Array, *, kernel: bool) -> Methods:
        source = self.torch.from_numpy(a)
        x = source.cuda()

        def plain() -> Any:
            x.copy_(source)
            return (x.mul_(2) if kernel else x).cpu().numpy()

        def through_pinned() -> Started:
            x.copy_(source.pin_memory(), non_blocking=True)
            return self.started((x.mul_(2) if kernel else x).to("cpu", non_blocking=True).numpy)

        return Methods({"PyTorch": plain}, {"PyTorch pinned": through_pinned})


class CuPy:
    name = "CuPy"

    def __init__(self) -> None:
        import cupy
        import cupyx

        self.cupy, self.cupyx, self.version = cupy, cupyx, str(cupy.__version__)
        cupy.zeros(1)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def started(self, result: Callable[[], Any]) -> Started:
        event = self.cupy.cuda.Event(disable_timing=True)
        event.record()
        return _after(event, lambda: bool(event.done), result)

    def upload(self, a: Array) -> Methods:
        def through_pinned() -> Started:
            x = self.cupy.asarray(a)  # It stages through its own pinned pool.
            return self.started(lambda: x)

        return Methods({}, {"CuPy": through_pinned})

    def download(self, a: Array, out: Array | None) -> Methods:
        x = self.cupy.asarray(a)

        def through_pinned() -> Started:
            host = x.get(out=self.cupyx.empty_like_pinned(a), blocking=False)
            return self.started(lambda: host)

        pinned = {"CuPy pinned": through_pinned} if out is None else {}
        return Methods({"CuPy": lambda: x.get(out=out)}, dict(pinned))

    def trip(self, a: Array, *, kernel: bool) -> Methods:
        x = self.cupy.asarray(a)

        def up() -> Any:
            x.set(a)
            return self.cupy.multiply(x, 2, out=x) if kernel else x

        def through_pinned() -> Started:
            host = up().get(out=self.cupyx.empty_like_pinned(a), blocking=False)
            return self.started(lambda: host)

        return Methods({"CuPy": lambda: up().get()}, {"CuPy pinned": through_pinned})


def installed_peers() -> list[Peer]:
    peers: list[Peer] = []
    for peer in (Torch, CuPy):
        try:
            peers.append(peer())
        except (ImportError, RuntimeError, AssertionError) as error:
            print(f"{peer.name} is left out: {error}")
    return peers
