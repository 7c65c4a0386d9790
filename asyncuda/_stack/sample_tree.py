"""Turns samples that share one structure into a column for each of its leaves."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._structures.kinds import SCALARS, Kind, kind_of
from .._structures.recipes import Instance, Setter, Target, Values
from .._structures.state import differing_state, shallow_copy
from .._structures.tree import MOST_DEPTH, PLAIN, Node, Place, Tree
from .._util import brief

_TORCH_SIZE = ("torch", "Size")


class Column(NamedTuple):
    values: list[Any]  # One for each sample.
    place: Place | None  # None if the samples are no structures.
    keys: tuple[Any, ...]  # Those that lead to it, innermost first.
    is_skipped: bool

    @property
    def path(self) -> str:
        return self.place.path if self.place else ""


class SampleTree(Tree):
    """The first sample's structure. Its leaves are all values that are no containers.

    A list of scalars, or of such lists, is one leaf, as `np.stack` would have it.
    """

    def __init__(
        self,
        samples: list[Any],
        is_array: Callable[[Any], bool],
        name: str,
        skip: Collection[Any],
        whole: Collection[str] = (),
    ) -> None:
        """The containers at the paths in `whole` are leaves too."""
        # By position, the leaves that `rebuild` is not given.
        self.lists: dict[int, list[Any]] = {}
        self._whole = whole
        self._samples = samples
        self._name = name
        self._differing: dict[Node, list[tuple[Setter, list[Any]]]] = {}
        first = None if "" in whole or is_list_of_scalars(samples[0]) else samples[0]
        super().__init__(first, np.ndarray, is_array, f"{name}: sample 0", skip)

    def _skipped_in(self, node: Node) -> Collection[int]:
        """A sample that is a plain tuple or list has only positions to name its parts by."""
        if node.path or node.names or not self._skip:
            return super()._skipped_in(node)
        return {position for position in range(len(node.keys)) if position in self._skip}

    def _values_of(self, node: Node, items: list[Any], ancestors: list[int]) -> Values:
        holes: dict[int, Target] = {}
        skipped = self._skipped_in(node)
        for position, item in enumerate(items):
            kind = kind_of(type(item))
            if (
                kind is None
                or position in skipped
                or is_list_of_scalars(item)
                or (self._whole and node.path_to(position) in self._whole)
                or (kind is not Kind.CUSTOM and self._is_array(item))
            ):
                holes[position] = len(self.leaves)
                self.leaves.append(item)
            else:
                holes[position] = self._walk(item, kind, node.path_to(position), ancestors)
        return Values([None] * len(items), holes)

    def list_lengths(self) -> dict[str, int]:
        """By path, for the plain lists that are not leaves."""
        return {node.path: len(node.keys) for node, *_ in self._walked if node.cls is list}

    def columns(self) -> list[Column]:
        """In the order of `leaves`."""
        samples, self._samples = self._samples, []
        if self._root is None:
            return [Column(samples, None, (), False)]
        return list(self._columns_in(self._root, samples, ()))

    def plan_rebuilding(self, on_left_behind: Callable[[str, Any], None]) -> None:
        """An attribute on which the samples differ becomes a list, as an item would."""
        for at, (node, first, items) in enumerate(self._walked):
            if node.kind is Kind.CUSTOM and self._differing.get(node):
                self._walked[at] = node, self._merged(node, shallow_copy(first)).make([], {}), items
        super().plan_rebuilding(on_left_behind)
        for node in self._differing:
            if isinstance(node.recipe, Instance) and node.recipe.cls is node.cls:
                self._merged(node, node.recipe)

    def rebuild(self, arrays: list[Any]) -> Any:
        for position, values in self.lists.items():
            arrays = [*arrays[:position], values, *arrays[position:]]
        return super().rebuild(arrays)

    def place_of(self, leaf: int) -> Place | None:
        for position in self.lists:
            leaf += position <= leaf
        return super().place_of(leaf)

    def _merged(self, node: Node, recipe: Instance) -> Instance:
        for setter, values in self._differing[node]:
            recipe.add_attribute(setter, values)
        return recipe

    def _columns_in(
        self, node: Node, samples: list[Any], keys: tuple[Any, ...]
    ) -> Iterator[Column]:
        are_dicts = node.cls is dict and set(map(type, samples)) == {dict}
        are_alike = are_dicts and list(map(list, samples)).count(list(node.keys)) == len(samples)
        rows: list[Any] = list(map(dict.values, samples)) if are_alike else []
        for number, sample in () if are_alike else enumerate(samples):
            what = f"{self._name}: sample {number}"
            try:
                if type(sample) is not node.cls and is_list_of_scalars(sample):
                    raise TypeError(
                        f"{what}{node.path} must be a {node.cls.__name__} like sample 0, not "
                        f"{type(sample).__name__}."
                    )
                rows.append(self._items_like(node, sample, what, "sample 0", may_skip=False))
            except (TypeError, ValueError) as error:
                if keys:
                    way = f"To have them in a list, pass skip={brief([keys[0]])}."
                    error.args = (f"{error} {way}",)
                raise
        if node.cls not in PLAIN:
            self._differing[node] = differing_state(samples, node.keys, rows[0])
        skipped = self._skipped_in(node)
        for position, values in enumerate(zip(*rows, strict=True)):
            target = node.values.holes[position]
            inner = ((node.names or node.keys)[position], *keys)
            if isinstance(target, Node):
                yield from self._columns_in(target, list(values), inner)
            else:
                yield Column(list(values), Place(node, position), inner, position in skipped)


def is_list_of_scalars(value: Any, depth: int = MOST_DEPTH) -> bool:
    """Its rows may be tuples, as boxes often are. A tensor's shape counts as a list."""
    cls = type(value)
    is_row = cls is tuple and depth < MOST_DEPTH
    if not (depth and (cls is list or is_row or (cls.__module__, cls.__name__) == _TORCH_SIZE)):
        return False
    return SCALARS.issuperset(map(type, value)) or all(
        is_list_of_scalars(each, depth - 1) for each in value
    )
