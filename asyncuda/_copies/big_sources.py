"""Lets go of an upload's big sources on a thread, since freeing one takes milliseconds.

NumPy and PyTorch free with the GIL held, which would stall the loop from any thread. So the slow
part, returning the pages, is done first and without it. Left to the loop, a DataLoader's
batches of 77 MB made a step of 25 ms take 36.
"""

import mmap
import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._engine import address, advise
from .._interop import pytorch
from .._interop.private_calls import has_numpys_own_memory, unshared_pages
from .._loop.worker import Worker
from .._util import round_up

Holder = list[Any]  # A list of one, so that a function can drop the last reference to its item.


def releaser(arrays: list[Any], worker: Worker) -> Callable[[], None] | None:
    """A callback that holds the arrays' memory, and frees on the worker what no one else holds."""
    holders = [[owner] for owner in {id(each): each for each in map(_owner_of, arrays)}.values()]

    def release() -> None:
        while holders:
            holder = holders.pop()
            is_ours = _references(holder) == _ONLY_THE_HOLDER
            # Whoever has a weak reference expects it to be dead once the copy is done.
            if is_ours and not weakref.getweakrefcount(holder[0]):
                worker.submit(partial(_discard, holder))

    return release if holders else None


def _owner_of(array: Any) -> object:
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return getattr(array, "owner", array) if type(array) is SimpleNamespace else array


def _references(holder: Holder) -> int:
    return sys.getrefcount(holder[0])


_ONLY_THE_HOLDER = _references([object()])


def _discard(holder: Holder) -> None:
    owner, file = holder.pop(), None
    if isinstance(owner, np.ndarray):
        if has_numpys_own_memory(owner):
            _return_pages(address(owner), owner.nbytes)
    elif pytorch.is_storage(owner) and (pages := unshared_pages(owner)):
        start, size, file = pages
        _return_pages(start, size)
    del owner
    if file is not None:
        os.close(file)  # Shared pages are freed with the last descriptor.


def _return_pages(start: int, size: int) -> None:
    first = round_up(start, mmap.PAGESIZE)
    advise(first, (start + size - first) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_DONTNEED)
