"""Makes a copy's result when it is first wanted, on the thread that wants it."""

from collections.abc import Callable, Collection
from typing import Any

from .._structures.tree import Outline, Tree, name_the_leaf

Convert = Callable[[Any], object]


class Result:
    """If `convert` raises, the next waiter goes on from there."""

    __slots__ = ("_arrays", "_convert", "_done", "_kept", "_name", "_prepare", "_tree")

    def __init__(
        self,
        name: str,
        tree: Tree | Outline,
        arrays: list[Any],
        convert: Convert | None,
        prepare: Callable[[], object] | None = None,
        kept: Collection[int] = (),
    ) -> None:
        """`prepare` comes first, and must be safe to repeat. Those in `kept` are not converted."""
        self._name, self._tree, self._arrays = name, tree, arrays
        self._convert, self._prepare, self._kept = convert, prepare, kept
        self._done: list[object] = []

    def make(self) -> Any:
        arrays, convert, tree = self._arrays, self._convert, self._tree
        if self._prepare is not None:
            self._prepare()
        if convert is not None:
            done = self._done
            try:
                for at in range(len(done), len(arrays)):
                    done.append(arrays[at] if at in self._kept else convert(arrays[at]))
            except Exception as error:
                if place := tree.place_of(len(done)):
                    name_the_leaf(error, f"{self._name}: convert", place, may_skip=True)
                raise
            arrays = done
        return tree.rebuild(arrays)
