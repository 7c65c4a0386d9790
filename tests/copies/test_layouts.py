import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    GiB,
    KiB,
    MiB,
    assert_same,
    device_in_thread,
    in_task,
    let_device_work,
    noise,
    only_simulated,
    random_bytes,
    until,
)
from support.strategies import shapes, windows

import asyncuda
from asyncuda._copies import steps, strategy
from asyncuda._copies.strategy import Strategy

pytestmark = pytest.mark.anyio

RECORD = np.dtype([("a", ">i2"), ("b", "<u2"), ("c", ">u4", (2,)), ("d", [("e", ">u2")])])
LAYOUTS = {
    "reversed": lambda a: a[::-1, ::-1],
    "stepped": lambda a: a[1::3, ::2],
    "fortran": np.asfortranarray,
    "column": lambda a: a[:, 7],
    "window": lambda a: a[5:-5, 3:-3],
    "0-d": lambda a: a[3, 4, ...],
    "empty": lambda a: a[:, :0],
    "big-endian": lambda a: a.astype(">f4")[::-1],
    "complex": lambda a: (a + 2j * a).astype(">c8"),
    "text": lambda a: a[:50].astype(">U3"),
    "unaligned": lambda a: np.frombuffer(bytearray(b"?" + a.tobytes()), a.dtype, offset=1),
    "records": lambda a: random_bytes(a.shape, RECORD)[:, ::2],
}


def native(a):
    return a.astype(a.dtype.newbyteorder("="), order="C")


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("row_align", [None, 64])
async def test_every_numpy_layout_is_a_source_and_an_out(gpu, arrange, row_align):
    a = arrange(noise((701, 903)))
    x = await gpu.upload(a, row_align=row_align)
    assert_same(await gpu.download(x), native(a))
    out = arrange(noise((701, 903), seed=1))
    out[...] = np.zeros((), out.dtype)
    assert_same(await gpu.download(x, out=out), a)


async def test_broadcast_and_memory_mapped_sources(gpu, tmp_path):
    a = noise((300, 400))
    np.save(tmp_path / "a.npy", a)
    for source in (np.broadcast_to(a[0], (5, 300, 400)), np.load(tmp_path / "a.npy", "r")):
        assert_same(await gpu.download(await gpu.upload(source)), np.array(source))


async def test_gathering_makes_no_temporary(gpu):
    a = noise((2000, 2000)).astype(">f4")[::-1, ::2]
    tracemalloc.start()
    await gpu.download(await gpu.upload(a), out=a)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < a.nbytes / 8


@pytest.mark.parametrize("extra", [-1, 1])
async def test_four_gibibytes(gpu, extra):
    a = np.zeros(4 * GiB + extra, np.uint8)
    marks = np.r_[np.linspace(0, a.size - 1, 200, dtype=int), 2 * GiB, a.size - 2]
    a[marks] = expected = (marks % 251 + 1).astype(np.uint8)
    x = await gpu.upload(a)
    assert_same(await gpu.download(x[-3:]), a[-3:])
    a[marks] = 0
    await gpu.download(x, out=a)
    assert_same(a[marks], expected)


async def dirty(gpu, nbytes):
    await gpu.upload(np.full(nbytes, 0xEE, np.uint8))


async def check_pitches(gpu, kernels, a):
    rows, width = a.shape
    await dirty(gpu, 3 * rows * (width + 64))
    x = await gpu.upload(a, row_align=16)
    y = await gpu.copy(x, row_align=24)
    z = gpu.empty(a.shape, np.uint8, row_align=64)
    gpu.upload(a, out=z)
    for padded, align in ((x, 16), (y, 24), (z, 64)):
        assert padded.ptr % align == 0
        assert padded.pitch == padded.strides[0] == -(-width // align) * align
        raw = await kernels.raw_rows(padded)
        assert_same(raw[:, :width], a)
        assert not raw[:, width:].any()
        assert_same(await gpu.download(padded), a)
    assert (await gpu.copy(y)).pitch == width


async def test_a_kernel_sees_the_right_rows_and_zero_padding(gpu, kernels):
    for width in range(1, 34):
        await check_pitches(gpu, kernels, random_bytes((7, width)))


@pytest.mark.parametrize("way", [Strategy.AS_2D, Strategy.WITH_PADDING, Strategy.TIGHT])
@pytest.mark.parametrize("pinned", [False, True])
async def test_each_way_across_the_link(gpu, kernels, monkeypatch, way, pinned):
    def choose(layout, *_):
        return way if layout.padded else Strategy.AS_2D

    monkeypatch.setattr(strategy, "_choose_strategy", choose)
    monkeypatch.setattr(steps, "choose_plan", strategy.choose_plan.__wrapped__)
    for shape in ((800_003, 12), (1301, 4093), (301, 1021)):
        a = await gpu.pinned(shape, np.uint8) if pinned else np.empty(shape, np.uint8)
        a[:] = random_bytes(shape)
        await check_pitches(gpu, kernels, a)


@pytest.mark.parametrize("chunk_bytes", [100_000, 32 * MiB])
async def test_pinned_arrays_of_wide_and_narrow_rows_share_chunks(device, retune, chunk_bytes):
    retune(lone_chunk_bytes=chunk_bytes)
    async with asyncuda.open(device) as gpu:
        shapes = (2500, 1021), (9001, 30), (400, 900), (300, 1024), (2500, 1021), (9001, 30)
        hosts = [await gpu.pinned(shape, np.uint8) for shape in shapes]
        for seed, host in enumerate(hosts):
            host[:] = random_bytes(host.shape, seed=seed)
        arrays = await gpu.upload(hosts, row_align=16)
        for host in hosts:
            host[:] = 0
        await gpu.download(arrays, out=hosts)
        for seed, (host, x) in enumerate(zip(hosts, arrays, strict=True)):
            assert_same(host, random_bytes(host.shape, seed=seed))
            assert_same(await gpu.download(await gpu.copy(x)), host)


@only_simulated
async def test_a_padded_nchw_tensor_is_depadded_by_one_2d_copy(gpu, sim):
    a = noise((4, 3, 50, 55))
    x = await gpu.upload(a, row_align=16)
    assert x.strides == (3 * 50 * 224, 50 * 224, 224, 4)
    sim._api.calls.clear()
    tight = await gpu.copy(x)
    copies = {call: n for call, n in sim._api.calls.items() if call.startswith("cuMemcpy")}
    assert copies == {"cuMemcpy2DAsync": 1}
    assert_same(await gpu.download(tight), a)


@only_simulated
async def test_unlike_gaps_on_both_sides_take_a_few_copies(gpu, sim):
    host = (await gpu.pinned((4096, 2, 520), np.uint8))[:, :, :512]
    host[:] = a = random_bytes(host.shape)
    x = gpu.empty((4096, 3, 512), np.uint8)[:, :2]
    await gpu.upload(host, out=x)
    host[:] = 0
    assert_same(await gpu.download(x, out=host), a)
    assert sim._api.calls["cuMemcpy2DAsync"] <= 8


async def test_a_dtype_that_cannot_be_hashed_makes_the_trip(gpu):
    a = random_bytes(8, np.dtype({"names": ["a"], "formats": ["i4"], "titles": [["listed"]]}))
    x = await gpu.upload(a)
    assert (await gpu.download(x[::2])).tobytes() == a[::2].tobytes()


@only_simulated
async def test_a_refused_pitch_falls_back_to_rows(gpu, sim):
    x = await gpu.upload(noise((200, 5)), row_align=16)
    sim._api.call_hooks.append(lambda call: int(call == "cuMemcpy2DAsync"))
    assert_same(await gpu.download(await gpu.copy(x)), noise((200, 5)))


async def test_an_image_is_padded_by_whole_rows(gpu):
    a = random_bytes((5, 7, 3))
    x = await gpu.upload(a, row_align=16, row_axis=1)
    assert (x.pitch, x.strides, x.nbytes) == (32, (32, 3, 1), 105)
    assert x[1:3].pitch == x.reshape(5, 21).pitch == x.view("i1").pitch == 32
    assert_same(await gpu.download(x.reshape(5, -1)[1:]), a.reshape(5, -1)[1:])


def test_views_copy_as_numpys_do_and_touch_no_other_byte(device):
    async def check(shape, dtype, first, second, host, aligns):
        a, b, c = (random_bytes(at[0], dtype, n) for n, at in enumerate((first, second, host)))
        x, y = await gpu.upload(a, row_align=aligns[0]), await gpu.upload(b, row_align=aligns[1])
        expected_c = c.copy()
        gpu.copy(x[first[1]], out=y[second[1]])
        b[second[1]] = a[first[1]]
        gpu.upload(c[host[1]], out=x[first[1]])
        a[first[1]] = c[host[1]]
        await gpu.download(y[second[1]], out=c[host[1]])
        expected_c[host[1]] = b[second[1]]
        assert_same(c, expected_c)
        assert_same(await gpu.download(x), native(a))
        assert_same(await gpu.download(y), native(b))

    @settings(max_examples=120)
    @given(st.data(), shapes, st.sampled_from(["u1", ">u2", "u8", "V3"]))
    def run(data, shape, dtype):
        aligns = [data.draw(st.sampled_from([None, 16, 20])) for _ in range(2)]
        call(check, shape, dtype, *(data.draw(windows(shape)) for _ in range(3)), aligns)

    # Tiny slots, so that even these arrays are cut into chunks.
    with device_in_thread(device, pinned_limit=64 * KiB) as (call, gpu):
        run()


@pytest.mark.parametrize(
    ("busy", "free"),
    [(np.s_[:2], np.s_[2:]), (np.s_[0, :4], np.s_[:, 4:]), (np.s_[1], np.s_[::2])],
)
async def test_tasks_on_disjoint_slices_do_not_wait_for_each_other(gpu, kernels, busy, free):
    a = noise((4, 8))
    x = await gpu.upload(a)
    async with kernels.held(x[busy], x[busy], 1):
        a[busy] += 1
        a[free] = -1
        await (await in_task(gpu.upload, a[free], out=x[free]))
        await (await in_task(gpu.wait, x[free]))
        whole = await in_task(gpu.download, x)
        await let_device_work(gpu)
        assert not whole.done()
    assert_same(await whole, a)


@pytest.mark.parametrize("known_at_the_call", [False, True])
async def test_spoiled_bytes_are_cleared_piece_by_piece(gpu, kernels, known_at_the_call):
    a, w = noise((4, 6)), gpu.zeros(1, np.float32)
    x = gpu.zeros(a.shape, a.dtype, row_align=64)
    async with kernels.held(w, w, 1):
        withdrawn = gpu.upload(-a, out=x)
        if known_at_the_call:
            withdrawn.cancel()
            await let_device_work(gpu)
        gpu.upload(a[:, ::2], out=x[:, ::2])
        clean, spoiled = gpu.download(x[1:, 2]), gpu.download(x[1])
        gpu.upload(a[:, 1::2], out=x[:, 1::2])
        whole = gpu.download(x)
        withdrawn.cancel()
        await until(withdrawn.done)
    assert_same(await clean, a[1:, 2])
    with pytest.raises(asyncuda.AbortedError):
        await spoiled
    assert_same(await whole, a)


async def test_a_kernel_takes_a_gappy_view_only_when_told(gpu, kernels):
    x = await gpu.upload(random_bytes((6, 10)), row_align=16)
    assert (await kernels.raw_rows(x[2:4])).shape == (2, 16)
    with pytest.raises(ValueError, match="not C-contiguous.*view.strided"):
        await kernels.raw_rows(x[:, :5])
    assert_same((await kernels.raw_rows(x[:, :5].strided))[:, :10], random_bytes((6, 10)))


async def test_views_share_memory_and_free_it_with_the_last(gpu):
    x = await gpu.upload(noise(MiB))
    view = x[10:].view(np.uint8)
    assert (view.ptr, len(view)) == (x.ptr + 40, 4 * MiB - 40)
    del x
    assert gpu.statistics().device_in_use == 4 * MiB
    other = view[::2]
    view.free()
    assert gpu.statistics().device_in_use == 0
    with pytest.raises(ValueError, match="freed"):
        gpu.download(other)


async def test_mistakes_with_layouts(gpu):
    x = gpu.zeros((4, 6), np.float32)
    overlapping = np.lib.stride_tricks.as_strided(np.zeros(9, np.float32), (4, 6), (4, 4))
    for call, error, message in [
        (lambda: gpu.copy(x[:2], out=x[1:3]), ValueError, "overlap"),
        (lambda: gpu.download(x, out=overlapping), ValueError, "share memory"),
        (lambda: gpu.upload(noise((4, 6)), out=x, row_align=16), ValueError, "row_align"),
        (lambda: gpu.empty(4, "u1", row_align=0), ValueError, "row_align.*not 0"),
        (lambda: gpu.empty(4, "u1", row_axis=1), ValueError, "row_axis.*not 1"),
        (lambda: x[4], IndexError, "4 is out of range"),
        (lambda: x[0, 0, 0], IndexError, "too many"),
        (lambda: x[[0, 1]], TypeError, "index="),
        (lambda: x.reshape(5, -1), ValueError, "cannot take the shape"),
        (lambda: x[:, :4].reshape(-1), ValueError, "gpu.copy"),
        (lambda: x[:, ::2].view("u1"), ValueError, "last axis"),
    ]:
        with pytest.raises(error, match=message):
            call()
    await gpu.copy(x[:, ::2], out=x[:, 1::2])
