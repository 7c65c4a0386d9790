"""The bare link: single driver calls on pinned memory."""

import copy
import ctypes
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

import asyncuda

_NON_BLOCKING = 1
_GATHER_GRID = 32, 1, 1, 1024, 1, 1, 0  # More blocks do not make it faster.


class Link:
    def __init__(self, ordinal: int, largest: int) -> None:
        self.call("cuCtxSetCurrent", self.call("cuDevicePrimaryCtxRetain", ordinal))
        self.streams = [
            self.call("cuStreamCreateWithPriority", _NON_BLOCKING, priority) for priority in (0, -5)
        ]
        attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self.multiprocessors = int(self.call("cuDeviceGetAttribute", attribute, ordinal))
        self.host = int(self.call("cuMemHostAlloc", largest, 0))
        self.device = int(self.call("cuMemAlloc", largest))

    @staticmethod
    def call(name: str, *args: object) -> Any:
        status, *outputs = getattr(driver, name)(*args)
        if status:
            raise RuntimeError(f"{name} failed with {status!r}")
        return outputs[0] if outputs else None

    def between(self, host: NDArray[Any], device: int) -> "Link":
        """The same link, on these buffers: its speed depends on where in the host they lie."""
        other = copy.copy(self)
        other.host, other.device = host.ctypes.data, device
        return other

    def start(self, up: bool, nbytes: int, stream: int = 0) -> None:
        host, device = self.host, self.device
        if up:
            self.call("cuMemcpyHtoDAsync", device, host, nbytes, self.streams[stream])
        else:
            self.call("cuMemcpyDtoHAsync", host, device, nbytes, self.streams[stream])

    def is_busy(self) -> bool:
        return bool(driver.cuStreamQuery(self.streams[0])[0])

    def finish(self, stream: int = 0) -> None:
        self.call("cuStreamSynchronize", self.streams[stream])

    async def copy(self, up: bool, nbytes: int) -> None:
        self.start(up, nbytes)
        self.finish()

    async def copy_2d(self, up: bool, rows: int, width: int, pitch: int) -> None:
        request, kinds = driver.CUDA_MEMCPY2D(), driver.CUmemorytype
        request.WidthInBytes, request.Height = width, rows
        host, device = ("src", "dst") if up else ("dst", "src")
        for name, value in {
            f"{host}MemoryType": kinds.CU_MEMORYTYPE_HOST,
            f"{host}Host": self.host,
            f"{host}Pitch": width,
            f"{device}MemoryType": kinds.CU_MEMORYTYPE_DEVICE,
            f"{device}Device": self.device,
            f"{device}Pitch": pitch,
        }.items():
            setattr(request, name, value)
        self.call("cuMemcpy2DAsync", request, self.streams[0])
        self.finish()

    async def both_ways(self, nbytes: int, times: int) -> None:
        for _ in range(times):
            self.call("cuMemcpyHtoDAsync", self.device, self.host, nbytes, self.streams[0])
            self.call(
                "cuMemcpyDtoHAsync",
                self.host + nbytes,
                self.device + nbytes,
                nbytes,
                self.streams[1],
            )
        self.finish(0)
        self.finish(1)

    def launch(self, kernel: asyncuda.Kernel, *arguments: int, stream: int = 0) -> None:
        """For the peers that read mapped memory. Each argument has 64 bits."""
        values = arguments, (ctypes.c_int64,) * len(arguments)
        self.call(
            "cuLaunchKernel",
            kernel._function.handle,
            *_GATHER_GRID,
            self.streams[stream],
            values,
            0,
        )

    def read(self, address: int, nbytes: int) -> NDArray[np.uint8]:
        out = np.empty(nbytes, np.uint8)
        self.call("cuMemcpyDtoH", out.ctypes.data, address, nbytes)
        return out
