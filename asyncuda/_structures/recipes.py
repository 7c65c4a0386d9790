"""Recipes that build a container again around new arrays.

No recipe calls the container's constructor or its setters, which may write to a file or reject an
array. A recipe holds nothing that it replaces, so the source's arrays can be freed.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol


class Recipe(Protocol):
    def make(self, arrays: list[Any], made: "Made") -> Any: ...


Made = dict[Recipe, Any]  # So that what the source shares, or holds in a cycle, is made once.
Target = int | Recipe  # An int is a position in the list of new arrays.
Setter = Callable[[Any, Any], None]


class Values:
    """A list in which some places are filled later."""

    __slots__ = ("_count", "_first", "holes", "kept")

    def __init__(self, kept: list[Any], holes: dict[int, Target]) -> None:
        self.kept = kept
        self.holes = holes
        self._first = self._count = 0

    @classmethod
    def of_arrays(cls, first: int, count: int) -> "Values":
        """Nothing but consecutive arrays, which is the usual case and needs no loop."""
        values = cls([], {})
        values._first, values._count = first, count
        return values

    def all_holes(self) -> dict[int, Target]:
        return self.holes or dict(enumerate(range(self._first, self._first + self._count)))

    def only_arrays(self) -> bool:
        return self._count > 0

    def make(self, arrays: list[Any], made: Made) -> list[Any]:
        if self._count:
            return arrays[self._first : self._first + self._count]
        values = self.kept.copy()
        for position, target in self.holes.items():
            values[position] = (
                arrays[target] if isinstance(target, int) else target.make(arrays, made)
            )
        return values


class Instance:
    """An object with the built-in storage of `base`, and perhaps attributes."""

    __slots__ = ("attributes", "base", "cls", "items", "keys", "setters")

    def __init__(self, cls: type, base: Any, keys: Sequence[Any], items: Values) -> None:
        self.cls = cls
        self.base = base
        self.keys = keys
        self.items = items
        self.setters: list[Setter] = []
        self.attributes: Values | None = None

    def add_attribute(self, setter: Setter, value: object, target: Target | None = None) -> None:
        """It is set after all the others, to `value` or else to what `target` becomes."""
        self.attributes = attributes = self.attributes or Values([], {})
        if target is not None:
            attributes.holes[len(attributes.kept)] = target
        attributes.kept.append(value if target is None else None)
        self.setters.append(setter)

    def make(self, arrays: list[Any], made: Made) -> Any:
        if self in made:
            return made[self]
        cls, base = self.cls, self.base
        if issubclass(cls, tuple | frozenset):
            items = self.items.make(arrays, made)
            # A tuple that is written in C, such as the result of torch.max, takes a sequence.
            new = base.__new__(cls, items) if base in (tuple, frozenset) else cls(items)
            new = made.setdefault(self, new)
        else:
            new = made[self] = base.__new__(cls)
            _fill(new, self.keys, self.items.make(arrays, made))
        if self.attributes is not None:
            for setter, value in zip(self.setters, self.attributes.make(arrays, made), strict=True):
                setter(new, value)
        return new


def _fill(new: Any, keys: Sequence[Any], values: list[Any]) -> None:
    if isinstance(new, OrderedDict):
        for key, value in zip(keys, values, strict=True):
            OrderedDict.__setitem__(new, key, value)
    elif isinstance(new, dict):
        dict.update(new, zip(keys, values, strict=True))
    elif isinstance(new, list):
        list.extend(new, values)
    elif isinstance(new, set):
        set.update(new, values)
    elif isinstance(new, deque):
        deque.extend(new, values)


class Call:
    """The result of a function of some values."""

    def __init__(self, function: Callable[[list[Any]], Any], values: Values) -> None:
        self._function = function
        self._values = values

    def make(self, arrays: list[Any], made: Made) -> Any:
        if self not in made:
            made.setdefault(self, self._function(self._values.make(arrays, made)))
        return made[self]
