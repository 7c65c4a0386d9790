"""Failing drivers, signals, forks, threads and damaged input."""

import ctypes
import gc
import os
import threading
from contextlib import suppress

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SOURCE, Kernels, KiB, MiB, add_twin, assert_same, in_task, noise, run_child

import asyncuda
from asyncuda._cuda.binaries import kernels_in
from asyncuda._cuda.driver import REAL_DRIVER
from asyncuda._kernels.compiler import Source, compile_kernel
from asyncuda._kernels.signature import parse_probe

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
    clean._api.saboteurs.append(calls.append)
    await typical_program(clean)
    baseline = resources_in_use()
    for call in dict.fromkeys(calls):
        for nth in range(1, calls.count(call) + 1):
            sim = asyncuda.Simulator(MiB)
            api = sim._api
            api.saboteurs.append(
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
    for _ in range(1000):
        await open_and_close()
    await until_no_more_than(baseline)


async def test_an_open_that_is_cancelled_or_a_device_that_is_dropped_leaks_nothing():
    sim, baseline = asyncuda.Simulator(), resources_in_use()
    with anyio.move_on_after(0):
        await asyncuda.open(sim)

    async def forget_to_close():
        gpu = await asyncuda.open(sim)
        await gpu.upload(noise(8))

    thread = threading.Thread(target=anyio.run, args=(forget_to_close,))
    with pytest.warns(ResourceWarning):  # noqa: PT031
        thread.start()
        thread.join()
    await until_no_more_than(baseline)
    assert sim._api.retains == 0


def test_loops_in_several_threads_leave_their_contexts_alone(device):
    library = device._api if device else REAL_DRIVER._library

    def current():
        return (
            getattr(library._thread, "context", 0) if device else int(library.cuCtxGetCurrent()[1])
        )

    async def work(seed):
        async with asyncuda.open(device) as gpu, asyncuda.open(device) as other:
            kernels = await Kernels.load(gpu)
            for n in range(10):
                library.cuCtxSetCurrent(0)
                x = await gpu.upload(noise(50_000, seed=seed))
                kernels.add(x, x, n)
                y = await other.upload(await gpu.download(x))
                assert_same(await other.download(y), noise(50_000, seed=seed) + n)
                assert current() == 0
        finished.append(seed)

    finished = []
    threads = [
        threading.Thread(target=anyio.run, args=(work, seed), kwargs={"backend": backend})
        for seed, backend in enumerate(["asyncio", "trio", "asyncio"])
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(finished) == [0, 1, 2]


async def test_dropping_and_collecting_do_not_wait_for_a_kernel(gpu, kernels):
    x = gpu.zeros(8, np.float32)
    arrays = [gpu.empty(1 << n % 22, np.uint8) for n in range(200)]
    arrays += [await gpu.pinned(MiB, np.uint8), await gpu.download(arrays[21])]
    async with kernels.held(x, x, 1) as slow:
        while arrays:
            await in_task(arrays.pop)
        gc.collect()
        await (await in_task(gpu.upload, noise(MiB)))
        assert not slow.done()


async def test_launches_go_on_while_a_thread_calls_the_driver_holding_the_gil(gpu, kernels):
    x, stop = gpu.zeros(8, np.float32), threading.Event()

    def hog():
        if gpu.simulated:
            call, args = ctypes.PyDLL(None).usleep, (100,)
        else:
            REAL_DRIVER.enter_context(gpu._resources.context)
            call, args = ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize, ()
        while not stop.wait(0.001):
            call(*args)

    thread = threading.Thread(target=hog)
    thread.start()
    try:
        for _ in range(2000):
            await kernels.add(x, x, 1)
    finally:
        stop.set()
        thread.join()
    assert (await gpu.download(x) == 2000).all()


def test_ctrl_c_at_random_moments(device):
    child = run_child(
        device,
        """
        import faulthandler, random, signal
        faulthandler.dump_traceback_later(40, exit=True)

        async def trips(gpu, kernels):
            while True:
                x = await gpu.upload(noise(random.choice([8, 100_000])))
                kernels.add(x, x, 1)
                await gpu.download(x)

        async def main():
            async with asyncuda.open(pinned_limit=8 * MiB) as gpu:
                kernels = await Kernels.load(gpu)
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.01))
                await asyncio.gather(*(trips(gpu, kernels) for _ in range(4)))

        def interrupt(number, frame):
            # Raised at any line of ours. asyncio's own code does not survive that.
            if "asyncuda/" in frame.f_code.co_filename:
                raise KeyboardInterrupt
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.00001, 0.0002))

        signal.signal(signal.SIGALRM, interrupt)
        random.seed(0)
        if asyncuda.devices():
            asyncuda._cuda.driver.REAL_DRIVER.retain_context(0)
        for _ in range(40):
            with pytest.raises(KeyboardInterrupt):
                asyncio.run(main())
        print("survived")
        """,
    )
    assert (child.returncode, child.stdout) == (0, "survived\n"), child.stderr


def test_a_forked_child_is_refused_and_harms_nothing(device):
    child = run_child(
        device,
        """
        import gc, os

        async def main():
            async with asyncuda.open() as gpu:
                x = await gpu.upload(noise(MiB))
                lent = await gpu.download(x)
                for _ in range(20):
                    busy = gpu.upload(noise(MiB), out=x)
                    if (pid := os.fork()) == 0:
                        with pytest.raises(RuntimeError, match="fork"):
                            gpu.download(x)
                        assert_same(lent, noise(MiB))
                        del x, lent, busy
                        gc.collect()
                        os._exit(7)
                    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
                    assert_same(await gpu.download(x), noise(MiB))

        asyncio.run(main())
        """,
    )
    assert child.returncode == 0, child.stderr


@settings(max_examples=300)
@given(st.lists(st.integers(0, 2**64 - 1), max_size=4), st.text(max_size=3), st.integers(0, 80))
def test_the_signature_parser_gives_parameters_or_a_compile_error(codes, junk, at):
    symbol = "_Z14asyncuda_probeI14asyncuda_codesIJ" + "".join(f"Ly{n}E" for n in codes) + "EEEvv"
    with suppress(asyncuda.CompileError):
        assert all(
            each.size and each.alignment for each in parse_probe(symbol[:at] + junk + symbol[at:])
        )


def test_the_cubin_reader_survives_damage():
    cubin = compile_kernel(Source(SOURCE), "add", (), (9, 0)).image
    assert any("add" in symbol for symbol in kernels_in(cubin))
    random = np.random.default_rng(0)
    for _ in range(500):
        damaged = np.frombuffer(cubin, np.uint8).copy()
        damaged[random.integers(4, random.choice([64, len(cubin)]), 8)] = random.integers(0, 256, 8)
        with suppress(ValueError):
            assert isinstance(kernels_in(damaged.tobytes()), dict)
