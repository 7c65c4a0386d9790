"""A few small tensors cross during the call, on the caller's own thread, as PyTorch's do.

Such a copy is over in 8 µs, which is less than it takes to hand it to the engine and hear back. The
caller never waits for longer than that takes on an idle GPU, and leaves the rest to the engine.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._cuda.backend import NOT_READY
from .._cuda.driver import LARGEST_UNPINNED
from .._cuda.resources import Resources
from .._engine import address
from .._engine.steps import DOWNLOAD, UPLOAD, Step, stream_fence
from .._engine.tuning import LANDING_BYTES
from .._interop.foreign import Foreign
from .._interop.new_tensors import NewTensors
from .._scheduler.lane import READ, Lane
from .._scheduler.op import BORROWING, NO_HOOKS, Hooks, Operation
from .._scheduler.scheduler import Scheduler
from .._turns.stream import CurrentStreams
from .._turns.turns import Turns
from .plans import Plan

_FEW = 8
_PATIENCE = 20  # Microseconds.


class SmallTensors:
    def __init__(
        self, scheduler: Scheduler, resources: Resources, foreign: Foreign, turns: Turns
    ) -> None:
        self._scheduler, self._resources = scheduler, resources
        self._foreign, self._turns = foreign, turns

    def upload(
        self, new: NewTensors, lane: Lane, plan: Plan, hosts: list[int]
    ) -> tuple[list[Any], Sequence[Step]] | None:
        """The tensors, and the steps that wait for them if they are not there yet.

        They are filled on the stream that they were allocated on, so they may be dropped meanwhile.
        """
        if plan.nbytes > LARGEST_UNPINNED or not self._may_pass(lane, hosts):
            return None
        tensors = new.allocate(plan.layouts, may_use_callers=True)
        if tensors is None:
            return None
        targets, backend = [each.data_ptr() for each in tensors], self._resources.backend
        status = backend.queue(UPLOAD, new.stream, targets, hosts, plan.sizes, _PATIENCE)
        if status not in (0, NOT_READY):  # The engine will meet the same cause, and report it.
            new.roots.clear()
            return None
        self._scheduler.moved_by_callers[UPLOAD] += plan.nbytes
        return tensors, [stream_fence(new.stream)] if status else ()

    def download(
        self, lane: Lane, plan: Plan, sources: list[int]
    ) -> list[NDArray[Any]] | NDArray[np.uint8] | None:
        """The results, or else the pinned buffer that a copy may still be on its way to."""
        scheduler, resources = self._scheduler, self._resources
        if not (plan.span <= LANDING_BYTES and resources.landings and self._turns.is_idle()):
            return None
        streams = CurrentStreams.of_this_thread(resources.backend)
        if len(streams.all) > 1 or not self._may_pass(lane, sources):
            return None
        if scheduler.ops or any(map(self._foreign.own_addresses.__contains__, sources)):
            reads = self._foreign.accesses(plan.layouts, sources, None, READ)
            if not scheduler.is_ready(lane, reads, streams.all):
                return None
        # Ctrl-C loses this buffer, which is safer than reusing it under a copy.
        landing: NDArray[np.uint8] = resources.landings.pop()
        places = [*map(address(landing).__add__, plan.offsets)]
        if resources.backend.queue(DOWNLOAD, streams.main, places, sources, plan.sizes, _PATIENCE):
            return landing
        results = [
            np.ndarray(layout.shape, layout.dtype, landing, offset).copy()
            for layout, offset in zip(plan.layouts, plan.offsets, strict=False)
        ]
        resources.landings.append(landing)
        scheduler.moved_by_callers[DOWNLOAD] += plan.nbytes
        return results

    def operation(
        self,
        lane: Lane,
        name: str,
        result: object,
        make: Callable[[], Any] | None,
        steps: Sequence[Step] = (),
        keep: object = None,
    ) -> Operation[Any]:
        scheduler, hooks = self._scheduler, Hooks(None, None, make) if make else NO_HOOKS
        if steps:
            return scheduler.submit(lane, name, BORROWING, steps, (), keep=keep, hooks=hooks)
        return scheduler.finished(lane, name, result, hooks)

    def _may_pass(self, lane: Lane, arrays: list[int]) -> bool:
        """Whether it has nothing of its task's to follow, and no trace wants the engine's times."""
        scheduler = self._scheduler
        return len(arrays) <= _FEW and not (lane.last in scheduler.ops or scheduler.tracer.traces)
