"""Tells autograd of the tensors that a copy overwrites, as `copy_` would.

It then refuses a `backward` that needs their old values. A run that the copy waits for may still
need those, so until their functions return, it is told when the copy ends or a later run begins.
"""

import sys
import threading
from collections.abc import Collection
from functools import partial
from typing import Any

from .._scheduler.op import RUNNING, Operation
from .._scheduler.scheduler import Scheduler


class Overwrites:
    def __init__(self, scheduler: Scheduler, waiting: Collection[object]) -> None:
        """`waiting` holds the jobs that have yet to queue their work."""
        self._scheduler, self._waiting = scheduler, waiting
        # By the copy's id: its tensors, and the job of its task's last run before it.
        self.untold: dict[int, tuple[list[Any], object]] = {}
        self._lock = threading.RLock()  # Telling twice would fail a run that began in between.

    def add(self, op: Operation[Any], tensors: list[Any]) -> None:
        if not (self._waiting and self._scheduler.in_flight[RUNNING]):
            sys.modules["torch"].autograd.graph.increment_version(tensors)
            return
        # Views share a version, and a run may be using another part.
        whole = [each for each in tensors if each.nbytes >= each.untyped_storage().nbytes()]
        run = self._scheduler.ops.get(op.lane.filler)
        self.untold[op.id] = whole, run and run.hooks.job
        if op.is_done:
            self._tell(op.id)
        else:
            op.hooks = op.hooks._replace(on_done=partial(self._tell, op.id))

    def before_run(self, run: int) -> None:
        for id, (_, job_before) in self.untold.copy().items():
            if id < run and job_before not in self._waiting:
                self._tell(id)

    def _tell(self, id: int, _failure: object = None) -> None:
        with self._lock:
            if id in self.untold:
                sys.modules["torch"].autograd.graph.increment_version(self.untold[id][0])
                self.untold.pop(id, None)
