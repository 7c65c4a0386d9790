"""Copies of contiguous arrays: flatten, look up a plan, bind its addresses, and submit.

Nearly every call is one of these. Anything else, and anything that is wrong, is left to nested.py,
which plans each array afresh and words the errors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from .._arrays.array import DeviceArray, access_to, block_of, layout_of, ptr_of
from .._arrays.layout import Layout, array_layout
from .._cuda.resources import Resources
from .._engine import fill, flat_address, flatten
from .._engine.steps import COPY, DOWNLOAD, UPLOAD, Step, flat_copies_step
from .._interop import pytorch
from .._interop.foreign import Foreign
from .._interop.new_tensors import NewTensors, has_own_class, makes_tensors
from .._interop.streams import TorchMark
from .._memory.device_pool import DevicePool
from .._memory.pageable import SLOW_TO_FREE
from .._scheduler.block import Access
from .._scheduler.lane import OVERWRITE, READ, Lane
from .._scheduler.op import BORROWING, NO_HOOKS, Hooks, Operation
from .._scheduler.scheduler import Scheduler
from .._structures.kinds import kind_of
from .._structures.left_behind import LeftBehind
from .._structures.tree import Outline, Tree
from .._turns.turns import Turns
from .big_sources import releaser
from .download_buffers import Results
from .plans import Plan, PlanCache
from .result import Convert, Result
from .small_tensors import SmallTensors
from .snapshot import Snapshot
from .steps import slack_after

Make = Callable[[], Any] | None


class PlannedCopies:
    """`upload`, `download` and `copy` return None, having queued nothing, if they have no plan.

    Each takes plain containers. For others, it takes their `tree`, its leaves as `src`, and the
    arrays in the same places of `out` as `outs`.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        resources: Resources,
        pool: DevicePool,
        results: Results,
        foreign: Foreign,
        turns: Turns,
    ) -> None:
        self.warnings = LeftBehind()
        self._scheduler, self._resources, self._pool = scheduler, resources, pool
        self._results, self._foreign, self._turns = results, foreign, turns
        self._small = SmallTensors(scheduler, resources, foreign, turns)
        self._plans = PlanCache()

    def upload(
        self, lane: Lane, name: str, src: Any, out: Any, outs: Any, convert: Any, tree: Tree | None
    ) -> Operation[Any] | None:
        found = flatten(src, np.ndarray, _cpu_tensor, False)
        if found is None:
            return None
        key, sources, keep, outline, form, kinds = found
        first: Sequence[Step] = ()
        make: Make = None
        mark = slacks = None
        if out is not None:
            given = flatten(outs, None, self._writable, False)
            if given is None or given[4] != form:
                return None
            key += b"u" + given[0]
            plan = self._plans.get(key) or self._plans.add(key, kinds, given[5])
            targets = given[1]
            if plan is None or (len(targets) > 1 and _overlap(targets, plan.sizes)):
                return None
            accesses = self._with_tensors(given, OVERWRITE, mark := TorchMark())
            first = mark.steps
        elif (plan := self._plans.get(key) or self._plans.add(key, kinds, None)) is None:
            return None
        elif convert is not None and makes_tensors(convert):
            new, accesses = NewTensors(self._resources), []
            started = self._small.upload(new, lane, plan, sources)
            tensors = started[0] if started else new.allocate(plan.layouts)
            if tensors is None:
                return None
            if tree is None:
                make = partial(new.hand_over, fill(outline, tensors))
            else:
                make = self._result(name, tree, outline, tensors, None, new.hand_over)[1]
            if started:
                return self._small.operation(lane, name, None, make, started[1], new)
            targets, slacks = new.places(tensors, plan.layouts)
            first, keep = new.first_steps(), [*keep, new]
        else:
            accesses = []
            made = self._new_packed(plan, accesses)
            if made is None:
                return None
            arrays, targets, slacks, split = made
            out, make = self._result(name, tree, outline, arrays, convert, split)
        release = None
        if plan.nbytes >= SLOW_TO_FREE:
            pairs = zip(keep, plan.sizes, strict=False)
            big = [owner for owner, size in pairs if size >= SLOW_TO_FREE]
            release = releaser(big, self._resources.driver_thread)
        return self._scheduler.submit(
            lane,
            name,
            BORROWING,
            (*first, flat_copies_step(UPLOAD, targets, sources, plan.sizes, slacks)),
            accesses,
            result=out,
            keep=(keep, mark),
            hooks=Hooks(None, release, make) if make or release else NO_HOOKS,
            followed=mark.followed if mark else (),
        )

    def download(
        self, lane: Lane, name: str, src: Any, out: Any, outs: Any, convert: Any, tree: Tree | None
    ) -> Operation[Any] | None:
        found = flatten(src, None, self._readable, False)
        if found is None:
            return None
        key, sources, accesses, outline, form, kinds = found
        if out is None:
            plan = self._plans.get(key) or self._plans.add(key, kinds, None)
        else:
            given = flatten(outs, np.ndarray, _cpu_tensor, True)
            if given is None or given[4] != form:
                return None
            key, targets, hosts = key + b"d" + given[0], given[1], given[2]
            plan = self._plans.get(key) or self._plans.add(key, kinds, given[5])
            if plan and len(targets) > 1 and _overlap(targets, plan.sizes):
                return None
        if plan is None:
            return None
        snapshot = make = slacks = None
        if _Live in map(type, accesses):
            live = accesses
            if len(live) > 1 and set(map(type, live)) != {_Live}:
                return None
            landed = None if out is not None else self._small.download(lane, plan, sources)
            if isinstance(landed, list):
                return self._small.operation(
                    lane, name, *self._result(name, tree, outline, landed, convert)
                )
            snapshot = Snapshot(self._scheduler, self._resources, self._foreign, landed)
            rows = zip(live, kinds, sources, strict=True)
            snapshot.found = [(array, layout, at, owner) for (array, owner), layout, at in rows]
            if out is None and (landed := snapshot.land()):
                out, make = self._result(name, tree, outline, landed, convert)
                snapshot.make = make or (lambda: out)
                return snapshot.submit(self._turns, lane, [], [], None)
            placed = snapshot.place(None)
            if placed is None:
                return None
            accesses, sources = (
                [(block_of(placed[0], name), None, READ)],
                [ptr_of(x) for x in placed],
            )
            slacks = [each.block_bytes - each.nbytes for each in plan.layouts]
        elif len(sources) > 1:
            slacks = [*map(slack_after, accesses, kinds)]
        if out is None:
            hosts = [*map(self._results.new, plan.layouts)]
            targets = [*map(flat_address, hosts)]
            out, make = self._result(name, tree, outline, hosts, convert)
        steps = [flat_copies_step(DOWNLOAD, sources, targets, plan.sizes, slacks)]
        if snapshot is not None:
            snapshot.make = make or (lambda: out)
            return snapshot.submit(self._turns, lane, steps, accesses, hosts)
        hooks = Hooks(None, None, make) if make else NO_HOOKS
        return self._scheduler.submit(
            lane, name, BORROWING, steps, accesses, result=out, keep=hosts, hooks=hooks
        )

    def copy(
        self, lane: Lane, name: str, src: Any, out: Any, outs: Any, _: None, tree: Tree | None
    ) -> Operation[Any] | None:
        found = flatten(src, None, partial(self._readable, takes_cupy=False), False)
        given = None if out is None else flatten(outs, None, self._writable, False)
        if found is None or (out is not None and (given is None or given[4] != found[4])):
            return None
        key, sources = found[0] + (b"c" + given[0] if given else b""), found[1]
        plan = self._plans.get(key) or self._plans.add(key, found[5], given[5] if given else None)
        if plan is None or (given and _overlap(sources + given[1], plan.sizes * 2)):
            return None
        mark, make = TorchMark(), None
        accesses = self._with_tensors(found, READ, mark)
        if given:
            targets = given[1]
            accesses += self._with_tensors(given, OVERWRITE, mark)
        else:
            arrays: list[Any] = [*map(self._pool.try_new_array, plan.layouts)]
            if any(x is None for x in arrays):
                return None
            accesses += [(block_of(x, name), None, OVERWRITE) for x in arrays]
            targets = [ptr_of(x) for x in arrays]
            out, make = self._result(name, tree, found[3], arrays, None)
        return self._scheduler.submit(
            lane,
            name,
            BORROWING,
            (*mark.steps, flat_copies_step(COPY, targets, sources, plan.sizes)),
            accesses,
            result=out,
            keep=mark,
            hooks=Hooks(None, None, make),
            followed=mark.followed,
        )

    def _result(
        self,
        name: str,
        tree: Tree | None,
        outline: object,
        arrays: list[Any],
        convert: Convert | None,
        prepare: Callable[[], object] | None = None,
    ) -> tuple[Any, Make]:
        """The result itself, or else what will make it."""
        if tree is not None:
            tree.plan_rebuilding(self.warnings.leaf)
        elif convert is None and prepare is None:
            return fill(outline, arrays), None
        return None, Result(name, tree or Outline(outline), arrays, convert, prepare).make

    def _new_packed(
        self, plan: Plan, accesses: list[Access]
    ) -> tuple[list[Any], list[int], list[int] | None, Make] | None:
        """New arrays, their addresses and slacks, and what cuts the packed ones from their pack."""
        pool, layouts, packed = self._pool, plan.layouts, plan.packed
        arrays: list[Any] = [None] * len(layouts)
        addresses, slacks, split = [0] * len(layouts), None, None
        if packed:
            pack = pool.try_new_array(array_layout(np.dtype(np.uint8), (plan.offsets[-1],)))
            if pack is None:
                return None
            accesses.append((block_of(pack, "Packing"), None, OVERWRITE))
            slacks = [0] * len(layouts)
            for at, offset in zip(packed, plan.offsets, strict=False):
                addresses[at], slacks[at] = (
                    ptr_of(pack) + offset,
                    layouts[at].block_bytes - plan.sizes[at],
                )
            split = partial(pool.split, pack, layouts, packed, arrays)
        for at, layout in enumerate(layouts) if len(packed) < len(layouts) else ():
            if not addresses[at]:
                arrays[at] = x = pool.try_new_array(layout)
                if x is None:
                    return None
                accesses.append((block_of(x), None, OVERWRITE))
                addresses[at] = ptr_of(x)
        return arrays, addresses, slacks, split

    # These describe a leaf for `flatten`. With one of our arrays goes its access.

    def _readable(self, leaf: Any, takes_cupy: bool = True) -> tuple[Layout, int, object] | None:
        if type(leaf) is DeviceArray:
            return layout_of(leaf), ptr_of(leaf), access_to(leaf, self._scheduler, "it", READ)
        may_be = takes_cupy or pytorch.is_tensor_type(type(leaf))
        if not (may_be and self._foreign.is_live(leaf)) or kind_of(type(leaf)):
            return None
        layout, address, owner = self._foreign.describe_live(leaf, "it")
        return layout, address, _Live((leaf, owner))

    def _writable(self, leaf: Any) -> tuple[Layout, int, object] | None:
        if type(leaf) is not DeviceArray:
            return self._readable(leaf, False)
        return layout_of(leaf), ptr_of(leaf), access_to(leaf, self._scheduler, "out", OVERWRITE)

    def _with_tensors(self, found: Any, mode: int, mark: TorchMark) -> list[Access]:
        """The accesses of our arrays and of the tensors among them."""
        _, addresses, owners, _, _, layouts = found
        rows = [
            row for row in zip(layouts, addresses, owners, strict=True) if type(row[2]) is _Live
        ]
        accesses = [each for each in owners if type(each) is not _Live]
        if rows:
            layouts, addresses, live = zip(*rows, strict=True)
            storages = [owner for _, owner in live]
            accesses += self._foreign.accesses(layouts, addresses, storages, mode, mark)
        return accesses


class _Live(tuple[Any, object]):
    """A tensor or a CuPy array, and what keeps its memory alive."""

    __slots__ = ()


def _cpu_tensor(leaf: Any) -> tuple[Layout, int, object] | None:
    is_one = pytorch.is_tensor_type(type(leaf)) and leaf.is_cpu and not kind_of(type(leaf))
    is_usual = is_one and leaf.grad_fn is None and not has_own_class(leaf)
    return pytorch.describe(leaf) if is_usual else None


def _overlap(addresses: list[int], sizes: list[int]) -> bool:
    spans = sorted(zip(addresses, sizes, strict=True))
    return any(start + size > later for (start, size), (later, _) in pairwise(spans))
