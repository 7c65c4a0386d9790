"""A driver that fails, and devices that are opened and closed many times."""

import gc
import os
import threading
from contextlib import suppress

import anyio
import pytest
from support import SOURCE, KiB, MiB, add_twin, assert_same, noise

import asyncuda

pytestmark = pytest.mark.anyio
FREEING = ("Destroy", "Release", "Unmap", "Unregister", "Unload", "Free")


async def typical_program(sim):
    async with asyncuda.open(sim, pinned_limit=4 * MiB) as gpu:
        add, a = await gpu.kernel(SOURCE, "add", cpu=add_twin), noise((2, 20_001))
        pinned = await gpu.pinned(a.shape, a.dtype)
        pinned[:] = a
        x = await gpu.copy(await gpu.upload(pinned, row_align=16))
        y = gpu.zeros(a.shape, a.dtype)
        add.launch(x, y, y.size, 1, grid=1, block=1)
        assert_same(await gpu.download(y), a + 1)
        del x, y
        await gpu.trim()


async def test_each_driver_call_fails_in_turn():
    calls, clean = [], asyncuda.Simulator(MiB)
    clean._api.call_hooks.append(calls.append)
    await typical_program(clean)
    baseline = resources_in_use()
    for call in dict.fromkeys(calls):
        for nth in range(1, calls.count(call) + 1):
            sim = asyncuda.Simulator(MiB)
            api = sim._api
            api.call_hooks.append(
                lambda name, api=api, at=(call, nth): 999 * ((name, api.calls[name]) == at)
            )
            with anyio.fail_after(20), suppress(asyncuda.AsyncudaError):
                await typical_program(sim)
            assert api.streams.fault is None, (call, nth)
            left = [api.retains, api.modules, api.streams.streams, api.streams.events]
            left += [api.memory.pages, api.memory.reserved.sizes, api.memory.pinned.sizes]
            if any(word in call for word in FREEING):
                with api.streams.changed:  # What the driver refused to free stays, and no more.
                    api.streams.power_off()
            else:
                assert not any(left), (call, nth, left)
    await until_no_more_than(baseline)


def resources_in_use():
    gc.collect()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


async def until_no_more_than(baseline):
    with anyio.fail_after(20):
        while any(now > then for now, then in zip(resources_in_use(), baseline, strict=True)):
            await anyio.sleep(0.01)


async def test_many_opens_and_closes_leak_no_thread_or_descriptor(device):
    async def open_and_close():
        async with asyncuda.open(device, pinned_limit=64 * KiB, device_limit=MiB) as gpu:
            await gpu.upload(noise(8))

    await open_and_close()
    baseline = resources_in_use()
    for _ in range(200):
        await open_and_close()
    await until_no_more_than(baseline)


def drop_a_device(sim):
    async def forget_to_close():
        gpu = await asyncuda.open(sim)
        await gpu.upload(noise(8))

    thread = threading.Thread(target=anyio.run, args=(forget_to_close,))
    thread.start()
    thread.join()


async def test_an_open_that_is_cancelled_or_a_device_that_is_dropped_leaks_nothing():
    sim, baseline = asyncuda.Simulator(), resources_in_use()
    with anyio.move_on_after(0):
        await asyncuda.open(sim)

    with pytest.warns(ResourceWarning):
        drop_a_device(sim)
    await until_no_more_than(baseline)
    assert sim._api.retains == 0


@pytest.mark.filterwarnings("error::ResourceWarning")
async def test_a_dropped_device_is_released_though_its_warning_is_raised_and_kept(monkeypatch):
    sim, baseline, kept = asyncuda.Simulator(), resources_in_use(), []
    monkeypatch.setattr("sys.unraisablehook", kept.append)  # As pytest and error trackers do.

    drop_a_device(sim)
    await until_no_more_than(baseline)
    assert [each.exc_type for each in kept] == [ResourceWarning]
    assert sim._api.retains == 0
