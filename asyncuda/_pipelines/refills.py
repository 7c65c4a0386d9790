"""A pipeline's source may refill a buffer or a container while an earlier item is still in use."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from .._interop.host_arrays import as_host_array, is_host_array
from .._interop.pytorch import has_started, is_cuda_tensor
from .._structures.tree import Tree

_MOST_ARRAYS, _MOST_CONTAINERS, _MOST_DEPTH, _SAMPLES = 32, 32, 4, 64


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


def skipped_parts(item: object, skip: Collection[Any], name: str) -> list[Any]:
    """Those that an upload passes through as they are."""
    if not skip:
        return []
    found = Tree(item, np.ndarray, is_host_array, f"{name}: the source", skip).containers()
    pairs = (pair for node, _, items in found for pair in zip(node.names, items, strict=False))
    # A refill changes the first parts too, and each part costs the loop some microseconds.
    return [part for key, value in pairs if key in skip for part in islice(_walk(value, 2), 3)]


def parts_of(item: object) -> list[Any]:
    """Its first host arrays, and its first lists and dicts, which must not crowd those out."""
    arrays, containers = list[Any](), list[Any]()
    for part in _walk(item, _MOST_DEPTH):
        if isinstance(part, np.ndarray):
            arrays.append(part)
        elif len(containers) < _MOST_CONTAINERS:
            containers.append(part)
        if len(arrays) == _MOST_ARRAYS:
            break
    return arrays + containers


def _walk(value: Any, depth: int) -> Iterator[Any]:
    """It reads only what lies in memory, since a mapping may load its values from a file."""
    if hasattr(type(value), "__dataclass_fields__") and not isinstance(value, dict):
        value = getattr(value, "__dict__", ())
    if isinstance(value, dict | list | tuple):
        if not isinstance(value, tuple):
            yield value
        for part in _first_items(value) if depth else ():
            yield from _walk(part, depth - 1)
        return
    with suppress(TypeError, ValueError):
        if is_host_array(value) or isinstance(value, bytearray | memoryview):
            array = as_host_array(value, "it")
            if array.size and not array.dtype.hasobject:
                yield array


def _first_items(container: Any) -> list[Any]:
    return [*islice(dict.values(container) if isinstance(container, dict) else container, _SAMPLES)]


class Sample:
    """Enough of one of an item's parts to tell whether it was refilled."""

    def __init__(self, part: Any) -> None:
        self._part = part
        self._then = self._values() if isinstance(part, np.ndarray) else _first_items(part)

    def _values(self) -> Any:
        """The golden ratio keeps the places out of step with rows."""
        places = np.arange(_SAMPLES) * 0.618 % 1 * self._part.size
        return self._part.flat[places.astype(np.intp)].tobytes()

    def was_refilled_for(self, parts: list[Any]) -> bool:
        if isinstance(self._part, np.ndarray):
            arrays = (each for each in parts if isinstance(each, np.ndarray))
            is_shared = any(np.may_share_memory(self._part, each) for each in arrays)
            return is_shared and self._values() != self._then
        is_shared = any(self._part is each for each in parts)
        return is_shared and [*map(id, _first_items(self._part))] != [*map(id, self._then)]
