"""What a function has changed in the containers that it was given."""

from collections import UserDict
from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple

from .kinds import Kind, items_of
from .tree import Node

MISSING: Any = object()


class Change(NamedTuple):
    key: Any
    was: Any
    now: Any


class Contents:
    """What one container held at some moment."""

    def __init__(self, node: Node, container: Any, items: Sequence[Any]) -> None:
        self.node, self.container, self._items = node, container, items

    def changes(self) -> list[Change]:
        # Any other mapping may give a new object at each read.
        is_stored = isinstance(self.container, dict | list | UserDict)
        if not (is_stored or self.node.kind is Kind.DATACLASS):
            return []
        keys, items = items_of(self.container, self.node.kind)
        if keys == self.node.keys and all(map(is_, items, self._items)):
            return []
        then = dict(zip(self.node.keys, self._items, strict=True))
        now = dict(zip(keys, items, strict=True))
        found = (Change(key, then.get(key, MISSING), now.get(key, MISSING)) for key in then | now)
        return [change for change in found if change.was is not change.now]

    def put(self, key: Any, value: Any) -> None:
        """`MISSING` removes the item, and from a list all later ones too."""
        container = self.container
        if isinstance(container, list) and value is MISSING:
            del container[key:]
        elif isinstance(container, list):
            container[key : key + 1] = [value]
        elif self.node.kind is Kind.DATACLASS:
            setattr(container, key, value)
        elif value is MISSING:
            del container[key]
        else:
            container[key] = value

    def path_to(self, key: Any) -> str:
        return self.node.path + (f".{key}" if self.node.kind is Kind.DATACLASS else f"[{key!r}]")
