"""Arrays in device memory."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import DTypeLike

from .._errors import of_another_device
from .._scheduler.block import Access, Block
from .._scheduler.exports import Exports
from .._scheduler.lane import READ, Streams
from .._scheduler.region import Region
from . import views
from .dlpack import CUDA, format_of, stream_handle
from .layout import Layout


class Owner(Protocol):
    """The device that an array belongs to."""

    exports: Exports


class Holder(Protocol):
    """Keeps an array's block: a lease from the pool, or a loan from another library."""

    @property
    def item(self) -> Block | None:
        """None once it has ended."""

    def end(self) -> None: ...


class DeviceArray:
    """An array on the GPU. Its memory is freed with its last view, after the work that uses it."""

    __slots__ = ("__weakref__", "_guard", "_layout", "_lease", "_owner", "_ptr", "_region")

    def __init__(
        self, owner: Owner, lease: Holder, layout: Layout, ptr: int, region: Region | None = None
    ) -> None:
        self._owner = owner
        self._lease = lease
        self._layout = layout
        self._ptr = ptr
        self._region = region  # None if it is the whole block.

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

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
        block_of(self, "ptr")
        return self._ptr

    @property
    def strided(self) -> "DeviceArray":
        """The same view, marked as one that a kernel may take although it is not C-contiguous."""
        return view_of(self, views.launchable(self._layout), 0)

    def __getitem__(self, key: Any) -> "DeviceArray":
        """A view, by NumPy's basic indexing: integers, slices, `None` and `...`."""
        return view_of(self, *views.sliced(self._layout, key))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self!r} has no first axis, and so no len().")
        return self.shape[0]

    def _needs_values(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"{self!r} is in device memory, so its values cannot be read, tested or compared here; "
            "`await gpu.download(x)` first. To test the object itself, use `is`."
        )

    __array__ = __bool__ = __contains__ = __eq__ = __ne__ = _needs_values
    __hash__ = object.__hash__

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            f"{self!r} is in device memory, so it cannot be copied or pickled here; use "
            "`await gpu.copy(x)`, or `await gpu.download(x)` first."
        )

    def reshape(self, *shape: int | Sequence[int]) -> "DeviceArray":
        """A view of another shape, in which one size may be -1. It never copies."""
        return view_of(
            self, views.reshaped(self._layout, shape[0] if len(shape) == 1 else shape), 0
        )

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        """The same bytes as another dtype. If that has another size, the last axis changes."""
        return view_of(self, views.retyped(self._layout, dtype), 0)

    def free(self) -> None:
        """Free the memory now, for all views of it. Work that is already queued still finishes."""
        self._lease.end()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _exporting(self)[0].device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export with no copy. `BufferError` unless all work on the array has been awaited."""
        exports = self._owner.exports
        if copy or (dl_device is not None and tuple(dl_device) != exports.device):
            raise BufferError("An export never copies; use gpu.copy() or gpu.download() for that.")
        versioned = max_version is not None and max_version[0] >= 1
        is_ordered = exports.device[0] == CUDA and stream != -1
        streams = exports.find_streams(stream_handle(stream)) if is_ordered else {}
        return capsule_of(self, streams, versioned)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        exports, block = _exporting(self)
        if exports.device[0] != CUDA:
            raise AttributeError("The simulator's arrays are in host memory; use DLPack.")
        self._guard = exports.guard(block, self._region)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "data": (self._ptr if self.size else 0, False),
            "strides": None if self._layout.contiguous else self.strides,
            "stream": None,  # Its work is over.
        }

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"


# The rest of the package uses an array through these, which users have no need of.

holder_of: Callable[[DeviceArray], Holder] = attrgetter("_lease")
layout_of: Callable[[DeviceArray], Layout] = attrgetter("_layout")
owner_of: Callable[[DeviceArray], Owner] = attrgetter("_owner")
ptr_of: Callable[[DeviceArray], int] = attrgetter("_ptr")  # Even once it is freed.


def is_freed(x: DeviceArray) -> bool:
    return x._lease.item is None


def block_of(x: DeviceArray, caller: str = "A copy") -> Block:
    block = x._lease.item
    if block is None:
        raise ValueError(f"{caller}: {x!r} was already freed; make a new array.")
    return block


def access_to(x: DeviceArray, owner: Owner, caller: str, mode: int) -> Access:
    """What an operation of that device's records, or an error if it may not use `x` like that."""
    block = x._lease.item
    if block is not None and x._owner is owner and not (block.is_read_only and mode != READ):
        return block, x._region, mode
    block_of(x, caller)
    if x._owner is not owner:
        raise of_another_device(f"{caller}: {x!r}")
    raise ValueError(
        f"{caller}: {x!r} is read-only, or its library lent only a copy of it, and it "
        "would be written; pass gpu.copy() of it, or make the kernel's parameter const."
    )


def region_of(x: DeviceArray) -> Region:
    return x._region or x._layout.region(x._ptr)


def block_for_parts(x: DeviceArray, caller: str = "A copy") -> Block:
    """The block then knows the array's full extent, which it needs before any part is used."""
    block = block_of(x, caller)
    if block.whole is None:
        block.whole = x._layout.region(x._ptr)
    return block


def view_of(x: DeviceArray, layout: Layout, offset: int) -> DeviceArray:
    ptr = x._ptr + offset
    if layout.nbytes == x.nbytes:
        block_of(x, "Making a view")
        return DeviceArray(x._owner, x._lease, layout, ptr, x._region)
    block_for_parts(x, "Making a view")
    return DeviceArray(x._owner, x._lease, layout, ptr, layout.region(ptr))


def stand_in(
    x: DeviceArray, layout: Layout, offset: int, lease: Holder | None = None
) -> DeviceArray:
    """Like a view, but its accesses are those of all of `x`. With a `lease`, it outlives `free`."""
    return DeviceArray(x._owner, lease or x._lease, layout, x._ptr + offset, x._region)


def become(x: DeviceArray, other: DeviceArray) -> None:
    """For one that had no memory, and that users already hold."""
    x._layout, x._ptr, x._lease = other._layout, other._ptr, other._lease


def capsule_of(x: DeviceArray, streams: Streams, versioned: bool = False) -> Any:
    exports, block = _exporting(x)
    return exports.lend(block, x._region, streams, [x._ptr], [format_of(x._layout)], versioned)[0]


def _exporting(x: DeviceArray) -> tuple[Exports, Block]:
    block = block_for_parts(x, "Exporting")  # It may come back as a foreign view of a part.
    if block.is_read_only:
        raise BufferError(f"{x!r} is another library's read-only array; pass the original.")
    return x._owner.exports, block
