"""Threads, signals and forks."""

import ctypes
import gc
import threading

import anyio
import numpy as np
import pytest
from support import Kernels, MiB, assert_same, in_task, noise, run_child

import asyncuda
from asyncuda._cuda.driver import REAL_DRIVER

pytestmark = pytest.mark.anyio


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
