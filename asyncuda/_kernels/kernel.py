"""A loaded kernel, and its launches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._cuda.driver import LaunchLimits
from .._engine.steps import launch_step
from .._ordering.block import Access
from .._scheduler.op import KERNEL, Op
from .._scheduler.scheduler import Scheduler
from .._util.checks import brief, whole_number
from .arguments import Binder

# On the simulator: takes a launch's arguments, and gives bytes to append and an object to keep.
StageTwin = Callable[[list[Any], list[Access]], tuple[bytes, object]]


@dataclass(frozen=True)
class Function:
    handle: int
    places: list[tuple[int, int]]  # The offset and size of each parameter.
    limits: LaunchLimits
    most_threads: int


class Kernel:
    """A GPU function, from `await gpu.kernel(...)`."""

    def __init__(
        self,
        name: str,
        function: Function,
        binder: Binder,
        scheduler: Scheduler,
        stage_twin: StageTwin | None,
        handle: object,
    ) -> None:
        self._handle = handle  # Keeps the device open.
        self._name = name
        self._label = f"{name}.launch()"
        self._function = function
        self._binder = binder
        self._scheduler = scheduler
        self._stage_twin = stage_twin

    @property
    def name(self) -> str:
        return self._name

    def launch(
        self, *args: Any, grid: int | Sequence[int], block: int | Sequence[int], shared: int = 0
    ) -> Op[None]:
        """Queue the kernel. Later work on its arrays follows it, so there is no need to await.

        `grid` counts blocks and `block` threads, in up to three dimensions; `shared` is dynamic
        shared memory in bytes. A `const T*` argument is read, and a `T*` read and written.

        If cancelled before it is issued, reading its outputs raises `AbortedError`. Once issued it
        cannot be stopped: its waiter leaves, and its arrays are kept until it ends.
        """
        scheduler, function = self._scheduler, self._function
        lane = scheduler.enter(True)
        shape: tuple[int, ...]
        if (
            type(grid) is int
            and type(block) is int
            and type(shared) is int
            and 0 < grid <= function.limits.grid[0]
            and 0 < block <= function.most_threads
            and 0 <= shared <= function.limits.shared
        ):
            shape = (grid, 1, 1, block, 1, 1, shared)
        else:
            shape = self._checked_shape(grid, block, shared)
        bound = [*args]
        packed, accesses = self._binder.bind(bound)
        keep = None
        if self._stage_twin is not None:
            token, keep = self._stage_twin(bound, accesses)
            packed += token
        steps = (launch_step(function.handle, shape, packed),)
        return scheduler.submit(lane, self._label, KERNEL, steps, accesses, None, keep)

    def _checked_shape(self, grid: Any, block: Any, shared: Any) -> tuple[int, ...]:
        function, label = self._function, self._label
        blocks = _dimensions(grid, f"{label}: grid", function.limits.grid)
        threads = _dimensions(block, f"{label}: block", function.limits.block)
        if math.prod(threads) > function.most_threads:
            raise ValueError(
                f"{label}: block {block!r} has {math.prod(threads):,} threads, and this kernel "
                f"allows {function.most_threads:,}; use smaller blocks and a larger grid."
            )
        shared = whole_number(shared, f"{label}: shared, in bytes,", 0, function.limits.shared)
        return (*blocks, *threads, shared)

    def __repr__(self) -> str:
        return f"<asyncuda.Kernel {self._name}>"


def _dimensions(given: Any, what: str, limits: tuple[int, ...]) -> list[int]:
    counts = list(given) if isinstance(given, tuple | list) else [given]
    if not 1 <= len(counts) <= 3:
        raise ValueError(f"{what} must have one to three dimensions, not {brief(given)}.")
    counts += [1] * (3 - len(counts))
    return [
        whole_number(count, f"{what} {axis}", 1, limit)
        for axis, count, limit in zip("xyz", counts, limits, strict=True)
    ]
