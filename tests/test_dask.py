import importlib.util

import pytest
from support import run_python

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
