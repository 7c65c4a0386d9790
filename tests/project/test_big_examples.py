"""The examples that need PyTorch or Dask."""

import asyncio
import importlib
import os
import warnings
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from support import ROOT, only_simulated, run_python, until

torch = pytest.importorskip("torch")
EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture(params=["random weights", "all-MiniLM-L6-v2"])
def language_model(request, example, monkeypatch):
    """The tokenizer and the model."""
    pytest.importorskip("fastapi"), pytest.importorskip("uvicorn")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        transformers = pytest.importorskip("transformers")
        if request.param == "random weights":
            monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", open)
        elif not os.environ.get("CI"):
            pytest.skip("downloads a model; set CI=true to run it")
        tokenizer, model = example("serve").load(example("serve").MODEL)
    assert (len(tokenizer) > 1000) == (request.param != "random weights")
    return tokenizer, model


@pytest.fixture
async def server(gpu, example, language_model, anyio_backend):
    uvicorn, httpx = pytest.importorskip("uvicorn"), pytest.importorskip("httpx")
    app = example("serve").make_app(
        partial(nullcontext, gpu), *language_model, max_batch=4, max_queue=64
    )
    running = uvicorn.Server(uvicorn.Config(app, port=0, log_level="error", ws="none"))
    serving = asyncio.create_task(running.serve())
    while not running.started:
        assert not serving.done()
        await asyncio.sleep(0.01)
    port = running.servers[0].sockets[0].getsockname()[1]
    options = {"timeout": 60, "trust_env": False, "limits": httpx.Limits()}
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", **options) as client:

        async def post(body):
            response = await client.post("/embed", content=body)
            return response.json()["embedding"] if response.is_success else response.status_code

        post.statistics, post.running = app.state.embed.statistics, running
        yield post
    running.should_exit = True
    await serving


@pytest.mark.anyio
async def test_serve_answers_64_clients_as_the_plain_model_does(server, language_model):
    tokenizer, model = language_model
    texts = ["", "a cat", "Zoë's café", "word " * 400, *(f"word {n} " * (n % 9) for n in range(60))]
    clients = [asyncio.create_task(server(text.encode())) for text in texts]
    await until(lambda: server.statistics().requests > 8)
    for leaving in clients[7::6]:
        leaving.cancel()
    answers = await asyncio.gather(*clients, return_exceptions=True)
    assert sum(type(answer) is list for answer in answers) >= 54
    for text, answer in zip(texts, answers, strict=True):
        if not isinstance(answer, asyncio.CancelledError):
            inputs = tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
            with torch.inference_mode():
                mean = model(**inputs.to(model.device)).last_hidden_state[0].mean(0)
            np.testing.assert_allclose(answer, (mean / mean.norm()).cpu(), atol=1e-4)
    np.testing.assert_allclose(await server("a cat".encode("utf-8-sig")), answers[1], atol=1e-4)
    assert [await server(body) for body in (b"\xff", bytes(100_000))] == [400, 413]


@pytest.mark.anyio
@only_simulated
@pytest.mark.parametrize("language_model", ["random weights"], indirect=True)
async def test_serve_drops_who_leaves_refuses_when_full_and_drains(sim, server):
    with sim.paused():
        clients = [asyncio.create_task(server(b"text")) for _ in range(69)]
        await until(lambda: server.statistics().requests == 69)
        assert await server(b"one too many") == 429
        for _ in range(6):
            clients.pop().cancel()
        await until(lambda: server.statistics().queued < 64)
        server.running.should_exit = True
        await until(lambda: not server.running.servers[0].is_serving())
    assert {len(answer) for answer in await asyncio.gather(*clients)} == {384}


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
