"""Submits operations and their dependencies to the engine, and turns completions into results."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol
from weakref import ref

from .._engine import HIGH, LOW, NORMAL, Engine
from .._engine.completions import ABORTED, FAILED, LOST, SOURCE_CHANGED, WITHDRAWN, Stopped, Timed
from .._engine.steps import DOWNLOAD, UPLOAD, Step, host_addresses, stream_fence
from .._errors import (
    AbortedError,
    ChangedError,
    ClosedError,
    DeviceLostError,
    code_name,
    cuda_error,
)
from .._loop.wakeups import Wakeups
from .block import Access, Block
from .error_log import ErrorLog
from .export_rule import Record
from .exports import Exports
from .failure import Failure
from .guard import Guard
from .lane import READ, Dependencies, Lane, Streams
from .memory_usage import MemoryUsage
from .op import DEVICE_ONLY, INTERNAL, KERNEL, KINDS, NO_HOOKS, RUNNING, Hooks, OnDone, Operation
from .region import Region
from .spin_wait import SpinWait
from .trace import Tracer

_MOST_AT_ONCE = 512  # Completions handled before other tasks get a turn.
_MOST_UNREAPED = 256
_PRIORITIES = {"high": HIGH, "normal": NORMAL, "low": LOW}


class _PinnedPages(Protocol):
    unpinning: Operation[None] | None

    def holds(self, low: int, high: int, /) -> bool: ...


class Scheduler:
    def __init__(
        self,
        wakeups: Wakeups,
        engine: Engine,
        exports: Exports,
        on_fault: Callable[[DeviceLostError], None],
        stays_awake: bool,
    ) -> None:
        self.wakeups = wakeups
        self.exports = exports
        self.loop = wakeups.loop
        self.priority = ContextVar("asyncuda.priority", default=NORMAL)
        self._priority = self.priority.get
        self.usage = ContextVar[MemoryUsage | None]("asyncuda.memory_usage", default=None)
        self.tracer = Tracer(self.loop, engine.trace, self.refresh)
        self.errors = ErrorLog(wakeups)
        self.stop_reason: Failure | None = None  # Why nothing more may be submitted.
        self.on_stop: list[Callable[[Failure], None]] = []
        self.on_enter: Callable[[], None] | None = None
        self.in_flight = [0] * KINDS  # Operations that are not done, by kind.
        self.ended = [0] * KINDS  # Those that are.
        self.moved_by_callers = {UPLOAD: 0, DOWNLOAD: 0}  # Bytes that the engine has not counted.
        # All that the engine still knows of. A failed one stays until its predecessors are over.
        self.ops: dict[int, Operation[Any]] = {}
        self.unpinning: set[_PinnedPages] = set()  # Users' arrays that are about to be unpinned.
        self._engine = engine
        self.wait_until_read = engine.wait_until_read
        self._on_fault = on_fault
        self._last_id = 0
        self._lanes: dict[ref[Any], Lane] = {}
        # What the engine has reported, and is not yet handled.
        self._gone: list[int] = []
        self._stopped: list[tuple[int, int, int, str, int, bool]] = []
        self._timed: list[tuple[int, int, int, int, int]] = []
        self._lost: Failure | None = None
        self._spent: list[Operation[Any]] = []  # Done, but still holding what they used.
        self.guard = guard = Guard(wakeups.wakeup_fd.signal)
        guard.repairs += self._recount, self._finish_failed
        guard.trust(self.submit)
        self.follow = guard.protect(self._follow)
        self._handle_some = guard.protect(self._handle_completions)
        wakeups.listeners.append(self.reap)
        self.spin_wait = SpinWait(
            self.loop, engine, self.reap, stays_awake, partial(self.in_flight.__getitem__, RUNNING)
        )
        wakeups.stay_awake = self.spin_wait.needs_signal

    def enter(self, is_small: bool = False) -> Lane:
        """Begin a user's call: check that it may be made, and return its task's lane.

        A small call needs no memory back, and so leaves completions to be handled in bulk.
        """
        task = self.loop.current_task() or self  # Callbacks, which have no task, share a lane.
        if self.guard.depth and not self.guard.settle():
            raise RuntimeError(
                "The device was called from a finalizer that ran in the middle of another call; "
                "have the finalizer hand its work to the loop, as call_soon_threadsafe() does."
            )
        if self._engine.unreaped() > is_small * _MOST_UNREAPED:
            self.reap()
        if self.stop_reason is not None:
            raise self.stop_reason.error()
        if self.on_enter is not None:
            self.on_enter()
        lane = self._lanes.get(ref(task))
        if lane is None:
            # Not a WeakKeyDictionary, whose callback is Python code, which swallows Ctrl-C.
            lane = self._lanes[ref(task, self._lanes.pop)] = Lane()
            lane.usage = self.usage.get()
        return lane

    def unfinished_lane(self) -> Lane | None:
        """The calling task's, if it has work that is not done."""
        task = self.loop.current_task() or self
        lane = self._lanes.get(ref(task)) if self.ops else None
        return lane if lane is not None and lane.last in self.ops else None

    def submit(
        self,
        lane: Lane,
        name: str,
        kind: int,
        steps: Sequence[Step],
        accesses: Sequence[Access],
        *,
        result: Any = None,
        keep: object = None,
        hooks: Hooks = NO_HOOKS,
        needs: Iterable[int] = (),
        followed: Iterable[int] = (),
        after: Iterable[int] = (),
    ) -> Operation[Any]:
        """Queue `steps` in the task's lane. `keep` stays alive until they are over.

        `followed` are other libraries' streams that the steps already wait for.
        """
        if self.unpinning:
            after = [*after, *self._unpins_before(steps)]
        guard, ops = self.guard, self.ops
        guard.depth += 1
        self._last_id = lane.last = op_id = self._last_id + 1
        dependencies = Dependencies(op_id, lane, ops, [*after], [*needs])
        op = Operation(self, op_id, name, kind, lane, accesses, result, keep, hooks)
        if kind == KERNEL:
            lane.kernel = op_id
        try:
            for block, region, mode in accesses:
                block.uses += 1
                block.access(dependencies, region, mode)
            if dependencies.streams:
                for stream in followed:
                    dependencies.streams.pop(stream, None)
            if dependencies.streams or dependencies.failed_input or self.tracer.traces:
                self._send(op, dependencies, steps)
                if op.failure is not None:
                    self._finish(op, op.failure)
            else:  # All that `_send` would do, without the call.
                after, needs = dependencies.after, dependencies.needs
                self._engine.submit(
                    op_id, lane.id, self._priority(), after, needs, steps, ops, op, lane.filler
                )
                self.in_flight[kind] += 1
            guard.depth -= 1
        except BaseException:
            if op_id not in ops:  # Later work may already be set to follow it.
                op.failure = Failure(AbortedError(f"{name} was interrupted."))
                dependencies.failed_input = op.failure
                self._send(op, dependencies, ())
            guard.wake_loop()
            raise
        return op

    def finished(self, lane: Lane, name: str, result: object, hooks: Hooks) -> Operation[Any]:
        """For work that the caller has done itself, when its task had none unfinished."""
        self._last_id = op_id = self._last_id + 1
        op = Operation(self, op_id, name, DEVICE_ONLY, lane, (), result, None, hooks)
        op.is_done = True
        self.ended[DEVICE_ONLY] += 1
        return op

    def is_ready(
        self,
        lane: Lane,
        accesses: Iterable[Access],
        followed: Streams,
        is_in_line: bool = True,
        passes_copies: bool = False,
    ) -> bool:
        """Whether work that follows those streams would have nothing else to wait for.

        With `passes_copies`, the task's earlier copies count only if they touch the same bytes.
        """
        ops = self.ops
        earlier = [lane.filler, lane.kernel] if passes_copies else [lane.last]
        dependencies = Dependencies(0, lane, ops, earlier, [])
        for block, region, mode in accesses:
            block.follow(dependencies, region, strict=True, reads=mode != READ)
        for id in dependencies.after + dependencies.needs:
            if id in ops and not (is_in_line and (job := ops[id].hooks.job) and job.is_queued):
                return False
        return not (dependencies.failed_input or (dependencies.streams or {}).keys() - followed)

    def is_host_settled(self, lane: Lane) -> bool:
        """Whether none of the task's unfinished work could write to host memory."""
        last = self.ops.get(lane.last)
        job = last and last.hooks.job
        return last is None or bool(job and job.is_queued and lane.filler not in self.ops)

    def _unpins_before(self, steps: Sequence[Step]) -> list[int]:
        """What a new copy must follow, or it could start on pages that are then unpinned."""
        addresses = [address for step in steps for address in host_addresses(step)]
        return [
            pin.unpinning.id
            for pin in self.unpinning
            if pin.unpinning and any(at is None or pin.holds(at, at + 1) for at in addresses)
        ]

    def memory_step(
        self, lane: Lane, name: str, step: Step, on_done: OnDone | None = None
    ) -> Operation[None]:
        """Queue a step that maps, releases, pins or unpins memory. It cannot be cancelled."""
        return self.submit(lane, name, INTERNAL, (step,), (), hooks=Hooks(on_done=on_done))

    def fence(self, *steps: Step, keep: object = None, accesses: Sequence[Access] = ()) -> int:
        """Queue a fence in its own lane, so that it marks the foreign stream now and not later."""
        name = "Waiting for another library's work"
        return self.submit(Lane(), name, INTERNAL, steps, accesses, keep=keep).id

    def _follow(
        self,
        lane: Lane,
        work: Iterable[tuple[Block, Region | None]],
        *,
        kind: int = DEVICE_ONLY,
        needs: Iterable[int] = (),
        on_done: OnDone | None = None,
        ops: Sequence[Operation[Any]] = (),
    ) -> Operation[None]:
        """An operation that does nothing, after the task's work and that on the given bytes."""
        self._last_id = lane.last = op_id = self._last_id + 1
        dependencies = Dependencies(op_id, lane, self.ops, [], [*needs])
        work = list(work)
        for block, region in work:
            block.follow(dependencies, region, strict=kind != INTERNAL)
        for earlier in ops:
            dependencies.needs.append(earlier.id)
            dependencies.failed_input = dependencies.failed_input or earlier.failure
        make = partial(_count_as_awaited, [(each.lane, each.id) for each in ops]) if ops else None
        hooks = Hooks(on_done=on_done, make=make, waits_for=ops)
        op = Operation(self, op_id, "gpu.wait()", kind, lane, (), None, None, hooks)
        self._send(op, dependencies, ())
        for block, region in work:
            block.note_wait(Record(op_id, lane, region, True))
        if op.failure is not None:
            self._finish(op, op.failure)
        return op

    def _send(self, op: Operation[Any], dependencies: Dependencies, steps: Sequence[Step]) -> None:
        if dependencies.streams:
            for stream, owner in dependencies.streams.items():
                dependencies.after.append(self.fence(stream_fence(stream), keep=owner))
        if dependencies.failed_input is not None:
            # It fails now, but still takes its place, since later work follows it.
            op.failure = op.failure or self._consequence(op, dependencies.failed_input)
            dependencies.after += dependencies.needs
            dependencies.needs, steps = [], ()
        if self.tracer.traces:
            self.tracer.submitted(op, steps)
        self._engine.submit(
            op.id,
            dependencies.lane.id,
            self.priority.get(),
            dependencies.after,
            dependencies.needs,
            steps,
            self.ops,
            op,
            op.lane.filler,
        )
        self.in_flight[op.kind] += 1

    @contextmanager
    def prioritized(self, level: str) -> Iterator[None]:
        if level not in tuple(_PRIORITIES):
            raise ValueError(f'A priority is "high", "normal" or "low", not {level!r}.')
        token = self.priority.set(_PRIORITIES[level])
        try:
            yield
        finally:
            self.priority.reset(token)

    def withdraw(self, id: int) -> None:
        self._engine.cancel(id)

    def withdraw_all(self) -> None:
        # Newest first, or withdrawing one would let the next start.
        for op in reversed(self.ops.values()):
            if op.kind != INTERNAL:
                self._engine.cancel(op.id)

    def refresh(self) -> None:
        self.loop.current_task()
        self.reap()

    def reap(self) -> None:
        if self.guard.depth and not self.guard.settle():
            return
        self._engine.reap(self._gone, self._stopped, self._timed)
        if self._gone or self._stopped or self._timed:
            self._handle_some()
        # Only now, since dropping a user's object may run a finalizer that calls the device.
        spent = self._spent
        while spent:
            op = spent.pop()
            op.keep, op.accesses = None, ()
            if op.hooks is not NO_HOOKS or op.failure is not None:
                op.let_go()

    def _handle_completions(self) -> None:
        # Reports leave their lists only when handled, so that Ctrl-C loses none.
        if self._timed:
            for timed in self._timed:
                self.tracer.timed(Timed(*timed))
            self._timed.clear()
        if self._stopped:
            for stopped in self._stopped[:_MOST_AT_ONCE]:
                self._fail(Stopped(*stopped))
            del self._stopped[:_MOST_AT_ONCE]
        if not self._stopped:  # Or an operation that failed could be taken to have succeeded.
            ops = self.ops
            for id in self._gone[:_MOST_AT_ONCE]:
                op = ops.get(id)
                if op is not None:
                    self._finish(op, op.failure)
                    del ops[id]
            del self._gone[:_MOST_AT_ONCE]
        if self._gone or self._stopped:
            self.wakeups.wakeup_fd.signal()

    def _finish(self, op: Operation[Any], failure: Failure | None) -> None:
        """Safe to repeat after a repair. The operation counts as done only at the very end."""
        if op.is_done:
            return
        if failure is not None:
            op.failure = failure
            if op.kind != INTERNAL:
                self.errors.count(failure)
            for block, _, mode in op.accesses:
                if mode != READ:
                    block.mark_failed(op.id, failure)
        self.in_flight[op.kind] -= 1
        for block, _, _ in op.accesses:
            block.uses -= 1
            if block.on_idle is not None and not block.uses:
                block.on_idle(block)
        if op.hooks is not NO_HOOKS and op.hooks.on_done is not None:
            op.hooks.on_done(failure)
        self._spent.append(op)
        if op.waiters:
            op.wake()
            self.spin_wait.has_woken = True
        self.ended[op.kind] += 1
        op.is_done = True

    def _recount(self) -> None:
        self.in_flight[:] = [0] * KINDS
        unfinished = [op for op in self.ops.values() if not op.is_done]
        blocks = [access[0] for op in unfinished for access in op.accesses]
        for op in unfinished:
            self.in_flight[op.kind] += 1
        for block, uses in Counter(blocks).items():
            block.uses = uses

    def _finish_failed(self) -> None:
        for op in list(self.ops.values()):
            if op.failure is not None:
                self._finish(op, op.failure)

    def on_repair(self, repair: Callable[[], None]) -> None:
        """Add a pool's repair. It runs after the recount, and before anything touches the pool."""
        self.guard.repairs.insert(-1, repair)

    def _fail(self, stopped: Stopped) -> None:
        id, outcome, code, call, cause, _ = stopped
        op = self.ops.get(id)
        if op is None or op.is_done:
            return
        if outcome == LOST:
            failure = self._lost or self._lose_device(code, call)
        elif outcome == WITHDRAWN:
            failure = Failure(AbortedError(f"{op.name} was cancelled."))
        elif outcome == ABORTED:
            earlier = self.ops[cause].failure
            assert earlier is not None
            failure = self._consequence(op, earlier)
        else:
            assert outcome == FAILED
            failure = Failure(_error_of(op, call, code))
            if op.kind != INTERNAL:  # An internal failure matters only to those that need it.
                self.errors.add(failure)
        self._finish(op, failure)

    def _consequence(self, op: Operation[Any], earlier: Failure) -> Failure:
        """How `op` fails, given that something it needs did."""
        if any(block.map_failure is earlier for block, _, _ in op.accesses):
            self.errors.add(earlier)
            return earlier
        for each in op.hooks.waits_for:
            if each.failure is earlier:
                if each.kind == INTERNAL:  # Its error can be seen only through this operation.
                    self.errors.add(earlier)
                return earlier
        return earlier.spread_to(op.name)

    def _lose_device(self, code: int, call: str) -> Failure:
        lost = map(Stopped._make, self._stopped)
        running = dict.fromkeys(self.ops[each.id].name for each in lost if each.was_running)
        suspects = f"while running {', '.join(running)}" if running else f"in {call}"
        error = DeviceLostError(
            f"The device was lost with {code_name(code)} ({code}) {suspects}. "
            "CUDA cannot use it again until the process restarts.",
            code,
        )
        self._on_fault(error)
        failure = Failure(error)
        self.errors.add(failure)
        if self.stop_reason is None:
            self.stop_accepting(failure)
        self._lost = failure
        return failure

    def stop_accepting(self, failure: Failure) -> None:
        """Fail every later call, and all who wait for memory."""
        self.stop_reason = failure
        for callback in list(self.on_stop):
            callback(failure)

    def abandon(self) -> None:
        """After close, end every wait that the engine will no longer answer."""
        self.reap()
        while self._gone or self._stopped:
            self.reap()
        for op in list(self.ops.values()):
            message = f"The device was closed before {op.name} finished."
            self._finish(op, Failure(ClosedError(message)))
        self.ops.clear()
        self.reap()


def _error_of(op: Operation[Any], call: str, code: int) -> Exception:
    if op.hooks.job is not None and op.hooks.job.error is not None:
        return op.hooks.job.error
    if call == SOURCE_CHANGED:
        return ChangedError(
            f"{op.name}: a host array changed before it had been read. Await the operation "
            "before you refill its source, or pass a copy of that."
        )
    return cuda_error(f"{op.name}: {call}", code)


def _count_as_awaited(operations: list[tuple[Lane, int]]) -> None:
    for lane, id in operations:
        lane.awaited = max(lane.awaited, id)
