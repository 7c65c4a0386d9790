import itertools
import json
import random
from xml.etree import ElementTree

import anyio
import numpy as np
import pytest
from support import MiB, every_loop, let_device_work, noise

from asyncuda._scheduler.trace_formats import Span, to_perfetto

pytestmark = pytest.mark.anyio
NAME = '<script>&"\x01 task'


@every_loop
async def test_a_trace_shows_each_task_and_keeps_names_as_text(gpu, kernels, tmp_path):
    async def trip():
        x = await gpu.upload(noise(MiB))
        kernels.add(x, x, 1)
        await gpu.download(x, out=np.empty(MiB, np.float32))

    await trip()
    with gpu.trace() as trace:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(trip, name=NAME)
    await trip()
    assert not (gpu._scheduler.tracer.traces or gpu._scheduler.tracer.untimed)

    trace.save(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["ph"] == "M"] == [NAME]
    runs = [event for event in events if event.get("cat") == "running"]
    seen = [(run["name"], run["args"]["bytes"]) for run in runs]
    assert seen == [("upload", 4 * MiB), ("add", 0), ("download", 4 * MiB)]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(runs))
    assert {"queued", "staging"} <= {event.get("cat") for event in events}

    trace.save(str(tmp_path / "t.svg"))
    elements = list(ElementTree.parse(tmp_path / "t.svg").iter())
    assert not any("script" in element.tag for element in elements)
    assert NAME.replace("\x01", "\ufffd") in [element.text for element in elements]


async def test_a_copy_is_not_named_after_the_steps_that_prepare_for_it(gpu):
    a, rows = noise((2000, 4)), np.arange(1000)[::-1]
    x = await gpu.upload(a)
    with gpu.trace() as trace:
        await gpu.download(x, index=(rows, None))
        await gpu.copy(x, index=(rows, None))
        await gpu.stack([noise(MiB), noise(1)], pad=0)
    assert [(span.kind, span.nbytes) for span in trace._spans if span.lane] == [
        ("download", 16_000),
        ("other", 16_000),
        ("upload", 4 * MiB + 4),
    ]


async def test_empty_and_unfinished_traces_can_be_saved(gpu, kernels, tmp_path):
    x = gpu.zeros(8, np.float32)
    with gpu.trace() as outer:
        with gpu.trace() as empty:
            pass
        async with kernels.held(x, x, 1):
            outer.save(tmp_path / "open.json")
    assert '"finished": false' in (tmp_path / "open.json").read_text()
    empty.save(tmp_path / "empty.svg")
    ElementTree.parse(tmp_path / "empty.svg")
    with pytest.raises(ValueError, match="'t.png'"):
        empty.save(tmp_path / "t.png")


def slices_that_do_not_overlap(text):
    """Viewers add in floating point, or in whole nanoseconds, so both must hold."""
    events = json.loads(text)["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    tracks = {event["tid"] for event in events if event["ph"] == "M"}
    assert {each["tid"] for each in slices} <= tracks
    for track, read in itertools.product(tracks, (float, lambda time: int(time * 1000))):
        times = [(read(each["ts"]), read(each["dur"])) for each in slices if each["tid"] == track]
        around = []
        for start, length in sorted(times, key=lambda each: (each[0], -each[1])):
            around = [stop for stop in around if stop > start]
            assert length >= 0 and all(start + length <= stop for stop in around)
            around.append(start + length)
    return slices


async def test_back_to_back_kernels_follow_each_other_on_one_track(gpu, kernels, tmp_path):
    x = gpu.zeros(8, np.float32)
    await gpu.wait()
    with gpu.trace() as trace:
        async with kernels.held(x, x, 1):
            for _ in range(20):
                kernels.add(x, x, 1)
            await let_device_work(gpu)
        await gpu.wait()
    trace.save(tmp_path / "t.json")
    slices = slices_that_do_not_overlap((tmp_path / "t.json").read_text())
    launches = [each for each in slices if each["name"].endswith("add")]
    assert (len(launches), len({each["tid"] for each in launches})) == (21, 1)


@pytest.mark.parametrize("lane", [0, 1], ids=["internal", "task"])
@pytest.mark.parametrize("spread", [10**4, 10**13], ids=["crowded", "hours"])
def test_no_times_make_slices_overlap(lane, spread):
    pick, spans = random.Random(0), []
    for _ in range(200):
        start, kind = pick.randrange(spread), pick.choice(["upload", "download", "kernel", "other"])
        times = sorted(start + each for each in pick.sample(range(1, 5000), 5))
        spans.append(Span("op", kind, lane, "task", 0, *times))
    slices = slices_that_do_not_overlap(to_perfetto(spans, 0))
    assert sum(each["cat"] == "running" for each in slices) == len(spans)
