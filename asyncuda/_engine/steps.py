"""Builds the steps of an operation. engine/python/records.cpp reads them.

They are plain tuples, because every operation makes some and a class would cost it several times
as much. So only this module knows the order of their fields.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

from ._native import BY_LOOP as BY_LOOP
from ._native import BY_RUN as BY_RUN
from ._native import BY_RUN_ALONE as BY_RUN_ALONE
from ._native import COPY as COPY
from ._native import DOWNLOAD as DOWNLOAD
from ._native import EVENT_FENCE, MAP, PIN, RELEASE, STREAM_FENCE, UNPIN
from ._native import LAUNCH as LAUNCH
from ._native import TURN as TURN
from ._native import UPLOAD as UPLOAD
from ._native import ZERO as ZERO

APART = -1  # The slack of a segment that must not share a copy with its neighbours.

# An address, the bytes of each run, the (count, stride) of each axis from the innermost out, and
# the address of the int64 positions that are taken along the outermost axis, or 0 for all of them.
Strided = tuple[int, int, tuple[tuple[int, int], ...], int]
Memory = int | Strided  # A bare address stands for contiguous bytes.


class Words(NamedTuple):
    """`repeats` words of `size` bytes, `stride` apart, whose bytes must be reversed."""

    offset: int
    size: int
    repeats: int
    stride: int


class Staging(NamedTuple):
    """What the copy threads do to a segment on its way. Plans keep these, so few are made."""

    may_skip: bool  # Whether CUDA may use the host's memory directly, if that is pinned.
    swap_period: int
    swapped: Sequence[Words]
    # If set, padding crosses too: each `row` bytes on the host are `pitch` bytes on the device.
    row: int = 0
    pitch: int = 0


# A segment's sides in the order that suits a kernel, and the device's copy of the second's rows.
KernelOrder = tuple[Strided, Strided, int]
Segment = tuple[Memory, Memory | bytes, int, int, Staging | None, Memory | None, KernelOrder | None]
_Copy = tuple[int, Sequence[Segment]]
_Launch = tuple[int, int, tuple[int, ...], bytes, bool]
_Fence = tuple[int, int]
_Memory = tuple[int, int, int, Sequence[int]]
_Turn = tuple[int, int, int, bool, int]
Step = _Copy | _Launch | _Turn | _Fence | _Memory


def segment(
    device: Memory,
    other: Memory,
    nbytes: int,
    slack: int = APART,
    staging: Staging | None = None,
    behind_scratch: Memory | None = None,
    by_kernel: KernelOrder | None = None,
) -> Segment:
    """One array's part in a copy. `other` is the host's side, or the source on the device.

    `slack` is the unused device bytes after it, which let neighbours go as one copy. With
    `behind_scratch`, `device` is scratch memory and `behind_scratch` is the real array. With
    `by_kernel`, a built-in kernel arranges the bytes if it can.
    """
    return device, other, nbytes, slack, staging, behind_scratch, by_kernel


def packed_segments(device: int, table: bytes, nbytes: int, slack: int = 0) -> Segment:
    """One record that the engine expands into a segment for each row of the table.

    A row is three int64: a host address, its bytes, and the bytes that it takes up on the device.
    """
    return device, table, nbytes, slack, None, None, None


def zeros(device: int, nbytes: int) -> Segment:
    return device, 0, nbytes, APART, None, None, None


def copy_step(kind: int, segments: Sequence[Segment]) -> Step:
    """`kind` is UPLOAD, DOWNLOAD, COPY or ZERO."""
    return kind, segments


def flat_copy_step(kind: int, device: int, other: int, nbytes: int) -> Step:
    return kind, ((device, other, nbytes, APART, None, None, None),)


def flat_copies_step(
    kind: int,
    device: list[int],
    other: list[int],
    sizes: list[int],
    slacks: list[int] | None = None,
) -> Step:
    """A segment for each contiguous array."""
    if len(sizes) == 1:
        return flat_copy_step(kind, device[0], other[0], sizes[0])
    rest = slacks or repeat(APART), repeat(None), repeat(None), repeat(None)
    return kind, list(zip(device, other, sizes, *rest, strict=False))


def launch_step(
    function: int, shape: tuple[int, ...], arguments: bytes, cooperative: bool = False
) -> Step:
    """`shape` is the grid's three sizes, the block's three, and the bytes of shared memory."""
    return LAUNCH, function, shape, arguments, cooperative


def turn_step(stream: int, taker: int, is_in_line: bool, likeness: int) -> Step:
    """Waits for the turn, in which Python queues work on the stream, and ends with that work."""
    return TURN, stream, taker, is_in_line, likeness


def stream_fence(stream: int) -> Step:
    return STREAM_FENCE, stream


def event_fence(event: int) -> Step:
    return EVENT_FENCE, event


def map_step(start: int, nbytes: int, pages_to_move: Sequence[int]) -> Step:
    return MAP, start, nbytes, pages_to_move


def release_step(pages: Sequence[int]) -> Step:
    """Release these pages, and every page that is not mapped anywhere."""
    return RELEASE, 0, 0, pages


def pin_step(start: int, nbytes: int) -> Step:
    return PIN, start, nbytes, ()


def unpin_step(start: int, nbytes: int) -> Step:
    return UNPIN, start, nbytes, ()


def kind_of(step: Step) -> int:
    return step[0]


def bytes_copied(step: Step) -> int:
    segments = step[1]
    return 0 if isinstance(segments, int) else sum(each[2] for each in segments)


def host_addresses(step: Step) -> list[int | None]:
    """An address in the host's side of each segment of a copy, or None if that is in a table."""
    if step[0] not in (UPLOAD, DOWNLOAD) or isinstance(step[1], int):
        return []
    return [_address_in(each[1]) for each in step[1]]


def _address_in(memory: Memory | bytes) -> int | None:
    if isinstance(memory, tuple):
        return None if memory[3] else memory[0]
    return memory if isinstance(memory, int) else None
