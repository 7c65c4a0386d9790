"""Arrays that other libraries hold. Any thread may export one, and any thread may let go of it."""

import itertools
import threading
from typing import Any

from . import _dlpack
from ._edges import Edges, Lane
from ._engine import Bell, Exporter
from ._errors import ClosedError
from ._hazards import Block, Exposure
from ._layout import Layout
from ._region import Region
from ._region_index import RegionIndex


class Exports:
    def __init__(self, bell: Bell, device: tuple[int, int]) -> None:
        self.device = device  # As DLPack names it.
        self._bell = bell  # Kept open for as long as the exporter may ring it.
        self._exporter = Exporter(bell.fd)
        self._lock = threading.Lock()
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
        description = (ptr, self.device, _dlpack.type_code(layout.dtype), layout.shape, steps)
        return self._lend(block, region, stream, versioned, description)

    def guard(self, block: Block, region: Region | None) -> object:
        """For `__cuda_array_interface__`, which has no deleter: the loan lasts as long as this."""
        return self._lend(block, region, None, True, (0, self.device, (1, 8), (), ()))

    def _lend(
        self, block: Block, region: Region | None, stream: Any, versioned: bool, description: Any
    ) -> object:
        with self._lock:
            if self._closed:
                raise ClosedError("The device is closed, so its arrays cannot be exported.")
            edges = Edges(0, Lane(), _EVERYTHING)
            block.follow(edges, region, strict=True)
            if edges.spoiled_by is not None:
                raise edges.spoiled_by.spread_to("The export").error()
            if not block.was_awaited(region):
                raise BufferError(
                    "This array has work that has not been awaited, so another library could see "
                    "it half done; `await gpu.wait(x)` first."
                )
            token = next(self._tokens)
            capsule = self._exporter.capsule(token, versioned, *description)
            self._held[token] = block
            if block.exposure is None:
                block.exposure = Exposure()
                if block.size:
                    self._exposed.add(block, Region(block.address, block.size))
            block.exposure.count += 1
            if self.device[0] == _dlpack.CUDA and stream != -1:
                block.exposure.streams |= {_dlpack.stream_handle(stream)}
        return capsule

    def block_at(self, region: Region) -> Block | None:
        """Our own block, if a foreign array is only a view of one."""
        with self._lock:
            return next(iter(self._exposed.near(region)), None)

    def retire(self, block: Block) -> frozenset[int] | None:
        """For a dropped block: the streams that reuse must follow, or None while it is held."""
        with self._lock:
            exposure = block.exposure
            assert exposure is not None
            if exposure.count:
                exposure.is_dropped = True
                return None
            block.exposure = None
            if block in self._exposed:
                self._exposed.remove(block)
            return exposure.streams

    def collect(self) -> list[Block]:
        """Dropped blocks whose last export has ended."""
        return self._take_returned() if self._held and not self._closed else []

    def _take_returned(self) -> list[Block]:
        """Those that are now held by no one at all."""
        with self._lock:
            self._exporter.take(self._returned)
            unheld = []
            while self._returned:
                block = self._held.pop(self._returned.pop())
                assert block.exposure is not None
                block.exposure.count -= 1
                if block.exposure.is_dropped and not block.exposure.count:
                    unheld.append(block)
            return unheld

    def close(self) -> tuple[list[Region], set[int]]:
        """The memory that is still held, and the streams that may be using any that was lent."""
        with self._lock:
            self._closed = True
            self._exporter.detach()
        self._take_returned()
        held = [Region(block.address, block.size) for block in self._held.values() if block.size]
        exposures = [block.exposure for block in self._exposed if block.exposure]
        return held, {stream for exposure in exposures for stream in exposure.streams}

    def wait_until_returned(self) -> None:
        while self._held:
            self._exporter.wait()
            self._take_returned()


class _Everything:
    """Another thread cannot know which operations are over, so it counts none as over."""

    def __contains__(self, id: object) -> bool:
        return True


_EVERYTHING = _Everything()
