"""Plans the copy of a container that is more than a plain dict, list or tuple.

Its own lists, dicts and sets are copied, and whatever points at a moved array is pointed at the new
one. All other state is shared. A mapping that may have a store behind it becomes a plain dict.
"""

import os
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import (
    Callable,
    Collection,
    Iterator,
    MutableMapping,
    MutableSequence,
    MutableSet,
    Sequence,
)
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from types import BuiltinFunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from .._util.memo import per_class
from .kinds import SCALARS, Kind
from .recipes import Call, Instance, Recipe, Setter, Target, Values

_BUILT_IN = (dict, list, tuple, set, frozenset, deque)
_PLAIN_SETTERS = {each.__setitem__ for each in (dict, OrderedDict, UserDict)}
_STORE_METHODS = ("__del__", "close", "commit", "flush", "sync")
_MOST_DEPTH = 8
_MOST_LOOKED_AT = 256  # The most items and attributes that `contents_of` reads from one object.


class StatePlanner:
    def __init__(
        self,
        known: dict[int, Target | None],
        is_array: Callable[[Any], bool],
        on_left_behind: Callable[[Any], None],
    ) -> None:
        """`known` gives by id what each object of the structure becomes, or None to share it."""
        self._known = known
        self._is_array = is_array
        self._on_left_behind = on_left_behind
        self._keys: Sequence[Any] = ()
        self._holes: dict[int, Target] = {}
        self._positions: dict[int, deque[int]] = {}  # Of moved and skipped items, by their ids.
        self._seen: set[int] = set()
        self._saw_store = self._saw_collection = False

    def plan(
        self,
        container: Any,
        kind: Kind,
        keys: Sequence[Any],
        items: list[Any],
        values: Values,
        skipped: Collection[int],
    ) -> Recipe:
        cls = type(container)
        as_dict = Instance(dict, dict, keys, values)
        if kind is Kind.MAPPING and _is_store(cls):
            return as_dict
        self._keys, self._holes = keys, values.all_holes()
        self._positions, self._seen = {}, set()
        self._saw_store = self._saw_collection = False
        for position in sorted([*self._holes, *skipped]):
            self._positions.setdefault(id(items[position]), deque()).append(position)
        recipe = self._copy(container, 0)
        if kind is Kind.MAPPING:
            holds_its_items = self._seen.issuperset(map(id, items))
            writes_elsewhere = self._saw_store and cls.__setitem__ not in _PLAIN_SETTERS
            is_evident = items or self._saw_collection or isinstance(container, dict)
            return recipe if holds_its_items and is_evident and not writes_elsewhere else as_dict
        if kind is Kind.DATACLASS:
            self._add_computed_fields(recipe, items)
        return recipe

    def _add_computed_fields(self, recipe: Instance, items: list[Any]) -> None:
        """A field that is a property or a class's default is not among the attributes."""
        for position, target in self._holes.items():
            if id(items[position]) not in self._seen:
                recipe.attributes = attributes = recipe.attributes or Values([], {})
                attributes.holes[len(attributes.kept)] = target
                attributes.kept.append(None)
                recipe.setters.append(partial(_set_attribute, self._keys[position]))

    def _copy(self, value: Any, depth: int) -> Instance:
        cls = type(value)
        recipe = Instance(cls, _base_of(cls), (), Values([], {}))
        if depth:
            self._known[id(value)] = recipe
        recipe.keys, stored = _stored_in(value)
        recipe.items = self._values(recipe.keys, stored, depth)
        state = [each for each in _state_of(value) if not self._is_stale(cls, each[0], each[2])]
        if isinstance(value, deque):
            state.insert(0, ("maxlen", _set_maxlen, value.maxlen))
        if state:
            names, setters, attributes = zip(*state, strict=True)
            recipe.setters = list(setters)
            recipe.attributes = self._values(names, list(attributes), depth)
        return recipe

    def _is_stale(self, cls: type, name: str, value: object) -> bool:
        """Whether it is an array that a cached property worked out from the old ones."""
        return isinstance(getattr(cls, name, None), cached_property) and any(
            self._is_array(each) and id(each) not in self._known
            for each in (value, *contents_of(value))
        )

    def _values(self, keys: Sequence[Any], kept: list[Any], depth: int) -> Values:
        self._seen.update(map(id, kept))
        holes = {}
        if not SCALARS.issuperset(map(type, kept)):
            for position, (key, value) in enumerate(zip(keys, kept, strict=True)):
                if (target := self._target(key, value, depth + 1)) is not None:
                    holes[position], kept[position] = target, None
        return Values(kept, holes)

    def _target(self, key: Any, value: Any, depth: int) -> Target | None:
        cls = type(value)
        if cls in SCALARS:
            return None
        if positions := self._positions.get(id(value)):
            return self._holes.get(self._choose(positions, key))
        if id(value) in self._known:
            self._seen.update(map(id, _stored_in(value)[1]) if cls is dict else ())
            return self._known[id(value)]
        if self._is_array(value):
            self._on_left_behind(value)
        elif _is_store(cls) or isinstance(value, os.PathLike):
            self._saw_store = True
        elif depth > _MOST_DEPTH:
            pass
        elif cls in (MethodType, BuiltinFunctionType):
            return self._rebound(value, depth)
        elif _is_collection(cls):
            self._saw_collection = True
            return self._copy(value, depth)
        elif _base_of(cls) in (object, SimpleNamespace) and self._points_at_moved(value):
            return self._copy(value, depth)
        return None

    def _choose(self, positions: deque[int], key: Any) -> int:
        """Choose among the copies of an array that was given twice: by key, or else in turn."""
        for _ in positions.copy():
            if self._keys[positions[0]] == key:
                break
            positions.rotate(-1)
        positions.rotate(-1)
        return positions[-1]

    def _points_at_moved(self, value: object) -> bool:
        return any(self._known.get(id(each)) is not None for each in contents_of(value))

    def _rebound(self, method: Any, depth: int) -> Target | None:
        owner = self._target(None, method.__self__, depth + 1)
        if owner is None:
            return None
        if isinstance(method, MethodType):
            return Call(lambda pair: MethodType(*pair), Values([method.__func__, None], {1: owner}))
        return Call(lambda pair: getattr(*pair), Values([None, method.__name__], {0: owner}))


def contents_of(value: object, depth: int = 2) -> Iterator[Any]:
    """Its first attributes and items, and the first items of any collections among those."""
    if isinstance(value, type | ModuleType):
        return
    stored = dict.values(value) if isinstance(value, dict) else value
    inside = list(islice(stored, _MOST_LOOKED_AT)) if isinstance(value, _BUILT_IN) else []  # type: ignore[call-overload]
    inside += [each for _, _, each in islice(_state_of(value), _MOST_LOOKED_AT)]
    yield from inside
    for each in inside if depth > 1 else ():
        if isinstance(each, _BUILT_IN):
            yield from contents_of(each, depth - 1)


@per_class
def _is_store(cls: type) -> bool:
    return any(hasattr(cls, name) for name in _STORE_METHODS)


@per_class
def _is_collection(cls: type) -> bool:
    is_written_in_python = _base_of(cls) is object
    return _base_of(cls) in (*_BUILT_IN, OrderedDict, defaultdict) or (
        is_written_in_python and issubclass(cls, MutableMapping | MutableSequence | MutableSet)
    )


@per_class
def _base_of(cls: type) -> type:
    """The class written in C whose `__new__` can make an empty instance."""
    natives = (each for each in cls.__mro__ if "__new__" in vars(each))
    return next(each for each in natives if type(vars(each)["__new__"]) is BuiltinFunctionType)


@per_class
def _slots_of(cls: type) -> list[MemberDescriptorType]:
    owners = (each for each in cls.__mro__ if "__slots__" in vars(each) or each is defaultdict)
    members = (member for each in owners for member in vars(each).values())
    return [member for member in members if type(member) is MemberDescriptorType]


def _stored_in(value: Any) -> tuple[Sequence[Any], list[Any]]:
    """The keys and values of its built-in storage, whatever its class overrides."""
    if isinstance(value, dict):
        keys = list((OrderedDict if isinstance(value, OrderedDict) else dict).__iter__(value))
        return keys, list(map(partial(dict.__getitem__, value), keys))
    base: Any = next((each for each in _BUILT_IN if isinstance(value, each)), None)
    stored = list(base.__iter__(value)) if base else []
    return range(len(stored)), stored


def _state_of(value: object) -> Iterator[tuple[str, Setter, Any]]:
    for slot in _slots_of(type(value)):
        with suppress(AttributeError):  # The slot was never set.
            yield slot.__name__, slot.__set__, slot.__get__(value)
    if type(value).__dictoffset__:
        attributes = object.__getattribute__(value, "__dict__")
        if attributes is value:
            yield "__dict__", partial(_set_attribute, "__dict__"), value
        else:
            for name, attribute in list(attributes.items()):
                yield str(name), partial(_set_in_dict, name), attribute


def _set_attribute(name: str, new: object, value: object) -> None:
    object.__setattr__(new, name, value)


def _set_in_dict(name: str, new: object, value: object) -> None:
    object.__getattribute__(new, "__dict__")[name] = value


def _set_maxlen(new: deque[Any], maxlen: int | None) -> None:
    deque.__init__(new, list(new), maxlen)
