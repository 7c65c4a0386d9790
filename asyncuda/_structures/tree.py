"""Walks a structure, and finds its arrays."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from types import EllipsisType
from typing import Any, NamedTuple, cast

import numpy as np

from .._engine import fill
from .._errors import CudaError
from .._util import brief
from .kinds import SCALARS, Kind, custom_for, items_of, kind_of
from .recipes import Call, Instance, Made, Recipe, Target, Values
from .state import Container, StatePlanner

MOST_DEPTH = 64
_SOURCE = "the source"
PLAIN = (dict, list, tuple)


class Node:
    """One container of the structure."""

    __slots__ = ("cls", "keys", "kind", "names", "path", "recipe", "values")
    recipe: Recipe
    values: Values

    def __init__(self, cls: type, kind: Kind, path: str, keys: Sequence[Any]) -> None:
        self.cls = cls
        self.kind = kind
        self.path = path
        self.keys = keys
        self.names = keys  # What `skip` is compared with.
        if kind is Kind.SEQUENCE:
            fields = getattr(cls, "_fields", ())
            self.names = fields if type(fields) is tuple and len(fields) == len(keys) else ()

    def make(self, arrays: list[Any], made: Made) -> Any:
        return self.recipe.make(arrays, made)

    def is_scalars(self) -> bool:
        """Whether it is a plain list or tuple of scalars, or of such lists."""
        inner = self.values.all_holes().values()
        return (
            self.cls in (list, tuple)
            and SCALARS.issuperset(map(type, self.values.kept))
            and all(isinstance(each, Node) and each.is_scalars() for each in inner)
        )

    def plain_value(self) -> Any:
        """A copy of one that `is_scalars`."""
        inner = self.values.holes
        return self.cls(
            cast(Node, inner[at]).plain_value() if at in inner else value
            for at, value in enumerate(self.values.kept)
        )

    def path_to(self, position: int) -> str:
        if self.kind is Kind.DATACLASS or (self.kind is Kind.SEQUENCE and self.names):
            return f"{self.path}.{self.names[position]}"
        return f"{self.path}[{brief(self.keys[position])}]"


class Place(NamedTuple):
    """Where a leaf is. Paths are spelled out only for errors and warnings."""

    node: Node
    position: int

    @property
    def path(self) -> str:
        """Such as `['images'][0]`."""
        return self.node.path_to(self.position)

    @property
    def key(self) -> Any:
        return self.node.keys[self.position]

    @property
    def names(self) -> list[Any]:
        """The name that `skip` could be given to leave it alone, if it has one."""
        return list(self.node.names[self.position : self.position + 1])


class Other(NamedTuple):
    """A value that is no array to copy, and what `out` has in its place."""

    place: Place
    value: Any
    given: Any
    holder: Any  # The container of `given`.


class _Pairing(NamedTuple):
    what: str
    model: str | None
    outs: list[Any]
    others: list[Other]


class Tree:
    """A snapshot of a structure, so that its owner may change it while a copy is in flight.

    `leaves` are its arrays, in order. A value that is no container is a tree of one leaf.
    """

    def __init__(
        self,
        value: object,
        usual: type | tuple[type, ...],
        is_array: Callable[[Any], bool],
        what: str,
        skip: Collection[Any] = (),
    ) -> None:
        """Instances of `usual` are always arrays. `what` names `value` in errors."""
        self.leaves: list[Any] = []
        self.others: list[tuple[Place, Any]] = []  # The leaves that are neither arrays nor scalars.
        self.has_skipped = False
        self._what = what
        self._usual = {*usual} if isinstance(usual, tuple) else {usual}
        self._is_array = is_array
        self._skip = skip
        self._walked: list[tuple[Node, Any, list[Any]]] = []
        self._root: Node | None = None
        kind = kind_of(type(value))
        if kind is None:
            self.leaves.append(value)
        else:
            self._root = self._walk(value, kind, "", [])

    @property
    def is_structure(self) -> bool:
        return self._root is not None

    def _walk(self, container: Any, kind: Kind, path: str, ancestors: list[int]) -> Node:
        if id(container) in ancestors:
            raise ValueError(
                f"{self._what}{path} contains itself; break the cycle, or name its key in skip=."
            )
        if len(ancestors) == MOST_DEPTH:
            raise ValueError(f"{self._what} is nested more than {MOST_DEPTH} deep; flatten it.")
        keys, items = items_of(container, kind)
        node = Node(type(container), kind, path, keys)
        self._walked.append((node, container, items))
        ancestors.append(id(container))
        node.values = self._values_of(node, items, ancestors)
        ancestors.pop()
        return node

    def _values_of(self, node: Node, items: list[Any], ancestors: list[int]) -> Values:
        types, skipped = set(map(type, items)), self._skipped_in(node) if self._skip else ()
        if types and types <= self._usual and not skipped:
            self.leaves += items
            return Values.of_arrays(len(self.leaves) - len(items), len(items))
        if types <= SCALARS:
            return Values(items, {})
        return self._walk_items(node, items, skipped, ancestors)

    def _skipped_in(self, node: Node) -> Collection[int]:
        if not self._skip:
            return ()
        skipped = {position for position, name in enumerate(node.names) if name in self._skip}
        self.has_skipped |= bool(skipped)
        return skipped

    def _walk_items(
        self, node: Node, items: list[Any], skipped: Collection[int], ancestors: list[int]
    ) -> Values:
        kept = items.copy()
        holes: dict[int, Target] = {}
        for position, item in enumerate(items):
            cls = type(item)
            if cls in SCALARS or position in skipped:
                continue
            kind = kind_of(cls)
            try:
                is_array = cls not in PLAIN and kind is not Kind.CUSTOM and self._is_array(item)
            except Exception as error:
                name_the_leaf(error, self._what, Place(node, position), may_skip=True)
                raise
            if is_array:
                holes[position], kept[position] = len(self.leaves), None
                self.leaves.append(item)
            elif kind is None:
                self.others.append((Place(node, position), item))
            else:
                child = self._walk(item, kind, node.path_to(position), ancestors)
                holes[position], kept[position] = child, None
        return Values(kept, holes)

    def containers(self) -> list[tuple[Node, Any, list[Any]]]:
        """Each with its items. Ask before `plan_rebuilding`."""
        return self._walked

    def is_bare(self) -> bool:
        """Whether it holds something, but nothing that could be an array."""
        has_items = any(len(node.values.kept) > len(node.values.holes) for node, *_ in self._walked)
        return has_items and not (self.leaves or self.has_skipped)

    def place_of(self, leaf: int) -> Place | None:
        """None if the tree is that one leaf."""
        if self._root is None:
            return None
        return next(place for at, place in _places(self._root) if at == leaf)

    def only_holder_of_tensors(self) -> tuple[type, str] | None:
        """The class and path of a container that cannot hold our arrays, if there is one."""
        for node, *_ in self._walked:
            custom = custom_for(node.cls) if node.kind is Kind.CUSTOM else None
            if custom and custom.holds_only_tensors:
                return node.cls, node.path
        return None

    def counterparts(
        self, out: Any, what: str, model: str | None = None
    ) -> tuple[list[Any], list[Other]]:
        """What `out`, which must have the same structure, holds in the place of each array.

        Also returns the other leaves. `model` is what errors call this tree.
        """
        if self._root is None:
            return [out], []
        outs: list[Any] = []
        others: list[Other] = []
        self._pair(self._root, out, _Pairing(what, model, outs, others))
        return outs, others

    def _pair(self, node: Node, out: Any, pairing: _Pairing) -> None:
        what, model, outs, others = pairing
        values, theirs = node.values, self._items_like(node, out, what, model or _SOURCE)
        if values.only_arrays():
            return outs.extend(theirs)
        skipped = self._skipped_in(node)
        for position, other in enumerate(theirs):
            target = values.holes.get(position)
            if type(target) is int:
                outs.append(other)
            elif isinstance(target, Node) and target.is_scalars() and _is_scalars(other):
                # A tuple cannot be written into, and a list may have grown, so they go whole.
                others.append(Other(Place(node, position), target.plain_value(), other, out))
            elif isinstance(target, Node):
                self._pair(target, other, pairing)
            elif position not in skipped and values.kept[position] is not other:
                others.append(Other(Place(node, position), values.kept[position], other, out))

    def plain_lists(self, length: int) -> Iterator[Node]:
        """The lists and tuples of that length that hold no array."""
        for node, *_ in self._walked:
            if len(node.keys) == length and node.kind is Kind.SEQUENCE and not any(_places(node)):
                yield node

    def _items_like(
        self, node: Node, other: object, what: str, model: str, *, may_skip: bool = True
    ) -> list[Any]:
        """The items of `other`, in the order of the node's keys."""
        if type(other) is dict and [*other] == node.keys:
            return [*other.values()]
        kind = kind_of(type(other))
        if kind is None:
            raise TypeError(
                f"{what}{node.path} must be a {node.cls.__name__} like {model}, "
                f"not {type(other).__name__}."
            )
        keys, items = items_of(other, kind)
        if model == _SOURCE and kind is not Kind.SEQUENCE and type(other) is not dict:
            _check_holds_its_items(other, items, items_of(other, kind)[1], f"{what}{node.path}")
        if keys == node.keys:
            return items
        theirs, ours = dict(zip(keys, items, strict=True)), dict.fromkeys(node.keys)
        for holder, lacking, problem in (
            (node, theirs, "is missing"),
            (Node(type(other), kind, node.path, keys), ours, f"is not in {model}"),
        ):
            skipped = self._skipped_in(holder) if may_skip else ()
            for position, key in enumerate(holder.keys):
                if key not in lacking and position not in skipped:
                    path = holder.path_to(position)
                    raise ValueError(f"{what}{path} {problem}; the two must match.")
        return [theirs.get(key) for key in node.keys]

    def plan_rebuilding(self, on_left_behind: Callable[[str, Any], None]) -> None:
        """Prepare for `rebuild`, and let go of the source.

        `on_left_behind` is given each array that a container holds beside its items.
        """
        special = []
        for node, container, items in self._walked:
            if node.cls in PLAIN:
                node.recipe = Instance(node.cls, node.cls, node.keys, node.values)
            elif node.kind is Kind.CUSTOM:
                node.recipe = Call(partial(_pack, container, node.keys), node.values)
            else:
                special.append((node, container, items))
        if special:
            left_behind: list[Any] = []
            planner = StatePlanner(self._known(), self._is_array, left_behind.append)
            for node, container, items in special:
                skipped = self._skipped_in(node)
                node.recipe = planner.plan(
                    Container(container, node.kind, node.keys, items, node.values, skipped, node)
                )
                while left_behind:
                    on_left_behind(f"an attribute of {self._what}{node.path}", left_behind.pop())
        self.leaves, self.others, self._walked = [], [], []

    def _known(self) -> dict[int, Target | None]:
        known: dict[int, Target | None] = {id(other): None for _, other in self.others}
        for node, _, items in self._walked:
            known.update((id(items[position]), None) for position in self._skipped_in(node))
        known.update(
            (id(leaf), position)
            for position, leaf in enumerate(self.leaves)
            if type(leaf) not in SCALARS
        )
        known.update((id(container), node) for node, container, _ in self._walked)
        return known

    def rebuild(self, arrays: list[Any]) -> Any:
        return self._root.make(arrays, {}) if self._root else arrays[0]

    def rebuild_into(self, arrays: list[Any], made: Made) -> Any:
        """`made` then has each new container, by its node's recipe."""
        return self._root.make(arrays, made) if self._root else arrays[0]


class Outline:
    """What `flatten` keeps of plain containers. It stands in for their tree."""

    def __init__(self, outline: object) -> None:
        self._outline = outline

    def rebuild(self, arrays: list[Any]) -> Any:
        return fill(self._outline, arrays)

    def place_of(self, leaf: int) -> Place | None:
        return Tree(self._outline, EllipsisType, lambda each: each is ..., "").place_of(leaf)


def _places(node: Node) -> Iterator[tuple[int, Place]]:
    for position, target in node.values.all_holes().items():
        if isinstance(target, Node):
            yield from _places(target)
        elif isinstance(target, int):
            yield target, Place(node, position)


def _is_scalars(value: Any) -> bool:
    is_list = type(value) in (list, tuple)
    return all(map(_is_scalars, value)) if is_list else type(value) in SCALARS


def _check_holds_its_items(out: object, once: list[Any], again: list[Any], what: str) -> None:
    """A mapping that loads its values, as a Shelf does, would have only its copies written."""
    for first, second in zip(once, again, strict=True):
        if first is not second and _memory_of(first) != _memory_of(second):
            raise TypeError(
                f"{what} is a {type(out).__name__} that gives a new copy of an array each time, so "
                "what is written there would be lost; leave out `out`, and store the result."
            )


def _memory_of(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.ctypes.data if value.size else None
    if type(value) in PLAIN:
        return [_memory_of(each) for each in (value.values() if type(value) is dict else value)]
    return value.data_ptr() if hasattr(type(value), "data_ptr") else None


def _pack(original: object, keys: Sequence[Any], values: list[Any]) -> object:
    custom = custom_for(type(original))
    assert custom is not None
    return custom.pack(original, dict(zip(keys, values, strict=True)))


def name_the_leaf(error: Exception, what: str, place: Place | None, *, may_skip: bool) -> None:
    """Say in the error which leaf it is about. Its type stays, since callers may catch that."""
    where = f"{what} at {place.path}" if place else what
    advice = ""
    if may_skip and place and place.names and not isinstance(error, CudaError):
        advice = f" To leave it where it is, pass skip={brief(place.names)}."
    if len(error.args) == 1 and str(error) == error.args[0]:
        stop = "." if advice and not str(error).endswith(".") else ""
        error.args = (f"{where}: {error}{stop}{advice}",)
    else:
        error.add_note(f"In {where}.{advice}")


def checked_skip(skip: Any, what: str) -> frozenset[Any]:
    try:
        return frozenset([skip] if isinstance(skip, str | bytes) else skip)
    except TypeError:
        raise TypeError(
            f'{what}: skip must be keys in a list, as in ["labels"], not {brief(skip)}.'
        ) from None
