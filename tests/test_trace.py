import itertools
import json
from xml.etree import ElementTree

import anyio
import numpy as np
import pytest
from support import MiB, every_loop, noise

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
