import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import MiB, assert_same, noise, only_simulated, run_child, run_python
from support.blocking import (
    BlockingKernels,
    ctrl_c_once_waiting,
    is_waiting,
    our_threads,
    wait_for,
)

import asyncuda


def test_leaving_the_block_finishes_queued_work_and_stops_every_thread(device):
    before, called = set(threading.enumerate()), []
    with asyncuda.open_blocking(device) as gpu:
        kernels, x = BlockingKernels(gpu), gpu.upload(noise(MiB)).result()
        gpu.run(int)
        with gpu.map(len, iter(["a", "b"])) as lengths:
            assert list(lengths) == [1, 1]
        gpu.prefetch(itertools.repeat(noise(4))).__enter__()
        kernels.add(x, x, 1)
        last = gpu.download(x)
        last.add_done_callback(called.append)
    assert set(threading.enumerate()) - before == set()
    assert called == [last]
    assert_same(last.result(), noise(MiB) + 1)


def test_use_after_close_raises(device):
    gpu = asyncuda.open_blocking(device)
    kernels, x = BlockingKernels(gpu), gpu.zeros(4, "f4")
    packed = gpu.upload([noise(3), noise(4)])
    gpu.close()
    gpu.close()
    for call in (
        lambda: gpu.download(x),
        lambda: gpu.empty(4, "f4"),
        lambda: gpu.allocate(4, "f4"),
        lambda: gpu.capture(int),
        lambda: gpu.map(int, []),
        lambda: kernels.add(x, x, 1),
        gpu.trace,
    ):
        with pytest.raises(asyncuda.ClosedError, match="is closed; open another"):
            call()
    assert [len(each) for each in packed.result()] == [3, 4]
    assert (gpu.statistics().device_bytes, gpu.statistics().bytes_uploaded) == (0, 28)


def test_closing_ends_the_waits_of_other_threads(device):
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(threading.current_thread).result()
        with asyncuda.open_blocking(device, device_limit=MiB) as gpu:
            _held, waiting = gpu.empty(MiB, "u1"), pool.submit(gpu.allocate, MiB, "u1")
            wait_for(lambda: is_waiting(other))
        assert isinstance(waiting.exception(20), asyncuda.ClosedError)


@only_simulated
def test_an_error_that_no_one_saw_is_raised_at_close(sim):
    gpu = asyncuda.open_blocking(sim)
    sim.fail_next("copy")
    future = gpu.upload(noise(4))
    wait_for(future.done)
    with pytest.raises(asyncuda.CudaError) as caught:
        gpu.close()
    assert "No one saw this error" in caught.value.__notes__[0]


@only_simulated
def test_leaving_by_an_error_withdraws_queued_work(sim):
    gpu = asyncuda.open_blocking(sim)
    with sim.paused():
        future = gpu.upload(noise(4))
        gpu.__exit__(KeyError, KeyError(), None)
    assert isinstance(future.exception(), asyncuda.AbortedError)


def test_ctrl_c_while_closing_leaves_a_running_kernel_behind(device):
    before, gpu = our_threads(), asyncuda.open_blocking(device)
    kernels, x = BlockingKernels(gpu), gpu.zeros(4, "f4")
    with kernels.held(x, x, 1) as future:
        with ctrl_c_once_waiting():
            gpu.close()
        assert isinstance(future.exception(), asyncuda.ClosedError)
    wait_for(lambda: our_threads() <= before)


@only_simulated
def test_a_fault_reaches_a_waiting_pipeline_and_every_later_call(sim):
    reading = threading.Event()

    def source():
        reading.set()
        yield threading.Event().wait(3)

    with asyncuda.open_blocking(sim) as gpu:
        kernels, x = BlockingKernels(gpu), gpu.zeros(4, "f4")
        with gpu.prefetch(source()) as batches:
            assert reading.wait(20)
            sim.fault_next_launch()
            with pytest.raises(asyncuda.DeviceLostError, match="add"):
                kernels.add(x, x, 1).result()
            for call in (gpu.wait, lambda: next(batches)):
                with pytest.raises(asyncuda.DeviceLostError):
                    call()


def test_a_device_that_fails_to_open_leaves_no_thread():
    before = our_threads()
    with pytest.raises(asyncuda.NoDeviceError):
        asyncuda.open_blocking(99)
    with pytest.raises(ValueError, match="copy_threads"):
        asyncuda.open_blocking("sim", copy_threads=0)
    wait_for(lambda: our_threads() <= before)


def test_a_device_that_is_dropped_warns_and_stops_its_threads(device):
    before, gpu = our_threads(), asyncuda.open_blocking(device)
    x = gpu.upload(noise(4)).result()
    with pytest.warns(ResourceWarning, match="open_blocking"):  # noqa: PT031
        del gpu
        gc.collect()
    del x
    wait_for(lambda: our_threads() <= before)


def test_a_forked_child_is_refused_and_the_parent_goes_on(device):
    child = run_child(
        device,
        """
        gpu = asyncuda.open_blocking()
        x, gate = gpu.upload(noise(4)).result(), Gate()
        pending = gpu.run(gate.wait)
        if not os.fork():
            calls = (gpu.wait, gpu.statistics, gpu.trim, gpu.close, pending.result, pending.cancel)
            for call in calls:
                with pytest.raises(RuntimeError, match="before a fork"):
                    call()
            sys.exit(0)
        assert os.wait()[1] == 0
        gate.open()
        assert_same(gpu.download(x).result(), noise(4))
        gpu.upload(noise(MiB))  # It is never closed, and the program must still end.
        """,
    )
    assert child.returncode == 0, child.stderr


def test_the_soak(device):
    child = run_python(device, Path(__file__).with_name("soak.py"), 3)
    assert child.returncode == 0, child.stdout + child.stderr


@pytest.mark.parametrize("ending", ["", "del gpu", "sys.exit(0)"])
def test_a_script_that_never_closes_its_device_finishes_its_work(device, ending):
    program = f"""
        import time
        gpu = asyncuda.open_blocking()
        gpu.run(time.sleep, 0.3)
        for number in range(3):
            gpu.run(print, number).add_done_callback(id)
        gpu.run(int, "unseen")
        {ending}
    """
    child = run_child(device, program)
    assert (child.returncode, child.stdout) == (0, "0\n1\n2\n"), child.stderr
    assert "'unseen'" in child.stderr


def test_a_job_that_raises_does_not_end_the_drivers_thread(device, caplog):
    with asyncuda.open_blocking(device) as gpu:
        gpu._inner._resources.driver_thread.submit(lambda: 1 / 0)
    assert "ZeroDivisionError" in caplog.text
