import pickle

import numpy as np
import pytest
from support import Kernels, MiB, assert_same, every_loop, noise, only_simulated, run_child, until

import asyncuda

pytestmark = pytest.mark.anyio


@every_loop
@only_simulated
async def test_a_failed_copy_reaches_its_waiters_and_spoils_its_readers(gpu, sim):
    x = gpu.empty(8, np.float32)
    sim.fail_next("copy")
    upload, download = gpu.upload(noise(8), out=x), gpu.download(x)
    with pytest.raises(asyncuda.AbortedError) as aborted:
        await download
    with pytest.raises(asyncuda.CudaError, match=r"gpu.upload\(\): cuMemcpyHtoD") as failed:
        await upload
    assert (failed.value.code, failed.value.name) == (999, "CUDA_ERROR_UNKNOWN")
    assert aborted.value.__cause__.code == 999
    assert aborted.value.__cause__ is not failed.value
    gpu.upload(noise(8), out=x)
    assert_same(await gpu.download(x), noise(8))


@only_simulated
async def test_a_failed_launch_spoils_only_what_it_writes(gpu, sim, kernels):
    x, y = await gpu.upload(noise(8)), gpu.zeros(8, np.float32)
    sim.fail_next("launch")
    kernels.add(x, y, 1)
    assert_same(await gpu.download(x), noise(8))
    with pytest.raises(asyncuda.AbortedError, match=r"add.launch\(\)"):
        await gpu.download(y)


@only_simulated
async def test_a_failed_allocation_reaches_the_first_use(gpu, sim):
    sim.fail_next("allocate")
    with pytest.raises(asyncuda.OutOfMemoryError):
        await gpu.upload(noise(8))
    assert_same(await gpu.download(await gpu.upload(noise(8))), noise(8))


@only_simulated
async def test_a_failed_pin_fails_pinned_but_not_a_download(gpu, sim):
    before = gpu.statistics()
    sim.fail_next("pin")
    with pytest.raises(asyncuda.OutOfMemoryError):
        await gpu.pinned(MiB, np.uint8)
    assert gpu.statistics() == before
    sim.fail_next("pin")
    for _ in range(2):  # The second makes the pool grow.
        assert_same(await gpu.download(await gpu.upload(noise(MiB))), noise(MiB))
    await until(lambda: gpu.statistics().pinned_bytes == before.pinned_bytes)
    assert not sim._api.call_hooks


@every_loop
async def test_an_error_that_no_one_saw_is_raised_at_close():
    sim = asyncuda.Simulator()
    gpu = await asyncuda.open(sim)
    sim.fail_next("copy")
    gpu.upload(noise(8))
    with pytest.raises(asyncuda.CudaError, match="No one saw"):
        await gpu.aclose()
    await gpu.aclose()


async def test_an_unseen_error_is_noted_on_the_one_that_ends_the_block():
    sim = asyncuda.Simulator()

    async def program():
        async with asyncuda.open(sim) as gpu:
            sim.fail_next("copy")
            gpu.upload(noise(8))
            await gpu.wait()
            raise KeyError

    with pytest.raises(KeyError, match="cuMemcpyHtoD"):
        await program()


async def test_a_fault_on_the_simulator_names_the_kernel():
    sim = asyncuda.Simulator()
    async with asyncuda.open(sim) as gpu:
        kernels, x = await Kernels.load(gpu), gpu.zeros(8, np.float32)
        sim.fault_next_launch()
        with pytest.raises(asyncuda.DeviceLostError, match="add.*fault_next_launch"):
            await kernels.add(x, x, 1)


def test_a_trap_reaches_every_waiter_and_every_later_call(device):
    child = run_child(
        device,
        """
        async def main():
            device = asyncuda.Simulator() if os.environ["ASYNCUDA_DEVICE"] == "sim" else 0
            gpu = await asyncuda.open(device, pinned_limit=8 * MiB)
            kernels, x = await Kernels.load(gpu), gpu.zeros(8, np.float32)
            hoard = await gpu.pinned(5 * MiB, np.uint8)
            _, release = await kernels.start_held(x, x, 1)
            kernels.trap.launch(grid=1, block=1)
            kernels.add(x, x, 1)

            async def call(function, *args):
                await function(*args)

            calls = [(gpu.download, x), (kernels.add, x, x, 1), (gpu.pinned, 5 * MiB, "u1")] * 7
            waiters = asyncio.gather(*(call(*each) for each in calls), return_exceptions=True)
            await asyncio.sleep(0)
            release()
            errors = await waiters
            with pytest.raises(asyncuda.DeviceLostError) as later:
                gpu.upload(noise(8))
            await gpu.aclose()
            with pytest.raises(asyncuda.DeviceLostError) as reopened:
                await asyncuda.open(device)
            errors += [later.value, reopened.value]
            assert {type(error) for error in errors} == {asyncuda.DeviceLostError}, errors
            [message] = {str(error) for error in errors}
            print(message)

        asyncio.run(main())
        """,
    )
    assert child.returncode == 0, child.stderr
    assert "trap.launch()" in child.stdout


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(asyncuda.DeviceLostError("lost", 700)))
    assert (type(error), str(error)) == (asyncuda.DeviceLostError, "lost")
    assert (error.code, error.name) == (700, "CUDA_ERROR_ILLEGAL_ADDRESS")
    assert asyncuda.CudaError("from a newer driver", 54321).name == "CUDA_ERROR_54321"
