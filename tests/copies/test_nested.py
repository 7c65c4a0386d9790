import weakref
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass

import numpy as np
import pytest
from support import KiB, MiB, assert_same, in_task, let_device_work, noise, only_simulated, until

import asyncuda

pytestmark = pytest.mark.anyio
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Sample:
    image: object
    label: str


def structure(seed=0):
    def leaf(*shape):
        return noise(shape, seed=seed + sum(shape))

    return {
        "list": [leaf(3), (leaf(2, 5)[:, ::2], b"raw", None), leaf(0)],
        "pair": Pair(leaf(MiB), 7),
        "sample": Sample(leaf(), "cat"),
        "ordered": OrderedDict(z=leaf(4), a=leaf(5)),
        "default": defaultdict(list, k=leaf(6)),
        "user": UserDict(k=leaf(7)),
        "empty": {},
    }


def assert_same_structure(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray):
        assert_same(actual, expected)
    elif isinstance(expected, Sample):
        assert_same_structure(vars(actual), vars(expected))
    elif isinstance(expected, dict | UserDict):
        assert_same_structure(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_structure(*pair)
    else:
        assert actual == expected


@pytest.mark.parametrize("row_align", [None, 16])
async def test_all_three_copies_keep_the_structure(gpu, row_align):
    x = await gpu.upload(structure(), row_align=row_align)
    assert isinstance(x["sample"].image, asyncuda.DeviceArray)
    assert x["default"].default_factory is list
    y = await gpu.copy(x)
    assert_same_structure(await gpu.download(y), structure())
    assert await gpu.upload(structure(1), out=x) is x
    assert await gpu.copy(x, out=y) is y
    out = structure(2)
    assert await gpu.download(y, out=out) is out
    assert_same_structure(out, structure(1))


class Wrapper(MutableMapping):
    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


async def test_a_hand_written_mapping_is_left_as_it_was(gpu):
    a = noise(3)
    source = Wrapper(x=a, name="name")
    back = await gpu.download(await gpu.upload(source))
    assert source["x"] is a and source["name"] == back["name"] == "name"
    assert type(back) is Wrapper
    assert_same(back["x"], a)


async def test_a_convert_that_failed_goes_on_where_it_stopped(gpu):
    seen = []
    op = gpu.upload(
        [noise(3), noise(4)], convert=lambda x: seen.append(len(x)) or 1 / (len(seen) - 2)
    )
    with pytest.raises(ZeroDivisionError):
        await op
    await op
    assert seen == [3, 4, 4]


async def test_convert_applies_to_each_array_once(gpu):
    op = gpu.upload({"a": noise(3), "b": [noise(4), "text"]}, convert=lambda x: [x.shape])
    assert await op == {"a": [(3,)], "b": [[(4,)], "text"]}
    assert await op is op.result()
    assert await gpu.upload(noise(5), convert=len) == 5


async def test_small_leaves_cross_as_one_but_are_aligned_and_freed_singly(gpu, device):
    sources = [noise(n + 1, seed=n) for n in range(100)]
    arrays = await gpu.upload(sources)
    assert all(x.ptr % 256 == 0 for x in arrays)
    assert_same_structure(await gpu.download(arrays), sources)
    if gpu.simulated:
        copies = {call: n for call, n in device._api.calls.items() if call.startswith("cuMemcpy")}
        assert copies == {"cuMemcpyHtoDAsync": 1, "cuMemcpyDtoHAsync": 1}
    kept = arrays[70]
    del arrays
    assert gpu.statistics().device_in_use == 512
    await gpu.upload([-source for source in sources])
    assert_same(await gpu.download(kept), sources[70])


async def test_neighbours_of_one_size_keep_their_own_shape_dtype_and_order(gpu):
    a, record = noise((2, 6)), np.dtype([("x", "f4"), ("y", "u1")])
    sources = [a, a.view("i4"), a.reshape(3, 4), a.reshape(6, 2).T, a.astype(">f4"), a + 1, a[:0]]
    sources += [a[0, :1].reshape(()), a[0, 1:2], np.ones(3, record), a.view("M8[s]"), a.ravel()]
    for back, source in zip(await gpu.download(await gpu.upload(sources)), sources, strict=True):
        assert_same(back, source.astype(source.dtype.newbyteorder("=")))


async def test_foreign_fields_over_a_native_number_are_swapped_in_a_batch_too(gpu):
    a = np.arange(4, dtype=np.uint8).view(("<i4", [("a", ">i2"), ("b", ">i2")]))
    for x in (await gpu.upload(a), *await gpu.upload([a, a])):
        assert (await gpu.download(x.view(np.uint8))).tolist() == [1, 0, 3, 2]


@only_simulated
async def test_a_batch_that_fails_at_the_call_keeps_no_memory(gpu, sim):
    x = gpu.empty(64, np.float32)
    with sim.paused():
        withdrawn = gpu.upload(noise(64), out=x)
        withdrawn.cancel()
        await until(withdrawn.done)
    op = gpu.copy([x, x])
    await gpu.wait()
    assert gpu.statistics().device_in_use == x.nbytes
    with pytest.raises(asyncuda.AbortedError):
        op.result()


async def test_the_container_may_change_and_the_result_does_not_keep_the_source(gpu):
    batch = {"a": noise(3), "b": noise(4)}
    alive, op = weakref.ref(batch["a"]), gpu.upload(batch)
    batch.clear()
    await gpu.wait()
    assert alive() is None
    assert_same((await gpu.download(await op))["a"], noise(3))


@only_simulated
async def test_a_withdrawn_batch_returns_all_its_memory(gpu, sim):
    with sim.paused():
        op = gpu.upload(structure())
        op.cancel()
        with pytest.raises(asyncuda.AbortedError):
            await op
    await gpu.trim()
    assert gpu.statistics().device_in_use == 0


async def test_errors_name_the_key_and_queue_nothing(gpu):
    a, x = noise(3), gpu.empty(3, np.float32)
    cycle, deep = {"in": []}, [a]
    cycle["in"].append(cycle)
    for _ in range(2000):
        deep = [deep]
    for src, out, error, message in [
        ({"k": [a, np.array([None])]}, None, TypeError, r"at \['k'\]\[1\]: dtype object"),
        (Sample(noise(4), ""), Sample(x, ""), asyncuda.BufferOverflowError, r"at \.image"),
        ({"a": a, "b": a}, {"a": x}, ValueError, r"out\['b'\] is missing"),
        ({"a": a}, {"a": x, "c": x}, ValueError, r"out\['c'\] is not in the source"),
        ({"a": [a]}, {"a": x}, TypeError, r"out\['a'\] must be a list"),
        ([a], [None], TypeError, r"at \[0\]: out has None"),
        ([a, a], [x, x[::-1]], ValueError, r"at \[1\]: out overlaps"),
        (cycle, None, ValueError, r"\['in'\]\[0\] contains itself"),
        (deep, None, ValueError, "more than 64 deep"),
    ]:
        with pytest.raises(error, match=message):
            gpu.upload(src, out=out)
        assert gpu.statistics().ops_in_flight == 0


@pytest.mark.parametrize("row", [(), (5, 3), (16 * KiB,)])
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("row_align", [None, 32])
async def test_index_gathers_and_scatters_as_numpy_does(gpu, row, pinned, row_align):
    shape, rows = (40, *row), np.random.default_rng(0).permutation(40)
    first, second, repeated = rows[:25], list(rows[15:]), [3, 3, 39, 0]
    host = await gpu.pinned(shape, np.float32) if pinned else np.empty(shape, np.float32)
    host[:], model = noise(shape), noise(shape, seed=1)
    x = await gpu.upload(model, row_align=row_align)

    await gpu.upload(host, out=x, index=(first, second))
    model[second] = host[first]
    gpu.copy(x, out=x, index=(range(4), rows[rows > 3][:4]))
    model[rows[rows > 3][:4]] = model[:4]
    await gpu.upload(host[:25][::-1], out=x, index=(None, first))
    model[first] = host[:25][::-1]
    assert_same(await gpu.download(x), model)

    expected = host.copy()
    expected[first] = model[second]
    assert_same(await gpu.download(x, out=host, index=(second, first)), expected)
    assert_same(await gpu.download(x, index=(repeated, None)), model[repeated])
    picked = await gpu.copy([x, x], index=(repeated, None), row_align=64)
    assert_same(await gpu.download(picked[1]), model[repeated])
    assert (await gpu.download(x, index=([], None))).shape == (0, *row)


async def test_bad_indices_are_refused_before_anything_moves(gpu):
    x, a = gpu.zeros((4, 2), np.float32), noise((3, 2))
    for index, error, message in [
        (([0, 3], [0, 1]), ValueError, "source has 3 rows, so row 3 is out of range"),
        (([0, 1], [0, 4]), ValueError, "out has 4 rows, so row 4"),
        (([0], np.array([2**64 - 1], "u8")), ValueError, "out of range"),
        (([-1], [0]), ValueError, "-1, which is out of range"),
        (([0, 1], [2, 2]), ValueError, "row 2 twice"),
        (([0, 1], [2]), ValueError, "2 src_rows but 1 out_rows"),
        ((None, [0, 1]), asyncuda.BufferOverflowError, "3 rows, but index names 2"),
        (([0.0], [0]), TypeError, "integers"),
        ((None, None), TypeError, "src_rows, out_rows"),
    ]:
        with pytest.raises(error, match=message):
            gpu.upload([a], out=[x], index=index)
    with pytest.raises(ValueError, match="pass out"):
        gpu.download(x, index=([0], [0]))
    with pytest.raises(ValueError, match="overlaps"):
        gpu.copy(x, out=x, index=([0, 1], [1, 2]))
    assert not (await gpu.download(x)).any()


async def test_indexed_copies_wait_only_for_their_own_rows(gpu, kernels):
    x = gpu.zeros((5, 8), np.float32)
    async with kernels.held(x[2], x[2], 1):
        rows = np.array([4, 0])
        free = await in_task(gpu.upload, noise((2, 8)), out=x, index=(None, rows))
        rows[:] = 1  # The operation has its own copy.
        await free
        blocked = await in_task(gpu.download, x, index=([0, 2], None))
        await let_device_work(gpu)
        assert not blocked.done()
    assert_same(await blocked, np.stack([noise((2, 8))[1], np.ones(8, np.float32)]))


@pytest.mark.parametrize("row_axis", [2, -2])
async def test_labels_stay_tight_beside_images_whose_rows_are_aligned(gpu, row_axis):
    images, labels = noise((4, 5, 7, 3), "u1"), np.arange(4)
    host = {"label": labels, "image": images}
    samples = [{"label": at, "image": images[at]} for at in range(4)]
    for call, src in ((gpu.upload, host), (gpu.stack, samples), (gpu.copy, await gpu.upload(host))):
        batch = await call(src, row_align=16, row_axis=row_axis)
        assert batch["image"].strides == (160, 32, 3, 1)
        assert batch["label"].strides == labels.strides
        back = await gpu.download(batch)
        assert_same(back["image"], images)
        assert_same(back["label"], labels)


async def test_a_row_axis_that_no_array_has_is_refused(gpu):
    for src in (noise((2, 3)), [noise(4), noise((2, 3))]):
        with pytest.raises(ValueError, match=r"upload\(\): row_axis, for shape \(2, 3\).*not 2"):
            gpu.upload(src, row_align=16, row_axis=2)
    assert gpu.statistics().ops_in_flight == 0
    await gpu.trim()
    assert gpu.statistics().device_in_use == 0


async def test_mistakes_in_an_index_get_advice_that_works(gpu):
    x, short = gpu.zeros((8, 2), "f4"), gpu.zeros((4, 2), "f4")
    for src, out, index, error, message in [
        (x, None, [1, 2], TypeError, r"pass index=\(rows, None\)"),
        (x, None, (np.ones(8, bool), None), TypeError, "flatnonzero"),
        ([x, x], None, [([1], None), ([2], None)], ValueError, "src_rows must be a flat"),
        (x, noise((3, 2)), (range(4), None), asyncuda.BufferOverflowError, "a larger array"),
        (x, noise((4, 3)), ([1, 2], [0, 1]), ValueError, "in the rows that index names"),
        ({"k": x, "v": short}, None, ([6], None), ValueError, r"\['v'\].*6 is out of range\.$"),
    ]:
        with pytest.raises(error, match=message):
            gpu.download(src, out=out, index=index)


async def test_a_model_is_told_to_pass_its_state_dict(gpu):
    with pytest.raises(TypeError, match=r"not Linear; pass its state_dict\(\)"):
        gpu.upload(pytest.importorskip("torch").nn.Linear(1, 1))
