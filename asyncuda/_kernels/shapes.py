"""Checks a launch's grid, block and shared memory against what its kernel allows."""

import math
from dataclasses import dataclass
from typing import Any

from .._cuda.limits import LaunchLimits
from .._util import brief, whole_number

WARP = 32


@dataclass(frozen=True)
class ShapeRules:
    device: LaunchLimits
    most_threads: int
    static_shared: int
    cluster: tuple[int, ...]  # Ones, unless the kernel has __cluster_dims__.
    # The blocks that one SM holds at once, for blocks of one warp, of two, and so on. They are
    # asked for at loading, since a launch may not call the driver.
    resident: tuple[int, ...]

    @property
    def most_shared(self) -> int:
        return self.device.shared - self.static_shared

    def check(
        self, label: str, grid: Any, block: Any, shared: Any, cooperative: Any
    ) -> tuple[int, ...]:
        """The grid's three sizes, the block's three, and the bytes of shared memory."""
        blocks = _dimensions(grid, f"{label}: grid", 0, self.device.grid)
        threads, shared = self._block(block, label), self._shared(shared, label)
        if type(cooperative) is not bool:
            raise TypeError(
                f"{label}: cooperative must be True or False, not {brief(cooperative)}."
            )
        if 0 not in blocks and any(n % size for n, size in zip(blocks, self.cluster, strict=True)):
            raise ValueError(
                f"{label}: grid {grid!r} is no multiple of the kernel's __cluster_dims__"
                f"{self.cluster}; round each dimension up."
            )
        if cooperative and math.prod(blocks) > (most := self._resident_blocks(threads, shared)):
            raise ValueError(
                f"{label}: grid {grid!r} has {math.prod(blocks):,} blocks, but those of a "
                f"cooperative launch must all run at once, and this GPU holds {most:,} like them. "
                "Launch at most kernel.max_cooperative_grid(block, shared), and loop in the kernel."
            )
        return (*blocks, *threads, shared)

    def max_cooperative_grid(self, label: str, block: Any, shared: Any) -> int:
        return self._resident_blocks(self._block(block, label), self._shared(shared, label))

    def _resident_blocks(self, threads: list[int], shared: int) -> int:
        by_threads = self.resident[(math.prod(threads) - 1) // WARP]
        by_memory = self.device.blocks_that_fit(self.static_shared + shared)
        return self.device.multiprocessors * min(by_threads, by_memory)

    def _block(self, block: Any, label: str) -> list[int]:
        threads = _dimensions(block, f"{label}: block", 1, self.device.block)
        if math.prod(threads) > self.most_threads:
            raise ValueError(
                f"{label}: block {block!r} has {math.prod(threads):,} threads, and this kernel "
                f"allows {self.most_threads:,}; use smaller blocks and a larger grid."
            )
        return threads

    def _shared(self, shared: Any, label: str) -> int:
        static = f" beside the kernel's own {self.static_shared:,}" if self.static_shared else ""
        return whole_number(shared, f"{label}: shared, in bytes{static},", 0, self.most_shared)


def _dimensions(given: Any, what: str, least: int, limits: tuple[int, ...]) -> list[int]:
    counts = list(given) if isinstance(given, tuple | list) else [given]
    if not 1 <= len(counts) <= 3:
        raise ValueError(f"{what} must have one to three dimensions, not {brief(given)}.")
    counts += [1] * (3 - len(counts))
    return [
        whole_number(count, f"{what} {axis}", least, limit)
        for axis, count, limit in zip("xyz", counts, limits, strict=True)
    ]
