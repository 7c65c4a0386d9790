"""DLPack's view of an array, in NumPy's terms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._engine import read_capsule
from . import dtypes
from .layout import Layout, strided_layout, tight_strides

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2

LOWEST_ADDRESS = 4096


class Description(NamedTuple):
    layout: Layout
    address: int
    owner: object  # Keeps the memory alive.
    read_only: bool = False


def offers(value: object, protocol: str) -> bool:
    """Like `hasattr`, but asks a mapping's class, since its `__getattr__` may look up keys."""
    return hasattr(type(value) if isinstance(value, Mapping) else value, protocol)


def stream_handle(stream: int | None) -> int:
    """The legacy stream stands in for a per-thread one, since it waits for all of those."""
    return LEGACY_STREAM if stream in (None, 0, _PER_THREAD_STREAM) else int(stream or 0)


def is_immutable(array: object) -> bool:
    """JAX's arrays are immutable, though its capsules do not say so."""
    return type(array).__module__.startswith("jax")


def describe(array: Any, stream: int | None = None, *, may_write: bool = False) -> Description:
    """Borrow an array. Its producer makes `stream` wait for the work on its current stream."""
    if getattr(array, "requires_grad", False):
        array = array.detach()
    try:
        capsule = _export(array, stream)
    except BufferError as error:
        raise TypeError(f"this {type(array).__name__} cannot share its memory: {error}") from None
    address, kind, shape, steps, read_only = read_capsule(capsule)
    dtype = dtypes.from_code(kind)
    if steps is None:
        strides = tight_strides(shape, dtype.itemsize)
    else:
        strides = tuple(signed(step * dtype.itemsize) for step in steps)
    check_has_memory(array, address, shape)
    read_only = read_only or is_immutable(array)
    if may_write and not read_only and _exports_a_copy(array, stream, address):
        read_only = True
    return Description(strided_layout(dtype, shape, strides), address, capsule, read_only)


def signed(stride: int) -> int:
    """CuPy spells a negative stride as an unsigned one."""
    return (stride + (1 << 63)) % (1 << 64) - (1 << 63)


def check_has_memory(array: object, address: int, shape: tuple[int, ...]) -> None:
    if address < LOWEST_ADDRESS and 0 not in shape:
        raise TypeError(
            f"this {type(array).__name__} has no memory of its own; pass the plain array that "
            "holds its values."
        )


def _exports_a_copy(array: Any, stream: int | None, address: int) -> bool:
    """Not every producer flags a copy, so export again: a second copy has another address."""
    if type(array).__module__.partition(".")[0] == "cupy":
        return False
    try:
        return read_capsule(_export(array, stream))[0] != address
    except (BufferError, RuntimeError, TypeError, ValueError):  # It can be exported only once.
        return False


def _export(array: Any, stream: int | None) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError as error:
        # A producer from before DLPack 1 rejects max_version with exactly TypeError.
        if type(error) is not TypeError:
            raise
        return array.__dlpack__(stream=stream)


def format_of(layout: Layout) -> tuple[int, ...]:
    """What the engine needs to export an array of this layout."""
    if layout.export_format is None:
        itemsize = layout.dtype.itemsize
        if any(stride < 0 or stride % itemsize for stride in layout.strides):
            raise BufferError(
                f"Strides of {layout.strides} cannot be exported; gpu.copy() the view."
            )
        steps = (stride // itemsize for stride in layout.strides)
        layout.export_format = (*dtypes.type_code(layout.dtype), *layout.shape, *steps)
    return layout.export_format
