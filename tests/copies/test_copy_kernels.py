"""Copies that the built-in kernels do, and the ways that remain when they cannot."""

from contextlib import asynccontextmanager

import anyio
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
    until_empty,
)
from support.strategies import Scrambling, device_view, scramblings, shapes

import asyncuda
from asyncuda._copies import copy_kernels, steps, strategy

pytestmark = pytest.mark.anyio

EVERYDAY = {
    "fortran": lambda a: np.asfortranarray(a.reshape(600, -1).view("f4")),
    "bgr": lambda a: a[..., ::-1],
    "nchw": lambda a: a.transpose(0, 3, 1, 2),
    "flipped": lambda a: a[:, :, ::-1],
    "two channels": lambda a: a[..., ::-2],
    "big-endian": lambda a: a.reshape(600, -1).view(">u2").T,
    "records": lambda a: a.view("V3")[..., 0].T,
    "qubits": lambda a: a.ravel()[: 1 << 18].reshape((2,) * 18).T,
}


def native(a):
    return a.astype(a.dtype.newbyteorder("="), order="C")


def same_bytes(actual, expected):
    assert (actual.shape, native(actual).tobytes()) == (expected.shape, native(expected).tobytes())


async def host_copy(gpu, a, pinned):
    host = await gpu.pinned(a.shape, a.dtype) if pinned else np.empty_like(a)
    host = host.view(a.dtype)
    host[...] = a
    return host


@asynccontextmanager
async def gpu_filled(gpu, kernels, device):
    """No kernel gets an SM until the block ends."""
    if not gpu.simulated:
        async with kernels.held_everywhere():
            yield
        return
    streams = device._api.streams
    streams.is_full = True
    try:
        yield
    finally:
        with streams.changed:
            streams.is_full = False
            streams.changed.notify_all()


@pytest.fixture
def impatient(retune):
    retune(sm_patience_us=100)


@pytest.mark.parametrize("arrange", EVERYDAY.values(), ids=EVERYDAY)
@pytest.mark.parametrize("pinned", [False, True])
async def test_everyday_layouts_cross_flat(gpu, device, arrange, pinned):
    whole = await host_copy(gpu, random_bytes((6, 200, 320, 3)), pinned)
    a, expected = arrange(whole), arrange(whole.copy())
    for row_align in (None, 64):
        x = await gpu.upload(a, row_align=row_align)
        same_bytes(await gpu.download(x), expected)
        a[...] = np.zeros((), a.dtype)
        same_bytes(await gpu.download(x, out=a), expected)
    if gpu.simulated:
        assert 0 < device._api.calls["cuMemcpyByKernel"] < 50


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "V3", "V12", "V16"])
@pytest.mark.parametrize(
    "shape", [(1, 32, 32), (1, 257, 131), (3, 33, 9), (5, 70, 95), (2, 8, 2100)]
)
async def test_transposes_that_end_within_a_tile(gpu, dtype, shape):
    a = random_bytes(shape, dtype)
    swapped = Scrambling(shape, (slice(None),) * 3, (0, 2, 1))
    x, turned = device_view(await gpu.upload(a), swapped), swapped.of(a)
    frame = random_bytes([size + 2 for size in turned.shape], dtype, 1)
    y, inside = await gpu.upload(frame), (slice(1, -1), slice(1, -1), slice(-2, 0, -1))
    gpu.copy(x, out=y[inside])
    frame[inside] = turned
    same_bytes(await gpu.download(y), frame)
    same_bytes(await gpu.download(x), turned)
    same_bytes(await gpu.download(await gpu.upload(turned)), turned)


def test_every_way_matches_numpy_and_touches_no_other_byte(device, monkeypatch, retune):
    async def check(shape, dtype, views, pinned, index):
        wholes = [random_bytes(view.outer, dtype, n) for n, view in enumerate(views)]
        x, y = await gpu.upload(wholes[:2])
        host = await host_copy(gpu, wholes[2], pinned)
        a, b, c = (view.of(whole) for view, whole in zip(views, wholes, strict=True))
        source, target = (slice(None) if rows is None else rows for rows in index or (None, None))
        if not shape:
            source = target = ...
        gpu.copy(device_view(x, views[0]), out=device_view(y, views[1]), index=index)
        b[target] = a[source]
        gpu.upload(views[2].of(host), out=device_view(x, views[0]), index=index)
        a[target] = c[source]
        await gpu.download(device_view(y, views[1]), out=views[2].of(host), index=index)
        c[target] = b[source]
        for actual, expected in zip([*await gpu.download([x, y]), host], wholes, strict=True):
            same_bytes(actual, expected)

    @settings(max_examples=200)
    @given(
        st.data(),
        st.one_of(shapes, st.tuples(st.integers(1, 40), st.sampled_from([16, 64, 100]))),
        st.sampled_from(["u1", ">u2", "u4", "u8", "V3", "V16", "V48", "V256"]),
        st.booleans(),
    )
    def run(data, shape, dtype, pinned):
        by_kernel[:] = [data.draw(st.sampled_from([True, True, False]))]
        views = [data.draw(scramblings(shape)) for _ in range(3)]
        rows = st.none() | st.permutations(range(shape[0])) if shape else st.none()
        index = data.draw(st.tuples(rows, rows))
        call(check, shape, dtype, views, pinned, index if any(index) else None)

    by_kernel = [True]
    for name in ("choose_plan", "choose_rows_plan", "choose_plan_within"):
        monkeypatch.setattr(steps, name, getattr(strategy, name).__wrapped__)
    for name in ("_needs_kernel", "_rows_need_kernel", "_within_needs_kernel"):
        monkeypatch.setattr(strategy, name, lambda *_: by_kernel[0])
    # Tiny slots, so that even these arrays are cut into chunks. The GPU is never full here.
    retune(
        slot_bytes=4 * KiB, part_bytes=KiB, inline_bytes=KiB, thread_bytes=KiB, sm_patience_us=10**6
    )
    with device_in_thread(device) as (call, gpu):
        run()


@pytest.mark.parametrize("block", [24, 512, 4096, 70_000])
@pytest.mark.parametrize("pinned", [False, True])
async def test_a_caches_blocks_are_scattered_and_gathered(gpu, device, block, pinned):
    count, random = 2 * MiB // block, np.random.default_rng(0)
    before = [random_bytes((count, block), seed=n) for n in range(3)]
    hosts = [
        await host_copy(gpu, random_bytes((count, block), seed=9 + n), pinned) for n in range(3)
    ]
    cache = await gpu.upload(before)
    on_host, on_device = (random.permutation(count)[: count // 2] for _ in range(2))
    await gpu.upload(hosts, out=cache, index=(on_host, on_device))
    for layer, host, x in zip(before, hosts, cache, strict=True):
        layer[on_device] = host[on_host]
        assert_same(await gpu.download(x), layer)
        assert_same(await gpu.download(x, index=(on_host, None)), layer[on_host])
        assert_same(await gpu.download(await gpu.copy(x, index=(on_host, None))), layer[on_host])
    expected = [host.copy() for host in hosts]
    await gpu.download(cache, out=hosts, index=(on_host, on_device))
    for layer, host, wanted in zip(before, hosts, expected, strict=True):
        wanted[on_device] = layer[on_host]
        assert_same(host, wanted)
    if gpu.simulated and block <= 4096:
        assert sum(n for call, n in device._api.calls.items() if call.startswith("cuMemcpy")) < 400


@only_simulated
async def test_a_reversal_on_the_device_never_leaves_it(gpu, sim):
    x = await gpu.upload(noise((300, 400)))
    sim._api.calls.clear()
    y = await gpu.copy(x[::-1, ::-1])
    assert {call for call in sim._api.calls if call.startswith("cuMemcpy")} == {"cuMemcpyByKernel"}
    assert_same(await gpu.download(y), noise((300, 400))[::-1, ::-1])


async def test_a_transposed_tensor_comes_down_and_is_copied(gpu):
    pytest.importorskip("torch")
    a = noise((700, 900))
    t = (await gpu.upload(a, convert=asyncuda.to_torch)).T
    assert_same(await gpu.download(gpu.asarray(t)), a.T)
    assert_same(await gpu.download(await gpu.copy(t)), a.T)


async def test_over_four_gibibytes_are_arranged(gpu):
    if gpu.simulated:
        pytest.skip("the twins would take minutes")
    a = np.zeros((3, 4 * GiB // 3 + 1000), np.uint8)
    marks = np.linspace(0, a.shape[1] - 1, 300, dtype=int)
    a[:, marks] = expected = random_bytes((3, 300))
    x = await gpu.upload(a.T)
    assert_same(await gpu.download(x, index=(marks, None)), expected.T)
    y = await gpu.copy(x[::-1, ::-1])
    a[:, marks] = 0
    await gpu.download(y, out=a.T)
    assert_same(a[::-1, ::-1][:, marks], expected)
    assert np.count_nonzero(a) == np.count_nonzero(expected)


async def test_copies_across_the_link_end_while_the_gpu_is_full(impatient, gpu, kernels, device):
    a, rows = random_bytes((200, 320, 3))[..., ::-1], np.arange(200)[::-1]
    x, out = await gpu.upload(np.zeros(a.shape, a.dtype)), np.empty(a.shape[::-1], a.dtype).T
    async with gpu_filled(gpu, kernels, device):
        with anyio.fail_after(10):
            await gpu.upload(a, out=x)
            assert_same(await gpu.download(x, out=out), a)
            assert_same(await gpu.download(x, index=(rows, None)), a[::-1])


async def test_copies_end_at_the_device_limit(device):
    a, rows = noise((1024, 512)), np.arange(1024)[::-1]
    async with asyncuda.open(device, device_limit=4 * MiB) as gpu:
        x, y = await gpu.upload([np.asfortranarray(a)] * 2)
        assert gpu.statistics().device_in_use == 4 * MiB
        assert_same(await gpu.download(x, index=(rows, None)), a[::-1])
        await gpu.copy(x, out=y, index=(rows, None))
        assert_same(await gpu.download(y), a[::-1])


async def test_without_a_compiler_it_warns_and_is_only_slower(device, monkeypatch, caplog):
    def refuse(_):
        raise asyncuda.CompileError("NVRTC is too old.")

    monkeypatch.setattr(copy_kernels, "_image", refuse)
    a = noise((200, 100))
    async with asyncuda.open(device) as gpu:
        x = await gpu.upload(np.asfortranarray(a))
        assert_same(await gpu.download(await gpu.copy(x[:9, ::-1])), a[:9, ::-1])
    assert "NVRTC is too old" in caplog.text


async def test_opening_a_second_device_does_not_wait_for_the_firsts_kernel(gpu, kernels, device):
    x = gpu.zeros(4, np.float32)
    # cuStreamCreate waits for kernels when the process first has this many streams.
    await (await asyncuda.open(device)).aclose()
    async with kernels.held(x, x, 1) as held:
        with anyio.fail_after(10):
            other = await asyncuda.open(device)
        assert not held.done()
    await other.aclose()
    assert_same(await gpu.download(await gpu.copy(x[::-1])), np.ones(4, np.float32))


@only_simulated
@pytest.mark.parametrize("up", [True, False])
@pytest.mark.parametrize("calls_before", [0, 1, 3])
async def test_cancelling_or_failing_midway_gives_every_slot_back(gpu, sim, up, calls_before):
    a, x = np.asfortranarray(noise((1500, 1500))), await gpu.upload(noise((1500, 1500)))
    for fails in (False, True) * 5:
        seen, paused = [], sim.paused()

        def interfere(call, seen=seen, paused=paused, fails=fails):
            seen += [call] * (call == "cuMemcpyByKernel")
            if len(seen) != calls_before + 1 or call != "cuMemcpyByKernel":
                return 0
            return 999 if fails else paused.__enter__() or 0

        sim._api.call_hooks[:] = [interfere]
        op = gpu.upload(a, out=x) if up else gpu.download(x, out=a)
        await until(lambda seen=seen: len(seen) > calls_before)
        if not fails:
            op.cancel()
        with pytest.raises(asyncuda.CudaError if fails else asyncuda.AbortedError):
            await op
        if not fails:
            paused.__exit__(None, None, None)
    sim._api.call_hooks.clear()
    assert_same(await gpu.download(await gpu.upload(a)), np.ascontiguousarray(a))


@pytest.mark.parametrize("pinned", [False, True])
async def test_small_urgent_copies_beside_big_ones_are_right(gpu, device, pinned):
    big = await gpu.pinned(64 * MiB, np.uint8)
    x, y = await gpu.upload([big, big])
    small = await host_copy(gpu, noise(64 * KiB), pinned)
    for round in range(20):
        bulk = [await in_task(gpu.upload, big, out=x) for _ in range(3)]
        bulk.append(await in_task(gpu.download, y))
        with gpu.priority("high"):
            z = await gpu.upload(small[round:])
            out = await host_copy(gpu, np.zeros_like(small), pinned)
            assert_same(await gpu.download(z, out=out[round:]), small[round:])
        await gpu.wait(*bulk)
    if gpu.simulated:
        assert device._api.calls["cuMemcpyByKernel"]


@only_simulated
async def test_a_kernel_follows_its_tasks_small_upload_on_one_stream(gpu, kernels, sim):
    x = await gpu.upload(noise(1000))
    sim._api.calls.clear()
    # The engine cannot see the upload end before the kernel has been issued.
    sim._api.call_hooks.append(
        lambda call: 600 * (call == "cuEventQuery" and not sim._api.calls["cuLaunchKernel"])
    )
    gpu.upload(noise(1000, seed=1), out=x)
    kernels.add(x, x, 1)
    with anyio.fail_after(10):
        assert_same(await gpu.download(x), noise(1000, seed=1) + 1)


@only_simulated
async def test_no_kernel_follows_a_small_upload_that_failed(gpu, kernels, sim):
    x = await gpu.upload(noise(1000))
    sim._api.call_hooks.append(lambda call: 600 * (call == "cuEventQuery" and is_still))
    sim.fail_next("copy")
    is_still, upload = True, gpu.upload(noise(1000), out=x)
    await until(lambda: sim._api.calls["cuMemcpyHtoDAsync"] == 2)
    kernel, queries = kernels.add(x, x, 1), sim._api.calls["cuEventQuery"]
    await until(lambda: sim._api.calls["cuEventQuery"] > queries + 3)
    is_still = False
    with pytest.raises(asyncuda.AbortedError):
        await kernel
    with pytest.raises(asyncuda.CudaError):
        await upload
    assert not sim._api.calls["cuLaunchKernel"]


class TestASmallDownloadBehindItsKernel:
    async def test_is_read_on_the_kernels_stream(self, gpu, kernels, device):
        x = await gpu.upload(noise(1001))
        async with kernels.held(x, x, 1):
            op = gpu.download(x[1:])
            await let_device_work(gpu)
        assert_same(await op, noise(1001)[1:] + 1)
        if gpu.simulated:
            assert (
                device._api.calls["cuMemcpyByKernel"],
                device._api.calls["cuMemcpyDtoHAsync"],
            ) == (1, 0)

    async def test_is_cancelled_at_once_and_writes_nothing_later(self, gpu, kernels):
        x, out = await gpu.upload(noise(1000)), np.zeros(1000, np.float32)
        async with kernels.held(x, x, 1) as held:
            op = gpu.download(x, out=out)
            await let_device_work(gpu)
            op.cancel()
            await until(op.done)
            assert not held.done()
        assert_same(await gpu.download(x), noise(1000) + 1)
        assert not out.any()

    @only_simulated
    async def test_takes_the_link_if_the_gpu_fills_up(self, impatient, gpu, kernels, sim):
        x = await gpu.upload(noise(1000))
        async with gpu_filled(gpu, kernels, sim):
            async with kernels.held(x, x, 1):
                op = gpu.download(x)
                await until(lambda: sim._api.calls["cuMemcpyByKernel"])
            assert_same(await op, noise(1000) + 1)
            x.free()
            trimming = await in_task(gpu.trim)
            with anyio.move_on_after(
                0.05
            ):  # Its pages must stay for the read that is still queued.
                await trimming
        await gpu.trim()
        await until_empty(gpu, kernels.pinned_bytes)
        assert_same(await gpu.download(await gpu.upload(noise(9))), noise(9))

    @only_simulated
    async def test_fails_as_a_copy_does(self, gpu, kernels, sim):
        x = await gpu.upload(noise(1000))
        async with kernels.held(x, x, 1):
            sim.fail_next("copy")
            op = gpu.download(x)
            await until(lambda: sim._api.calls["cuMemcpyByKernel"])
        with pytest.raises(asyncuda.CudaError):
            await op
