import collections
import dataclasses
import gc
import itertools
import re
import types
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import KiB, assert_same, device_in_thread, noise, random_bytes, until
from support.strategies import scrambled

import asyncuda

pytestmark = pytest.mark.anyio

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Item:
    image: object
    label: int
    group: int
    name: str
    box: Pair


def padded(arrays, value, shape=None):
    shape = shape or tuple(map(max, zip(*(a.shape for a in arrays), strict=True)))
    batch = np.full((len(arrays), *shape), value, arrays[0].dtype.newbyteorder("="))
    for place, a in zip(batch[:, None], arrays, strict=True):
        place[0, *map(slice, a.shape)] = a
    return batch


@pytest.mark.parametrize(
    "arrange",
    [
        lambda a: a,
        lambda a: a[..., ::-1],
        lambda a: a.transpose(2, 0, 1),
        lambda a: a[10:-10, 7:],
        lambda a: a.astype(">u2"),
        lambda a: a[0, 0, 0, ...],
        lambda a: a[:0],
    ],
)
@pytest.mark.parametrize("row_align", [None, 16])
async def test_images_are_stacked_from_where_they_lie(gpu, arrange, row_align):
    images = [arrange(random_bytes((120, 161, 3), seed=n)) for n in range(23)]
    x = await gpu.stack(iter(images), row_align=row_align)
    assert_same(await gpu.download(x), padded(images, 0))


async def test_pinned_and_pageable_samples_mix(gpu):
    samples = [noise(20_000, seed=n) for n in range(9)]
    for n in (0, 3, 4, 8):
        samples[n], values = await gpu.pinned(20_000, np.float32), samples[n]
        samples[n][:] = values
    assert_same(await gpu.download(await gpu.stack(samples)), np.stack(samples))


def test_ragged_samples_of_any_layout_match_numpy_and_touch_nothing_else(device):
    async def check(samples, pad, row_align, margin):
        expected = padded(samples, pad)
        assert_same(
            await gpu.download(await gpu.stack(samples, pad=pad, row_align=row_align)), expected
        )
        shape = tuple(count + margin for count in expected.shape[1:])
        whole = random_bytes((len(samples) + 2, *shape[:-1], shape[-1] + margin), expected.dtype)
        x = await gpu.upload(whole)
        window = np.s_[1:-1, ..., : shape[-1]]
        await gpu.stack(samples, pad=pad, out=x[window])
        whole[window] = padded(samples, pad, shape)
        assert_same(await gpu.download(x), whole)

    @settings(max_examples=60)
    @given(st.data(), st.integers(1, 3), st.sampled_from(["u1", "i4", ">i2", "i8"]), st.booleans())
    def run(data, ndim, dtype, is_plain):
        sizes = st.lists(st.integers(0, 6), min_size=ndim, max_size=ndim).map(tuple)
        shapes = data.draw(st.lists(sizes, min_size=1, max_size=5))
        if is_plain:
            samples = [
                random_bytes((shape[0], *shapes[0][1:]), dtype, n) for n, shape in enumerate(shapes)
            ]
        else:
            samples = [data.draw(scrambled(shape, dtype)) for shape in shapes]
        options = [data.draw(st.sampled_from(each)) for each in ([0, 7], [None, 16], [0, 2])]
        call(check, samples, *options)

    with device_in_thread(device, pinned_limit=64 * KiB) as (call, gpu):
        run()


@pytest.mark.parametrize("pad", [0, -1.5])
async def test_big_ragged_images_are_filled_on_the_device(gpu, kernels, pad):
    images = [noise((3, 100 + 40 * n, 300 - 50 * n), seed=n) for n in range(4)]
    assert_same(await gpu.download(await gpu.stack(images, pad=pad)), padded(images, pad))
    waves = [noise(n, seed=n) for n in (200_000, 5, 0, 90_000)]
    assert_same(await gpu.download(await gpu.stack(waves, pad=pad)), padded(waves, pad))


async def test_the_padding_of_rows_stays_zero_beside_the_fill(gpu, kernels):
    rows = [random_bytes(n, seed=n) for n in (5, 2, 9)]
    raw = await kernels.raw_rows(await gpu.stack(rows, pad=255, row_align=16))
    assert_same(raw[:, :9], padded(rows, 255))
    assert not raw[:, 9:].any()


async def test_structures_keep_their_types_and_equal_numbers_their_places(gpu):
    items = [Item(noise((2, 3), seed=n), n, 0, f"photo {n}", Pair(0, n / 2)) for n in range(3)]
    batch = await gpu.stack(items)
    assert (type(batch), type(batch.box), batch.name) == (
        Item,
        Pair,
        ["photo 0", "photo 1", "photo 2"],
    )
    back = await gpu.download(batch)
    assert_same(back.image, np.stack([item.image for item in items]))
    assert_same(back.label, np.array([0, 1, 2]))
    assert_same(back.group, np.array([0, 0, 0]))
    assert_same(back.box.x, np.array([0, 0, 0]))
    assert_same(back.box.y, np.array([0, 0.5, 1]))
    assert items[0].label == 0


async def test_a_tokenizers_lists_are_padded_by_key(gpu):
    samples = [
        collections.UserDict(
            ids=[101, 7, 102], text={"labels": [1, 2, 3]}, tags=["a"], boxes=[], id=4, ok=True
        ),
        collections.UserDict(
            id=9, ids=[101], text={"labels": [4]}, tags=[], boxes=[[1, 2.5]], ok=False
        ),
    ]
    batch = await gpu.stack(samples, pad={"ids": 0, "text": -100, "boxes": np.nan}, skip=["id"])
    assert (type(batch), batch["tags"], batch["id"]) == (collections.UserDict, [["a"], []], [4, 9])
    back = await gpu.download(batch, skip=["id", "tags"])
    assert_same(back["ids"], np.array([[101, 7, 102], [101, 0, 0]]))
    assert_same(back["text"]["labels"], np.array([[1, 2, 3], [4, -100, -100]]))
    assert_same(back["ok"], np.array([True, False]))
    np.testing.assert_equal(back["boxes"], [[[np.nan, np.nan]], [[1, 2.5]]])
    assert_same(await gpu.download(await gpu.stack([[1, 2], [3, 4]])), np.array([[1, 2], [3, 4]]))
    assert_same(
        await gpu.download(await gpu.stack([np.float16(1), np.float16(2)])), np.float16([1, 2])
    )


async def test_tensors_stack_as_pytorchs_own_collating_has_them(gpu):
    torch = pytest.importorskip("torch")
    images = torch.arange(4 * 60.0).view(4, 3, 4, 5).bfloat16()
    samples = [(image, image.permute(1, 2, 0), n, f"{n}.jpg") for n, image in enumerate(images)]
    ours = await gpu.stack(samples, convert=asyncuda.to_torch)
    theirs = torch.utils.data.default_collate(samples)
    assert all(torch.equal(a.cpu(), b) for a, b in zip(ours[:3], theirs[:3], strict=True))
    assert ours[3] == list(theirs[3])
    rows = [torch.arange(n) for n in (3, 0, 5)]
    out = torch.ones((3, 8), dtype=torch.int64, device=ours[0].device)
    assert await gpu.stack(rows, pad=-1, out=out) is out
    assert_same(out.cpu().numpy(), padded([row.numpy() for row in rows], -1, (8,)))


async def test_samples_are_kept_until_it_is_done_and_no_longer(gpu, kernels):
    x, samples = gpu.zeros((2, 50), np.float32), [{"x": noise(50, seed=n)} for n in range(2)]
    alive = weakref.ref(samples[1]["x"])
    async with kernels.held(x, x, 1):
        op = gpu.stack(samples, out={"x": x})
        samples.clear()
        gc.collect()
        assert alive() is not None
    await until(op.done)
    assert alive() is None
    assert_same(await gpu.download((await op)["x"][1]), noise(50, seed=1))


async def test_data_that_is_no_array_is_warned_of(gpu, caplog):
    masks = [None, types.SimpleNamespace(array=noise(3))]
    batch = await gpu.stack([{"x": 1, "mask": mask} for mask in masks])
    assert batch["mask"] == masks
    assert "['mask'] is a SimpleNamespace, which stays" in caplog.text


async def test_the_order_of_samples_decides_nothing(gpu):
    torch, a = pytest.importorskip("torch"), np.arange(2)
    values = [None, "a", 1, 2.5, 2**63, np.float32(1), torch.tensor(1), a, torch.arange(3), []]
    values += [[1], [1, "a"], ["a"], [a], [(1, 2)], [[3, 4], (5, 6)], {"k": a}, (1, 2), a.shape]

    async def outcome(pair):
        try:
            batch = await gpu.stack([{"x": value} for value in pair], pad=0)
        except (TypeError, ValueError) as error:
            assert re.search(r"sample \d.*\['x'\]", str(error))
            return "refused"
        x = batch["x"]
        return (x.dtype, x.shape) if isinstance(x, asyncuda.DeviceArray) else type(x)

    for pair in itertools.combinations(values, 2):
        assert await outcome(pair) == await outcome(pair[::-1]), pair


@pytest.mark.parametrize(
    ("values", "pad", "expected"),
    [
        ([[], [(1, 2)]], 0, np.array([[[0, 0]], [[1, 2]]])),
        ([[], []], -1, np.empty((2, 0), np.int64)),
        ([[2**63 + 1, 1], [3]], 0, np.array([[2**63 + 1, 1], [3, 0]], np.uint64)),
        ([2**63 + 1, 1], None, np.array([2**63 + 1, 1], np.uint64)),
        ([[1e30, 1], [2, 3]], None, np.array([[1e30, 1], [2, 3]])),
        ([[3], np.int32([1, 2])], 0, np.int32([[3, 0], [1, 2]])),
        ([np.float32([1, 2]), [0.1]], 0, np.float32([[1, 2], [0.1, 0]])),
        ([np.float16([1]), []], -np.inf, np.float16([[1], [-np.inf]])),
        ([2, np.int32(1)], None, np.int32([2, 1])),
    ],
)
async def test_pythons_numbers_keep_their_values(gpu, values, pad, expected):
    batch = await gpu.stack([{"x": value} for value in values], pad=pad)
    assert_same(await gpu.download(batch["x"]), expected)


async def test_pythons_numbers_take_the_dtype_of_out_if_it_holds_them(gpu):
    out = {"ids": gpu.empty((2, 3), np.int32), "weight": gpu.empty(2, np.float32)}

    def stack(ids, weight=1):
        return gpu.stack(
            [{"ids": [], "weight": 0.1}, {"ids": ids, "weight": weight}], pad=-1, out=out
        )

    await stack([])
    assert_same(await gpu.download(out["ids"]), np.full((2, 3), -1, np.int32))
    await stack([7, 8])
    for mistake, message in (
        (([2**31],), r"sample 1 at \['ids'\].* 2147483648, .* int32 cannot hold"),
        (([0.5],), "0.5"),
        (([1], 1e39), r"sample 1 at \['weight'\].*float32 cannot hold"),
        (([1], 1j), "1j"),
    ):
        with pytest.raises(ValueError, match=message):
            stack(*mistake)
    assert_same(await gpu.download(out["ids"]), np.int32([[-1, -1, -1], [7, 8, -1]]))
    assert_same(await gpu.download(out["weight"]), np.float32([0.1, 1]))


async def test_an_array_among_lists_is_not_cast_to_suit_out(gpu):
    samples = [np.int32([1, 2]), [3, 4]]
    with pytest.raises(TypeError, match="int32 but out is int64"):
        gpu.stack(samples, out=gpu.empty((2, 2), np.int64))
    batch = await gpu.stack(samples, out=gpu.empty((2, 2), np.int32))
    assert_same(await gpu.download(batch), np.int32(samples))


async def test_a_detectors_samples_keep_their_shapes_and_annotations(gpu):
    torch = pytest.importorskip("torch")
    images, notes = [torch.ones(3, n) for n in (1, 2)], [[{"id": 1}], [{"id": 2}, {"id": 3}]]
    samples = [(image, note, image.shape) for image, note in zip(images, notes, strict=True)]
    with pytest.raises(ValueError, match=r"sample 1\[1\]\[1\].*skip=\[1\]"):
        gpu.stack(samples, pad=0)
    _, kept, shapes = await gpu.stack(samples, pad=0, skip=[1])
    assert kept == notes
    assert_same(await gpu.download(shapes), np.array([[3, 1], [3, 2]]))


A = np.zeros(3, np.uint8)


@pytest.mark.parametrize(
    ("samples", "options", "error", "message"),
    [
        ([], {}, ValueError, "empty"),
        ({"x": A}, {}, TypeError, "list of samples, not a dict"),
        (
            [{"x": A}, {"x": A.view("i1")}],
            {},
            TypeError,
            r"sample 1\['x'\] is int8, but sample 0 is uint8",
        ),
        ([{"x": A}, {"x": A}, {"y": A}], {}, ValueError, r"sample 2\['x'\] is missing"),
        (
            [{"x": A}, {"x": A, "y": 1}],
            {"skip": "y"},
            ValueError,
            r"sample 1\['y'\] is not in sample 0",
        ),
        ([(A, 1), A], {}, TypeError, "sample 1 must be a tuple"),
        (
            [{"x": A}, {"x": A[1:]}],
            {},
            ValueError,
            r"sample 1\['x'\] has shape \(2,\).*pad=\{'x': 0\}",
        ),
        ([(A, A), (A[1:], A[1:])], {"pad": {0: 0}}, ValueError, r"sample 1\[1\] has shape"),
        ([A, A[None]], {"pad": 0}, ValueError, "sample 1 .*number of axes"),
        ([{"x": A}], {"pad": -1}, ValueError, r"\['x'\]: pad is -1, which uint8 cannot hold"),
        ([A], {"pad": 0.5}, ValueError, "pad is 0.5"),
        ([A], {"pad": [0, 0]}, ValueError, r"pad is \[0, 0\]"),
        ([{"x": A}], {"pad": {"X": 0}}, ValueError, "key 'X', which the samples lack"),
        ([{"x": A}, {"x": None}], {}, TypeError, r"sample 1 at \['x'\].*NoneType.*skip="),
        ([{"y": 1}, {"y": "1"}], {}, TypeError, r"sample 1 at \['y'\].*'1'"),
        ([{"y": np.int32(1)}, {"y": np.int64(1)}], {}, TypeError, r"sample 1\['y'\] is int64"),
        ([{"y": np.int8(1)}, {"y": 300}], {}, ValueError, r"sample 1 at \['y'\].*300.*int8"),
        ([[1, 2, 3], A, A.view("i1")], {}, TypeError, "sample 2 is int8, but sample 1 is uint8"),
        ([np.int64([2**53 + 1]), [0.5]], {}, ValueError, "sample 1.*0.5.*int64 cannot hold"),
        ([np.float16([1])], {"pad": -1e9}, ValueError, "pad is -1000000000.0, which float16"),
        ([{"y": -1}, {"y": 2**63}], {}, ValueError, r"sample 0 at \['y'\].*-1.*uint64"),
        ([{"y": [1]}, {"y": ["a"]}], {}, TypeError, r"sample 1 at \['y'\].*list of numbers"),
        (["a", "b"], {}, TypeError, "sample 0.*not str"),
        ([np.array([None])], {}, TypeError, "sample 0.*Python objects"),
    ],
)
async def test_mistakes_name_the_sample_and_the_key(gpu, samples, options, error, message):
    with pytest.raises(error, match=message):
        gpu.stack(samples, **options)
    assert gpu.statistics().ops_in_flight == 0


async def test_an_out_that_is_too_small_is_left_alone(gpu):
    x = await gpu.upload(np.ones((2, 2), np.uint8))
    with pytest.raises(asyncuda.BufferOverflowError, match=r"sample 1 has shape \(3,\)"):
        gpu.stack([A[1:], A], pad=0, out=x)
    assert (await gpu.download(x)).all()
