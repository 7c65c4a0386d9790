"""What `gpu.batcher` returns: entering it tries the function, and captures every shape."""

import contextvars
import math
from collections.abc import Callable, Generator
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

import numpy as np

from .._arrays.layout import new_layout
from .._copies.result import Convert
from .._interop.pytorch import to_torch
from .._memory.pinned_pool import PinnedPool
from .._models.capture import Capturer
from .._models.graph import Captured
from .._models.outputs import CAPTURE
from .._models.run import Caller, name_of, run
from .._models.services import Services
from .._models.uses import check_call
from .._turns.stream import CurrentStreams
from .._util import brief, whole_number
from .answers import Answers
from .batch_sizes import Shapes
from .batcher import Batcher
from .batches import STAGED_BYTES, Model, Slot
from .pinned_rows import PinnedRows
from .probe import Probe
from .samples import BATCHER, Samples
from .trial_batches import Example

_T = TypeVar("_T")
_IN_FLIGHT = 2  # One batch is computed, and the next is queued behind it.


class BatcherEntry:
    """Await it, or enter it. Wrong arguments have been refused by then."""

    def __init__(
        self,
        services: Services,
        capturer: Capturer,
        pinned: PinnedPool,
        fn: Callable[[Any], Any],
        example: object,
        shapes: Shapes,
        *,
        pad: object,
        max_wait: float,
        max_queue: int,
        capture: bool,
        check: bool,
        convert: Convert | None,
    ) -> None:
        services.scheduler.enter()
        check_call(BATCHER, fn, None, convert)
        if not (isinstance(max_wait, int | float | np.number) and 0 <= max_wait < math.inf):
            raise ValueError(f"{BATCHER}: max_wait must be some seconds, not {brief(max_wait)}.")
        self._limits = float(max_wait), whole_number(max_queue, f"{BATCHER}: max_queue", 1)
        self._services, self._capturer, self._pinned = services, capturer, pinned
        self._fn, self._shapes, self._captures, self._checks = fn, shapes, capture, check
        self._given = example
        self._samples = Samples(example, pad, shapes.longest, takes_others=not capture)
        self._convert = convert or (to_torch if self._samples.has_tensors else None)
        self._example = Example(self._samples, shapes, *self._samples.read(example, BATCHER))
        self._caller, self._context = Caller(has_gradients=False), contextvars.copy_context()
        self._streams = CurrentStreams.of_this_thread(services.resources.backend)

    def __await__(self) -> Generator[Any, Any, Batcher]:
        return self._open().__await__()

    async def __aenter__(self) -> Batcher:
        self._batcher = await self._open()
        return self._batcher

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not isinstance(error, GeneratorExit):  # There is no loop left to wait on.
            await self._batcher._close(withdraws=error is not None)

    async def _open(self) -> Batcher:
        try:
            return await self._set_up()
        except Exception as error:
            shortest = min(self._shapes.lengths[0], self._example.tried_length)
            is_fns_own = not str(error).startswith((BATCHER, CAPTURE))
            if "cannot be captured" in str(error):
                error.add_note(f"{BATCHER} can serve such a function with capture=False.")
            if is_fns_own and self._example.length > shortest:
                error.add_note(
                    f"{BATCHER} cuts the example, of length {self._example.length}, for shorter "
                    f"batches. If fn cannot take that, give one shorter than {shortest}."
                )
            raise

    async def _set_up(self) -> Batcher:
        answers, graphs = await self._try_it(), dict[tuple[int, int], Captured]()
        if self._captures and answers.row_lists:
            raise ValueError(
                f"{BATCHER}: the result{answers.row_lists[0]} is a list with an item for each row, "
                "which a graph cannot fill; return arrays, or pass capture=False."
            )
        if answers.cut_axes:
            self._samples.need_one_length()
            self._samples.read(self._given, BATCHER)
        for rows, length in self._shapes.biggest_first() if self._captures else ():
            example = [self._example.cut(length)]
            batch = self._samples.batch(self._samples.on_host(example, rows, length), example)
            start = partial(
                self._capturer.capture, self._fn, (batch,), None, 1, (), (), self._convert
            )
            captured = (await self._as_at_the_call(partial(start, has_caller=False)))._captured
            assert captured is not None
            if captured.held.writes_state and self._checks and rows > 2:
                raise ValueError(
                    f"{BATCHER}: fn changes state at every call, which would count a batch's spare "
                    "rows too. Pass capture=False, which has none, or check=False."
                )
            graphs[rows, length] = captured
        for captured in graphs.values():  # A later shape may have replaced a table of the model's.
            captured.watch.check_addresses()
            captured.watch.check_values()
        size = min(STAGED_BYTES, self._pinned.limit // 32) // 256 * 256 * self._captures
        slots = [
            Slot(await self._pinned.new_array(new_layout((2, size), np.uint8)))
            for _ in range(_IN_FLIGHT)
        ]
        if self._captures and not self._shapes.longest:
            layouts, rows = self._samples.layouts(1, 0), self._shapes.most_rows[0]
            fd = self._services.scheduler.wakeups.wakeup_fd
            self._samples.pinned_rows = await PinnedRows.for_samples(
                layouts, rows, self._pinned, fd
            )
        self._services.scheduler.enter()
        name, parts = f"batcher({name_of(self._fn)})", (self._samples, answers, graphs)
        model = Model(
            self._services, self._fn, self._convert, name, self._caller, self._streams, *parts
        )
        return Batcher(model, self._shapes, slots, *self._limits, self._context.copy())

    async def _try_it(self) -> Answers:
        services, samples, batches = self._services, self._samples, []
        # Varying a big image takes a good part of a second.
        probe = await services.scheduler.wakeups.run(
            services.resources.driver_thread.submit,
            partial(Probe, self._example, checks=self._checks),
        )
        for trial in probe.trials.values():
            on_host = samples.on_host(trial.samples, len(trial.samples), trial.length)
            arrays = await services.transfers.upload(on_host)
            batches.append(samples.batch(arrays, trial.samples))
        call = partial(probe.run, self._fn, name_of(self._fn), services.resources.backend)
        start = partial(run, services, call, tuple(batches), None, (), (), self._convert, None)
        answers: Answers = await self._as_at_the_call(start)
        return answers

    def _as_at_the_call(self, start: Callable[[], _T]) -> _T:
        """On a blocking device, this is the loop's thread, which has other modes and streams."""
        with self._streams.entered(self._services.resources.ordinal):
            return self._caller.in_its_modes(start)
