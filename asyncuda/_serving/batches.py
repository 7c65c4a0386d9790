"""Sends one batch through the model as one operation: by a graph, or by a run."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays.array import DeviceArray, block_of, ptr_of
from .._arrays.layout import Layout, offsets_of
from .._copies.result import Convert
from .._engine import address
from .._engine.steps import DOWNLOAD, UPLOAD, Segment, Step, copy_step, packed_segments, segment
from .._models.graph import Call, Captured, Copy
from .._models.run import Caller, Run
from .._models.services import Services
from .._scheduler.block import Access
from .._scheduler.exports import Permit
from .._scheduler.lane import OVERWRITE, Lane
from .._scheduler.op import KERNEL, RUNNING, Operation
from .._turns.stream import CurrentStreams
from .._util import KiB
from .answers import Answers, bring_down
from .samples import Parts, Samples

# Up to this much of a batch, each way, is copied by the loop and crosses on the model's stream.
# More goes through the engine, whose threads copy it while the last batch is computed.
STAGED_BYTES = 512 * KiB
_MOST_DIRECT = 32  # Copies from pinned rows that the loop queues itself, at 4 µs each.


class Staging:
    """Where one shape's arrays lie in a slot's pinned memory. A side that does not fit has none."""

    def __init__(self, pinned: NDArray[np.uint8], captured: Captured) -> None:
        driver, (up, down) = captured.services.resources.driver, pinned
        inputs, outputs = captured.examples.layouts, captured.outputs.layouts
        self.inputs = [up[at : at + layout.nbytes].data for layout, at in _offsets(inputs, len(up))]
        self.source = driver.copy_up, 0, address(up), sum(each.block_bytes for each in inputs)
        places = _offsets(outputs, len(down))
        self.outputs = [np.ndarray(each.shape, each.dtype, down, at) for each, at in places]
        self.targets: list[tuple[Copy, int]] = [
            (driver.copy_down, address(down) + at) for _, at in places
        ]


def _offsets(layouts: list[Layout], room: int) -> list[tuple[Layout, int]]:
    offsets = offsets_of(layouts)
    return list(zip(layouts, offsets, strict=False)) if offsets[-1] <= room else []


@dataclass(eq=False)
class Slot:
    """What one batch uses while it is under way."""

    pinned: NDArray[np.uint8]
    lane: Lane = field(default_factory=Lane)
    stagings: dict[tuple[int, int], Staging] = field(default_factory=dict)  # By shape.


@dataclass
class Model:
    """The function, as it was at the batcher's entry."""

    services: Services
    fn: Callable[[Any], Any]
    convert: Convert | None
    name: str
    caller: Caller
    streams: CurrentStreams
    samples: Samples
    answers: Answers
    graphs: dict[tuple[int, int], Captured]  # By rows and length. Empty if it is not captured.

    def send(
        self,
        slot: Slot,
        samples: Sequence[Parts],
        shape: tuple[int, int],
        on_end: Callable[[], None],
        is_alone: bool,
    ) -> tuple[Operation[Any], Callable[[Sequence[int]], list[Any]]]:
        """Returns the operation, and what then gives the answers for samples of given lengths."""
        columns = self.samples.columns(samples, *shape)
        if not self.graphs:
            return self._send_by_run(slot, samples, columns, shape, on_end)
        captured, services = self.graphs[shape], self.services
        driver, call = services.resources.driver, Call(captured, self.name, self.streams)
        call.on_end = on_end
        staging = slot.stagings.get(shape)
        if staging is None:
            staging = slot.stagings[shape] = Staging(slot.pinned, captured)
        offsets, is_few = captured.examples.offsets, shape[0] * len(columns) <= _MOST_DIRECT
        if is_alone and is_few and self.samples.are_pinned(samples):
            # With no batch to overlap, the way through the engine would only be longer.
            call.sources = [
                (driver.copy_up, offset + number * len(row), address(row), len(row))
                for column, offset in zip(columns, offsets, strict=False)
                for number, row in enumerate(column)
            ]
        elif staging.inputs:
            for place, column in zip(staging.inputs, columns, strict=True):
                place[:] = b"".join(column)
            call.sources.append(staging.source)
        else:
            arrays, call.first = self._upload(columns, captured.examples.layouts, call.accesses)
            call.sources = [
                (driver.copy_within, at, ptr_of(x), x.nbytes)
                for x, at in zip(arrays, offsets, strict=False)
            ]
            call.keep += arrays, columns
        outputs, call.targets = staging.outputs, staging.targets
        if not outputs:
            outputs, call.targets, call.then = self._download(captured.outputs.layouts, call)
        call.keep += slot.pinned, samples
        is_ready = not call.first and services.scheduler.is_ready(
            slot.lane, call.accesses, self.streams.all
        )
        op = call.submit(slot.lane, KERNEL, is_ready, has_caller=False)
        return op, partial(self.answers.split, outputs, must_copy=bool(staging.outputs))

    def _new_array(self, layout: Layout, accesses: list[Access]) -> DeviceArray:
        x = self.services.pool.new_array(layout)
        accesses.append((block_of(x, self.name), None, OVERWRITE))
        return x

    def _upload(
        self, columns: list[list[bytes]], layouts: list[Layout], accesses: list[Access]
    ) -> tuple[list[DeviceArray], list[Step]]:
        arrays = [self._new_array(layout, accesses) for layout in layouts]
        segments = []
        for x, column in zip(arrays, columns, strict=True):
            if size := len(column[0]):
                table = array("q", [each for row in column for each in (address(row), size, size)])
                segments.append(packed_segments(ptr_of(x), table.tobytes(), x.nbytes))
        return arrays, [copy_step(UPLOAD, segments)] if segments else []

    def _download(
        self, layouts: list[Layout], call: Call
    ) -> tuple[list[NDArray[Any]], list[tuple[Copy, int]], list[Step]]:
        hosts, targets, segments = [], list[tuple[Copy, int]](), list[Segment]()
        for layout in layouts:
            x = self._new_array(layout, call.accesses)
            hosts.append(host := self.services.transfers.results.new(layout))
            targets.append((self.services.resources.driver.copy_within, ptr_of(x)))
            call.keep += x, host
            if layout.nbytes:
                segments.append(segment(ptr_of(x), address(host), layout.nbytes))
        return hosts, targets, [copy_step(DOWNLOAD, segments)] if segments else []

    def _send_by_run(
        self,
        slot: Slot,
        samples: Sequence[Parts],
        columns: list[list[bytes]],
        shape: tuple[int, int],
        on_end: Callable[[], None],
    ) -> tuple[Operation[Any], Callable[[Sequence[int]], list[Any]]]:
        accesses: list[Access] = []
        arrays, steps = self._upload(columns, self.samples.layouts(*shape), accesses)

        def call() -> list[Any]:
            given = arrays if self.convert is None else list(map(self.convert, arrays))
            made = self.fn(self.samples.batch(given, samples))
            result = bring_down(made, self.services.resources.backend, self.streams.main)
            result = result.with_whole(self.answers.row_lists)
            self.answers.check_rows(result, len(samples))
            moved = sum(result.leaves[at].nbytes for at in self.answers.arrays)
            self.services.scheduler.moved_by_callers[DOWNLOAD] += moved
            return result.leaves

        job = Run(self.services, call, self.streams, Permit(accesses), self.caller)
        job.first, job.reaches, job.on_end = steps, self.fn, on_end
        op = self.services.turns.submit(slot.lane, self.name, RUNNING, job, accesses, keep=columns)
        return op, lambda lengths: self.answers.split(job.result(), lengths, must_copy=False)
