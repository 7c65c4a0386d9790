"""Random programs of many tasks, compared with a sequential NumPy model.

    PYTHONPATH=tests python -m support.model FIRST_SEED COUNT [ordinal]

A program logs its operations in call order. Afterwards the model replays them one at a time,
given only which were cancelled or failed, and must arrive at the same values and errors.
"""

import gc
import random
import sys
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

import anyio
import numpy as np

import asyncuda
from support import SOURCE, KiB, add_twin, fill_on_stream

LIMITS = {"pinned_limit": 64 * KiB, "device_limit": 320 * KiB, "copy_threads": 2}
ROWS, SLOTS = 6, 3
GARBAGE = np.nan  # In the model, it spreads just as a failure does.


class Raised(asyncuda.AsyncudaError):
    pass


@dataclass
class Entry:
    op: asyncuda.Op
    reads: list  # Pairs of a model array and a key.
    write: tuple | None
    value: object  # A function of the values read.
    is_download: bool = False
    cancelled: bool = False


@dataclass
class Program:
    gpu: asyncuda.Device
    sim: asyncuda.Simulator | None
    add: asyncuda.Kernel
    graph: asyncuda.Graph  # It gives a copy of four floats.
    echo: asyncuda.Batcher  # It gives each sample back.
    random: random.Random
    slots: list = field(default_factory=list)  # Pairs of a device array and its model.
    log: list = field(default_factory=list)
    runs: list = field(default_factory=list)  # Pairs of a run and the model of its argument.
    injected: bool = False

    async def run(self):
        self.columns = self.random.choice([4, 5, 700, 3000])
        self.slots = [self.new_array() for _ in range(SLOTS)]
        async with anyio.create_task_group() as tasks:
            for _ in range(self.random.randint(1, 5)):
                tasks.start_soon(self.task)
        for x, model in self.slots:
            self.note(self.gpu.download(x), [(model, ...)], None, lambda a: a, is_download=True)
        self.slots.clear()
        for entry in self.log:
            await self.replay(entry)

    def new_array(self):
        align = self.random.choice([None, None, 16, 64])
        x = self.gpu.zeros((ROWS, self.columns), np.float32, row_align=align)
        return x, np.zeros(x.shape, np.float32)

    async def task(self):
        calls = [self.upload, self.download, self.copy, self.launch, self.scatter, self.wait]
        calls += [self.mend, self.run_function, self.call_graph, self.stack, self.request]
        for _ in range(self.random.randint(1, 8)):
            dice = self.random.random()
            if dice < 0.1:
                self.replace()
            elif dice < 0.13 and self.sim:
                self.injected = True
                self.sim.fail_next(self.random.choice(["copy", "launch", "allocate"]))
            elif dice < 0.15:
                await self.gpu.trim()
            elif dice < 0.2:
                await self.pipeline(calls)
            elif dice < 0.23:
                await self.upload_pinned()
            with self.gpu.priority(self.random.choice(["high", "normal", "normal", "low"])):
                self.random.choice(calls)()
            await self.interfere()

    async def pipeline(self, calls):
        """Its items close over the arrays, replace some, and may be cancelled by an early exit."""

        async def step(_):
            if self.random.random() < 0.3:
                self.replace()
            self.random.choice(calls)()
            entry = self.log[-1]
            entry.cancelled |= leaves_early
            with suppress(asyncuda.AsyncudaError):
                await entry.op

        leaves_early = self.random.random() < 0.3
        async with self.gpu.map(step, range(4), depth=self.random.randint(1, 3)) as results:
            async for _ in results:
                if leaves_early:
                    break

    def run_function(self):
        """It fills a row by a bare driver call, and sometimes raises afterwards."""
        x, model = self.random.choice(self.slots)
        row, byte, raises = (
            self.random.randrange(ROWS),
            self.random.randrange(64),
            self.random.random() < 0.2,
        )

        def fill(view):
            fill_on_stream(self.gpu, view, byte)
            if raises:
                raise Raised

        value = np.frombuffer(bytes([byte] * 4), np.float32)[0]
        self.note(self.gpu.run(fill, x[row]), [(model, row)], (model, row), lambda _: value)
        self.runs.append((self.log[-1].op, model))

    def call_graph(self):
        x, model = self.random.choice(self.slots)
        key = self.random.randrange(ROWS), slice(4)
        self.note(self.graph(x[key]), [(model, key)], None, lambda a: a, is_download=True)

    def request(self):
        a = self.fresh_values((self.random.randint(1, 8),))
        self.note(self.echo(a), [], None, lambda: a, is_download=True)

    def mend(self):
        """Withdraw a write to all of an array, then overwrite some or all of it in parts."""
        x, model = self.random.choice(self.slots)
        cuts = [np.s_[:3, 3:], np.s_[::2, 1::2], ((..., slice(2)), (..., slice(2, None)))]
        parts = [..., *self.random.choice(cuts)][: self.random.randint(2, 3)]
        for key in parts:
            a = self.fresh_values(model[key].shape)
            self.note(self.gpu.upload(a, out=x[key]), [], (model, key), lambda a=a: a)
            if key is ...:
                self.log[-1].cancelled = self.log[-1].op.cancel()

    async def interfere(self):
        dice = self.random.random()
        entry = self.random.choice(self.log[-3:])
        if dice < 0.04:
            entry.cancelled = True
            entry.op.cancel()
        elif dice < 0.1:
            entry.cancelled = True
            with self.sim.paused() if self.sim and dice < 0.07 else nullcontext():
                with (
                    anyio.move_on_after(self.random.random() / 2000),
                    suppress(asyncuda.AsyncudaError),
                ):
                    await entry.op
        elif dice < 0.3:
            with suppress(asyncuda.AsyncudaError):
                await entry.op
        elif dice < 0.6:
            await anyio.sleep(0)

    def replace(self):
        position = self.random.randrange(SLOTS)
        # A run keeps a freed argument live until it ends, and the limit has room for one of those.
        staying = {id(model) for at, (_, model) in enumerate(self.slots) if at != position}
        if len({id(model) for op, model in self.runs if not op.done()} - staying) > 1:
            return
        self.slots[position][0].free()
        self.slots[position] = self.new_array()

    def view(self):
        rows = self.random.choice(
            [np.s_[:], np.s_[:], np.s_[:3], np.s_[3:], np.s_[::2], np.s_[::-2]]
        )
        columns = self.random.choice([np.s_[:], np.s_[:], np.s_[:], np.s_[:2], np.s_[2:]])
        return *self.random.choice(self.slots), (rows, columns)

    def fresh_values(self, shape):
        return (np.arange(np.prod(shape)) + self.random.randrange(9999)).astype("f4").reshape(shape)

    def note(self, *args, **kwargs):
        self.log.append(Entry(*args, **kwargs))

    def upload(self):
        x, model, key = self.view()
        a = self.fresh_values(model[key].shape)
        self.note(self.gpu.upload(a, out=x[key]), [], (model, key), lambda: a)

    async def upload_pinned(self):
        """Leaving the block holds the engine, under whatever the other tasks are doing."""
        a = self.fresh_values((self.columns,))
        try:
            async with self.gpu.pin_in_place(a):
                (x, model), row = self.random.choice(self.slots), self.random.randrange(ROWS)
                self.note(self.gpu.upload(a, out=x[row]), [], (model, row), lambda: a)
        except asyncuda.CudaError:
            assert self.injected

    def stack(self):
        """Ragged and strided samples, whose batch is filled in a step before they are sent."""
        x, model = self.random.choice(self.slots)
        pad, step = self.random.choice([0, 3]), self.random.choice([1, -1])
        batch = np.full(model.shape, pad, "f4")
        with self.gpu.pinned_numpy():
            sizes = [self.random.randint(1, self.columns) for _ in range(ROWS)]
            samples = [self.fresh_values((size,))[::step] for size in sizes]
        for row, sample in zip(batch, samples, strict=True):
            row[: len(sample)] = sample
        self.note(self.gpu.stack(samples, pad=pad, out=x), [], (model, ...), lambda: batch)

    def scatter(self):
        x, model = self.random.choice(self.slots)
        rows = self.random.sample(range(ROWS), 2)
        a = self.fresh_values((2, self.columns))
        self.note(self.gpu.upload(a, out=x, index=(None, rows)), [], (model, rows), lambda: a)

    def download(self):
        x, model, key = self.view()
        self.note(self.gpu.download(x[key]), [(model, key)], None, lambda a: a, is_download=True)

    def wait(self):
        x, model, key = self.view()
        self.note(self.gpu.wait(x[key]), [(model, key)], None, lambda a: a)

    def copy(self):
        (x, source), (y, target) = self.random.sample(self.slots, 2)
        key = self.view()[2]
        self.note(self.gpu.copy(x[key], out=y[key]), [(source, key)], (target, key), lambda a: a)

    def launch(self):
        (x, source), (y, target) = (self.random.choice(self.slots) for _ in range(2))
        is_tight = x.pitch == y.pitch == 4 * self.columns
        key = self.random.choice([..., np.s_[:3]]) if is_tight else self.random.randrange(ROWS)
        op = self.add.launch(x[key], y[key], y[key].size, 1, grid=4, block=64)
        self.note(op, [(source, key), (target, key)], (target, key), lambda a, _: a + 1)

    async def on_host(self, result, expected):
        try:
            return result if isinstance(result, np.ndarray) else await self.gpu.download(result)
        except asyncuda.CudaError:
            assert self.injected
            return expected

    async def replay(self, entry):
        inputs = [model[key] for model, key in entry.reads]
        reads_garbage = any(np.isnan(each).any() for each in inputs)
        value = GARBAGE
        try:
            result = await entry.op
        except asyncuda.DeviceLostError:
            raise
        except asyncuda.AbortedError as error:
            is_unmapped = self.injected and isinstance(error.__cause__, asyncuda.OutOfMemoryError)
            assert reads_garbage or entry.cancelled or is_unmapped, error
        except Raised:
            assert not reads_garbage
        except asyncuda.CudaError as error:
            assert self.injected, error
        else:
            assert not reads_garbage, f"{entry.op} read garbage"
            value = entry.value(*inputs)
            if entry.is_download:
                np.testing.assert_array_equal(await self.on_host(result, value), value)
        if entry.write:
            model, key = entry.write
            model[key] = value


async def check_programs(device, seeds):
    sim = device if isinstance(device, asyncuda.Simulator) else None
    async with asyncuda.open(device, **LIMITS) as gpu:
        add = await gpu.kernel(SOURCE, "add", cpu=add_twin)
        graph = await gpu.capture(lambda x: x, np.zeros(4, np.float32), copies=2)
        echo = await gpu.batcher(
            lambda x: x, np.float32([1, 2]), max_batch=2, lengths=(4, 8), pad=0
        )
        buffers = gpu.statistics(), len(gpu._pool._blocks)
        with gpu.pinned_numpy():  # Its first use adds a callback for good.
            pass
        callbacks = list(gpu._scheduler.on_stop)
        for seed in seeds:
            try:
                with anyio.fail_after(60):
                    await Program(gpu, sim, add, graph, echo, random.Random(seed)).run()
                    await check_pools_are_empty(gpu, sim, *buffers)
                    assert gpu._scheduler.on_stop == callbacks
            except BaseException as error:
                error.add_note(f"In the program of seed {seed}")
                raise


async def check_pools_are_empty(gpu, sim, before, graph_blocks):
    if sim:
        sim._api.call_hooks.clear()
    while gpu._scheduler.ops:
        await anyio.sleep(0.0002)
    if gpu.statistics().device_in_use > before.device_in_use:
        gc.collect()  # Tracebacks hold frames, and they arrays.
    now = gpu.statistics()
    assert (now.device_in_use, now.pinned_in_use, now.ops_in_flight) == (
        before.device_in_use,
        before.pinned_in_use,
        0,
    ), now
    pool, pinned = gpu._pool, gpu._pinned
    assert len(pool._blocks) == graph_blocks
    assert not (pool._draining or pool._wait_queue.waiting or pinned._wait_queue.waiting)
    assert not any(gpu._scheduler.in_flight)
    for failure in gpu._scheduler.errors.unseen():  # Only a fill, which has no operation to await.
        assert isinstance(failure.error(), asyncuda.OutOfMemoryError)


def small_simulator(seed):
    return asyncuda.Simulator(LIMITS["device_limit"], seed=seed)


if __name__ == "__main__":
    first, count, *ordinal = map(int, sys.argv[1:])
    gc.freeze()
    for start in range(first, first + count, 1000):
        seeds = range(start, min(start + 1000, first + count))
        anyio.run(check_programs, ordinal[0] if ordinal else small_simulator(start), seeds)
        print(f"Seeds {first} to {seeds[-1]} agree with the model.", flush=True)
