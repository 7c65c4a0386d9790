"""What the engine reports about operations."""

from typing import NamedTuple

from ._native import ABORTED as ABORTED
from ._native import FAILED as FAILED
from ._native import LOST as LOST
from ._native import WITHDRAWN as WITHDRAWN

SOURCE_CHANGED = "the source"  # In place of a driver call, when an upload's sample has changed.


class Stopped(NamedTuple):
    """An operation that did not do its work."""

    id: int
    outcome: int
    code: int  # The CUresult, for FAILED and LOST.
    call: str  # The driver call that gave it.
    cause: int  # For ABORTED, the operation whose failure spread to this one.
    was_running: bool


class Timed(NamedTuple):
    """When a traced operation reached each point, in nanoseconds, or 0 if it never did."""

    id: int
    started: int
    issued: int
    crossed: int
    ended: int
