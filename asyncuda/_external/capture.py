"""`gpu.capture`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._arrays.array import DeviceArray
from .._arrays.exports import Permit
from .._copies.nested import Convert
from .._engine.steps import Recordings
from .._interop.foreign import Foreign
from .._layout.layout import Layout
from .._scheduler.op import Op
from .._structures.tree import Tree
from .._util.checks import whole_number
from .examples import Examples
from .graph import Captured, Graph, Services
from .held import Held
from .jobs import Caller
from .recorder import CAPTURE, outputs_of, record, shapes_of
from .run import converted, name_of
from .stream import current_stream
from .uses import Uses, check_functions

_MOST_COPIES = 64
Call = Callable[[list[DeviceArray]], Any]


class Capturer:
    def __init__(self, services: Services, foreign: Foreign) -> None:
        self._services = services
        self._foreign = foreign
        self._all_held: set[Held] = set()
        resources = services.resources
        at_close = partial(_destroy_all, self._all_held)
        resources.driver_thread.submit(partial(resources.teardown.at_release, at_close))

    def capture(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        copies: int,
        reads: object,
        writes: object,
        convert: Convert | None,
    ) -> Op[Graph]:
        services = self._services
        scheduler, resources = services.scheduler, services.resources
        lane = scheduler.enter()
        check_functions(CAPTURE, fn, convert)
        copies = whole_number(copies, f"{CAPTURE}: copies", 1, _MOST_COPIES)
        uses = Uses(scheduler, self._foreign, CAPTURE)
        uses.declare(reads, writes)
        builder = services.transfers.new_builder()
        examples = Examples(args, builder, self._foreign, CAPTURE)
        needs = uses.follow_streams(resources)
        if resources.backend.is_simulated or uses.has_writes():  # Then calls take turns.
            copies = 1
        buffers = [examples.place(args, builder, CAPTURE, always_copy=True) for _ in range(copies)]
        call, name = partial(_call, fn, examples.tree, convert), name_of(fn)
        held = Held(scheduler, resources, uses, self._all_held)
        lease = scheduler.wakeups.wakeup_fd.lease(held.release, scheduler.wakeups.calls, True)
        accesses, caller = builder.steps.accesses + uses.accesses, Caller(resources)
        permit = Permit(accesses)

        def graph_of(recorded: tuple[Tree, list[Layout], Recordings | None]) -> Graph:
            return Graph(name, Captured(examples, *recorded, call, caller, held, lease), services)

        return services.jobs.submit(
            lane,
            f"gpu.capture({name})",
            partial(self._record_all, call, name, buffers, held, permit),
            caller,
            accesses,
            permit,
            first=[*builder.mark.steps, *builder.steps.in_order()],
            needs=needs,
            keep=(lease, builder),
            finish=graph_of,
        )

    def _record_all(
        self, call: Call, name: str, buffers: list[list[DeviceArray]], held: Held, permit: Permit
    ) -> tuple[Tree, list[Layout], Recordings | None]:
        resources = self._services.resources
        if resources.backend.is_simulated:
            structure, outputs = outputs_of(call(buffers[0]), is_simulated=True)
            return structure, [output.layout for output in outputs], None
        resources.driver.synchronize(current_stream().handle)  # The task's last run may be on it.
        copies: list[tuple[int, list[int]]] = []
        first = None
        for inputs in buffers:
            held.keep.append(inputs)
            made = record(
                resources,
                partial(call, inputs),
                name,
                permit.streams,
                held.on_free,
                is_first=not copies,
            )
            held.keep.append(made.outputs)
            first = first or made
            now, then = (shapes_of(each.layout for each in it.outputs) for it in (made, first))
            if now != then:
                raise ValueError(
                    f"{CAPTURE}: {name} gave arrays of {then}, and then of "
                    f"{now}; use gpu.run() for a function whose shapes change."
                )
            addresses = [x._ptr for x in inputs] + [output.address for output in made.outputs]
            copies.append((made.executable, addresses))
        assert first is not None
        layouts = [output.layout for output in first.outputs]
        sizes = [x.nbytes for x in buffers[0]] + [layout.nbytes for layout in layouts]
        return first.structure, layouts, Recordings(copies, sizes, len(buffers[0]))


def _call(
    fn: Callable[..., Any], examples: Tree, convert: Convert | None, inputs: list[DeviceArray]
) -> Any:
    return fn(*converted(examples, inputs, convert, f"{CAPTURE}: convert"))


def _destroy_all(all_held: set[Held]) -> None:
    for held in list(all_held):
        held.destroy()
