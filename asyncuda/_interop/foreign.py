"""Other libraries' device arrays."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from .._arrays import dlpack
from .._arrays.array import DeviceArray, access_to, owner_of
from .._arrays.dlpack import Description, offers
from .._arrays.layout import (
    Layout,
    checked_dtype,
    may_overlap_itself,
    strided_layout,
    tight_strides,
)
from .._cuda.resources import Resources
from .._engine.steps import Step, stream_fence
from .._errors import NotOnHostError, of_another_device
from .._scheduler.block import Access, Block
from .._scheduler.export_rule import Record
from .._scheduler.failure import Failure
from .._scheduler.lane import READ, Dependencies
from .._scheduler.op import Operation
from .._scheduler.region import Region, Scattered
from .._scheduler.scheduler import Scheduler
from .._scheduler.slice_dependencies import AccessLog
from .._scheduler.standing_reads import StandingReads
from .._util import brief
from . import cupy, pytorch
from .host_arrays import check_not_future, is_cpu_tensor
from .streams import TorchMark, consumer_streams, fences_on

_MOST_APART = 4
_ON_HOST = (dlpack.CPU, dlpack.CUDA_HOST)
_ON_GPU = (dlpack.CUDA, dlpack.CUDA_MANAGED)


class _SharedLog(AccessLog):
    """For all memory that is not ours."""

    def __init__(self) -> None:
        super().__init__({})
        self.standing = StandingReads()


class _Borrowed(Block):
    """Keeps a foreign array alive for as long as operations hold this block.

    Accesses are tracked by address: in our own block if the array is a view of one, and otherwise
    in a shared access log, which never marks a write as failed.
    """

    __slots__ = ("_access_log", "_keep", "_own")

    def __init__(
        self, whole: Region, access_log: "_SharedLog", own: Block | None, keep: object
    ) -> None:
        super().__init__(whole.start, 0)
        self.whole = whole
        self._access_log = access_log
        self._own = own
        self._keep = keep

    def access(self, dependencies: Dependencies, region: Region | None, mode: int) -> None:
        region = region or self._whole()
        if self._own is not None:
            is_all = self._own.whole is not None and region.surely_contains(self._own.whole)
            self._own.access(dependencies, None if is_all else region, mode)
        elif region.run:
            # Failure does not spread through foreign memory, so move new `needs` to `after`.
            needed = len(dependencies.needs)
            self._access_log.access(dependencies, region, mode)
            dependencies.after += dependencies.needs[needed:]
            del dependencies.needs[needed:]
            if mode != READ and self._access_log.standing.index:
                self._access_log.standing.follow(dependencies, region, writes=True)
        if self.ready_after or self.export_state:
            self._follow_readiness(dependencies)

    def follow(
        self, dependencies: Dependencies, region: Region | None, *, strict: bool, reads: bool = True
    ) -> None:
        region = region or self._whole()
        if self._own is not None:
            self._own.follow(dependencies, region, strict=strict, reads=reads)
        else:
            self._access_log.follow(dependencies, region, reads=False, writes=reads)
            if reads:
                self._access_log.standing.follow(dependencies, region, writes=False)
        self._follow_readiness(dependencies)

    def standing_reads(self) -> StandingReads:
        return self._access_log.standing if self._own is None else self._own.standing_reads()

    def has_failures(self) -> bool:
        return self._own is not None and self._own.has_failures()

    def mark_failed(self, id: int, failure: Failure) -> None:
        if self._own is not None:
            self._own.mark_failed(id, failure)

    def records(self, region: Region | None) -> list[Record]:
        work = (self._own or self._access_log).records(region or self._whole())
        return [Record(0, None, None, True), *work]


class Loan:
    """Shaped like the pool's leases, but with nothing to give back."""

    def __init__(self, block: Block) -> None:
        self.item: Block | None = block

    def end(self) -> None:
        self.item = None


class Foreign:
    def __init__(self, scheduler: Scheduler, resources: Resources) -> None:
        self._scheduler = scheduler
        self._resources = resources
        self._is_simulated = resources.backend.is_simulated
        self._access_log = _SharedLog()
        space = resources.space  # Only an array that lies here can be a view of one of ours.
        self.own_addresses = range(space.start, space.start + space.size) or range(1 << 63)
        # Streams that we give to `__dlpack__`, for the producer to order after its own work.
        # Each maps to the id of its latest fence.
        self._handovers = OrderedDict.fromkeys(resources.handover_streams, 0)

    def is_array(self, value: Any) -> bool:
        """Whether it is a device array, ours or not. On the simulator, CPU tensors are."""
        if pytorch.is_tensor_type(type(value)) and (value.is_cuda or value.is_cpu):
            return value.is_cuda or self._is_simulated
        if isinstance(value, (DeviceArray, np.ndarray, np.generic, type)):
            return isinstance(value, DeviceArray)
        if offers(value, "__dlpack_device__"):
            on_host = value.__dlpack_device__()[0] in _ON_HOST
            return not on_host or self._is_simulated
        return offers(value, "__cuda_array_interface__")

    def is_live(self, value: Any) -> bool:
        """Whether it is a tensor or a CuPy array, which the caller's streams may go on writing."""
        if pytorch.is_tensor_type(type(value)):
            return bool(value.is_cpu if self._is_simulated else value.is_cuda)
        return cupy.is_array(value) and not self._is_simulated

    def is_here(self, value: Any) -> bool:
        """Whether it is an array on this device."""
        if type(value) is DeviceArray:
            return owner_of(value) is self._scheduler
        if not self.is_array(value):
            return False
        if not offers(value, "__dlpack_device__"):
            return True
        kind, ordinal = value.__dlpack_device__()
        if self._is_simulated:
            return kind in _ON_HOST
        return kind in _ON_GPU and ordinal == self._resources.ordinal

    def array(
        self, value: Any, what: str, *, may_write: bool, mark: TorchMark | None = None
    ) -> DeviceArray:
        """Return our own array as it is, or view a foreign one after its current stream's work.

        The tensors of one call share a `mark`, which the first of them sets.
        """
        if type(value) is DeviceArray:
            return value
        is_tensor, read_only = pytorch.is_tensor_type(type(value)), False
        if self.is_live(value) and (is_tensor or (mark is not None and mark.is_callers)):
            layout, address, owner = self.describe_live(value, what)
            mark = mark or TorchMark(as_fence=True)
            if not (mark.followed or self._is_simulated):
                mark.set(self._scheduler, self._resources.ordinal)
            ready_after = mark.fences
        else:
            (layout, address, owner, read_only), ready_after = self._describe(
                value, what, may_write
            )
        whole = layout.region(address)
        block = self.borrow(whole, (owner, self._resources.backend.admit(whole)))
        block.ready_after = ready_after
        block.is_read_only = read_only or (
            not layout.contiguous
            and may_overlap_itself(layout.shape, layout.strides, layout.dtype.itemsize)
        )
        return DeviceArray(self._scheduler, Loan(block), layout, address)

    def describe_live(self, value: Any, what: str) -> tuple[Layout, int, object]:
        """The layout, address and owner of a tensor or a CuPy array. No stream is ordered."""
        is_tensor = pytorch.is_tensor_type(type(value))
        ordinal = value.get_device() if is_tensor else value.device.id
        if ordinal != self._resources.ordinal and not self._is_simulated:
            self._check_device(dlpack.CUDA, ordinal, what)
        return pytorch.describe(value) if is_tensor else _describe_interface(value, what)[0][:3]

    def borrow(self, region: Region, keep: object) -> Block:
        """A block for memory that is known only by its addresses."""
        is_one = region.run and type(region) is not Scattered
        own = self._resources.exports.block_at(region) if is_one else None
        return _Borrowed(region, self._access_log, own, keep)

    def accesses(
        self,
        layouts: Sequence[Layout],
        addresses: Sequence[int],
        owners: object,
        mode: int,
        mark: TorchMark | None = None,
    ) -> list[Access]:
        """Many flat arrays count as one set of bytes, which is ordered at the cost of one."""
        resources, arrays = self._resources, list(zip(layouts, addresses, strict=True))
        if self._is_simulated:
            owners = owners, [resources.backend.admit(each.region(at)) for each, at in arrays]
        elif mark is not None and not mark.followed:
            mark.set(self._scheduler, resources.ordinal)
        regions: list[Region] = []
        if len(arrays) > _MOST_APART:
            ours = self.own_addresses if resources.exports.has_loans() else ()
            flat = [
                (at, at + each.nbytes) for each, at in arrays if each.is_flat and at not in ours
            ]
            arrays = [(each, at) for each, at in arrays if not each.is_flat or at in ours]
            regions += [Scattered(*np.array(flat).T)] if flat else []
        regions += [layout.region(start) for layout, start in arrays if layout.nbytes]
        return [(self.borrow(region, owners), None, mode) for region in regions]

    def check_is_usable(self, array: DeviceArray) -> None:
        access_to(array, self._scheduler, "the array", READ)

    def check_not_elsewhere(self, value: Any, what: str) -> None:
        """Raise if what should be in host memory is an array of another device."""
        if type(value) is DeviceArray:
            if owner_of(value) is not self._scheduler:
                raise of_another_device(what, error=NotOnHostError)
        elif offers(value, "__dlpack_device__") and not is_cpu_tensor(value):
            kind, ordinal = value.__dlpack_device__()
            if kind in _ON_GPU:
                self._check_device(kind, ordinal, what, NotOnHostError)

    def _describe(self, value: Any, what: str, may_write: bool) -> tuple[Description, list[int]]:
        """Describe a foreign array, and return the fences that its first use must follow."""
        if not self.is_array(value):
            check_not_op(value, what)
            check_not_future(value, what)
            raise TypeError(
                f"{what} must be a DeviceArray, or another library's device array, not "
                f"{type(value).__name__}; in place of host memory, pass what gpu.upload() or "
                "gpu.empty() gives."
            )
        if not offers(value, "__dlpack_device__"):
            found, stream = _describe_interface(value, what)
            if stream is None:
                return found, []
            keep = found.owner, consumer_streams(self._resources.ordinal, stream)
            return found, [self._scheduler.fence(stream_fence(stream), keep=keep)]
        kind, ordinal = value.__dlpack_device__()
        self._check_device(kind, ordinal, what)
        if self._is_simulated:
            return dlpack.describe(value, may_write=may_write), []
        idle = (each for each, fence in self._handovers.items() if fence not in self._scheduler.ops)
        stream = next(idle, next(iter(self._handovers)))
        with cupy.device_of(value):
            found = dlpack.describe(value, stream, may_write=may_write)
        fence = self._scheduler.fence(stream_fence(stream), keep=found.owner)
        self._handovers[stream] = fence
        self._handovers.move_to_end(stream)
        return found, [fence]

    def _check_device(
        self, kind: int, ordinal: int, what: str, error: type[ValueError] = ValueError
    ) -> None:
        if self._is_simulated:
            if kind not in _ON_HOST:
                raise of_another_device(
                    what, f": it is on GPU {ordinal}, and this is a simulator", error
                )
        elif kind not in _ON_GPU:
            raise ValueError(f"{what} is on DLPack device type {int(kind)}, which is not CUDA.")
        elif ordinal != self._resources.ordinal:
            here = self._resources.ordinal
            raise of_another_device(
                what, f": it is on GPU {ordinal}, and this is GPU {here}", error
            )

    def wait(self, things: tuple[Any, ...]) -> Operation[None]:
        name, scheduler = "gpu.wait()", self._scheduler
        lane = scheduler.enter()
        work = []
        fences: list[tuple[Step, object]] = []
        ops = tuple(thing for thing in things if isinstance(thing, Operation))
        for thing in things:
            if isinstance(thing, Operation):
                if thing.owner is not scheduler:
                    raise ValueError(
                        f"{name}: {thing!r} belongs to another Device, or to a batcher; await it."
                    )
            elif (steps := fences_on(thing)) is not None:
                fences += [(step, thing) for step in steps]
            elif self.is_array(thing):
                array = self.array(thing, name, may_write=False)
                work.append(access_to(array, scheduler, name, READ)[:2])
            else:
                raise TypeError(
                    f"{name} takes operations, device arrays, streams and events, "
                    f"not {brief(thing)}."
                )
        needs = [scheduler.fence(step, keep=thing) for step, thing in fences]
        op = scheduler.follow(lane, work, needs=needs, ops=ops)
        lane.filler = op.id
        return op


def check_not_op(value: object, what: str) -> None:
    if isinstance(value, Operation):
        raise TypeError(f"{what} is an operation; await it to get its array.")


def _describe_interface(value: Any, what: str) -> tuple[Description, int | None]:
    interface = value.__cuda_array_interface__
    fields = interface.get("descr") or ()
    has_names = any(field[0] for field in fields)
    given = descr_to_dtype(list(fields)) if has_names else np.dtype(interface["typestr"])
    if interface.get("mask") is not None or given != checked_dtype(given):
        raise TypeError(f"{what} is masked, or not in native byte order; pass a plain array.")
    shape, (address, read_only) = tuple(interface["shape"]), interface["data"]
    strides = tuple(map(dlpack.signed, interface.get("strides") or ()))
    strides = strides or tight_strides(shape, given.itemsize)
    dlpack.check_has_memory(value, address or 0, shape)
    found = Description(strided_layout(given, shape, strides), address or 0, value, read_only)
    # Before version 3 no stream is named, and the legacy one is the best guess.
    stream = interface.get("stream", dlpack.LEGACY_STREAM)
    return found, None if stream is None else dlpack.stream_handle(stream)
