"""The only calls into PyTorch and NumPy that they do not document, each with its reason.

tests/interop/test_private_calls.py checks each against what the public calls show.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np
from numpy._core.multiarray import get_handler_name

# No public call gives this count of a tensor's changes in place.
version_of: Callable[[Any], int] = attrgetter("_version")


def stream_getter() -> Callable[[int], int]:
    """It gives a device's current stream. The public call costs a tenth of a small download.

    Triton and `torch.compile` make this call for every launch.
    """
    getter: Callable[[int], int] = sys.modules["torch"]._C._cuda_getCurrentRawStream
    return getter


def global_hooks() -> dict[str, dict[int, Any]]:
    """Those that every module's call runs, by name. No public call lists them."""
    names = "_global_forward_hooks", "_global_forward_pre_hooks"
    return {name: getattr(sys.modules["torch.nn.modules.module"], name) for name in names}


def has_begun_again(iterator: Any) -> bool:
    """A DataLoader with persistent workers gives one iterator for all epochs, and no sign of it."""
    return getattr(iterator, "_persistent_workers", None) is True and not iterator._num_yielded


def has_numpys_own_memory(array: "np.ndarray[Any, Any]") -> bool:
    """Another allocator's pages, such as pinned ones, are not ours to give back."""
    return bool(array.flags.owndata and get_handler_name(array) == "default_allocator")


def unshared_pages(storage: Any) -> tuple[int, int, int | None] | None:
    """If no tensor uses it: the address and size of pages to give back, and their file, if any."""
    # No public call counts a storage's users, and PyTorch 2.6 lacks this one too.
    users = getattr(sys.modules["torch"]._C, "_storage_Use_Count", None)
    if users is None or users(storage._cdata) > 1:
        return None
    if storage.is_shared():
        with suppress(RuntimeError):  # Only memory that processes share by descriptor has one.
            if (descriptor := storage._get_shared_fd()) >= 0:
                return storage.data_ptr(), storage.nbytes(), os.dup(descriptor)
    elif storage.resizable() and not storage.is_pinned():
        return storage.data_ptr(), storage.nbytes(), None
    return None
