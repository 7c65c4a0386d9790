"""A structure moves whole, or the call names the key that cannot."""

import copy
import dataclasses
from collections import UserDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_same, noise

import asyncuda

pytestmark = pytest.mark.anyio


@dataclasses.dataclass
class Progress:
    weights: object
    epoch: int


@dataclasses.dataclass(frozen=True)
class Frozen:
    weights: object
    epoch: int


class Mesh:
    def __init__(self, points, name):
        self.points, self.name = points, name


class Record(UserDict):
    pass


asyncuda.register_structure(
    Mesh, lambda mesh: {"points": mesh.points}, lambda old, new: Mesh(new["points"], old.name)
)


async def test_a_snapshot_takes_the_epoch_and_the_learning_rate_too(gpu):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(4, 2, device="cpu" if gpu.simulated else "cuda")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

    def train(epoch):
        model(torch.ones_like(model.weight)).sum().backward()
        optimizer.step()
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}

    snapshot = copy.deepcopy(train(0))
    optimizer.param_groups[0].update(lr=0.01, betas=(0.5, 0.6))
    state = train(1)
    await gpu.copy(state, out=snapshot)
    saved = await gpu.download(snapshot, convert=asyncuda.to_torch)
    assert saved["epoch"] == 1
    assert saved["optimizer"]["param_groups"] == state["optimizer"]["param_groups"]
    torch.testing.assert_close(
        saved["optimizer"]["state"][0], optimizer.state[model.weight], check_device=False
    )


async def test_plain_values_are_written_into_out(gpu):
    a, x, y = noise(4), gpu.zeros(4, "f4"), gpu.zeros(4, "f4")
    source = {
        "at": Progress(a, 3),
        "more": [a, Path("b")],
        "losses": [2, 1],
        "best": (1, 2),
        "n": 1,
    }
    out = {"at": Progress(x, 0), "more": [y, None], "losses": [2], "best": None, "n": 0}
    assert await gpu.upload(source, out=out, skip=["n"]) is out
    assert (out["at"].epoch, out["more"][1], out["best"], out["n"]) == (3, Path("b"), (1, 2), 0)
    assert out["losses"] == [2, 1] and out["losses"] is not source["losses"]


@pytest.mark.parametrize(("make", "key"), [(Frozen, r"\.epoch"), (lambda *both: both, r"\[1\]")])
async def test_a_value_that_out_cannot_take_is_refused_and_nothing_is_written(gpu, make, key):
    x = gpu.zeros(4, "f4")
    out = {"state": make(x, 0), "name": "old"}
    with pytest.raises(TypeError, match=rf"\['state'\]{key}.*has 3"):
        gpu.upload({"state": make(noise(4), 3), "name": "new"}, out=out)
    assert out["name"] == "old" and not (await gpu.download(x)).any()
    await gpu.upload({"state": make(noise(4), 0), "name": "new"}, out=out)
    assert_same(await gpu.download(x), noise(4))


@pytest.mark.parametrize("beside", [list("abcd"), [{"id": 1}] * 4, np.arange(4)])
async def test_what_lies_beside_picked_rows_is_refused_unless_skipped(gpu, beside):
    batch = {"x": await gpu.upload(noise((4, 2))), "names": beside, "sizes": (7, 9)}
    with pytest.raises(ValueError, match=r"\['names'\] has 4 items.*skip="):
        gpu.download(batch, index=([3, 1], None))
    picked = await gpu.download(batch, index=([3, 1], None), skip=["names"])
    assert_same(picked["x"], noise((4, 2))[[3, 1]])


async def test_stack_lists_the_attributes_on_which_samples_differ(gpu):
    meshes = [Mesh(noise(3), name) for name in ("bunny", "teapot")]
    assert (await gpu.stack(meshes)).name == ["bunny", "teapot"] and meshes[0].name == "bunny"
    assert (await gpu.stack(meshes[:1] * 2)).name == "bunny"
    for make in (Progress, lambda a, n: Record(weights=a, epoch=n)):
        samples = [make(noise(3), number) for number in range(2)]
        for number, sample in enumerate(samples):
            sample.number, sample.unit = number, "mm"
        batch = await gpu.stack(samples)
        assert (batch.number, batch.unit) == ([0, 1], "mm")
        epochs = batch.epoch if make is Progress else batch["epoch"]
        assert (await gpu.download(epochs)).tolist() == [0, 1]


@pytest.mark.parametrize(
    "ids",
    [[2**53 + 1, 0.5], [[2**53 + 1], [0.5]], [[0.5, 2**53 + 1]] * 2, [2**53 + 1, np.float64(1)]],
)
async def test_stack_rounds_no_integer(gpu, ids):
    with pytest.raises(ValueError, match=r"\['id'\].*9007199254740993"):
        gpu.stack([{"id": each} for each in ids])
    assert (await gpu.download(await gpu.stack([2**53, 0.5, np.inf]))).tolist() == [
        2**53,
        0.5,
        np.inf,
    ]


async def test_tensors_that_lie_deep_in_an_object_are_warned_of(gpu, caplog):
    transformers = pytest.importorskip("transformers")
    import torch

    cache = transformers.DynamicCache()
    cache.update(torch.ones(1, 1, 1, 2), torch.ones(1, 1, 1, 2), 0)
    deep = noise(2)
    for _ in range(6):
        deep = SimpleNamespace(inner=[deep])
    await gpu.download({"ids": gpu.zeros(2, "i4"), "kv": cache, "deep": deep})
    first, second = caplog.messages
    assert "['kv'] is a DynamicCache" in first and "register_structure" in first
    assert "['deep']" in second


@pytest.mark.parametrize(
    "use",
    [bool, any, copy.copy, copy.deepcopy, lambda x: x == x, lambda x: x != 0, lambda x: 0 in x],
)
async def test_a_device_array_makes_up_no_answer(gpu, use):
    x = gpu.zeros(3, "f4")
    with pytest.raises(TypeError, match=r"gpu\.download\(x\)"):
        use(x)
    assert {x: 1}[x] == 1
