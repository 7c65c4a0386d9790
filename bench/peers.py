"""PyTorch, CuPy and JAX, each as its experts would write it, used from asyncio in three ways."""

import asyncio
import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .timing import Contestant

Array = NDArray[Any]
_SETS = 3  # Of buffers, each with its stream.
_SPIN = r"""
extern "C" __global__ void spin(double seconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < seconds * 1e9);
}
"""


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
        finishing: dict[str, Method] = {
            who: partial(_finish, start) for who, start in self.non_blocking.items()
        }
        for who, method in {**self.blocking, **finishing}.items():
            found[f"{who}, blocking"] = partial(_block, method)
            found[f"{who}, to_thread"] = partial(asyncio.to_thread, method)
        for who, start in self.non_blocking.items():
            found[f"{who}, polled"] = partial(_poll, start)
        return found


def _finish(start: Callable[[], Started]) -> Any:
    return start().finish()


async def _block(method: Method) -> Any:
    return method()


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

    def pipeline(self, batches: list[Array], kernel_seconds: float) -> Contestant | None:
        """Each batch up, through a kernel of that length, and down. It gives the last result."""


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

    def pipeline(self, batches: list[Array], kernel_seconds: float) -> Contestant:
        torch, cuda = self.torch, self.torch.cuda
        like = torch.from_numpy(batches[0])
        sets = [
            (cuda.Stream(), like.pin_memory(), like.cuda(), like.pin_memory()) for _ in range(_SETS)
        ]
        cycles = self.cycles_in(kernel_seconds)

        def run() -> Any:
            for batch, (stream, staged, x, result) in zip(batches, itertools.cycle(sets)):
                stream.synchronize()
                staged.copy_(torch.from_numpy(batch))
                with cuda.stream(stream):
                    x.copy_(staged, non_blocking=True)
                    cuda._sleep(cycles)
                    result.copy_(x, non_blocking=True)
            cuda.synchronize()
            return result.numpy()

        return partial(_block, run)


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

    def pipeline(self, batches: list[Array], kernel_seconds: float) -> Contestant:
        cupy, pinned = self.cupy, partial(self.cupyx.empty_like_pinned, batches[0])
        spin = cupy.RawKernel(_SPIN, "spin")
        sets = [
            (cupy.cuda.Stream(non_blocking=True), pinned(), cupy.asarray(batches[0]), pinned())
            for _ in range(_SETS)
        ]

        def run() -> Any:
            for batch, (stream, staged, x, result) in zip(batches, itertools.cycle(sets)):
                stream.synchronize()
                np.copyto(staged, batch)
                with stream:
                    x.set(staged)
                    spin((1,), (1,), (np.float64(kernel_seconds),))
                    x.get(out=result, blocking=False)
            cupy.cuda.Device().synchronize()
            return result

        return partial(_block, run)


class Jax:
    name = "JAX"

    def __init__(self) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        self.jax, self.version = jax, str(jax.__version__)
        jax.devices("gpu")
        self._double = jax.jit(lambda x: x * 2)

    def address(self, array: Any) -> int:
        return int(array.unsafe_buffer_pointer())

    def upload(self, a: Array) -> Methods:
        def start() -> Started:
            x = self.jax.device_put(a)
            return Started(x.block_until_ready, x.is_ready)

        return Methods({}, {"JAX": start})

    def download(self, a: Array, out: Array | None) -> Methods:
        x = self.jax.device_put(a)
        # It cannot fill an existing array. It also caches an array's host copy, hence the copy().
        return Methods({"JAX": lambda: np.asarray(x.copy())} if out is None else {}, {})

    def trip(self, a: Array, *, kernel: bool) -> Methods:
        def start() -> Started:
            x = self._double(a) if kernel else self.jax.device_put(a)
            x.copy_to_host_async()
            return Started(lambda: np.asarray(x), x.is_ready)

        return Methods({}, {"JAX": start})

    def pipeline(self, batches: list[Array], kernel_seconds: float) -> None:
        """It has no streams or pinned buffers for a user to double-buffer with."""


def installed_peers() -> list[Peer]:
    peers: list[Peer] = []
    for peer in (Torch, CuPy, Jax):
        try:
            peers.append(peer())
        except (ImportError, RuntimeError, AssertionError) as error:
            print(f"{peer.name} is left out: {error}")
    return peers
