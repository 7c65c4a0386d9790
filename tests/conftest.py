import dataclasses
import gc
import os
import signal
import sys
import zlib

import pytest
from hypothesis import settings
from support import Kernels

import asyncuda
from asyncuda._cuda import backend
from asyncuda._cuda.driver import REAL_DRIVER
from asyncuda._engine import tuning

HAS_GPU = bool(asyncuda.devices())
_frozen_modules = 0

# A background job starts with Ctrl-C ignored, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup():
    """Many tests collect garbage, which takes half a second if it must go through big libraries."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 100:
        _frozen_modules = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _kernel_cache(tmp_path_factory):
    os.environ["ASYNCUDA_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="session")
def real_gpu():
    """Keeps the context alive between tests, since making one takes a good part of a second."""
    REAL_DRIVER.retain_context(0)
    yield 0
    REAL_DRIVER.release_context(0)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["sim", *[pytest.param("cuda", marks=pytest.mark.gpu)] * HAS_GPU])
def device(request):
    if request.param == "sim":
        return asyncuda.Simulator(seed=zlib.crc32(request.node.name.encode()))
    return request.getfixturevalue("real_gpu")


@pytest.fixture
def sim(device):
    assert isinstance(device, asyncuda.Simulator), "mark the test only_simulated"
    return device


@pytest.fixture
def asyncuda_device(device):
    """So the plugin's gpu fixture opens each device in turn."""
    return device


@pytest.fixture
async def kernels(gpu, anyio_backend):
    return await Kernels.load(gpu)


@pytest.fixture
def retune(monkeypatch):
    """Changes the engine's settings for devices that open afterwards."""
    tune = tuning.tune

    def change(**settings):
        monkeypatch.setattr(
            tuning, "tune", lambda *given: dataclasses.replace(tune(*given), **settings)
        )

    return change


@pytest.fixture(params=["sleeping", "awake"])
def either_wait(request, retune):
    """With enough CPUs, a waiter keeps the loop awake instead of waiting for the bell."""
    retune(stays_awake=request.param == "awake")


@pytest.fixture
def alone_on_the_gpu(monkeypatch):
    """Downloads lend pinned memory only until another library uses the GPU, as other tests do."""
    monkeypatch.setattr(backend.Backend, "is_shared", lambda _: False)
