"""Tensors as results, and PyTorch's dtypes as arguments."""

import threading

import numpy as np
import pytest
from support import MiB, assert_same, noise, until, until_empty

from asyncuda import to_torch

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.anyio
NAMES = ["bool", "uint16", "int64", "float16", "complex64", "bfloat16", "float8_e4m3fn"]


@pytest.mark.parametrize("name", [*NAMES, "float4_e2m1fn_x2"])
async def test_every_shared_dtype_goes_both_ways_with_no_copy(gpu, name):
    dtype = getattr(torch, name, None) or pytest.skip("this PyTorch lacks it")
    raw = (torch.arange(48) % 2).to(torch.uint8).reshape(3, 16)
    x = gpu.zeros(raw.view(dtype).shape, dtype)
    await gpu.upload(raw.view(dtype), out=x)
    assert (to_torch(x).dtype, to_torch(x).data_ptr()) == (dtype, x.ptr)
    host = await gpu.download(x.view(torch.uint8).view(dtype))
    assert (to_torch(host).dtype, to_torch(host).data_ptr()) == (dtype, host.ctypes.data)
    assert torch.equal((await gpu.download([x], convert=to_torch))[0].view(torch.uint8), raw)
    assert (await gpu.pinned(2, dtype)).dtype == (await gpu.allocate(2, dtype)).dtype == x.dtype


async def test_what_has_no_tensor_is_refused(gpu):
    with pytest.raises(TypeError, match="DeviceArray or a NumPy array, not .1."):
        to_torch([1])
    with pytest.raises(TypeError, match="no dtype for .*S3"):
        to_torch(np.zeros(2, "S3"))
    with pytest.raises(BufferError, match="not been awaited"):
        to_torch(gpu.zeros(2, "f4"))
    with pytest.raises(TypeError, match="qint8"):
        gpu.empty(2, torch.qint8)
    with pytest.raises(BufferError, match=r"convert at \[40\]"):
        await gpu.upload([*[noise(3)] * 40, np.zeros(2, "S3")], convert=to_torch)


async def test_a_download_goes_straight_into_a_model_and_a_file(gpu, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model = torch.nn.Linear(256, 512, dtype=torch.bfloat16)
    state = await gpu.download(await gpu.upload(model.state_dict()), convert=to_torch)
    safetensors.save_file(state, tmp_path / "model")
    other = torch.nn.Linear(256, 512, dtype=torch.bfloat16)
    other.load_state_dict(state)
    assert torch.equal(other.weight, model.weight)
    assert torch.equal(safetensors.load_file(tmp_path / "model")["bias"], model.bias)


@pytest.mark.parametrize("with_big", [False, True])
async def test_many_small_tensors_are_separate_and_keep_their_memory(gpu, tmp_path, with_big):
    sources = [noise(n + 1, "i8" if n % 2 else "f4") for n in range(100)] + [noise(MiB)] * with_big
    tensors = await gpu.upload(sources, convert=to_torch)
    torch.save(tensors, tmp_path / "all")  # It refuses dtypes that share a storage.
    await gpu.upload(-sources[7], out=tensors[7])
    kept = tensors[6:9]
    del tensors
    await gpu.upload([2 * source for source in sources])
    for back, expected in zip(
        await gpu.download(kept), (sources[6], -sources[7], sources[8]), strict=True
    ):
        assert_same(back, expected)
    del kept
    await until_empty(gpu)


@pytest.mark.parametrize("kind", ["tensor", "shared", "bytes"])
async def test_a_big_source_is_let_go_off_the_loop_and_only_by_its_last_holder(gpu, kind):
    def make():
        tensor = torch.ones(5 * MiB)
        return {
            "tensor": tensor,
            "shared": tensor.clone().share_memory_(),
            "bytes": tensor.numpy().tobytes(),
        }[kind]

    kept = make()
    await gpu.upload([kept[1:]] if kind != "bytes" else [np.frombuffer(kept, "f4")])
    gpu._resources.driver_thread.call(int)
    assert np.frombuffer(kept if kind == "bytes" else kept.numpy(), "f4").all()

    class Witness(bytearray):
        def __del__(self):
            threads.append(threading.current_thread().name)

    threads = []
    await gpu.upload(
        torch.frombuffer(Witness(20 * MiB), dtype=torch.uint8)
        if kind != "bytes"
        else Witness(20 * MiB)
    )
    await until(lambda: threads)
    assert threads == ["asyncuda-driver"]
