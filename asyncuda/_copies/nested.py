"""Goes through the leaves of a structure, and has the builder plan the copy of each."""

import enum
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import Future
from itertools import count
from typing import Any

import numpy as np

from .._arrays.array import DeviceArray, layout_of, ptr_of
from .._arrays.dtypes import scalar_as
from .._engine import address
from .._interop.foreign import Foreign
from .._interop.host_arrays import as_host_array, is_cpu_tensor, is_host_array
from .._scheduler.op import Operation
from .._structures.kinds import assignment, kind_of
from .._structures.left_behind import LeftBehind, looks_like_data
from .._structures.state import are_equal
from .._structures.tree import Other, Place, Tree, name_the_leaf
from .._util import brief
from .builder import Array, CopyBuilder
from .many_layers import are_alike
from .result import Convert, Result
from .snapshot import Snapshot

_MOST_OF_A_TYPE = 8  # Of the other leaves, those that are searched for arrays.


class Direction(enum.Enum):
    UP = "gpu.upload()"
    DOWN = "gpu.download()"
    WITHIN = "gpu.copy()"


class NestedCopy:
    """One call of upload, download or copy."""

    def __init__(
        self,
        direction: Direction,
        tree: Tree,
        builder: CopyBuilder,
        foreign: Foreign,
        warnings: LeftBehind,
        new_snapshot: Callable[[], Snapshot],
    ) -> None:
        self.snapshot: Snapshot | None = None
        self._new_snapshot = new_snapshot
        self._has_index = builder.is_indexed()
        self._direction = direction
        self._name = direction.value
        self._tree, self._leaves = tree, tree.leaves
        self._builder = builder
        self._foreign = foreign
        self._warnings = warnings
        self._copied: set[Place] = set()  # The other leaves that go into arrays of `out`.
        self.assignments: list[Callable[[], None]] = []  # To `out`, once nothing is refused.

    def route(
        self, src: object, skip: Collection[Any], out: object, convert: Convert | None
    ) -> Result | None:
        """Add every copy to the builder. Returns None if the operation simply gives `out`."""
        self._src, self._skip = src, skip
        kept: dict[int, object] = {}
        made: dict[int, Any] = {}  # The results that need no copy over the link.
        if self._direction is Direction.DOWN and (
            any(map(self._foreign.is_live, self._leaves))
            or (out is None and any(is_cpu_tensor(other) for _, other in self._tree.others))
        ):
            made, kept = self._take_snapshot(has_out=out is not None)
        tree = self._tree
        if out is None:
            arrays = self._route_to_new(made | kept)
            self._warn_of(tree.others, has_arrays=bool(arrays))
        else:
            arrays, kept = self._route_to(out)
        if self._has_index:
            self._check_nothing_else_has_rows()
        if out is not None and convert is None:
            return None
        tree.plan_rebuilding(self._warnings.leaf)
        return self._builder.result(self._name, tree, arrays, convert, kept)

    def _check_nothing_else_has_rows(self) -> None:
        """What lies beside the arrays and is as long, such as their names, would be out of step."""
        tree = self._tree
        for rows in {shape[0] for leaf in tree.leaves if (shape := getattr(leaf, "shape", ()))}:
            paths = [node.path for node in tree.plain_lists(rows)]
            for place, other in tree.others:
                if getattr(other, "shape", ())[:1] == (rows,) and place not in self._copied:
                    paths.append(place.path)
            if paths:
                raise ValueError(
                    f"{self._name}: the source{paths[0]} has {rows} items, one for each row, but "
                    "index= does not pick from it; name its key in skip=, and pick them yourself."
                )

    def _take_snapshot(self, *, has_out: bool) -> tuple[dict[int, Any], dict[int, object]]:
        """Put snapshots in live arrays' places. Returns what landed, and host arrays' copies."""
        builder, foreign, on_host = self._builder, self._foreign, dict[int, object]()
        snapshot = self.snapshot = self._new_snapshot()
        if not (has_out or self._has_index) and any(
            is_host_array(at[1]) for at in self._tree.others
        ):
            what = f"{self._name}: the source"
            self._tree = Tree(self._src, DeviceArray, self._is_any_array, what, self._skip)
            self._leaves = self._tree.leaves
            for position, leaf in enumerate(self._leaves):
                if not foreign.is_array(leaf):
                    on_host[position] = snapshot.add_host_array(leaf)
        live = [at for at, leaf in enumerate(self._leaves) if foreign.is_live(leaf)]
        if not live:
            return {}, on_host
        rest = set(range(len(self._leaves))).difference(live)
        rows = self._each(lambda leaf: builder.rows_of(snapshot.add(leaf)), leave_out=rest)[live[0]]
        if not has_out and builder.is_plain() and (landed := snapshot.land()):
            return dict(zip(live, landed, strict=True)), on_host
        if placed := snapshot.place(None if rest else rows):
            self._leaves = list(
                map(dict(zip(live, placed, strict=True)).get, count(), self._leaves)
            )
            if rows is not None and not rest:
                builder.has_gathered()
        return {}, on_host

    def _route_to_new(self, made: dict[int, Any]) -> list[Any]:
        builder, nothing = self._builder, [None] * len(self._leaves)
        route = {Direction.UP: builder.upload, Direction.DOWN: builder.download}
        arrays = self._each(route.get(self._direction, builder.copy), nothing, leave_out=made)
        return list(map(made.get, count(), arrays))

    def _route_to(self, out: object) -> tuple[list[Any], dict[int, object]]:
        """Return the arrays to fill, and by position those of `out` on the source's side."""
        tree = self._tree
        outs, others = tree.counterparts(out, f"{self._name}: out")
        sources, targets = self._each(self._source), self._each(self._target, outs)
        if not (others or tree.others) and self._route_layers(sources, targets):
            return targets, {}
        # Tied weights are exactly the same view, which only the last of them writes.
        last = {(_view_of(each), each.dtype.names): at for at, each in enumerate(targets)}
        writers = set(last.values())
        is_last = [position in writers for position in range(len(targets))]
        self._each(self._copy_if_last, sources, targets, is_last)
        written = set(last)
        for other in reversed(others):
            self._move_other_leaf(other, written)
        rest = [each for each in tree.others if each[0] not in self._copied]
        self._warn_of(rest, has_arrays=bool(outs or others))
        is_on_device = self._direction is not Direction.DOWN
        return targets, {
            position: outs[position]
            for position, target in enumerate(targets)
            if isinstance(target, DeviceArray) != is_on_device
        }

    def _route_layers(self, sources: list[Any], targets: list[Any]) -> bool:
        """Returns whether the quick way for `index=` suited them."""
        up = self._direction is Direction.UP
        devices, hosts = (targets, sources) if up else (sources, targets)
        if not (self._builder.is_indexed() and are_alike(devices, hosts, up=up)):
            return False
        try:
            self._copy(sources[0], targets[0])
        except Exception as error:
            name_the_leaf(error, self._name, self._tree.place_of(0), may_skip=False)
            raise
        self._builder.add_layers(devices, hosts, up=up)
        return True

    def _each(
        self, function: Callable[..., Any], *columns: list[Any], leave_out: Collection[int] = ()
    ) -> list[Any]:
        """Call it on each leaf and its items of `columns`, and name the leaf in any error."""
        if len(leave_out) == len(self._leaves):
            return [None] * len(leave_out)
        results: list[Any] = []
        try:
            for row in zip(self._leaves, *columns, strict=True):
                results.append(None if len(results) in leave_out else function(*row))
        except Exception as error:
            may_skip = not self._has_index  # That would drop a layer of a cache.
            name_the_leaf(error, self._name, self._tree.place_of(len(results)), may_skip=may_skip)
            raise
        return results

    def _source(self, leaf: object) -> Any:
        if self._direction is Direction.UP:
            return as_host_array(leaf, "the source")
        return self._builder.on_device(leaf, "the source")

    def _target(self, _: object, out: object) -> Array:
        """Inside a structure, a leaf's `out` may be on the same side as the leaf itself."""
        if out is None:
            raise TypeError("out has None in the place of an array.")
        is_on_host = self._direction is Direction.DOWN
        if self._tree.is_structure and self._direction is Direction.UP:
            is_on_host = not self._foreign.is_array(out) and is_host_array(out)
        elif self._tree.is_structure and is_on_host:
            is_on_host = is_host_array(out) or not self._foreign.is_array(out)
        return self._as_target(out, is_on_host)

    def _as_target(self, out: object, is_on_host: bool) -> Array:
        if is_on_host:
            return as_host_array(out, "out", may_write=True)
        return self._builder.on_device(out, "out", may_write=True)

    def _copy_if_last(self, _: object, source: Array, target: Array, is_last: bool) -> None:
        crosses = isinstance(source, DeviceArray) != isinstance(target, DeviceArray)
        is_copy = self._direction is Direction.WITHIN
        if is_last and (crosses or is_copy or _view_of(source) != _view_of(target)):
            self._copy(source, target)
        else:
            self._builder.check_fit(source, target)

    def _copy(self, source: Array, target: Array) -> None:
        builder = self._builder
        if isinstance(source, DeviceArray):
            (builder.copy if isinstance(target, DeviceArray) else builder.download)(source, target)
        elif isinstance(target, DeviceArray):
            builder.upload(source, target)
        else:
            builder.copy_on_host(source, target)

    def _move_other_leaf(self, other: Other, written: set[Any]) -> None:
        """For a plain value, or an array that is not on the side that the call copies from."""
        place, value, given, holder = other
        try:
            if not (self._is_any_array(given) or _holds_arrays(given)):
                if not are_equal(value, given):
                    self.assignments.append(assignment(holder, place.key, value))
                return
            source, target = self._fitting_pair(value, given)
            view = _view_of(target), target.dtype.names
            if view not in written and _view_of(source) != view[0]:
                self._copy(source, target)
            written.add(view)
            self._copied.add(place)
        except Exception as error:
            name_the_leaf(error, f"{self._name}: out", place, may_skip=True)
            raise

    def _is_any_array(self, value: object) -> bool:
        return is_host_array(value) or self._foreign.is_array(value)

    def _fitting_pair(self, value: Any, given: Any) -> tuple[Array, Array]:
        source: Array
        if isinstance(value, int | float | complex | np.generic):
            prefers_host = self._direction is Direction.DOWN or not self._foreign.is_array(given)
            target = self._as_target(given, prefers_host and is_host_array(given))
            source = scalar_as(value, target.dtype)
        elif is_host_array(value) and is_host_array(given):
            source, target = as_host_array(value, "the source"), self._as_target(given, True)
        elif self._is_any_array(value):
            is_on_host = not self._foreign.is_array(value)
            source = (
                as_host_array(value, "it") if is_on_host else self._builder.on_device(value, "it")
            )
            target = self._as_target(given, not self._foreign.is_array(given))
        else:
            raise TypeError(f"the source has {brief(value)}, which cannot be written to an array.")
        self._builder.check_fit(source, target)
        return source, target

    def _warn_of(self, others: list[tuple[Place, Any]], *, has_arrays: bool) -> None:
        looked_at: Counter[type] = Counter()
        for place, value in others:
            looked_at[type(value)] += 1
            if looked_at[type(value)] > _MOST_OF_A_TYPE and not hasattr(type(value), "shape"):
                continue
            if self._is_on_the_right_side(value) or self._warnings.has_warned_of(value):
                has_arrays = True
            elif _is_data(value):
                self._warnings.leaf(f"{self._name}: the source{place.path}", value)
                has_arrays = True
        if not has_arrays and self._tree.is_bare():
            self._warnings.no_arrays(f"{self._name}: the source", self._src)

    def _is_on_the_right_side(self, value: object) -> bool:
        if self._direction is Direction.UP:
            return self._foreign.is_here(value)
        return self._direction is Direction.DOWN and is_host_array(value)


def check_holds_arrays(tree: Tree, what: str) -> None:
    if holder := tree.only_holder_of_tensors():
        raise TypeError(
            f"{what}{holder[1]} is a {holder[0].__name__}, which holds only "
            "tensors; pass its to_dict(), or an out, or a convert that makes tensors."
        )


def _is_data(value: object) -> bool:
    return isinstance(value, Operation | Future) or looks_like_data(value)


def _holds_arrays(container: object) -> bool:
    return kind_of(type(container)) is not None and bool(
        Tree(container, np.ndarray, lambda each: hasattr(type(each), "dtype"), "out").leaves
    )


def _view_of(array: Array) -> tuple[object, ...]:
    if isinstance(array, DeviceArray):
        layout = layout_of(array)
        return True, ptr_of(array), layout.shape, layout.strides, layout.dtype.itemsize
    return False, address(array), array.shape, array.strides, array.itemsize
