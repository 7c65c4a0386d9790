"""Calls users' functions on the run threads, when the engine says that their turn has come."""

import contextvars
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from .._arrays.exports import Permit
from .._engine import Engine
from .._engine.steps import Step, run_step
from .._interop.pytorch import ThreadState
from .._interop.streams import consumer_streams
from .._memory.device_pool import DevicePool
from .._ordering.block import Access
from .._ordering.dependencies import Lane, Streams
from .._ordering.failure import copy_of
from .._resources.resources import Resources
from .._scheduler.op import RUNNING, Hooks, Op
from .._scheduler.scheduler import Scheduler
from .stream import on_stream

_MOST_CAUSES = 8


class Caller:
    """What a function would have found, had it been called where `run` was."""

    def __init__(self, resources: Resources) -> None:
        ordinal = None if resources.backend.is_simulated else resources.ordinal
        self.context = contextvars.copy_context()
        self.torch = ThreadState.of_this_thread(ordinal)
        self.streams: Streams = {} if ordinal is None else consumer_streams(ordinal, None)


class Job:
    def __init__(
        self, function: Callable[[], Any], caller: Caller, permit: Permit, resources: Resources
    ) -> None:
        self.has_returned = False
        self.error: Exception | None = None
        self.on_return: Callable[[], None] | None = None
        self.result: Any = None
        self._function: Callable[[], Any] | None = function
        self._caller = caller
        self._permit = permit
        self._resources = resources

    def perform(self, stream: int) -> None:
        try:
            self.result = self._caller.context.copy().run(self._call, stream)
        except BaseException as error:
            self.error = _without_frames(error)
        self._function = None
        self.has_returned = True
        if self.on_return is not None:
            self.on_return()

    def _call(self, stream: int) -> Any:
        resources = self._resources
        assert self._function is not None
        resources.driver.enter_context(resources.context)
        self._permit.streams.add(stream)
        with ExitStack() as stack:
            stack.enter_context(resources.exports.permitting(self._permit))
            stack.enter_context(on_stream(resources.backend, stream))
            if self._caller.torch is not None:
                self._caller.torch.enter_modes(stack)
            return self._function()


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
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__
    ]
    if frames:
        new.add_note(
            "Raised on the run thread, in:\n" + "".join(traceback.format_list(frames)).rstrip()
        )
    return new


class Jobs:
    def __init__(self, scheduler: Scheduler, resources: Resources, pool: DevicePool) -> None:
        self._scheduler = scheduler
        self._resources = resources
        self._pool = pool
        self._threads = 0

    def submit(
        self,
        lane: Lane,
        name: str,
        function: Callable[[], Any],
        caller: Caller,
        accesses: Sequence[Access],
        permit: Permit,
        *,
        first: Sequence[Step] = (),
        needs: Sequence[int] = (),
        keep: object = None,
        followed_stream: int = 0,
        finish: Callable[[Any], Any] = lambda result: result,
    ) -> Op[Any]:
        """Queue the steps in `first`, and then a call of `function` on a stream.

        The operation gives what `finish` makes of the function's result.
        """
        resources = self._resources
        while self._threads < resources.run_threads:  # Most programs never need them.
            resources.lasting_streams.were_shown = True
            serve = partial(_serve, resources.engine, weakref.ref(self._scheduler))
            resources.start_thread("run", serve)
            self._threads += 1
        job = Job(function, caller, permit, resources)
        release = partial(self._release, permit, caller.streams)
        hooks = Hooks(None, release, lambda: finish(job.result), job)
        steps = [*first, run_step()]
        op = self._scheduler.submit(
            lane, name, RUNNING, steps, accesses, None, keep, hooks, needs, followed_stream
        )
        lane.filler = op._id
        return op

    def _release(self, permit: Permit, streams: Streams) -> None:
        if permit.lent:
            self._pool.collect_some()  # Which ends the exports that were dropped.
            self._resources.exports.follow_escaped(permit, streams)
        permit.clear()


def _serve(engine: Engine, scheduler: "weakref.ref[Scheduler]") -> None:
    """The reference is weak, so that a device that was dropped unclosed can still be freed."""
    while run := engine.next_run():
        engine.end_run(run[0], not _perform(scheduler(), *run))


def _perform(scheduler: Scheduler | None, id: int, stream: int) -> bool:
    op = None if scheduler is None else scheduler.ops.get(id)
    job = None if op is None else op._hooks.job
    if job is None:  # The device was closed without waiting.
        return False
    job.perform(stream)
    return job.error is None
