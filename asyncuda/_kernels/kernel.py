"""A loaded kernel, and its launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._engine.steps import launch_step
from .._scheduler.block import Access
from .._scheduler.op import KERNEL, Op
from .._scheduler.scheduler import Scheduler
from .arguments import Binder
from .shapes import ShapeRules

# On the simulator: takes a launch's arguments, and gives bytes to append and an object to keep.
StageTwin = Callable[[list[Any], list[Access]], tuple[bytes, object]]


@dataclass(frozen=True)
class Function:
    handle: int
    places: list[tuple[int, int]]  # The offset and size of each parameter.
    rules: ShapeRules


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
        rules = function.rules
        self._most_x, self._most_y, self._most_z = rules.device.grid
        self._most_threads, self._deepest = rules.most_threads, rules.device.block[2]
        # No launch of a kernel with clusters takes the quick way, which does not check them.
        self._quick_shared = rules.most_shared if max(rules.cluster) == 1 else -1

    @property
    def name(self) -> str:
        return self._name

    def launch(
        self,
        *args: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        shared: int = 0,
        cooperative: bool = False,
    ) -> Op[None]:
        """Queue the kernel. Later work on its arrays follows it, so there is no need to await.

        `grid` counts blocks and `block` threads, in up to three dimensions; `shared` is dynamic
        shared memory in bytes. A `const T*` argument is read, and a `T*` read and written. A grid
        of no blocks does nothing. A kernel that calls `grid.sync()` needs `cooperative=True`.

        If cancelled before it is issued, reading its outputs raises `AbortedError`. Once issued it
        cannot be stopped: its waiter leaves, and its arrays are kept until it ends.
        """
        scheduler, function = self._scheduler, self._function
        lane = scheduler.enter(True)
        # Plain ints and tuples of them are checked in place, since `rules.check` takes longer than
        # all the rest of a launch.
        x: Any = grid
        width: Any = block
        y = z = height = depth = 1
        if type(grid) is int and type(block) is int:
            is_usual = 0 < grid <= self._most_x and 0 < block <= self._most_threads
        else:
            if type(grid) is tuple:
                if len(grid) == 2:
                    x, y = grid
                elif len(grid) == 3:
                    x, y, z = grid
                elif len(grid) == 1:
                    (x,) = grid
            if type(block) is tuple:
                if len(block) == 2:
                    width, height = block
                elif len(block) == 3:
                    width, height, depth = block
                elif len(block) == 1:
                    (width,) = block
            is_usual = (
                type(x) is type(y) is type(z) is type(width) is type(height) is type(depth) is int
                and 0 < x <= self._most_x
                and 0 < y <= self._most_y
                and 0 < z <= self._most_z
                and width > 0
                and 0 < depth <= self._deepest
                and 0 < width * height * depth <= self._most_threads
            )
        shape: tuple[int, ...]
        if (
            is_usual
            and type(shared) is int
            and 0 <= shared <= self._quick_shared
            and cooperative is False
        ):
            shape = (x, y, z, width, height, depth, shared)
        else:
            shape = function.rules.check(self._label, grid, block, shared, cooperative)
            if 0 in shape[:3]:
                self._binder.bind([*args])  # A mistake should not wait for a batch that has data.
                return scheduler.submit(lane, self._label, KERNEL, (), ())
        bound = [*args]
        packed, accesses = self._binder.bind(bound)
        keep = None
        if self._stage_twin is not None:
            token, keep = self._stage_twin(bound, accesses)
            packed += token
        steps = (launch_step(function.handle, shape, packed, cooperative),)
        return scheduler.submit(lane, self._label, KERNEL, steps, accesses, keep=keep)

    def max_cooperative_grid(self, block: int | Sequence[int], shared: int = 0) -> int:
        """The most blocks that a cooperative launch may have: as many as the GPU holds at once."""
        label = f"{self._name}.max_cooperative_grid()"
        return self._function.rules.max_cooperative_grid(label, block, shared)

    def __repr__(self) -> str:
        return f"<asyncuda.Kernel {self._name}>"
