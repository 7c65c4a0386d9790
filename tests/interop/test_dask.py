import importlib.util
import textwrap

import pytest
from support import run_child, run_python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("distributed"), reason="needs Dask")

PROGRAM = """
import os, signal
import numpy as np
from distributed import Client, LocalCluster, wait
import asyncuda, asyncuda.dask
from support import MiB, assert_same, noise

async def upload(size):
    return await asyncuda.dask.device().upload(noise((size, 5)), row_align=32)

async def inspect(x):
    return os.getpid(), x.pitch, await asyncuda.dask.device().download(x)

if __name__ == "__main__":
    options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        client.register_plugin(asyncuda.dask.DevicePlugin())
        pids = client.run(os.getpid)
        first, second = pids
        for size in (7, MiB):  # Dask serializes the one on its loop, and the other in a thread.
            x = client.submit(upload, size, workers=[first])
            pid, pitch, values = client.submit(inspect, x, workers=[second]).result()
            assert (pid, pitch) == (pids[second], 32)
            assert_same(values, noise((size, 5)))
            assert_same(x.result(), noise((size, 5)))

        arrays = client.map(upload, range(100, 120))
        wait(arrays)
        assert any(first in holders for holders in client.who_has(arrays).values())
        os.kill(pids[first], signal.SIGKILL)
        for size, (_, _, values) in enumerate(client.gather(client.map(inspect, arrays)), 100):
            assert_same(values, noise((size, 5)))
    print("survived")
"""


def test_arrays_move_between_workers_and_work_survives_a_killed_one(device, tmp_path):
    (tmp_path / "job.py").write_text(PROGRAM)
    child = run_python(device, tmp_path / "job.py")
    assert "survived" in child.stdout, child.stderr


def test_the_workers_of_a_host_take_different_numbers():
    from asyncuda.dask import _claim_a_number

    (first, one), (second, other) = _claim_a_number(), _claim_a_number()
    with one, other:
        assert first != second


ONE_WORKER = """
import copyreg, threading
import dask
from distributed import Client, Scheduler, Worker, wait
import asyncuda.dask
from asyncuda.dask import DevicePlugin

async def upload(size=8):
    return await asyncuda.dask.device().upload(noise(size))

async def main():
    local = dict(host="127.0.0.1", dashboard_address=None)
    # The limit is to apply to Dask's own count, and not to the size of this process.
    dask.config.set({f"distributed.worker.memory.{each}": False for each in ("spill", "pause")})
    async with (
        Scheduler(**local) as scheduler,
        Worker(scheduler.address, nthreads=4, memory_limit=200 * MiB, **local) as worker,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        await client.register_plugin(DevicePlugin())
        await check(client, worker)
    assert not asyncuda.dask._worker_devices

def device_of(worker):
    return asyncuda.dask._worker_devices[worker].gpu

def assert_closed(gpu):
    with pytest.raises(asyncuda.ClosedError):
        gpu.wait()
"""


def run_with_one_worker(device, check):
    program = f"{ONE_WORKER}{textwrap.dedent(check)}\nasyncio.run(main())"
    child = run_child(device, program)
    assert child.returncode == 0, child.stderr


def test_registering_again_keeps_the_arrays(device):
    check = """
    async def check(client, worker):
        x = client.submit(upload)
        await wait(x)
        gpu = device_of(worker)
        await client.register_plugin(DevicePlugin())
        assert_same(await gpu.download(worker.data[x.key]), noise(8))
        await client.register_plugin(DevicePlugin(), name="another")
        await client.unregister_worker_plugin("another")
        with pytest.raises(RuntimeError, match="device_limit=1048576.*256 bytes of arrays"):
            await client.register_plugin(DevicePlugin(device_limit=MiB))
        assert device_of(worker) is gpu
        assert_same(await gpu.download(worker.data[x.key]), noise(8))
        await client.unregister_worker_plugin("asyncuda")
        assert_closed(gpu)
        assert gpu.statistics().device_bytes == 0
    """
    run_with_one_worker(device, check)


def test_registering_again_replaces_a_device_that_is_unused_or_closed(device):
    check = """
    async def check(client, worker):
        first = device_of(worker)
        cycle = [await first.upload(noise(8))]
        cycle.append(cycle)
        del cycle
        await client.register_plugin(DevicePlugin(device_limit=MiB))
        assert_closed(first)
        with pytest.raises(asyncuda.OutOfMemoryError):
            await client.submit(upload, MiB)
        await device_of(worker).aclose()
        plugin = DevicePlugin(device_limit=MiB)
        await asyncio.gather(client.register_plugin(plugin), client.register_plugin(plugin))
        await wait(x := client.submit(upload))
        assert_same(await device_of(worker).download(worker.data[x.key]), noise(8))
    """
    run_with_one_worker(device, check)


def test_plain_tasks_share_the_device_and_its_arrays_with_async_ones(device):
    check = """
    from support.blocking import BlockingKernels

    def add(x, value):
        gpu = asyncuda.dask.blocking_device()
        with pytest.raises(RuntimeError, match="blocking_device"):
            asyncuda.dask.device().wait()
        with gpu.prefetch([np.zeros(2)] * 3) as batches:
            assert len(list(batches)) == 3
        y = gpu.allocate(x.shape, x.dtype)
        BlockingKernels(gpu).add(x, y, value)  # Whoever uses y follows it, serializers too.
        return y

    async def download(y):
        with pytest.raises(RuntimeError, match="own event loop"):
            asyncuda.dask.blocking_device().trim()
        return await asyncuda.dask.device().download(y)

    async def check(client, worker):
        added = client.map(add, [client.submit(upload)] * 8, range(8))
        for value, result in enumerate(await client.gather(client.map(download, added))):
            assert_same(result, noise(8) + value)
        assert_same(await device_of(worker).download(await added[3]), noise(8) + 3)

        blocking = asyncuda.dask._worker_devices[worker].blocking
        await client.unregister_worker_plugin("asyncuda")
        with pytest.raises(asyncuda.ClosedError):
            await asyncio.to_thread(blocking.wait)
    """
    run_with_one_worker(device, check)


def test_only_host_bytes_are_spilled_and_big_arrays_are_sent_off_the_loop(device):
    check = """
    async def in_a_dict(size):
        return {"x": await upload(size)}

    async def check(client, worker):
        arrays = [client.submit(each, 16 * MiB, pure=False) for each in (upload, in_a_dict) * 2]
        await wait(arrays)
        assert not worker.data.disk

        threads, take_apart = [], copyreg.dispatch_table[asyncuda.DeviceArray]
        copyreg.pickle(
            asyncuda.DeviceArray, lambda x: threads.append(threading.get_ident()) or take_apart(x)
        )
        assert_same(await device_of(worker).download(await arrays[0]), noise(16 * MiB))
        assert threads and threading.get_ident() not in threads

        await wait(on_host := client.submit(np.ones, 128 * MiB, np.uint8))
        assert list(worker.data.disk) == [on_host.key]
    """
    run_with_one_worker(device, check)


UNDELIVERABLE = """
import numpy as np, pytest
import asyncuda
from distributed import Client, LocalCluster, wait
from asyncuda.dask import DevicePlugin, blocking_device, device
from support import MiB

async def ones(size):
    return await device().upload(np.ones(size, "u1"))

class BadRow(Exception):
    def __init__(self, row, why):
        super().__init__(f"row {row} {why}")

def refuse(x):
    raise BadRow(3, "is empty")

async def spoilt():
    x = await ones(4)
    with pytest.raises(BadRow):
        await device().run(refuse, x)
    return x

async def total(x):
    return (await device().download(x)).sum()

if __name__ == "__main__":
    options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        client.register_plugin(DevicePlugin(device_limit=4 * MiB))
        first, second = client.run(lambda: blocking_device().statistics().device_in_use)
        with pytest.raises(RuntimeError, match="no task.*0 workers"):
            device()

        bad = client.submit(spoilt, workers=[first])
        with pytest.raises(asyncuda.AbortedError, match="row 3 is empty"):
            client.submit(total, bad, workers=[second]).result(30)
        with pytest.raises(asyncuda.AbortedError, match="row 3 is empty"):
            bad.result(30)
        del bad

        x, y = (client.submit(ones, 3 * MiB, workers=[at], pure=False) for at in (first, second))
        wait([x, y])
        with pytest.raises(asyncuda.OutOfMemoryError):
            client.submit(total, x, workers=[second]).result(30)
        client.retire_workers([first])  # The copy that found no room still has the values.
        assert x.result(30).sum() == 3 * MiB
        client.submit(asyncuda.DeviceArray.free, y).result(30)
        assert client.submit(total, x, pure=False).result(30) == 3 * MiB
    print("answered")
"""


def test_an_array_that_cannot_travel_fails_its_task_and_hangs_nothing(device, tmp_path):
    (tmp_path / "job.py").write_text(UNDELIVERABLE)
    child = run_python(device, tmp_path / "job.py")
    assert "answered" in child.stdout, child.stderr
