"""Pinned pages that count against `pinned_limit`, although the pool did not map them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from .._engine.steps import pin_step, unpin_step
from .._scheduler.failure import Failure
from .._scheduler.lane import Lane
from .._scheduler.memory_usage import MemoryUsage
from .._scheduler.op import INTERNAL, Hooks, OnDone, Operation
from .._scheduler.scheduler import Scheduler


@dataclass(eq=False, slots=True)
class Pages:
    """What closing needs. An operation in it would keep a dropped device alive."""

    address: int
    keep: object


class Registration:
    """It is pinned and unpinned at most once, since its pages may be someone else's afterwards."""

    def __init__(self, address: int, size: int, keep: object = None) -> None:
        self.address = address
        self.size = size
        self.pages = Pages(address, keep)
        self.is_in_use = False  # Whether the pool counts it in `in_use`.
        self.usage: MemoryUsage | None = None
        self.pinning: Operation[None] | None = None
        self.unpinning: Operation[None] | None = None

    def holds(self, start: int, stop: int) -> bool:
        return self.address <= start and stop <= self.address + self.size

    def pin(self, scheduler: Scheduler, lane: Lane, name: str, on_done: OnDone) -> None:
        step, keep = pin_step(self.address, self.size), (self, "pinning")
        hooks = Hooks(partial(self._report, "pinning", on_done))
        self.pinning = scheduler.submit(lane, name, INTERNAL, (step,), (), keep=keep, hooks=hooks)

    def unpin(
        self, scheduler: Scheduler, lane: Lane, name: str, on_done: OnDone, after: Iterable[int]
    ) -> Operation[None]:
        if self.unpinning is None:
            assert self.pinning is not None
            step, keep = unpin_step(self.address, self.size), (self, "unpinning")
            hooks, needs = Hooks(partial(self._report, "unpinning", on_done)), [self.pinning.id]
            self.unpinning = scheduler.submit(
                lane, name, INTERNAL, (step,), (), keep=keep, hooks=hooks, needs=needs, after=after
            )
        return self.unpinning

    def _report(self, field: str, on_done: OnDone, failure: Failure | None) -> None:
        """Ignores a step that Ctrl-C kept from being queued, since a repair deals with that."""
        op = getattr(self, field)
        if op is not None and op.failure is failure:
            on_done(failure)


def find_unrecorded_steps(scheduler: Scheduler) -> None:
    """A repair, for a Ctrl-C that came after a step was queued and before that was noted."""
    for op in scheduler.ops.values():
        match op.keep:
            case (Registration() as registration, str(field)) if op.failure is None:
                setattr(registration, field, op)
