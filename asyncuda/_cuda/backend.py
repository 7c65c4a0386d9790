"""What differs between a GPU and the simulator, apart from the driver itself."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._engine import Engine
from .._scheduler.region import Region
from .driver import REAL_DRIVER

NO_WAIT, NOT_READY = -1, 600


class Backend:
    """A GPU. The simulator overrides what differs."""

    is_simulated = False  # Then device memory is host memory, and CPU tensors are device arrays.
    # Takes UPLOAD, DOWNLOAD or COPY, a stream of the program's, the copies' targets, sources and
    # sizes, and the microseconds to wait for the stream, or `NO_WAIT`. Gives the driver's status.
    queue: Callable[[int, int, Sequence[int], Sequence[int], Sequence[int], int], int]

    def __init__(self, ordinal: int) -> None:
        self.driver = REAL_DRIVER
        self.ordinal = ordinal

    def attach(self, engine: Engine) -> Callable[[], object]:
        """Take note of a device's engine. Returns how to undo that."""
        self.queue = engine.queue
        return lambda: None

    def admit(self, region: Region) -> object:
        """Count another library's array as device memory, for as long as the result is kept."""
        return None

    def read(self, address: int, nbytes: int, stream: int) -> NDArray[np.uint8]:
        """Device memory, once the stream's work is over. It blocks, as `write` does."""
        values = np.empty(nbytes, np.uint8)
        self.driver.copy_down(values.ctypes.data, address, nbytes, stream)
        self.driver.synchronize(stream)
        return values

    def write(self, address: int, values: NDArray[np.uint8], stream: int) -> None:
        self.driver.copy_up(address, values.ctypes.data, values.nbytes, stream)
        self.driver.synchronize(stream)

    def free_bytes(self, context: int) -> int:
        """The device memory that no library holds."""
        self.driver.push_context(context)
        try:
            return self.driver.free_bytes()
        finally:
            self.driver.pop_context()

    def is_paused(self) -> bool:
        return False

    def is_shared(self) -> bool:
        """Whether another library may have copies queued on the device."""
        torch = sys.modules.get("torch")
        return bool(torch and torch.cuda.is_initialized()) or "cupy" in sys.modules

    def empty_other_caches(self) -> bool:
        """Have other libraries give back their idle memory. Returns whether there are any."""
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()
        return self.is_shared()

    def note_launch(self, stream: int) -> None:
        """Another library is about to launch work, which the simulator may be set to fail."""

    def explain(self, fault: Exception) -> None:
        """Add what is known about why the device was lost."""

    def stage_twin(
        self, run: Callable[[], object], touches: list[tuple[Region, bool]]
    ) -> tuple[bytes, object]:
        """Have `run` stand in for a launch: gives bytes to append to it, and an object to keep."""
        return b"", None

    def set_copy_twin(self, function: int, twin: Callable[[bytes], Any]) -> None:
        """Have `twin`, given the arguments, stand in for a kernel that the engine launches."""
