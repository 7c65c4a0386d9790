"""The arguments that a function was captured with, which every call of its graph must match."""

from concurrent.futures import Future
from typing import Any

from .._arrays.array import DeviceArray
from .._copies.builder import Array, CopyBuilder
from .._interop.foreign import Foreign
from .._interop.host_arrays import as_host_array, is_cpu_tensor, is_host_array
from .._interop.pytorch import is_cuda_tensor
from .._layout.layout import Layout, array_layout, dense_like
from .._scheduler.op import Op
from .._structures.left_behind import looks_like_data
from .._structures.tree import Tree, name_the_leaf
from .._util.checks import brief


class Examples:
    def __init__(
        self,
        args: tuple[Any, ...],
        builder: CopyBuilder,
        foreign: Foreign,
        name: str,
    ) -> None:
        self._foreign = foreign
        self._count = len(args)
        self.tree = tree = Tree(args, DeviceArray, self._is_array, f"{name}: examples")
        for place, other in tree.others:
            if isinstance(other, Op | Future) or (looks_like_data(other) and not callable(other)):
                raise TypeError(
                    f"{name}: examples{place.path} is a {type(other).__name__}, whose data would "
                    "be frozen into the graph; pass arrays, or see asyncuda.register_structure()."
                )
        self.layouts: list[Layout] = []
        for position, leaf in enumerate(tree.leaves):
            array = self._view(leaf, position, builder, f"{name}: examples")
            layout = array_layout(array.dtype, array.shape)
            is_tensor = is_cpu_tensor(leaf) or is_cuda_tensor(leaf)  # It may be channels_last.
            self.layouts.append(dense_like(layout, array.strides) if is_tensor else layout)
        tree.plan_rebuilding(lambda *_: None)

    def place(
        self, args: tuple[Any, ...], builder: CopyBuilder, name: str, *, always_copy: bool
    ) -> list[DeviceArray]:
        """Device arrays with the examples' layouts, which `builder` fills where it must."""
        placed = []
        leaves = self._leaves_of(args, name)
        for position, (leaf, layout) in enumerate(zip(leaves, self.layouts, strict=True)):
            array = self._view(leaf, position, builder, f"{name}: args")
            dtype = array.dtype
            if array.shape != layout.shape or (
                dtype is not layout.dtype and dtype.newbyteorder("=") != layout.dtype
            ):
                raise ValueError(
                    f"{name}: args{self._path(position)} has shape {array.shape} and dtype "
                    f"{dtype}, but the graph was captured for {layout.shape} and {layout.dtype}; "
                    "pad or convert it, or capture another graph."
                )
            if isinstance(array, DeviceArray) and not always_copy and _lies_like(array, layout):
                placed.append(builder.read(array))
            else:
                placed.append(builder.copy_as(layout, array))
        return placed

    def _leaves_of(self, args: tuple[Any, ...], name: str) -> list[Any]:
        if len(args) != self._count:
            raise ValueError(
                f"{name} was captured with {self._count} arguments, but {len(args)} were given."
            )
        try:
            leaves, others = self.tree.counterparts(args, f"{name}: args", "the examples")
        except TypeError as error:
            raise ValueError(*error.args) from None
        for place, example, given, _ in others:
            if given is not example and (self._is_array(given) or given != example):
                raise ValueError(
                    f"{name}: args{place.path} is {brief(given)}, but the graph was captured with "
                    f"{brief(example)}, and only arrays may differ; capture another graph for it."
                )
        for position, leaf in enumerate(leaves):
            if not self._is_array(leaf):
                raise ValueError(
                    f"{name}: args{self._path(position)} must be an array like its example, not "
                    f"{brief(leaf)}."
                )
        return leaves

    def _view(self, leaf: object, position: int, builder: CopyBuilder, what: str) -> Array:
        try:
            if is_host_array(leaf):
                return as_host_array(leaf, "it")
            array = builder.on_device(leaf, "it")
            builder.check_readable(array)
        except (TypeError, ValueError) as error:
            name_the_leaf(error, what, self.tree.place_of(position), may_skip=False)
            raise
        return array

    def _is_array(self, value: object) -> bool:
        return is_host_array(value) or self._foreign.is_array(value)

    def _path(self, position: int) -> str:
        place = self.tree.place_of(position)
        return place.path if place else ""


def _lies_like(array: DeviceArray, layout: Layout) -> bool:
    return array.strides == layout.strides or (array._layout.contiguous and layout.contiguous)
