"""The examples that need PyTorch or Dask."""

import asyncio
import importlib
import os

import numpy as np
import pytest
from support import ROOT, noise, only_simulated, run_python, until, until_empty

torch = pytest.importorskip("torch")
EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
async def server(gpu, example, anyio_backend):
    aiohttp, serve = pytest.importorskip("aiohttp"), example("serve")
    classifier = serve.Classifier(gpu)
    runner, batches = (
        await serve.start(classifier, 0),
        asyncio.create_task(classifier.serve_batches()),
    )
    async with aiohttp.ClientSession(f"http://127.0.0.1:{runner.addresses[0][1]}") as session:

        async def post(body):
            async with session.post("/classify", data=body) as response:
                return (await response.json())["scores"] if response.ok else response.status

        yield post
    batches.cancel()
    await runner.cleanup()


@pytest.mark.anyio
async def test_serve_answers_each_client_and_refuses_bad_bodies(gpu, server, example):
    images = noise((40, 3, 32, 32)) / 2**20
    scores = await asyncio.gather(*(server(image.tobytes()) for image in images))
    expected = example("serve").make_model()(torch.from_numpy(images))
    np.testing.assert_allclose(scores, expected, atol=2e-3)
    bad = [b"", b"short", (images[0] * np.nan).tobytes(), bytes(100_000)]
    assert [await server(body) for body in bad] == [400, 400, 400, 413]
    await until_empty(gpu)


@pytest.mark.anyio
@only_simulated
async def test_serve_cancels_the_work_of_a_client_that_disconnects(gpu, sim, server):
    body = bytes(4 * 3 * 32 * 32)
    with sim.paused():
        request = asyncio.create_task(server(body))
        await until(lambda: gpu.statistics().ops_in_flight)
        request.cancel()
        await until(lambda: not gpu.statistics().ops_in_flight)
    await until_empty(gpu)
    assert len(await server(body)) == 10


def test_train_learns(device):
    child = run_python(device, EXAMPLES / "train.py")
    assert child.returncode == 0, child.stderr
    assert float(child.stdout.split()[-1]) > 0.95


@pytest.fixture(params=["made here", "all-MiniLM-L6-v2"])
def weights(request, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    if request.param == "made here":
        kinds = (torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool)
        tensors = {str(kind): torch.arange(35).reshape(5, 7).to(kind) for kind in kinds}
        safetensors.save_file({**tensors, "scalar": torch.tensor(1.5)}, tmp_path / "a.safetensors")
        return tmp_path / "a.safetensors"
    if not os.environ.get("CI"):
        pytest.skip("downloads a model; set CI=true to run it")
    download = (
        "from huggingface_hub import hf_hub_download as get; print(get({!r}, 'model.safetensors'))"
    )
    child = run_python("sim", "-c", download.format(f"sentence-transformers/{request.param}"))
    assert child.returncode == 0, child.stderr
    return child.stdout.splitlines()[-1]


@pytest.mark.anyio
async def test_load_weights_agrees_with_safetensors(gpu, example, weights):
    loader, progress = example("load_weights"), []
    tensors = await loader.load(gpu, loader.map_file(weights), progress.append)
    expected = importlib.import_module("safetensors.torch").load_file(weights)
    assert tensors.keys() == expected.keys()
    for name, tensor in expected.items():
        assert tensors[name].dtype == tensor.dtype
        assert torch.equal(tensors[name].cpu().double(), tensor.double())
    assert sum(progress) == sum(tensor.nbytes for tensor in expected.values())


@pytest.mark.parametrize("weights", ["made here"], indirect=True)
def test_load_weights_as_a_command(device, weights):
    assert "Loaded 5 tensors" in run_python(device, EXAMPLES / "load_weights.py", weights).stdout
    weights.write_bytes(weights.read_bytes()[:-3])
    assert (
        "not a whole safetensors"
        in run_python(device, EXAMPLES / "load_weights.py", weights).stderr
    )


def test_cluster(device, tmp_path):
    if not importlib.util.find_spec("distributed"):
        pytest.skip("needs Dask")
    child = run_python(device, EXAMPLES / "cluster.py", "--out", tmp_path)
    assert child.returncode == 0, child.stderr
    assert f"{len(list(tmp_path.iterdir()))} match NumPy exactly. Skipped 0" in child.stdout
