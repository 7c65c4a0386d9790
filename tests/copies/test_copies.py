import array
import weakref

import ml_dtypes
import numpy as np
import pytest
from support import KiB, MiB, assert_same, every_loop, noise, only_simulated, until

import asyncuda

pytestmark = pytest.mark.anyio

# Around each size at which the route changes.
SIZES = [0, 1, 4095, 32 * KiB, 64 * KiB + 1, 128 * KiB, 2 * MiB + 3, 41 * MiB + 7]


@pytest.mark.parametrize("size", SIZES)
async def test_pageable_and_pinned_arrays_make_the_round_trip(gpu, size):
    a = noise(size, np.uint8)
    x = await gpu.upload(a)
    assert (x.shape, x.dtype, x.nbytes) == (a.shape, a.dtype, size)
    assert_same(await gpu.download(x), a)
    assert_same(await gpu.download(await gpu.copy(x), out=np.zeros_like(a)), a)

    pinned = await gpu.pinned(size, np.uint8)
    pinned[:] = ~a
    gpu.upload(pinned, out=x)
    assert_same(await gpu.download(x), ~a)
    gpu.upload(a, out=x)
    assert_same(await gpu.download(x, out=pinned), a)


@every_loop
async def test_each_copy_returns_its_out(gpu):
    a, out = noise((3, 5)), np.empty((3, 5), np.float32)
    x, y = gpu.empty_like(a), gpu.empty((3, 5), "float32")
    assert await gpu.upload(a, out=x) is x
    assert await gpu.copy(x, out=y) is y
    assert await gpu.download(y, out=out) is out
    assert_same(out, a)


@pytest.mark.parametrize(
    "dtype", [bool, "i2", "u8", "f2", "c16", "M8[s]", "S3", "i1,f8", ml_dtypes.bfloat16]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (300, 301)])
async def test_shape_and_dtype_survive(gpu, dtype, shape):
    a = (noise(shape, np.int64) % 100).astype(dtype)
    assert_same(await gpu.download(await gpu.upload(a)), np.asarray(a))


async def test_buffers_are_sources_and_outs(gpu):
    out = bytearray(3)
    assert await gpu.download(await gpu.upload(b"abc"), out=out) is out
    assert out == b"abc"
    x = await gpu.upload(array.array("d", [1.5, 2.5]))
    assert_same(await gpu.download(x), np.array([1.5, 2.5]))


async def test_zeros_are_zero_in_reused_memory(gpu):
    first = await gpu.upload(noise(1000) + 1)
    address = first.ptr
    del first
    x = gpu.zeros(1000, np.float32)
    assert x.ptr == address
    assert not (await gpu.download(x)).any()


@pytest.mark.parametrize("pinned", [False, True])
async def test_the_source_may_be_overwritten_once_the_await_returns(gpu, pinned):
    expected = noise(3 * MiB)
    a = await gpu.pinned(expected.shape, np.float32) if pinned else np.empty_like(expected)
    a[:] = expected
    x = await gpu.upload(a)
    a[::-1] = -1
    assert_same(await gpu.download(x), expected)


async def test_an_array_of_any_size_goes_through_a_tiny_pinned_limit(device):
    async with asyncuda.open(device, pinned_limit=64 * KiB, copy_threads=2) as gpu:
        a = noise(300 * KiB + 1)
        assert_same(await gpu.download(await gpu.upload(a)), a)
        assert gpu.statistics().pinned_bytes <= 64 * KiB


@only_simulated
async def test_pinned_memory_is_not_staged(gpu, sim):
    pinned = await gpu.pinned(2 * MiB, np.uint8)
    await gpu.upload(pinned)
    assert sim._api.calls["cuMemcpyHtoDAsync"] == 1
    await gpu.upload(np.array(pinned))
    assert sim._api.calls["cuMemcpyHtoDAsync"] > 2


@only_simulated
@pytest.mark.parametrize("size", [100, 20 * MiB])
async def test_the_source_lives_until_the_copy_is_done_and_no_longer(gpu, sim, size):
    with sim.paused():
        a = np.full(size, 7, np.uint8)
        alive = weakref.ref(a)
        op = gpu.upload(a)
        del a
        assert alive() is not None
    assert (await gpu.download(await op) == 7).all()
    await until(lambda: alive() is None)


async def test_results_stay_valid_after_close(device, alone_on_the_gpu):
    a = noise(5 * MiB)
    async with asyncuda.open(device, pinned_limit=64 * MiB) as gpu:
        x = await gpu.upload(a)
        await gpu.pinned(a.shape, a.dtype)  # Leaves room ready for one result.
        lent, pageable = await gpu.download(x), await gpu.download(x)
        assert gpu.statistics().pinned_in_use == a.nbytes
    assert_same(lent, a)
    assert_same(pageable, a)


def read_only(a):
    a.flags.writeable = False
    return a


def freed(x):
    x.free()
    return x


F4 = np.float32
MISTAKES = {
    "source larger": (
        lambda gpu: gpu.upload(np.ones(9, F4), out=gpu.empty(8, F4)),
        asyncuda.BufferOverflowError,
        "36 bytes.*32 bytes",
    ),
    "device source larger": (
        lambda gpu: gpu.download(gpu.empty(9, F4), out=np.ones(8, F4)),
        asyncuda.BufferOverflowError,
        "36 bytes.*32 bytes",
    ),
    "out larger": (
        lambda gpu: gpu.copy(gpu.empty(8, F4), out=gpu.empty(9, F4)),
        ValueError,
        r"\(8,\).*\(9,\)",
    ),
    "other shape": (
        lambda gpu: gpu.upload(np.ones((2, 4), F4), out=gpu.empty((4, 2), F4)),
        ValueError,
        "reshape",
    ),
    "wrong dtype": (
        lambda gpu: gpu.upload(np.ones(8), out=gpu.empty(8, F4)),
        TypeError,
        "float64.*float32",
    ),
    "negative size": (lambda gpu: gpu.empty((2, -1), F4), ValueError, "at least 0, not -1"),
    "fractional size": (lambda gpu: gpu.zeros(2.5, F4), TypeError, "integer, not 2.5"),
    "endless size": (lambda gpu: gpu.empty((2**40, 2**40), F4), ValueError, "too large"),
    "too much": (lambda gpu: gpu.empty(2**50, F4), asyncuda.OutOfMemoryError, "limit"),
    "read-only out": (
        lambda gpu: gpu.download(gpu.empty(8, F4), out=read_only(np.ones(8, F4))),
        ValueError,
        "read-only",
    ),
    "freed source": (lambda gpu: gpu.download(freed(gpu.empty(8, F4))), ValueError, "freed"),
    "freed out": (
        lambda gpu: gpu.upload(np.ones(8, F4), out=freed(gpu.empty(8, F4))),
        ValueError,
        "freed",
    ),
    "objects": (lambda gpu: gpu.upload(np.array([None])), TypeError, "Python objects"),
    "masked": (lambda gpu: gpu.upload(np.ma.ones(3)), TypeError, "masked"),
    "text": (lambda gpu: gpu.upload("text"), TypeError, "not str"),
    "upload from device": (lambda gpu: gpu.upload(gpu.empty(1, F4)), TypeError, "gpu.copy"),
    "download from host": (lambda gpu: gpu.download(np.ones(1)), TypeError, "DeviceArray"),
    "numpy on device": (lambda gpu: np.asarray(gpu.empty(1, F4)), TypeError, "gpu.download"),
}


@pytest.mark.parametrize(("call", "error", "message"), MISTAKES.values(), ids=MISTAKES)
async def test_a_mistake_raises_at_the_call_and_the_device_stays_usable(gpu, call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(gpu)
    assert caught.type is error
    assert gpu.statistics().ops_in_flight == 0
    assert_same(await gpu.download(await gpu.upload(noise(8))), noise(8))


async def test_an_array_of_another_device_is_refused(gpu, device):
    async with asyncuda.open(device) as other:
        with pytest.raises(ValueError, match="another Device"):
            other.download(gpu.zeros(4, F4))
