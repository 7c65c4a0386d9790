"""Lets each example run on a machine with no GPU."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import asyncuda


@asynccontextmanager
async def any_device() -> AsyncIterator[asyncuda.Device]:
    async with AsyncExitStack() as stack:
        try:
            gpu = await stack.enter_async_context(asyncuda.open())
        except asyncuda.NoDeviceError:
            if os.environ.get("ASYNCUDA_DEVICE"):
                raise
            print("There is no usable GPU here, so this runs on the simulator.")
            gpu = await stack.enter_async_context(asyncuda.open("sim"))
        yield gpu
