"""DLPack, on both devices. On the simulator, PyTorch's CPU tensors play the foreign arrays."""

import weakref

import anyio
import ml_dtypes
import numpy as np
import pytest
from support import (
    MiB,
    assert_same,
    in_task,
    let_device_work,
    noise,
    run_python,
    until,
    until_empty,
)

import asyncuda

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.anyio


def tensor_on(gpu, a):
    return torch.from_numpy(a.copy()).to("cpu" if gpu.simulated else "cuda")


@pytest.mark.parametrize("versioned", [True, False])
async def test_an_export_shares_memory_and_keeps_it(gpu, versioned):
    a = noise((5, 7))
    x = await gpu.upload(a, row_align=16)
    view = x[1:, ::2]
    tensor = torch.from_dlpack(view if versioned else view.__dlpack__())
    assert tensor.data_ptr() == view.ptr
    tensor += 1
    a[1:, ::2] += 1
    assert_same(await gpu.download(x), a)
    x.free()
    await gpu.upload(-a, row_align=16)
    assert_same(tensor.cpu().numpy(), a[1:, ::2])
    held = [tensor]
    del tensor
    await anyio.to_thread.run_sync(held.clear)
    await until_empty(gpu)


async def test_exporting_depends_on_what_was_awaited_and_not_on_timing(gpu, kernels):
    def assert_refused(array):
        with pytest.raises(BufferError, match=r"await gpu.wait\(x\)"):
            torch.from_dlpack(array)

    x = gpu.empty(8, np.float32)
    assert_refused(x)
    await gpu.upload(noise(8), out=x)
    torch.from_dlpack(x)
    launch = await in_task(kernels.add, x[:4], x[:4], 1)
    await until(launch.done)
    assert_refused(x)
    torch.from_dlpack(x[4:])
    await gpu.wait(x)
    await anyio.to_thread.run_sync(torch.from_dlpack, x)
    kernels.add(x, x, 1)
    await gpu.upload(noise(1))  # Later in the same task.
    torch.from_dlpack(x)
    torch.from_dlpack(await gpu.allocate((3, 3), "u1", row_align=16))


async def test_garbage_and_odd_views_are_not_exported(gpu, kernels):
    x, y = await gpu.upload(noise(8)), gpu.zeros(8, np.float32)
    with pytest.raises(BufferError, match="gpu.copy"):
        x[::-1].__dlpack__()
    with pytest.raises(BufferError, match="no type"):
        x.view("S4").__dlpack__()
    async with kernels.held(y, y, 1):
        with anyio.move_on_after(0):
            await gpu.upload(noise(8), out=x)
    with pytest.raises(asyncuda.AbortedError):
        torch.from_dlpack(x)


async def test_an_export_outlives_the_device(device):
    async with asyncuda.open(device) as gpu:
        x, big = await gpu.upload(noise(8)), await gpu.upload(noise(8 * MiB))
        tensor = torch.from_dlpack(x)
    assert_same((tensor + 1).cpu().numpy(), noise(8) + 1)
    with pytest.raises(asyncuda.ClosedError):
        torch.from_dlpack(big)
    if gpu.simulated:
        assert (device._api.memory.used, device._api.retains) == (2 * MiB, 1)
    del tensor
    await anyio.to_thread.run_sync(gpu._resources.driver_thread.join)
    if gpu.simulated:
        assert (device._api.memory.used, device._api.retains) == (0, 0)


async def test_foreign_arrays_are_sources_outs_and_arguments(gpu, kernels):
    a = noise((6, 4))
    x, y = torch.nn.Parameter(tensor_on(gpu, a)), tensor_on(gpu, 0 * a)
    kernels._add.launch(x, y, 24, 1, grid=1, block=32)
    assert_same(await gpu.download(y.T), (a + 1).T)
    assert await gpu.upload(-a, out=y) is y
    assert await gpu.copy(x[:3], out=y[::2]) is not None
    expected = -a
    expected[::2] = a[:3]
    assert_same((await gpu.download({"y": y, "n": 3}))["y"], expected)
    view = gpu.asarray(y)
    assert (view.ptr, gpu.empty_like(y).dtype) == (y.data_ptr(), np.float32)
    assert_same(await gpu.download(view[1]), expected[1])
    assert_same(await gpu.download(x[0].expand(2, 4)), a[[0, 0]])
    with pytest.raises(ValueError, match="read-only"):
        gpu.upload(a[:2], out=y[0].expand(2, 4))


@pytest.mark.parametrize("ours", [False, True])
async def test_a_foreign_array_is_tracked_by_address_and_held_until_done(gpu, kernels, ours):
    x = await gpu.upload(noise(8))
    tensor = torch.from_dlpack(x) if ours else tensor_on(gpu, noise(8))
    written = x if ours else gpu.asarray(tensor)
    async with kernels.held(written, written, 1):
        read = await in_task(gpu.download, tensor[2:])
        del tensor, written, x
        tensor_on(gpu, -noise(8))
        await let_device_work(gpu)
        assert not read.done()
    assert_same(await read, noise(8)[2:] + 1)


async def test_foreign_memory_is_never_marked_and_is_let_go(gpu, kernels):
    tensor, y = tensor_on(gpu, noise(8)), gpu.zeros(8, np.float32)
    async with kernels.held(y, y, 1):
        withdrawn, read = gpu.upload(-noise(8), out=tensor), gpu.download(tensor)
        with anyio.move_on_after(0):
            await withdrawn
    assert_same(await read, noise(8))
    alive = weakref.ref(tensor)
    del tensor
    assert alive() is None


@pytest.mark.parametrize("name", ["float32", "bool", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
async def test_cpu_tensors_are_sources_and_outs(gpu, name):
    source = torch.arange(2 * 3 * 4 * 5).reshape(2, 3, 4, 5).to(getattr(torch, name))
    source = source.contiguous(memory_format=torch.channels_last)
    x = await gpu.upload(source)
    assert x.dtype == np.dtype(getattr(ml_dtypes, name, name))
    tensor = torch.from_dlpack(x) if torch.__version__ >= (2, 10) else asyncuda.to_torch(x)
    assert (tensor.dtype, tensor.stride()) == (source.dtype, source.stride())
    out = torch.empty(source.shape, dtype=source.dtype)
    assert await gpu.download(x, out=out) is out
    assert torch.equal(out.float(), source.float())


async def test_a_batch_of_tensors_and_parameters(gpu):
    batch = {"w": torch.nn.Parameter(torch.ones(3)), "i": torch.arange(4), "e": torch.ones(0, 2)}
    moved = await gpu.upload(batch, convert=torch.from_dlpack)
    assert all(torch.equal(moved[key].cpu(), batch[key]) for key in batch)


async def test_an_array_on_another_gpu_is_refused(gpu):
    class Elsewhere:
        def __dlpack_device__(self):
            return 2, 7

    with pytest.raises(ValueError, match="simulator" if gpu.simulated else "GPU 7"):
        gpu.download(Elsewhere())
    with pytest.raises(TypeError, match="streams and events"):
        gpu.wait("stream")


def test_importing_asyncuda_imports_none_of_them():
    names = ("torch", "cupy", "jax", "dask", "trio", "ml_dtypes", "pytest")
    program = f"import asyncuda, sys; sys.exit(str(set({names}) & set(sys.modules) or '') or 0)"
    child = run_python("sim", "-c", program)
    assert child.returncode == 0, child.stderr
