"""Many blocks, rows or samples as one operation."""

import statistics
import time
from functools import partial
from typing import Any

import numpy as np

from ..context import MAPPED, Context, KiB, MiB, noise
from ..peers import Array
from ..results import Row
from ..timing import OURS, Contestant, race

_LAYER = 16 * MiB
_TIMES_THE_KERNEL = {512: 0.5, 4 * KiB: 0.9, 16 * KiB: 0.9, 64 * KiB: 0.9}


async def scatter(bench: Context) -> Row:
    row = Row("16 MiB of random blocks of each of 32 device arrays, to pinned memory and back")
    gpu, layers = bench.gpu, bench.scaled(32)
    layer_bytes = 128 * KiB if gpu.simulated else _LAYER
    data = noise(layers * 2 * layer_bytes).reshape(layers, -1)
    hosts = [await gpu.pinned(layer_bytes // 4, np.float32) for _ in range(layers)]
    for block in _TIMES_THE_KERNEL:
        shape = (-1, block // 4)
        await _blocks(
            bench, row, data.reshape(layers, *shape), [each.reshape(shape) for each in hosts]
        )
    await _rows_on_the_device(bench, row)
    return row


async def _blocks(bench: Context, row: Row, data: Array, hosts: list[Array]) -> None:
    gpu, link, random = bench.gpu, bench.link, np.random.default_rng(0)
    cache, count, block = await gpu.upload(list(data)), len(hosts[0]), hosts[0][0].nbytes
    on_device, on_host = random.permutation(2 * count)[:count], random.permutation(count)
    nbytes, loop_seconds = len(hosts) * hosts[0].nbytes, list[float]()
    staged = await gpu.pinned((2, count), np.int64)
    positions = await gpu.upload(staged)

    async def ours(up: bool) -> bool:
        start = time.perf_counter()
        if up:
            op = gpu.upload(hosts, out=cache, index=(on_host, on_device))
        else:
            op = gpu.download(cache, out=hosts, index=(on_device, on_host))
        loop_seconds.append(time.perf_counter() - start)
        await op
        return up

    async def by_kernel(up: bool) -> bool:
        assert link
        staged[:] = (on_device, on_host) if up else (on_host, on_device)
        link.between(staged, positions.ptr).start(True, staged.nbytes)
        sizes = count * block // 16, (block // 16).bit_length() - 1
        for x, host in zip(cache, hosts, strict=True):
            sides = (x.ptr, host.ctypes.data) if up else (host.ctypes.data, x.ptr)
            link.launch(bench.gather, *sides, positions.ptr, positions.ptr + 8 * count, *sizes)
        link.finish()
        return up

    async def check(who: str, up: bool | None) -> None:
        """It also wipes what arrived, so that the next contestant has to deliver it again."""
        if up:
            await bench.check(
                data[-1, on_device], OURS, await gpu.download(cache[-1], index=(on_device, None))
            )
            await gpu.upload(np.zeros_like(data[-1]), out=cache[-1])
        elif up is not None:
            await bench.check(data[-1, on_device], OURS, hosts[-1][on_host])
            hosts[-1][:] = 0

    for up in (False, True):
        contestants: dict[str, Contestant] = {OURS: partial(ours, up), **bench.bare(up, nbytes)}
        if link:
            contestants[MAPPED] = partial(by_kernel, up)
        loop_seconds.clear()
        timings = await race(contestants, check, rounds=5)
        case = f"{block:,} B {'up' if up else 'down'}"
        timings.report_speed(row, case, nbytes)
        row.at_most(f"{case}, ms of the loop", statistics.median(loop_seconds) * 1e3, 5)
        if speedup := timings.speedup():
            row.at_least(f"{case}, times the kernel", speedup, _TIMES_THE_KERNEL[block])


async def _rows_on_the_device(bench: Context, row: Row) -> None:
    case, count = "200,000 rows of 64 B, on the device", bench.scaled(200_000)
    a = noise(5 * count * 64).reshape(-1, 16)
    x, rows = await bench.gpu.upload(a), np.random.default_rng(0).integers(0, len(a), count)
    contestants: dict[str, Contestant] = {OURS: partial(bench.gpu.copy, x, index=(rows, None))}
    if bench.torch:
        torch = bench.torch.torch
        table = torch.from_numpy(a).cuda()

        async def selected() -> Any:
            return bench.finished(table.index_select(0, torch.from_numpy(rows).cuda()))

        contestants["PyTorch, index_select"] = selected
    timings = await race(contestants, partial(bench.check_all, a[rows]))
    timings.report(row, case, "µs", lambda seconds: seconds * 1e6)
    if speedup := timings.speedup():
        row.at_most(f"{case}, time over PyTorch's", 1 / speedup, 3)


async def stack(bench: Context) -> Row:
    row = Row("Separate samples to one device batch")
    await _images(bench, row)
    await _tokens(bench, row)
    return row


async def _images(bench: Context, row: Row) -> None:
    case, shape = "256 images of 600 kB", (bench.scaled(256), 3, 224, 224)
    expected = noise(4 * int(np.prod(shape))).reshape(shape)
    images = [image.copy() for image in expected]
    contestants: dict[str, Contestant] = {
        OURS: partial(bench.gpu.stack, images),
        **bench.bare(True, expected.nbytes),
    }
    if bench.torch:
        torch = bench.torch.torch
        tensors, staged = list(map(torch.from_numpy, images)), torch.empty(shape, pin_memory=True)

        async def usual() -> Any:
            return torch.from_numpy(np.stack(images)).cuda()

        async def into_pinned() -> Any:
            return bench.finished(torch.stack(tensors, out=staged).to("cuda", non_blocking=True))

        contestants |= {"PyTorch, np.stack": usual, "PyTorch, stack into pinned": into_pinned}
    timings = await race(contestants, partial(bench.check_all, expected))
    timings.report_speed(row, case, expected.nbytes)
    if bench.link:
        row.at_least(f"{case}, share of the link", timings.share_of_link(), 0.7)


async def _tokens(bench: Context, row: Row) -> None:
    case, random = "512 ragged rows of up to 512 tokens", np.random.default_rng(0)
    rows = [random.integers(1, 30_000, length) for length in (512, *random.integers(1, 513, 511))]
    expected = np.stack([np.pad(each, (0, 512 - len(each))) for each in rows])
    contestants: dict[str, Contestant] = {OURS: partial(bench.gpu.stack, rows, pad=0)}
    if bench.torch:
        torch = bench.torch.torch
        tensors = list(map(torch.from_numpy, rows))

        async def padded() -> Any:
            return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True).cuda()

        contestants[f"{OURS}, from tensors"] = partial(bench.gpu.stack, tensors, pad=0)
        contestants["PyTorch, pad_sequence"] = padded
    timings = await race(contestants, partial(bench.check_all, expected))
    timings.report(row, case, "µs", lambda seconds: seconds * 1e6)
    if speedup := timings.speedup():
        row.at_least(f"{case}, times PyTorch", speedup, 1)
