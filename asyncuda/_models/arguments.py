"""`fn` gets copies of the containers around converted arrays, and may change those.

A run passes such changes on to its caller's own. A graph cannot, so a capture refuses them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._arrays.array import (
    DeviceArray,
    block_of,
    is_freed,
    layout_of,
    owner_of,
    region_of,
    stand_in,
)
from .._copies.result import Convert
from .._errors import ChangedError
from .._interop.foreign import Loan
from .._interop.pytorch import is_tensor_type
from .._scheduler.op import RUNNING
from .._structures.contents import MISSING, Contents
from .._structures.kinds import items_of
from .._structures.recipes import Recipe
from .._structures.state import are_equal
from .._structures.tree import Tree, name_the_leaf
from .._turns.reach import is_plain
from .outputs import CAPTURE, is_array
from .services import Services

RUN = "gpu.run()"


class _Kept(Loan):
    """Keeps an argument's memory for `fn`, even if the array is freed before `fn` is called."""

    def __init__(self, array: DeviceArray) -> None:
        super().__init__(block := block_of(array, RUN))
        self._hold = owner_of(array).exports.hold(block)


class Argument:
    """One that holds arrays of ours. To replace them, the containers around them are copied."""

    def __init__(
        self, services: Services, value: object, tree: Tree, what: str, convert: Convert | None
    ) -> None:
        self._value, self._tree, self._what, self._convert = value, tree, what, convert
        self._given = given = tree.leaves
        self._kept = [
            stand_in(x, layout_of(x), 0, _Kept(x)) if type(x) is DeviceArray else x for x in given
        ]
        self._own = [Contents(*each) for each in tree.containers()]
        self._ops, self._active = services.scheduler.ops, services.turns.active
        self._last_before = next(reversed(self._ops), 0)
        tree.plan_rebuilding(lambda *_: None)

    def make(self, afterwards: list[Callable[[], None]]) -> Any:
        """On the run thread. It adds to `afterwards` what must be called once `fn` has returned."""
        convert, leaves, made = self._convert, list[Any](), dict[Recipe, Any]()
        if convert is None and not any(type(x) is DeviceArray and is_freed(x) for x in self._given):
            return self._value
        try:
            for x in self._kept:
                leaves.append(convert(x) if convert and type(x) is DeviceArray else x)
        except Exception as error:
            place = self._tree.place_of(len(leaves))
            name_the_leaf(error, f"{RUN}: convert of {self._what}", place, may_skip=False)
            raise
        value = self._tree.rebuild_into(leaves, made)
        if self._own:
            copies = [(own.node, made[own.node.recipe]) for own in self._own]
            lent = [Contents(node, copy, items_of(copy, node.kind)[1]) for node, copy in copies]
            afterwards.append(partial(self._pass_changes_on, lent, leaves))
        return value

    def _pass_changes_on(self, lent: list[Contents], leaves: list[Any]) -> None:
        """Where the caller has since put another batch, that comes later, and so it stays."""
        originals: dict[int, Any] = {}
        for own, copy in zip(self._own, lent, strict=True):
            if not (changes := copy.changes()):
                continue
            if not originals:
                originals.update(zip(map(id, leaves), self._given, strict=True))
                pairs = zip(lent, self._own, strict=True)
                originals.update((id(new.container), old.container) for new, old in pairs)
            replaced = {change.key for change in own.changes()}
            for key, was, now in changes:
                later = self._later_writers(array := originals.get(id(was)))
                if not (later or key in replaced):
                    own.put(key, originals.get(id(now), now))
                    continue
                is_refilled = type(array) is DeviceArray and RUNNING not in later
                if id(now) in originals or (_may_be_state(was, now) and not is_refilled):
                    raise ChangedError(
                        f"{RUN}: fn replaced {self._what}{own.path_to(key)}, which was used again "
                        "after the call. Await the run first, or have fn copy the container."
                    )

    def _later_writers(self, x: object) -> set[int]:
        """The kinds of the operations that wait to write it."""
        if type(x) is not DeviceArray or is_freed(x):
            return set()
        writes = [each.id for each in block_of(x).records(region_of(x)) if each.writes]
        ops = [self._ops.get(id) for id in writes if id > self._last_before]
        return {op.kind for op in ops if op and op.hooks.job not in self._active}


class Trial:
    """The calls by which a capture studies `fn`. Each finds the arguments as the first did."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        refusal: Callable[[str], Exception],
        has_caller: bool,
    ) -> None:
        self._call, self._refusal = partial(fn, *args, **kwargs), refusal
        self._has_caller = has_caller
        self._contents: list[tuple[str, Contents]] = []
        self._trees: dict[str, Tree] = {}
        for what, given in (("args", args), ("kwargs", kwargs)):
            self._trees[what] = tree = Tree(given, DeviceArray, is_array, CAPTURE)
            self._contents += [(what, Contents(*each)) for each in tree.containers()]
        self._need_gradients = [
            (what, at, leaf)
            for what, tree in self._trees.items()
            for at, leaf in enumerate(tree.leaves)
            if getattr(leaf, "requires_grad", False)
        ]

    def call(self) -> Any:
        result = self._call()
        for what, at, leaf in self._need_gradients:
            if leaf.is_leaf and leaf.grad is not None and (place := self._trees[what].place_of(at)):
                raise self._refusal(
                    f"it computes {what}{place.path}.grad, which a call cannot give to its "
                    "caller's tensor. Return torch.autograd.grad() of it, or pass it detached."
                )
        for what, contents in self._contents:
            is_list = isinstance(contents.container, list)
            for key, was, now in contents.changes():
                if was is MISSING and not is_list:  # It stays, so that its use as state shows.
                    continue
                if self._has_caller and (_may_be_state(was, now) or (is_list and now is MISSING)):
                    raise self._refusal(
                        f"it changes {what}{contents.path_to(key)}, and a call cannot change its "
                        "caller's containers. Update a tensor in place, or have fn copy them."
                    )
                contents.put(key, was)
        return result


def _may_be_state(was: Any, now: Any) -> bool:
    """Popping an item, or casting or reshaping an array, only prepares a batch."""
    if is_array(was) and is_array(now):
        are_tensors = is_tensor_type(type(was)) and is_tensor_type(type(now))
        is_view = are_tensors and (was.data_ptr(), was.numel()) == (now.data_ptr(), now.numel())
        return bool(was.dtype == now.dtype) and not is_view
    return not (now is MISSING or (is_plain(was) and are_equal(was, now)))
