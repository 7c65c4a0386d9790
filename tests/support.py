"""Kernels with NumPy twins, and ways to hold either device still."""

import ctypes
import gc
import os
import subprocess
import sys
import textwrap
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import anyio
import anyio.from_thread
import numpy as np
import pytest

import asyncuda

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
ROOT = Path(__file__).parent.parent

LOOPS = {
    "asyncio": ("asyncio", {}),
    "uvloop": ("asyncio", {"use_uvloop": True}),
    "trio": ("trio", {}),
}
every_loop = pytest.mark.parametrize("anyio_backend", LOOPS.values(), ids=LOOPS)
only_simulated = pytest.mark.parametrize("device", ["sim"], indirect=True)

SOURCE = r"""
#define EACH(i, n) \
    for (long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)

__device__ unsigned long long now() {
    unsigned long long ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns;
}

// Says that it has started, then waits for the host. It gives up in the end, so as never to hang.
__device__ void wait_for_host(unsigned long long flags) {
    volatile int* started = (volatile int*)flags;
    *started = 1;
    __threadfence_system();
    for (auto start = now(); !started[1] && now() - start < 20000000000ull;) __nanosleep(20000);
}

__global__ void add(const float* x, float* y, long n, float value) {
    EACH(i, n) y[i] = x[i] + value;
}

__global__ void held_add(const float* x, float* y, long n, float value, unsigned long long flags) {
    wait_for_host(flags);
    EACH(i, n) y[i] = x[i] + value;
}

__global__ void peek(const unsigned char* from, unsigned char* to, long n) {
    EACH(i, n) to[i] = from[i];
}

__global__ void trap() { __trap(); }
"""


def add_twin(x, y, n, value):
    np.add(x, np.float32(value), out=y)


def held_add_twin(x, y, n, value, address):
    flags = (ctypes.c_int * 2).from_address(address)
    flags[0] = 1
    give_up = time.monotonic() + 20
    while not flags[1] and time.monotonic() < give_up:
        time.sleep(0.0005)
    add_twin(x, y, n, value)


def peek_twin(source, to, n):
    to[:] = np.frombuffer(ctypes.string_at(source.ctypes.data, n), np.uint8)


def trap_twin():
    raise RuntimeError("trap")


class Kernels:
    """Loaded up front, since loading waits for running kernels."""

    @classmethod
    async def load(cls, gpu):
        self = cls()
        self._add = await gpu.kernel(SOURCE, "add", cpu=add_twin)
        self._held_add = await gpu.kernel(SOURCE, "held_add", cpu=held_add_twin)
        self._gpu = gpu
        self._peek = await gpu.kernel(SOURCE, "peek", cpu=peek_twin)
        self.trap = await gpu.kernel(SOURCE, "trap", cpu=trap_twin)
        self._flags = await gpu.pinned((64, 2), np.int32)
        self._flags[:] = 0
        self._unused_flags = iter(self._flags)
        return self

    def add(self, x, y, value):
        """y = x + value"""
        return self._add.launch(x, y, y.size, value, grid=32, block=128)

    async def raw_rows(self, x):
        """A 2D array of bytes as a kernel sees it, padding and all."""
        raw = self._gpu.empty(x.shape[0] * x.pitch, np.uint8)
        self._peek.launch(x, raw, raw.size, grid=32, block=128)
        return (await self._gpu.download(raw)).reshape(-1, x.pitch)

    async def start_held(self, x, y, value):
        """Like `add`, but the kernel stays running until the function it returns is called."""
        flags = next(self._unused_flags)
        op = self._held_add.launch(x, y, y.size, value, flags.ctypes.data, grid=1, block=128)
        await until(lambda: flags[0] or op.done())
        return op, lambda: flags.fill(1)

    @asynccontextmanager
    async def held(self, x, y, value):
        op, release = await self.start_held(x, y, value)
        try:
            yield op
        finally:
            release()


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.001)


async def until_empty(gpu):
    def is_empty():
        gc.collect()  # A cancellation's traceback holds the frames, and they the arrays.
        now = gpu.statistics()
        assert min(now.device_in_use, now.pinned_in_use) >= 0
        return now.device_in_use == now.pinned_in_use == now.ops_in_flight == 0

    await until(is_empty)


async def in_task(function, *args, **kwargs):
    """Call from another task, and so in another lane. An operation is returned, not awaited."""
    results = []

    async def call():
        results.append(function(*args, **kwargs))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call)
    return results[0]


async def let_device_work(gpu):
    """Finish some unrelated work, which gives anything that is free to run the time to."""
    for _ in range(3):
        await (await in_task(gpu.upload, np.zeros(4, np.float32)))


def noise(shape, dtype=np.float32, seed=0):
    """Values that differ everywhere, and that float arithmetic with small integers keeps exact."""
    return np.random.default_rng(seed).integers(0, 1 << 20, shape).astype(dtype)


def random_bytes(shape, dtype=np.uint8, seed=0):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(size)), dtype).reshape(shape)


@contextmanager
def device_in_thread(device, **options):
    """For Hypothesis, which is synchronous. Gives `call(function, *args)` and the device."""
    with anyio.from_thread.start_blocking_portal() as portal:
        with portal.wrap_async_context_manager(asyncuda.open(device, **options)) as gpu:
            yield portal.call, gpu


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(actual, expected)


def child_environment(device):
    paths = [str(ROOT / "tests"), str(ROOT), os.environ.get("PYTHONPATH", "")]
    name = str(device) if isinstance(device, int) else "sim"
    return {**os.environ, "ASYNCUDA_DEVICE": name, "PYTHONPATH": os.pathsep.join(paths)}


def run_python(device, *arguments, timeout=90):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=child_environment(device),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run_child(device, program):
    """For programs that end the process or lose its device."""
    prelude = (
        "import asyncio, sys\nimport numpy as np, pytest\nimport asyncuda\nfrom support import *\n"
    )
    return run_python(device, "-c", prelude + textwrap.dedent(program))
