"""`index=` over many arrays of one layout gives what it does for each of them alone."""

import anyio
import numpy as np
import pytest
from support import assert_same, in_task, let_device_work, noise

from asyncuda._copies.builder import CopyBuilder

pytestmark = pytest.mark.anyio
LAYERS, SHAPE = 6, (40, 5)
ROWS, OTHERS = np.array([31, 2, 17]), np.array([0, 39, 8])


@pytest.fixture
def quick_calls(monkeypatch):
    calls, add_layers = [], CopyBuilder.add_layers
    monkeypatch.setattr(
        CopyBuilder, "add_layers", lambda *args, **kwargs: calls.append(add_layers(*args, **kwargs))
    )
    return calls


@pytest.mark.parametrize("on_host", [None, OTHERS])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1, 1:]])
@pytest.mark.parametrize("row_align", [None, 16])
async def test_layers_match_numpy(gpu, quick_calls, on_host, view, row_align):
    whole = noise((LAYERS, *SHAPE))
    x = await gpu.upload(whole, row_align=row_align)
    order = [3, 0, 5, 1, 4, 2]
    layers, cache = [whole[n][view] for n in order], [x[n][view] for n in order]
    shape = (3 if on_host is None else 40, layers[0].shape[1])
    hosts = [noise(shape, seed=n + 1) for n in range(LAYERS)]
    hosts[2] = await gpu.pinned(shape, np.float32)
    hosts[2][:] = 7
    picked = np.s_[:] if on_host is None else on_host

    await gpu.upload(hosts, out=cache, index=(on_host, ROWS))
    for layer, host in zip(layers, hosts, strict=True):
        layer[ROWS] = host[picked]
    assert_same(await gpu.download(x), whole)

    expected = [host.copy() for host in hosts]
    await gpu.download(cache, out=hosts, index=(ROWS + 1, on_host))
    for layer, host, wanted in zip(layers, hosts, expected, strict=True):
        wanted[picked] = layer[ROWS + 1]
        assert_same(host, wanted)
    assert len(quick_calls) == 2


async def test_each_layers_rows_are_ordered_and_no_others(gpu, kernels, quick_calls):
    cache = await gpu.upload([noise(SHAPE, seed=n) for n in range(LAYERS)])
    hosts, row = [np.zeros((3, 5), np.float32) for _ in cache], cache[-1][17]
    async with kernels.held(row, row, 1):
        with anyio.fail_after(10):
            await (await in_task(gpu.download, cache, out=hosts, index=(OTHERS, None)))
        op = await in_task(gpu.download, cache, out=hosts, index=(ROWS, None))
        await let_device_work(gpu)
        assert not op.done()
    await op
    assert_same(hosts[-1][2], noise(SHAPE, seed=LAYERS - 1)[17] + 1)
    assert len(quick_calls) == 2


async def test_a_mistake_in_any_layer_is_named(gpu):
    x = gpu.zeros((LAYERS * 40, 5), np.float32)
    cache = [x[40 * n : 40 * n + 40] for n in range(LAYERS)]
    hosts = [np.ones((3, 5), np.float32) for _ in cache]
    freed, read_only = gpu.empty(SHAPE, np.float32), np.broadcast_to(hosts[0].copy(), (3, 5))
    freed.free()
    with pytest.raises(ValueError, match=r"at \[0\].*row 40 is out of range"):
        gpu.upload(hosts, out=cache, index=(None, [1, 2, 40]))
    for last, message in ((x[15:55], "overlaps"), (freed, "freed"), (x[200:220], "out of range")):
        with pytest.raises(ValueError, match=rf"at \[5\].*{message}"):
            gpu.upload(hosts, out=[*cache[:5], last], index=(None, ROWS))
    with pytest.raises(ValueError, match=r"at \[5\].*read-only"):
        gpu.download(cache, out=[*hosts[:5], read_only], index=(ROWS, None))
    flat = np.zeros((17, 5), np.float32)
    with pytest.raises(ValueError, match=r"at \[5\].*overlaps"):
        gpu.download(cache, out=[flat[n : n + 3] for n in (0, 3, 6, 9, 12, 14)], index=(ROWS, None))
    assert not (await gpu.download(x)).any()
