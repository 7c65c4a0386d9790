"""Turns samples that share one structure into a column for each of its leaves."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from .kinds import SCALARS, Kind, kind_of
from .recipes import Target, Values
from .tree import Node, Place, Tree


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
        self, samples: list[Any], is_array: Callable[[Any], bool], name: str, skip: Collection[Any]
    ) -> None:
        self._samples = samples
        self._name = name
        first = None if is_list_of_scalars(samples[0]) else samples[0]
        super().__init__(first, np.ndarray, is_array, f"{name}: sample 0", skip)

    def _values_of(self, node: Node, items: list[Any], ancestors: list[int]) -> Values:
        holes: dict[int, Target] = {}
        skipped = self._skipped_in(node)
        for position, item in enumerate(items):
            kind = kind_of(type(item))
            if (
                kind is None
                or position in skipped
                or is_list_of_scalars(item)
                or (kind is not Kind.CUSTOM and self._is_array(item))
            ):
                holes[position] = len(self.leaves)
                self.leaves.append(item)
            else:
                holes[position] = self._walk(item, kind, node.path_to(position), ancestors)
        return Values([None] * len(items), holes)

    def columns(self) -> list[Column]:
        """In the order of `leaves`."""
        samples, self._samples = self._samples, []
        if self._root is None:
            return [Column(samples, None, (), False)]
        return list(self._columns_in(self._root, samples, ()))

    def _columns_in(
        self, node: Node, samples: list[Any], keys: tuple[Any, ...]
    ) -> Iterator[Column]:
        rows = [
            self._items_like(
                node, sample, f"{self._name}: sample {number}", "sample 0", may_skip=False
            )
            for number, sample in enumerate(samples)
        ]
        skipped = self._skipped_in(node)
        for position, values in enumerate(zip(*rows, strict=True)):
            target = node.values.holes[position]
            inner = ((node.names or node.keys)[position], *keys)
            if isinstance(target, Node):
                yield from self._columns_in(target, list(values), inner)
            else:
                yield Column(list(values), Place(node, position), inner, position in skipped)


def is_list_of_scalars(value: object, depth: int = 64) -> bool:
    if type(value) is not list or not depth:
        return False
    return SCALARS.issuperset(map(type, value)) or all(
        is_list_of_scalars(each, depth - 1) for each in value
    )
