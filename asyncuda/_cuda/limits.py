"""What a GPU allows a launch."""

from dataclasses import dataclass

from .._util import round_up


@dataclass(frozen=True)
class LaunchLimits:
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int  # For one block.
    multiprocessors: int
    shared_per_multiprocessor: int
    reserved_shared: int  # What CUDA itself takes in each block.
    shared_unit: int  # A block's shared memory is rounded up to this.

    def blocks_that_fit(self, shared: int) -> int:
        """How many blocks with that much shared memory, static and dynamic, one SM has room for."""
        taken = round_up(shared + self.reserved_shared, self.shared_unit)
        return self.shared_per_multiprocessor // max(taken, 1)
