"""Sees which tensors a call touches, and keeps what it needs to put their values back."""

import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arrays.array import DeviceArray, is_freed, layout_of, ptr_of
from .._cuda.backend import Backend
from .._interop import cupy
from .._util import MiB

# Bigger storages are saved only before something that may write them, so that a model is not
# doubled. Small ones always are, since BatchNorm writes its statistics and gives no sign of it.
_ALWAYS_SAVED = MiB
_BY_ADDRESS = {"data_ptr", "__dlpack__", "__cuda_array_interface__"}
_NO_WRITE = {"requires_grad_", "detach_", "squeeze_", "unsqueeze_", "transpose_", "t_"}


class Span(NamedTuple):
    """All the memory behind an array."""

    address: int
    nbytes: int
    owner: Any


def span_of(array: Any, backend: Backend) -> Span | None:
    """None unless it is in device memory, and has some."""
    if type(array) is DeviceArray:
        region = layout_of(array).region(ptr_of(array))
        is_live = not is_freed(array)
        span = Span(region.start, (region.stop - region.start) * is_live, array)
    elif cupy.is_array(array):
        low, high = sys.modules["cupy"].byte_bounds(array)
        span = Span(low, (high - low) * bool(array.size), array)
    elif isinstance(array, np.ndarray) or not (
        array.is_cpu if backend.is_simulated else array.is_cuda
    ):
        return None
    else:
        try:
            storage = array.untyped_storage()
            span = Span(storage.data_ptr(), storage.nbytes(), storage)
        except (RuntimeError, ValueError):  # It is sparse or lazy, or only wraps other tensors.
            return None
    return span if span.address and span.nbytes else None


class Touches:
    """It refers to storages weakly, so that a call's temporaries come and go as usual."""

    def __init__(self, backend: Backend, stream: int, scripted: list[Any]) -> None:
        """`scripted` holds the parameters whose uses it cannot see."""
        self.tensors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # Those whose gradients any call has used, by id.
        self.graded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self.written: weakref.WeakSet[Any] = weakref.WeakSet()  # By a call that says so.
        self.exposed: weakref.WeakSet[Any] = weakref.WeakSet()  # To code that we cannot see.
        self.pins = False
        self.dtypes: set[object] = set()
        self.floats: set[float] = set()  # Those that PyTorch was given, which a graph would freeze.
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._met: weakref.WeakSet[Any] = weakref.WeakSet()  # By the calls before the last.
        self._saved: dict[int, tuple[weakref.ref[Any], Span, NDArray[Any]]] = {}
        self._backend = backend
        self._stream, self._scripted = stream, scripted

    @contextmanager
    def watching(self, on_gradient: Callable[[Any], None]) -> Iterator[None]:
        """Begin afresh, but keep the values that were saved.

        `on_gradient` is given each tensor, before the first use of its gradient.
        """
        self._met.update([*self.storages, *self._made])
        for seen in (self.tensors, self.storages, self.written, self.exposed, self._made):
            seen.clear()
        self.floats = set()
        with ExitStack() as stack:
            if torch := sys.modules.get("torch"):
                if "torch._dynamo" in sys.modules:
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(_mode_class()(self, on_gradient))
            yield

    def before(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Returns the tensors whose gradients it is the first to use."""
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            name = getattr(function.__self__, "__name__", "")
        self.pins |= name == "pin_memory" or bool(kwargs.get("pin_memory"))
        operands = list(_tensors_in(given := (*args, *kwargs.values())))
        self.floats.update(filterfalse(math.isnan, _all_in(given, float | np.floating)))
        written = list(_tensors_in([kwargs.get("out")]))
        if kwargs.get("inplace") or name == "__setitem__" or _is_in_place(name):
            written += operands if name.startswith("_fused") else _tensors_in(args[:1])
        is_custom = type(function).__name__.startswith(("OpOverload", "CustomOp"))
        for tensor in operands:
            self.tensors[id(tensor)] = tensor
            self.dtypes.add(tensor.dtype)
            if (span := span_of(tensor, self._backend)) and span.owner not in self._made:
                self.storages.add(span.owner)
                if is_written := any(tensor is each for each in written):
                    self.written.add(span.owner)
                if is_exposed := is_custom or name in _BY_ADDRESS:
                    self.exposed.add(span.owner)
                if is_written or is_exposed or span.nbytes <= _ALWAYS_SAVED:
                    self.save(span)
        if name == "grad_fn" and sys._getframe(2).f_globals["__name__"] == "torch.autograd.graph":
            name = "backward"  # It is making an edge, and no mode sees a pass that starts from one.
        if name == "backward":
            return self._newly_graded(self._reached_by_backward(args[0]))
        return self._newly_graded(operands) if name == "grad" else []

    def _reached_by_backward(self, results: Any) -> list[Any]:
        nodes = _nodes_behind(results)
        leaves = [each.variable for each in nodes if each.name().endswith("AccumulateGrad")]
        custom = sys.modules["torch"].autograd.function.BackwardCFunction
        if any(isinstance(each, custom) for each in nodes):  # A checkpoint hides its leaves.
            used = (*self.tensors.values(), *self._scripted)
            leaves += [each for each in used if getattr(each, "requires_grad", False)]
        return leaves

    def _newly_graded(self, tensors: list[Any]) -> list[Any]:
        new = {id(each): each for each in tensors if each.is_leaf and id(each) not in self.graded}
        self.graded.update(new)
        return list(new.values())

    def after(self, function: Any, result: object) -> None:
        if getattr(function, "__name__", "") != "__get__":  # `.grad` gives one that was there.
            for tensor in _tensors_in([result]):
                self.dtypes.add(tensor.dtype)
                if (span := span_of(tensor, self._backend)) and span.owner not in self.storages:
                    self._made.add(span.owner)

    def has_met(self, owner: object) -> bool:
        """Whether a call used or made that memory. Only PyTorch's can be ruled out."""
        is_storage = not (cupy.is_array(owner) or type(owner) is DeviceArray)
        return not is_storage or any(owner in at for at in (self.storages, self._made, self._met))

    def save(self, span: Span) -> None:
        known = self._saved.get(id(span.owner))
        if known is None or known[0]() is not span.owner:
            values = self.read(span.address, span.nbytes)
            self._saved[id(span.owner)] = weakref.ref(span.owner), span._replace(owner=None), values

    def restore(self, owners: Iterable[object]) -> list[Span]:
        """Put back the saved values of those, and return the ones that had changed."""
        changed = []
        for owner in {id(each): each for each in owners}.values():
            alive, span, values = self._saved.get(id(owner), (None, None, None))
            if not (alive and span and values is not None and alive() is owner):
                continue
            if not np.array_equal(self.read(span.address, span.nbytes), values):
                changed.append((span._replace(owner=owner), values))
        for span, values in changed:
            self._backend.write(span.address, values, self._stream)
        return [span for span, _ in changed]

    def read(self, address: int, nbytes: int) -> NDArray[Any]:
        return self._backend.read(address, nbytes, self._stream)


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__") and name not in _NO_WRITE


def _nodes_behind(results: Any) -> set[Any]:
    """Those that a backward pass reaches, from tensors or gradient edges."""
    results = results if type(results) in (list, tuple) else [results]
    edge_of = sys.modules["torch"].autograd.graph.get_gradient_edge
    edges = [edge_of(x) if getattr(x, "requires_grad", False) else x for x in results]
    nodes, seen = [getattr(each, "node", None) for each in edges], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
    return seen


def _tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    return _all_in(values, sys.modules["torch"].Tensor)


def _all_in(values: Iterable[Any], cls: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, cls):
            yield value
        elif isinstance(value, list | tuple):
            yield from _all_in(value, cls)


@cache
def _mode_class() -> "type[Any]":
    """A function mode sees the address that Triton asks for, which a dispatch mode would miss."""
    base: Any = sys.modules["torch"].overrides.TorchFunctionMode

    class Mode(base):  # type: ignore[misc]
        def __init__(self, touches: Touches, on_gradient: Callable[[Any], None]) -> None:
            super().__init__()
            self._touches, self._on_gradient = touches, on_gradient

        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            # Our own calls here must not count as the function's, and would be slow to note.
            profile = sys.getprofile()
            sys.setprofile(None)
            for tensor in self._touches.before(function, args, kwargs or {}):
                self._on_gradient(tensor)
            sys.setprofile(profile)
            result = function(*args, **(kwargs or {}))
            sys.setprofile(None)
            self._touches.after(function, result)
            sys.setprofile(profile)
            return result

    return Mode
