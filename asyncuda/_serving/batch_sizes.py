"""The shapes of a batcher's batches."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

from .._util import brief, whole_number
from .samples import BATCHER

_LARGEST_BATCH, _LONGEST = 1 << 16, 1 << 24


class Shapes:
    """Each length has a bucket, numbered from the shortest. With no lengths, there is one of 0."""

    def __init__(self, max_batch: Any, lengths: Any, max_tokens: Any, pad: object) -> None:
        max_batch = whole_number(max_batch, f"{BATCHER}: max_batch", 1, _LARGEST_BATCH)
        if (lengths is None) != (pad is None) or (lengths is None and max_tokens is not None):
            raise ValueError(
                f"{BATCHER}: lengths= and pad= go together, and max_tokens= needs both, as in "
                "lengths=(32, 64, 128), pad=0."
            )
        self.lengths = [0]
        if lengths is not None:
            given = list(lengths) if isinstance(lengths, Iterable) else []
            if not given:
                raise TypeError(f"{BATCHER}: lengths must be some integers, not {brief(lengths)}.")
            what = f"{BATCHER}: each of lengths"
            self.lengths = sorted({whole_number(each, what, 1, _LONGEST) for each in given})
        self.longest = self.lengths[-1]
        budget = max_batch * self.longest
        if max_tokens is not None:
            what = f"{BATCHER}: max_tokens, for a length of {self.longest:,},"
            budget = whole_number(max_tokens, what, self.longest)
        sizes = [1 << power for power in range((max_batch - 1).bit_length())] + [max_batch]
        self.sizes = [[size for size in sizes if size * each <= budget] for each in self.lengths]
        self.most_rows = [each[-1] for each in self.sizes]

    def bucket_of(self, length: int) -> int:
        return bisect_left(self.lengths, length)

    def rows_for(self, count: int, bucket: int) -> int:
        return self.sizes[bucket][bisect_left(self.sizes[bucket], count)]

    def biggest_first(self) -> list[tuple[int, int]]:
        """Each shape's rows and length. In this order, the rest fit in the first one's memory."""
        pairs = zip(self.sizes, self.lengths, strict=True)
        shapes = [(rows, length) for sizes, length in pairs for rows in sizes]
        return sorted(shapes, key=lambda at: (at[0] * max(at[1], 1), at[1]), reverse=True)
