"""`open_blocking`."""

import atexit
import logging
import os
import sys
from contextlib import suppress
from functools import partial
from typing import Literal

from .._device.close import Closer
from .._device.open import Opening, open
from .._errors import ClosedError
from .._loop.shared import PrivateLoop
from .._sim import Simulator
from .callbacks import Callbacks
from .device import BlockingDevice
from .waiting import run_on_loop

_unclosed: dict[PrivateLoop, tuple[Closer, Callbacks]] = {}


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
    _unclosed[loop] = device._closer, gpu._futures.callbacks
    device._scheduler.wakeups.on_close += loop.stop, partial(_unclosed.pop, loop, None)
    return gpu


@atexit.register
def _finish_queued_work() -> None:
    """As an executor does. This runs before the engines are stopped, being registered later."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        return
    for loop, (closer, callbacks) in list(_unclosed.items()):
        try:
            with suppress(ClosedError):
                run_on_loop(loop, "exit", partial(closer.close, None), is_cleanup=True)
        except Exception:
            logging.getLogger("asyncuda").exception("A device that was never closed failed.")
        loop.join(None)
        callbacks.join(None)


os.register_at_fork(after_in_child=_unclosed.clear)
