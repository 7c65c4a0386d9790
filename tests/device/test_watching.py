"""What a server can see of its device: statistics, the log, and a profiler's ranges."""

import asyncio
import gc
import importlib.util
import json
import logging
import subprocess
import time
import weakref

import anyio
import numpy as np
import pytest
from support import (
    ROOT,
    KiB,
    MiB,
    every_loop,
    noise,
    only_simulated,
    run_child,
    until,
)
from support.blocking import in_thread

import asyncuda

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("alone_on_the_gpu")]


def totals(gpu):
    now = gpu.statistics()
    return now.bytes_uploaded, now.bytes_downloaded, now.ops_done, now.ops_failed


async def test_the_totals_count_each_way_and_take_no_part_in_equality(gpu):
    await gpu.upload(noise(3 * MiB))
    before = gpu.statistics()
    x, parts = await gpu.upload(noise(MiB)), await gpu.upload([noise(3), noise(5)])
    await gpu.download(await gpu.copy(x[:100]))
    del x, parts
    assert totals(gpu) == (16 * MiB + 32, 400, 5, 0)
    assert gpu.statistics() == before
    assert hash(gpu.statistics()) == hash(before)
    await gpu.aclose()
    assert totals(gpu) == (16 * MiB + 32, 400, 5, 0)


async def test_the_small_copies_of_graphs_batchers_and_tensors_are_counted(gpu, tmp_path):
    pytest.importorskip("torch")
    a, convert = noise(KiB), asyncuda.to_torch
    graph = await gpu.capture(lambda x: x + 1, a, convert=convert)
    async with gpu.batcher(lambda x: x[:, :2] + 1, a, max_batch=1, convert=convert) as serve:
        up, down, *_ = totals(gpu)
        await graph(a), await serve(a)
        assert totals(gpu)[:2] == (up + 8 * KiB, down + 8)
    tensor = await gpu.upload(a, convert=convert)
    with gpu.trace() as trace:
        await gpu.download(tensor)
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {each["args"]["bytes"] for each in events if each["name"] == "download"} == {4 * KiB}


@only_simulated
async def test_failures_and_what_they_spoil_are_counted_but_cancellations_are_not(gpu, sim):
    x = gpu.empty(4, "f4")
    sim.fail_next("copy")
    gpu.upload(noise(4), out=x)
    with pytest.raises(asyncuda.AbortedError):
        await gpu.download(x)
    assert totals(gpu) == (0, 0, 2, 2)
    with sim.paused(), anyio.move_on_after(0):
        await gpu.upload(noise(4), out=x)
    with pytest.raises(asyncuda.AbortedError):
        await gpu.download(x)
    assert totals(gpu) == (0, 0, 4, 2)


@every_loop
async def test_another_thread_reads_the_same_statistics_while_the_loop_is_stuck(gpu):
    kept, x = await gpu.upload(noise(KiB)), await gpu.upload(noise(MiB))
    pinned = await gpu.pinned(MiB, "u1")
    assert in_thread(gpu.statistics) == gpu.statistics()
    del x, pinned
    theirs = in_thread(gpu.statistics)
    assert (theirs.device_in_use, theirs.pinned_in_use) == (kept.nbytes, 0)
    assert (theirs, theirs.bytes_uploaded) == (gpu.statistics(), 4 * (KiB + MiB))


async def test_another_thread_may_read_them_all_the_while(gpu):
    def watch():
        readings = []
        while not readings or readings[-1].ops_done < 400:
            readings.append(gpu.statistics())
            time.sleep(0)  # Or the simulator would starve for the GIL.
        return readings

    watching = asyncio.create_task(asyncio.to_thread(watch))
    async with gpu.map(gpu.upload, [noise(KiB)] * 200) as arrays:
        async for x in arrays:
            await gpu.download(x)
    readings = await watching
    assert all(0 <= each.device_in_use <= 32 * KiB for each in readings)
    assert [each.ops_done for each in readings] == sorted(each.ops_done for each in readings)


def errors_in(caplog):
    return [
        each for each in caplog.records if (each.name, each.levelno) == ("asyncuda", logging.ERROR)
    ]


@every_loop
@pytest.mark.parametrize("last", ["operation", "array", "overwritten array"])
async def test_an_unseen_failure_is_logged_once_nothing_can_see_it(device, caplog, last):
    gpu = await asyncuda.open(device)
    x = gpu.empty(4, "f4")
    holders = {"operation": gpu.run(lambda: 1 / 0, writes=x), "array": x}
    await until(holders["operation"].done)
    del x
    holders.pop("array" if last == "operation" else "operation")
    await gpu.upload(noise(4))
    assert not errors_in(caplog)

    if last == "overwritten array":
        gpu.upload(noise(4), out=holders["array"])
    else:
        holders.clear()  # Nothing calls the device from here on, as in an idle server.
    await until(lambda: errors_in(caplog))
    with pytest.raises(ZeroDivisionError):
        await gpu.aclose()
    [record] = errors_in(caplog)
    assert record.exc_info[0] is ZeroDivisionError
    assert "Raised in its turn" in caplog.text


async def test_a_failure_that_was_seen_by_any_way_or_was_a_cancellation_is_not_logged(gpu, caplog):
    x = gpu.empty(4, "f4")
    with pytest.raises(ZeroDivisionError):
        await gpu.run(lambda: 1 / 0)
    gpu.run(lambda: 1 / 0, writes=x)
    with pytest.raises(asyncuda.AbortedError):
        await gpu.download(x)
    gpu.upload(noise(MiB)).cancel()
    del x
    gc.collect()
    await gpu.upload(noise(4))
    await gpu.upload(noise(4))
    assert not errors_in(caplog)


async def test_a_closed_device_that_had_an_unseen_failure_is_freed():
    sim = asyncuda.Simulator()
    gpu = await asyncuda.open(sim)
    kernel = await gpu.kernel("__global__ void nothing() {}", "nothing", cpu=int)
    sim.fault_next_launch()
    kernel.launch(grid=1, block=1)
    with pytest.raises(asyncuda.DeviceLostError):
        await gpu.aclose()
    alive = weakref.ref(gpu._scheduler)
    del gpu, kernel, sim

    def is_freed():
        gc.collect()
        return alive() is None

    await until(is_freed)


# As a profiler does, it puts its own functions in NVTX's table. Slots 2 and 3 of module 5 are
# nvtxDomainRangeStartEx and nvtxDomainRangeEnd, and 10 and 12 register a string and a domain.
PROFILER = r"""
#include <cstdint>
#include <cstdio>
#include <cstring>

struct Attributes {
  uint16_t version, size;
  uint32_t category;
  int32_t color_type;
  uint32_t color;
  int32_t payload_type, reserved;
  int64_t payload;
  int32_t message_type;
  const char* message;
};
struct Callbacks {
  size_t size;
  int (*table_of)(int module, void**** table, unsigned* count);
};

static uint64_t start(const char* domain, const Attributes* range) {
  static uint64_t last = 0;
  dprintf(1, "start %lu %s %s %ld\n", ++last, domain, range->message, range->payload);
  return last;
}
static void end(const char*, uint64_t id) { dprintf(1, "end %lu\n", id); }
static char* register_string(const char*, const char* text) { return strdup(text); }

extern "C" int InitializeInjectionNvtx2(const Callbacks* (*export_table)(uint32_t)) {
  void*** table;
  unsigned count;
  export_table(1)->table_of(5, &table, &count);
  *table[2] = (void*)start;
  *table[3] = (void*)end;
  *table[10] = (void*)register_string;
  *table[12] = (void*)strdup;
  return 1;
}
"""


@pytest.mark.skipif(not importlib.util.find_spec("nvtx"), reason="needs nvtx")
def test_a_profiler_sees_a_range_for_each_traced_operation(device, tmp_path, monkeypatch):
    library = tmp_path / "profiler.so"
    compile = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(compile, input=PROFILER, text=True, check=True)
    monkeypatch.setenv("NVTX_INJECTION64_PATH", str(library))
    child = run_child(
        device,
        """
        with asyncuda.open_blocking() as gpu:
            add, x = gpu.kernel(SOURCE, "add", cpu=add_twin), gpu.upload(noise(8)).result()
            with gpu.trace():
                gpu.upload(noise(8), out=x).result()
                add.launch(x, x, 8, 1, grid=1, block=8).result()
                last = gpu.download(x[:2])
            last.result()
            gpu.download(x).result()
        """,
    )
    assert child.stdout.splitlines() == [
        "start 1 asyncuda upload 32",
        "end 1",
        "start 2 asyncuda add 0",
        "end 2",
        "start 3 asyncuda download 8",
        "end 3",
    ], child.stderr


def test_the_version_is_the_one_that_a_build_gets():
    config = pytest.importorskip("setuptools.config.pyprojecttoml")
    assert (
        config.read_configuration(ROOT / "pyproject.toml")["project"]["version"]
        == asyncuda.__version__
    )


async def test_ndim(gpu):
    x = gpu.empty((2, 3, 4), np.float32)
    assert [each.ndim for each in (x, x[0], x[0, 0, 0], x[None])] == [3, 2, 0, 4]
