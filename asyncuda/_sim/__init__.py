"""A GPU made of host memory and threads. Only the driver is replaced: all above it is real."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from .._util import GiB, whole_number
from . import status_codes
from .api import SimulatedDriver
from .backend import SimulatedBackend

# The driver calls that each kind stands for, and how they fail.
_FAILURES = {
    "copy": (("cuMemcpy",), status_codes.UNKNOWN),
    "launch": (("cuLaunchKernel", "cuGraphLaunch"), status_codes.LAUNCH_OUT_OF_RESOURCES),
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
        self._backend = SimulatedBackend(self._api, seed)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Start nothing new on the device meanwhile. A cancelled wait still returns."""
        self._backend.pause(True)
        try:
            yield
        finally:
            self._backend.pause(False)

    def fault_next_launch(self) -> None:
        """Make the next kernel, run or graph fault, which loses the device."""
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
