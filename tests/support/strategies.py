"""Hypothesis strategies for views."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from asyncuda._arrays.array import view_of
from asyncuda._arrays.layout import view_layout

from .data import random_bytes

shapes = st.lists(st.integers(1, 7), max_size=4).map(tuple)


@st.composite
def windows(draw, shape):
    """The shape of a bigger array, and the key that takes a view of `shape` from it."""
    outer, key = [], []
    for count in shape:
        step = draw(st.sampled_from([1, 1, 1, 2, 3, -1, -2]))
        before, after = (draw(st.sampled_from([0, 0, 1, 2])) for _ in range(2))
        last = before + (count - 1) * abs(step)
        outer.append(last + 1 + after)
        backwards = slice(last, before - 1 if before else None, step)
        key.append(slice(before, last + 1, step) if step > 0 else backwards)
    return tuple(outer), (*key, ...)


class Scrambling(NamedTuple):
    """How to take a view whose axes are permuted, stepped and reversed."""

    outer: tuple
    key: tuple
    order: tuple

    def of(self, whole):
        return whole[self.key].transpose(self.order)


@st.composite
def scramblings(draw, shape):
    order = draw(st.permutations(range(len(shape))))
    outer, key = draw(windows([shape[axis] for axis in order]))
    return Scrambling(outer, key, tuple(np.argsort(order).tolist()))


def device_view(x, scrambling):
    """A DeviceArray has no transpose, though it may borrow a tensor that is transposed."""
    view = x[scrambling.key]
    shape, strides = (
        tuple(each[at] for at in scrambling.order) for each in (view.shape, view.strides)
    )
    return view_of(view, view_layout(view.dtype, shape, strides, 0, 0, False), 0)


@st.composite
def scrambled(draw, shape, dtype):
    scrambling = draw(scramblings([max(count, 1) for count in shape]))
    whole = random_bytes(scrambling.outer, dtype, draw(st.integers(0, 99)))
    return scrambling.of(whole)[(*map(slice, shape), ...)]
