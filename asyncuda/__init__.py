"""Await GPU copies and kernel launches, without blocking the loop and without races."""

from ._array import DeviceArray
from ._device import Device
from ._driver import devices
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
)
from ._kernels.kernel import Kernel
from ._op import Op
from ._open import open
from ._sim import Simulator
from ._structures.kinds import register_structure

__all__ = [
    "AbortedError",
    "AsyncudaError",
    "BufferOverflowError",
    "ClosedError",
    "CompileError",
    "CudaError",
    "Device",
    "DeviceArray",
    "DeviceLostError",
    "Kernel",
    "NoDeviceError",
    "Op",
    "OutOfMemoryError",
    "Simulator",
    "devices",
    "open",
    "register_structure",
]
