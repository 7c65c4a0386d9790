import itertools
import random
from contextlib import ExitStack

import anyio
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import (
    GiB,
    Kernels,
    KiB,
    MiB,
    assert_same,
    device_in_thread,
    every_loop,
    in_task,
    noise,
    only_simulated,
    until_empty,
)

import asyncuda

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("alone_on_the_gpu")]
U1 = np.uint8
PAGE = 2 * MiB


async def test_free_pages_are_laid_side_by_side_and_live_arrays_stay(device):
    async with asyncuda.open(device, device_limit=20 * PAGE) as gpu:
        arrays = [await gpu.upload(np.full(PAGE, n, U1)) for n in range(16)]
        kept, addresses = arrays[::2], [x.ptr for x in arrays[::2]]
        del arrays
        big = await gpu.upload(noise(10 * PAGE, U1))
        assert gpu.statistics().device_bytes == 18 * PAGE  # Eight reused, and two made.
        assert_same(await gpu.download(big), noise(10 * PAGE, U1))
        assert [x.ptr for x in kept] == addresses
        assert [set(await gpu.download(x)) for x in kept] == [{n} for n in range(0, 16, 2)]


async def test_small_arrays_share_pages_and_trim_gives_idle_ones_back(device):
    async with asyncuda.open(device, device_limit=64 * MiB) as gpu:
        staging = gpu.statistics().pinned_bytes
        small = [gpu.zeros(1000, U1) for _ in range(500)]
        assert gpu.statistics().device_bytes == PAGE
        await gpu.download(gpu.zeros(20 * MiB, U1))
        await gpu.trim()
        assert (gpu.statistics().device_bytes, gpu.statistics().pinned_bytes) == (PAGE, staging)
        assert not (await gpu.download(small[-1])).any()
        if gpu.simulated:
            assert (device._api.memory.used, len(device._api.memory.pinned.sizes)) == (PAGE, 1)


async def test_out_of_memory_gives_the_numbers(device):
    async with asyncuda.open(device, device_limit=8 * MiB) as gpu:
        held = gpu.empty(5 * MiB, U1)
        numbers = "4,194,304 bytes.*5,242,880 are live, 1,048,576 are cached.*8,388,608"
        with pytest.raises(asyncuda.OutOfMemoryError, match=numbers):
            gpu.empty(4 * MiB, U1)
        with pytest.raises(asyncuda.OutOfMemoryError, match="never fit"):
            await gpu.allocate(9 * MiB, U1)
        assert gpu.empty(3 * MiB, U1).ptr == held.ptr + 5 * MiB


async def test_a_dropped_array_is_not_live_but_its_work_is_waited_for(device):
    async with asyncuda.open(device, device_limit=8 * MiB) as gpu:
        kernels, a = await Kernels.load(gpu), noise(MiB)
        y, x = gpu.empty(1000, a.dtype), await gpu.upload(a)
        _, release = await kernels.start_held(x[:1000], y, 0)
        del x
        upload = await in_task(gpu.upload, -a)
        for _ in range(20):
            await (await in_task(gpu.wait))
        assert not upload.done()
        release()
        assert_same(await gpu.download(await upload), -a)
        assert_same(await gpu.download(y), a[:1000])


@only_simulated
@pytest.mark.parametrize("call", ["cuMemCreate", "cuMemUnmap", "cuMemMap", "cuMemSetAccess"])
async def test_a_failed_growth_rolls_back_whole(sim, call):
    async with asyncuda.open(sim, device_limit=20 * PAGE) as gpu:
        arrays = [await gpu.allocate(PAGE, U1) for _ in range(6)]
        del arrays[::2]
        before, countdown = gpu.statistics(), iter([0, 2][call == "cuMemSetAccess" :])
        sim._api.call_hooks.append(lambda name: next(countdown, 0) if name == call else 0)
        doomed = gpu.empty(6 * PAGE, U1)
        for _ in range(2):
            with pytest.raises(asyncuda.OutOfMemoryError, match=call):
                await gpu.upload(noise(6 * PAGE, U1), out=doomed)
        assert gpu.statistics() == before
        assert sim._api.memory.used == before.device_bytes
        x = await gpu.upload(noise(17 * PAGE, U1))
        assert_same(await gpu.download(x), noise(17 * PAGE, U1))


@every_loop
@pytest.mark.parametrize("kind", ["allocate", "pinned"])
async def test_waiters_are_served_in_turn(device, kind):
    async with asyncuda.open(device, device_limit=6 * MiB, pinned_limit=8 * MiB) as gpu:
        take, served = getattr(gpu, kind), []
        hoard = [await take(5 * MiB, U1)]

        async def wait(name, size, scope):
            with scope:
                served.append((name, await take(size, U1)))

        impatient = anyio.CancelScope()
        async with anyio.create_task_group() as tasks:
            for name, size in (("quits", 6 * MiB), ("big", 4 * MiB), ("small", KiB)):
                tasks.start_soon(wait, name, size, impatient if name == "quits" else ExitStack())
                await anyio.wait_all_tasks_blocked()
            impatient.cancel()
            await anyio.wait_all_tasks_blocked()
            assert not served  # The small one would fit, but is behind the big one.
            await anyio.to_thread.run_sync(hoard.clear)
        assert sorted(name for name, _ in served) == ["big", "small"]


async def test_churn_does_not_fragment(device):
    limit = 128 * MiB
    async with asyncuda.open(device, device_limit=limit) as gpu:

        async def churn(seed):
            sizes = random.Random(seed)
            for _ in range(12):
                x = await gpu.allocate(int(2 ** sizes.uniform(10, 24.5)), U1)
                await gpu.upload(np.full(64, seed, U1), out=x[-64:])
                assert set(await gpu.download(x[-64:])) == {seed}
                x.free()

        async with anyio.create_task_group() as tasks:
            for seed in range(32):
                tasks.start_soon(churn, seed)
        await gpu.wait(gpu.zeros(limit * 9 // 10, U1))
        assert gpu.statistics().device_bytes <= limit


async def test_a_device_without_virtual_memory_uses_plain_allocations(device, monkeypatch):
    monkeypatch.setattr("asyncuda._cuda.driver.Driver.has_virtual_memory", lambda *_: False)
    async with asyncuda.open(device, device_limit=16 * MiB) as gpu:
        for size in (100, 5 * MiB, 7 * MiB, 15 * MiB):
            assert_same(await gpu.download(await gpu.upload(noise(size, U1))), noise(size, U1))
            assert gpu.statistics().device_bytes <= 16 * MiB
        await gpu.trim()
        assert gpu.statistics().device_bytes == 0
        await gpu.upload(noise(100))
    if gpu.simulated:
        assert device._api.calls["cuMemAlloc"] == device._api.calls["cuMemFree"] > 0
        assert not device._api.calls["cuMemCreate"]


async def test_pinned_memory_is_not_rounded_up_and_stays_under_its_limit(device):
    async with asyncuda.open(device, pinned_limit=1200 * MiB) as gpu:
        staging = gpu.statistics().pinned_bytes
        await gpu.pinned(GiB + 1, U1)
        assert gpu.statistics().pinned_bytes - staging == GiB + 4 * KiB
    async with asyncuda.open(device, pinned_limit=8 * MiB) as gpu:
        for step in range(1, 201):
            await gpu.pinned(step * 30 * KiB + 1, U1)
            assert gpu.statistics().pinned_bytes <= 8 * MiB


async def test_hoarded_pinned_arrays_cannot_starve_copies(device):
    async with asyncuda.open(device, pinned_limit=8 * MiB) as gpu:
        hoard = [await gpu.pinned(MiB, U1) for _ in range(6)]
        assert gpu.statistics().pinned_bytes == 8 * MiB
        assert_same(await gpu.download(await gpu.upload(noise(5 * MiB))), noise(5 * MiB))
        with pytest.raises(asyncuda.OutOfMemoryError, match="never fit.*8,388,608"):
            await gpu.pinned(7 * MiB, U1)
        view = hoard[0][10:][5:]
        del hoard
        assert gpu.statistics().pinned_in_use == MiB
        del view
        await until_empty(gpu)


class PoolMachine(RuleBasedStateMachine):
    """Arrays keep their values and never overlap, and the books balance."""

    def __init__(self, call, gpu):
        super().__init__()
        self.call, self.gpu = call, gpu
        self.live = []

    @precondition(lambda self: self.live)
    @rule(choice=st.integers(0, 99))
    def drop(self, choice):
        self.call(self.verify, *self.live.pop(choice % len(self.live)))

    @rule()
    def trim(self):
        self.call(self.gpu.trim)

    @invariant()
    def nothing_overlaps(self):
        spans = sorted((self.address(x), x.nbytes) for x, _ in self.live)
        assert all(a + size <= b for (a, size), (b, _) in itertools.pairwise(spans))

    def live_bytes(self):
        return sum(-(-x.nbytes // 256) * 256 for x, _ in self.live)

    def teardown(self):
        while self.live:
            self.call(self.verify, *self.live.pop())
        self.call(until_empty, self.gpu)


SIZES = st.one_of(st.integers(1, 64 * KiB), st.integers(1, 40).map(lambda n: n * 300 * KiB))


class DeviceMachine(PoolMachine):
    LIMIT = 16 * PAGE

    def address(self, x):
        return x.ptr

    @rule(size=SIZES, value=st.integers(0, 255))
    def make(self, size, value):
        self.call(self.make_on_loop, size, value)

    async def make_on_loop(self, size, value):
        try:
            x = self.gpu.empty(size, U1)
        except asyncuda.OutOfMemoryError:
            spans = [(x.ptr // PAGE, (x.ptr + x.nbytes - 1) // PAGE) for x, _ in self.live]
            touched = {page for first, last in spans for page in range(first, last + 1)}
            assert self.LIMIT - len(touched) * PAGE < size
        else:
            self.gpu.upload(np.full(size, value, U1), out=x)
            self.live.append((x, value))

    async def verify(self, x, value):
        assert (await self.gpu.download(x) == value).all()
        self.gpu.upload(np.zeros(x.shape, U1), out=x)  # Still in flight when it is freed.
        x.free()

    @invariant()
    def within_the_limit(self):
        now = self.call(self.gpu.statistics)
        assert self.live_bytes() <= now.device_in_use <= now.device_bytes <= self.LIMIT


class PinnedMachine(PoolMachine):
    LIMIT = 32 * MiB

    def address(self, a):
        return a.ctypes.data

    @rule(size=SIZES, value=st.integers(0, 255), lent=st.booleans())
    def make(self, size, value, lent):
        self.call(self.make_on_loop, size, value, lent)

    async def make_on_loop(self, size, value, lent):
        if lent:
            a = await self.gpu.download(await self.gpu.upload(np.full(size, value, U1)))
        else:
            async with anyio.create_task_group() as tasks:
                got = []
                tasks.start_soon(self.take, size, got)
                await anyio.wait_all_tasks_blocked()
                if self.gpu._pinned._wait_queue.waiting:
                    assert self.live  # It may wait only for memory that someone holds.
                    self.live.clear()
            [a] = got
            a[:] = value
        self.live.append((a, value))

    async def take(self, size, got):
        got.append(await self.gpu.pinned(size, U1))

    async def verify(self, a, value):
        assert (await self.gpu.download(await self.gpu.upload(a)) == value).all()

    @invariant()
    def within_the_limit(self):
        now = self.call(self.gpu.statistics)
        assert now.pinned_in_use <= now.pinned_bytes <= self.LIMIT
        if self.gpu.simulated:
            assert (
                sum(list(self.gpu._resources.backend._api.memory.pinned.sizes.values()))
                <= self.LIMIT
            )


@pytest.mark.parametrize(
    ("machine", "limit"), [(DeviceMachine, "device_limit"), (PinnedMachine, "pinned_limit")]
)
def test_random_use_of_a_pool(device, machine, limit):
    with device_in_thread(device, **{limit: machine.LIMIT}) as (call, gpu):
        options = settings(max_examples=15, stateful_step_count=40)
        run_state_machine_as_test(lambda: machine(call, gpu), settings=options)


@pytest.mark.parametrize(
    ("kind", "limit"), [("allocate", "device_limit"), ("pinned", "pinned_limit")]
)
async def test_a_wait_that_only_a_drop_can_end_is_logged_once(device, caplog, kind, limit):
    async with asyncuda.open(device, device_limit=6 * MiB, pinned_limit=8 * MiB) as gpu:
        take = getattr(gpu, kind)
        hoard = [await take(5 * MiB, U1)]
        assert not caplog.records
        async with anyio.create_task_group() as tasks:
            for _ in range(2):
                tasks.start_soon(take, 4 * MiB, U1)
            await anyio.wait_all_tasks_blocked()
            (record,) = caplog.records
            tasks.cancel_scope.cancel()
        assert record.levelname == "WARNING"
        assert f"{4 * MiB:,} bytes, since live arrays hold {hoard[0].nbytes:,}" in record.message
        assert f"raise {limit}" in record.message
