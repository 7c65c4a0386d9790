"""The bare link: single driver calls on pinned memory."""

import copy
import ctypes
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

_NON_BLOCKING = 1
_BATCH = 128  # Faster than one call for all, whose copies start only when it has read them all.


class Link:
    def __init__(self, ordinal: int, largest: int) -> None:
        self.call("cuCtxSetCurrent", self.call("cuDevicePrimaryCtxRetain", ordinal))
        self.streams = [
            self.call("cuStreamCreateWithPriority", _NON_BLOCKING, priority) for priority in (0, -5)
        ]
        attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self.multiprocessors = int(self.call("cuDeviceGetAttribute", attribute, ordinal))
        # Through ctypes, since the bindings would convert thousands of addresses one by one.
        entry_point = int(self.call("cuGetProcAddress", b"cuMemcpyBatchAsync", 13000, 1))
        self._batch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 8)(entry_point)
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

    async def copy_blocks(
        self, up: bool, on_device: NDArray[np.int64], on_host: NDArray[np.int64], size: int
    ) -> None:
        device, host = self.device + on_device, self.host + on_host
        dst, src = (device, host) if up else (host, device)
        sizes, first = np.full(_BATCH, size), np.zeros(1, np.int64)
        in_stream_order = np.array([1, 0, 0, 0, 0, 0], np.uint32)
        for at in range(0, len(dst), _BATCH):
            pointers = [each.ctypes.data for each in (dst[at:], src[at:], sizes)]
            options = in_stream_order.ctypes.data, first.ctypes.data, 1, int(self.streams[0])
            if status := self._batch(*pointers, min(_BATCH, len(dst) - at), *options):
                raise RuntimeError(f"cuMemcpyBatchAsync failed with {status}")
        self.finish()

    def read(self, address: int, nbytes: int) -> NDArray[np.uint8]:
        out = np.empty(nbytes, np.uint8)
        self.call("cuMemcpyDtoH", out.ctypes.data, address, nbytes)
        return out
