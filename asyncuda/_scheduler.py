"""Submits operations to the engine with their edges, and turns its completions into results."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import ref

from ._account import Account
from ._awaited import Record
from ._edges import READ, Edges, Lane
from ._engine import ABORTED, FAILED, HIGH, LOST, LOW, NORMAL, STREAM_FENCE, WITHDRAWN, Engine, Step
from ._errors import AbortedError, ClosedError, DeviceLostError, code_name, cuda_error
from ._exports import Exports
from ._failure import Failure
from ._hazards import Access, Block
from ._op import DEVICE_ONLY, INTERNAL, KINDS, Op
from ._portal import Portal
from ._region import Region
from ._trace import Trace, Tracer
from ._vigil import Vigil

_T = TypeVar("_T")
_MOST_AT_ONCE = 512  # Completions handled before other tasks get a turn.
_MOST_UNSEEN = 1024
_PRIORITIES = {"high": HIGH, "normal": NORMAL, "low": LOW}


class Scheduler:
    def __init__(
        self,
        portal: Portal,
        engine: Engine,
        exports: Exports,
        on_fault: Callable[[DeviceLostError], None],
        stays_awake: bool,
    ) -> None:
        self.portal = portal
        self.exports = exports
        self.loop = portal.loop
        self.priority = ContextVar("asyncuda.priority", default=NORMAL)
        self.account = ContextVar[Account | None]("asyncuda.account", default=None)
        self.tracer: Tracer | None = None
        self.refusal: Failure | None = None  # Why nothing more may be submitted.
        self.on_refusal: list[Callable[[Failure], None]] = []
        self.in_flight = [0] * KINDS  # Operations that are not done, by kind.
        # All that the engine still knows of. A failed one stays until its predecessors are over.
        self.ops: dict[int, Op[Any]] = {}
        self._engine = engine
        self._on_fault = on_fault
        self._last_id = 0
        self._lanes: dict[ref[Any], Lane] = {}
        self._arrived: list[Any] = []
        self._completions: deque[Any] = deque()
        self._lost: Failure | None = None
        self._errors: list[Failure] = []  # To raise at close, unless someone sees them first.
        portal.listeners.append(self.reap)
        self.vigil = Vigil(self.loop, engine, self.reap, stays_awake)
        portal.stay_awake = self.vigil.needs_bell

    def enter(self) -> Lane:
        """Begin a user's call: check that it may be made, and return its task's lane."""
        task = self.loop.current_task() or self  # Callbacks, which have no task, share a lane.
        self._engine.reap(self._arrived)
        if self._arrived:
            self._handle_completions()
        if self.refusal is not None:
            raise self.refusal.error()
        lane = self._lanes.get(ref(task))
        if lane is None:
            # Not a WeakKeyDictionary, whose callback is Python code, which swallows Ctrl-C.
            lane = self._lanes[ref(task, self._lanes.pop)] = Lane()
            lane.account = self.account.get()
        return lane

    def submit(
        self,
        lane: Lane,
        name: str,
        kind: int,
        steps: Sequence[Step],
        accesses: Sequence[Access],
        result: _T,
        keep: object = None,
        after: Iterable[int] = (),
    ) -> Op[_T]:
        """Queue `steps` in the task's lane. `keep` stays alive until they are over."""
        self._last_id = op_id = self._last_id + 1
        edges = Edges(op_id, lane, self.ops)
        op = Op(self, op_id, name, kind, lane, accesses, result, keep)
        for access in accesses:
            access[0].uses += 1
        try:
            for block, region, mode in accesses:
                block.access(edges, region, mode)
            if after:
                edges.after += after
            self._send(op, edges, steps)
        except BaseException:
            if op_id not in self.ops:  # Later work may already be set to follow it.
                edges.spoiled_by = Failure(AbortedError(f"{name} was interrupted."))
                self._send(op, edges, ())
            raise
        return op

    def chore(self, lane: Lane, name: str, step: Step) -> Op[None]:
        """Work of asyncuda's own, which cannot be cancelled."""
        return self.submit(lane, name, INTERNAL, (step,), (), None)

    def fence(self, *steps: Step, keep: object = None, accesses: Sequence[Access] = ()) -> int:
        """In a lane of its own, so that it marks the foreign stream now and not later."""
        name = "Waiting for another library's work"
        return self.submit(Lane(), name, INTERNAL, steps, accesses, None, keep)._id

    def follow(
        self,
        lane: Lane,
        work: Iterable[tuple[Block, Region | None]],
        *,
        kind: int = DEVICE_ONLY,
        needs: Iterable[int] = (),
    ) -> Op[None]:
        """An operation that does nothing, after the task's work and that on the given bytes."""
        self._last_id = op_id = self._last_id + 1
        edges = Edges(op_id, lane, self.ops)
        for block, region in work:
            block.follow(edges, region, strict=kind != INTERNAL)
            block.note_wait(Record(op_id, lane, region, True))
        edges.needs += needs
        op = Op(self, op_id, "gpu.wait()", kind, lane, (), None, None)
        self._send(op, edges, ())
        return op

    def _send(self, op: Op[Any], edges: Edges, steps: Sequence[Step]) -> None:
        if edges.streams:
            edges.after += [self.fence((STREAM_FENCE, stream)) for stream in edges.streams]
        spoiled_by = edges.spoiled_by
        if spoiled_by is not None:
            # It fails now, but still takes its place, since later work follows it.
            edges.after += edges.needs
            edges.needs, steps = [], ()
        priority = self.priority.get()
        if self.tracer is not None:
            self.tracer.submitted(op, steps)
        self._engine.submit(
            op._id, edges.lane.id, priority, edges.after, edges.needs, steps, self.ops, op
        )
        self.in_flight[op._kind] += 1
        if spoiled_by is not None:
            self._finish(op, self._consequence(op, spoiled_by))

    @contextmanager
    def prioritized(self, level: str) -> Iterator[None]:
        if level not in tuple(_PRIORITIES):
            raise ValueError(f'A priority is "high", "normal" or "low", not {level!r}.')
        token = self.priority.set(_PRIORITIES[level])
        try:
            yield
        finally:
            self.priority.reset(token)

    @contextmanager
    def traced(self) -> Iterator[Trace]:
        self.enter()
        trace, tracer = Trace(self.refresh), self.tracer or Tracer(self.loop)
        self.tracer = tracer
        tracer.traces.append(trace)
        self._engine.trace(True)
        try:
            yield trace
        finally:
            self._engine.trace(False)
            tracer.traces.remove(trace)
            self._retire_tracer()

    def _retire_tracer(self) -> None:
        if self.tracer is not None and not (self.tracer.traces or self.tracer.untimed):
            self.tracer = None

    def withdraw(self, id: int) -> None:
        self._engine.cancel(id)

    def withdraw_all(self) -> None:
        # Newest first, or withdrawing one would let the next start.
        for op in reversed(self.ops.values()):
            if op._kind != INTERNAL:
                self._engine.cancel(op._id)

    def refresh(self) -> None:
        self.loop.current_task()
        self.reap()

    def reap(self) -> None:
        self._engine.reap(self._arrived)
        if self._arrived or self._completions:
            self._handle_completions()

    def _handle_completions(self) -> None:
        # Each leaves the queue only when handled, so that Ctrl-C loses none.
        completions, ops = self._completions, self.ops
        completions += self._arrived
        self._arrived.clear()
        for _ in range(min(len(completions), _MOST_AT_ONCE)):
            completion = completions[0]
            if completion.__class__ is int:
                op = ops.get(completion)
                if op is not None:
                    self._finish(op, op._failure)
                    del ops[completion]
            elif completion.__class__ is tuple:
                self._fail(*completion)
            elif self.tracer is not None:
                self.tracer.timed(*completion)
                self._retire_tracer()
            completions.popleft()
        if completions:
            self.portal.bell.ring()

    def _finish(self, op: Op[Any], failure: Failure | None) -> None:
        was_done = op._done
        op._finish(failure)
        if was_done:
            return
        self.in_flight[op._kind] -= 1
        accesses, op._accesses = op._accesses, ()
        for block, _, mode in accesses:
            if failure is not None and mode != READ:
                block.spoil(op._id, failure)
            block.uses -= 1
            if block.on_idle is not None and not block.uses:
                block.on_idle(block)
        if op._on_done is not None:
            on_done, op._on_done = op._on_done, None
            on_done(failure)

    def _fail(self, id: int, outcome: int, code: int, call: str, cause: int, _: bool) -> None:
        op = self.ops.get(id)
        if op is None or op._done:
            return
        if outcome == LOST:
            failure = self._lost or self._lose_device(code, call)
        elif outcome == WITHDRAWN:
            failure = Failure(AbortedError(f"{op._name} was cancelled."))
        elif outcome == ABORTED:
            earlier = self.ops[cause]._failure
            assert earlier is not None
            failure = self._consequence(op, earlier)
        else:
            assert outcome == FAILED
            failure = Failure(cuda_error(f"{op._name}: {call}", code))
            if op._kind != INTERNAL:  # Those matter only to the operations that need them.
                self._remember(failure)
        self._finish(op, failure)

    def _consequence(self, op: Op[Any], earlier: Failure) -> Failure:
        """How `op` fails, given that something it needs did."""
        if any(block.broken is earlier for block, _, _ in op._accesses):
            self._remember(earlier)
            return earlier
        return earlier.spread_to(op._name)

    def _remember(self, failure: Failure) -> None:
        if len(self._errors) >= _MOST_UNSEEN:
            self._errors = self.unseen_errors()
        if len(self._errors) < _MOST_UNSEEN and failure not in self._errors:
            self._errors.append(failure)

    def unseen_errors(self) -> list[Failure]:
        return [failure for failure in self._errors if not failure.seen]

    def _lose_device(self, code: int, call: str) -> Failure:
        running = dict.fromkeys(
            self.ops[completion[0]]._name
            for completion in self._completions
            if isinstance(completion, tuple) and completion[-1]
        )
        suspects = f"while running {', '.join(running)}" if running else f"in {call}"
        error = DeviceLostError(
            f"The device was lost with {code_name(code)} ({code}) {suspects}. "
            "CUDA cannot use it again until the process restarts.",
            code,
        )
        self._on_fault(error)
        self._lost = Failure(error)
        self._remember(self._lost)
        if self.refusal is None:
            self.refuse(self._lost)
        return self._lost

    def refuse(self, failure: Failure) -> None:
        """Fail every later call, and all who wait for memory."""
        self.refusal = failure
        for callback in self.on_refusal:
            callback(failure)

    def abandon(self) -> None:
        """After close, end every wait that the engine will no longer answer."""
        self.reap()
        while self._completions:
            self._handle_completions()
        for op in list(self.ops.values()):
            if not op._done:
                message = f"The device was closed before {op._name} finished."
                self._finish(op, Failure(ClosedError(message)))
        self.ops.clear()
