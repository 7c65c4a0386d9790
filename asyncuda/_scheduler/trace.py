"""Records when each operation was queued, staged and run."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .._engine.completions import Timed
from .._engine.steps import COPY, DOWNLOAD, LAUNCH, TURN, UPLOAD, Step, bytes_copied, kind_of
from .._loop.backends import Loop
from .nvtx import Ranges, ranges_if_profiled
from .op import INTERNAL, Operation
from .trace_formats import Span, to_perfetto, to_svg

_FORMATS = {".json": to_perfetto, ".svg": to_svg}
_KINDS = {UPLOAD: "upload", DOWNLOAD: "download", LAUNCH: "kernel", TURN: "kernel"}
_OWN_STEPS = {
    "gpu.upload()": UPLOAD,
    "gpu.stack()": UPLOAD,
    "gpu.download()": DOWNLOAD,
    "gpu.copy()": COPY,
}


class Trace:
    """The operations called inside a `with gpu.trace()` block, from any task."""

    def __init__(self, refresh: Callable[[], None]) -> None:
        self._refresh = refresh
        self._start = time.monotonic_ns()
        self._spans: list[Span] = []

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.json` for Perfetto, or an `.svg` to look at. Times are as the host saw them."""
        path = Path(path)
        if path.suffix.lower() not in _FORMATS:
            raise ValueError(f"A trace is saved as .json or .svg, not as {path.name!r}.")
        with suppress(RuntimeError):  # Off the loop, what is already known will do.
            self._refresh()
        render = _FORMATS[path.suffix.lower()]
        path.write_text(render(list(self._spans), self._start), encoding="utf-8")


class Tracer:
    def __init__(
        self, loop: Loop, time_operations: Callable[[bool], None], refresh: Callable[[], None]
    ) -> None:
        self.traces: list[Trace] = []  # Those that are recording.
        self.untimed: dict[int, Span] = {}
        self._loop = loop
        self._time_operations = time_operations
        self._refresh = refresh
        self._ranges: Ranges | None = None

    @contextmanager
    def recording(self) -> Iterator[Trace]:
        self._ranges = self._ranges or ranges_if_profiled()
        trace = Trace(self._refresh)
        self.traces.append(trace)
        self._time_operations(True)
        try:
            yield trace
        finally:
            self._time_operations(False)
            self.traces.remove(trace)

    def submitted(self, op: Operation[Any], steps: Sequence[Step]) -> None:
        task: Any = self._loop.current_task()
        if op.kind == INTERNAL:
            lane, label = 0, "asyncuda"
        else:
            lane = op.lane.id
            label = task.get_name() if hasattr(task, "get_name") else getattr(task, "name", "loop")
        name = op.name.removesuffix(".launch()").removeprefix("gpu.").removesuffix("()")
        if op.name in _OWN_STEPS:  # The others only prepare for it, as by sending an index.
            steps = [step for step in steps if kind_of(step) == _OWN_STEPS[op.name]][-1:]
        kinds = [_KINDS[kind] for kind in map(kind_of, steps) if kind in _KINDS]
        kind = "kernel" if "kernel" in kinds else next(iter(kinds), "other")
        nbytes = max([op.hooks.job.nbytes if op.hooks.job else 0, *map(bytes_copied, steps)])
        span = Span(name, kind, lane, str(label), nbytes, time.monotonic_ns())
        self.untimed[op.id] = span
        if self._ranges is not None:
            self._ranges.start(op.id, name, kind, nbytes)
        for trace in self.traces:
            trace._spans.append(span)

    def timed(self, timed: Timed) -> None:
        if span := self.untimed.pop(timed.id, None):
            _, span.started, span.issued, span.crossed, span.ended = timed
        if self._ranges is not None:
            self._ranges.end(timed.id)
