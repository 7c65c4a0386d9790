"""For tests of the blocking face."""

import gc
import signal
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

import anyio
import numpy as np

from .kernels import SOURCE, add_twin, held_add_twin


def wait_for(condition):
    give_up = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.001)


def wait_for_empty(gpu, pinned=0):
    def is_empty():
        gc.collect()
        now = gpu.statistics()
        return now.device_in_use == now.pinned_in_use - pinned == now.ops_in_flight == 0

    wait_for(is_empty)


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("asyncuda")}


def is_waiting(thread):
    """Whether it is asleep in one of the blocking face's waits."""
    was_enabled = gc.isenabled()
    gc.disable()  # Python 3.11 can deadlock if it collects inside this call.
    try:
        frame = sys._current_frames().get(thread.ident)
    finally:
        if was_enabled:
            gc.enable()
    return frame is not None and frame.f_code.co_name == "wait_until"


@contextmanager
def ctrl_c_once_waiting(then=lambda: None, is_armed=lambda: True):
    """Send this thread SIGINT when it waits, and expect that to end the block."""
    main = threading.current_thread()

    def interrupt():
        wait_for(lambda: is_armed() and is_waiting(main))
        signal.pthread_kill(main.ident, signal.SIGINT)
        then()

    sender = threading.Thread(target=interrupt)
    sender.start()
    try:
        yield
    except KeyboardInterrupt:
        return
    finally:
        sender.join()
    raise AssertionError("Ctrl-C was swallowed")


class BlockingKernels:
    def __init__(self, gpu):
        self._add = gpu.kernel(SOURCE, "add", cpu=add_twin)
        self._held_add = gpu.kernel(SOURCE, "held_add", cpu=held_add_twin)
        self._flags = gpu.pinned(2, np.int32)

    def add(self, x, y, value):
        return self._add.launch(x, y, y.size, value, grid=32, block=128)

    @contextmanager
    def held(self, x, y, value):
        """y = x + value, by a kernel that is running until the block ends."""
        flags = self._flags
        flags[:] = 0
        future = self._held_add.launch(x, y, y.size, value, flags.ctypes.data, grid=1, block=128)
        wait_for(lambda: flags[0] or future.done())
        try:
            yield future
        finally:
            flags[:] = 1


class Awaited:
    """Dresses a blocking device, kernel, graph or future as its async twin, for the same tests."""

    def __init__(self, inner):
        self._dressed = inner

    def __await__(self):
        yield from anyio.lowlevel.checkpoint().__await__()
        return self._dressed.result()

    def __call__(self, *args, **kwargs):
        bare = [each._dressed if isinstance(each, Awaited) else each for each in args]
        result = self._dressed(*bare, **kwargs)
        return Awaited(result) if isinstance(result, Future) else result

    def __getattr__(self, name):
        member = getattr(self._dressed, name)

        async def call(*args, **kwargs):
            result = member(*args, **kwargs)
            return Awaited(result) if name in ("kernel", "capture") else result

        @asynccontextmanager
        async def enter(block):
            with block:
                yield

        if name in ("allocate", "pinned", "trim", "kernel", "capture"):
            return call
        if name == "pin_in_place":
            return lambda array: enter(member(array))
        return Awaited(member) if callable(member) else member
