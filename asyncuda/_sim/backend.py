"""The simulator's side of the `Backend` protocol."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .._cuda.driver import Driver
from .._engine import Engine
from .._layout.region import Region, array_at
from .api import SimulatedDriver
from .streams import Touch
from .work import CopyTwin


class SimulatedBackend:
    ordinal = 0
    is_simulated = True

    def __init__(self, api: SimulatedDriver) -> None:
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

    def copy_out(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        """At once, since the next write to a CPU tensor waits for no stream."""
        self.write(dst, array_at(src, (nbytes,)), stream)

    copy_aside = copy_out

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
