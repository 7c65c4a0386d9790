"""Real PyTorch objects as sources and outs. On the simulator, CPU tensors are device arrays."""

import copy
import warnings

import numpy as np
import pytest
from support import KiB, assert_same, in_task, noise, only_simulated, run_child

import asyncuda

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.anyio


@pytest.fixture
def where(gpu):
    return "cpu" if gpu.simulated else "cuda"


def imported(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip(name)


@pytest.mark.parametrize("up", [True, False])
async def test_a_parameter_that_is_rebound_under_its_copy_gives_the_old_values(
    gpu, kernels, where, up
):
    a, y = noise((512, 512)), gpu.zeros(8, np.float32)
    layer = torch.nn.Linear(512, 512, device="cpu" if up else where).requires_grad_(False)
    layer.weight.copy_(torch.from_numpy(a))
    async with kernels.held(y, y, 1):
        op = (gpu.upload if up else gpu.download)(layer.weight)
        layer.weight.data = torch.empty(0, device=layer.weight.device)
        others = [torch.empty(a.shape, device=layer.weight.device) for _ in range(4)]
        for other in others:
            other.copy_(torch.from_numpy(-a))
    assert_same(await gpu.download(await op) if up else await op, a)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
async def test_tensors_with_no_plain_memory_are_refused_by_key(gpu, where):
    with torch._subclasses.fake_tensor.FakeTensorMode():
        fake = torch.ones(3)
    for call, device in ((gpu.upload, "cpu"), (gpu.download, where)):
        good, resized = torch.ones(3, device=device), torch.ones(4096, device=device)
        sliced = resized[2048:]
        resized.untyped_storage().resize_(0)
        shrunk = torch.ones(4096, device=device)
        shrunk.untyped_storage().resize_(64)
        bad = [sliced, shrunk, good.to_sparse(), torch.ones(3, device="meta")]
        bad += [
            torch.nested.nested_tensor([good, good[:2]], layout=layout)
            for layout in (torch.strided, torch.jagged)
        ]
        for tensor in bad + [fake] * (device == "cpu"):
            with pytest.raises((TypeError, ValueError), match=r"\['bad'\].*skip=\['bad'\]"):
                call({"good": good, "bad": tensor})
            assert (await call({"good": good, "bad": tensor}, skip=["bad"]))["bad"] is tensor


def test_a_distributed_tensor_is_refused(device, tmp_path):
    child = run_child(
        device,
        f"""
        import torch, torch.distributed as dist
        from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
        tensor = DTensor.from_local(torch.ones(8), init_device_mesh("cpu", (1,)), [Replicate()])

        async def main():
            async with asyncuda.open() as gpu:
                with pytest.raises(TypeError, match="DTensor has no memory of its own"):
                    gpu.upload(tensor[4:])
                assert (await gpu.download(await gpu.upload(tensor.to_local()))).all()

        asyncio.run(main())
        dist.destroy_process_group()
        """,
    )
    assert child.returncode == 0, child.stderr


async def test_arrow_text_and_date_columns_are_refused_by_key(gpu):
    arrow = imported("pyarrow")
    for column in (arrow.array(["a"]), arrow.array([1], arrow.date32()), np.array(["a"], object)):
        with pytest.raises(TypeError, match=r"\['column'\].*skip=\['column'\]"):
            gpu.upload({"good": noise(3), "column": column})


async def test_a_producer_that_copies_on_export_is_no_out(gpu, where):
    class Copying:
        tensor = torch.ones(3, device=where)

        def __dlpack_device__(self):
            return self.tensor.__dlpack_device__()

        def __dlpack__(self, stream=None):
            return self.tensor.clone().__dlpack__(stream=stream)

    assert (await gpu.download(Copying())).all()
    with pytest.raises(ValueError, match="only a copy"):
        gpu.upload(noise(3), out=Copying())
    Copying.tensor = torch.ones(3)
    with pytest.raises(ValueError, match="only a copy"):
        gpu.download(gpu.zeros(3, "f4"), out=Copying())


async def test_neighbouring_tensors_do_not_share_a_copy(gpu, where):
    """PyTorch fills one CUDA allocation after another, and the next may begin where one ends."""
    values = noise((900, 16 * KiB if where == "cuda" else 64))
    whole = torch.tensor(values, device=where)
    tensors = dict(enumerate(whole if gpu.simulated else [row.clone() for row in whole]))
    assert_same(np.stack(list((await gpu.download(tensors)).values())), values)
    await gpu.upload(dict(enumerate(-values)), out=tensors)
    assert_same(torch.stack(list(tensors.values())).cpu().numpy(), -values)


@only_simulated
async def test_the_simulator_refuses_a_copy_across_two_tensors(gpu, sim):
    whole, host = torch.zeros(64), await gpu.pinned(64, np.float32)
    halves, api = [gpu.asarray(half) for half in whole.chunk(2)], sim._api
    api.cuCtxSetCurrent(gpu._resources.context)
    stream = api.cuStreamCreateWithPriority(1, 0)[1]
    assert api.cuMemcpyDtoHAsync(host.ctypes.data, halves[0].ptr, 256, stream)[0] == 1
    assert api.cuMemcpyDtoHAsync(host.ctypes.data, halves[0].ptr, 128, stream)[0] == 0
    api.cuStreamSynchronize(stream)


async def test_tied_weights_go_up_into_a_state_dict(gpu, where):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5)).to(where)
    model[1].weight = model[0].weight
    state = {key: torch.randn(value.shape) for key, value in model.state_dict().items()}
    state["0.weight"] = state["1.weight"]
    await gpu.upload(state, out=model.state_dict())
    assert all(torch.equal(value.cpu(), state[key]) for key, value in model.state_dict().items())


async def test_a_model_and_its_optimizer_go_down_and_back_up_bit_for_bit(gpu, where, caplog):
    def leaves(state):
        return [each for each in torch.utils._pytree.tree_leaves(state) if torch.is_tensor(each)]

    def train():
        optimizer.zero_grad()
        model(torch.randn(2, 3, 32, 32, device=where)).square().mean().backward()
        optimizer.step()
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    if gpu.simulated:
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    else:
        model = imported("torchvision").models.resnet50().cuda()
    optimizer = torch.optim.Adam(model.parameters())
    live = train()
    expected = copy.deepcopy(live)
    host = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda each: torch.zeros_like(each, device="cpu"), live
    )
    await gpu.download(live, out=host)
    live = train()
    assert not any(
        map(torch.equal, leaves(live["optimizer"])[::3], leaves(expected["optimizer"])[::3])
    )
    await gpu.upload(host, out=live)
    assert len(leaves(live)) == (19 if gpu.simulated else 803)
    assert all(map(torch.equal, leaves(live), leaves(expected)))
    assert not caplog.records


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this PyTorch lacks it")
async def test_packed_fp4_makes_the_round_trip(gpu):
    raw = torch.arange(12, dtype=torch.uint8).reshape(3, 4)
    x = await gpu.upload(raw.view(torch.float4_e2m1fn_x2))
    assert torch.from_dlpack(x).dtype == torch.float4_e2m1fn_x2
    out = torch.zeros_like(raw)
    await gpu.download(
        await gpu.upload(await gpu.download(x)), out=out.view(torch.float4_e2m1fn_x2)
    )
    assert torch.equal(out, raw)


async def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host(gpu, where):
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3, 2), torch.ones(2, 2)])
    moved = await gpu.upload(packed, skip=["batch_sizes"], convert=torch.from_dlpack)
    assert type(moved) is type(packed) and moved.batch_sizes is packed.batch_sizes
    assert torch.nn.GRU(2, 4, device=where)(moved)[0].data.shape == (5, 4)
    best = await gpu.upload(torch.ones(2, 2).max(0))
    assert type(best.indices) is asyncuda.DeviceArray


@pytest.mark.parametrize("device_name", [None, "cpu"])
async def test_a_tensordict_comes_back_whole_or_is_refused_by_name(gpu, where, device_name):
    items = {"a": torch.ones(3, 2), "deep": {"b": torch.arange(3)}, "text": "words"}
    source = imported("tensordict").TensorDict(items, [3], device=device_name, names=["row"])
    with pytest.raises(TypeError, match="TensorDict.*convert"):
        gpu.upload(source)
    moved = await gpu.upload(source, convert=torch.from_dlpack)
    assert (type(moved), moved.batch_size, moved.names) == (type(source), (3,), ["row"])
    assert (moved["deep", "b"].device.type, moved["text"]) == (where, "words")
    out = source.clone().zero_()
    await gpu.download(moved, out=out)
    assert torch.equal(out["deep", "b"], torch.arange(3)) and source["a"].is_cpu


async def test_the_containers_of_transformers_come_back_whole(gpu, where):
    transformers, encodings = imported("transformers"), [object()]
    source = transformers.BatchEncoding({"input_ids": torch.arange(6), "words": [[1], [2]]})
    source._encodings = encodings
    moved = await gpu.upload(source, convert=torch.from_dlpack)
    assert type(moved) is type(source) and moved.input_ids.device.type == where
    assert moved.encodings == encodings and moved.words == [[1], [2]]
    output = imported("transformers.modeling_outputs").BaseModelOutput(moved.input_ids)
    back = await gpu.download(output)
    assert type(back) is type(output) and back.last_hidden_state is back["last_hidden_state"]
    assert back[0].tolist() == list(range(6))


async def test_a_graph_batch_is_warned_of(gpu, caplog):
    data = imported("torch_geometric.data")
    await gpu.upload(
        {"x": noise(3), "graphs": data.Batch.from_data_list([data.Data(torch.ones(2, 1))])}
    )
    assert "['graphs']" in caplog.text


async def test_many_tensors_are_ordered_and_checked_as_single_ones_are(gpu, kernels, where):
    state = {n: torch.full((n + 1,), float(n), device=where) for n in range(20)}
    state["tied"], state["turned"] = state[3], torch.zeros(3, 2, device=where).T
    state["ours"] = asyncuda.to_torch(await gpu.upload(noise(3)))
    host = {key: torch.full(each.shape, -1.0) for key, each in state.items()}
    host["tied"], host[5] = torch.full((4,), 9.0), host[5].numpy()
    unrelated = torch.zeros(8, device=where)
    async with kernels.held(*[gpu.asarray(state[7])] * 2, 100):
        before = await in_task(gpu.download, state)
        snapshot = await in_task(gpu.copy, state)
        upload = await in_task(gpu.upload, host, out=state)
        after = await in_task(gpu.download, state[19][:2])
        await (await in_task(gpu.download, unrelated))
        assert not any(op.done() for op in (before, snapshot, upload, after))
    for old in (await before, await gpu.download(await snapshot)):
        assert [old[n][0] for n in range(6, 9)] == [6, 107, 8]
        assert_same(old["ours"], noise(3))
    assert (await after).tolist() == [-1, -1] and state[3].tolist() == [9] * 4
    outs = dict(zip(range(20), torch.zeros(210).split(list(range(1, 21))), strict=True))
    await gpu.download({n: state[n] for n in outs}, out=outs)
    assert outs[19].tolist() == [-1] * 20
    for bad, error in ((outs[19][1:4], "overlaps"), (torch.zeros(3).long(), "nothing is cast")):
        with pytest.raises((TypeError, ValueError), match=error):
            gpu.download({n: state[n] for n in outs}, out={**outs, 2: bad})
