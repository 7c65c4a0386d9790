"""Who gets the link next. Work is queued while the device is held still, then let go at once."""

import numpy as np
import pytest
from support import KiB, MiB, in_task, only_simulated

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def _small_chunks(retune):
    """So that a few MiB are many chunks."""
    retune(lone_chunk_bytes=64 * KiB, shared_chunk_bytes=64 * KiB)


class Race:
    """Copies that start together, and the order in which they end."""

    def __init__(self, gpu, up=True):
        self.gpu, self.up = gpu, up
        self.order, self.ops = [], []

    async def prepare(self, size):
        return await self.gpu.pinned(size, np.uint8), await self.gpu.allocate(size, np.uint8)

    def start(self, name, priority, host, x):
        with self.gpu.priority(priority):
            op = self.gpu.upload(host, out=x) if self.up else self.gpu.download(x, out=host)
        op.hooks = op.hooks._replace(on_done=lambda _: self.order.append(name))
        self.ops.append(op)

    async def run(self, *entries):
        """Each entry is a task's copies, as (name, priority, size)."""
        tasks = [[(*copy[:2], *await self.prepare(copy[2])) for copy in each] for each in entries]
        with self.gpu._resources.exclusive():
            for copies in tasks:
                await in_task(lambda copies: [self.start(*copy) for copy in copies], copies)
        for op in self.ops:
            await op
        return self.order


@pytest.mark.parametrize("up", [True, False])
async def test_higher_priorities_go_first(gpu, up):
    entries = [[(level, level, 2 * MiB)] for level in ("low", "normal", "high")]
    assert await Race(gpu, up).run(*entries) == ["high", "normal", "low"]


@pytest.mark.parametrize("up", [True, False])
async def test_a_small_copy_does_not_wait_for_the_whole_of_a_big_one(gpu, up):
    entries = [
        [("big", "normal", 8 * MiB)],
        [("half", "normal", 4 * MiB)],
        [("small", "normal", 8)],
    ]
    assert await Race(gpu, up).run(*entries) == ["small", "half", "big"]


@pytest.mark.parametrize("up", [True, False])
async def test_like_copies_end_one_by_one_and_not_all_together(gpu, up):
    """The rival is shorter, so it would end first if the first had only its own turns."""
    sizes = {"first": 8 * MiB, "second": 8 * MiB, "rival": 6 * MiB}
    entries = [[(name, "normal", size)] for name, size in sizes.items()]
    assert await Race(gpu, up).run(*entries) == ["first", "rival", "second"]


async def test_low_priority_is_not_starved(gpu):
    order = await Race(gpu).run([("flood", "high", 16 * MiB)], [("low", "low", 256 * KiB)])
    assert order == ["low", "flood"]


async def test_what_an_urgent_operation_follows_inherits_its_priority(gpu):
    order = await Race(gpu).run(
        [("rival", "normal", 2 * MiB)], [("needed", "low", 4 * MiB), ("urgent", "high", 64 * KiB)]
    )
    assert order == ["needed", "urgent", "rival"]


async def test_priority_is_inherited_across_tasks(gpu):
    race = Race(gpu)
    rival, (host, x) = await race.prepare(2 * MiB), await race.prepare(4 * MiB)
    with gpu._resources.exclusive():
        await in_task(race.start, "rival", "normal", *rival)
        await in_task(race.start, "needed", "low", host, x)
        with gpu.priority("high"):
            await in_task(gpu.download, x[:8])  # A child task inherits the block's priority.
    for op in race.ops:
        await op
    assert race.order == ["needed", "rival"]


@only_simulated
async def test_kernels_get_the_matching_stream_priority(gpu, sim, kernels):
    x, priorities = gpu.zeros(8, np.float32), []
    for level in ("high", "normal", "low"):
        with gpu.priority(level):
            async with kernels.held(x, x, 1):
                streams = sim._api.streams.streams.values()
                priorities += [stream.priority for stream in streams if stream.running]
        await gpu.wait()
    assert priorities == [-2, -1, 0]


async def test_a_bad_priority_lists_the_good_ones(gpu):
    with pytest.raises(ValueError, match="\"low\", not 'urgent'"), gpu.priority("urgent"):
        pass
