"""The arrays in a captured function's result."""

from typing import Any, NamedTuple

import numpy as np

from .._arrays import dlpack
from .._arrays.array import DeviceArray, layout_of
from .._arrays.layout import Layout, array_layout
from .._engine import address, fill, flatten
from .._interop import cupy, pytorch
from .._interop.host_arrays import as_host_array, is_host_array
from .._scheduler.region import array_at
from .._structures.left_behind import looks_like_data
from .._structures.state import are_equal
from .._structures.tree import Tree
from .._util import brief

CAPTURE = "gpu.capture()"
_WHAT = f"{CAPTURE}: the result"


class Output(NamedTuple):
    """One array, in C order."""

    layout: Layout
    address: int
    owner: Any


class Outputs:
    def __init__(self, result: object, *, is_simulated: bool) -> None:
        self.tree = tree = Tree([result], DeviceArray, is_array, _WHAT)
        stuck = [other for _, other in tree.others if looks_like_data(other)]
        if holder := tree.only_holder_of_tensors():
            stuck.append(holder[0])
        if stuck:
            kind = stuck[0] if isinstance(stuck[0], type) else type(stuck[0])
            raise TypeError(
                f"{_WHAT} holds a {kind.__name__}, whose arrays a graph cannot give back; return "
                "them in a dict, or see asyncuda.register_structure()."
            )
        self.arrays = [(on_host if is_simulated else on_device)(leaf) for leaf in tree.leaves]
        self.layouts = [each.layout for each in self.arrays]
        ids = set(map(id, tree.leaves))
        found = flatten(result, None, lambda leaf: (0, 0, 0) if id(leaf) in ids else None, False)
        self._outline = found and found[3]  # If the result is of plain containers.
        tree.plan_rebuilding(lambda *_: None)

    def again(self, result: object, name: str, *, is_simulated: bool) -> "Outputs":
        """Those of another call, which must differ only in the arrays' values."""
        new = Outputs(result, is_simulated=is_simulated)
        now, then = ([(at.shape, at.dtype.name) for at in each.layouts] for each in (new, self))
        if now != then:
            raise ValueError(
                f"{name} gave arrays of {then}, and then of {now}; use gpu.run() for a function "
                "whose shapes change."
            )
        for place, first, second, _ in self.tree.counterparts([result], _WHAT, "the first")[1]:
            if not are_equal(first, second):
                raise ValueError(
                    f"{name} gave {brief(first)} and then {brief(second)} as its result"
                    f"{place.path[3:]}, but a graph can change only arrays; return it as a tensor."
                )
        return new

    def rebuild(self, arrays: list[Any]) -> Any:
        return fill(self._outline, arrays) if self._outline else self.tree.rebuild(arrays)[0]

    def path_of(self, position: int) -> str:
        place = self.tree.place_of(position)
        return place.path[3:] if place else ""


def is_array(value: object) -> bool:
    return (
        isinstance(value, DeviceArray) or is_host_array(value) or dlpack.offers(value, "__dlpack__")
    )


def on_device(leaf: Any) -> Output:
    if pytorch.is_cuda_tensor(leaf):
        tight = leaf.detach().resolve_conj().resolve_neg().contiguous()
        layout, start, storage = pytorch.describe(tight)
        return Output(array_layout(layout.dtype, layout.shape), start, storage)
    if cupy.is_array(leaf):
        tight = leaf if leaf.flags.c_contiguous else leaf.copy()
        return Output(array_layout(tight.dtype, tight.shape), tight.data.ptr, tight)
    if isinstance(leaf, DeviceArray) and layout_of(leaf).contiguous:
        return Output(array_layout(leaf.dtype, leaf.shape), leaf.ptr, leaf)
    raise TypeError(
        f"{_WHAT} holds a {type(leaf).__name__}, which a graph cannot fill; return CUDA tensors, "
        "CuPy arrays or contiguous DeviceArrays."
    )


def on_host(leaf: Any) -> Output:
    if isinstance(leaf, DeviceArray):
        host = array_at(leaf.ptr or 1, leaf.shape, leaf.strides, leaf.dtype, leaf)
    else:
        host = as_host_array(leaf, "the result")
    tight = np.array(host, order="C")
    return Output(array_layout(tight.dtype, tight.shape), address(tight), tight)
