"""The batches that a batcher tries at its entry, all made from the one example.

An index that is out of range would lose the device, so an integer here is never greater than the
example's greatest in the same column.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .samples import BATCHER, Parts, Samples
from .shapes import Shapes

_NEIGHBOURS = 3
_SHORT = 2  # Padding weighs most on a short sample, even where the example's answer is a sure one.


class Trial(NamedTuple):
    samples: list[Parts]  # The last is the one whose answer is looked at.
    length: int  # That of the batch.
    own_length: int
    may_fail: bool = False  # If no request would ever give `fn` a batch like it.


class Example:
    def __init__(self, samples: Samples, parts: Parts, length: int) -> None:
        self.length = length
        self._samples, self._parts = samples, parts

    def cut(self, length: int) -> Parts:
        """Its integers may be the length, or positions, so those come down with it."""
        parts = self._parts.copy()
        for at in self._samples.arrays if length < self.length else ():
            _, dtype, _, fill = self._samples.fields[at]
            if fill is not None:
                parts[at] = parts[at][: length * len(fill)]
            values = np.frombuffer(parts[at], dtype).copy()
            if dtype.kind in "iu" and values.max(initial=0) >= max(length, 2):  # It is no mask.
                values[(length <= values) & (values < self.length)] = length - 1
                values[values == self.length] = length
                parts[at] = values.tobytes()
        return parts

    def trials(self, shapes: Shapes, *, checks: bool) -> dict[str, Trial]:
        lengths, most_rows = shapes.lengths, shapes.most_rows
        # It is cut to where a batch has several rows, and so that there are two lengths to compare.
        roomy = sum(rows > 1 for rows in most_rows) or len(lengths)
        bucket = max(0, min(shapes.bucket_of(self.length), len(lengths) - 2, roomy - 1))
        usual, rows = lengths[bucket], min(1 + _NEIGHBOURS, most_rows[bucket])
        own = min(self.length, usual)
        if own == shapes.longest:
            own = (own + 1) // 2
        example = self.cut(own)
        trials = {
            "alone": Trial([example], usual, own),
            "equals": Trial([example] * max(rows, 2), usual, own, may_fail=rows == 1),
        }
        if checks and rows == 1:
            trials["again"] = trials["alone"]
        elif checks and (others := self._others(example, 8 * rows)):
            trials["others"] = Trial([*(others * rows)[: rows - 1], example], usual, own)
        if usual != shapes.longest:
            trials["padded"] = Trial([example], shapes.longest, own)
        if 0 < own < usual:  # A maximum or an LSTM is upset by any padding alike.
            trials["unpadded"] = Trial([example], own, own, may_fail=True)
        if checks and own > _SHORT:
            trials["short"] = Trial([self.cut(_SHORT)], usual, _SHORT, may_fail=True)
            trials["short, unpadded"] = trials["short"]._replace(length=_SHORT)
        return trials

    def _others(self, example: Parts, tries: int) -> list[Parts]:
        samples, dice, others = self._samples, np.random.default_rng(0), []
        for _ in range(tries):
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
        # Shuffling cannot change single numbers, so samples of nothing else go unchecked.
        if not others and samples.has_axes():
            raise ValueError(
                f"{BATCHER}: shuffling the example's values changes nothing, so it cannot show "
                "whether one request affects another. Pass a realistic one, such as a real "
                "sentence's tokens, or check=False."
            )
        return others


def _varied(values: NDArray[Any], dice: np.random.Generator, *, is_sequence: bool) -> NDArray[Any]:
    """A sequence's steps are of one kind. Other places may be columns, with ids of their own."""
    values = dice.permutation(values) if is_sequence else values
    if values.dtype.kind in "fc" or "float" in values.dtype.name:
        # Scaling keeps signs, which a logarithm may need. Zeros can only be added to.
        noise = dice.uniform(0.5, 1, values.shape)
        return np.asarray(values * noise if values.any() else noise).astype(values.dtype)
    if is_sequence or values.dtype.kind not in "biu":
        return values
    mixed = dice.permutation(values.ravel()).reshape(values.shape)
    return np.where((mixed >= 0) & (mixed < values), mixed, values)
