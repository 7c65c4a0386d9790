"""Arrays inside dicts, lists, tuples and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from itertools import islice
from typing import Any

MOST_DEPTH = 64


def is_container(value: object) -> bool:
    return isinstance(value, dict | list | tuple | MutableMapping) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type)
    )


def _open(container: Any) -> tuple[Sequence[Any], list[Any]]:
    """Its keys and its values."""
    if isinstance(container, list | tuple):
        return range(len(container)), list(container)
    if isinstance(container, MutableMapping):
        return list(container), list(container.values())
    names = [
        field.name for field in dataclasses.fields(container) if hasattr(container, field.name)
    ]
    return names, [getattr(container, name) for name in names]


def _step(container: object, key: object) -> str:
    return f"[{key!r}]" if isinstance(container, list | tuple | MutableMapping) else f".{key}"


class Tree:
    """A snapshot of a structure, so that its owner may change it while a copy is in flight.

    `leaves` are its arrays, in order. A value that is no container is a tree of one leaf.
    """

    def __init__(
        self, value: object, usual: type, is_array: Callable[[Any], bool], what: str
    ) -> None:
        self.leaves: list[Any] = []
        self._what = what
        self._usual = {usual}
        self._is_array = is_array
        self._root: _Node | None = None
        if is_container(value):
            self._root = self._walk(value, "", [])
        else:
            self.leaves.append(value)

    def _walk(self, container: Any, path: str, ancestors: list[int]) -> "_Node":
        if id(container) in ancestors:
            raise ValueError(f"{self._what}{path} contains itself; break the cycle.")
        if len(ancestors) == MOST_DEPTH:
            raise ValueError(f"{self._what} is nested more than {MOST_DEPTH} deep; flatten it.")
        keys, values = _open(container)
        node = _Node(container, path, keys)
        if set(map(type, values)) == self._usual:  # The usual case, without a loop.
            self.leaves += values
            return node
        node.children = []
        for key, value in zip(keys, values, strict=True):
            if self._is_array(value):
                self.leaves.append(value)
                value = _LEAF
            elif is_container(value):
                value = self._walk(value, path + _step(container, key), [*ancestors, id(container)])
            node.children.append(value)
        return node

    def path_of(self, position: int) -> str:
        """Such as `['images'][0]`."""
        return next(islice(self._root.paths(), position, None)) if self._root else ""

    def counterparts(self, other: object, what: str) -> list[Any]:
        """What `other`, which must have the same structure, holds in the place of each leaf."""
        return list(self._root.counterparts(other, what)) if self._root else [other]

    def rebuild(self, leaves: list[Any]) -> Any:
        return self._root.rebuild(iter(leaves)) if self._root else leaves[0]


def _shallow_copy(container: Any) -> Any:
    """`copy.copy` of a hand-written mapping would share the dict inside it with the original."""
    if isinstance(container, dict) or not isinstance(container, MutableMapping):
        return copy.copy(container)
    kept = {id(each): each for pair in container.items() for each in pair}
    return copy.deepcopy(container, kept)


_LEAF = object()


class _Node:
    def __init__(self, container: Any, path: str, keys: Sequence[Any]) -> None:
        self.kind = type(container)
        self.path = path
        self.keys = keys
        self.children: list[Any] | None = None  # None if all are leaves.
        # Copied and emptied, which keeps a subclass's own state but none of the user's arrays.
        self.blank: Any = {} if self.kind is dict else []
        if isinstance(container, list | MutableMapping):
            if self.kind not in (dict, list):
                self.blank = _shallow_copy(container)
                for key in reversed(keys):
                    self.blank[key] = None
        elif not isinstance(container, tuple):
            self.blank = copy.copy(container)
            for key in keys:
                object.__setattr__(self.blank, key, None)

    def _items(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.keys, self.children or [_LEAF] * len(self.keys), strict=True)

    def paths(self) -> Iterator[str]:
        for key, child in self._items():
            if child is _LEAF:
                yield self.path + _step(self.blank, key)
            elif isinstance(child, _Node):
                yield from child.paths()

    def counterparts(self, other: object, what: str) -> Iterator[Any]:
        if not is_container(other):
            raise TypeError(
                f"{what}{self.path} must be a {self.kind.__name__} like the source, "
                f"not {type(other).__name__}."
            )
        others = dict(zip(*_open(other), strict=True))
        if others.keys() != set(self.keys):
            odd = next(
                key for key in (*self.keys, *others) if (key in others) != (key in self.keys)
            )
            where = "is not in the source" if odd in others else "is missing"
            raise ValueError(f"{what}{self.path}{_step(other, odd)} {where}; the two must match.")
        for key, child in self._items():
            if child is _LEAF:
                yield others[key]
            elif isinstance(child, _Node):
                yield from child.counterparts(others[key], what)

    def rebuild(self, leaves: Iterator[Any]) -> Any:
        if self.children is None:
            values = list(islice(leaves, len(self.keys)))
        else:
            values = [
                next(leaves)
                if child is _LEAF
                else child.rebuild(leaves)
                if isinstance(child, _Node)
                else child
                for child in self.children
            ]
        if self.kind is dict:
            return dict(zip(self.keys, values, strict=True))
        if self.kind is list:
            return values
        if issubclass(self.kind, tuple):
            return getattr(self.kind, "_make", self.kind)(values)
        rebuilt = _shallow_copy(self.blank)
        for key, value in zip(self.keys, values, strict=True):
            if isinstance(rebuilt, list | MutableMapping):
                rebuilt[key] = value
            else:
                object.__setattr__(rebuilt, key, value)  # It may be frozen.
        return rebuilt
