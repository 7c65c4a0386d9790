"""The batches that a batcher tries at its entry, all made from the one example.

An index that is out of range would lose the device, so they stay near to the example.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .samples import BATCHER, Parts, Samples
from .shapes import Shapes

_NEIGHBOURS = 3
_MOST_TRIES = 32  # A shuffle of few values often changes nothing.


class Trial(NamedTuple):
    samples: list[Parts]  # The last is the one whose answer is looked at.
    length: int  # That of the batch.
    may_fail: bool = False  # If no request would ever give `fn` a batch like it.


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
        elif checks and str in map(type, example):
            # The function tokenizes for itself, and may pad the shorter text to the longer.
            half = [each[: (len(each) + 1) // 2] if type(each) is str else each for each in example]
            trials["half"] = Trial([half], usual, may_fail=True)
            trials["half, beside the whole"] = Trial([example, half], usual, may_fail=True)
        if usual != self._longest:
            trials["padded"] = Trial([example], self._longest)
        if 0 < own < usual:  # A maximum or an LSTM is upset by any padding alike.
            trials["unpadded"] = Trial([example], own, may_fail=True)
        return trials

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
    """A sequence's steps are of one kind, so they are shuffled.

    Other places may be columns, each with ids of its own that count from 0 or 1, so values only
    shrink there. Small ids and the most common one may be special tokens, and are left alone.
    """
    noise = dice.uniform(0.5, 1, values.shape)
    values = dice.permutation(values) if is_sequence else values
    if values.dtype.kind in "fc" or "float" in values.dtype.name:
        scaled = np.where(values >= 1, np.maximum(values * noise, 1), values * noise)
        return np.asarray(scaled if (scaled != values).any() else noise).astype(values.dtype)
    if is_sequence or values.dtype.kind not in "biu":
        return values
    distinct, counts = np.unique(values, return_counts=True)
    is_free = (values > 1) & (values >= distinct[len(distinct) // 2])
    if counts.max() > 1:
        is_free &= values != distinct[counts.argmax()]
    if not is_free.any():  # Flags, or a board's cells.
        return dice.permutation(values.ravel())
    shrunk = np.minimum(np.maximum(values * noise, 1).astype(values.dtype), values)
    return np.where(is_free, shrunk, values)
