"""What a graph holds for as long as it, or any call of it, lives."""

from collections.abc import Callable

from .._ordering.block import Access, Block
from .._ordering.dependencies import OVERWRITE, READ, Dependencies, Lane
from .._resources.resources import Resources
from .._resources.teardown import clean_up
from .._scheduler.op import INTERNAL
from .._scheduler.scheduler import Scheduler
from .uses import Uses


class Held:
    """Its `reads` and `writes`, its buffers, and the driver's and the libraries' objects."""

    def __init__(
        self, scheduler: Scheduler, resources: Resources, uses: Uses, all_held: "set[Held]"
    ) -> None:
        self.declared = uses.accesses
        self.on_free: list[Callable[[], object]] = []  # For the driver thread.
        self.keep: list[object] = [resources.exports.hold(block) for block, *_ in uses.accesses]
        self._scheduler = scheduler
        self._driver_thread = resources.driver_thread
        self._all_held = all_held
        self._reads = [access for access in uses.accesses if access[2] == READ]
        self._each_call = [access for access in uses.accesses if access[2] != READ]
        # Calls read this in place of all of `reads`. See standing_reads.py.
        self._calls, self._is_stale = Block(0, 0), bool(self._reads)
        if self._reads:
            self._each_call.append((self._calls, None, READ))
        self._standing = [
            (block.standing_reads(), array._layout.region(array._ptr))
            for array, (block, _, mode) in zip(uses.arrays, uses.accesses, strict=True)
            if mode == READ and array.size
        ]
        all_held.add(self)
        for standing, region in self._standing:
            standing.add(self, region)

    def accesses_of_a_call(self) -> list[Access]:
        if self._is_stale:
            accesses = [*self._reads, (self._calls, None, OVERWRITE)]
            self._scheduler.submit(Lane(), "A graph", INTERNAL, (), accesses, None)
            self._is_stale = False
        return self._each_call

    def follow_calls(self, dependencies: Dependencies, *, writes: bool) -> None:
        dependencies.after += list((self._calls.readers or {}).values())
        self._is_stale |= writes

    def release(self) -> None:
        for standing, region in self._standing:
            standing.remove(self, region)
        self.keep, self.declared, self._reads, self._each_call = [], [], [], []
        self._driver_thread.submit(self.destroy)

    def destroy(self) -> None:
        clean_up(self.on_free)
        self._all_held.discard(self)
