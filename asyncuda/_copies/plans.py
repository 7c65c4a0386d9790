"""Copies of contiguous arrays: describe them, look up a plan, bind its addresses, and submit.

Nearly every call is one of these. Anything else, and anything that is wrong, is left to nested.py,
which plans each array afresh and words the errors.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from .._arrays.array import DeviceArray
from .._arrays.layout import Layout, array_layout
from .._cuda.resources import Resources
from .._engine import flat_address
from .._engine.steps import COPY, DOWNLOAD, UPLOAD, Step, flat_copies_step
from .._interop import pytorch
from .._interop.foreign import Foreign
from .._interop.new_tensors import NewTensors, makes_tensors
from .._interop.streams import TorchMark
from .._memory.device_pool import DevicePool
from .._memory.pageable import SLOW_TO_FREE
from .._scheduler.block import Access
from .._scheduler.dependencies import OVERWRITE, READ, Lane
from .._scheduler.op import BORROWING, NO_HOOKS, Hooks, Op
from .._scheduler.scheduler import Scheduler
from .._structures.left_behind import LeftBehind
from .._structures.tree import Tree
from .._turns.turns import Turns
from .._util import MiB
from .big_sources import releaser
from .download_buffers import Results
from .result import Convert, Result
from .small_tensors import SmallTensors
from .snapshot import Snapshot
from .steps import slack_after

_MOST_PLANS, _MOST_PLANNED = 128, 1024  # A call of more arrays than that is planned each time.
_LARGEST_PACKED = MiB

# One side of a call: each array's layout, its address, and what keeps its memory alive.
Side = tuple[tuple[Layout, ...], list[int], list[Any]]


class Plan:
    """All that follows from the sources' layouts. Layouts are shared, so they make a quick key."""

    __slots__ = ("layouts", "offsets", "packed", "sizes", "span")

    def __init__(self, sources: Sequence[Layout]) -> None:
        self.layouts = [array_layout(each.dtype, each.shape) for each in sources]  # Of new arrays.
        self.sizes = [each.nbytes for each in sources]
        self.span = sum(each.block_bytes for each in sources)
        # Small new arrays lie side by side, so that they cross as one copy.
        small = [at for at, size in enumerate(self.sizes) if size <= _LARGEST_PACKED]
        self.packed = small if len(small) > 1 else []
        self.offsets = list(accumulate((sources[at].block_bytes for at in small), initial=0))


def _plan(sources: tuple[Layout, ...], outs: tuple[Layout, ...]) -> Plan | None:
    """`outs` is empty if the results are new. Records may hide fields, or be renamed."""
    if not all(each.is_flat and each.dtype.names is None for each in (*sources, *outs)):
        return None
    pairs = zip(sources, outs, strict=False)
    if any(one.shape != other.shape or one.dtype != other.dtype for one, other in pairs):
        return None
    return Plan(sources)


_cached_plan = lru_cache(_MOST_PLANS)(_plan)


class Plans:
    """Each method takes the arrays of `tree`, or one with no tree, and those of `out`, if any.

    It returns None, having queued nothing, for a call that it has no plan for.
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

    def upload(
        self, lane: Lane, name: str, tree: Tree | None, leaves: list[Any], out: Any, convert: Any
    ) -> Op[Any] | None:
        hosts = _on_host(leaves, False)
        if hosts is None:
            return None
        layouts, sources, keep = hosts
        accesses: list[Access] = []
        first: Sequence[Step] = ()
        make = mark = slacks = None
        if out is not None:
            mark = None if type(out) is DeviceArray else TorchMark()
            outs = self._on_device(_outs(name, tree, out), OVERWRITE, accesses, mark)
            plan = outs and _plan_for(layouts, outs[0])
            if not (outs and plan) or (tree and _overlap(outs[1], plan.sizes)):
                return None
            targets, first = outs[1], mark.steps if mark else ()
        elif (plan := _plan_for(layouts, ())) is None:
            return None
        elif convert is not None and makes_tensors(convert):
            new = NewTensors(self._resources)
            if started := self._small.upload(new, lane, plan.layouts, plan.sizes, sources):
                make = self._maker(name, tree, started[0], None, new.hand_over)
                return self._small.operation(lane, name, make, started[1], new)
            tensors = new.allocate(plan.layouts)
            if tensors is None:
                return None
            targets, slacks = new.places(tensors, plan.layouts)
            make, first = self._maker(name, tree, tensors, None, new.hand_over), new.first_steps()
            keep = [*keep, new]
        else:
            found = self._new_packed(plan, accesses)
            if found is None:
                return None
            arrays, targets, slacks, split = found
            if tree is None and convert is None:
                out = arrays[0]
            else:
                make = self._maker(name, tree, arrays, convert, split)
        release = None
        if plan.span >= SLOW_TO_FREE:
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
        self, lane: Lane, name: str, tree: Tree | None, leaves: list[Any], out: Any, convert: Any
    ) -> Op[Any] | None:
        accesses: list[Access] = []
        is_live = type(leaves[0]) is not DeviceArray
        devices = self._live(leaves) if is_live else self._on_device(leaves, READ, accesses, None)
        outs = ((), [], []) if out is None else _on_host(_outs(name, tree, out), True)
        plan = devices and outs and _plan_for(devices[0], outs[0])
        if not (devices and outs and plan) or (tree and _overlap(outs[1], plan.sizes)):
            return None
        _, targets, hosts = outs
        sources, snapshot = devices[1], None
        if is_live:
            landed = None if out is not None else self._small.download(lane, *devices, plan.span)
            if isinstance(landed, list):
                return self._small.operation(lane, name, self._maker(name, tree, landed, convert))
            snapshot = Snapshot(self._scheduler, self._resources, self._foreign, landed)
            snapshot.found = list(zip(leaves, *devices, strict=True))
            if out is None and (landed := snapshot.land()):
                snapshot.make = self._maker(name, tree, landed, convert)
                return snapshot.submit(self._turns, lane, [], [], None)
            leaves = snapshot.place(None) or []
            if not leaves:
                return None
            accesses = [(leaves[0]._live_block(name), None, READ)]
            sources = [x._ptr for x in leaves]
        make = None
        if out is None:
            hosts = list(map(self._results.new, plan.layouts))
            targets = list(map(flat_address, hosts))
            if tree is None and convert is None:
                out = hosts[0]
            else:
                make = self._maker(name, tree, hosts, convert)
        slacks = [slack_after(x, False) for x in leaves] if tree else None
        steps = [flat_copies_step(DOWNLOAD, sources, targets, plan.sizes, slacks)]
        if snapshot is not None:
            snapshot.make = make or (lambda: out)
            return snapshot.submit(self._turns, lane, steps, accesses, hosts)
        hooks = Hooks(None, None, make) if make else NO_HOOKS
        return self._scheduler.submit(
            lane, name, BORROWING, steps, accesses, result=out, keep=hosts, hooks=hooks
        )

    def copy(
        self, lane: Lane, name: str, tree: Tree | None, leaves: list[Any], out: Any, _: None
    ) -> Op[Any] | None:
        accesses, mark, make = list[Access](), TorchMark(), None
        devices = self._on_device(leaves, READ, accesses, mark)
        outs: Side | None = (), [], []
        if out is not None:
            outs = self._on_device(_outs(name, tree, out), OVERWRITE, accesses, mark)
        plan = devices and outs and _plan_for(devices[0], outs[0])
        if not (devices and outs and plan):
            return None
        sources, targets = devices[1], outs[1]
        if out is None:
            arrays: list[Any] = list(map(self._pool.try_new_array, plan.layouts))
            if any(x is None for x in arrays):
                return None
            accesses += [(x._live_block(name), None, OVERWRITE) for x in arrays]
            targets, make = [x._ptr for x in arrays], self._maker(name, tree, arrays, None)
        elif _overlap(sources + targets, plan.sizes * 2):
            return None
        return self._scheduler.submit(
            lane,
            name,
            BORROWING,
            (*mark.steps, flat_copies_step(COPY, targets, sources, plan.sizes, None)),
            accesses,
            result=out,
            keep=mark,
            hooks=Hooks(None, None, make),
            followed=mark.followed,
        )

    def _maker(
        self,
        name: str,
        tree: Tree | None,
        arrays: list[Any],
        convert: Convert | None,
        prepare: Any = None,
    ) -> Any:
        if tree is not None:
            tree.plan_rebuilding(self.warnings.leaf)
        return Result(name, tree, arrays, convert, prepare).make

    def _new_packed(
        self, plan: Plan, accesses: list[Access]
    ) -> tuple[list[Any], list[int], list[int] | None, Any] | None:
        """New arrays, their addresses and slacks, and what cuts the packed ones from their pack."""
        pool, layouts, packed = self._pool, plan.layouts, plan.packed
        arrays: list[Any] = [None] * len(layouts)
        addresses, slacks, split = [0] * len(layouts), None, None
        if packed:
            pack = pool.try_new_array(array_layout(np.dtype(np.uint8), (plan.offsets[-1],)))
            if pack is None:
                return None
            accesses.append((pack._live_block("Packing"), None, OVERWRITE))
            for at, offset in zip(packed, plan.offsets, strict=False):
                addresses[at] = pack._ptr + offset
            slacks = [each.block_bytes - each.nbytes for each in layouts]
            split = partial(pool.split, pack, layouts, packed, arrays)
        for at, layout in enumerate(layouts) if len(packed) < len(layouts) else ():
            if not addresses[at]:
                arrays[at] = x = pool.try_new_array(layout)
                if x is None:
                    return None
                accesses.append((x._live_block("A copy"), None, OVERWRITE))
                addresses[at] = x._ptr
        return arrays, addresses, slacks, split

    def _on_device(
        self, leaves: list[Any], mode: int, accesses: list[Access], mark: TorchMark | None
    ) -> Side | None:
        """It adds their accesses. Tensors are taken only with a `mark`, which they set."""
        layouts, scheduler = [], self._scheduler
        addresses: list[int] = []
        for leaf in leaves:
            if type(leaf) is not DeviceArray:
                return (
                    None
                    if addresses or mark is None
                    else self._tensors(leaves, mode, accesses, mark)
                )
            block = leaf._lease.item
            if (
                block is None
                or leaf._owner is not scheduler
                or (block.is_read_only and mode != READ)
            ):
                return None
            accesses.append((block, leaf._region, mode))
            layouts.append(leaf._layout)
            addresses.append(leaf._ptr)
        return (tuple(layouts), addresses, leaves) if addresses else None

    def _tensors(
        self, leaves: list[Any], mode: int, accesses: list[Access], mark: TorchMark
    ) -> Side | None:
        side = self._live(leaves) if all(map(pytorch.is_tensor_type, map(type, leaves))) else None
        if side is not None:
            accesses += self._foreign.accesses(*side, mode, mark)
        return side

    def _live(self, leaves: list[Any]) -> Side | None:
        foreign = self._foreign
        try:
            found = [foreign.describe_live(leaf, "it") for leaf in leaves if foreign.is_live(leaf)]
        except (TypeError, ValueError):
            return None
        if len(found) < len(leaves):
            return None
        layouts, addresses, owners = zip(*found, strict=True)
        return layouts, [*addresses], [*owners]


def _plan_for(sources: tuple[Layout, ...], outs: tuple[Layout, ...]) -> Plan | None:
    return (_cached_plan if len(sources) <= _MOST_PLANNED else _plan)(sources, outs)


def _outs(name: str, tree: Tree | None, out: object) -> list[Any]:
    """Nothing, if `out` has other values to be given too."""
    if tree is None:
        return [out]
    outs, others = tree.counterparts(out, f"{name}: out")
    return [] if others else outs


def _on_host(leaves: list[Any], is_written: bool) -> Side | None:
    layouts, addresses, owners = [], [], []
    try:
        for leaf in leaves:
            if type(leaf) is np.ndarray:
                dtype, owner = leaf.dtype, leaf
                layout, address = array_layout(dtype, leaf.shape), flat_address(leaf)
                if not (address and dtype.isnative) or (is_written and not leaf.flags.writeable):
                    return None
            elif pytorch.is_tensor_type(type(leaf)) and leaf.is_cpu:
                layout, address, owner = pytorch.describe(leaf)
            else:
                return None
            layouts.append(layout)
            addresses.append(address)
            owners.append(owner)
    except (TypeError, ValueError):
        return None
    return (tuple(layouts), addresses, owners) if owners else None


def _overlap(addresses: list[int], sizes: list[int]) -> bool:
    spans = sorted(zip(addresses, sizes, strict=False))
    return any(start + size > later for (start, size), (later, _) in pairwise(spans))
