import asyncio
import gc
import itertools
import threading

import numpy as np
import pytest
from support import Gate, KiB, assert_same, noise, only_simulated
from support.blocking import ctrl_c_once_waiting, our_threads, wait_for, wait_for_empty

import asyncuda
from asyncuda._blocking import pipelines


@pytest.fixture
def gpu(device):
    with asyncuda.open_blocking(device, device_limit=1024 * KiB) as gpu:
        yield gpu


def names_of_threads():
    return {thread.name for thread in our_threads()}


def test_map_runs_depth_items_at_once_and_keeps_their_order(gpu):
    together = threading.Barrier(3, timeout=20)

    def step(number):
        together.wait()
        return gpu.download(gpu.upload(noise(8, seed=number)).result())  # A future will do.

    with gpu.map(step, range(9), depth=3) as results:
        for number, result in zip(range(9), results, strict=True):
            assert_same(result, noise(8, seed=number))
    assert "asyncuda-map" not in names_of_threads()


def test_the_items_take_the_callers_modes(gpu):
    torch = pytest.importorskip("torch")
    with torch.no_grad(), gpu.map(lambda _: torch.is_grad_enabled(), range(4)) as results:
        assert list(results) == [False] * 4


@pytest.mark.parametrize(
    ("error", "raised"),
    [(KeyError, KeyError), (StopIteration, RuntimeError), (SystemExit, RuntimeError)],
)
def test_a_failure_is_raised_at_its_place(gpu, error, raised):
    def step(number):
        if number == 2:
            raise error
        return number

    with gpu.map(step, itertools.count()) as results:
        assert [next(results), next(results)] == [0, 1]
        with pytest.raises(raised):
            next(results)
        assert next(results, "the end") == "the end"


def test_ctrl_c_on_the_way_in_ends_a_pipeline_that_is_still_held(gpu, monkeypatch):
    read, closed, run_on_loop = threading.Event(), threading.Event(), pipelines.run_on_loop

    def source():
        try:
            while True:
                read.set()
                yield noise(4)
        finally:
            closed.set()

    def interrupted(*args):
        run_on_loop(*args)
        wait_for(read.is_set)
        raise KeyboardInterrupt

    monkeypatch.setattr(pipelines, "run_on_loop", interrupted)
    block = gpu.prefetch(source())  # A notebook's traceback would hold it likewise.
    with pytest.raises(KeyboardInterrupt), block:
        pass
    wait_for(closed.is_set)


@only_simulated
def test_leaving_cancels_the_items_waits_and_closes_the_source(gpu, sim):
    events = []

    def source():
        try:
            yield from range(10)
        finally:
            events.append("closed")

    def step(_):
        try:
            return gpu.upload(noise(8)).result()
        except asyncio.CancelledError:
            events.append("cancelled")
            raise

    inside = threading.Event()  # Entering the block waits too.
    with sim.paused():
        with ctrl_c_once_waiting(is_armed=inside.is_set), gpu.map(step, source()) as results:
            wait_for(lambda: gpu.statistics().ops_in_flight == 3)
            inside.set()
            next(results)
        assert sorted(events) == ["cancelled"] * 3 + ["closed"]
    wait_for_empty(gpu)


def test_prefetch_reads_ahead_by_itself_and_converts_on_the_consumers_thread(gpu):
    threads = set()

    def convert(x):
        threads.add(threading.current_thread())
        return x

    source = ({"x": noise(8, seed=n), "y": noise(2), "name": n} for n in range(6))
    with gpu.prefetch(source, depth=2, convert=convert, skip=["y"]) as batches:
        for n, batch in enumerate(batches):
            wait_for(lambda n=n: gpu.statistics().bytes_uploaded == 32 * min(n + 3, 6))
            assert (batch["name"], type(batch["y"])) == (n, np.ndarray)
            assert_same(gpu.download(batch["x"]).result(), noise(8, seed=n))
    assert (n, threads) == (5, {threading.current_thread()})


def test_ctrl_c_while_waiting_for_an_item_loses_none(gpu):
    gate = Gate()

    def source():
        gate.wait()
        yield from (noise(size) for size in (1, 2))

    with gpu.prefetch(source()) as batches:
        with ctrl_c_once_waiting():
            next(batches)
        gate.open()
        assert [len(batch) for batch in batches] == [1, 2]


def test_pipelines_chain_and_nest(gpu):
    def total(x):
        with gpu.map(gpu.download, [x[:2], x[2:]]) as halves:
            return sum(half.sum() for half in halves)

    with gpu.prefetch(np.ones((5, 4), "f4")) as rows, gpu.map(total, rows) as totals:
        assert list(totals) == [4] * 5


def test_items_that_could_never_all_fit_raise_rather_than_hang(gpu):
    later_has_it = threading.Event()

    def step(number):
        if number == 0:
            assert later_has_it.wait(20)
        x = gpu.allocate(600 * KiB, "u1")
        later_has_it.set()
        return x

    with gpu.map(step, range(2)) as results:
        with pytest.raises(asyncuda.OutOfMemoryError, match="Lower depth"):
            next(results)


def test_errors_of_the_source_and_of_convert_are_raised(gpu):
    def source():
        try:
            yield from itertools.repeat(noise(4))
        finally:
            raise KeyError("closing")

    with pytest.raises(KeyError, match="closing"), gpu.prefetch(source()) as batches:
        next(batches)
    with gpu.prefetch([noise(4)] * 3, convert=lambda _: 1 / 0) as batches:
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert next(batches, "the end") == "the end"


def test_closing_the_device_does_not_look_like_the_end_of_the_items(gpu):
    with gpu.prefetch(itertools.repeat(noise(4))) as batches:
        next(batches)
        gpu.close()
        with pytest.raises(asyncuda.ClosedError):
            next(batches)


def test_a_block_that_is_never_left_ends_when_it_is_dropped(gpu):
    block = gpu.prefetch(itertools.repeat(noise(4)))
    next(block.__enter__())
    del block
    gc.collect()
    wait_for_empty(gpu)
    wait_for(lambda: "asyncuda-reader" not in names_of_threads())


def test_mistakes_raise_at_the_call(gpu):
    with pytest.raises(TypeError, match="plain function"):
        gpu.map(asyncio.sleep, range(3))
    with pytest.raises(TypeError, match="must be a function, not 3"):
        gpu.map(3, range(3))
    with pytest.raises(ValueError, match="depth"):
        gpu.prefetch([], depth=0)
    with pytest.raises(TypeError, match=r"`with gpu.map\(...\) as results:`"):
        iter(gpu.map(abs, []))
