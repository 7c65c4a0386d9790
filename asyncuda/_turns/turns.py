"""Runs and graph calls take turns to queue their work, as they would on one thread.

The engine decides whose turn it is. This module does what a turn is for, on a run thread or on the
loop, and keeps the work of one turn behind that of the last where their streams differ.
"""

import os
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from .._cuda.resources import Resources
from .._engine import Engine
from .._engine.steps import BY_LOOP, Step, turn_step
from .._errors import AbortedError, CudaError
from .._scheduler.block import Access
from .._scheduler.failure import copy_of
from .._scheduler.lane import Lane, Streams
from .._scheduler.op import RUNNING, Hooks, Operation
from .._scheduler.scheduler import Scheduler
from .overwrites import Overwrites
from .stream import CurrentStreams

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_CAUSES = 8
_MOST_LAUNCHES = 8  # A launch blocks once its stream is full, which took 45 of ResNet-50.


class Job:
    """What one operation does in its turn."""

    taker = BY_LOOP
    is_in_line = True  # Whether its work is ordered with that of the turns before and after it.
    is_launch = has_returned = is_queued = False
    error: Exception | None = None
    on_return: Callable[[], None] | None = None
    on_end: Callable[[], None] | None = None
    nbytes = 0
    event = likeness = 0  # Jobs of one likeness take about equally long on the GPU.
    first: Sequence[Step] = ()  # The operation's steps before the turn, and after it.
    then: Sequence[Step] = ()

    def __init__(self, streams: CurrentStreams, reaches: object) -> None:
        self.streams = streams
        self.queued_on = streams.main  # All of its work is on this, or this waits for it.
        self.reaches = reaches  # Whatever it can change is to be found from here.

    def step(self) -> Step:
        return turn_step(self.streams.main, self.taker, self.is_in_line, self.likeness)

    def perform(self, turns: "Turns") -> None:
        """Queue the work."""
        raise NotImplementedError

    def result(self) -> Any:
        raise NotImplementedError

    def note_wait(self) -> None:
        """Someone has begun to wait for the operation."""

    def release(self) -> None:
        """The operation is over."""


class Turns:
    def __init__(self, scheduler: Scheduler, resources: Resources) -> None:
        self.active: set[Job] = set()  # Those that have the turn now.
        # The next turn that may change anything fills this with its job, what that reaches, and
        # the next such list. So whoever keeps it can later find all that came after.
        self.next_change: list[Any] = []
        self.changes = 0  # How many such turns there have been.
        self._scheduler = scheduler
        self._resources = resources
        self._driver = resources.driver
        self._waiting: set[Job] = set()  # Those that have yet to queue their work.
        self.overwrites = Overwrites(scheduler, self._waiting)
        self._unfinished: set[Job] = set()
        self._launches: set[Job] = set()  # Graphs' calls, from their turn until they are done.
        self._last: Streams = {}  # Where the work of the last turn in line went.
        self._beside: Streams = {}  # Where graphs' copies have been launched since then.
        self._idle_events: list[int] = []
        self._threads = 0
        scheduler.wakeups.take_turns = self._take_the_loops

    def is_free(self, is_launch: bool = False) -> bool:
        return not (self._waiting or (is_launch and len(self._launches) >= _MOST_LAUNCHES))

    def is_idle(self) -> bool:
        """Whether the work of every turn so far is over."""
        return not self._unfinished

    def submit(
        self,
        lane: Lane,
        name: str,
        kind: int,
        job: Job,
        accesses: Sequence[Access],
        *,
        keep: object = None,
        needs: Iterable[int] = (),
        followed: Iterable[int] = (),
        at_once: bool = False,
    ) -> Operation[Any]:
        """With `at_once`, the caller knows that the turn is free and the operation is ready."""
        resources = self._resources
        while kind == RUNNING and self._threads < resources.run_threads:
            # The threads start with the first run, since most programs make none.
            enter = partial(self._driver.enter_context, resources.context)
            serve = partial(_serve, resources.engine, enter, weakref.ref(self))
            resources.start_thread("run", serve)
            self._threads += 1
        steps = [*job.first, job.step(), *job.then]
        hooks = Hooks(None, partial(self._release, job), job.result, job)
        try:
            self._unfinished.add(job)
            self._waiting.add(job)
            op = self._scheduler.submit(
                lane,
                name,
                kind,
                steps,
                accesses,
                keep=keep,
                hooks=hooks,
                needs=needs,
                followed=followed,
            )
        except BaseException:
            self._waiting.discard(job)
            self._unfinished.discard(job)
            raise
        if kind == RUNNING:
            lane.filler = op.id
        elif at_once:
            resources.engine.take_turn(self._perform, op.id)
        return op

    def follow_last(self, job: Job) -> None:
        """Put the job's streams in line, and each behind the other."""
        streams = job.streams.all
        if self._beside or len(streams) > 1 or streams.keys() != self._last.keys():
            self._wait(job, job.streams.main, self._last | self._beside)
            self.join(job)
            self._last, self._beside = streams, {}

    def branch_off(self, job: Job, stream: int) -> None:
        """Have the stream follow the line, and the next turn in line follow the stream."""
        self._wait(job, stream, self._last | job.streams.all)
        self._beside[stream] = None

    def join(self, job: Job) -> None:
        main, streams = job.streams.main, job.streams.all
        if len(streams) > 1:
            self._wait(job, main, streams)
            for stream in streams:
                self._wait(job, stream, [main])

    def _wait(self, job: Job, stream: int, others: Iterable[int]) -> None:
        for other in others:
            if other != stream:
                self._driver.record(job.event, other)
                self._driver.wait_for_event(stream, job.event)

    def _take_the_loops(self) -> None:
        """Only between the program's own steps, so that no launch sees half of an update."""
        # One at a time, so that other tasks get in between. The engine wakes the loop for the next.
        if self._unfinished and len(self._launches) < _MOST_LAUNCHES:
            self._resources.engine.take_turn(self._perform, 0)

    def _perform(self, id: int) -> tuple[int, bool]:
        op = self._scheduler.ops.get(id)
        job = None if op is None else op.hooks.job
        if not isinstance(job, Job):  # The device was closed without waiting.
            return 0, False
        driver, event = self._driver, 0
        try:
            self.active.add(job)
            if job.reaches is not None:
                self.note_change(job, job.reaches)
            if job.is_launch:
                self._launches.add(job)
            elif self.overwrites.untold and job.taker != BY_LOOP:
                self.overwrites.before_run(id)
            driver.push_context(self._resources.context)
            try:
                job.event = job.event or self._new_event()
                job.perform(self)
            finally:
                event = driver.try_record(job.event, job.queued_on)
                driver.pop_context()
            job.is_queued = job.is_in_line and not job.then
        except BaseException as error:
            if job.taker == BY_LOOP and not isinstance(error, Exception):
                job.error = AbortedError("The call was interrupted.")
                raise
            job.error = _without_frames(error)
        finally:
            self.active.discard(job)
            self._waiting.discard(job)
            job.has_returned = True
            if job.on_return is not None:
                job.on_return()
        return event, job.error is None

    def note_change(self, job: Job | None, reaches: object) -> None:
        """For a change that keeps its order with the calls that wait."""
        later: list[Any] = []
        entry, self.next_change = self.next_change, later
        entry += job, reaches, later
        self.changes += 1

    def _new_event(self) -> int:
        try:
            return self._idle_events.pop()
        except IndexError:
            event = self._driver.create_event()
            self._resources.teardown.at_release(partial(self._driver.destroy_event, event))
            return event

    def _release(self, job: Job) -> None:
        self._waiting.discard(job)
        self._unfinished.discard(job)
        if job in self._launches:
            if len(self._launches) >= _MOST_LAUNCHES:
                self._scheduler.wakeups.wakeup_fd.signal()
            self._launches.discard(job)
        if job.event and job.has_returned:
            self._idle_events.append(job.event)
        job.reaches = None
        job.release()
        on_end, job.on_end = job.on_end, None
        if on_end is not None:
            on_end()


def _serve(engine: Engine, enter: Callable[[], None], turns: "weakref.ref[Turns]") -> None:
    """The reference is weak, so that a device that was dropped unclosed can still be freed."""

    def perform(id: int) -> tuple[int, bool]:
        owner = turns()
        return (0, False) if owner is None else owner._perform(id)

    with suppress(CudaError):  # The device is lost, which each turn will report.
        enter()
    while engine.take_turn(perform, None):
        pass


def _without_frames(error: BaseException) -> Exception:
    """A failure lasts as long as the arrays that it marks, which its frames would keep alive."""
    new = _detached(error, _MOST_CAUSES)
    if isinstance(new, Exception) and not isinstance(new, StopIteration | StopAsyncIteration):
        return new
    failure = RuntimeError(f"The function raised {type(error).__name__}.")
    failure.__cause__ = new
    return failure


def _detached(error: BaseException, causes: int) -> BaseException:
    new = copy_of(error)
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if cause is not None and causes:
        new.__cause__ = _detached(cause, causes - 1)
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [each for each in frames if not each.filename.startswith(_PACKAGE)]
    if frames:
        new.add_note("Raised in its turn, in:\n" + "".join(traceback.format_list(frames)).rstrip())
    return new
