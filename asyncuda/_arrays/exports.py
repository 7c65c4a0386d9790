"""Arrays that other libraries hold. Any thread may export one, and any thread may let go of it."""

import itertools
import threading
from collections.abc import Callable
from typing import Any

from .._engine import Exporter, WakeupFd
from .._errors import ClosedError
from .._layout.layout import Layout
from .._layout.region import Region
from .._layout.region_index import RegionIndex
from .._ordering.block import Block, ExportState
from .._ordering.dependencies import Dependencies, Lane, Streams
from . import dlpack

# Takes the stream that a consumer named, or None, and returns the streams that it may be using.
FindStreams = Callable[[int | None], Streams]
_MOST_STREAMS = 8


class Exports:
    def __init__(
        self, wakeup_fd: WakeupFd, device: tuple[int, int], find_streams: FindStreams
    ) -> None:
        self._find_streams = find_streams
        self.device = device  # As DLPack names it.
        self._wakeup_fd = wakeup_fd  # Kept open for as long as the exporter may signal it.
        self._exporter = Exporter(wakeup_fd.fd)
        self._lock = threading.RLock()
        self._tokens = itertools.count(1)
        self._held: dict[int, Block] = {}
        self._exposed: RegionIndex[Block] = RegionIndex()  # Exported since they were allocated.
        self._returned: list[int] = []
        self._closed = False

    def capsule(
        self,
        block: Block,
        layout: Layout,
        ptr: int,
        region: Region | None,
        stream: Any,
        versioned: bool,
    ) -> object:
        itemsize = layout.dtype.itemsize
        if any(stride < 0 or stride % itemsize for stride in layout.strides):
            raise BufferError(
                f"Strides of {layout.strides} cannot be exported; gpu.copy() the view."
            )
        steps = tuple(stride // itemsize for stride in layout.strides)
        description = (ptr, self.device, dlpack.type_code(layout.dtype), layout.shape, steps)
        is_ordered = self.device[0] == dlpack.CUDA and stream != -1
        streams = self._find_streams(dlpack.stream_handle(stream)) if is_ordered else {}
        return self._lend(block, region, streams, versioned, description)

    def guard(self, block: Block, region: Region | None) -> object:
        """An object whose life is the loan, since `__cuda_array_interface__` has no deleter."""
        nothing = (0, self.device, (1, 8, 1), (), ())
        return self._lend(block, region, self._find_streams(None), True, nothing)

    def _lend(
        self, block: Block, region: Region | None, streams: Streams, versioned: bool, about: Any
    ) -> object:
        with self._lock:
            if self._closed:
                raise ClosedError("The device is closed, so its arrays cannot be exported.")
            dependencies = Dependencies(0, Lane(), _EVERYTHING, [], [])
            if block.has_failures():
                block.follow(dependencies, region, strict=True)
            if dependencies.failed_input is not None:
                raise dependencies.failed_input.spread_to("The export").error()
            if not block.was_awaited(region):
                raise BufferError(
                    "This array has work that has not been awaited, so another library could see "
                    "it half done; `await gpu.wait(x)` first."
                )
            token = next(self._tokens)
            capsule = self._exporter.capsule(token, versioned, *about)
            export_state = block.export_state = block.export_state or ExportState()
            if block.size and not export_state.tokens:
                self._exposed.add(block, Region(block.address, block.size))
            export_state.streams = streams | export_state.streams
            self._held[token] = block
            export_state.tokens.add(token)
        return capsule

    def has_loans(self) -> bool:
        return bool(self._held)

    def block_at(self, region: Region) -> Block | None:
        """Our own block, if a foreign array is only a view of one."""
        return next(iter(self._exposed.near(region)), None)

    def retire(self, block: Block) -> None:
        """Forget a dropped block that no one holds. Its reuse must already follow its streams."""
        with self._lock:
            if block in self._exposed:
                self._exposed.remove(block)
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
            export_states = [block.export_state for block in self._exposed if block.export_state]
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


class _Everything:
    """Another thread cannot know which operations are over, so it counts none as over."""

    def __contains__(self, id: object) -> bool:
        return True


_EVERYTHING = _Everything()
