"""Consumers' streams, on the simulator. A stand-in for CuPy makes and destroys real ones there."""

import gc
import sys
import threading
import types

import numpy as np
import pytest
from support import assert_same, let_device_work, noise, only_simulated

from asyncuda._sim.streams import Work

pytestmark = [pytest.mark.anyio, only_simulated]


@pytest.fixture
def cuda(gpu, sim, monkeypatch):
    api = sim._api
    api.cuCtxSetCurrent(gpu._resources.context)

    class Stream:
        def __init__(self):
            self.ptr = api.cuStreamCreateWithPriority(1, 0)[1]

        def __del__(self):
            api.cuStreamDestroy(self.ptr)

    cuda = types.SimpleNamespace(Stream=Stream, Event=(), current=None)
    cuda.get_current_stream = lambda _: cuda.current
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(gpu._resources.exports, "device", (2, 0))  # Exports now name streams.
    return cuda


def export(x, cuda, protocol):
    cuda.current = cuda.Stream()
    return (
        x.__dlpack__(stream=cuda.current.ptr)
        if protocol == "dlpack"
        else x.__cuda_array_interface__
    )


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
async def test_memory_is_not_reused_under_a_consumer(gpu, sim, cuda, protocol):
    x, release = await gpu.upload(noise(8)), threading.Event()
    export(x, cuda, protocol)
    reader = Work("a reader", release.wait, [(x._layout.region(x.ptr), False)], is_kernel=True)
    with sim._api.streams.changed:
        sim._api.streams.enqueue(cuda.current.ptr, reader)
    cuda.current = None
    del x
    await let_device_work(gpu)  # The simulator would report a write under the reader.
    assert gpu.statistics().device_in_use == 256
    release.set()


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
async def test_a_dropped_stream_is_kept_only_while_it_is_needed(gpu, sim, cuda, protocol):
    x, before = await gpu.upload(noise(8)), len(sim._api.streams.streams)
    for _ in range(40):
        export(x[:], cuda, protocol)
        cuda.current = None
        gc.collect(0)
        assert_same(await gpu.download(x), noise(8))
    assert len(sim._api.streams.streams) < before + 12


async def test_strides_and_records_are_read_as_cupy_spells_them(gpu, cuda):
    a = np.zeros(4, np.dtype([("a", "u1"), ("b", "f4")], align=True))
    a["b"] = noise(4)
    x = await gpu.upload(a)
    interface = {**x[::-1].__cuda_array_interface__, "strides": (2**64 - 8,)}
    assert_same(
        await gpu.download(types.SimpleNamespace(__cuda_array_interface__=interface)), a[::-1]
    )
