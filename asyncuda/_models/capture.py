"""`gpu.capture`."""

import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from itertools import compress, count
from typing import Any

from .._arrays.array import DeviceArray, ptr_of
from .._copies.result import Convert
from .._cuda.driver import Driver
from .._engine.steps import BY_RUN_ALONE
from .._errors import DeviceLostError, OutOfMemoryError
from .._interop import cupy
from .._scheduler.exports import Permit
from .._scheduler.op import RUNNING, Operation
from .._turns.stream import CurrentStreams, current_stream, show_stream
from .._turns.turns import Turns
from .._util import whole_number
from .arguments import Trial
from .capture_checks import Study
from .examples import Examples
from .graph import Graph
from .held import Held
from .outputs import CAPTURE, Outputs
from .recorder import Pool, Recording, check_torch_version, make_workspaces_apart, record, simulate
from .run import Run, name_of
from .services import Services
from .uses import Uses, check_call

_MOST_COPIES = 64
_WARM_UPS = 2  # torch.compile and the libraries' quick paths stood aside while it was studied.
_capturing = threading.Lock()  # PyTorch's generator and its compiler's stance are the process's.


class Capturer:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._all_held: set[Held] = set()
        self._shared: Callable[[], Pool | None] = lambda: None
        resources = services.resources
        at_close = partial(_destroy_all, self._all_held)
        resources.driver_thread.submit(partial(resources.teardown.at_release, at_close))

    def capture(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None,
        copies: int,
        reads: object,
        writes: object,
        convert: Convert | None,
        *,
        has_caller: bool = True,
    ) -> Operation[Graph]:
        """A batch has no caller, who could miss a change to its containers."""
        services = self._services
        lane, backend = services.scheduler.enter(), services.resources.backend
        check_call(CAPTURE, fn, kwargs, convert)
        check_torch_version()
        copies = whole_number(copies, f"{CAPTURE}: copies", 1, _MOST_COPIES)
        streams = CurrentStreams.of_this_thread(backend)
        uses = Uses(services, CAPTURE, streams.all)
        uses.declare(reads, writes)
        builder = services.transfers.new_builder()
        examples = Examples(args, dict(kwargs or {}), convert, services.foreign, builder.mark)
        if backend.is_simulated or uses.written():
            copies = 1
        given = examples.arrays_in(args, kwargs or {}, CAPTURE, builder.mark)
        buffers = [builder.copy_as(examples.layouts, given) for _ in range(copies)]
        accesses = builder.steps.accesses + uses.accesses
        permit = Permit(accesses)
        job = _Capture(self, services, fn, streams, permit, examples, buffers, uses, has_caller)
        job.first = [*builder.mark.steps, *builder.steps.in_order()]
        return services.turns.submit(
            lane,
            f"gpu.capture({name_of(fn)})",
            RUNNING,
            job,
            accesses,
            keep=builder,
            needs=uses.mark.fences or (),
            followed=streams.all,
        )

    def shared_pool(self) -> Pool:
        """For the graphs that take turns. It lasts for as long as any of them does."""
        pool = self._shared() or Pool(self._services.resources)
        self._shared = weakref.ref(pool)
        return pool

    def new_held(self) -> Held:
        return Held(self._services, self._all_held)


class _Capture(Run):
    taker = BY_RUN_ALONE

    def __init__(
        self,
        capturer: Capturer,
        services: Services,
        fn: Callable[..., Any],
        streams: CurrentStreams,
        permit: Permit,
        examples: Examples,
        buffers: list[list[DeviceArray]],
        uses: Uses,
        has_caller: bool,
    ) -> None:
        super().__init__(services, self._capture, streams, permit)
        self.reaches = fn, examples.objects
        self._capturer, self._services = capturer, services
        self._fn, self._name, self._called = fn, name_of(fn), fn
        if services.resources.backend.is_simulated:
            self._called = partial(_call_and_wait, fn, services.resources.driver)
        self._examples, self._buffers, self._uses = examples, buffers, uses
        self._has_caller = has_caller
        self._launches: list[object] = []
        self._held = held = capturer.new_held()
        wakeups = services.scheduler.wakeups
        self._lease = wakeups.wakeup_fd.lease(held.release, wakeups.calls, True)
        held.declare(uses)

    def perform(self, turns: Turns) -> None:
        with _capturing:
            try:
                super().perform(turns)
            except Exception as error:
                if "OutOfMemory" not in type(error).__name__ or type(error) is OutOfMemoryError:
                    raise
                reason = str(error).strip().partition("\n")[0]
                raise OutOfMemoryError(
                    f"{CAPTURE}: {self._name} ran out of memory: {reason}"
                ) from error

    def _capture(self) -> None:
        backend, examples, inputs = self._resources.backend, self._examples, self._buffers[0]
        given = [*inputs, *self._uses.written()]
        roots = [(self._fn, self._name), *examples.objects]
        study = Study(roots, backend, self.streams.main, given)
        arguments = examples.converted(inputs)  # Kept, so that the study sees what becomes of them.
        try:
            study.observe(Trial(self._called, *arguments, study.refusal, self._has_caller).call)
            held, state = self._held, study.state
            held.written_inputs = [
                examples.is_opaque(at) or study.may_write(ptr_of(x), x.nbytes)
                for at, x in enumerate(inputs)
            ]
            changed = [any(_lies_in(each.address, [x]) for each in state) for x in inputs]
            held.changed_inputs = {*compress(count(), changed)}
            held.spans = [each for each in study.held() if not _lies_in(each.address, inputs)]
            held.state = {each.address for each in state if not _lies_in(each.address, inputs)}
            held.writes_state = bool(held.state or study.leftovers or self._uses.written())
            for each in self._buffers[: 1 if held.writes_state else None]:
                held.recordings.append(recording := self._record(study, each))
                if backend.is_simulated or study.leftovers:
                    # It then refers to the model, whose owner may hold the graph in a cycle.
                    self._launches.append(recording.launch)
                    recording.launch = weakref.proxy(recording.launch)
        except BaseException:
            study.forget()
            raise
        finally:
            study.undo()
        self._outputs, self._watch = study.outputs, study.watch()

    def _record(self, study: Study, inputs: list[DeviceArray]) -> Recording:
        resources, main = self._resources, self.streams.main
        is_simulated = resources.backend.is_simulated
        call = partial(
            _call, self._called, self._name, self._examples, inputs, study.outputs, is_simulated
        )
        if is_simulated:
            permit = self._held.permit_for(inputs)
            again = partial(self.caller.call, call, resources, main, permit)
            return simulate(resources, again, inputs, study.outputs)
        is_alone = study.leftovers or (len(self._buffers) > 1 and not self._held.writes_state)
        pool, plans = Pool(resources) if is_alone else self._capturer.shared_pool(), list[object]()
        self._permit.streams.add(pool.stream)
        with cupy.private_fft_plans(plans):
            for _ in range(_WARM_UPS):
                call()
            resources.driver.synchronize(main)
            try:
                if pool.keeps_workspaces_apart:
                    make_workspaces_apart(resources, pool, has_backward=study.has_backward())
                recording = record(resources, call, inputs, pool, study.leftovers)
            except Exception as error:
                if isinstance(error, DeviceLostError) or "OutOfMemory" in type(error).__name__:
                    raise
                raise study.refusal(_reason_for(error)) from error
            finally:
                self.streams.use(resources.ordinal)
                show_stream(main)
        recording.keep.append(plans)
        resources.driver.synchronize(pool.stream)
        recording.launch(main)  # The first launch is slow, and would hold up the loop.
        resources.driver.synchronize(main)
        return recording

    def result(self) -> Graph:
        self._services.scheduler.loop.in_turn(self._held.hold_spans)
        parts = self._examples, self._outputs, self._watch, self._held
        return Graph(self._fn, self._services, *parts, (self._lease, self._launches))

    def release(self) -> None:
        super().release()
        del self._buffers, self._uses


def _call_and_wait(fn: Callable[..., Any], driver: Driver, /, *args: Any, **kwargs: Any) -> Any:
    """On the simulator, the host reads the result, which queued work may still be writing."""
    result = fn(*args, **kwargs)
    driver.synchronize(current_stream().handle)
    return result


def _call(
    fn: Callable[..., Any],
    name: str,
    examples: Examples,
    inputs: list[DeviceArray],
    first: Outputs,
    is_simulated: bool,
) -> Outputs:
    args, kwargs = examples.converted(inputs)
    return first.again(fn(*args, **kwargs), name, is_simulated=is_simulated)


def _lies_in(address: int, arrays: list[DeviceArray]) -> bool:
    return any(0 <= address - ptr_of(x) < x.nbytes for x in arrays)


def _reason_for(error: BaseException) -> str:
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return (
        f"{reason}. A graph cannot wait for the GPU, as .item(), .cpu() and a branch on a value "
        "do, nor draw random numbers."
    )


def _destroy_all(all_held: set[Held]) -> None:
    for held in list(all_held):
        held.destroy()
