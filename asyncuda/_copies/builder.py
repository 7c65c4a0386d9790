"""Checks and plans each array of an operation that plans.py has no plan for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import views
from .._arrays.array import (
    DeviceArray,
    access_to,
    block_for_parts,
    block_of,
    layout_of,
    ptr_of,
    region_of,
    view_of,
)
from .._arrays.layout import Layout, array_layout, dense_like, new_layout
from .._engine import address
from .._errors import BufferOverflowError
from .._interop.foreign import Foreign, Loan
from .._interop.host_arrays import as_host_array, check_writable, is_cpu_tensor, may_hide_fields
from .._interop.new_tensors import NewTensors, check_needs_no_gradient, of_the_same_class
from .._interop.streams import TorchMark
from .._memory.device_pool import DevicePool
from .._scheduler.block import Block
from .._scheduler.lane import OVERWRITE, READ
from .._scheduler.region import Region
from .._scheduler.region_index import RegionIndex
from .._scheduler.scheduler import Scheduler
from .._structures.tree import Tree
from .download_buffers import Results
from .result import Convert, Result
from .row_index import Index, Rows
from .steps import CopySteps, StepPlanner

Array = DeviceArray | NDArray[Any]
Padding = tuple[int | None, int]  # row_align and row_axis.
TIGHT = (None, -1)


class CopyBuilder:
    """Each method takes one source and its `out`, or None, and returns the array it will fill.

    Errors name neither the call nor the array, so the caller must add those.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        pool: DevicePool,
        results: Results,
        planner: StepPlanner,
        foreign: Foreign,
        index: Index | None,
        padding: Padding,
        tensors: NewTensors | None,
    ) -> None:
        self.tensors = tensors  # If set, it allocates the new arrays that are results.
        self._tensor_of: dict[int, Any] = {}  # By the id of the array that stands for each.
        self.steps = CopySteps()
        self._scheduler = scheduler
        self._pool = pool
        self._results = results
        self._planner = planner
        self._foreign = foreign
        self._index = index
        self._src_rows = index.src if index else None
        self._out_rows = index.out if index else None
        self._padding = padding
        self._has_rows = False
        self._rowless: list[tuple[int, ...]] = []  # The shapes that lack `row_axis`.
        self._touched: RegionIndex[tuple[int, bool]] = RegionIndex()  # With whether it is written.
        self.mark = TorchMark()

    def on_device(self, value: object, what: str, *, may_write: bool = False) -> DeviceArray:
        return self._foreign.array(value, what, may_write=may_write, mark=self.mark)

    def upload(self, src: object, out: object) -> DeviceArray:
        host = as_host_array(src, "the source")
        if self.tensors:
            check_needs_no_gradient(src)
        keeps_strides = is_cpu_tensor(src) and self._index is None and self._padding[0] is None
        strides = host.strides if keeps_strides and not host.flags.c_contiguous else None
        target = self.device_target(out, host.shape, host.dtype, strides)
        if id(target) in self._tensor_of:
            self._tensor_of[id(target)] = of_the_same_class(self._tensor_of[id(target)], src)
        self.steps.keep.append(host)
        self._across(self.steps, target, host, self._index, up=True, new=out is None)
        return target

    def download(self, src: object, out: object) -> object:
        source = self._device_source(src)
        shape = self._moved_shape(source.shape, out)
        if out is None:
            layout = layout_of(source) if self._index is None else array_layout(source.dtype, shape)
            host = self.new_host_array(layout)
            self._across(self.steps, source, host, self._index, up=False)
            return host
        self._download_into(source, self._host_target(out, shape, source.dtype), self._index)
        return out

    def copy(self, src: object, out: object) -> DeviceArray:
        source = self._device_source(src)
        if out is not None and _has_memory(source):
            self.claim(_device_region(source, self._src_rows), writes=False)
        target = self.device_target(out, source.shape, source.dtype)
        if self._index is None:
            self._planner.within(self.steps, source, target, new=out is None)
        else:
            self._planner.indexed_within(self.steps, source, target, self._index, new=out is None)
        return target

    def copy_on_host(self, src: NDArray[Any], out: NDArray[Any]) -> None:
        """Copy by way of the device, so that it is ordered and cancelled like any other copy."""
        shape = self._moved_shape(src.shape, out)
        scratch, first = self._pool.new_array(array_layout(src.dtype, shape)), CopySteps()
        self._host_target(out, shape, src.dtype)
        self.claim(_host_region(src, self._src_rows), writes=False)
        gather, scatter = self._index.halves() if self._index else (None, None)
        self._across(first, scratch, src, gather, up=True)
        self.steps.add_first(first)
        self.steps.add_scratch(scratch)
        self.steps.keep.append(src)
        self._download_into(scratch, out, scatter)

    def check_fit(self, src: Array, out: Array) -> None:
        """Raise what a copy between the two would, but queue nothing."""
        self._check_out(self._moved_shape(src.shape, out), src.dtype, out)
        if isinstance(out, DeviceArray):
            access_to(out, self._scheduler, "out", OVERWRITE)
        else:
            check_writable(out)

    def copy_as(self, layouts: list[Layout], sources: list[Array]) -> list[DeviceArray]:
        """Copy into new arrays, of the same shapes and dtypes, that lie side by side."""
        whole = self._pool.new_array(new_layout(sum(at.block_bytes for at in layouts), np.uint8))
        self._access(whole, None, OVERWRITE, "the array")
        arrays, offset = [], 0
        for layout, src in zip(layouts, sources, strict=True):
            arrays.append(new := view_of(whole, layout, offset))
            offset += layout.block_bytes
            if isinstance(src, DeviceArray):
                self._access(src, None, READ, "the array")
                self._planner.within(self.steps, src, new, new=True)
            else:
                self.steps.keep.append(src)
                self._planner.across(self.steps, new, src, up=True, new=True)
        return arrays

    def is_plain(self) -> bool:
        """Whether whole arrays are copied, with no index and no padding."""
        return self._index is None and self._padding == TIGHT

    def rows_of(self, layout: Layout) -> Rows | None:
        """Those that are picked from a source, which must have them."""
        if self._index is not None:
            self._index.moved_shape(layout.shape, self._src_rows, "the source")
        return self._src_rows

    def is_indexed(self) -> bool:
        return self._index is not None

    def add_layers(
        self, devices: list[DeviceArray], hosts: list[NDArray[Any]], *, up: bool
    ) -> None:
        """The first pair has been added. The others differ from it only in their addresses."""
        assert self._index is not None
        first, steps = devices[0], self.steps
        rows, mode = (self._out_rows, OVERWRITE) if up else (self._src_rows, READ)
        picked = None if rows is None else _device_region(first, rows)
        for device in devices[1:]:
            if picked is None:
                steps.accesses.append(access_to(device, self._scheduler, "A copy", mode))
            else:
                region = picked.moved(ptr_of(device) - ptr_of(first))
                steps.accesses.append((block_for_parts(device), region, mode))
        steps.keep += hosts[1:]
        self._planner.indexed_across(steps, devices[1:], hosts[1:], self._index, up=up)

    def new_host_array(self, layout: Layout) -> NDArray[Any]:
        host = self._results.new(layout)
        self.steps.keep.append(host)
        return host

    def _across(
        self,
        steps: CopySteps,
        device: DeviceArray,
        host: NDArray[Any],
        index: Index | None,
        *,
        up: bool,
        new: bool = False,
    ) -> None:
        if index is None:
            self._planner.across(steps, device, host, up=up, new=new)
        else:
            self._planner.indexed_across(steps, [device], [host], index, up=up, new=new)

    def _download_into(self, source: DeviceArray, host: NDArray[Any], index: Index | None) -> None:
        if not may_hide_fields(host):
            return self._across(self.steps, source, host, index, up=False)
        for name in host.dtype.names or ():
            field = view_of(source, *views.field_of(layout_of(source), name))
            self._download_into(field, host[name], index)

    def _device_source(self, src: object) -> DeviceArray:
        src = self.on_device(src, "the source")
        if self._index is not None:  # Before its rows are used to find its bytes.
            self._index.moved_shape(src.shape, self._src_rows, "the source")
        self._access(src, self._src_rows, READ, "the source")
        return src

    def _host_target(
        self, out: object, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> NDArray[Any]:
        host = as_host_array(out, "out", may_write=True)
        self._check_out(shape, dtype, host)
        check_writable(host)
        self.claim(_host_region(host, self._out_rows), writes=True)
        self.steps.keep.append(host)
        return host

    def device_target(
        self,
        out: object,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...] | None = None,
    ) -> DeviceArray:
        shape, is_given = self._moved_shape(shape, out), out is not None
        if out is None:
            layout = self._new_layout(shape, dtype)
            out = self._new_result(dense_like(layout, strides) if strides else layout)
        elif self._padding[0] is not None:
            raise ValueError("out already has its layout, so leave out row_align.")
        else:
            out = self.on_device(out, "out", may_write=True)
            self._check_out(shape, dtype, out)
        region = self._access(out, self._out_rows, OVERWRITE, "out")
        if is_given and _has_memory(out):
            self.claim(region or _device_region(out, None), writes=True)
        return out

    def _new_result(self, layout: Layout) -> DeviceArray:
        tensors = self.tensors and self.tensors.allocate([layout])
        if not tensors:
            return self._pool.new_array(layout)
        start = tensors[0].data_ptr()
        array = DeviceArray(self._scheduler, Loan(Block(start, 0)), layout, start)
        self._tensor_of[id(array)] = tensors[0]
        return array

    def result(
        self,
        name: str,
        tree: Tree,
        arrays: list[Any],
        convert: Convert | None,
        kept: dict[int, Any],
    ) -> Result:
        """`kept` gives by position what takes an array's place, and is not to be converted."""
        tensors = self._tensor_of
        kept = kept | {at: tensors[id(x)] for at, x in enumerate(arrays) if id(x) in tensors}
        arrays = [kept.get(at, x) for at, x in enumerate(arrays)]
        hand_over = self.tensors.hand_over if self.tensors else None
        return Result(name, tree, arrays, convert, hand_over, kept)

    def has_gathered(self) -> None:
        """The sources now hold only the rows that the index picks from them."""
        assert self._index is not None
        self._index, self._src_rows = self._index.halves()[1] if self._out_rows else None, None

    def check_row_axis(self) -> None:
        """Once every array is added, raise if none of them had that axis."""
        if self._rowless and not self._has_rows:
            new_layout(max(self._rowless, key=len), np.uint8, *self._padding)

    def _new_layout(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Layout:
        """An array that lacks `row_axis`, such as the labels beside images, stays tight."""
        row_axis, axes = self._padding[1], max(len(shape), 1)
        if isinstance(row_axis, int | np.integer) and not -axes <= row_axis < axes:
            self._rowless.append(shape)
            return new_layout(shape, dtype)
        self._has_rows = True
        return new_layout(shape, dtype, *self._padding)

    def _moved_shape(self, src_shape: tuple[int, ...], out: object) -> tuple[int, ...]:
        if self._index is None:
            return src_shape
        if out is None and self._out_rows:
            raise ValueError("out_rows names rows of out, so pass out.")
        return self._index.moved_shape(src_shape, self._src_rows, "the source")

    def _check_out(self, shape: tuple[int, ...], dtype: np.dtype[Any], out: Array) -> None:
        out_shape = (
            self._index.moved_shape(out.shape, self._out_rows, "out") if self._index else out.shape
        )
        if shape != out_shape or dtype is not out.dtype:
            picked = ", in the rows that index names" if self._index else ""
            _check_match(new_layout(shape, dtype), new_layout(out_shape, out.dtype), picked)

    def _access(self, array: DeviceArray, rows: Rows | None, mode: int, what: str) -> Region | None:
        block, region, _ = access_to(array, self._scheduler, what, mode)
        if rows is not None:
            block, region = block_for_parts(array), _device_region(array, rows)
        self.steps.accesses.append((block, region, mode))
        return region

    def claim(self, region: Region, *, writes: bool) -> None:
        """The parts of one operation run in no set order, so none may write what another uses."""
        if region.run:
            if any(writes or written for _, written in self._touched.overlapping(region)):
                raise ValueError(
                    "out overlaps the source, or another out; copy to a new array first."
                )
            self._touched.add((len(self._touched), writes), region)


def _has_memory(array: DeviceArray) -> bool:
    """False if mapping its pages failed: another array may have its addresses by now."""
    return block_of(array).map_failure is None


def _host_region(host: NDArray[Any], rows: Rows | None) -> Region:
    if rows is None and host.flags.c_contiguous:
        return Region(address(host), host.nbytes)
    axes = list(zip(host.shape, host.strides, strict=True))
    return _region(address(host), host.itemsize, axes, rows)


def _device_region(array: DeviceArray, rows: Rows | None) -> Region:
    if rows is None:
        return region_of(array)
    axes = list(zip(array.shape, array.strides, strict=True))
    return _region(ptr_of(array), array.dtype.itemsize, axes, rows)


def _region(start: int, itemsize: int, axes: list[tuple[int, int]], rows: Rows | None) -> Region:
    if any(count == 0 for count, _ in axes) or (rows is not None and not rows.positions.size):
        return Region(start, 0)
    if rows is None:
        return Region(start, itemsize, axes)
    return Region(start, itemsize, axes[1:]).repeated_at(rows.offsets(axes[0][1]))


def _check_match(src: Layout, out: Layout, picked: str) -> None:
    if src.dtype != out.dtype:
        raise TypeError(
            f"the source is {src.dtype} but out is {out.dtype}, and nothing is cast; "
            "convert with astype(), or reinterpret with view()."
        )
    if src.shape != out.shape:
        error = BufferOverflowError if src.nbytes > out.nbytes else ValueError
        raise error(
            f"the source has shape {src.shape} ({src.nbytes:,} bytes) but out has shape "
            f"{out.shape} ({out.nbytes:,} bytes){picked}; slice or reshape one to match the other."
        )
