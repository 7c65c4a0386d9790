"""The bare link: single driver calls on memory that the driver pinned itself."""

from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

_NON_BLOCKING = 1


class Link:
    def __init__(self, ordinal: int, largest: int) -> None:
        self.call("cuCtxSetCurrent", self.call("cuDevicePrimaryCtxRetain", ordinal))
        self.streams = [self.call("cuStreamCreate", _NON_BLOCKING) for _ in range(2)]
        self.host = int(self.call("cuMemHostAlloc", largest, 0))
        self.device = int(self.call("cuMemAlloc", largest))

    @staticmethod
    def call(name: str, *args: object) -> Any:
        status, *outputs = getattr(driver, name)(*args)
        if status:
            raise RuntimeError(f"{name} failed with {status!r}")
        return outputs[0] if outputs else None

    def start(self, up: bool, nbytes: int, stream: int = 0, offset: int = 0) -> None:
        host, device = self.host + offset, self.device + offset
        if up:
            self.call("cuMemcpyHtoDAsync", device, host, nbytes, self.streams[stream])
        else:
            self.call("cuMemcpyDtoHAsync", host, device, nbytes, self.streams[stream])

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

    def read(self, address: int, nbytes: int) -> NDArray[np.uint8]:
        out = np.empty(nbytes, np.uint8)
        self.call("cuMemcpyDtoH", out.ctypes.data, address, nbytes)
        return out
