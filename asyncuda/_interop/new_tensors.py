"""Results that PyTorch itself allocates, so that `record_stream` and its memory figures hold."""

import sys
from collections import defaultdict
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

from .._arrays import dtypes
from .._arrays.dlpack import LEGACY_STREAM
from .._arrays.layout import Layout
from .._cuda.resources import Resources
from .._engine.steps import APART, UPLOAD, Step, event_fence
from .._errors import OutOfMemoryError
from .._scheduler.region import Region
from .._util import KiB
from . import pytorch

_MANY, _SMALL = 32, 64 * KiB  # So many small tensors of one dtype share an allocation.
_side_streams: dict[int, int] = {}  # By ordinal. PyTorch remembers them, so none is destroyed.


def makes_tensors(convert: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and (convert is pytorch.to_torch or convert is torch.from_dlpack)


def check_needs_no_gradient(source: Any) -> None:
    """For a source that is to become a tensor. A parameter passes, as when weights are loaded."""
    is_computed = pytorch.is_tensor_type(type(source)) and source.grad_fn is not None
    if is_computed and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            "the tensor was computed with gradients, and none would flow back through this copy; "
            "pass tensor.detach(), or move it by its own .to()."
        )


def has_own_class(value: object) -> bool:
    """Whether `.to()` would keep its class, as it does that of torchvision's masks and boxes."""
    torch, cls = sys.modules["torch"], type(value)
    is_plain = cls is torch.Tensor or issubclass(cls, torch.nn.Parameter)
    return not is_plain and issubclass(cls, torch.Tensor)


def of_the_same_class(new: Any, source: object) -> Any:
    if has_own_class(source):
        new = new.as_subclass(type(source))
        vars(new).update(vars(source))
    return new


class _Shape(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In items.
    dtype: Any


@lru_cache(maxsize=4096)
def _shape_of(layout: Layout) -> _Shape | None:
    """None if no tensor can lie like that."""
    torch, size = sys.modules["torch"], layout.dtype.itemsize
    dtype = getattr(torch, dtypes.name_of(layout.dtype), None)
    if not isinstance(dtype, torch.dtype) or any(stride % size for stride in layout.strides):
        return None
    return _Shape(layout.shape, tuple(stride // size for stride in layout.strides), dtype)


class NewTensors:
    """One call's. They are allocated on a stream that is ours alone.

    On the caller's, their memory could still be in use by the step that is running, and the copy
    would have to wait for that.
    """

    __slots__ = ("_device", "_resources", "_torch", "keep", "roots", "stream")

    def __init__(self, resources: Resources) -> None:
        self.roots: list[Any] = []  # One tensor of each allocation.
        self.keep: list[object] = []
        self.stream = LEGACY_STREAM  # The one that they were allocated on.
        self._resources = resources
        self._torch = sys.modules["torch"]
        self._device = _device_of(None if resources.backend.is_simulated else resources.ordinal)

    def allocate(self, layouts: list[Layout], *, may_use_callers: bool = False) -> list[Any] | None:
        """None if PyTorch has no tensor for one of them.

        For those that will be filled on `stream`, the caller's own will do while it is idle.
        """
        shapes: list[Any] = list(map(_shape_of, layouts))
        if None in shapes:
            return None
        resources, count = self._resources, len(self.roots)
        if resources.backend.is_simulated:
            tensors = self._allocate(layouts, shapes)
            storages = (each.untyped_storage() for each in self.roots[count:])
            self.keep += [
                resources.backend.admit(Region(at.data_ptr(), at.nbytes())) for at in storages
            ]
            return tensors
        try:
            self.stream = pytorch.current_stream(resources.ordinal)
            if may_use_callers and not resources.backend.queue(UPLOAD, self.stream, (), (), (), 0):
                return self._allocate(layouts, shapes)
            self.stream = self._side_stream()
            allocate = partial(self._allocate, layouts, shapes)
            return pytorch.on_stream(resources.ordinal, allocate, self.stream)
        except self._torch.OutOfMemoryError as error:
            raise OutOfMemoryError(f"PyTorch has no room for the result: {error}") from None

    def _allocate(self, layouts: list[Layout], shapes: list[_Shape]) -> list[Any]:
        together = self._allocate_together(layouts, shapes) if len(shapes) >= _MANY else {}
        tensors: list[Any] = []
        empty, device = self._torch.empty_strided, self._device
        for layout, (shape, strides, dtype) in zip(layouts, shapes, strict=True):
            if together and len(tensors) in together:
                tensor = together[len(tensors)]
            elif layout.padded or layout.alignment:
                items = -(-layout.block_bytes // dtype.itemsize)
                self.roots.append(root := empty((items,), (1,), dtype=dtype, device=device))
                skipped = -root.data_ptr() % (layout.alignment or 1)
                tensor = root.as_strided(shape, strides, skipped // dtype.itemsize).data
            else:
                self.roots.append(tensor := empty(shape, strides, dtype=dtype, device=device))
            tensors.append(tensor)
        return tensors

    def _allocate_together(self, layouts: list[Layout], shapes: list[_Shape]) -> dict[int, Any]:
        """By dtype, since `torch.save` refuses a storage that is seen as two."""
        groups, tensors = defaultdict[Any, list[int]](list), dict[int, Any]()
        for at, layout in enumerate(layouts):
            if layout.is_flat and layout.nbytes <= _SMALL:
                groups[shapes[at].dtype].append(at)
        for dtype, group in groups.items():
            size, offset = dtype.itemsize, 0
            items = sum(layouts[at].block_bytes for at in group) // size
            self.roots.append(root := self._torch.empty(items, dtype=dtype, device=self._device))
            for layout, alike in groupby(group, layouts.__getitem__):
                places, step = list(alike), layout.block_bytes // size
                shape, strides, _ = shapes[places[0]]
                rows = root.as_strided((len(places), *shape), (step, *strides), offset).unbind()
                # Views share one version, so autograd would take a change to one for all.
                tensors.update(zip(places, [row.data for row in rows], strict=True))
                offset += step * len(places)
        return tensors

    def places(self, tensors: list[Any], layouts: list[Layout]) -> tuple[list[int], list[int]]:
        """Their addresses and slacks. The first of an allocation must not join another's copy."""
        return [each.data_ptr() for each in tensors], [
            layout.block_bytes - layout.nbytes if tensor.storage_offset() else APART
            for tensor, layout in zip(tensors, layouts, strict=True)
        ]

    def first_steps(self) -> list[Step]:
        """What the copy must follow, if allocating has queued any work: a fill, or CUDA's own."""
        torch, resources = self._torch, self._resources
        if resources.backend.is_simulated or not self.roots:
            return []
        if _is_native_allocator() and not torch.are_deterministic_algorithms_enabled():
            return []
        self.keep.append(event := torch.cuda.Event())
        event.record(pytorch.stream_for(resources.ordinal, self.stream))
        return [event_fence(event.cuda_event)]

    def hand_over(self, result: Any = None) -> Any:
        """Keep PyTorch from reusing their memory under the work of whoever takes them."""
        ordinal = self._resources.ordinal
        if not self._resources.backend.is_simulated:
            takers = pytorch.current_stream(ordinal)
            for root in self.roots if takers != self.stream else ():
                root.record_stream(pytorch.stream_for(ordinal, takers))
        self.roots = []
        return result

    def _side_stream(self) -> int:
        resources = self._resources
        if resources.ordinal not in _side_streams:
            self._torch.cuda.init()
            _side_streams[resources.ordinal] = resources.keep_for_good()
        return _side_streams[resources.ordinal]


@lru_cache
def _device_of(ordinal: int | None) -> Any:
    torch = sys.modules["torch"]
    return torch.device("cpu") if ordinal is None else torch.device("cuda", ordinal)


@lru_cache
def _is_native_allocator() -> bool:
    return bool(sys.modules["torch"].cuda.get_allocator_backend() == "native")
