"""What a graph holds for as long as it, or any call of it, lives."""

from .._arrays.array import DeviceArray, block_for_parts, block_of, is_freed, owner_of, region_of
from .._cuda.teardown import clean_up
from .._scheduler.block import Access, Block
from .._scheduler.exports import Permit
from .._scheduler.lane import OVERWRITE, READ, UPDATE, Dependencies, Lane, Streams
from .._scheduler.op import INTERNAL
from .._scheduler.region import Region
from .._scheduler.standing_reads import StandingReads
from .recorder import Recording
from .services import Services
from .touches import Span
from .uses import Uses


class Held:
    """The arrays that it uses, its buffers, and the driver's and the libraries' objects."""

    def __init__(self, services: Services, all_held: "set[Held]") -> None:
        # The capture fills these in.
        self.recordings: list[Recording] = []
        self.spans: list[Span] = []
        self.state: set[int] = set()  # The addresses of the spans that a call writes.
        self.writes_state = False
        self.written_inputs: list[bool] = []  # Whether each may be written.
        self.changed_inputs: set[int] = set()  # Those that surely are.
        self._scheduler, self._foreign = services.scheduler, services.foreign
        self._driver_thread = services.resources.driver_thread
        self._all_held = all_held
        self._keep: list[object] = []
        self._reads: list[Access] = []
        # Calls read this in place of all of `_reads`. See standing_reads.py.
        self._calls, self._is_stale = Block(0, 0), True
        self._each_call: list[Access] = [(self._calls, None, READ)]
        self._standing: list[tuple[StandingReads, Region]] = []
        all_held.add(self)

    def declare(self, uses: Uses) -> None:
        for array, access in zip(uses.arrays, uses.accesses, strict=True):
            if array.size:
                self._hold(access, region_of(array))

    def hold_spans(self) -> None:
        """Order our copies into the memory that the capture found with the graph's calls."""
        exports = self._scheduler.exports
        for address, nbytes, owner in self.spans:
            region, block = Region(address, nbytes), None
            if type(owner) is DeviceArray:
                if owner_of(owner) is not self._scheduler or is_freed(owner):
                    continue
                block = block_for_parts(owner)
            # Turns alone keep another library's state in order, and a failure cannot mark it.
            is_ours = block is not None or exports.block_at(region) is not None
            mode = UPDATE if is_ours and address in self.state else READ
            self._hold((block or self._foreign.borrow(region, owner), region, mode), region)
        self._is_stale = True

    def _hold(self, access: Access, region: Region) -> None:
        block, _, mode = access
        if block.size:
            self._keep.append(self._scheduler.exports.hold(block))
        if mode == READ:
            self._reads.append(access)
            self._standing.append((block.standing_reads(), region))
            block.standing_reads().add(self, region)
        else:
            self._each_call.append(access)

    def permit_for(self, inputs: list[DeviceArray]) -> Permit:
        own = [(block_of(x, "A graph"), None, UPDATE) for x in inputs]
        return Permit([*own, *self._reads, *self._each_call])

    def accesses_of_a_call(self, streams: Streams) -> list[Access]:
        if self._is_stale:
            has_failed = self._calls.write_failure is not None
            if has_failed or not self._scheduler.is_ready(Lane(), self._reads, streams):
                accesses = [*self._reads, (self._calls, None, OVERWRITE)]
                self._scheduler.submit(Lane(), "A graph", INTERNAL, (), accesses, followed=streams)
            self._is_stale = False
        return self._each_call

    def follow_calls(self, dependencies: Dependencies, *, writes: bool) -> None:
        dependencies.after += list((self._calls.readers or {}).values())
        self._is_stale |= writes

    def release(self) -> None:
        for standing, region in self._standing:
            standing.remove(self, region)
        self._keep, self._reads, self._each_call, self._standing = [], [], [], []
        self._driver_thread.submit(self.destroy)

    def destroy(self) -> None:
        clean_up([each.on_free for each in self.recordings])
        self.recordings, self.spans = [], []
        self._all_held.discard(self)
