"""The simulator's side of the `Backend` protocol."""

import ctypes
import random
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from .._cuda.backend import NO_WAIT, Backend
from .._cuda.driver import Driver
from .._engine import Engine
from .._scheduler.region import Region, array_at
from . import status_codes
from .api import SimulatedDriver
from .streams import Touch
from .work import CopyTwin

_SHARE_LATE = 0.3  # Of the copies that a caller waits for, those that it must leave unfinished.


class SimulatedBackend(Backend):
    ordinal = 0
    is_simulated = True

    def __init__(self, api: SimulatedDriver, seed: int) -> None:
        self.queue: Callable[..., int] = self._queue
        self._dice = random.Random(seed)
        self.driver = Driver(api)
        self._api = api
        self._engines: list[Engine] = []

    def pause(self, on: bool) -> None:
        streams = self._api.streams
        with streams.changed:
            streams.pauses += 1 if on else -1
            streams.changed.notify_all()
            # Holding the engines keeps new work withdrawable, so that cancelling it can end.
            for engine in self._engines:
                engine.hold(on)

    def attach(self, engine: Engine) -> Callable[[], None]:
        """Have pauses hold this engine. Returns how to undo that."""
        with self._api.streams.changed:
            self._engines.append(engine)
            for _ in range(self._api.streams.pauses):
                engine.hold(True)

        def detach() -> None:
            with self._api.streams.changed:
                self._engines.remove(engine)

        return detach

    def stage_twin(self, run: Callable[[], object], touches: list[Touch]) -> tuple[bytes, object]:
        return self._api.issuer.stage(run, touches)

    def set_copy_twin(self, function: int, twin: CopyTwin) -> None:
        self._api.issuer.copy_twins[function] = twin

    def admit(self, region: Region) -> object:
        """Count a CPU tensor as device memory, for as long as the result is kept."""
        admitted = Region(region.start, region.stop - region.start)
        with self._api.streams.changed:
            self._api.memory.foreign.add(admitted)
        return admitted

    def read(self, address: int, nbytes: int, stream: int) -> NDArray[np.uint8]:
        self.driver.synchronize(stream)
        return array_at(address, (nbytes,)).copy()

    def write(self, address: int, values: NDArray[np.uint8], stream: int) -> None:
        self.driver.synchronize(stream)
        array_at(address, values.shape)[:] = values

    def _queue(
        self,
        kind: int,
        stream: int,
        targets: Sequence[int],
        sources: Sequence[int],
        sizes: Sequence[int],
        patience: int,
    ) -> int:
        """At once, since the next write to a CPU tensor waits for no stream."""
        api = self._api
        if patience != NO_WAIT and (self.is_paused() or api.call_hooks or api.streams.fault):
            return status_codes.NOT_SUPPORTED  # Which leaves it to the engine.
        with api.streams.changed:
            if code := next(filter(None, (hook("cuMemcpy") for hook in list(api.call_hooks))), 0):
                return code
        if patience == NO_WAIT:
            self.driver.synchronize(stream)
        elif api.streams.stream(stream).unconfirmed:
            return status_codes.NOT_SUPPORTED
        for target, source, size in zip(targets, sources, sizes, strict=False):
            ctypes.memmove(target, source, size)
        is_late = patience != NO_WAIT and self._dice.random() < _SHARE_LATE
        return status_codes.NOT_READY if is_late else 0

    def free_bytes(self, context: int) -> int:
        return self._api.memory.capacity

    def is_paused(self) -> bool:
        return bool(self._api.streams.pauses)

    def is_shared(self) -> bool:
        return False

    empty_other_caches = is_shared

    def note_launch(self, stream: int) -> None:
        self.driver.launch_graph(0, stream)

    def explain(self, fault: Exception) -> None:
        """Add what the simulator knows of a fault, which a GPU could not tell."""
        if known := self._api.streams.fault:
            fault.args = (f"{fault} The simulator says: {known.explanation}",)
            fault.__cause__ = known.cause
