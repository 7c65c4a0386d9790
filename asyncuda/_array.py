"""Arrays in device memory."""

from typing import Any

import numpy as np

from ._engine import Lease
from ._hazards import Block
from ._layout import Layout
from ._region import Region


class DeviceArray:
    """An array on the GPU. Its memory is freed with its last view, after the work that uses it."""

    __slots__ = ("__weakref__", "_layout", "_lease", "_ptr", "_region")

    def __init__(
        self, lease: "Lease[Block]", layout: Layout, ptr: int, region: Region | None = None
    ) -> None:
        self._lease = lease
        self._layout = layout
        self._ptr = ptr
        self._region = region  # None if it is the whole block.

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self._layout.strides

    @property
    def size(self) -> int:
        return self._layout.size

    @property
    def nbytes(self) -> int:
        """The bytes of its elements, without padding."""
        return self._layout.nbytes

    @property
    def pitch(self) -> int:
        """The bytes from the start of one row to the start of the next."""
        return self._layout.pitch

    @property
    def ptr(self) -> int:
        """The device address of its first element."""
        self._live_block("ptr")
        return self._ptr

    def free(self) -> None:
        """Free the memory now, for all views of it. Work that is already queued still finishes."""
        self._lease.end()

    def _live_block(self, caller: str) -> Block:
        block = self._lease.item
        if block is None:
            raise ValueError(f"{caller}: {self!r} was already freed; make a new array.")
        return block

    def _block_on(self, owner: object, caller: str) -> Block:
        block = self._lease.item
        if block is not None and block.owner is owner:
            return block
        self._live_block(caller)
        raise ValueError(
            f"{caller}: {self!r} belongs to another Device; download it there and upload it here."
        )

    def __array__(self, *args: object, **kwargs: object) -> Any:
        raise TypeError(f"{self!r} is in device memory; use `await gpu.download(x)` to read it.")

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"
