"""The arguments that a function was captured with, which every call of its graph must match."""

import sys
from collections.abc import Mapping
from concurrent.futures import Future
from itertools import compress
from operator import is_
from typing import Any

import numpy as np

from .._arrays.array import DeviceArray, layout_of, region_of
from .._arrays.layout import Layout, array_layout, dense_like, offsets_of
from .._copies.builder import Array
from .._copies.result import Convert
from .._cuda.driver import LARGEST_UNPINNED
from .._engine import flatten
from .._interop import cupy
from .._interop.foreign import Foreign
from .._interop.host_arrays import as_host_array, is_host_array
from .._interop.pytorch import is_tensor_type, to_torch
from .._interop.streams import TorchMark
from .._scheduler.op import Operation
from .._scheduler.region import Region
from .._structures.left_behind import looks_like_data
from .._structures.state import are_equal
from .._structures.tree import Tree, name_the_leaf
from .._util import brief
from .outputs import CAPTURE


class Examples:
    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        convert: Convert | None,
        foreign: Foreign,
        mark: TorchMark,
    ) -> None:
        self.layouts: list[Layout] = []
        self._foreign = foreign
        # The signatures of the last call that was checked, and what they name by its address.
        self._accepted: tuple[bytes, bytes] | None = None
        self._accepted_objects: object = None
        self._count, self._has_kwargs = len(args), bool(kwargs)
        self._converts: list[Convert | None] = []
        self._are_opaque: list[bool] = []
        self._need_gradients: list[bool] = []
        self.objects: list[tuple[Any, str]] = []  # Such as a config or a model, with its path.
        self._trees = {
            "args": Tree(args, DeviceArray, self._is_array, f"{CAPTURE}: examples"),
            "kwargs": Tree(kwargs, DeviceArray, self._is_array, f"{CAPTURE}: kwargs"),
        }
        self._positional = len(self._trees["args"].leaves)
        for what, tree in self._trees.items():
            for place, other in tree.others:
                is_data = looks_like_data(other) and not callable(other)
                if is_data or isinstance(other, Operation | Future):
                    raise TypeError(
                        f"{CAPTURE}: {what}{place.path} is a {type(other).__name__}, whose data "
                        "would be frozen into the graph; pass arrays, or see "
                        "asyncuda.register_structure()."
                    )
                self.objects.append((other, f"{what}{place.path}"))
            for leaf in tree.leaves:
                array = self._view(leaf, len(self.layouts), CAPTURE, mark)
                layout, is_tensor = (
                    array_layout(array.dtype, array.shape),
                    is_tensor_type(type(leaf)),
                )
                # A tensor may be channels_last.
                self.layouts.append(dense_like(layout, array.strides) if is_tensor else layout)
                own = sys.modules["cupy"].from_dlpack if cupy.is_array(leaf) else None
                self._converts.append(convert or (to_torch if is_tensor else own))
                self._need_gradients.append(is_tensor and leaf.requires_grad and leaf.is_leaf)
            tree.plan_rebuilding(lambda *_: None)
        self.offsets = offsets_of(self.layouts)

    def converted(self, inputs: list[DeviceArray]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with these arrays in the examples' places."""
        leaves: list[Any] = []
        try:
            for convert, x in zip(self._converts, inputs, strict=True):
                leaves.append(x if convert is None else convert(x))
        except Exception as error:
            self._name_the_leaf(error, f"{CAPTURE}: convert of", len(leaves))
            raise
        self._are_opaque = list(map(cupy.is_array, leaves))
        for leaf in compress(leaves, self._need_gradients):
            if is_tensor_type(type(leaf)):
                leaf.requires_grad_()
        args, kwargs = self._trees.values()
        return args.rebuild(leaves[: self._positional]), kwargs.rebuild(leaves[self._positional :])

    def join(self, arrays: list[Any]) -> bytes | None:
        """Host arrays' bytes as the graph's inputs hold them, if that takes no rearranging."""
        parts: list[bytes] = []
        for array, layout in zip(arrays, self.layouts, strict=True):
            if array.dtype is not layout.dtype or not layout.contiguous:
                return None
            parts += array.tobytes(), bytes(layout.block_bytes - layout.nbytes)
        joined = b"".join(parts[:-1])
        return joined if len(joined) <= LARGEST_UNPINNED else None

    def is_opaque(self, position: int) -> bool:
        """Whether the function gets it as an array whose writes cannot be seen."""
        return self._are_opaque[position]

    def arrays_in(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], name: str, mark: TorchMark
    ) -> list[Array]:
        """A call's arrays, on the host or the device, once all has been checked."""
        found = flatten((args, kwargs), np.ndarray, self._ours, False)
        if found is not None and (found[0], found[4]) == self._accepted:
            return found[2]
        if len(args) != self._count:
            raise ValueError(
                f"{name} was captured with {self._count} arguments, but {len(args)} were given."
            )
        leaves = self._leaves_of(args, "args", name)
        if kwargs or self._has_kwargs:
            leaves += self._leaves_of(dict(kwargs), "kwargs", name)
        for position, layout in enumerate(self.layouts):
            array = leaves[position]
            if type(array) is not np.ndarray:
                array = leaves[position] = self._view(array, position, name, mark)
            dtype = array.dtype
            if array.shape != layout.shape or (
                dtype is not layout.dtype and dtype.newbyteorder("=") != layout.dtype
            ):
                raise ValueError(
                    f"{name}: {self._path(position)} has shape {array.shape} and dtype "
                    f"{dtype}, but the graph was captured for {layout.shape} and {layout.dtype}; "
                    "pad or convert it, or capture another graph."
                )
        # A call whose keys are in another order has its arrays in another order too.
        if found is not None and len(found[2]) == len(leaves) == len(set(map(id, leaves))):
            dtypes = [each.dtype for each in leaves]
            if all(map(is_, found[2], leaves)) and all(each.isbuiltin for each in dtypes):
                self._accepted = found[0], found[4]
                layouts = [each for each in found[5] if type(each) is Layout]
                self._accepted_objects = found[3], dtypes, layouts
        return leaves

    def check_are_apart(self, arrays: list[Array], changed: set[int], name: str) -> None:
        """The function gets a copy of each, so it would not see its own change in another."""
        # This is on a call's path, where a RegionIndex takes eight times as long as a sweep.
        regions = [(region_of(x), at) for at, x in enumerate(arrays) if isinstance(x, DeviceArray)]
        near: list[tuple[Region, int]] = []
        for region, position in sorted(regions, key=lambda each: each[0].start):
            near = [each for each in near if each[0].stop > region.start]
            for other, at in near:
                if changed & {at, position} and region.overlaps(other):
                    raise ValueError(
                        f"{name}: {self._path(at)} and {self._path(position)} share memory, and "
                        "one is changed in place; pass a copy of the other, or use gpu.run()."
                    )
            near.append((region, position))

    def _ours(self, leaf: Any) -> tuple[Layout, int, object] | None:
        if type(leaf) is not DeviceArray:
            return None
        self._foreign.check_is_usable(leaf)
        return layout_of(leaf), 0, leaf

    def _leaves_of(self, given: object, what: str, name: str) -> list[Any]:
        try:
            leaves, others = self._trees[what].counterparts(
                given, f"{name}: {what}", "the examples"
            )
        except TypeError as error:
            raise ValueError(*error.args) from None
        for place, example, other, _ in others:
            if self._is_array(other) or not (are_equal(example, other) or example == other):
                raise ValueError(
                    f"{name}: {what}{place.path} is {brief(other)}, but the graph was captured "
                    f"with {brief(example)}, and only arrays may differ; capture another for it."
                )
        return leaves

    def _view(self, leaf: object, position: int, name: str, mark: TorchMark) -> Array:
        if type(leaf) is not DeviceArray and not self._is_array(leaf):
            raise ValueError(
                f"{name}: {self._path(position)} must be an array like its example, not "
                f"{brief(leaf)}."
            )
        try:
            is_tensor = is_tensor_type(type(leaf))  # On the simulator, it stands for a GPU's.
            if is_host_array(leaf) and not (is_tensor and self._foreign.is_array(leaf)):
                return as_host_array(leaf, "it")
            array = self._foreign.array(leaf, "it", may_write=False, mark=mark)
            self._foreign.check_is_usable(array)
        except (TypeError, ValueError) as error:
            self._name_the_leaf(error, f"{name}:", position)
            raise
        return array

    def _is_array(self, value: object) -> bool:
        return is_host_array(value) or self._foreign.is_array(value)

    def _name_the_leaf(self, error: Exception, prefix: str, position: int) -> None:
        name_the_leaf(error, f"{prefix} {self._path(position)}", None, may_skip=False)

    def _path(self, position: int) -> str:
        what = "args" if position < self._positional else "kwargs"
        place = self._trees[what].place_of(position - self._positional * (what == "kwargs"))
        return f"{what}{place.path if place else ''}"
