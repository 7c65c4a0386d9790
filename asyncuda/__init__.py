"""Await GPU copies and kernel launches, without blocking the loop and without races."""

from ._arrays.array import DeviceArray
from ._blocking.device import BlockingDevice
from ._blocking.open import open_blocking
from ._cuda.driver import devices
from ._device.device import Device
from ._device.open import open
from ._errors import (
    AbortedError,
    AsyncudaError,
    BufferOverflowError,
    ClosedError,
    CompileError,
    CudaError,
    DeviceLostError,
    NoDeviceError,
    OutOfMemoryError,
    QueueFullError,
)
from ._interop.pytorch import to_torch
from ._kernels.kernel import Kernel
from ._models.graph import Graph
from ._scheduler.op import Op
from ._serving.batcher import Batcher
from ._sim import Simulator
from ._structures.kinds import register_structure
from ._turns.stream import current_stream

__version__ = "0.1.0"

__all__ = [
    "AbortedError",
    "AsyncudaError",
    "Batcher",
    "BlockingDevice",
    "BufferOverflowError",
    "ClosedError",
    "CompileError",
    "CudaError",
    "Device",
    "DeviceArray",
    "DeviceLostError",
    "Graph",
    "Kernel",
    "NoDeviceError",
    "Op",
    "OutOfMemoryError",
    "QueueFullError",
    "Simulator",
    "current_stream",
    "devices",
    "open",
    "open_blocking",
    "register_structure",
    "to_torch",
]
