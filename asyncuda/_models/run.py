"""`gpu.run`."""

import contextvars
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from .._arrays.array import DeviceArray
from .._copies.result import Convert
from .._cuda.resources import Resources
from .._engine.steps import BY_RUN
from .._interop.foreign import check_not_op
from .._interop.pytorch import Modes
from .._scheduler.exports import Permit
from .._scheduler.op import RUNNING, Operation
from .._turns.stream import CurrentStreams, show_stream
from .._turns.turns import Job, Turns
from .arguments import RUN, Argument
from .services import Services
from .uses import Uses, check_call

_T = TypeVar("_T")
_SHORT = 50e-6  # Seconds.


class Caller:
    """What a function would have found, had it been called where this is made."""

    def __init__(self, *, has_gradients: bool = True) -> None:
        self._context = contextvars.copy_context()
        self._modes = Modes.of_this_thread()
        if self._modes is not None and not has_gradients:
            self._modes = self._modes._replace(grad=False)

    def in_its_modes(self, function: Callable[[], _T]) -> _T:
        context = self._context.copy()
        return (
            context.run(function)
            if self._modes is None
            else context.run(self._modes.call, function)
        )

    def call(
        self, function: Callable[[], Any], resources: Resources, stream: int, permit: Permit
    ) -> Any:
        try:
            show_stream(stream)
            resources.exports.permit(permit)
            return self.in_its_modes(function)
        finally:
            resources.exports.permit(None)
            show_stream(0)


class Run(Job):
    """A call of a function on a run thread, with the caller's streams current there."""

    taker = BY_RUN

    def __init__(
        self,
        services: Services,
        function: Callable[[], Any],
        streams: CurrentStreams,
        permit: Permit,
        caller: Caller | None = None,
    ) -> None:
        super().__init__(streams, function)
        self.caller = caller or Caller()
        self._pool, self._resources = services.pool, services.resources
        self._spin_wait = services.scheduler.spin_wait
        self._function: Any = function  # Kept, with its arguments, until its work is over.
        self._permit = permit
        self._returned: Any = None
        permit.streams.update(streams.all)
        self.escapes_to = {} if services.resources.backend.is_simulated else streams.all

    def perform(self, turns: Turns) -> None:
        resources, main, start = self._resources, self.streams.main, monotonic()
        self.streams.use(resources.ordinal)
        if self.is_in_line:
            turns.follow_last(self)
        resources.backend.note_launch(main)
        try:
            self._returned = self.caller.call(self._function, resources, main, self._permit)
        finally:
            turns.join(self)
            self._spin_wait.runs_are_short = monotonic() - start < _SHORT

    def result(self) -> Any:
        return self._returned

    def release(self) -> None:
        self._function, permit = None, self._permit
        if permit.lent:
            # Collecting first ends the dropped exports, so that only live ones are followed.
            self._pool.collect_some()
            self._resources.exports.follow_escaped(permit, self.escapes_to)
        permit.clear()


def run(
    services: Services,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    reads: object,
    writes: object,
    convert: Convert | None,
    stream: object,
) -> Operation[Any]:
    lane, backend = services.scheduler.enter(), services.resources.backend
    check_call(RUN, fn, kwargs, convert)
    if stream is None:
        streams = CurrentStreams.of_this_thread(backend)
    else:
        streams = CurrentStreams.of(stream, backend)
    uses = Uses(services, RUN, streams.all if stream is None else ())
    uses.declare(reads, writes)

    def prepare(value: object, what: str) -> object:
        check_not_op(value, f"{RUN}: {what}")
        tree = uses.add_argument(value, what)
        return value if tree is None else Argument(services, value, tree, what, convert)

    positional = [prepare(each, f"args[{at}]") for at, each in enumerate(args)]
    named = {key: prepare(each, f"kwargs[{key!r}]") for key, each in (kwargs or {}).items()}
    job = Run(services, partial(_call, fn, positional, named), streams, Permit(uses.accesses))
    job.reaches, job.is_in_line = (fn, args, kwargs), stream is None
    if stream is not None and job.escapes_to:
        job.escapes_to = streams.all | CurrentStreams.of_this_thread(backend).all
    name, mark = f"gpu.run({name_of(fn)})", uses.mark
    return services.turns.submit(
        lane, name, RUNNING, job, uses.accesses, needs=mark.fences or (), followed=mark.followed
    )


def name_of(fn: object) -> str:
    name = getattr(fn, "__name__", None)
    return name if isinstance(name, str) else type(fn).__name__


def _call(fn: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    afterwards: list[Callable[[], None]] = []
    try:
        result = fn(
            *[x.make(afterwards) if type(x) is Argument else x for x in args],
            **{key: x.make(afterwards) if type(x) is Argument else x for key, x in kwargs.items()},
        )
    except (TypeError, AttributeError) as error:
        if DeviceArray.__name__ in str(error) and not hasattr(error, "__notes__"):
            error.add_note(
                f"To give fn tensors, pass convert=asyncuda.to_torch to {RUN}. Upload its "
                "arguments again too: a failed call spoils those that are not in reads=."
            )
        raise
    for call in afterwards:
        call()
    return result
