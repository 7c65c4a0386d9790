"""The planner, views and regions against NumPy, with no device."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from support import random_bytes
from support.strategies import shapes, windows

from asyncuda._arrays import views
from asyncuda._arrays.layout import new_layout
from asyncuda._copies.axis_order import order_axes
from asyncuda._scheduler.byte_set import ByteSet
from asyncuda._scheduler.region import Offsets, Region
from asyncuda._scheduler.region_index import RegionIndex


def offsets_of(side, base):
    steps = [[i * stride for i in range(count)] for count, stride in reversed(side.axes)]
    starts = [side.address - base + sum(each) for each in itertools.product(*steps)]
    return (np.array(starts)[:, None] + np.arange(side.run)).ravel()


@settings(max_examples=300)
@given(st.data(), shapes, st.sampled_from(["u1", "u2", "u8", "V3"]), st.booleans())
def test_a_plan_moves_the_view_and_no_other_byte(data, shape, dtype, other_is_host):
    (to_shape, to_key), (from_shape, from_key) = (data.draw(windows(shape)) for _ in range(2))
    order = data.draw(st.permutations(range(len(shape))))
    target = random_bytes(to_shape, dtype)
    source = random_bytes([from_shape[axis] for axis in order], dtype, seed=1)
    view = source.transpose(np.argsort(order))[from_key]
    expected = target.copy()
    expected[to_key] = view

    plan = order_axes(
        shape, target.itemsize, target[to_key].strides, view.strides, other_is_host=other_is_host
    )

    moved = source.reshape(-1).view("u1")[
        offsets_of(plan.other, source.ctypes.data - view.ctypes.data)
    ]
    target.reshape(-1).view("u1")[
        offsets_of(plan.device, target.ctypes.data - target[to_key].ctypes.data)
    ] = moved
    assert target.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("key", "copies"),
    [
        (np.s_[...], 1),
        (np.s_[..., :5], 1),
        (np.s_[..., ::2], 1),
        (np.s_[:, 1], 1),
        (np.s_[:, :2, :, :5], 2 * 6),  # The long first axis becomes the rows.
        (np.s_[::-1], 100),
    ],
)
def test_it_takes_the_fewest_copies(key, copies):
    view = np.empty((100, 3, 6, 8), "f4")[key]
    tight = np.empty(view.shape, "f4")
    plan = order_axes(view.shape, 4, tight.strides, view.strides, other_is_host=False)
    assert plan.copies == copies


def addresses(shape, strides, offset):
    return offset + np.tensordot(np.array(strides, int), np.indices(shape), 1)


@settings(max_examples=300)
@given(st.data(), shapes, st.sampled_from([None, 16, 48]))
def test_slicing_and_reshaping_follow_numpy(data, shape, row_align):
    layout = new_layout(shape, "i2", row_align)
    key = data.draw(basic_indices(shape, allow_newaxis=True))
    view, offset = views.sliced(layout, key)
    expected = np.asarray(addresses(shape, layout.strides, 0)[key])
    assert np.array_equal(addresses(view.shape, view.strides, offset), expected)

    new_shape = data.draw(
        st.sampled_from([(-1,), (*view.shape[:1], -1), (-1, *view.shape[-1:], 1)])
    )
    if view.size:
        stand_in = np.lib.stride_tricks.as_strided(
            np.empty(9999, "i2")[5000:], view.shape, view.strides
        )
        if np.may_share_memory(stand_in.reshape(new_shape), stand_in):
            shaped = views.reshaped(view, new_shape)
            got = addresses(shaped.shape, shaped.strides, offset)
            assert np.array_equal(got, expected.reshape(new_shape))
        else:
            with pytest.raises(ValueError, match="without a copy"):
                views.reshaped(view, new_shape)


@settings(max_examples=300)
@given(st.lists(basic_indices((6, 8), allow_ellipsis=False), min_size=2, max_size=6))
def test_regions_agree_with_sets_of_bytes(keys):
    layout, regions, sets = new_layout((6, 8), "u1"), [], []
    for key in keys:
        view, offset = views.sliced(layout, key)
        if view.size:
            regions.append(view.region(4096 + offset))
            sets.append(set(addresses(view.shape, view.strides, offset).ravel()))
    index = RegionIndex()
    for number, region in enumerate(regions):
        index.add(number, region)
    for region, own in zip(regions, sets, strict=True):
        assert set(index.overlapping(region)) == {n for n, each in enumerate(sets) if own & each}
    if len(regions) > 2:
        bare = (sets[0] & sets[1]).difference(*sets[2:])
        left = functools.reduce(ByteSet.without, regions[2:], ByteSet((regions[0],)))
        assert left.overlaps(regions[1]) == bool(bare)
    assert not index.overlapping(Region(0, 4096))


def test_tangled_regions_agree_with_sets_of_bytes():
    random = np.random.default_rng(0)

    def draw():
        strides = random.choice([-48, 6, 12, 24, 48, 50, 96, 480], random.choice([0, 1, 1, 1, 2]))
        axes = [(int(random.integers(1, 6)), int(stride)) for stride in strides]
        start, run = int(random.integers(4000, 4200)), int(random.choice([1, 2, 5, 20, 150]))
        region = Region(start, run, axes)
        held = addresses(*zip((run, 1), *axes, strict=True), start).ravel()
        if random.random() < 0.2:
            rows, stride = random.integers(0, 9, 3), int(random.choice([-48, 48, 100]))
            region = region.repeated_at(Offsets(rows, int(rows.min()), int(rows.max()), stride))
            held = (held + rows[:, None] * stride).ravel()
        return region, set(held.tolist())

    for _ in range(300):
        regions, sets = zip(*(draw() for _ in range(12)), strict=True)
        index, left, expected = RegionIndex(), ByteSet(regions[:1]), sets[0]
        for number, region in enumerate(regions):
            index.add(number, region)
        for region, own in zip(regions[1:], sets[1:], strict=True):
            meeting = {number for number, each in enumerate(sets) if own & each}
            assert set(index.overlapping(region)) == meeting
            assert left.overlaps(region) == bool(expected & own)
            left, expected = left.without(region), expected - own
            runs = [left.runs] if left.runs else [piece.runs() for piece in left.pieces]
            spans = (range(*run) for each in runs for run in zip(*each, strict=True))
            assert set(itertools.chain(*spans)) == expected
            assert left.is_empty() == (not expected)
        at_once = ByteSet(regions[:1]).without_all(list(regions[1:7]))
        for region, own in zip(regions, sets, strict=True):
            assert at_once.overlaps(region) == bool(own & sets[0].difference(*sets[1:7]))


def test_the_index_tells_columns_apart_without_comparing_them():
    layout, index = new_layout((50, 1000), "f4"), RegionIndex()
    parts = [views.sliced(layout, np.s_[:, column]) for column in range(1000)]
    columns = [view.region(4096 + offset) for view, offset in parts]
    for number, column in enumerate(columns):
        index.add(number, column)
    assert max(len(index.near(column)) for column in columns) <= 6
