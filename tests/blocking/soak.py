"""Eight threads with checksums, random timeouts and Ctrl-C. Memory must stay flat.

    PYTHONPATH=tests python tests/blocking/soak.py SECONDS [ordinal]

Python delivers Ctrl-C only to the main thread, so that is one of the eight.
"""

import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from support import MiB, noise
from support.blocking import BlockingKernels, our_threads, wait_for_empty

import asyncuda

DATA = noise(MiB)


class CtrlC:
    """Raises once for each arming, so that it never lands in the soak's own bookkeeping."""

    is_armed = False

    def __call__(self, *_):
        if self.is_armed:
            self.is_armed = False
            raise KeyboardInterrupt


def check(result, a, value):
    assert result.sum(dtype=np.float64) == a.sum(dtype=np.float64) + value * a.size


def round_trip(gpu, kernels, dice, a, value):
    x, timeout = gpu.allocate(a.size, np.float32), 10 ** dice.uniform(-5, 0)
    source, out = a.copy(), np.empty_like(a)
    try:
        gpu.upload(source, out=x).result(timeout)
    except TimeoutError:
        source[:] = -1  # It is ours again, so this must reach no array that can be read.
    kernels.add(x, x, value)
    download = gpu.download(x, out=out)
    try:
        check(download.result(timeout), a, value)
    except TimeoutError:
        assert download.done()
        raise


def structure(gpu, kernels, dice, a, value):
    parts = gpu.upload({"a": a, "small": a[:3]}).result(10 ** dice.uniform(-4, 0))
    kernels.add(parts["a"], parts["a"], value)
    check(gpu.download(parts).result()["a"], a, value)


def pipelines(gpu, kernels, dice, a, value):
    def step(x):
        kernels.add(x, x, value)
        return gpu.download(x)

    with gpu.prefetch([a[:4096]] * 6) as batches, gpu.map(step, batches) as results:
        for _ in range(dice.randint(1, 6)):
            check(next(results), a[:4096], value)


def work(gpu, kernels, seed, until, ctrl_c):
    dice, counts = random.Random(seed), Counter()
    while time.monotonic() < until:
        start, size = dice.randrange(MiB // 2), int(2 ** dice.uniform(0, 19))
        [job] = dice.choices([round_trip, structure, pipelines], [20, 10, 1])
        with gpu.priority(dice.choice(["high", "normal", "low"])):
            try:
                try:
                    ctrl_c.is_armed = True
                    job(gpu, kernels, dice, DATA[start : start + size], dice.randrange(100))
                finally:
                    ctrl_c.is_armed = False
                counts["checked"] += 1
            except (TimeoutError, asyncuda.AbortedError):
                counts["timed out"] += 1
            except KeyboardInterrupt:
                counts["interrupted"] += 1
    return counts


def send_ctrl_c(until):
    while time.monotonic() < until:
        time.sleep(random.expovariate(100))
        os.kill(os.getpid(), signal.SIGINT)


def watch(gpu, seconds):
    resident = []
    for _ in range(8):
        time.sleep(seconds / 8)
        now = gpu.statistics()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident.append((pages * 4096 - now.pinned_bytes) >> 20)
        print(
            f"{now.ops_done:,} operations; MiB: {resident[-1]} resident, "
            f"{now.pinned_bytes >> 20} pinned, {now.device_bytes >> 20} on the device"
        )
    return resident


def main(seconds, ordinal=None):
    signal.signal(signal.SIGINT, ctrl_c := CtrlC())
    limits = {"device_limit": 64 * MiB, "pinned_limit": 128 * MiB}
    with asyncuda.open_blocking(ordinal, **limits) as gpu, ThreadPoolExecutor(9) as pool:
        kernels, until = BlockingKernels(gpu), time.monotonic() + seconds
        pinned = gpu.statistics().pinned_in_use
        others = [pool.submit(work, gpu, kernels, n, until, CtrlC()) for n in range(1, 8)]
        pool.submit(send_ctrl_c, until)
        watching = pool.submit(watch, gpu, seconds)
        counts = work(gpu, kernels, 0, until, ctrl_c)
        counts, resident = sum((each.result() for each in others), counts), watching.result()
        wait_for_empty(gpu, pinned)
        assert gpu.statistics().ops_failed == 0
    print(dict(counts))
    assert counts.keys() == {"checked", "timed out", "interrupted"}
    assert resident[-1] <= max(resident[:4]) + 32, resident
    assert not our_threads(), our_threads()


if __name__ == "__main__":
    main(float(sys.argv[1]), *map(int, sys.argv[2:3]))
