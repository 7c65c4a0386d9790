"""Arrays that other libraries hold. Any thread may export one, and any thread may let go of it."""

import itertools
import threading
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from typing import Any

from .._engine import Exporter, WakeupFd
from .._errors import ClosedError
from .block import Access, Block, ExportState
from .byte_set import ByteSet
from .lane import Dependencies, Lane, Streams
from .region import Region
from .region_index import RegionIndex

# Takes the stream that a consumer named, or None, and returns the streams that it may be using.
FindStreams = Callable[[int | None], Streams]
_MOST_STREAMS = 8
_NO_ARRAY = (1, 8, 1)


class Permit:
    """Lets a run export the arrays that it uses, unawaited: the run itself follows their work."""

    def __init__(self, accesses: Iterable[Access]) -> None:
        self.streams: set[int] = set()  # The run's own, which later work need not wait for.
        self.lent: set[Block] = set()
        self._regions: dict[Block, RegionIndex[Region] | None] = {}  # None for all of the block.
        for block, region, _ in accesses:
            if region is None:
                self._regions[block] = None
            elif (index := self._regions.setdefault(block, RegionIndex())) is not None:
                index.add(region, region)

    def clear(self) -> None:
        """Let go of the blocks, some of which keep other libraries' arrays alive."""
        self.lent, self._regions = set(), {}

    def covers(self, block: Block, region: Region | None) -> bool:
        index = self._regions.get(block)
        if index is None or region in index:
            return block in self._regions
        region = region or block.whole or Region(block.address, 1)
        return ByteSet((region,)).without_all(index.near(region)).is_empty()


class Exports:
    def __init__(
        self, wakeup_fd: WakeupFd, device: tuple[int, int], find_streams: FindStreams
    ) -> None:
        self.find_streams = find_streams
        self.device = device  # As DLPack names it.
        self._wakeup_fd = wakeup_fd  # Kept open for as long as the exporter may signal it.
        self._exporter = Exporter(wakeup_fd.fd)
        self._lock = threading.RLock()
        self._tokens = itertools.count(1)
        self._held: dict[int, Block] = {}
        # The blocks that were exported since they were allocated, and their addresses in order.
        self._exposed: dict[int, Block] = {}
        self._starts: list[int] = []
        self._returned: list[int] = []
        self._closed = False
        self._thread = threading.local()

    def guard(self, block: Block, region: Region | None) -> object:
        """An object whose life is the loan, since `__cuda_array_interface__` has no deleter."""
        return self.lend(block, region, self.find_streams(None), [0], [_NO_ARRAY])[0]

    def hold(self, block: Block) -> object:
        """Keep the block from being reused, even after `free`, for as long as the result lives."""
        with self._lock:
            return self._record(block, {}, [0], [_NO_ARRAY], False)[0]

    def lend(
        self,
        block: Block,
        region: Region | None,
        streams: Streams,
        addresses: list[int],
        formats: list[tuple[int, ...]],
        versioned: bool = False,
    ) -> list[Any]:
        """DLPack capsules of arrays in that region. The loan ends with the last of them."""
        permit: Permit | None = getattr(self._thread, "permit", None)
        with self._lock:
            if permit is not None and permit.covers(block, region):
                permit.lent.add(block)
                streams = {key: streams[key] for key in streams.keys() - permit.streams}
            elif self._closed:
                raise ClosedError("The device is closed, so its arrays cannot be exported.")
            else:
                _check_is_ready(block, region)
            return self._record(block, streams, addresses, formats, versioned)

    def _record(
        self,
        block: Block,
        streams: Streams,
        addresses: list[int],
        formats: list[tuple[int, ...]],
        versioned: bool,
    ) -> list[Any]:
        token = next(self._tokens)
        capsules = self._exporter.capsules(token, versioned, self.device, addresses, formats)
        state = block.export_state = block.export_state or ExportState()
        if block.size and self._exposed.get(block.address) is not block:
            insort(self._starts, block.address)
            self._exposed[block.address] = block
        state.streams = streams | state.streams
        self._held[token] = block
        state.tokens.add(token)
        return capsules

    def permit(self, permit: Permit | None) -> None:
        """It holds for this thread."""
        self._thread.permit = permit

    def follow_escaped(self, permit: "Permit", streams: Streams) -> None:
        """What a run exported and did not drop may now be used on its caller's streams."""
        with self._lock:
            for block in permit.lent:
                if block.export_state is not None and block.export_state.tokens:
                    block.export_state.streams = streams | block.export_state.streams

    def has_loans(self) -> bool:
        return bool(self._held)

    def block_at(self, region: Region) -> Block | None:
        """Our own block, if a foreign array is only a view of one."""
        with self._lock:
            for index in range(bisect_left(self._starts, region.stop) - 1, -1, -1):
                block = self._exposed.get(self._starts[index])
                if block is not None and block.size:
                    return block if region.start < block.address + block.size else None
        return None

    def retire(self, block: Block) -> None:
        """Forget a dropped block that no one holds. Its reuse must already follow its streams."""
        with self._lock:
            if self._exposed.get(block.address) is block:
                del self._exposed[block.address]
                del self._starts[bisect_left(self._starts, block.address)]
            block.export_state = None

    def collect(self, dropped: list[Block], fence: Callable[[Block, Streams], None]) -> None:
        """Add to `dropped` the blocks that were dropped while exported, and are now held by none.

        A live block that was exported to many streams is passed to `fence`, and then forgets them.
        """
        if not self._held or self._closed:
            return
        self._exporter.take(self._returned)
        while self._returned:
            token = self._returned[-1]
            block = self._held.get(token)
            if block is not None and (export_state := block.export_state) is not None:
                export_state.tokens.discard(token)
                if export_state.is_dropped and not export_state.tokens:
                    dropped.append(block)
                elif len(export_state.streams) > _MOST_STREAMS:
                    with self._lock:
                        if not export_state.tokens:
                            fence(block, export_state.streams)
                            export_state.streams = {}
            self._held.pop(token, None)
            self._returned.pop()

    def close(self) -> tuple[list[Region], Streams]:
        """The memory that is still held, and the streams that may be using any that was lent."""
        with self._lock:
            self._closed = True
            self._exporter.detach()
            export_states = [
                block.export_state for block in self._exposed.values() if block.export_state
            ]
        self._forget_returned()
        blocks = list(self._held.values())
        held = [Region(block.address, block.size) for block in blocks if block.size]
        return held, dict(
            each for export_state in export_states for each in export_state.streams.items()
        )

    def _forget_returned(self) -> None:
        returned = self._returned.copy()
        self._exporter.take(returned)
        for token in returned:
            self._held.pop(token, None)

    def wait_until_returned(self) -> None:
        while self._held:
            self._exporter.wait()
            self._forget_returned()


def _check_is_ready(block: Block, region: Region | None) -> None:
    if block.has_failures():
        dependencies = Dependencies(0, Lane(), _EVERYTHING, [], [])
        block.follow(dependencies, region, strict=True)
        if dependencies.failed_input is not None:
            raise dependencies.failed_input.spread_to("The export").error()
    if not block.was_awaited(region):
        raise BufferError(
            "This array has work that has not been awaited, so another library could see it half "
            "done; `await gpu.wait(x)` first (on a blocking device, `gpu.wait(x).result()`), or "
            "pass it to gpu.run() as an argument."
        )


class _Everything:
    """Another thread cannot know which operations are over, so it counts none as over."""

    def __contains__(self, id: object) -> bool:
        return True


_EVERYTHING = _Everything()
