"""An array of another device gets one error wherever it is given, and its way out works."""

import re

import pytest
from support import assert_same, noise

import asyncuda

pytestmark = pytest.mark.anyio
WAY_OUT = "await gpu.upload(await other.download(x))"


class OnGpu7:
    shape = (4,)

    def __dlpack_device__(self):
        return 2, 7

    def __dlpack__(self, **_):
        raise AssertionError("It must be refused before it is borrowed.")


@pytest.mark.parametrize("whose", ["ours", "another library's"])
async def test_every_call_gives_the_same_error(gpu, kernels, device, whose):
    here, graph = gpu.zeros(4, "f4"), await gpu.capture(lambda x: x, noise(4))
    async with asyncuda.open(device) as other:
        x = await other.upload(noise(4)) if whose == "ours" else OnGpu7()
        for call in (
            lambda: gpu.upload(x),
            lambda: gpu.stack([x, x]),
            lambda: gpu.upload(x, out=here),
            lambda: gpu.upload(noise(4), out=x),
            lambda: gpu.download(x),
            lambda: gpu.download({"key": x}),
            lambda: gpu.copy(x),
            lambda: gpu.copy(here, out=x),
            lambda: gpu.download(gpu.asarray(x)),
            lambda: gpu.wait(x),
            lambda: gpu.run(len, x),
            lambda: gpu.run(int, reads=[x]),
            lambda: kernels.add(x, here, 1),
            lambda: graph(x),
        ):
            with pytest.raises(
                ValueError, match=f"belongs to another Device.*{re.escape(WAY_OUT)}"
            ):
                call()
        with pytest.raises(ValueError, match="belongs to another Device"):
            await gpu.capture(lambda x: x, x)


async def test_an_upload_raises_type_error_for_device_memory_wherever_it_is(gpu, device):
    async with asyncuda.open(device) as other:
        for x in (gpu.zeros(4, "f4"), other.zeros(4, "f4"), OnGpu7()):
            with pytest.raises(TypeError):
                gpu.upload(x)


async def test_the_way_out_works(gpu, device):
    async with asyncuda.open(device) as other:
        x = await other.upload(noise(4))
        moved = await gpu.upload(await other.download(x))
    assert_same(await gpu.download(moved), noise(4))
