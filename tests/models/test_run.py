"""`gpu.run`. On the simulator, functions run on CPU tensors."""

import asyncio
import contextvars
import json
import threading
from functools import partial

import anyio
import numpy as np
import pytest
from support import (
    Gate,
    assert_same,
    every_loop,
    fill_on_stream,
    in_task,
    let_device_work,
    noise,
    only_simulated,
    until,
    until_empty,
)

import asyncuda
from asyncuda import to_torch

pytestmark = pytest.mark.anyio


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@every_loop
async def test_a_bare_driver_call_is_ordered_like_any_operation(gpu):
    def fill(x, value):
        stream = asyncuda.current_stream()
        assert stream.__cuda_stream__() == (0, stream.handle)
        fill_on_stream(gpu, x, value)
        return threading.current_thread().name

    x = gpu.empty(64, np.uint8)
    gpu.upload(np.ones(64, np.uint8), out=x)
    run = gpu.run(fill, x[:32], kwargs={"value": 7})
    assert (await (await in_task(gpu.download, x))).tolist() == [7] * 32 + [1] * 32
    assert await run == "asyncuda-run"
    with pytest.raises(RuntimeError, match="only inside"):
        asyncuda.current_stream()


async def test_arguments_need_no_await_and_are_converted_where_they_lie(gpu, kernels, torch):
    def fn(x, nested, host, untouched, *, scale):
        assert host is a and untouched is plain and nested["n"] == 3
        x.mul_(scale)
        return {"sum": x + nested["deep"][0]}

    a, plain = noise(64), [1, 2]
    x, y, scale = gpu.empty_like(a), gpu.zeros(64, torch.float32), gpu.zeros((), "f4")
    gpu.upload([a, np.array(2, "f4")], out=[x, scale])
    kernels.add(y, y, 1)
    op = gpu.run(fn, x, {"deep": (y,), "n": 3}, a, plain, kwargs={"scale": scale}, convert=to_torch)
    assert_same(await gpu.download(x), 2 * a)
    assert isinstance((await op)["sum"], torch.Tensor)
    assert_same((await gpu.download(await op))["sum"], 2 * a + 1)
    del x, y, scale
    await until_empty(gpu, kernels.pinned_bytes)


async def test_an_array_that_is_freed_before_its_turn_is_still_there(gpu, kernels, torch):
    x, y = await gpu.upload(noise(8)), gpu.zeros(8, "f4")
    async with kernels.held(y, y, 1):
        op = gpu.run(torch.from_dlpack, x)
        x.free()
    tensor = await op
    await gpu.upload([-noise(8)] * 4)
    assert_same(await gpu.download(tensor), noise(8))


async def test_reads_run_together_and_writes_wait(gpu, kernels):
    x, y, z = (gpu.zeros(8, "f4") for _ in range(3))
    async with kernels.held(x, y, 1):
        await (await in_task(gpu.run, len, x, reads=[x]))
        await (await in_task(gpu.run, int, reads=iter([x]), writes={"z": z}))
        waiting = [
            await in_task(gpu.run, len, x),
            await in_task(gpu.run, int, reads=y),
            await in_task(gpu.run, len, {"y": y[:1]}, reads=[y[:1]]),
        ]
        await let_device_work(gpu)
        assert not any(op.done() for op in waiting)
    assert [await op for op in waiting] == [8, 0, 1]


async def test_only_what_a_run_uses_may_be_exported_unawaited(gpu, kernels):
    x = gpu.zeros(8, "f4")
    await gpu.run(lambda: x[2:4].__dlpack__() and None, reads=[x[:3], x[3:5]])
    async with kernels.held(x[6:], x[6:], 1):
        with pytest.raises(BufferError, match="not been awaited"):
            await (await in_task(gpu.run, x.__dlpack__, reads=[x[:4]]))


async def test_the_callers_modes_and_variables_carry_over_and_do_not_linger(gpu, torch):
    variable, kind = (
        contextvars.ContextVar("variable", default=0),
        "cpu" if gpu.simulated else "cuda",
    )

    def modes():
        product = torch.ones(2, 2, device=kind) @ torch.ones(2, 2, device=kind)
        return variable.get(), torch.is_grad_enabled(), product.is_inference(), product.dtype

    variable.set(1)
    with torch.no_grad(), torch.autocast(kind, torch.bfloat16):
        first = gpu.run(modes)
    with torch.inference_mode():
        second = gpu.run(modes)
    variable.set(2)
    assert await first == (1, False, False, torch.bfloat16)
    assert await second == (1, False, True, torch.float32)
    assert await gpu.run(modes) == (2, True, False, torch.float32)


class Particular(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}")
        self.detail = detail


async def test_an_error_reaches_its_waiter_marks_what_it_writes_and_leaks_nothing(gpu):
    async def scenario():
        x, y = gpu.zeros(8, "f4"), gpu.zeros(8, "f4")

        def broken(_):
            raise Particular(len(x), detail="why") from KeyError("cause")

        op, later = gpu.run(broken, x, reads=[y]), gpu.run(len, x)
        for _ in range(2):
            with pytest.raises(Particular, match="code 8") as caught:
                await op
            [note] = caught.value.__notes__
            assert "in broken" in note and caught.value.detail == "why"
            assert isinstance(caught.value.__cause__, KeyError)
        with pytest.raises(asyncuda.AbortedError, match="code 8"):
            await later
        assert not (await gpu.download(y)).any()

    await scenario()
    await until_empty(gpu)
    for error in (StopIteration, SystemExit, asyncio.CancelledError):
        with pytest.raises(RuntimeError, match=error.__name__):
            await gpu.run(_raise, error)


def _raise(error):
    raise error


async def test_an_error_that_no_one_awaits_is_raised_at_close(device):
    gpu = await asyncuda.open(device)
    gpu.run(_raise, KeyError("lost"))
    with pytest.raises(KeyError, match="lost"):
        await gpu.aclose()


@every_loop
async def test_a_cancelled_waiter_stays_until_the_function_returns(gpu):
    gate, scope, left = Gate(), anyio.CancelScope(), []
    x, y = gpu.zeros(8, "f4"), gpu.zeros(8, "f4")

    async def wait():
        with scope:
            await begun
        left.append(True)

    begun = gpu.run(gate.wait, x)
    queued = await in_task(gpu.run, left.append, y)
    await gate.until_reached()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(wait)
        with anyio.move_on_after(0):
            await queued  # It waits for the thread, and so can be withdrawn.
        await anyio.wait_all_tasks_blocked()
        scope.cancel()
        await let_device_work(gpu)
        assert not left
        gate.open()
    assert left == [True] and await begun is None
    await gpu.download(x)
    with pytest.raises(asyncuda.AbortedError, match="cancelled"):
        await gpu.download(y)


async def test_only_the_function_is_waited_for_and_the_next_run_begins_at_once(gpu, kernels):
    x, streams = gpu.zeros(8, "u1"), []

    def note_stream(x):
        streams.append(asyncuda.current_stream().handle)
        fill_on_stream(gpu, x, 5)

    async with kernels.stream_holder() as hold_stream:
        first = gpu.run(lambda x: hold_stream() or note_stream(x), x)
        second = gpu.run(note_stream, x)
        await until(lambda: len(streams) == 2)
        with anyio.move_on_after(0):
            await first
        other = await in_task(gpu.run, note_stream, gpu.empty(0, "u1"))
        await until(lambda: len(streams) == 3)
        await let_device_work(gpu)
        assert not (first.done() or second.done() or other.done())
    assert len(set(streams)) == 1
    assert (await gpu.download(x) == 5).all()


async def test_runs_wait_for_a_thread_by_priority(device):
    async with asyncuda.open(device, run_threads=2) as gpu:
        gates, order = [Gate(), Gate()], []
        for gate in gates:
            await in_task(gpu.run, gate.wait)
            await gate.until_reached()
        ops = []
        for level in ("low", "normal", "high"):
            with gpu.priority(level):
                ops.append(await in_task(gpu.run, order.append, level))
        await let_device_work(gpu)
        assert not order
        gates[0].open()
        await until(lambda: all(op.done() for op in ops))
        gates[1].open()
        assert order == ["high", "normal", "low"]
    assert not any(thread.name == "asyncuda-run" for thread in threading.enumerate())


async def test_an_urgent_run_goes_next_and_the_rest_keep_their_order(gpu):
    gate, order = Gate(), []
    await in_task(gpu.run, gate.wait)
    await gate.until_reached()
    ops = [await in_task(gpu.run, order.append, number) for number in range(10)]
    with gpu.priority("high"):
        ops.append(await in_task(gpu.run, order.append, "urgent"))
    await let_device_work(gpu)
    gate.open()
    await gpu.wait(*ops)
    assert order == ["urgent", *range(10)]


async def test_a_run_that_raises_or_waits_for_its_input_holds_up_no_other(gpu, kernels):
    x = gpu.zeros(8, "f4")
    async with kernels.held(x, x, 1):
        waiting, failing = await in_task(gpu.run, len, x), await in_task(gpu.run, _raise, KeyError)
        assert await (await in_task(gpu.run, int, "7")) == 7
    with pytest.raises(KeyError):
        await failing
    assert await waiting == 8


@only_simulated
@pytest.mark.parametrize("is_graph", [False, True])
async def test_the_simulators_faults_reach_runs_and_graphs(sim, is_graph):
    gpu = await asyncuda.open(sim)
    call = await gpu.capture(lambda x: x, noise(4)) if is_graph else partial(gpu.run, len)
    sim.fail_next("launch")
    with pytest.raises(asyncuda.CudaError, match="LAUNCH_OUT_OF_RESOURCES"):
        await call(noise(4))
    await call(noise(4))
    sim.fault_next_launch()
    with pytest.raises(asyncuda.DeviceLostError, match="fault_next_launch"):
        await call(noise(4))
    await gpu.aclose()


async def test_waiting_for_an_operation_orders_the_task_and_passes_on_its_error(gpu, kernels):
    x, y = gpu.zeros(8, "f4"), gpu.zeros(8, "f4")
    await gpu.wait()
    async with kernels.held(x, x, 1) as slow:
        wait, upload = await in_task(lambda: (gpu.wait(slow), gpu.upload(noise(8), out=y)))
        await let_device_work(gpu)
        assert not upload.done()
    await wait
    x.__dlpack__()  # Which counts as having awaited the kernel.
    failing = await in_task(gpu.run, _raise, KeyError("mine"))
    for _ in range(2):
        with pytest.raises(KeyError, match="mine"):
            await gpu.wait(failing)
    async with asyncuda.open("sim") as other:
        with pytest.raises(ValueError, match="another Device"):
            gpu.wait(other.wait())


@only_simulated
async def test_a_fault_reaches_a_run_that_is_under_way(sim):
    gpu, gate = await asyncuda.open(sim), Gate()
    kernel = await gpu.kernel("__global__ void f() {}", "f", cpu=int)
    run = gpu.run(gate.wait)
    await gate.until_reached()
    sim.fault_next_launch()
    await in_task(kernel.launch, grid=1, block=1)
    with pytest.raises(asyncuda.DeviceLostError):
        await run
    gate.open()
    await gpu.aclose()


async def test_a_run_shows_in_a_trace(gpu, tmp_path):
    with gpu.trace() as trace:
        await gpu.run(sorted, [2, 1])
    trace.save(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert "run(sorted)" in [each["name"] for each in events if each.get("cat") == "running"]


async def test_wrong_arguments_raise_at_the_call(gpu, torch):
    freed = gpu.zeros(3, "f4")
    freed.free()
    for args, options, error, message in [
        ((3,), {}, TypeError, "plain function.*not 3"),
        ((anyio.sleep,), {}, TypeError, "not async"),
        ((int,), {"kwargs": [1]}, TypeError, "kwargs must be a dict"),
        ((int,), {"stream": 7}, TypeError, "stream must be a PyTorch or CuPy stream, not 7"),
        ((int,), {"convert": "torch"}, TypeError, "convert must be a function"),
        ((int,), {"reads": torch.nn.Linear(1, 1)}, TypeError, "Linear.*state_dict"),
        ((len, [freed]), {}, ValueError, r"args\[0\].*already freed"),
    ]:
        with pytest.raises(error, match=message):
            gpu.run(*args, **options)
    with pytest.raises(ZeroDivisionError, match=r"args\[0\] at \['k'\]"):
        await gpu.run(len, {"k": gpu.zeros(3, "f4")}, convert=lambda _: 1 / 0)
    with pytest.raises(RuntimeError, match="another loop or thread"):
        await gpu.run(gpu.wait)
    with pytest.raises(ValueError, match="run_threads.*not 0"):
        asyncuda.open(run_threads=0)


async def test_a_forgotten_convert_or_await_is_named(gpu):
    torch = pytest.importorskip("torch")
    upload = gpu.upload(noise(8))
    with pytest.raises(TypeError, match=r"args\[0\] is an operation; await it"):
        gpu.run(torch.relu, upload, convert=to_torch)
    x = await upload
    for fn, error in ((torch.relu, TypeError), (lambda x: x.relu(), AttributeError)):
        with pytest.raises(error, match=r"convert=asyncuda\.to_torch"):
            await gpu.run(fn, x, reads=[x])
    with pytest.raises(KeyError) as caught:
        await gpu.run(_raise, KeyError("DeviceArray"))
    assert "convert" not in str(caught.value.__notes__)
