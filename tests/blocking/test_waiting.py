"""Futures: their order, their results, and what a timeout or Ctrl-C does to them."""

import asyncio
import concurrent.futures
import contextvars
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import numpy as np
import pytest
from support import Gate, MiB, assert_same, noise, only_simulated
from support.blocking import (
    BlockingKernels,
    ctrl_c_once_waiting,
    in_thread,
    is_waiting,
    wait_for,
    wait_for_empty,
)

import asyncuda


@pytest.fixture
def gpu(device, either_wait):
    with asyncuda.open_blocking(device) as gpu:
        yield gpu


@pytest.fixture
def kernels(gpu):
    return BlockingKernels(gpu)


def test_each_thread_counts_as_a_task(gpu, kernels):
    x, y = gpu.upload(noise(8)).result(), gpu.zeros(8, "f4")
    with kernels.held(x, y, 1):
        unrelated_here, dependent_there = gpu.upload(noise(4)), in_thread(gpu.download, y)
        in_thread(lambda: gpu.upload(noise(4)).result())
        assert not (unrelated_here.done() or dependent_there.done())
    assert_same(dependent_there.result(), noise(8) + 1)


def test_many_threads_get_their_own_answers(gpu, kernels):
    def work(number):
        parts = gpu.upload([noise(100 + number, seed=number), noise(3)]).result()
        kernels.add(parts[0], parts[0], number)
        return gpu.download(parts[0]).result()

    with ThreadPoolExecutor(8) as pool:
        for number, result in enumerate(pool.map(work, range(200))):
            assert_same(result, noise(100 + number, seed=number) + number)


def test_convert_runs_once_on_the_thread_that_takes_the_result_and_holds_up_no_other(gpu):
    threads = []

    def convert(x):
        threads.append(threading.current_thread())
        return in_thread(lambda: gpu.download(x).result())

    future = in_thread(lambda: gpu.upload({"a": noise(4), "b": noise(5)}, convert=convert))
    concurrent.futures.wait([future])
    assert not threads
    assert future.result() is future.result()
    assert_same(future.result()["b"], noise(5))
    assert threads == [threading.current_thread()] * 2


def test_only_taking_the_result_counts_as_awaiting(gpu):
    x = gpu.empty(4, "f4")
    future = gpu.upload(noise(4), out=x)
    concurrent.futures.wait([future])
    with pytest.raises(BufferError, match=r"gpu.wait\(x\).result\(\)"):
        x.__dlpack__()
    in_thread(lambda: gpu.wait(future).result())
    assert x.__dlpack__() is not None


def test_a_run_and_a_capture_take_the_calling_threads_modes_and_variables(gpu):
    torch = pytest.importorskip("torch")
    variable, seen = contextvars.ContextVar("variable", default="unset"), []

    def look(x):
        seen.append((torch.is_grad_enabled(), variable.get()))
        return x + 1

    x = gpu.upload(noise(4)).result()
    variable.set("here")
    with torch.no_grad():
        in_thread(lambda: gpu.run(look, x, convert=asyncuda.to_torch).result())
        assert seen.pop() == (True, "unset")
        gpu.run(look, x, convert=asyncuda.to_torch).result()
        graph = gpu.capture(look, noise(4), convert=asyncuda.to_torch)
    assert_same(gpu.download(graph(noise(4, seed=1)).result()).result(), noise(4, seed=1) + 1)
    assert set(seen) == {(False, "here")}
    graph.free()
    with pytest.raises(ValueError, match="already freed"):
        graph(noise(4))


@pytest.mark.gpu
def test_a_tensor_follows_the_calling_threads_stream(real_gpu):
    torch = pytest.importorskip("torch")
    with asyncuda.open_blocking(real_gpu) as gpu, torch.cuda.stream(torch.cuda.Stream()):
        t = torch.zeros(MiB, device="cuda")
        t.add_(0).clone()  # Loading a kernel would wait for the sleep.
        torch.cuda._sleep(100_000_000)
        assert (gpu.download(t.add_(1)).result() == 1).all()

        def in_item(_):
            return torch.cuda.current_stream()

        with gpu.map(in_item, range(2)) as streams:
            assert set(streams) == {torch.cuda.current_stream()}

        # Each batch is dropped while this stream has yet to read it.
        copies, source = [], (np.full(MiB, n, "f4") for n in range(8))
        with gpu.prefetch(source, convert=asyncuda.to_torch) as batches:
            for batch in batches:
                torch.cuda._sleep(20_000_000)
                copies.append(batch.clone())
        assert [each.unique().item() for each in copies] == list(range(8))


@only_simulated
@pytest.mark.parametrize("way", ["timeout", "no time", "Ctrl-C", "cancel"])
def test_giving_up_withdraws_a_copy_and_the_device_goes_on(gpu, sim, way):
    x = gpu.zeros(MiB, "f4")
    gpu.wait().result()
    with sim.paused():
        future = gpu.upload(noise(MiB), out=x)
        if way == "cancel":
            assert future.cancel()
            concurrent.futures.wait([future])
        elif way == "Ctrl-C":
            with ctrl_c_once_waiting():
                future.result()
        else:
            with pytest.raises(TimeoutError, match=r"gpu.upload\(\) was not done within"):
                future.result(0.01 if way == "timeout" else 0)
        assert future.done()
    assert not (future.cancel() or future.cancelled() or future.running())
    assert isinstance(future.exception(), asyncuda.AbortedError)
    with pytest.raises(asyncuda.AbortedError, match="never written"):
        gpu.download(x).result()
    gpu.upload(noise(MiB), out=x)
    assert_same(gpu.download(x).result(), noise(MiB))
    assert gpu.statistics().ops_failed == 0


def test_a_waiter_on_a_running_kernel_leaves_at_once(gpu, kernels):
    x = gpu.zeros(8, "f4")
    with kernels.held(x, x, 1) as future:
        with pytest.raises(TimeoutError):
            future.result(0.01)
        assert future.running()
    assert future.result() is None
    assert (gpu.download(x).result() == 1).all()


@only_simulated
def test_only_the_last_waiter_cancels(gpu, sim):
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(threading.current_thread).result()
        with sim.paused():
            future = gpu.upload(noise(4))
            waiting = pool.submit(future.result)
            wait_for(lambda: is_waiting(other))
            with pytest.raises(TimeoutError):
                future.result(0.01)
        assert_same(gpu.download(waiting.result()).result(), noise(4))


def test_a_waiter_on_a_run_stays_until_the_function_returns_or_a_second_ctrl_c(gpu):
    gate, order = Gate(), []
    future = gpu.run(lambda: (gate.wait(), order.append("returned")))
    wait_for(gate._reached.is_set)
    with ctrl_c_once_waiting():
        future.result(0)  # The timeout is the first reason to leave.
    assert not order
    with ctrl_c_once_waiting(then=gate.open):
        future.result()
    assert order == ["returned"]


@only_simulated
def test_it_works_with_wait_and_as_completed(gpu, sim):
    x = gpu.zeros(4, "f4")
    gpu.wait().result()
    with sim.paused():
        futures = [gpu.download(x) for _ in range(5)]
        assert not concurrent.futures.wait(futures, timeout=0.01).done  # This cancels nothing.
    assert [each.result().sum() for each in concurrent.futures.as_completed(futures)] == [0] * 5

    gate = Gate()
    slow = in_thread(gpu.run, gate.wait)
    sim.fail_next("copy")
    failing = gpu.download(x)
    done, _ = concurrent.futures.wait([slow, *futures, failing], return_when="FIRST_EXCEPTION")
    gate.open()
    assert done == {*futures, failing}
    assert isinstance(failing.exception(), asyncuda.CudaError)


@only_simulated
def test_waiting_for_the_first_exception_does_not_count_as_seeing_it(sim):
    gpu = asyncuda.open_blocking(sim)
    sim.fail_next("copy")
    failing = gpu.upload(noise(4))
    wait_for(failing.done)
    assert concurrent.futures.wait([failing], return_when="FIRST_EXCEPTION").done == {failing}
    with pytest.raises(asyncuda.CudaError):
        gpu.close()


def test_samples_may_come_from_threads_that_call_the_device(gpu):
    def load(number):
        return gpu.download(gpu.upload(noise(4, seed=number)).result()).result()

    with ThreadPoolExecutor(2) as pool:
        lazy = (pool.submit(load, number).result(10) for number in range(3))
        batches = [gpu.stack(lazy).result()]
    with gpu.map(load, range(3)) as results:
        batches.append(gpu.stack(samples=results).result())
    for batch in batches:
        assert_same(gpu.download(batch).result(), np.stack([noise(4, seed=n) for n in range(3)]))


def test_a_coroutine_can_await_it(gpu):
    async def main():
        x = await asyncio.wrap_future(gpu.upload(noise(4)))
        with pytest.raises(ZeroDivisionError):
            await asyncio.wrap_future(gpu.download(x, convert=lambda _: 1 / 0))
        return await asyncio.wrap_future(gpu.download(x))

    assert_same(asyncio.run(main()), noise(4))


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_it_is_not_disturbed_by_the_callers_own_loop(device, backend):
    async def main():
        with asyncuda.open_blocking(device) as gpu, gpu.prefetch([noise(4)]) as batches:
            return gpu.download(next(batches)).result()

    assert_same(anyio.run(main, backend=backend), noise(4))


def test_a_callback_may_start_work_but_not_wait(gpu, kernels, caplog):
    x, told = gpu.zeros(4, "f4"), queue.SimpleQueue()

    def callback(future):
        told.put((future.result(), in_thread(gpu.wait, x)))
        gate.wait()

    def waiting_callback(_):
        told.put(gpu.download(x))
        gpu.allocate(4, "f4")

    gate = Gate()
    with kernels.held(x, x, 1) as future:
        future.add_done_callback(callback)
        future.add_done_callback(waiting_callback)
    result, started = told.get(timeout=20)
    assert (result, started.result()) == (None, None)  # The slow callback holds up no operation.
    gate.open()
    assert (told.get(timeout=20).result() == 1).all()
    wait_for(lambda: "from a future's callback could deadlock" in caplog.text)
    future.add_done_callback(lambda _: told.put(threading.current_thread()))
    assert told.get_nowait() is threading.current_thread()


def test_a_wait_inside_a_run_raises(gpu):
    x = gpu.zeros(4, "f4")
    for wait in (lambda x: gpu.download(x).result(), lambda _: gpu.trim(), lambda _: gpu.close()):
        with pytest.raises(RuntimeError, match=r"gpu.run\(\) is calling could deadlock"):
            gpu.run(wait, x).result()
        gpu.upload(noise(4), out=x)
    assert_same(gpu.download(x).result(), noise(4))


def test_allocate_waits_for_another_thread_to_free_and_ctrl_c_gives_up_its_place(device):
    with asyncuda.open_blocking(device, device_limit=MiB) as gpu, ThreadPoolExecutor(1) as pool:
        other, held = pool.submit(threading.current_thread).result(), gpu.empty(MiB, "u1")
        with ctrl_c_once_waiting():
            gpu.allocate(MiB, "u1")
        waiting = pool.submit(gpu.allocate, MiB // 2, "u1")
        wait_for(lambda: is_waiting(other))
        del held
        assert waiting.result().nbytes == gpu.statistics().device_in_use == MiB // 2


def test_a_future_where_an_array_belongs_is_named(gpu, caplog):
    future = gpu.upload(noise(4))
    for call in (gpu.upload, gpu.download, gpu.copy):
        with pytest.raises(TypeError, match=r"is a future; pass its result\(\)"):
            call(future)
    gpu.upload({"x": future, "y": noise(4)}).result()
    assert "the source['x'] is a Future" in caplog.text
    with pytest.raises(concurrent.futures.InvalidStateError):
        future.set_result(1)


def test_the_blocks_pin_and_trace(gpu, tmp_path):
    own = np.ones(MiB, "f4")
    with gpu.trace() as trace, gpu.priority("high"):
        with gpu.pin_in_place(own):
            assert gpu.statistics().pinned_in_use >= own.nbytes
            gpu.upload(own)
        assert gpu.statistics().pinned_in_use == 0
        with gpu.pinned_numpy():
            made = np.ones(MiB, "f4")
        assert gpu.statistics().pinned_in_use == made.nbytes
    trace.save(tmp_path / "trace.json")
    assert "MainThread" in (tmp_path / "trace.json").read_text()


PACKAGE = str(Path(asyncuda.__file__).parent)


@only_simulated
def test_ctrl_c_wherever_python_delivers_one_leaves_the_device_usable(gpu):
    """That is where a function begins, and where a call of native code returns."""
    tried, fired = set(), []

    def interrupt(frame, event, _):
        caller = frame.f_back
        place = frame.f_code, frame.f_lasti, caller and (caller.f_code, caller.f_lasti)
        is_ours = frame.f_code.co_filename.startswith(PACKAGE)
        if event in ("call", "c_return") and is_ours and place not in tried:
            tried.add(place)
            fired.append(place)
            raise KeyboardInterrupt

    def use():
        x, y = gpu.upload([noise(64), noise(3)]).result()
        gpu.download(y).add_done_callback(id)
        gpu.allocate(100, "f4")
        with gpu.prefetch([noise(5)] * 2) as batches:
            assert [len(batch) for batch in batches] == [5, 5]
        return gpu.download(x).result()

    use()
    while True:
        fired.clear()
        try:
            sys.setprofile(interrupt)
            use()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert_same(in_thread(use), noise(64))
        if not fired:
            break
    assert len(tried) > 100
    wait_for_empty(gpu)
