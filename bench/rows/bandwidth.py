"""Big copies, beside the link."""

from functools import partial
from operator import methodcaller

import numpy as np

import asyncuda

from ..context import Context, GiB, KiB, MiB, noise, size_name
from ..peers import Array
from ..results import Row
from ..timing import OURS, Contestant, race


async def pinned(bench: Context) -> Row:
    row, gpu = Row("256 MiB from and to `gpu.pinned`"), bench.gpu
    a = noise(bench.scaled(256 * MiB))
    host, x = await gpu.pinned(a.shape, a.dtype), gpu.empty_like(a)
    for case, up in (("up", True), ("down", False)):
        host[:] = a if up else 0
        ours = partial(gpu.upload, host, out=x) if up else partial(gpu.download, x, out=host)
        timings = await race({OURS: ours, **bench.bare(up, a.nbytes)}, partial(bench.check, a))
        timings.report_speed(row, case, a.nbytes)
        if bench.link:
            row.at_least(f"{case}, share of the link", timings.share_of_link(), 0.93)
            row.at_most(f"{case}, cores", timings[OURS].cores, 0.5)
    return row


async def upload(bench: Context) -> Row:
    row = Row("An ordinary NumPy array to a new device array")
    for nbytes in (256 * MiB, GiB):
        a = noise(bench.scaled(nbytes))
        contestants: dict[str, Contestant] = {
            OURS: partial(bench.gpu.upload, a),
            **bench.bare(True, a.nbytes),
            **bench.rivals(methodcaller("upload", a)),
        }
        timings, case = await race(contestants, partial(bench.check, a)), size_name(a.nbytes)
        timings.report_speed(row, case, a.nbytes)
        if bench.link:
            row.at_least(f"{case}, share of the link", timings.share_of_link(), 0.80)
        if speedup := timings.speedup():
            row.at_least(f"{case}, times the best peer", speedup, 2)
    return row


async def download(bench: Context) -> Row:
    row = Row("256 MiB into a new NumPy array, and into an existing pageable one")
    a = noise(bench.scaled(256 * MiB))
    x = await bench.gpu.upload(a)
    for case, out, target in (("new array", None, 0.90), ("existing", np.ones_like(a), 0.70)):
        contestants: dict[str, Contestant] = {
            OURS: partial(bench.gpu.download, x, out=out),
            **bench.bare(False, a.nbytes),
            **bench.rivals(methodcaller("download", a, out)),
        }
        timings = await race(contestants, partial(bench.check, a))
        timings.report_speed(row, case, a.nbytes)
        if bench.link:
            row.at_least(f"{case}, share of the link", timings.share_of_link(), target)
    return row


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
        if nbytes >= 256 * MiB:  # Here the way of waiting no longer shows, and each run is long.
            rivals = {
                who: run
                for who, run in rivals.items()
                if "to_thread" in who or "PyTorch pinned" in who
            }
        contestants: dict[str, Contestant] = {OURS: partial(ours, a, gpu.empty_like(a)), **rivals}
        timings = await race(contestants, partial(bench.check, a), rounds=3, budget=0.15)
        timings.report(row, case, "µs", lambda seconds: seconds * 1e6)
        if speedup := timings.speedup("to_thread"):
            row.at_least(f"{case}, times the best to_thread peer", speedup, 1)
        if nbytes >= 16 * MiB and (speedup := timings.speedup()):
            row.at_least(f"{case}, times the best peer", speedup, 0.95)
    return row
