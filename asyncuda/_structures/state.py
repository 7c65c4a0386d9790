"""Plans the copy of a container that is more than a plain dict, list or tuple.

Its own lists, dicts and sets are copied, and whatever points at a moved array is pointed at the new
one. All other state is shared. A mapping that may have a store behind it becomes a plain dict.
"""

import inspect
import operator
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
from typing import Any, NamedTuple

from .._util import per_class
from .kinds import SCALARS, Kind
from .recipes import Call, Instance, Recipe, Setter, Target, Values

_BUILT_IN = (dict, list, tuple, set, frozenset, deque)
_PLAIN_SETTERS = {each.__setitem__ for each in (dict, OrderedDict, UserDict)}
_STORE_METHODS = ("__del__", "close", "commit", "flush", "sync")
_METHODS = (MethodType, BuiltinFunctionType)
_MOST_DEPTH = 8
_MOST_LOOKED_AT = 256  # The most items and attributes that `contents_of` reads from one object.
_SAMPLES = 8


class Container(NamedTuple):
    """One container of a structure, as its walk found it."""

    value: Any
    kind: Kind
    keys: Sequence[Any]
    items: list[Any]
    values: Values
    skipped: Collection[int]
    itself: Recipe  # Stands for the copy, wherever its state points back at it.


class StatePlanner:
    def __init__(
        self,
        known: dict[int, Target | None],
        is_array: Callable[[Any], bool],
        on_left_behind: Callable[[Any], None],
    ) -> None:
        """`known` gives by id what each object of the structure becomes, or None to share it."""
        self.known = known
        self.is_array = is_array
        self.on_left_behind = on_left_behind
        self.shared_copies: dict[int, Recipe] = {}  # Big collections, which many may point at.

    def plan(self, container: Container) -> Recipe:
        cls, items = type(container.value), container.items
        as_dict = Instance(dict, dict, container.keys, container.values)
        if container.kind is Kind.MAPPING and _is_store(cls):
            return as_dict
        itself = Call(operator.itemgetter(0), Values([container.value], {}))
        has_only_scalars = SCALARS.issuperset(map(type, items)) and not container.values.holes
        if has_only_scalars and issubclass(cls, tuple) and not cls.__dictoffset__:
            return itself
        copy = _Copy(self, container, wanted=set())
        if container.kind is Kind.DATACLASS:
            copy.add_computed_fields()
        if container.kind is not Kind.MAPPING:
            return copy.recipe
        if unseen := set(map(id, items)) - copy.seen:  # They may be inside helper objects.
            copy = _Copy(self, container, wanted=unseen)
        if copy.saw_store and cls.__setitem__ not in _PLAIN_SETTERS:
            return as_dict
        is_evident = items or copy.saw_collection or isinstance(container.value, dict)
        if is_evident and copy.seen.issuperset(map(id, items)):
            return copy.recipe
        return itself if has_only_scalars else as_dict  # HTTP headers have nothing to move.


class _Copy:
    """The plan for one container. Objects that hold any whose id is in `wanted` are copied too."""

    def __init__(self, planner: StatePlanner, container: Container, wanted: set[int]) -> None:
        self.seen: set[int] = set()
        self.saw_store = self.saw_collection = False
        self._planner = planner
        self._known = planner.known
        self._container = container
        self._wanted = wanted
        self._holes = container.values.all_holes()
        self._copies: dict[int, Recipe] = {id(container.value): container.itself}
        self._positions: dict[int, deque[int]] = {}  # Of moved and skipped items, by their ids.
        self._position_of: dict[Any, int] = {}
        for position in sorted([*self._holes, *container.skipped]):
            self._positions.setdefault(id(container.items[position]), deque()).append(position)
            self._position_of[container.keys[position]] = position
        # Only in a batch. Equal scalars may be one object, so their keys tell them apart.
        self._moves_scalars = any(type(container.items[at]) in SCALARS for at in self._holes)
        self.recipe = self._copy(container.value, 0)

    def add_computed_fields(self) -> None:
        """A field that a property or a descriptor keeps elsewhere is not among the attributes."""
        recipe, container = self.recipe, self._container
        for position, (name, item) in enumerate(zip(container.keys, container.items, strict=True)):
            is_computed = hasattr(type(inspect.getattr_static(recipe.cls, name, None)), "__set__")
            if id(item) not in self.seen and (is_computed or position in self._holes):
                target = self._holes.get(position)
                recipe.add_attribute(partial(_set_attribute, name), item, target)

    def _copy(self, value: Any, depth: int) -> Instance:
        cls = type(value)
        keys, stored = _stored_in(value)
        recipe = Instance(cls, _base_of(cls), keys, Values([], {}))
        self._copies.setdefault(id(value), recipe)
        if depth and len(stored) > _MOST_LOOKED_AT and self._container.kind is not Kind.MAPPING:
            self._planner.shared_copies[id(value)] = recipe
        recipe.items = self._values(keys, stored, depth)
        state = [each for each in _state_of(value) if not self._is_stale(cls, each[0], each[2])]
        state.sort(key=lambda each: type(each[2]) in _METHODS)  # After what they may be bound to.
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
            self._planner.is_array(each) and id(each) not in self._known
            for each in (value, *contents_of(value))
        )

    def _values(self, keys: Sequence[Any], kept: list[Any], depth: int) -> Values:
        if self._container.kind is not Kind.SEQUENCE:
            self.seen.update(map(id, kept))
        holes = {}
        has_objects = not SCALARS.issuperset(map(type, kept))
        if self._moves_scalars or (has_objects and self._is_worth_reading(kept)):
            for position, (key, value) in enumerate(zip(keys, kept, strict=True)):
                if (target := self._target(key, value, depth + 1)) is not None:
                    holes[position], kept[position] = target, None
        return Values(kept, holes)

    def _is_worth_reading(self, values: list[Any]) -> bool:
        """A big collection, such as an index, is copied shallowly unless it leads to an item."""
        if len(values) <= _MOST_LOOKED_AT or not self._known.keys().isdisjoint(map(id, values)):
            return True
        return any(map(self._points_at_an_item, values[:: len(values) // _SAMPLES]))

    def _target(self, key: Any, value: Any, depth: int) -> Target | None:
        cls = type(value)
        if cls in SCALARS:
            position = self._position_of.get(key) if self._moves_scalars else None
            is_item = position is not None and self._container.items[position] is value
            return self._holes.get(position) if position is not None and is_item else None
        if id(value) in self._positions:
            return self._holes.get(self._choose(key, value))
        if copied := self._copies.get(id(value)) or self._planner.shared_copies.get(id(value)):
            return copied
        if id(value) in self._known:
            self.seen.update(map(id, _stored_in(value)[1]) if cls is dict else ())
            return self._known[id(value)]
        is_small = cls is dict and len(value) <= _MOST_LOOKED_AT and depth <= _MOST_DEPTH
        if is_small and not self._moves_scalars and SCALARS.issuperset(map(type, value.values())):
            # A `state_dict` has one of these for each module, and they need no closer look.
            self.saw_collection = True
            self.seen.update(map(id, value.values()))
            plain = self._copies[id(value)] = Instance(
                dict, dict, [*value], Values([*value.values()], {})
            )
            return plain
        if self._planner.is_array(value):
            self._planner.on_left_behind(value)
        elif _is_store(cls) or isinstance(value, os.PathLike):
            self.saw_store = True
        elif cls in _METHODS:
            return self._rebound(value)
        elif depth > _MOST_DEPTH:
            pass
        elif _is_collection(cls):
            self.saw_collection = True
            return self._copy(value, depth)
        elif _base_of(cls) in (object, SimpleNamespace) and self._points_at_an_item(value):
            return self._copy(value, depth)
        return None

    def _choose(self, key: Any, value: object) -> int:
        """Choose among the copies of an array that was given twice: by key, or else in turn."""
        position = self._position_of.get(key)
        if position is None or self._container.items[position] is not value:
            positions = self._positions[id(value)]
            position = positions[0]
            positions.rotate(-1)
        return position

    def _points_at_an_item(self, value: object) -> bool:
        return any(
            id(each) in self._wanted or self._known.get(id(each)) is not None
            for each in contents_of(value)
        )

    def _rebound(self, method: Any) -> Target | None:
        owner = self._copies.get(id(method.__self__)) or self._known.get(id(method.__self__))
        if owner is None:
            return None
        if isinstance(method, MethodType):
            return Call(lambda pair: MethodType(*pair), Values([method.__func__, None], {1: owner}))
        return Call(lambda pair: getattr(*pair), Values([None, method.__name__], {0: owner}))


def differing_state(
    samples: list[Any], keys: Sequence[Any], items: list[Any]
) -> list[tuple[Setter, list[Any]]]:
    """Each attribute on which the samples differ, and all their values of it.

    `items` are the first sample's. An attribute that holds those is the container's own storage.
    """
    states = [{name: value for name, _, value in _state_of(each)} for each in samples]
    objects = {id(each) for each in (samples[0], *items) if type(each) not in SCALARS}
    differing = []
    for name, setter, first in _state_of(samples[0]):
        held = set(map(id, (first, *contents_of(first))))
        is_storage = not objects.isdisjoint(held) or name in keys or name.lstrip("_") in keys
        if is_storage or callable(first) or (len(held) > 1 and held.issuperset(map(id, items))):
            continue
        values = [state.get(name) for state in states]
        if not all(are_equal(first, each) for each in values):
            differing.append((setter, values))
    return differing


def are_equal(one: object, other: object) -> bool:
    """False unless they plainly are, since an array's `==` gives an array, or raises."""
    try:
        return one is other or (type(one) is type(other) and bool(one == other))
    except Exception:
        return False


def shallow_copy(value: object) -> Instance:
    """A recipe for an object that shares all of this one's items and attributes."""
    keys, stored = _stored_in(value)
    recipe = Instance(type(value), _base_of(type(value)), keys, Values(stored, {}))
    for _, setter, attribute in _state_of(value):
        recipe.add_attribute(setter, attribute)
    return recipe


def contents_of(value: object, depth: int = 2) -> Iterator[Any]:
    """Its first attributes and items, and the first items of any collections among those."""
    if type(value) in SCALARS or isinstance(value, type | ModuleType):
        return
    stored = dict.values(value) if isinstance(value, dict) else value
    inside = list(islice(stored, _MOST_LOOKED_AT)) if isinstance(value, _BUILT_IN) else []  # type: ignore[call-overload]
    inside += [each for _, _, each in islice(_state_of(value), _MOST_LOOKED_AT)]
    yield from inside
    for each in inside if depth > 1 else ():
        if isinstance(each, _BUILT_IN):
            yield from islice(contents_of(each, depth - 1), _MOST_LOOKED_AT)


@per_class
def _is_store(cls: type) -> bool:
    return any(callable(getattr(cls, name, None)) for name in _STORE_METHODS)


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
def slots_of(cls: type) -> list[MemberDescriptorType]:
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
    for slot in slots_of(type(value)):
        with suppress(AttributeError):  # The slot was never set.
            yield slot.__name__, slot.__set__, slot.__get__(value)
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return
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
