"""Arrays that are permuted, reversed or stepped."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import asyncuda

from ..context import Context, MiB, noise
from ..experts import Ring
from ..peers import Array
from ..results import Row
from ..timing import OURS, Contestant, race

_USUAL = "PyTorch, blocking"
_UP, _DOWN = 20, 10  # Random layouts.


async def relayout(bench: Context) -> Row:
    row, gpu = Row("About 256 MiB whose order differs between the two sides"), bench.gpu
    side = 256 if gpu.simulated else 8192
    data = noise(4 * side * side)
    image = 3 * 256 * 256
    pixels = data.view(np.uint8)[: data.nbytes // image * image].reshape(-1, 256, 256, 3)
    square = data.reshape(side, side)
    await _up(bench, row, "Fortran order, up", square, lambda a: a.T, lambda t: t.T)
    await _up(
        bench,
        row,
        "NHWC to NCHW, up",
        pixels,
        lambda a: a.transpose(0, 3, 1, 2),
        lambda t: t.permute(0, 3, 1, 2),
    )
    await _up(bench, row, "BGR to RGB, up", pixels, lambda a: a[..., ::-1], lambda t: t.flip(-1))
    if bench.torch:
        await _transposed_tensor(bench, row, square)
    return row


async def _up(
    bench: Context,
    row: Row,
    case: str,
    dense: Array,
    view: Callable[[Array], Array],
    on_device: Callable[[Any], Any],
) -> None:
    a = view(dense)
    contestants: dict[str, Contestant] = {
        OURS: partial(bench.gpu.upload, a),
        **bench.bare(True, a.nbytes),
    }
    if not bench.torch:
        timings = await race(contestants, partial(bench.check_all, a))
        return timings.report_speed(row, case, a.nbytes)
    torch, ring = bench.torch.torch, Ring(bench.torch.torch)

    async def permuted(send: Callable[[Array], Any]) -> Any:
        return bench.finished(on_device(send(dense)).contiguous())

    contestants["PyTorch, on the device"] = usual = partial(
        permuted, lambda a: torch.from_numpy(a).cuda()
    )
    contestants["PyTorch, pinned ring, on the device"] = partial(permuted, ring.upload)
    timings = await race(contestants, partial(_check_on_device, await usual()), rounds=7)
    timings.report_speed(row, case, a.nbytes)
    row.at_least(f"{case}, share of the link", timings.share_of_link(), 0.7)


async def _check_on_device(expected: Any, who: str, result: Any) -> None:
    """NumPy would take seconds to compare these layouts."""
    if result is not None and not expected.equal(asyncuda.to_torch(result).cuda()):
        raise AssertionError(f"{who} delivered the wrong bytes")


async def _transposed_tensor(bench: Context, row: Row, a: Array) -> None:
    assert bench.torch
    torch, gpu = bench.torch.torch, bench.gpu
    t, pinned = torch.from_numpy(a).cuda().T, torch.empty(a.shape, pin_memory=True)

    async def on_device() -> Any:
        return bench.finished(t.contiguous())

    async def usual() -> Any:
        return t.contiguous().cpu()

    async def into_pinned() -> Any:
        return pinned.copy_(t.contiguous())

    case = "a transposed tensor, down"
    contestants: dict[str, Contestant] = {
        OURS: partial(gpu.download, t),
        **bench.bare(False, a.nbytes),
        _USUAL: usual,
        "PyTorch, into pinned": into_pinned,
    }
    for _ in range(5):  # Results come from pinned memory only after a few have been dropped.
        await gpu.download(t)
    timings = await race(contestants, partial(_check_on_device, t), rounds=7)
    timings.report_speed(row, case, a.nbytes)
    row.at_least(f"{case}, share of the link", timings.share_of_link(), 0.8)

    case = "a transposed tensor, on the device"
    contestants = {OURS: partial(gpu.copy, t), "PyTorch, contiguous()": on_device}
    timings = await race(contestants, partial(_check_on_device, t), rounds=7)
    timings.report_speed(row, case, a.nbytes)
    row.at_least(f"{case}, times PyTorch", timings.speedup() or 0, 0.5)


def _random_layout(
    choose: random.Random, nbytes: int, steps: list[int]
) -> tuple[str, tuple[int, ...], tuple[slice, ...], list[int]]:
    """A dtype, a shape to slice, the slices, and the order of the axes."""
    dtype, ndim = choose.choice(["u1", "i2", "i4", "i8"]), choose.randint(2, 5)
    items = nbytes // np.dtype(dtype).itemsize
    counts: list[int] = []
    for left in range(ndim, 1, -1):
        most = (items / math.prod(counts)) ** (1.5 / left)
        counts.append(max(2, round(most ** choose.random())))
    counts.append(max(2, items // math.prod(counts)))
    choose.shuffle(counts)
    taken = [choose.choice(steps) for _ in counts]
    while math.prod(map(abs, taken)) > 4:
        taken[choose.randrange(ndim)] = 1
    shape = tuple(count * abs(step) for count, step in zip(counts, taken, strict=True))
    return (
        dtype,
        shape,
        tuple(slice(None, None, step) for step in taken),
        choose.sample(range(ndim), ndim),
    )


async def shuffled(bench: Context) -> Row:
    if not bench.torch:
        return Row("Random layouts: left out, since it needs PyTorch and a GPU")
    row = Row(f"Random permuted, stepped and reversed views of 64 MiB: {_UP} up and {_DOWN} down")
    torch, gpu, choose = bench.torch.torch, bench.gpu, random.Random(0)
    data = noise(320 * MiB).view(np.uint8)
    on_device = torch.from_numpy(data).cuda()

    async def usual_up(a: Array) -> Any:
        """PyTorch refuses negative strides."""
        host = torch.from_numpy(np.ascontiguousarray(a) if min(a.strides) < 0 else a)
        return bench.finished(host.cuda().contiguous())

    async def usual_down(t: Any) -> Any:
        return t.contiguous().cpu()

    for up, count in ((True, _UP), (False, _DOWN)):
        races = []
        for _ in range(count):
            dtype, shape, key, order = _random_layout(choose, 64 * MiB, [1, 1, 2, *[-1] * up])
            a = data.view(dtype)[: math.prod(shape)].reshape(shape)[key].transpose(order)
            t = on_device.view(getattr(torch, a.dtype.name))[: math.prod(shape)].view(shape)
            reversed_axes = [axis for axis, each in enumerate(key) if each.step < 0]
            t = t.flip(reversed_axes)[
                tuple(slice(None, None, abs(each.step)) for each in key)
            ].permute(order)
            contestants: dict[str, Contestant] = {
                OURS: partial(gpu.upload, a) if up else partial(gpu.download, t),
                _USUAL: partial(usual_up, a) if up else partial(usual_down, t),
            }
            timings = await race(
                contestants, partial(_check_on_device, t), rounds=3, budget=0.05, burst=0
            )
            races.append(
                (
                    timings.speedup() or 0,
                    a.nbytes,
                    f"{a.dtype} {a.shape}, strides {a.strides}",
                    timings,
                )
            )
        races.sort(key=lambda each: each[0])
        way = "up" if up else "down"
        for name, (_, nbytes, layout, timings) in (
            ("worst", races[0]),
            ("median", races[count // 2]),
        ):
            timings.report_speed(row, f"{way}, {name}: {layout}", nbytes)
        row.at_least(f"{way}, worst: {races[0][2]}, times PyTorch", races[0][0], 1)
    return row
