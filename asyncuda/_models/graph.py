"""A captured function, and its calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays.array import DeviceArray, access_to, block_of, layout_of, ptr_of
from .._arrays.layout import Layout
from .._copies.builder import Array
from .._cuda.driver import LARGEST_UNPINNED
from .._engine import address
from .._engine.steps import DOWNLOAD, UPLOAD
from .._errors import ChangedError
from .._interop.streams import TorchMark
from .._scheduler.block import Access
from .._scheduler.lane import OVERWRITE, READ, UPDATE, Lane
from .._scheduler.op import BORROWING, KERNEL, Op, Operation
from .._turns.stream import CurrentStreams
from .._turns.turns import Job, Turns
from .._turns.window import Window
from .examples import Examples
from .held import Held
from .outputs import Outputs
from .run import name_of
from .services import Services
from .staleness import Watch

Copy = Callable[[int, int, int, int], None]


@dataclass
class Captured:
    """Each call holds this until it ends, so that `free` never cuts one short."""

    fn: object  # It keeps the model alive.
    services: Services
    examples: Examples
    outputs: Outputs
    watch: Watch
    held: Held
    keep: object  # Its lease releases `held`.
    calls: int = 0
    launches: int = 0
    checked: tuple[int, int] = (0, 0)  # At the last check: `calls`, and the turns' `changes`.


class Call(Job):
    """One launch, with its arguments' copies in and its results' copies out."""

    is_launch = True

    def __init__(self, captured: Captured, name: str, streams: CurrentStreams) -> None:
        reaches = (captured.fn, captured.examples.objects) if captured.held.writes_state else None
        super().__init__(streams, reaches)
        self.likeness = id(captured)
        self.is_in_line = len(captured.held.recordings) == 1
        self.accesses: list[Access] = list(captured.held.accesses_of_a_call(self.streams.all))
        # The driver's call, where it starts to write, its source and its bytes. The inputs lie side
        # by side, so places count from the first, and one copy may fill several.
        self.sources: list[tuple[Copy, int, int, int]] = []
        self.targets: list[tuple[Copy, int]] = []  # For each output.
        self.written: list[tuple[int, int]] = []  # The inputs that are copied back, and where to.
        self.keep: list[object] = []
        self.results: list[Any] = []
        self._captured: Any = captured
        self._number = captured.calls = captured.calls + 1
        self._outputs, self._name = captured.outputs, name
        self._window: Window | None = None
        self._late: Exception | None = None

    def submit(
        self, lane: Lane, kind: int, is_ready: bool, *, has_caller: bool = True
    ) -> Operation[Any]:
        """A batch has no caller, whose next line it would have to come before."""
        captured: Captured = self._captured
        turns = captured.services.turns
        # Calls that overlap gain nothing by a launch now, and a crowd of them would hold the loop.
        is_free = turns.is_free(is_launch=True) if self.is_in_line else turns.is_idle()
        at_once = is_ready and is_free and not captured.services.resources.backend.is_paused()
        op = turns.submit(
            lane,
            self._name,
            kind,
            self,
            self.accesses,
            followed=self.streams.all,
            at_once=at_once,
        )
        # Nothing holds an update back while a call that overlaps others is on the GPU.
        is_settled = op.is_done or (self.has_returned and self.is_in_line)
        if has_caller and captured.watch.versioned and not is_settled:
            self._window = Window(captured.watch.versioned, turns, self)
        return op

    def perform(self, turns: Turns) -> None:
        captured: Captured = self._captured
        held, watch, resources = captured.held, captured.watch, captured.services.resources
        if self.is_in_line:
            self._check_window()
        # One check serves all the overlapping calls that were made before it. They come before any
        # later change to the model, unless that is a turn's, or their windows notice it.
        calls, changes = captured.checked
        must_check = self.is_in_line or self._number > calls or turns.changes != changes
        # A graph that changes nothing is checked while the GPU works, and its answer then dropped.
        checks_first = held.writes_state or self.written or resources.backend.is_simulated
        if must_check:
            watch.check_addresses()
            if checks_first:
                watch.check_values()
        recording = held.recordings[captured.launches % len(held.recordings)]
        captured.launches += 1
        if self.is_in_line:
            stream = self.streams.main
            turns.follow_last(self)
        else:
            stream = recording.stream
            turns.branch_off(self, stream)
        self.queued_on = stream
        driver, moved = resources.driver, captured.services.scheduler.moved_by_callers
        for copy, offset, source, nbytes in self.sources:
            if nbytes:
                copy(ptr_of(recording.inputs[0]) + offset, source, nbytes, stream)
                moved[UPLOAD] += nbytes if copy == driver.copy_up else 0
        recording.launch(stream)
        layouts = self._outputs.layouts
        for (copy, target), source, layout in zip(
            self.targets, recording.outputs, layouts, strict=True
        ):
            if layout.nbytes:
                copy(target, source, layout.nbytes, stream)
                moved[DOWNLOAD] += layout.nbytes if copy == driver.copy_down else 0
        for position, target in self.written:
            x = recording.inputs[position]
            driver.copy_within(target, ptr_of(x), x.nbytes, stream)
        if self.is_in_line:
            turns.join(self)
        if must_check:
            if not checks_first:
                watch.check_values()
            captured.checked = captured.calls, turns.changes

    def note_wait(self) -> None:
        if self._window is not None and self.is_in_line:
            self._window.close()

    def _check_window(self) -> None:
        window, self._window = self._window, None
        if window is not None and (tensor := window.close()) is not None:
            raise ChangedError(
                f"{self._name}: {self._captured.watch.path_of(tensor)} was changed before the call "
                "had used it. Await the call first, or make the change through gpu.run()."
            )

    def release(self) -> None:
        try:
            self._check_window()
        except ChangedError as error:
            self._late = error.with_traceback(None)
        self._captured, self.keep, self.accesses = None, [], []

    def result(self) -> Any:
        if self._late is not None:
            raise ChangedError(*self._late.args)
        return self._outputs.rebuild(self.results)


class Graph:
    """A function that `await gpu.capture(...)` has recorded. Call it like the function."""

    def __init__(self, fn: object, services: Services, *parts: Any) -> None:
        self._name = name_of(fn)
        self._label = f"graph({self._name})"
        self._scheduler = services.scheduler
        self._captured: Captured | None = Captured(fn, services, *parts)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Op[Any]:
        """Queue one replay. It gives new device arrays, structured like the function's result.

        Arrays, on the host or the device, must have the examples' shapes and dtypes. Other values
        must equal the examples'.

        If cancelled before it is launched, reading its `writes` raises `AbortedError`.
        """
        lane, captured = self._scheduler.enter(), self._captured
        if captured is None:
            raise ValueError(f"{self!r} was already freed; capture the function again.")
        services = captured.services
        captured.watch.check_context()
        call = Call(
            captured, self._label, CurrentStreams.of_this_thread(services.resources.backend)
        )
        mark = TorchMark(as_fence=True, callers=call.streams.all)
        arrays = captured.examples.arrays_in(args, kwargs, self._label, mark)
        if captured.held.changed_inputs and len(arrays) > 1:
            captured.examples.check_are_apart(arrays, captured.held.changed_inputs, self._label)
        uses_host = self._bind_inputs(call, captured, lane, arrays)
        for layout in captured.outputs.layouts:
            call.results.append(x := services.pool.new_array(layout))
            call.targets.append((services.resources.driver.copy_within, ptr_of(x)))
            call.accesses.append((block_of(x, self._label), None, OVERWRITE))
        if services.turns.is_free(is_launch=True):  # Or the caller's next line could get ahead.
            services.pool.wait_until_mapped(call.results)
        is_ready = not call.first and self._scheduler.is_ready(
            lane, call.accesses, call.streams.all, call.is_in_line
        )
        return call.submit(lane, BORROWING if uses_host else KERNEL, is_ready)

    def _bind_inputs(self, call: Call, captured: Captured, lane: Lane, arrays: list[Array]) -> bool:
        """Returns whether the operation goes on using the caller's host memory."""
        scheduler, services = self._scheduler, captured.services
        driver, layouts = services.resources.driver, captured.examples.layouts
        on_host = [each.nbytes for each in arrays if type(each) is not DeviceArray]
        # Otherwise the task's earlier work may yet fill them, which an upload allows for.
        reads_now = sum(on_host) <= LARGEST_UNPINNED and scheduler.is_host_settled(lane)
        if reads_now and len(on_host) == len(arrays) and (joined := captured.examples.join(arrays)):
            call.keep.append(joined)
            call.sources.append((driver.copy_up, 0, address(joined), len(joined)))
            return False
        builder = after = None
        offsets = captured.examples.offsets
        for position, (array, layout) in enumerate(zip(arrays, layouts, strict=True)):
            if not isinstance(array, DeviceArray):
                if reads_now and layout.contiguous:
                    call.keep.append(own := np.array(array, layout.dtype, order="C"))
                    call.sources.append(
                        (driver.copy_up, offsets[position], address(own), own.nbytes)
                    )
                    continue
                is_written = False
            else:
                is_written = captured.held.written_inputs[position] and bool(layout.nbytes)
                mode = UPDATE if is_written else READ
                call.accesses.append(access_to(array, scheduler, self._label, mode))
            source = array
            if not (isinstance(source, DeviceArray) and _lies_like(source, layout)):
                builder = builder or services.transfers.new_builder()
                [source] = builder.copy_as([layout], [array])
                if is_written:
                    after = after or services.transfers.new_builder()
                    after.copy(source, array)
            call.keep.append(source)
            call.sources.append(
                (driver.copy_within, offsets[position], ptr_of(source), layout.nbytes)
            )
            if is_written:
                call.written.append((position, ptr_of(source)))
        if builder is None:
            return False
        call.first, call.then = builder.steps.in_order(), after.steps.in_order() if after else ()
        call.accesses += [each for each in builder.steps.accesses if each[2] == OVERWRITE]
        call.keep += builder.steps, after
        return bool(builder.steps.keep)

    def free(self) -> None:
        """Release its graphs and their memory. Calls that are already queued still finish."""
        self._captured = None

    def __repr__(self) -> str:
        return f"<asyncuda.Graph {self._name}>"


def _lies_like(array: DeviceArray, layout: Layout) -> bool:
    return array.strides == layout.strides or (layout_of(array).contiguous and layout.contiguous)
