"""A loaded kernel, and the launches of it that an H100 would refuse."""

import math

from .._cuda.binaries import KernelInfo
from .._cuda.limits import LaunchLimits
from .._util import KiB, round_up
from . import status_codes
from .status_codes import require

LIMITS = LaunchLimits(
    grid=(2**31 - 1, 65535, 65535),
    block=(1024, 1024, 64),
    shared=227 * KiB,
    multiprocessors=132,
    shared_per_multiprocessor=228 * KiB,
    reserved_shared=KiB,
    shared_unit=128,
)
_DEFAULT_SHARED = 48 * KiB
_WARP, _MOST_THREADS, _LARGEST_CLUSTER = 32, 1024, 8
_BLOCKS_PER_SM, _WARPS_PER_SM = 32, 64
# An SM has four partitions, and all of a warp's registers lie in one.
_PARTITIONS, _REGISTERS_PER_PARTITION, _REGISTER_UNIT = 4, 16384, 256


class Function:
    def __init__(self, symbol: str, info: KernelInfo) -> None:
        self.symbol = symbol
        self.parameters = info.parameters
        self._info = info
        self._most_shared = _DEFAULT_SHARED - info.static_shared
        per_warp = round_up(max(info.registers, 1) * _WARP, _REGISTER_UNIT)
        self._warps = min(_REGISTERS_PER_PARTITION // per_warp * _PARTITIONS, _WARPS_PER_SM)
        self._most_threads = min(
            info.most_threads or _MOST_THREADS, _MOST_THREADS, self._warps * _WARP
        )

    def attribute(self, name: str) -> int:
        width, height, depth = self._info.cluster
        return {
            "MAX_THREADS_PER_BLOCK": self._most_threads,
            "SHARED_SIZE_BYTES": self._info.static_shared,
            "REQUIRED_CLUSTER_WIDTH": width,
            "REQUIRED_CLUSTER_HEIGHT": height,
            "REQUIRED_CLUSTER_DEPTH": depth,
        }[name]

    def allow_shared_memory(self, size: int) -> None:
        require(self._info.static_shared + size <= LIMITS.shared)
        self._most_shared = size

    def blocks_per_multiprocessor(self, threads: int, shared: int) -> int:
        require(threads > 0)
        return min(
            _BLOCKS_PER_SM,
            self._warps // math.ceil(threads / _WARP),
            LIMITS.blocks_that_fit(self._info.static_shared + shared),
        )

    def check_launch(self, shape: tuple[int, ...], cooperative: bool) -> None:
        *counts, shared = shape
        grid, threads, limits = counts[:3], math.prod(counts[3:]), LIMITS.grid + LIMITS.block
        require(all(1 <= count <= most for count, most in zip(counts, limits, strict=True)))
        require(threads <= self._most_threads and shared <= self._most_shared)
        cluster = [size or 1 for size in self._info.cluster]
        fits = not any(count % size for count, size in zip(grid, cluster, strict=True))
        require(fits and math.prod(cluster) <= _LARGEST_CLUSTER, status_codes.INVALID_CLUSTER_SIZE)
        if cooperative:
            resident = LIMITS.multiprocessors * self.blocks_per_multiprocessor(threads, shared)
            require(math.prod(grid) <= resident, status_codes.COOPERATIVE_LAUNCH_TOO_LARGE)
