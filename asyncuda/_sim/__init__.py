"""A GPU made of host memory and threads. Only the driver is replaced: all above it is real."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from .._cuda.driver import Driver
from .._engine import Engine
from .._layout.region import Region
from .._util.checks import whole_number
from .._util.units import GiB
from . import status_codes
from .api import SimulatedDriver
from .streams import Touch

# The driver calls that each kind stands for, and how they fail.
_FAILURES = {
    "copy": (("cuMemcpy",), status_codes.UNKNOWN),
    "launch": (("cuLaunchKernel",), status_codes.LAUNCH_OUT_OF_RESOURCES),
    "allocate": (("cuMemCreate", "cuMemAlloc"), status_codes.OUT_OF_MEMORY),
    "pin": (("cuMemHostRegister",), status_codes.OUT_OF_MEMORY),
}


class Simulator:
    """A device for tests and for machines with no GPU. Pass it to `asyncuda.open`.

    It is truly asynchronous, interleaves streams in an order drawn from `seed`, and fills new
    memory with junk. Kernels are compiled and their arguments checked, but their `cpu` twins run.
    `memory` is its size in bytes, which the host gives only as it is used.
    """

    def __init__(self, memory: int = 8 * GiB, *, seed: int = 0) -> None:
        memory = whole_number(memory, "The simulator's memory, in bytes,", 1, 1024 * GiB)
        self._api = SimulatedDriver(memory, seed)
        self._driver = Driver(self._api)
        self._engines: list[Engine] = []

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Start nothing new on the device meanwhile. Cancelling still ends."""
        self._pause(True)
        try:
            yield
        finally:
            self._pause(False)

    def fault_next_launch(self) -> None:
        """Make the next kernel fault, which loses the device."""
        with self._api.streams.changed:
            self._api.issuer.faulty_launches += 1

    def fail_next(self, kind: Literal["copy", "launch", "allocate", "pin"]) -> None:
        """Make the driver refuse its next call of that kind, once. The device stays usable."""
        if kind not in _FAILURES:
            raise ValueError(f"kind must be one of {', '.join(map(repr, _FAILURES))}, not {kind!r}")
        calls, code = _FAILURES[kind]

        def fail_once(call: str) -> int:
            if not call.startswith(calls):
                return 0
            self._api.call_hooks.remove(fail_once)
            return code

        with self._api.streams.changed:
            self._api.call_hooks.append(fail_once)

    def _pause(self, on: bool) -> None:
        streams = self._api.streams
        with streams.changed:
            streams.pauses += 1 if on else -1
            streams.changed.notify_all()
            # Holding the engines keeps new work withdrawable, so that cancelling it can end.
            for engine in self._engines:
                engine.hold(on)

    def _attach(self, engine: Engine) -> Callable[[], None]:
        """Have pauses hold this engine. Returns how to undo that."""
        with self._api.streams.changed:
            self._engines.append(engine)
            for _ in range(self._api.streams.pauses):
                engine.hold(True)

        def detach() -> None:
            with self._api.streams.changed:
                self._engines.remove(engine)

        return detach

    def _stage_launch(
        self, run: Callable[[], object], touches: list[Touch]
    ) -> tuple[bytes, object]:
        return self._api.issuer.stage(run, touches)

    def _admit(self, region: Region) -> object:
        """Count a CPU tensor as device memory, for as long as the result is kept."""
        admitted = Region(region.start, region.stop - region.start)
        with self._api.streams.changed:
            self._api.memory.foreign.add(admitted)
        return admitted

    def _explain(self, error: Exception) -> None:
        """Add what the simulator knows of a fault, which a GPU could not tell."""
        if fault := self._api.streams.fault:
            error.args = (f"{error} The simulator says: {fault.explanation}",)
            error.__cause__ = fault.cause
