"""Many tasks that mix every operation with random timeouts. Values must hold, and memory stay flat.

PYTHONPATH=tests python -m support.storm SECONDS
"""

import asyncio
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

import asyncuda
from support import Kernels, MiB, assert_same, fill_on_stream, noise, until_empty

DATA = noise(MiB)


class Task:
    """Each `try_` method does one thing as a user would, and checks the values that it gets."""

    def __init__(self, gpu, kernels, graph, batcher, seed):
        self.gpu, self.kernels, self.graph, self.batcher = gpu, kernels, graph, batcher
        self.dice = random.Random(seed)

    async def run(self, until, counts):
        dice, names = self.dice, [name for name in dir(self) if name.startswith("try_")]
        while time.monotonic() < until:
            name = dice.choice(names)
            counts["started"] += 1
            with suppress(TimeoutError), self.gpu.priority(dice.choice(["high", "normal", "low"])):
                async with asyncio.timeout(10 ** dice.uniform(-4, 1)):
                    await getattr(self, name)()
                    counts[name.removeprefix("try_")] += 1

    def values(self, most_bits=18):
        start = self.dice.randrange(MiB // 2)
        return DATA[start : start + int(2 ** self.dice.uniform(0, most_bits))]

    def table(self, most=120):
        """Rows and columns that may be strided, reversed or transposed."""
        rows, columns = self.dice.randint(1, most), self.dice.randint(1, most)
        start = self.dice.randrange(MiB // 2)
        a = DATA[start : start + 2 * rows * columns].reshape(rows, -1)
        return self.dice.choice([a[:, :columns].copy(), a[:, ::2], a[::-1, :columns], a.T])

    async def try_kernel(self):
        a, value = self.values(), self.dice.randrange(100)
        x = await self.gpu.allocate(a.size, np.float32)
        self.gpu.upload(a, out=x)
        self.kernels.add(x, x, value)
        assert_same(await self.gpu.download(x), a + value)

    async def try_padding(self):
        a, align = self.table(300), self.dice.choice([16, 512])
        x = await self.gpu.upload(a, row_align=align)
        assert_same(await self.gpu.download(await self.gpu.copy(x[::-1])), a[::-1])

    async def try_stack(self):
        samples, pad = (
            [self.table() for _ in range(self.dice.randint(1, 6))],
            self.dice.choice([0, 7]),
        )
        align = self.dice.choice([None, 64])
        batch = await self.gpu.download(await self.gpu.stack(samples, pad=pad, row_align=align))
        for row, a in zip(batch, samples, strict=True):
            gaps = [(0, room - size) for room, size in zip(row.shape, a.shape, strict=True)]
            assert_same(row, np.pad(a, gaps, constant_values=pad))

    async def try_index(self):
        a = self.table()
        rows = self.dice.sample(range(2 * len(a)), len(a))
        x = self.gpu.zeros((2 * len(a), a.shape[1]), np.float32)
        self.gpu.upload(a, out=x, index=(None, rows))
        assert_same(await self.gpu.download(x, index=(rows, None)), a)

    async def try_structure(self):
        source = {"a": self.values(12), "more": [self.table(), "text"]}
        out = {"a": np.empty_like(source["a"]), "more": [np.empty_like(source["more"][0]), None]}
        await self.gpu.download(await self.gpu.upload(source), out=out)
        np.testing.assert_equal(out, source)

    async def try_pinning(self):
        """Seldom, since it holds up the whole device."""
        if self.dice.random() < 0.2:
            a = self.values().copy()
            async with self.gpu.pin_in_place(a):
                assert_same(await self.gpu.download(await self.gpu.upload(a)), a)
        elif self.dice.random() < 0.02:
            await self.gpu.trim()

    async def try_pinned(self):
        a = self.values()
        with self.gpu.pinned_numpy():
            made = a + 1
        out = await self.gpu.pinned(a.shape, a.dtype)
        assert_same(await self.gpu.download(await self.gpu.upload(made), out=out), a + 1)

    async def try_run(self):
        x, byte = await self.gpu.allocate(self.values().size, np.uint8), self.dice.randrange(256)
        await self.gpu.run(fill_on_stream, self.gpu, x, byte)
        assert (await self.gpu.download(x) == byte).all()

    async def try_graph(self):
        start = self.dice.randrange(MiB // 2)
        a = DATA[start : start + 128 : self.dice.choice([1, 2])][:64]
        given = a if self.dice.random() < 0.5 else await self.gpu.upload(a)
        assert_same(await self.gpu.download(await self.graph(given)), a)

    async def try_batcher(self):
        a = self.values(16)
        assert_same(await self.batcher(a), a)

    async def try_prefetch(self):
        items = [self.values(14) for _ in range(3)]
        async with self.gpu.prefetch(items.copy()) as uploaded:
            async for x in uploaded:
                assert_same(await self.gpu.download(x), items.pop(0))


async def storm(device, seconds, tasks):
    async with asyncuda.open(device, device_limit=1024 * MiB, pinned_limit=128 * MiB) as gpu:
        kernels, graph = await Kernels.load(gpu), await gpu.capture(lambda x: x, DATA[:64])
        batcher = await gpu.batcher(
            lambda x: x, DATA[:9], max_batch=4, lengths=(64, 1 << 16), pad=0
        )
        until, counts, resident = time.monotonic() + seconds, Counter(), []
        running = asyncio.gather(
            *(Task(gpu, kernels, graph, batcher, seed).run(until, counts) for seed in range(tasks))
        )
        for _ in range(8):
            await asyncio.wait([running], timeout=seconds / 8)
            now = gpu.statistics()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            held = now.pinned_bytes + gpu.simulated * now.device_bytes
            resident.append((pages * 4096 - held) >> 20)
            print(dict(counts), f"{resident[-1]} MiB resident", flush=True)
        await running
        graph.free()
        await batcher.aclose()
        await until_empty(gpu, kernels.pinned_bytes)
    started = counts.pop("started")
    assert started > counts.total() > 0
    return resident


if __name__ == "__main__":
    sizes = asyncio.run(storm(None, float(sys.argv[1]), 100))
    assert sizes[-1] <= max(sizes[:4]) + 32, sizes
