"""`gpu.stack`: each sample goes from where it lies to its place in one device batch."""

import math
from collections.abc import Callable, Iterable, Mapping
from ctypes import string_at
from functools import cached_property, partial
from itertools import repeat
from operator import gt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import views
from .._arrays.array import DeviceArray, block_of, layout_of, ptr_of, stand_in
from .._arrays.dtypes import scalar_as
from .._arrays.layout import Layout, view_layout
from .._copies.builder import TIGHT, CopyBuilder, Padding
from .._copies.nested import check_holds_arrays
from .._copies.result import Convert
from .._copies.steps import CopySteps
from .._copies.transfers import Transfers, checked_options
from .._cuda.driver import LARGEST_UNPINNED
from .._engine import address
from .._engine.steps import APART, packed_segments, zeros
from .._errors import BufferOverflowError
from .._interop.host_arrays import is_host_array
from .._interop.new_tensors import makes_tensors
from .._scheduler.op import Operation
from .._structures.left_behind import looks_like_data
from .._structures.tree import name_the_leaf
from .._util import KiB, brief
from .sample_tree import Column, SampleTree
from .sample_values import STACK, Samples, check_need_no_gradients, sample_name, stackable

_MOST_JOINED = 64
_MOST_FILL_SENT = 256 * KiB  # For one sample. With more, the device fills the batch itself.


def stack(
    transfers: Transfers,
    samples: Any,
    pad: object,
    skip: Any,
    out: Any,
    padding: Padding,
    convert: Convert | None,
) -> Operation[Any]:
    lane, skip = transfers.scheduler.enter(), checked_options(STACK, skip, convert)
    tree = SampleTree(listed_samples(samples), is_host_array, STACK, skip)
    if out is None and convert is None:
        check_holds_arrays(tree, f"{STACK}: sample 0")
    call = _Stack(transfers, pad, padding, convert if out is None else None)
    # The task's earlier work may yet fill the samples, which only the engine can wait for.
    found = call.check(tree, out, may_read=transfers.scheduler.is_host_settled(lane))
    hosts = [values for _, values, _, _ in found if type(values) is np.ndarray]
    is_stacked = len(hosts) == len(found) and out is None and padding == TIGHT
    if is_stacked and (
        op := transfers.planned.upload(lane, STACK, hosts, None, None, convert, tree)
    ):
        return op
    batches = []
    for column, values, fill, given in found:
        batch = call.add(column, values, fill, given)
        batches.append(batch if given is None or convert else given)
    tree.plan_rebuilding(transfers.planned.warnings.leaf)
    result = call.builder.result(STACK, tree, batches, convert, {})
    op = transfers.submit_built(lane, STACK, call.builder, None, result)
    for assign in call.assignments:
        assign()
    return op if out is None else transfers.count_as_changed(op, out, skip)


class _Stack:
    """One call."""

    def __init__(
        self, transfers: Transfers, pad: object, padding: Padding, convert: Convert | None
    ) -> None:
        self._new_builder = partial(transfers.new_builder, None, padding, convert)
        self._foreign, self._planner = transfers.foreign, transfers.planner
        self._warnings = transfers.planned.warnings
        self._pad, self._makes_tensors = pad, makes_tensors(convert)
        self.assignments: list[Callable[[], None]] = []  # To `out`, once nothing is refused.

    @cached_property
    def builder(self) -> CopyBuilder:
        return self._new_builder()

    def check(
        self, tree: SampleTree, out: object, *, may_read: bool
    ) -> list[tuple[Column, Samples | NDArray[Any], object, object]]:
        """Each column of arrays, with its pad and its `out`. The rest stay in the tree as lists."""
        columns, found = tree.columns(), []
        if self._pad is not None:
            checked_keys(columns, self._pad, STACK)
        outs = [None] * len(columns) if out is None else tree.counterparts(out, f"{STACK}: out")[0]
        for position, column in enumerate(columns):
            pad, given = pad_for(column, self._pad), outs[position]
            values = self._stackable(column, pad, given)
            if values is None:
                self._warn_if_data(column)
                tree.lists[position] = column.values
                if type(given) is list:
                    self.assignments.append(partial(given.__setitem__, slice(None), column.values))
            elif out is not None and given is None:
                raise TypeError(f"{STACK}: out{column.path} is None; pass an array there.")
            else:
                if self._makes_tensors:
                    check_need_no_gradients(column)
                may_join = may_read and type(values) is Samples and pad is None and given is None
                found.append((column, _joined(values) if may_join else values, pad, given))
        return found

    def _warn_if_data(self, column: Column) -> None:
        examples = {type(value): value for value in column.values}
        for value in () if column.is_skipped else examples.values():
            if looks_like_data(value):
                self._warnings.leaf(f"{STACK}: a sample's {column.path}", value)

    def _stackable(self, column: Column, pad: object, out: object) -> Samples | NDArray[Any] | None:
        layout = None
        if out is not None and not column.is_skipped and self._foreign.is_array(out):
            layout = layout_of(self.builder.on_device(out, f"{STACK}: out{column.path}"))
        try:
            return stackable(column, pad, layout)
        except TypeError:
            for number, value in enumerate(column.values):
                self._foreign.check_not_elsewhere(value, sample_name(column, number))
            raise

    def add(
        self, column: Column, samples: Samples | NDArray[Any], pad: object, out: object
    ) -> DeviceArray:
        if isinstance(samples, Samples) and pad is None:
            _check_same_shapes(column, samples)
        try:
            if not isinstance(samples, Samples):
                return self.builder.upload(samples, out)
            shapes = set(samples.shapes)
            shape = tuple(map(max, zip(*shapes, strict=True)))
            if pad is not None and out is not None:  # A batch of fixed size may be the larger.
                out = self.builder.on_device(out, "out", may_write=True)
                if len(out.shape) == len(shape) + 1:
                    shape = out.shape[1:]
                    _check_all_fit(samples, shape)
            # So that a wrong value shows with the first batch, and not only with a ragged one.
            fill = None if pad is None or not shape else fill_value(pad, samples.dtype)
            batch = self.builder.device_target(out, (len(samples.shapes), *shape), samples.dtype)
            if batch.size:
                self._send(samples, batch, None if shapes == {shape} else fill, new=out is None)
        except Exception as error:
            name_the_leaf(error, STACK, column.place, may_skip=False)
            raise
        return batch

    def _send(
        self, samples: Samples, batch: DeviceArray, fill: NDArray[Any] | None, *, new: bool
    ) -> None:
        if layout_of(batch).is_flat and self._send_flat(samples, batch, fill):
            return
        if new:
            self.builder.steps.zero_padding(batch)
        if fill is not None:
            self._fill(batch, fill)
        arrays, layouts = samples.arrays(), dict[tuple[int, ...], Layout]()
        self.builder.steps.keep += arrays
        for number, host in enumerate(arrays):
            if host.shape not in layouts:
                layouts[host.shape], _ = views.sliced(
                    layout_of(batch), (0, *map(slice, host.shape))
                )
            place = _part_of(batch, layouts[host.shape], number)
            self._planner.across(self.builder.steps, place, host, up=True)

    def _send_flat(self, samples: Samples, batch: DeviceArray, fill: NDArray[Any] | None) -> bool:
        """As one table, if each sample is the start of its place. Returns whether that is so."""
        if samples.addresses is None:
            return False
        shapes, place_bytes = samples.shapes, batch.nbytes // len(batch)
        # For each sample and then its fill: an address, its bytes, and its bytes on the device.
        table = np.zeros((len(shapes), 2, 3), np.int64)
        table[:, 0, 0], table[:, 0, 1] = samples.addresses, place_bytes
        if fill is not None:
            if {shape[1:] for shape in set(shapes)} != {batch.shape[2:]}:
                return False
            table[:, 0, 1] = np.array([shape[0] for shape in shapes]) * (
                place_bytes // batch.shape[1]
            )
            table[:, 1, 1] = place_bytes - table[:, 0, 1]
            longest = int(table[:, 1, 1].max())
            if longest > _MOST_FILL_SENT:
                return False
            filler = np.full(longest // fill.itemsize, fill)
            self.builder.steps.keep.append(filler)
            table[:, 1, 0] = address(filler)
        table[..., 2] = table[..., 1]
        slack = 0 if block_of(batch, STACK).size else APART
        rows = table[table[..., 1] > 0].tobytes()
        self.builder.steps.up.append(packed_segments(ptr_of(batch), rows, batch.nbytes, slack))
        self.builder.steps.keep.append(samples.owners)
        return True

    def _fill(self, batch: DeviceArray, fill: NDArray[Any]) -> None:
        """Only one sample's worth crosses the link, and the device repeats that."""
        layout = layout_of(batch)
        if layout.is_flat and not any(fill.tobytes()):
            self.builder.steps.zero.append(zeros(ptr_of(batch), batch.nbytes))
            return
        first, rest = CopySteps(), batch[1:]
        first.keep.append(fill)
        self._planner.across(first, batch[0], np.broadcast_to(fill, batch.shape[1:]), up=True)
        self.builder.steps.add_first(first)
        strides = (0, *batch.strides[1:])
        repeated = view_layout(
            layout.dtype, rest.shape, strides, layout.row_axis, layout.pitch, False
        )
        self._planner.within(self.builder.steps, _part_of(batch, repeated, 0), rest, new=False)


def _joined(samples: Any) -> Samples | NDArray[Any]:
    """A small batch is quicker to stack here than to describe to the engine, sample by sample."""
    dtype, shapes, addresses = samples[:3]
    size = math.prod(shapes[0]) * dtype.itemsize
    is_small = 0 < size * len(shapes) <= LARGEST_UNPINNED and len(shapes) <= _MOST_JOINED
    if not (addresses and is_small and shapes.count(shapes[0]) == len(shapes)):
        return samples  # type: ignore[no-any-return]
    is_numpy = type(samples.owners[0]) is np.ndarray
    rows = (
        map(np.ndarray.tobytes, samples.owners)
        if is_numpy
        else map(string_at, addresses, repeat(size))
    )
    joined = b"".join(rows)
    return np.ndarray((len(shapes), *shapes[0]), dtype, joined)


def listed_samples(samples: Any) -> list[Any]:
    is_list = type(samples) is list
    if not is_list and (
        isinstance(samples, Mapping | str | bytes) or not isinstance(samples, Iterable)
    ):
        raise TypeError(
            f"{STACK} takes a list of samples, not a {type(samples).__name__}; for a batch that is "
            "already stacked, use gpu.upload()."
        )
    listed = list(samples)
    if not listed:
        raise ValueError(
            f"{STACK}: there is no sample 0 to take a dtype and a shape from, since the list is "
            "empty; skip this batch, or use gpu.empty()."
        )
    return listed


def _check_same_shapes(column: Column, samples: Samples) -> None:
    shapes = samples.shapes
    if shapes.count(shapes[0]) < len(shapes):
        number = next(at for at, shape in enumerate(shapes) if shape != shapes[0])
        way = f"pad={{{brief(column.keys[0])}: 0}}" if column.keys else "pad=0"
        raise ValueError(
            f"{sample_name(column, number)} has shape {shapes[number]}, but sample 0 has shape "
            f"{shapes[0]}; to fill up the smaller ones, pass a value such as {way}."
        )


def _check_all_fit(samples: Samples, room: tuple[int, ...]) -> None:
    for shape in dict.fromkeys(samples.shapes):
        if any(map(gt, shape, room)):
            raise BufferOverflowError(
                f"sample {samples.shapes.index(shape)} has shape {shape}, but out has room for "
                f"{room}; cut the sample short, or pass a larger out."
            )


def checked_keys(columns: list[Column], pad: object, name: str) -> list[Any]:
    """Those that a dict for `pad` may have."""
    keys = list(dict.fromkeys(key for column in columns for key in column.keys))
    for key in pad if isinstance(pad, Mapping) else ():
        if key not in keys:
            raise ValueError(
                f"{name}: pad has the key {brief(key)}, which the samples lack; theirs are "
                f"{brief(keys)}."
            )
    return keys


def pad_for(column: Column, pad: object) -> object:
    """In a dict, the innermost key that leads to the column counts."""
    if pad is not None and isinstance(pad, Mapping):
        return next((pad[key] for key in column.keys if key in pad), None)
    return pad


def fill_value(pad: object, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        fill = scalar_as(pad, dtype)
        if not fill.ndim:
            return fill
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(
        f"pad is {brief(pad)}, which {dtype} cannot hold; pass a value that it can, or a dict of "
        "values by key."
    )


def _part_of(batch: DeviceArray, layout: Layout, number: int) -> DeviceArray:
    """Only to plan with: the operation's access is to the whole batch."""
    return stand_in(batch, layout, number * batch.strides[0])
