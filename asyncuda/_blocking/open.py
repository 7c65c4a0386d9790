"""`open_blocking`."""

from functools import partial
from typing import Literal

from .._device.open import Opening, open
from .._loop.shared import PrivateLoop
from .._sim import Simulator
from .device import BlockingDevice
from .waiting import run_on_loop


def open_blocking(
    device: int | Simulator | Literal["sim"] | None = None,
    *,
    pinned_limit: int | None = None,
    device_limit: int | None = None,
    copy_threads: int | None = None,
    run_threads: int = 1,
) -> BlockingDevice:
    """Open a GPU for plain threads. Use it in `with`, or call `gpu.close()` later.

    The arguments are those of `open`. It needs no event loop, and is not disturbed by one.
    """
    opening = open(
        device,
        pinned_limit=pinned_limit,
        device_limit=device_limit,
        copy_threads=copy_threads,
        run_threads=run_threads,
    )
    loop = PrivateLoop()
    try:
        return run_on_loop(loop, "asyncuda.open_blocking()", partial(_open_on, loop, opening))
    except BaseException:
        loop.stop()
        loop.join(None)
        raise


async def _open_on(loop: PrivateLoop, opening: Opening) -> BlockingDevice:
    device = await opening._open(loop)
    gpu = BlockingDevice(device, loop)
    device._scheduler.wakeups.on_close.append(loop.stop)
    return gpu
