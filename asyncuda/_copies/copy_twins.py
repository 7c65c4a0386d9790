"""What the simulator runs in place of copy_kernels.cu. Each reads the kernel's own arguments."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._scheduler.region import Region, Scattered, array_at

# What to run, the bytes that it needs, and those that other streams must leave alone meanwhile.
Twin = tuple[Callable[[], object], list[Region], list[tuple[Region, bool]]]
_FIELDS, _AXIS_FIELDS = 4, 3
_TILE_SIDE = 32


def arrange(most_axes: int, arguments: bytes) -> Twin:
    fields = np.frombuffer(arguments, np.int64)
    *sides, work = np.split(fields, np.array([1, 2]) * (_FIELDS + _AXIS_FIELDS * most_axes))
    words, word_bytes, tiles, _, across, width, _ = struct.unpack("4I3q", work.tobytes())
    if not words:
        return bool, [], []
    covered = tiles // across * _TILE_SIDE * width if across else tiles * _TILE_SIDE**2
    if covered < words or across * _TILE_SIDE < width:
        raise ValueError(f"{tiles} tiles do not cover {words} words in rows of {width}.")
    dst, src = (_addresses(side, words) for side in sides)
    if (dst % word_bytes).any() or (src % word_bytes).any():
        raise ValueError(f"The words of {word_bytes} bytes are misaligned.")
    written, read = (Scattered(each, each + word_bytes) for each in (dst, src))

    def words_in(region: Region) -> NDArray[Any]:
        count = (region.stop - region.start) // word_bytes
        return array_at(region.start, (count,), None, np.dtype(f"V{word_bytes}"))

    def run() -> None:
        values = words_in(read)[(src - read.start) // word_bytes]
        words_in(written)[(dst - written.start) // word_bytes] = values

    return run, [written, read], [(written, True), (read, False)]


def _addresses(side: NDArray[np.int64], words: int) -> NDArray[np.int64]:
    base, first, index, count = side[:_FIELDS].tolist()
    *inner, (rows, row_stride, _) = side[_FIELDS:].reshape(-1, _AXIS_FIELDS)[:count].tolist()
    rest, addresses = np.arange(first, first + words), np.full(words, base)
    for length, stride, _ in inner:
        rest, step = np.divmod(rest, length)
        addresses += step * stride
    if index:
        rest = array_at(index, (rows,), None, np.dtype(np.int64))[rest]
    addresses += rest * row_stride
    return addresses


def peek(arguments: bytes) -> Twin:
    """Its source may be written meanwhile, but only once the engine has given up on its result."""
    dst, src, nbytes = np.frombuffer(arguments, np.int64).tolist()
    written = Region(dst, nbytes)
    return (
        lambda: ctypes.memmove(dst, src, nbytes),
        [written, Region(src, nbytes)],
        [(written, True)],
    )
