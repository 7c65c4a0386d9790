"""Ctrl-C at every line of a call, after which the program goes on, as a notebook does."""

import signal
import sys
from pathlib import Path

import anyio
import numpy as np
import pytest
from support import SOURCE, KiB, add_twin, assert_same, noise, until_empty

import asyncuda

PACKAGE = str(Path(asyncuda.__file__).parent)
LIMITS = {"device_limit": 1024 * KiB, "pinned_limit": 1024 * KiB}
SAMPLES = [noise(size, seed=n) for n, size in enumerate((100, 100, 100, 3, 4, 64, 20_000))]


class Interrupter:
    """Sends SIGINT at each line of ours in turn: one for each attempt, the first not yet tried."""

    def __init__(self):
        self.tried = set()
        self.has_fired = False

    def arm(self):
        self.has_fired = False
        sys.settrace(self._on_call)

    def _on_call(self, frame, *_):
        """Only the test's own task is interrupted, since nothing could catch it in another."""
        caller = frame if frame.f_code.co_filename.startswith(PACKAGE) else None
        while caller and caller.f_code is not attempt.__code__:
            caller = caller.f_back
        return caller and self._on_line

    def _on_line(self, frame, event, _):
        caller = frame.f_back
        place = frame.f_code, frame.f_lineno, caller.f_code, caller.f_lineno
        if event == "line" and not self.has_fired and place not in self.tried:
            self.tried.add(place)
            self.has_fired = True
            signal.raise_signal(signal.SIGINT)
        return self._on_line


async def attempt(interrupter, call, *args):
    interrupter.arm()
    try:
        await call(*args)
        await anyio.lowlevel.checkpoint()  # Where trio delivers a Ctrl-C that it held back.
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)


async def allocating(gpu, add, x):
    small = [gpu.zeros(100, "f4") for _ in range(3)]
    small.pop(1).free()
    big = gpu.zeros((100, 1000), "f4", row_align=64)
    del big
    bigger = gpu.zeros(700 * KiB, "u1")  # Takes the memory of `big` while that is being zeroed.
    await gpu.wait()
    bigger.free()
    await gpu.allocate(300 * KiB, "u1")
    await gpu.trim()


async def pinning(gpu, add, x):
    small = await gpu.pinned(100, "u1")
    await gpu.pinned(400 * KiB, "u1")
    await gpu.pinned(600 * KiB, "u1")
    del small
    await gpu.trim()
    for _ in range(3):  # The second makes the pool grow.
        await gpu.download(gpu.zeros(200 * KiB, "u1"))
    await gpu.trim()


async def pinning_in_place(gpu, add, x):
    a = noise(50_000)
    async with gpu.pin_in_place(a), gpu.pin_in_place(a[100:]):
        gpu.upload(a)


async def pinning_numpy(gpu, add, x):
    with gpu.pinned_numpy():
        for size in (300, 400, 400, 500):  # The last needs the room of the others.
            await gpu.upload(np.ones(size * KiB, "u1"))
    await gpu.trim()


async def submitting(gpu, add, x):
    gpu.upload(noise(64), out=x)
    add.launch(x[:32], x[:32], 32, 0, grid=1, block=32)
    gpu.upload(noise(64)[32:], out=x[32:])
    gpu.copy(await gpu.upload(noise(64)), out=x)
    parts = await gpu.upload({"a": noise(3), "b": noise(4)})
    await gpu.download([x, parts])


async def running(gpu, add, x):
    gpu.run(len, x, reads=[x])
    await gpu.run(len, gpu.zeros(3, "f4"))


@pytest.mark.timeout(400)
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize(
    "call", [allocating, pinning, pinning_in_place, pinning_numpy, submitting, running]
)
def test_ctrl_c_at_every_line_leaves_the_device_right(device, backend, call):
    async def check(gpu, x):
        """New arrays share no memory with each other, nor with `x`."""
        arrays = [gpu.empty_like(a) for a in SAMPLES]
        gpu.upload(SAMPLES, out=arrays)
        pinned = [await gpu.pinned(size, "f4") for size in (25, 25, 50_000)]
        for number, a in enumerate(pinned):
            a[:] = number
        assert [set(a[[0, -1]]) for a in pinned] == [{0}, {1}, {2}]
        for back, sample in zip(await gpu.download(arrays), SAMPLES, strict=True):
            assert_same(back, sample)
        try:
            assert_same(await gpu.download(x), noise(64))
        except asyncuda.AbortedError as error:
            assert "interrupted" in str(error) or "cancelled" in str(error)

    async def main():
        if backend == "asyncio":  # Its runner would turn the signal into a cancellation.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupter = Interrupter()
        async with asyncuda.open(device, **LIMITS) as gpu:
            add, x = await gpu.kernel(SOURCE, "add", cpu=add_twin), None
            while x is None or interrupter.has_fired:
                x = await gpu.upload(noise(64))
                await gpu.trim()
                await attempt(interrupter, call, gpu, add, x)
                with anyio.fail_after(20):
                    await check(gpu, x)
            del x
            await until_empty(gpu)
            await gpu.allocate(LIMITS["device_limit"], "u1")  # No range was lost.
            await gpu.pinned(LIMITS["pinned_limit"] * 3 // 4, "u1")
        assert not gpu.simulated or not device._api.memory.pinned.sizes
        assert len(interrupter.tried) > 200

    if device:
        device = asyncuda.Simulator(LIMITS["device_limit"])  # For small pages.
    anyio.run(main, backend=backend)
