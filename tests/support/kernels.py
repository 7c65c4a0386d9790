"""Kernels with NumPy twins, one of which holds either device still."""

import ctypes
import time
from contextlib import asynccontextmanager

import numpy as np

import asyncuda

from .waiting import in_task, until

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

__global__ void hold(unsigned long long flags) { wait_for_host(flags); }

__global__ void trap() { __trap(); }
"""


def add_twin(x, y, n, value):
    np.add(x, np.float32(value), out=y)


def hold_twin(address):
    flags = (ctypes.c_int * 2).from_address(address)
    flags[0] = 1
    give_up = time.monotonic() + 20
    while not flags[1] and time.monotonic() < give_up:
        time.sleep(0.0005)


def held_add_twin(x, y, n, value, address):
    hold_twin(address)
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
        self._hold = await gpu.kernel(SOURCE, "hold", cpu=hold_twin)
        self._peek = await gpu.kernel(SOURCE, "peek", cpu=peek_twin)
        self.trap = await gpu.kernel(SOURCE, "trap", cpu=trap_twin)
        self._flags = await gpu.pinned((64, 2), np.int32)
        self._flags[:] = 0
        self.pinned_bytes = self._flags.nbytes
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

    @asynccontextmanager
    async def held_everywhere(self):
        """Fill every SM of a GPU, from another task."""
        flags = next(self._unused_flags)
        await in_task(self._hold.launch, flags.ctypes.data, grid=4096, block=256)
        await until(lambda: flags[0])
        try:
            yield
        finally:
            flags.fill(1)

    @asynccontextmanager
    async def stream_holder(self):
        """Gives a function that, inside a run, keeps its stream busy until the block ends."""
        all_flags = []

        def hold():
            all_flags.append(next(self._unused_flags))
            address, stream = all_flags[-1].ctypes.data, asyncuda.current_stream().handle
            arguments = np.array([address], np.uint64).tobytes()
            function, library = self._hold._function.handle, self._gpu._resources.driver._library
            if self._gpu.simulated:
                token, _twin = self._hold._stage_twin([address], [])
                status = library.cuLaunchKernel(function, (*[1] * 6, 0), stream, arguments + token)
            else:
                values = (address,), (ctypes.c_uint64,)
                status = library.cuLaunchKernel(function, *[1] * 6, 0, stream, values, 0)
            assert status[0] == 0

        hold.until_started = lambda count: until(
            lambda: sum(each[0] for each in all_flags) >= count
        )
        try:
            yield hold
        finally:
            for flags in all_flags:
                flags.fill(1)


def fill_on_stream(gpu, x, value):
    """Inside a run: set each byte of a contiguous array, by a bare call of the driver."""
    library, stream = gpu._resources.driver._library, asyncuda.current_stream().handle
    assert not x.size or library.cuMemsetD8Async(x.ptr, value, x.nbytes, stream)[0] == 0
