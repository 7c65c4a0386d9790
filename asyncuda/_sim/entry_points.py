"""C function pointers into the simulator, for the native engine to call."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_int, c_size_t, c_ubyte, c_uint, c_uint64
from typing import Any

from . import status_codes

_Word = c_uint64  # Handles and addresses alike.


class _Side(ctypes.Structure):
    _fields_ = (
        ("x", c_size_t),
        ("y", c_size_t),
        ("memory_type", c_uint),
        ("host", _Word),
        ("device", _Word),
        ("array", _Word),
        ("pitch", c_size_t),
    )


class _Memcpy2D(ctypes.Structure):
    _fields_ = (("src", _Side), ("dst", _Side), ("width", c_size_t), ("rows", c_size_t))


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("shape", c_uint * 7),
        ("stream", _Word),
        ("attributes", POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


_COOPERATIVE = 2
_COPY = (_Word, _Word, c_size_t, _Word)
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuCtxSetCurrent": (_Word,),
    "cuCtxPushCurrent": (_Word,),
    "cuCtxPopCurrent": (),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuMemcpyHtoDAsync": _COPY,
    "cuMemcpyDtoHAsync": _COPY,
    "cuMemcpyDtoDAsync": _COPY,
    "cuMemcpy2DAsync": (POINTER(_Memcpy2D), _Word),
    "cuMemsetD8Async": (_Word, c_ubyte, c_size_t, _Word),
    "cuLaunchKernel": (_Word, *[c_uint] * 7, _Word, _Word, POINTER(_Word)),
    "cuLaunchKernelEx": (POINTER(_LaunchConfig), _Word, _Word, POINTER(_Word)),
    "cuEventCreate": (POINTER(_Word), c_uint),
    "cuEventDestroy": (_Word,),
    "cuEventRecord": (_Word, _Word),
    "cuEventQuery": (_Word,),
    "cuStreamQuery": (_Word,),
    "cuStreamSynchronize": (_Word,),
    "cuStreamIsCapturing": (_Word, POINTER(c_int)),
    "cuPointerGetAttributes": (c_uint, POINTER(c_int), POINTER(_Word), _Word),
    "cuMemCreate": (POINTER(_Word), c_size_t, _Word, _Word),
    "cuMemRelease": (_Word,),
    "cuMemMap": (_Word, c_size_t, c_size_t, _Word, _Word),
    "cuMemUnmap": (_Word, c_size_t),
    "cuMemSetAccess": (_Word, c_size_t, _Word, c_size_t),
    "cuMemHostRegister": (_Word, c_size_t, c_uint),
    "cuMemHostUnregister": (_Word,),
    "cuMemcpyBatchAsync": (*[POINTER(_Word)] * 3, c_size_t, _Word, _Word, c_size_t, _Word, _Word),
}


class EntryPoints:
    """Most calls pass straight through. Those with pointers have an adapter of the same name."""

    def __init__(self, driver: Any, on_bug: Callable[[BaseException], None]) -> None:
        self._driver = driver
        self._on_bug = on_bug
        self._callbacks: dict[str, Any] = {}

    def address_of(self, name: str) -> int:
        if name not in _PROTOTYPES:
            return 0
        if name not in self._callbacks:
            call = getattr(self, name, None) or getattr(self._driver, name)
            self._callbacks[name] = ctypes.CFUNCTYPE(c_int, *_PROTOTYPES[name])(self._guard(call))
        return ctypes.cast(self._callbacks[name], ctypes.c_void_p).value or 0

    def _guard(self, call: Callable[..., Any]) -> Callable[..., int]:
        def guarded(*args: Any) -> int:
            # An exception that left a callback would be returned as garbage, even as success.
            try:
                return int(call(*args)[0])
            except BaseException as error:
                self._on_bug(error)
                return status_codes.LAUNCH_FAILED

        return guarded

    def cuThreadExchangeStreamCaptureMode(self, mode: Any) -> Any:
        return _store(mode, self._driver.cuThreadExchangeStreamCaptureMode(mode[0]))

    def cuEventCreate(self, event: Any, flags: int) -> Any:
        return _store(event, self._driver.cuEventCreate(flags))

    def cuMemCreate(self, handle: Any, *request: int) -> Any:
        return _store(handle, self._driver.cuMemCreate(*request))

    def cuStreamIsCapturing(self, stream: int, status: Any) -> Any:
        return _store(status, self._driver.cuStreamIsCapturing(stream))

    def cuMemcpyBatchAsync(self, dst: Any, src: Any, sizes: Any, count: int, *rest: int) -> Any:
        return self._driver.cuMemcpyBatchAsync(dst[:count], src[:count], sizes[:count], rest[-1])

    def cuMemcpy2DAsync(self, request: Any, stream: int) -> Any:
        return self._driver.cuMemcpy2DAsync(request.contents, stream)

    def cuPointerGetAttributes(self, count: int, names: Any, values: Any, address: int) -> Any:
        result = self._driver.cuPointerGetAttributes(address)
        if not result[0]:
            for index, kind in enumerate((c_uint, _Word, c_size_t)):
                kind.from_address(values[index]).value = result[1 + index]
            _Word.from_address(values[3]).value = address if result[1] else 0
        return result

    def cuLaunchKernel(self, function: int, *rest: Any) -> Any:
        *shape, stream, _, extra = rest
        packed = _arguments(extra)
        if plan := self._driver.issuer.copy_twins.get(function):
            twin = plan(packed)
            if twin[1]:
                return self._driver.cuMemcpyByKernel(twin, stream)
            return self._driver.cuProbeByKernel(stream)
        return self._driver.cuLaunchKernel(function, tuple(shape), stream, packed)

    def cuLaunchKernelEx(self, pointer: Any, function: int, _: int, extra: Any) -> Any:
        config = pointer.contents
        attributes = config.attributes[: config.attribute_count]
        cooperative = any(each.id == _COOPERATIVE and each.value[0] for each in attributes)
        return self._driver.cuLaunchKernelEx(
            function, tuple(config.shape), config.stream, _arguments(extra), cooperative
        )


def _arguments(extra: Any) -> bytes:
    return ctypes.string_at(extra[1], c_size_t.from_address(extra[3]).value) if extra else b""


def _store(pointer: Any, result: Any) -> Any:
    if not result[0]:
        pointer[0] = result[1]
    return result
