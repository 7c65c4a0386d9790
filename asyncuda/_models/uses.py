"""The device arrays that a function uses: those in its arguments, in `reads` and in `writes`."""

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from .._arrays.array import DeviceArray, access_to, block_of, ptr_of
from .._arrays.layout import Layout
from .._engine import flatten
from .._interop.host_arrays import is_host_array
from .._interop.pytorch import is_tensor_type
from .._interop.streams import TorchMark
from .._scheduler.block import Access
from .._scheduler.lane import READ, UPDATE
from .._structures.kinds import kind_of
from .._structures.tree import Tree, name_the_leaf
from .._util import brief
from .services import Services


def check_call(name: str, fn: object, kwargs: object, convert: object) -> None:
    if not callable(fn) or _is_async(fn):
        raise TypeError(
            f"{name}: fn must be a plain function, which is not async, not {brief(fn)}."
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"{name}: kwargs must be a dict, not {brief(kwargs)}.")
    if convert is not None and not callable(convert):
        raise TypeError(f"{name}: convert must be a function, not {brief(convert)}.")


def _is_async(fn: object) -> bool:
    """`inspect` takes 15 µs over a model, and it says no for any object of a plain class."""
    return isinstance(fn, (FunctionType, MethodType, partial)) and inspect.iscoroutinefunction(fn)


class Uses:
    def __init__(self, services: Services, name: str, callers: Collection[int]) -> None:
        """`callers` are the caller's streams, if the function's work goes on those."""
        self.accesses: list[Access] = []
        self.arrays: list[DeviceArray] = []  # One for each access that was declared.
        self.mark = TorchMark(as_fence=True, callers=callers)
        self._scheduler = services.scheduler
        self._foreign = services.foreign
        self._name = name
        self._only_read: set[object] = set()

    def declare(self, reads: Any, writes: Any) -> None:
        for given, what, mode in ((reads, "reads", READ), (writes, "writes", UPDATE)):
            if type(given) is not tuple or given:
                for array in self._views(self._listed(given, what), what, mode):
                    self._add(array, what, mode)

    def written(self) -> list[DeviceArray]:
        return [
            x for x, access in zip(self.arrays, self.accesses, strict=True) if access[2] != READ
        ]

    def add_argument(self, value: object, what: str) -> Tree | None:
        """Return its tree, if it has any arrays of ours to convert."""
        is_usual = self.mark.is_callers and not self._only_read
        if is_usual and (found := flatten(value, None, self._flat_tensor, False)):
            self.accesses += self._foreign.accesses(found[5], found[1], found[2], UPDATE)
            return None
        if kind_of(type(value)) is None and not self._is_array(value):
            return None
        tree = Tree(value, DeviceArray, self._is_array, f"{self._name}: {what}")
        for array in self._views(tree, what, None):
            block = block_of(array, f"{self._name}: {what}")
            if _identity(array) not in self._only_read:
                self._add(array, what, READ if block.is_read_only else UPDATE)
            elif not block.size:  # Another view of foreign memory, which `fn` may export.
                self._add(array, what, READ)
        return tree if DeviceArray in map(type, tree.leaves) else None

    def _flat_tensor(self, leaf: Any) -> tuple[Layout, int, object] | None:
        is_one = is_tensor_type(type(leaf)) and self._foreign.is_live(leaf)
        found = self._foreign.describe_live(leaf, "it") if is_one else None
        return found if found and found[0].is_flat else None

    def _listed(self, given: Any, what: str) -> Tree:
        if kind_of(type(given)) is None:
            is_many = isinstance(given, Iterable) and not hasattr(given, "shape")
            given = list(given) if is_many else [given]
        tree = Tree(given, DeviceArray, self._is_array, f"{self._name}: {what}")
        for place, other in tree.others:
            if not is_host_array(other):
                raise TypeError(
                    f"{self._name}: {what}{place.path} must be a device array, not a "
                    f"{type(other).__name__}; for a model, pass its state_dict()."
                )
        return tree

    def _views(self, tree: Tree, what: str, mode: int | None) -> Iterator[DeviceArray]:
        """With no mode, an array that we cannot describe, such as a sparse one, is passed over."""
        for position, leaf in enumerate(tree.leaves):
            try:
                yield self._foreign.array(leaf, "it", may_write=mode != READ, mark=self.mark)
            except (TypeError, ValueError) as error:
                if mode is not None or isinstance(error, ValueError):
                    where = f"{self._name}: {what}"
                    name_the_leaf(error, where, tree.place_of(position), may_skip=False)
                    raise

    def _add(self, array: DeviceArray, what: str, mode: int) -> None:
        self.accesses.append(access_to(array, self._scheduler, f"{self._name}: {what}", mode))
        self.arrays.append(array)
        if mode == READ and what == "reads":
            self._only_read.add(_identity(array))

    def _is_array(self, value: object) -> bool:
        with suppress(ValueError):  # Such as a meta tensor, which is on no device at all.
            return self._foreign.is_array(value)
        return False


def _identity(array: DeviceArray) -> object:
    return ptr_of(array), array.shape, array.strides, array.dtype.itemsize
