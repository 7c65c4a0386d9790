"""Big copies, beside the link."""

from collections.abc import Awaitable, Callable
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

import asyncuda

from ..context import Context, GiB, KiB, MiB, noise, size_name
from ..experts import RING, Ring
from ..peers import Array
from ..results import Row
from ..timing import LINK, OURS, Contestant, blocking, race


async def pinned(bench: Context) -> Row:
    row, gpu = Row("256 MiB from and to `gpu.pinned`, and an array under `pin_in_place`"), bench.gpu
    a = noise(bench.scaled(256 * MiB))
    x = gpu.empty_like(a)

    async def measure(case: str, up: bool, host: Array) -> None:
        host[:] = a if up else 0
        ours = partial(gpu.upload, host, out=x) if up else partial(gpu.download, x, out=host)
        contestants: dict[str, Contestant] = {OURS: ours}
        if bench.link:
            contestants[LINK] = partial(bench.link.between(host, x.ptr).copy, up, a.nbytes)
        timings = await race(contestants, partial(bench.check, a))
        timings.report_speed(row, case, a.nbytes)
        if bench.link:
            row.at_least(f"{case}, share of the link", timings.share_of_link(), 0.93)
            row.at_most(f"{case}, cores", timings[OURS].cores, 0.5)

    host, own = await gpu.pinned(a.shape, a.dtype), a.copy()
    await measure("up", True, host)
    await measure("down", False, host)
    async with gpu.pin_in_place(own):
        await measure("up, in place", True, own)
        await measure("down, in place", False, own)
    return row


async def upload(bench: Context) -> Row:
    row = Row("Ordinary NumPy arrays to new device arrays")
    a = noise(bench.scaled(GiB))
    contestants: dict[str, Contestant] = {
        OURS: partial(bench.gpu.upload, a),
        **bench.bare(True, a.nbytes),
        # A thread would bring a second OpenMP team, which slows the ring. `busy` has those peers.
        **{
            who: run
            for who, run in bench.rivals(methodcaller("upload", a)).items()
            if "thread" not in who
        },
    }
    if bench.torch:
        ring = blocking(Ring(bench.torch.torch).upload)
        contestants[RING] = partial(ring, a)
    timings = await race(contestants, partial(bench.check, a))
    timings.report_speed(row, "1 GiB", a.nbytes)
    if bench.link:
        row.at_least("1 GiB, share of the link", timings.share_of_link(), 0.9)
    if plain := timings.get("PyTorch, blocking"):
        cpu = timings[OURS].cpu_seconds / plain.cpu_seconds
        row.at_most("1 GiB, CPU time over plain PyTorch's", cpu, 1.3)
    if bench.cores <= 4 and (speedup := timings.speedup(RING)):
        row.at_least("1 GiB, on four cores, times the ring", speedup, 1.5)

    pieces, case = np.split(a, 32), "32 arrays of 32 MiB, each awaited"

    async def one_by_one(send: Callable[[Array], Awaitable[Any]]) -> Any:
        for piece in pieces:
            result = await send(piece)
        return result

    contestants = {OURS: partial(one_by_one, bench.gpu.upload)}
    if link := bench.link:
        contestants[LINK] = partial(one_by_one, lambda piece: link.copy(True, piece.nbytes))
    if bench.torch:
        contestants[RING] = partial(one_by_one, ring)
    timings = await race(contestants, partial(bench.check, pieces[-1]))
    timings.report_speed(row, case, a.nbytes)
    if bench.link:
        row.at_least(f"{case}, share of the link", timings.share_of_link(), 0.8)
    return row


async def download(bench: Context) -> Row:
    row, gpu = Row("To NumPy arrays"), bench.gpu
    whole = noise(bench.scaled(GiB))
    on_device, existing, quarter = await gpu.upload(whole), np.ones_like(whole), whole.size // 4
    for case, size, out, target in (
        ("256 MiB, new and then dropped", quarter, None, 0.90),
        ("256 MiB, existing", quarter, existing[:quarter], 0.85),
        ("1 GiB, existing", whole.size, existing, 0.85),
    ):
        a = whole[:size]
        contestants: dict[str, Contestant] = {
            OURS: partial(gpu.download, on_device[:size], out=out),
            **bench.bare(False, a.nbytes),
            **bench.rivals(methodcaller("download", a, out)),
        }
        await _let_the_pool_grow(contestants[OURS])
        timings = await race(contestants, partial(bench.check, a), budget=0.15)
        timings.report_speed(row, case, a.nbytes)
        if bench.link:
            row.at_least(f"{case}, share of the link", timings.share_of_link(), target)
            row.at_most(f"{case}, cores", timings[OURS].cores, 10)
    await _kept_downloads(bench, row, whole[: 2 * quarter])
    return row


async def _kept_downloads(bench: Context, row: Row, a: Array) -> None:
    """On a new device, whose pinned pool is still empty."""
    case, pageable, kept = "512 MiB, all kept", f"{OURS}, out=np.empty(...)", list[Array]()
    async with bench.open_another() as gpu:
        x = await gpu.upload(a)

        async def keep(into_new: bool) -> Array:
            kept.append(await gpu.download(x, out=np.empty_like(a) if into_new else None))
            return kept[-1]

        contestants: dict[str, Contestant] = {
            OURS: partial(keep, False),
            pageable: partial(keep, True),
        }
        timings = await race(contestants, partial(bench.check, a), rounds=5, budget=2, burst=0)
    timings.report(row, case, "ms", lambda seconds: seconds * 1e3)
    row.at_most(
        f"{case}, time over that into a new pageable array",
        timings[OURS].seconds / timings[pageable].seconds,
        1,
    )


async def _let_the_pool_grow(download: Contestant) -> None:
    """Results come from pinned memory only after a few have been dropped."""
    for _ in range(5):
        await download()


async def sweep(bench: Context) -> Row:
    row, gpu = Row("NumPy to the device and back to a new NumPy array"), bench.gpu
    data = noise(bench.scaled(GiB))

    async def ours(a: Array, x: asyncuda.DeviceArray) -> Array:
        gpu.upload(a, out=x)
        return await gpu.download(x)

    for nbytes in (4 * KiB << 2 * step for step in range(10)):
        if nbytes > data.nbytes:
            break
        a, case = data[: nbytes // 4], size_name(nbytes)
        rivals = bench.rivals(methodcaller("trip", a, kernel=False))
        if nbytes >= 256 * MiB:  # Only this peer comes close here, and each run is long.
            rivals = {who: run for who, run in rivals.items() if "PyTorch pinned" in who}
        contestants: dict[str, Contestant] = {OURS: partial(ours, a, gpu.empty_like(a)), **rivals}
        await _let_the_pool_grow(contestants[OURS])
        timings = await race(contestants, partial(bench.check, a), rounds=3, budget=0.15)
        timings.report(row, case, "µs", lambda seconds: seconds * 1e6)
        if speedup := timings.speedup("to_thread"):
            row.at_least(f"{case}, times the best to_thread peer", speedup, 1)
        if nbytes >= 16 * MiB and (speedup := timings.speedup()):
            row.at_least(f"{case}, times the best peer", speedup, 0.95)
    return row
