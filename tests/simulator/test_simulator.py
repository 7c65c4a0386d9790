"""The simulator must catch the mistakes that it exists to catch."""

import numpy as np
import pytest
from support import SOURCE, MiB

import asyncuda


@pytest.fixture
def machine():
    """A simulated driver, two streams, a page of device memory and a pinned array."""
    sim = asyncuda.Simulator()
    driver, host = sim._backend.driver, np.zeros(4096, np.uint8)
    driver.enter_context(driver.retain_context(0))
    page = driver.allocate(2 * MiB)
    driver.pin(host.ctypes.data, host.nbytes)
    yield sim._api, [driver.create_stream(0) for _ in range(2)], page, host
    driver.release_context(0)


def test_it_reports_a_missing_wait(machine):
    api, (first, second), page, host = machine
    api.cuMemsetD8Async(page, 1, 64, first)
    api.cuMemsetD8Async(page + 64, 1, 64, second)
    assert api.streams.fault is None
    api.cuMemcpyDtoHAsync(host.ctypes.data, page, 64, second)
    assert "wait is missing" in api.streams.fault.explanation


def test_it_reports_use_after_free(machine):
    api, (stream, _), page, _ = machine
    api.cuMemsetD8Async(page, 1, 64, stream)
    api.cuMemUnmap(page, 2 * MiB)
    assert "Use after free" in api.streams.fault.explanation


def test_it_reports_a_host_array_changed_under_a_copy(machine):
    api, (stream, _), page, host = machine
    with api.streams.changed:
        api.cuMemcpyHtoDAsync(page, host.ctypes.data, host.nbytes, stream)
        host[100] = 1
    api.cuStreamSynchronize(stream)
    assert "was changed" in api.streams.fault.explanation


def test_it_refuses_what_the_driver_refuses(machine):
    api, (stream, _), page, host = machine
    assert api.cuMemcpyHtoDAsync(page, host.ctypes.data, host.nbytes + 1, stream)[0] == 1
    assert api.cuMemsetD8Async(page + 2 * MiB - 1, 0, 2, stream)[0] == 1
    assert api.cuMemHostRegister(host.ctypes.data, 8, 0)[0] == 712
    assert api.cuPointerGetAttribute(None, host.ctypes.data + host.nbytes)[0] == 1
    assert api.cuMemUnmap(page, MiB)[0] == 1
    api.cuCtxSetCurrent(0)
    assert api.cuMemsetD8Async(page, 0, 2, stream)[0] == 201


@pytest.mark.anyio
async def test_new_memory_is_junk_and_a_twin_may_not_write_to_const():
    async with asyncuda.open("sim") as gpu:
        x = gpu.empty(8, np.float32)
        assert (await gpu.download(x)).all()
        kernel = await gpu.kernel(SOURCE, "add", cpu=lambda x, *_: x.fill(0))
        with pytest.raises(asyncuda.DeviceLostError, match="read-only") as caught:
            await kernel.launch(x, gpu.empty_like(x), 8, 1, grid=1, block=1)
        assert isinstance(caught.value.__cause__, ValueError)


def test_it_refuses_a_copy_that_spans_two_allocations(machine):
    api, (stream, _), page, host = machine
    # Split the record of one allocation in two, since the host never maps two side by side.
    api.memory.reserved.remove(page)
    for half in (page, page + MiB):
        api.memory.reserved.add(half, MiB)
    assert api.cuMemcpyDtoHAsync(host.ctypes.data, page + MiB - 4, 8, stream)[0] == 1
    assert api.cuMemcpyDtoHAsync(host.ctypes.data, page + MiB - 8, 8, stream)[0] == 0
    api.cuStreamSynchronize(stream)
