"""A captured function, and its calls."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .._arrays.array import DeviceArray
from .._arrays.exports import Permit
from .._copies.builder import CopyBuilder
from .._copies.transfers import Transfers
from .._engine.steps import Recordings, replay_step
from .._interop.streams import follow_current_streams
from .._layout.layout import Layout
from .._layout.region import array_at
from .._ordering.block import Access
from .._ordering.dependencies import Lane
from .._resources.resources import Resources
from .._scheduler.op import BORROWING, KERNEL, Hooks, Op
from .._scheduler.scheduler import Scheduler
from .._structures.tree import Tree
from .examples import Examples
from .held import Held
from .jobs import Caller, Jobs
from .recorder import outputs_of, shapes_of

_graph_ids = itertools.count(1)


@dataclass
class Services:
    """The parts of a device that its graphs use."""

    scheduler: Scheduler
    resources: Resources
    transfers: Transfers
    jobs: Jobs
    handle: object  # Keeps the device open.


@dataclass
class Captured:
    """Each call holds this until it ends, so that `free` never cuts one short."""

    examples: Examples
    structure: Tree  # Of a list that holds the result.
    outputs: list[Layout]
    recordings: Recordings | None  # None on the simulator.
    call: Callable[[list[DeviceArray]], Any]  # It also keeps the function and its weights alive.
    caller: Caller
    held: Held
    lease: object  # Releases `held`.


class Graph:
    """A function that `await gpu.capture(...)` has recorded. Call it like the function."""

    def __init__(self, name: str, captured: Captured, services: Services) -> None:
        self._name = name
        self._label = f"graph({name})"
        self._captured: Captured | None = captured
        self._services = services
        self._id = next(_graph_ids)

    def __call__(self, *args: Any) -> Op[Any]:
        """Queue one replay. It gives new device arrays, structured like the function's result.

        Arrays, on the host or the device, must have the examples' shapes and dtypes; leave those on
        the host alone until it is done. Other values must equal the examples'.

        If cancelled before it is issued, reading its `writes` raises `AbortedError`.
        """
        services, captured = self._services, self._captured
        scheduler, resources = services.scheduler, services.resources
        lane = scheduler.enter()
        if captured is None:
            raise ValueError(f"{self!r} was already freed; capture the function again.")
        builder = services.transfers.new_builder()
        mark, steps, needs = builder.mark, builder.steps, []
        is_simulated = captured.recordings is None
        inputs = captured.examples.place(args, builder, self._label, always_copy=is_simulated)
        outputs = [builder.new_device_array(layout) for layout in captured.outputs]
        accesses = steps.accesses + captured.held.accesses_of_a_call()
        if captured.recordings is None:
            return self._simulate(lane, captured, builder, inputs, outputs, accesses)
        if captured.held.declared:
            needs = follow_current_streams(scheduler, resources.ordinal, mark)
        replay = replay_step(self._id, captured.recordings, [x._ptr for x in inputs + outputs])
        return scheduler.submit(
            lane,
            self._label,
            BORROWING if steps.keep else KERNEL,
            [*mark.steps, *steps.in_order(), replay],
            accesses,
            None,
            (captured, steps.keep, mark),
            Hooks(make=partial(_result, captured.structure, outputs)),
            needs,
            mark.stream,
        )

    def _simulate(
        self,
        lane: Lane,
        captured: Captured,
        builder: CopyBuilder,
        inputs: list[DeviceArray],
        outputs: list[DeviceArray],
        accesses: list[Access],
    ) -> Op[Any]:
        return self._services.jobs.submit(
            lane,
            self._label,
            partial(_call_again, self._label, captured, inputs, outputs),
            captured.caller,
            accesses,
            Permit(accesses + captured.held.declared),
            first=builder.steps.in_order(),
            keep=(captured, builder.steps.keep),
        )

    def free(self) -> None:
        """Release its graphs and their memory. Calls that are already queued still finish."""
        self._captured = None

    def __repr__(self) -> str:
        return f"<asyncuda.Graph {self._name}>"


def _result(structure: Tree, outputs: list[DeviceArray]) -> Any:
    return structure.rebuild(outputs)[0]


def _call_again(
    label: str, captured: Captured, inputs: list[DeviceArray], outputs: list[DeviceArray]
) -> Any:
    _, found = outputs_of(captured.call(inputs), is_simulated=True)
    now, then = shapes_of(output.layout for output in found), shapes_of(captured.outputs)
    if now != then:
        raise ValueError(
            f"{label} gave arrays of {now}, but {then} when it was captured. On a GPU, every call "
            "gives the latter; use gpu.run() for a function whose shapes depend on values."
        )
    for output, x in zip(found, outputs, strict=True):
        if x.size:
            np.copyto(array_at(x._ptr, x.shape, x.strides, x.dtype), output.owner)
    return _result(captured.structure, outputs)
