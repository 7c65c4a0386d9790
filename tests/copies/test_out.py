"""What `out=` promises: all that fits is written, and nothing else is."""

import numpy as np
import pytest
from support import assert_same, noise, only_simulated

import asyncuda

pytestmark = pytest.mark.anyio


async def test_leaves_that_need_no_crossing_are_copied_too(gpu, caplog):
    x, y = await gpu.upload(noise(3)), gpu.zeros(3, "f4")
    out = {"w": np.zeros(3, "f4"), "step": np.zeros((), "f4"), "n": np.zeros((), "i2"), "y": y}
    await gpu.download({"w": x, "step": np.array(7, "f4"), "n": 5, "y": x}, out=out)
    assert (out["step"], out["n"]) == (7, 5)
    assert_same(out["w"], await gpu.download(y))

    out = {"lr": gpu.zeros((), "f8"), "eps": gpu.zeros((), "f4"), "y": y, "step": out["step"]}
    source = {"lr": np.float64(3), "eps": 0.1, "y": gpu.zeros(3, "f4"), "step": np.array(8, ">f4")}
    await gpu.upload(source, out=out)
    back = await gpu.download(out)
    assert (back["lr"], back["eps"], back["step"], back["y"].any()) == (
        3,
        np.float32(0.1),
        8,
        False,
    )

    await gpu.copy({"x": x, "step": np.array(9, "f4")}, out={"x": y, "step": out["step"]})
    assert out["step"] == 9 and not caplog.records


async def test_a_copy_between_host_arrays_keeps_its_order_and_its_index(gpu):
    x, middle, last = (
        await gpu.upload(noise((4, 2))),
        np.zeros((4, 2), "f4"),
        np.zeros((4, 2), "f4"),
    )
    gpu.download(x, out=middle)
    await gpu.download([middle], out=[last], index=([3, 0], [1, 2]))
    assert_same(last, np.stack([last[0] * 0, middle[3], middle[0], last[0] * 0]))
    assert_same(middle, noise((4, 2)))


@only_simulated
async def test_a_withdrawn_copy_between_host_arrays_writes_nothing(gpu, sim):
    out = np.zeros(3, "f4")
    with sim.paused():
        op = gpu.download([noise(3)], out=[out])
        op.cancel()
        with pytest.raises(asyncuda.AbortedError):
            await op
    assert not out.any()


@pytest.mark.parametrize(
    ("value", "shape", "dtype"),
    [(None, (), "f4"), (1.5, (), "i4"), (300, (), "u1"), (1, (3,), "f4"), (1j, (), "f4")],
)
async def test_an_array_of_out_that_cannot_be_written_is_refused(gpu, value, shape, dtype):
    out = {"a": gpu.zeros(3, "f4"), "b": gpu.zeros(shape, dtype)}
    with pytest.raises((TypeError, ValueError), match=r"out at \['b'\].*skip=\['b'\]"):
        gpu.upload({"a": noise(3), "b": value}, out=out)
    await gpu.upload({"a": noise(3), "b": value}, out=out, skip=["b"])
    assert not (await gpu.download(out["b"])).any()


async def test_the_same_view_twice_is_written_once_by_the_last(gpu):
    x, host = gpu.zeros(3, "f4"), np.zeros(3, "f4")
    await gpu.upload([noise(3), -noise(3)], out=[x, x[:]])
    await gpu.download([gpu.zeros(3, "f4"), x], out=[host, host[:]])
    assert_same(host, -noise(3))
    with pytest.raises(asyncuda.BufferOverflowError, match=r"at \[0\]"):
        gpu.upload([noise(4), noise(3)], out=[x, x])


@pytest.mark.parametrize("index", [None, ([2, 0], [0, 1])])
@pytest.mark.parametrize("order", "<>")
async def test_fields_between_those_of_out_are_left_alone(gpu, order, index):
    dtype = np.dtype([("a", "u1"), ("b", "u1"), ("c", f"{order}i4", 2)], align=True)
    source, raw = np.zeros(3, dtype), np.full(3 * dtype.itemsize, 9, np.uint8)
    source["a"], source["b"], source["c"] = [1, 2, 3], 4, noise((3, 2))
    records, expected = raw.view(dtype), raw.copy().view(dtype)
    await gpu.download(await gpu.upload(source[["a", "c"]]), out=records[["a", "c"]], index=index)
    rows, out_rows = index or (..., ...)
    for name in "ac":
        expected[name][out_rows] = source[name][rows]
    assert records.tobytes() == expected.tobytes()


async def test_long_fields_in_the_other_byte_order_are_swapped(gpu):
    inner = [("x", ">i2", 3), ("y", "u1"), ("z", ">c8")]
    dtype = np.dtype([("a", ">f4", 20_000), ("b", inner, 5), ("c", inner, 2), ("d", ">U3")])
    a = np.zeros(3, dtype)
    a["a"], a["d"] = noise((3, 20_000)), "abc"
    for name in "bc":
        for part in "xyz":
            a[name][part] = noise(a[name][part].shape, "u1")
    x = await gpu.upload(a)
    assert_same(await gpu.download(x), a.astype(dtype.newbyteorder("=")))
    assert_same(await gpu.download(x, out=np.zeros_like(a)), a)


async def test_arrays_share_no_shape_names_or_metadata_through_a_cache(gpu):
    class Count:
        value = 3

        def __index__(self):
            return self.value

    count = Count()
    assert gpu.empty((count, 2), "f4").shape == (3, 2)
    count.value = 5
    assert gpu.empty((count, 2), "f4").shape == (5, 2)
    with pytest.raises(TypeError, match="5.0"):
        gpu.empty((5.0, 2), "f4")

    x = await gpu.upload(np.zeros(2, "f4,f4"))
    for view in (x, x[:1]):
        (await gpu.download(view)).dtype.names = ("left", "right")
    later = await gpu.upload(np.zeros(2, "f4,f4"))
    assert (await gpu.download(later[:1])).dtype.names == x.dtype.names == ("f0", "f1")

    for metadata in ({"unit": "m"}, None, {"unit": "s"}):
        dtype = np.dtype("f4", metadata=metadata) if metadata else np.dtype("f4")
        x = await gpu.upload(np.zeros(7, dtype))
        assert (await gpu.download(x[1:])).dtype.metadata == metadata


async def test_a_wrong_index_of_a_million_rows_gets_a_short_message(gpu):
    x = gpu.zeros(3, "f4")
    for index in (list(range(10**6)), ([0.5] * 10**6, None)):
        with pytest.raises(TypeError) as caught:
            gpu.download(x, index=index)
        assert len(str(caught.value)) < 300


async def test_host_leaves_that_cannot_be_copied_are_named(device):
    async with asyncuda.open(device, device_limit=1 << 22) as gpu:
        x, step, out = await gpu.upload(noise(3)), np.zeros((), "f4"), np.zeros(3, "f4")
        for leaf, error in [
            (np.array(["a"], object), TypeError),
            (noise(1 << 21), asyncuda.OutOfMemoryError),
        ]:
            with pytest.raises(error, match=r"out at \[1\]"):
                gpu.download([x, leaf], out=[out, leaf.copy()])
        await gpu.download([x, 1.0, 2.0], out=[out, step, step])
    assert_same(out, noise(3))
    assert step == 2
