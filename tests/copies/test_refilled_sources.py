"""A source that is refilled before its copy is done: right if it is small, and an error if not."""

import numpy as np
import pytest
from support import Gate, KiB, MiB, assert_same, in_task, noise

import asyncuda

pytestmark = pytest.mark.anyio
ROWS = np.arange(64)[::-1]
WAYS = {
    "flat": lambda gpu, a: gpu.upload(a),
    "strided": lambda gpu, a: gpu.upload(a[::-1].T),
    "padded": lambda gpu, a: gpu.upload(a[:, 1:], row_align=8),
    "indexed": lambda gpu, a: gpu.upload(a, index=(ROWS, None)),
    "scattered": lambda gpu, a: gpu.upload(a, out=gpu.empty_like(a), index=(None, ROWS)),
    "stacked": lambda gpu, a: gpu.stack(list(a)),
    "in a structure": lambda gpu, a: gpu.upload({"a": a[:32], "b": a[32:]}),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("columns", [2, 256])
async def test_a_small_source_is_read_during_the_call(gpu, kernels, way, columns):
    buffer, x, ops = np.empty((64, columns), "f4"), gpu.zeros(4, "f4"), []
    async with kernels.held(x, x, 1):
        for number in range(50):
            buffer[:] = noise(buffer.shape, seed=number)
            ops.append(WAYS[way](gpu, buffer))
    for number, op in enumerate(ops):
        alone = await WAYS[way](gpu, noise(buffer.shape, seed=number))
        np.testing.assert_equal(await gpu.download(await op), await gpu.download(alone))
    assert_same(await gpu.download(await WAYS["strided"](gpu, buffer)), buffer[::-1].T)
    assert_same(await gpu.download(await WAYS["scattered"](gpu, buffer)), buffer[::-1])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("nbytes", [65 * KiB, 8 * MiB])
async def test_a_big_source_that_is_refilled_fails_its_copy(gpu, kernels, way, nbytes):
    buffer, x = np.zeros((64, nbytes // 256), "f4"), gpu.zeros(4, "f4")
    async with kernels.held(x, x, 1):
        op = WAYS[way](gpu, buffer)
        buffer[:] = 1
    with pytest.raises(asyncuda.AsyncudaError, match="changed before it had been read.*Await"):
        await op
    assert (await gpu.download(await gpu.upload(buffer)) == 1).all()


async def test_a_small_array_that_is_refilled_beside_a_big_one_is_noticed(gpu, kernels):
    label, x = np.zeros(1, "i8"), gpu.zeros(4, "f4")
    async with kernels.held(x, x, 1):
        op = gpu.upload({"image": noise(MiB), "label": label})
        label += 1
    with pytest.raises(RuntimeError, match="changed"):
        await op


@pytest.mark.parametrize("filler", ["run", "wait", "download"])
@pytest.mark.parametrize("size", [8, MiB])
async def test_what_the_tasks_earlier_work_fills_is_read_afterwards(gpu, kernels, filler, size):
    a, x, gate = np.zeros(size, "f4"), gpu.zeros(size, "f4"), Gate()

    def fill():
        gate.wait()
        a.fill(7)

    async with kernels.held(x, x, 7):
        if filler == "download":
            gpu.download(x, out=a)
        elif filler == "run":
            gpu.run(fill)
        else:
            gpu.wait(await in_task(gpu.run, fill))
        op = gpu.upload(a)
        gate.open()
    assert (await gpu.download(await op) == 7).all()


async def test_a_download_into_other_bytes_delays_no_read(gpu, kernels):
    both, x = np.zeros(16, "f4"), gpu.zeros(8, "f4")
    async with kernels.held(x, x, 7):
        gpu.download(x, out=both[:8])
        op = gpu.upload(both[8:])
        both[8:] = 1
    assert not (await gpu.download(await op)).any()


@pytest.mark.parametrize("order", [1, -1])
async def test_an_upload_follows_a_download_into_rows_of_any_layer(gpu, kernels, order):
    hosts, x = list(np.zeros((3, 8, 2), "f4"))[::order], gpu.zeros((2, 2), "f4")
    async with kernels.held(x, x, 7):
        gpu.download([x] * 3, out=hosts, index=(None, [6, 3]))
        ops = [gpu.upload(host[row]) for host in hosts for row in (3, 6)]
    assert [(await gpu.download(await op)).tolist() for op in ops] == [[7, 7]] * 6


@pytest.mark.parametrize("filler", ["download", "run"])
async def test_small_samples_are_stacked_only_once_earlier_work_has_filled_them(
    gpu, kernels, filler
):
    a, x = np.zeros(4, "f4"), gpu.zeros(4, "f4")
    async with kernels.held(x, x, 7):
        gpu.download(x, out=a) if filler == "download" else gpu.run(lambda _: a.fill(7), x)
        batch = gpu.stack([a, a])
    assert (await gpu.download(await batch) == 7).all()
