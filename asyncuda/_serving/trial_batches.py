"""The batches that a batcher tries at its entry, all made from the one example.

An index that is out of range would lose the device, so they stay near to the example.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .batch_sizes import Shapes
from .samples import BATCHER, Parts, Samples

_NEIGHBOURS = 3
_MOST_TRIES = 32  # A shuffle of few values often changes nothing.


class Trial(NamedTuple):
    samples: list[Parts]
    length: int  # That of the batch.
    may_fail: bool = False  # If no request would ever give `fn` a batch like it.
    own_length: int | None = None  # Of the row that is looked at, if that is not the example.


class Example:
    def __init__(self, samples: Samples, shapes: Shapes, parts: Parts, length: int) -> None:
        self._samples, self._longest, self._parts = samples, shapes.longest, parts
        # It is tried where a batch has several rows, and so that there are two lengths to compare.
        roomy = sum(rows > 1 for rows in shapes.most_rows) or len(shapes.lengths)
        bucket = max(0, min(shapes.bucket_of(length), len(shapes.lengths) - 2, roomy - 1))
        self._usual, self._most_rows = shapes.lengths[bucket], shapes.most_rows[bucket]
        tried = min(length, self._usual)
        self.length = length
        self.tried_length = (tried + 1) // 2 if tried == shapes.longest else tried

    def cut(self, length: int) -> Parts:
        """Its integers may be the length, or positions, so those come down with it."""
        parts = self._parts.copy()
        for at in self._samples.arrays if length < self.length else ():
            _, dtype, _, fill = self._samples.fields[at]
            if fill is not None:
                parts[at] = parts[at][: length * len(fill)]
            values = np.frombuffer(parts[at], dtype)
            if dtype.kind in "iu" and values.max(initial=0) >= max(length, 2):  # It is no mask.
                values = values.copy()
                values[(length <= values) & (values < self.length)] = length - 1
                values[values == self.length] = length
                parts[at] = values.tobytes()
        return parts

    def trials(self, *, checks: bool) -> dict[str, Trial]:
        usual, own, rows = self._usual, self.tried_length, min(1 + _NEIGHBOURS, self._most_rows)
        example = self.cut(own)
        trials = {
            "alone": Trial([example], usual),
            "equals": Trial([example] * max(rows, 2), usual, may_fail=rows == 1),
        }
        if checks and rows == 1:
            trials["again"] = trials["alone"]
        elif checks and (others := self._others(example, rows - 1)):
            trials["others"] = Trial([*(others * rows)[: rows - 1], example], usual)
        if checks and rows > 1:
            # Beside the example, a lesser row shows a maximum over the batch, and a sort of it.
            length = (own + 1) // 2
            lesser = self._lesser(length)
            pairs = [lesser, lesser], [lesser, example], [example, lesser]
            for name, pair in zip(("lesser", "lesser first", "lesser last"), pairs, strict=True):
                trials[name] = Trial(pair, usual, may_fail=True, own_length=length)
        if usual != self._longest:
            trials["padded"] = Trial([example], self._longest)
        if 0 < own < usual:  # A maximum or an LSTM is upset by any padding alike.
            trials["unpadded"] = Trial([example], own, may_fail=True)
        return trials

    def _lesser(self, length: int) -> Parts:
        """Cut to that length, with half of its text, and with values that are half as great."""
        parts = self.cut(length)
        for at, (_, dtype, shape, fill) in enumerate(self._samples.fields):
            if type(part := parts[at]) is str:
                parts[at] = part[: (len(part) + 1) // 2]
            elif dtype is not None and (values := np.frombuffer(part, dtype)).size:
                steps = values.reshape(shape if fill is None else (-1, *shape))
                parts[at] = _shrunk(steps, 0.5, is_sequence=fill is not None).tobytes()
        return parts

    def _others(self, example: Parts, count: int) -> list[Parts]:
        samples, dice, others = self._samples, np.random.default_rng(0), []
        for _ in range(_MOST_TRIES):
            parts = example.copy()
            for at in samples.arrays:
                _, dtype, shape, fill = samples.fields[at]
                values = np.frombuffer(parts[at], dtype)
                if values.size:
                    steps = values.reshape(shape if fill is None else (-1, *shape))
                    is_sequence = fill is not None and len(steps) > 1
                    parts[at] = _varied(steps, dice, is_sequence=is_sequence).tobytes()
            if any(parts[at] != example[at] for at in samples.arrays):
                others.append(parts)
            if len(others) == count:
                break
        # Samples of nothing but single numbers may go unchecked.
        if not others and samples.has_axes():
            raise ValueError(
                f"{BATCHER}: the example's values are all alike, so it cannot show whether one "
                "request affects another. Pass a realistic one, such as a real sentence's tokens, "
                "or check=False."
            )
        return others


def _varied(values: NDArray[Any], dice: np.random.Generator, *, is_sequence: bool) -> NDArray[Any]:
    """A sequence's steps are of one kind, so they are shuffled."""
    noise = dice.uniform(0.5, 1, values.shape)
    values = dice.permutation(values) if is_sequence else values
    shrunk = _shrunk(values, noise, is_sequence=is_sequence)
    if _is_float(values):
        return shrunk if (shrunk != values).any() else np.asarray(noise).astype(values.dtype)
    are_flags = shrunk is values and not is_sequence and values.dtype.kind in "biu"
    return dice.permutation(values.ravel()) if are_flags else shrunk


def _shrunk(values: NDArray[Any], share: Any, *, is_sequence: bool) -> NDArray[Any]:
    """Places may be columns, each with ids of its own that count from 0 or 1, so none grows.

    A sequence's ids are left alone. So are small ones and the most common, which may be special.
    """
    if _is_float(values):
        scaled = np.where(values >= 1, np.maximum(values * share, 1), values * share)
        return np.asarray(scaled).astype(values.dtype)
    if is_sequence or values.dtype.kind not in "biu":
        return values
    distinct, counts = np.unique(values, return_counts=True)
    is_free = (values > 1) & (values >= distinct[len(distinct) // 2])
    if counts.max() > 1:
        is_free &= values != distinct[counts.argmax()]
    if not is_free.any():  # Flags, or a board's cells.
        return values
    shrunk = np.minimum(np.maximum(values * share, 1).astype(values.dtype), values)
    return np.where(is_free, shrunk, values)


def _is_float(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "fc" or "float" in values.dtype.name
