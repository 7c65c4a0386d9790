"""What every row is given."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import asyncuda

from .link import Link
from .peers import Array, Methods, Peer, Torch
from .timing import LINK, OURS, Contestant

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

MAPPED = "a kernel on mapped memory"
SOURCE = r"""
__global__ void twice(float* x, long n) {
    for (long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
        x[i] *= 2;
}
__global__ void spin(double seconds, float* touched) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < seconds * 1e9);
    if (touched && threadIdx.x == 0 && blockIdx.x == 0) *touched += 1;
}
// Rows of 2^shift words. With no positions, they are taken in order.
__global__ void gather(uint4* dst, const uint4* src, const long* dst_rows, const long* src_rows,
                       long words, long shift) {
#pragma unroll 4
    for (long i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x) {
        long row = i >> shift, within = i - (row << shift);
        dst[dst_rows ? (dst_rows[row] << shift) + within : i] =
            src[src_rows ? (src_rows[row] << shift) + within : i];
    }
}
"""


def _twice_twin(x: Array, n: int) -> None:
    x *= 2


def _spin_twin(seconds: float, touched: Array | None) -> None:
    time.sleep(seconds)
    if touched is not None:
        touched.flat[0] += 1


@dataclass
class Context:
    gpu: asyncuda.Device
    link: Link | None  # None on the simulator, where there are no peers either.
    peers: list[Peer]
    twice: asyncuda.Kernel
    spin: asyncuda.Kernel
    gather: asyncuda.Kernel  # Only for peers.

    @classmethod
    async def make(cls, gpu: asyncuda.Device, link: Link | None, peers: list[Peer]) -> "Context":
        twice = await gpu.kernel(SOURCE, "twice", cpu=_twice_twin)
        spin = await gpu.kernel(SOURCE, "spin", cpu=_spin_twin)
        return cls(gpu, link, peers, twice, spin, await gpu.kernel(SOURCE, "gather"))

    @property
    def torch(self) -> Torch | None:
        return next((peer for peer in self.peers if isinstance(peer, Torch)), None)

    @property
    def cores(self) -> int:
        return len(os.sched_getaffinity(0))

    @property
    def full_grid(self) -> int:
        """The blocks of 1,024 threads that the GPU runs at once."""
        return 2 * self.link.multiprocessors if self.link else 1

    def scaled(self, amount: int) -> int:
        """A size or a count: tiny on the simulator, where a run only shows that the row works."""
        return max(2, amount // 1024) if self.gpu.simulated else amount

    def open_another(self, **limits: int) -> Any:
        return asyncuda.open("sim" if self.gpu.simulated else self.gpu.ordinal, **limits)

    def bare(self, up: bool, nbytes: int) -> dict[str, Contestant]:
        return {LINK: partial(self.link.copy, up, nbytes)} if self.link else {}

    def rivals(self, job: Callable[[Peer], Methods]) -> dict[str, Contestant]:
        return {who: run for peer in self.peers for who, run in job(peer).contestants().items()}

    async def check(self, expected: Array, who: str, result: Any) -> None:
        """All of our bytes, and evenly spread samples of a peer's."""
        if result is None and not who.startswith(OURS):  # A bare driver call.
            return
        if isinstance(result, asyncuda.DeviceArray):
            result = await self.gpu.download(result)
        if who.startswith(OURS):
            same = np.array_equal(result, expected)
        elif isinstance(result, np.ndarray):
            same = np.array_equal(result[::1021], expected[::1021])
        else:
            assert self.link
            address = next(peer for peer in self.peers if who.startswith(peer.name)).address(result)
            raw = expected.view(np.uint8)
            starts = np.linspace(0, raw.size - 256, 64, dtype=int).tolist()
            same = all(
                np.array_equal(self.link.read(address + at, 256), raw[at : at + 256])
                for at in starts
            )
        if not same:
            raise AssertionError(f"{who} delivered the wrong bytes")

    async def check_all(self, expected: Array, who: str, result: Any) -> None:
        """For a result that may be a tensor of any layout."""
        if who != LINK:
            await self.check(
                expected, OURS, result.cpu().numpy() if hasattr(result, "cpu") else result
            )

    def finished(self, tensor: Any) -> Any:
        """Wait for PyTorch's stream, as an operation's result does."""
        assert self.torch
        self.torch.torch.cuda.current_stream().synchronize()
        return tensor


def noise(nbytes: int) -> Array:
    """Random float32 values. The period is prime, so that a misplaced chunk shows."""
    period = np.random.default_rng(0).random(min(nbytes // 4, 1_000_003), np.float32)
    a = np.empty(nbytes // 4, np.float32)
    for start in range(0, a.size, period.size):
        a[start : start + period.size] = period[: a.size - start]
    return a


def size_name(nbytes: int) -> str:
    unit, name = next(
        each for each in ((GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")) if nbytes >= each[0]
    )
    return f"{nbytes / unit:g} {name}"
