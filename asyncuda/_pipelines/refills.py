"""A pipeline's source may refill a buffer while an earlier item is still in use."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._interop.host_arrays import as_host_array, is_host_array
from .._interop.pytorch import has_started, is_cuda_tensor
from .._structures.tree import Tree

_MOST_ARRAYS, _MOST_DEPTH, _SAMPLES = 16, 4, 64


def with_cuda_tensors_cloned(item: Any, skip: Collection[Any], name: str) -> Any:
    """An upload passes them through, and their source may refill them for its next item."""
    if not has_started():
        return item
    tree = Tree(item, Tree, is_cuda_tensor, f"{name}: the source", skip)
    clones = [leaf.clone() for leaf in tree.leaves if is_cuda_tensor(leaf)]
    if not clones:
        return item
    tree.plan_rebuilding(lambda *_: None)
    return tree.rebuild(clones)


def arrays_in(item: object) -> list[NDArray[Any]]:
    return list(islice(_walk(item, _MOST_DEPTH), _MOST_ARRAYS))


def _walk(value: Any, depth: int) -> Iterator[NDArray[Any]]:
    """It reads only what lies in memory, since a mapping may load its values from a file."""
    if isinstance(value, dict | list | tuple) or hasattr(type(value), "__dataclass_fields__"):
        parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
        for part in islice(dict.values(parts) if isinstance(parts, dict) else parts, _SAMPLES):
            yield from _walk(part, depth - 1) if depth else ()
        return
    with suppress(TypeError, ValueError):
        if is_host_array(value) or isinstance(value, bytearray | memoryview):
            array = as_host_array(value, "it")
            if array.size and not array.dtype.hasobject:
                yield array


def sample_of(array: NDArray[Any]) -> bytes:
    """The golden ratio keeps the places out of step with rows."""
    return array.flat[(np.arange(_SAMPLES) * 0.618 % 1 * array.size).astype(np.intp)].tobytes()
