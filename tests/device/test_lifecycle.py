import textwrap
import threading

import anyio
import numpy as np
import pytest
from support import (
    Kernels,
    MiB,
    assert_same,
    every_loop,
    noise,
    only_simulated,
    run_child,
    run_python,
)

import asyncuda

pytestmark = pytest.mark.anyio


@every_loop
async def test_close_finishes_queued_work_and_then_refuses_calls(device):
    gpu = await asyncuda.open(device)
    assert (gpu.ordinal, gpu.simulated) == (0, device != 0)
    x = gpu.empty(MiB, np.float32)
    gpu.upload(noise(MiB), out=x)
    download = gpu.download(x)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(gpu.aclose)
        tasks.start_soon(gpu.aclose)
    assert_same(await download, noise(MiB))
    for call in (lambda: gpu.download(x), lambda: gpu.empty(1, "u1"), gpu.wait):
        with pytest.raises(asyncuda.ClosedError, match="closed"):
            call()
    with pytest.raises(asyncuda.ClosedError):
        await gpu.pinned(1, "u1")
    assert gpu.statistics().device_bytes == 0


@every_loop
async def test_a_cancelled_block_leaves_under_a_running_kernel(device):
    with anyio.CancelScope() as scope:
        async with asyncuda.open(device) as gpu:
            kernels, x = await Kernels.load(gpu), gpu.zeros(8, np.float32)
            launch, release = await kernels.start_held(x, x, 1)
            download = gpu.download(x)
            scope.cancel()
            await anyio.sleep_forever()
    release()
    with pytest.raises(asyncuda.AbortedError):
        download.result()
    with pytest.raises(asyncuda.ClosedError, match="held_add"):
        launch.result()
    await anyio.to_thread.run_sync(gpu._resources.driver_thread.join)


async def test_close_gives_everything_back():
    sim = asyncuda.Simulator()
    async with asyncuda.open(sim) as gpu:
        kernels, x = await Kernels.load(gpu), await gpu.upload(noise(MiB))
        kernels.add(x, x, 1)
        await gpu.download(x)
    api = sim._api
    assert not (api.retains or api.modules or api.streams.streams or api.streams.events)
    assert not (api.memory.pages or api.memory.reserved.sizes or api.memory.pinned.sizes)


@only_simulated
async def test_no_driver_call_is_made_on_the_loop(sim):
    threads = set()
    sim._api.call_hooks.append(lambda call: threads.add(threading.current_thread().name))
    async with asyncuda.open(sim) as gpu:
        kernels, x = await Kernels.load(gpu), await gpu.upload(noise(MiB))
        kernels.add(x, gpu.zeros(MiB, np.float32), 1)
        await gpu.download(await gpu.copy(x))
    assert threads == {f"asyncuda-{name}" for name in ("driver", "engine", "pager", "pinner")}


@every_loop
async def test_another_thread_or_loop_is_refused(gpu):
    async def use():
        gpu.wait()

    await use()
    for call in (gpu.wait, lambda: anyio.run(use)):
        with pytest.raises(RuntimeError, match="another loop or thread"):
            await anyio.to_thread.run_sync(call)


async def test_a_bad_ordinal_says_how_many_gpus_there_are():
    count = len(asyncuda.devices())
    with pytest.raises(asyncuda.NoDeviceError, match='"sim"') as caught:
        await asyncuda.open(99)
    assert (f" {count} GPU" if count else "No GPU is usable") in str(caught.value)
    with pytest.raises(asyncuda.NoDeviceError, match="no GPU 3: there is 1 GPU"):
        asyncuda.Simulator()._backend.driver.find(3)


@pytest.mark.gpu
def test_devices_describes_the_gpu():
    first = asyncuda.devices()[0]
    assert first.name.isprintable()
    assert first.memory > 1 << 30
    assert first.compute_capability >= (7, 5)


async def test_the_environment_chooses_the_default_device(monkeypatch):
    monkeypatch.setenv("ASYNCUDA_DEVICE", "sim")
    async with asyncuda.open() as gpu:
        assert gpu.simulated
    monkeypatch.setenv("ASYNCUDA_DEVICE", "cuda:0")
    with pytest.raises(ValueError, match="ASYNCUDA_DEVICE.*'cuda:0'"):
        asyncuda.open()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"device": -1}, ValueError),
        ({"device": "cuda"}, ValueError),
        ({"device": 1.0}, TypeError),
        ({"pinned_limit": 10}, ValueError),
        ({"pinned_limit": "1GB"}, TypeError),
        ({"device_limit": 0}, ValueError),
        ({"copy_threads": 0}, ValueError),
    ],
)
def test_bad_options_raise_at_the_call(arguments, error):
    [value] = arguments.values()
    with pytest.raises(error, match=f"not {value!r}"):
        asyncuda.open(**arguments)


@pytest.mark.parametrize(
    ("ending", "status"),
    [("return", 0), ("sys.exit(3)", 3), ("signal.raise_signal(signal.SIGINT)", -2)],
)
@pytest.mark.parametrize("closing", [True, False])
def test_exit_with_work_in_flight(device, ending, status, closing):
    child = run_child(
        device,
        f"""
        import contextlib, signal

        async def main():
            global x, kernels
            async with contextlib.AsyncExitStack() as stack:
                opening = asyncuda.open()
                gpu = await (stack.enter_async_context(opening) if {closing} else opening)
                kernels, x = await Kernels.load(gpu), gpu.zeros(8, np.float32)
                if not ({closing} and {ending == "return"}):  # A normal close waits for kernels.
                    await kernels.start_held(x, x, 1)
                for _ in range(4):
                    await in_task(gpu.upload, np.ones(32 * MiB, np.uint8))
                print("ending", flush=True)
                {ending}
                await asyncio.sleep(60)

        asyncio.run(main())
        """,
    )
    assert (child.returncode, child.stdout) == (status, "ending\n"), child.stderr


def test_the_public_names():
    public = {name for name in vars(asyncuda) if name[0].isalpha()}
    assert public - {"dask", "pytest_plugin"} == set(asyncuda.__all__)


def test_the_command_line_reports_the_link_or_what_is_missing():
    child = run_python("sim", "-m", "asyncuda")
    assert "NVRTC 1" in child.stdout
    expected = (0, "GB/s up") if asyncuda.devices() else (1, "No GPU is usable")
    assert (child.returncode, expected[1] in child.stdout) == (expected[0], True), child.stdout


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_an_open_device_imports_nothing_on_its_loop(device, library):
    program = f"""
        import {library}, sys, threading
        import numpy as np
        import asyncuda

        imported = []

        def note(event, args):
            if event == "import" and threading.current_thread() is threading.main_thread():
                imported.append(args[0])

        async def main():
            a, rows = np.ones((300, 300)), np.arange(0, 300, 2)
            async with asyncuda.open() as gpu:
                sys.addaudithook(note)
                async with gpu.prefetch([{{"a": a.T}}]) as batches:
                    [x] = [batch["a"] async for batch in batches]
                async with gpu.map(gpu.download, [x]) as results:
                    assert [each.sum() async for each in results] == [a.sum()]
                gpu.upload(a, out=x, index=(rows, rows))
                await gpu.download(x, index=(rows + 1, None))
                await gpu.stack([a[0], a[1, :5]], pad=0)
                await gpu.kernel("__global__ void f() {{}}", "f")
                await gpu.run(lambda: None)
                with gpu.pinned_numpy():
                    await gpu.upload(a * 2)
            print(imported)

        {library}.run(main{"()" if library == "asyncio" else ""})
    """
    child = run_python(device, "-c", textwrap.dedent(program))
    assert (child.stdout, child.stderr) == ("[]\n", "")


def test_opening_makes_no_loop_of_the_programs_kind_on_another_thread(device):
    program = """
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        makers = []

        class Policy(asyncio.DefaultEventLoopPolicy):
            def new_event_loop(self):
                makers.append(threading.current_thread().name)
                return super().new_event_loop()

        async def main():
            async with asyncuda.open():
                print(makers)

        asyncio.set_event_loop_policy(Policy())
        asyncio.run(main())
    """
    assert run_child(device, program).stdout == "['MainThread']\n"
