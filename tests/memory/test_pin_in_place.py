import asyncio
import gc
import mmap
import weakref
from multiprocessing.shared_memory import SharedMemory

import anyio
import numpy as np
import pytest
from support import (
    KiB,
    MiB,
    assert_same,
    every_loop,
    fill_on_stream,
    in_task,
    is_pinned,
    let_device_work,
    noise,
    only_simulated,
    until,
    until_empty,
)

import asyncuda

pytestmark = pytest.mark.anyio
U1 = np.uint8


def paged(size):
    """An array that shares no page with any other."""
    a = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), U1)
    a[:] = noise(size, U1)
    return a


async def pin_and_leave(gpu, a):
    async with gpu.pin_in_place(a):
        pass


@every_loop
async def test_it_is_pinned_and_counted_for_the_block(gpu):
    a, before = noise(MiB), gpu.statistics()
    async with gpu.pin_in_place(a):
        assert await is_pinned(gpu, a) and gpu._pinned.holds(a[-1:].ctypes.data)
        now = gpu.statistics()
        assert now.pinned_bytes - before.pinned_bytes == now.pinned_in_use
        assert a.nbytes <= now.pinned_in_use <= a.nbytes + mmap.PAGESIZE
        await gpu.download(await gpu.upload(-a), out=a)
        assert_same(await gpu.download(await gpu.upload(a[::-2])), -noise(MiB)[::-2])
    assert not await is_pinned(gpu, a) and not gpu._pinned.holds(a.ctypes.data)
    assert gpu.statistics().pinned_in_use == 0


@pytest.mark.parametrize("kind", ["bytearray", "tensor", "reversed"])
async def test_what_it_takes(gpu, kind):
    source = bytearray(noise(MiB, U1).tobytes())
    a = np.frombuffer(source, U1)
    if kind != "bytearray":
        source = a[::-1] if kind == "reversed" else pytest.importorskip("torch").from_numpy(a)
    async with gpu.pin_in_place(source):
        assert await is_pinned(gpu, a)
        assert_same(await gpu.download(await gpu.upload(a)), noise(MiB, U1))


@pytest.mark.parametrize("closes", [False, True])
async def test_shared_memory_can_be_closed_after_the_block_and_not_before(device, closes):
    shared = SharedMemory(create=True, size=MiB)
    shared.unlink()
    a = np.ndarray(MiB, U1, shared.buf)  # This alone would not stop it from closing.
    async with asyncuda.open(device) as gpu, gpu.pin_in_place(a):
        await gpu.download(await gpu.upload(noise(MiB, U1)), out=a)
        assert_same(a, noise(MiB, U1))
        with pytest.raises(BufferError):
            shared.close()
        if closes:
            await gpu.aclose()
    shared.close()


async def test_bad_arrays_get_clear_errors(device):
    async with asyncuda.open(device, pinned_limit=8 * MiB) as gpu:
        before = gpu.statistics()
        with pytest.raises(ValueError, match="1,048,576 bytes is read-only"):
            await pin_and_leave(gpu, bytes(MiB))
        with pytest.raises(TypeError, match="pin_in_place.*not list"):
            await pin_and_leave(gpu, [1, 2])
        with pytest.raises(asyncuda.OutOfMemoryError, match="never fit.*8,388,608"):
            await pin_and_leave(gpu, paged(7 * MiB))
        async with (block := gpu.pin_in_place(np.empty(0))):
            assert gpu.statistics() == before
        with pytest.raises(RuntimeError, match="already entered"):
            await block.__aenter__()


async def test_a_neighbour_on_the_same_page_is_unharmed(gpu):
    both = paged(MiB)
    a, neighbour = both[24 : 200 * KiB + 8], both[200 * KiB + 8 :]
    async with gpu.pin_in_place(a):
        assert await is_pinned(gpu, a) and not await is_pinned(gpu, neighbour[:8])
        assert_same(await gpu.download(await gpu.upload(neighbour)), neighbour)
        if not gpu.simulated:
            torch = pytest.importorskip("torch")
            assert_same(torch.from_numpy(neighbour).cuda().cpu().numpy(), neighbour)
        async with gpu.pin_in_place(neighbour):
            assert_same(await gpu.download(await gpu.upload(both)), both)
        assert await is_pinned(gpu, a)
        assert_same(await gpu.download(await gpu.upload(a)), a)


async def test_a_tensor_that_moves_leaves_no_pin_for_the_next_array_to_lie_in(gpu):
    torch = pytest.importorskip("torch")
    tensor = torch.ones(40 * MiB, dtype=torch.uint8)  # The C library maps one this big by itself.
    async with gpu.pin_in_place(tensor):
        await gpu.upload(tensor)
        tensor.share_memory_()
        later = torch.full_like(tensor, 2)
        assert (await gpu.download(await gpu.upload(later)) == 2).all()
        await until(lambda: not gpu.statistics().pinned_in_use)
        assert not await is_pinned(gpu, later.numpy())
        assert (await gpu.download(await gpu.upload(tensor)) == 1).all()


async def test_memory_that_is_partly_pinned_is_refused(gpu):
    a = paged(MiB)
    async with gpu.pin_in_place(a[: 200 * KiB + 8]):
        with pytest.raises(ValueError, match="overlaps memory that another block"):
            await pin_and_leave(gpu, a[100 * KiB :])
        assert_same(await gpu.download(await gpu.upload(a)), a)
    await until_empty(gpu)


async def test_blocks_share_a_pin_until_the_last_leaves(gpu):
    a = paged(MiB)
    first, second = gpu.pin_in_place(a), gpu.pin_in_place(a)
    await asyncio.gather(first.__aenter__(), second.__aenter__())
    await pin_and_leave(gpu, a[KiB:-KiB])
    await first.__aexit__(None, None, None)
    assert await is_pinned(gpu, a) and gpu.statistics().pinned_in_use == MiB
    await asyncio.gather(second.__aexit__(None, None, None), pin_and_leave(gpu, a))
    assert not await is_pinned(gpu, a) and gpu.statistics().pinned_in_use == 0


async def test_memory_that_is_already_pinned_stays_so(gpu, device):
    own, a = await gpu.pinned(MiB, U1), paged(MiB)
    before = gpu.statistics()
    async with asyncuda.open(device) as other, other.pin_in_place(a[: 512 * KiB]):
        for pinned in (own, a[: 512 * KiB]):
            async with gpu.pin_in_place(pinned):
                assert gpu.statistics() == before
            assert await is_pinned(gpu, pinned)
        with pytest.raises(ValueError, match="another library or device"):
            await pin_and_leave(gpu, a)
    async with asyncuda.open(device) as other, other.pin_in_place(a[64 * KiB : 128 * KiB]):
        with pytest.raises(ValueError, match="another library or device"):
            await pin_and_leave(gpu, a)
        assert gpu.statistics() == before


@every_loop
async def test_it_waits_for_room_and_takes_that_of_idle_arrays(device):
    async with asyncuda.open(device, pinned_limit=8 * MiB) as gpu:
        hoard, seen = [await gpu.pinned(4 * MiB, U1)], []

        async def pin():
            async with gpu.pin_in_place(paged(5 * MiB)):
                seen.append(gpu.statistics().pinned_bytes)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pin)
            await until(lambda: gpu._pinned._wait_queue.waiting)
            hoard.clear()
        assert seen == [7 * MiB]


@every_loop
@pytest.mark.parametrize("cancelled", [False, True])
async def test_leaving_waits_for_the_copies_of_other_tasks(gpu, kernels, cancelled):
    a, x = paged(MiB).view("f4"), gpu.zeros(MiB // 4, "f4")
    alive, done = weakref.ref(a.base), []
    block, scope = gpu.pin_in_place(a), anyio.CancelScope()

    async def leave():
        with scope:
            await block.__aexit__(None, None, None)
        done.append(True)

    await block.__aenter__()
    async with anyio.create_task_group() as tasks, kernels.held(x, x, 1):
        download = await in_task(gpu.download, x, out=a)
        tasks.start_soon(leave)
        await let_device_work(gpu)  # Unrelated copies do not wait.
        if cancelled:
            scope.cancel()
            await until(lambda: done)
        assert done == [True] * cancelled and await is_pinned(gpu, a)
    assert set(await download) == {1}
    await until(lambda: gpu.statistics().pinned_in_use == kernels.pinned_bytes)
    del a, download
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("way", ["up", "down", "strided", "nested", "rows", "graph"])
async def test_a_copy_that_is_called_during_the_leaving_follows_it(gpu, kernels, way):
    a, x = paged(MiB).reshape(4, -1), gpu.zeros(8, "f4")
    y = await gpu.upload(a)
    if way == "graph":
        graph = await gpu.capture(lambda each: fill_on_stream(gpu, each, 0) or each, a)
    call = {
        "up": lambda: gpu.upload(a),
        "down": lambda: gpu.download(y, out=a),
        "strided": lambda: gpu.download(y[::2], out=a[:2]),
        "nested": lambda: gpu.upload({"a": a[0], "b": a[1]}),
        "rows": lambda: gpu.upload(a, index=([2, 0], None)),
        "graph": lambda: graph(a),
    }[way]
    await gpu.wait(y)
    block = gpu.pin_in_place(a)
    await block.__aenter__()
    async with anyio.create_task_group() as tasks, kernels.held(x, x, 1):
        gpu.download(x)
        tasks.start_soon(block.__aexit__, None, None, None)
        await until(lambda: gpu._scheduler.unpinning)
        late = await in_task(call)
        for _ in range(5):
            await let_device_work(gpu)
        assert not late.done()
    await late
    assert_same(a[3], noise(MiB, U1)[-256 * KiB :])


@every_loop
async def test_cancelling_the_entry_leaves_nothing_pinned(gpu):
    a = paged(MiB)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(pin_and_leave, gpu, a)
        while not gpu.statistics().pinned_in_use:
            await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()
    await until_empty(gpu)
    assert not await is_pinned(gpu, a)


async def test_the_array_lives_until_closing_has_unpinned_it(gpu, device):
    a = paged(MiB)
    alive, other = weakref.ref(a), await asyncuda.open(device)
    async with other.pin_in_place(a):
        del a
        a = alive()
        assert a is not None
        await other.aclose()
        assert not await is_pinned(gpu, a)
        del a
    assert alive() is None


@only_simulated
async def test_a_refusal_by_the_driver_leaves_nothing_behind(gpu, sim):
    a, before = paged(MiB), gpu.statistics()
    sim.fail_next("pin")
    with pytest.raises(asyncuda.OutOfMemoryError, match="pin_in_place"):
        await pin_and_leave(gpu, a)
    assert gpu.statistics() == before
    async with gpu.pin_in_place(a):
        assert await is_pinned(gpu, a)


async def test_what_is_no_host_array_is_not_told_to_pin_a_copy(gpu):
    for wrong in ([noise(8), noise(8)], gpu.empty(8, "f4")):
        with pytest.raises(TypeError, match="pin each host array in a block of its own"):
            gpu.pin_in_place(wrong)
