"""Hypothesis strategies for views."""

from hypothesis import strategies as st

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
