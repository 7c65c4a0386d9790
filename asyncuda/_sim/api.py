"""The stand-in for `cuda.bindings.driver`: the same calls, answers and refusals."""

import functools
import itertools
import os
import re
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from .._cuda.binaries import is_image, kernels_in
from .._cuda.versions import ENTRY_POINT_VERSIONS, Version
from .._scheduler.region import Region
from . import status_codes
from .entry_points import EntryPoints
from .functions import LIMITS, Function
from .memory import Memory
from .status_codes import Refusal, require
from .streams import Streams
from .work import Issuer, Side

_CONTEXT = 0xC0DE
_HOST, _DEVICE = 1, 2
_ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": LIMITS.shared,
    "MULTIPROCESSOR_COUNT": LIMITS.multiprocessors,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": LIMITS.shared_per_multiprocessor,
    "RESERVED_SHARED_MEMORY_PER_BLOCK": LIMITS.reserved_shared,
    "VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED": 1,
    "GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED": 0,
    **{f"MAX_GRID_DIM_{axis}": most for axis, most in zip("XYZ", LIMITS.grid, strict=True)},
    **{f"MAX_BLOCK_DIM_{axis}": most for axis, most in zip("XYZ", LIMITS.block, strict=True)},
}
_NEED_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxSet", "cuCtxP", "cuGetProc", "cuThread")

# Asked before each call, with its name. A status other than 0 fails the call.
CallHook = Callable[[str], int]


def _call(method: Callable[..., Any]) -> Callable[..., tuple[Any, ...]]:
    name = method.__name__
    needs_context = not name.startswith(_NEED_NO_CONTEXT)

    @functools.wraps(method)
    def call(self: "SimulatedDriver", *args: Any) -> tuple[Any, ...]:
        with self.streams.changed:
            self.calls[name] += 1
            try:
                if needs_context:
                    require(getattr(self._thread, "context", 0), status_codes.INVALID_CONTEXT)
                    if self.streams.fault:
                        raise Refusal(self.streams.fault.code)
                for hook in list(self.call_hooks):
                    if code := hook(name):
                        raise Refusal(code)
                outputs = method(self, *args)
            except Refusal as refused:
                return (refused.code, None)
        return (0, *outputs) if isinstance(outputs, tuple) else (0, outputs)

    return call


def _posed_version() -> Version:
    """It comes from the environment, so that a test's child processes pose as their parent does."""
    text = os.environ.get("ASYNCUDA_SIM_DRIVER") or "13.0"
    if not (match := re.fullmatch(r"(\d\d?)\.(\d\d?)", text)):
        raise ValueError(f"ASYNCUDA_SIM_DRIVER must be a CUDA version such as 12.4, not {text!r}.")
    return Version(int(match[1]), int(match[2]))


class SimulatedDriver:
    def __init__(self, memory: int, seed: int) -> None:
        self.CUDA_VERSION = _posed_version().code  # Of the bindings and the driver alike.
        self.memory = Memory(memory)
        self.streams = Streams(seed)
        self.issuer = Issuer(self.memory, self.streams)
        self.attributes = dict(_ATTRIBUTES)
        self.calls: Counter[str] = Counter()
        self.call_hooks: list[CallHook] = []
        self.retains = 0
        self.modules: dict[int, dict[str, int]] = {}
        self._functions: dict[int, Function] = {}
        self._handles = itertools.count(1)
        self._thread = threading.local()
        self._entry_points = EntryPoints(self, self._on_bug)

    def _on_bug(self, error: BaseException) -> None:
        with self.streams.changed:
            self.streams.lose(status_codes.LAUNCH_FAILED, f"The simulator raised {error!r}.", error)

    def _check_unused(self, start: int, size: int) -> None:
        if user := self.streams.in_flight_on([(Region(start, size), True)]):
            explanation = f"Use after free: memory was freed while {user.name} may be using it."
            self.streams.lose(status_codes.ILLEGAL_ADDRESS, explanation)
            raise Refusal(status_codes.ILLEGAL_ADDRESS)

    # Devices and contexts

    @_call
    def cuInit(self, flags: int) -> None:
        require(flags == 0)

    @_call
    def cuDriverGetVersion(self) -> int:
        return self.CUDA_VERSION

    @_call
    def cuDeviceGetCount(self) -> int:
        return 1

    @_call
    def cuDeviceGetName(self, length: int, ordinal: int) -> bytes:
        require(ordinal == 0, status_codes.INVALID_DEVICE)
        return b"asyncuda simulator".ljust(length, b"\0")

    @_call
    def cuDeviceTotalMem(self, ordinal: int) -> int:
        return self.memory.capacity

    @_call
    def cuDeviceGetAttribute(self, attribute: Any, ordinal: int) -> int:
        return self.attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @_call
    def cuDevicePrimaryCtxRetain(self, ordinal: int) -> int:
        self.retains += 1
        if self.retains == 1:
            self.streams.power_on()
        return _CONTEXT

    @_call
    def cuDevicePrimaryCtxRelease(self, ordinal: int) -> None:
        require(self.retains, status_codes.INVALID_CONTEXT)
        self.retains -= 1
        if self.retains == 0:
            self.streams.power_off()

    @_call
    def cuCtxSetCurrent(self, context: int) -> None:
        require(context in (0, _CONTEXT), status_codes.INVALID_CONTEXT)
        self._thread.context = context

    @_call
    def cuCtxPushCurrent(self, context: int) -> None:
        require(context == _CONTEXT, status_codes.INVALID_CONTEXT)
        vars(self._thread).setdefault("below", []).append(getattr(self._thread, "context", 0))
        self._thread.context = context

    @_call
    def cuCtxPopCurrent(self) -> None:
        self._thread.context = self._thread.below.pop()

    @_call
    def cuThreadExchangeStreamCaptureMode(self, mode: int) -> int:
        previous: int = getattr(self._thread, "capture_mode", 0)
        self._thread.capture_mode = int(mode)
        return previous

    @_call
    def cuGetProcAddress(self, name: bytes, version: int, flags: int) -> tuple[int, int]:
        require(version <= self.CUDA_VERSION)
        # Any other version may stand for another signature, and each call here has only one.
        is_known = version == ENTRY_POINT_VERSIONS.get(name.decode())
        return self._entry_points.address_of(name.decode()) if is_known else 0, 0

    # Streams and events

    @_call
    def cuCtxGetStreamPriorityRange(self) -> tuple[int, int]:
        return 0, -5

    @_call
    def cuStreamCreateWithPriority(self, flags: int, priority: int) -> int:
        return self.streams.create_stream(priority)

    @_call
    def cuStreamDestroy(self, stream: int) -> None:
        self.streams.stream(stream)
        del self.streams.streams[stream]

    @_call
    def cuStreamQuery(self, handle: int) -> None:
        stream = self.streams.stream(handle)
        self.streams.confirm(stream, stream.issued)

    @_call
    def cuStreamSynchronize(self, stream: int) -> None:
        self.streams.synchronize(self.streams.stream(stream))

    @_call
    def cuStreamIsCapturing(self, stream: int) -> int:
        self.streams.stream(stream)
        return 0

    @_call
    def cuEventCreate(self, flags: int) -> int:
        return self.streams.create_event()

    @_call
    def cuEventDestroy(self, event: int) -> None:
        require(event in self.streams.events, status_codes.INVALID_HANDLE)
        del self.streams.events[event]

    @_call
    def cuEventRecord(self, event: int, stream: int) -> None:
        self.streams.record(event, stream)

    @_call
    def cuEventQuery(self, event: int) -> None:
        self.streams.query_event(event)

    # Memory

    @_call
    def cuMemHostRegister(self, address: int, size: int, flags: int) -> None:
        self.memory.pin(address, size)

    @_call
    def cuMemHostUnregister(self, address: int) -> None:
        self.streams.wait_for_kernels()
        self._check_unused(address, self.memory.pinned.sizes.get(address, 0))
        self.memory.unpin(address)

    @_call
    def cuPointerGetAttributes(self, address: int) -> tuple[int, int, int]:
        """The memory type, and the start and size of the range: zeros for unknown memory."""
        for kind, ranges in ((_HOST, self.memory.pinned), (_DEVICE, self.memory.reserved)):
            if (start := ranges.last_meeting(address, address + 1)) is not None:
                return kind, start, ranges.sizes[start]
        return 0, 0, 0

    @_call
    def cuPointerGetAttribute(self, attribute: Any, address: int) -> int:
        """The start or the size of pinned memory. Unlike the plural, it refuses unknown memory."""
        start = self.memory.pinned.last_meeting(address, address + 1)
        if start is None:
            raise Refusal(status_codes.INVALID_VALUE)
        return self.memory.pinned.sizes[start] if attribute.name.endswith("SIZE") else start

    @_call
    def cuMemGetAllocationGranularity(self, properties: Any, option: Any) -> int:
        require(self.attributes["VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED"], status_codes.NOT_SUPPORTED)
        return self.memory.granularity

    @_call
    def cuMemAddressReserve(self, size: int, alignment: int, wanted: int, flags: int) -> int:
        return self.memory.reserve(size, alignment)

    @_call
    def cuMemAddressFree(self, address: int, size: int) -> None:
        self.memory.unreserve(address, size)

    @_call
    def cuMemCreate(self, size: int, properties: Any, flags: int) -> int:
        return self.memory.create(size)

    @_call
    def cuMemRelease(self, handle: int) -> None:
        self.memory.release(handle)

    @_call
    def cuMemMap(self, address: int, size: int, offset: int, handle: int, flags: int) -> None:
        self.memory.map(address, size, offset, handle)

    @_call
    def cuMemSetAccess(self, address: int, size: int, access: Any, count: int) -> None:
        self.memory.allow_access(address, size)

    @_call
    def cuMemUnmap(self, address: int, size: int) -> None:
        self._check_unused(address, size)
        self.memory.unmap(address, size)

    @_call
    def cuMemAlloc(self, size: int) -> int:
        return self.memory.allocate(size)

    @_call
    def cuMemFree(self, address: int) -> None:
        self.streams.wait_for_kernels()
        self._check_unused(address, self.memory.reserved.sizes.get(address, 0))
        self.memory.free(address)

    # Copies and fills

    @_call
    def cuMemcpyHtoDAsync(self, dst: int, src: int, size: int, stream: int) -> None:
        self.issuer.copy(Side(dst, size, False), Side(src, size, True), size, 1, stream)

    @_call
    def cuMemcpyDtoHAsync(self, dst: int, src: int, size: int, stream: int) -> None:
        self.issuer.copy(Side(dst, size, True), Side(src, size, False), size, 1, stream)

    @_call
    def cuMemcpyDtoDAsync(self, dst: int, src: int, size: int, stream: int) -> None:
        self.issuer.copy(Side(dst, size, False), Side(src, size, False), size, 1, stream)

    @_call
    def cuMemcpy2DAsync(self, request: Any, stream: int) -> None:
        dst, src = (
            Side(side.host or side.device, side.pitch, side.memory_type == _HOST)
            for side in (request.dst, request.src)
        )
        self.issuer.copy(dst, src, request.width, request.rows, stream)

    @_call
    def cuMemcpyBatchAsync(
        self, dst: list[int], src: list[int], sizes: list[int], stream: int
    ) -> None:
        for *addresses, size in reversed(
            list(zip(dst, src, sizes, strict=True))
        ):  # In no set order.
            to, of = (Side(at, size, self.memory.pinned.holds(at, at + 1)) for at in addresses)
            self.issuer.copy(to, of, size, 1, stream)

    @_call
    def cuMemcpyByKernel(self, twin: Any, stream: int) -> None:
        """The launch of a built-in kernel, under a name that makes it fail as a copy does."""
        move, needs, touches = twin
        self.issuer.copy_by_kernel(move, needs, touches, stream)

    @_call
    def cuProbeByKernel(self, stream: int) -> None:
        """Such a launch that moves nothing."""
        self.issuer.copy_by_kernel(bool, [], [], stream)

    @_call
    def cuMemsetD8Async(self, address: int, value: int, size: int, stream: int) -> None:
        self.issuer.fill(address, value, size, stream)

    # Kernels

    @_call
    def cuModuleLoadData(self, image: bytes) -> int:
        self.streams.wait_for_kernels()
        require(is_image(image), status_codes.INVALID_IMAGE)
        kernels = kernels_in(image)
        require(kernels is not None, status_codes.NOT_SUPPORTED)
        module = next(self._handles)
        self.modules[module] = {}
        for symbol, info in (kernels or {}).items():
            handle = self.modules[module][symbol] = next(self._handles)
            self._functions[handle] = Function(symbol, info)
        return module

    @_call
    def cuModuleUnload(self, module: int) -> None:
        self.streams.wait_for_kernels()
        require(module in self.modules, status_codes.INVALID_HANDLE)
        for handle in self.modules.pop(module).values():
            del self._functions[handle]

    @_call
    def cuModuleGetFunctionCount(self, module: int) -> int:
        return len(self.modules[module])

    @_call
    def cuModuleEnumerateFunctions(self, count: int, module: int) -> list[int]:
        return list(self.modules[module].values())[:count]

    @_call
    def cuModuleGetFunction(self, module: int, symbol: bytes) -> int:
        require(symbol.decode() in self.modules[module], status_codes.NOT_FOUND)
        return self.modules[module][symbol.decode()]

    def _function(self, handle: int) -> Function:
        require(handle in self._functions, status_codes.INVALID_HANDLE)
        return self._functions[handle]

    @_call
    def cuFuncGetName(self, function: int) -> bytes:
        return self._function(function).symbol.encode()

    @_call
    def cuFuncLoad(self, function: int) -> None:
        self._function(function)

    @_call
    def cuFuncGetParamInfo(self, function: int, index: int) -> tuple[int, int]:
        parameters = self._function(function).parameters
        require(index < len(parameters))
        return parameters[index]

    @_call
    def cuFuncGetAttribute(self, attribute: Any, function: int) -> int:
        return self._function(function).attribute(attribute.name.removeprefix("CU_FUNC_ATTRIBUTE_"))

    @_call
    def cuFuncSetAttribute(self, function: int, attribute: Any, size: int) -> None:
        self._function(function).allow_shared_memory(size)

    @_call
    def cuOccupancyMaxActiveBlocksPerMultiprocessor(
        self, function: int, threads: int, shared: int
    ) -> int:
        return self._function(function).blocks_per_multiprocessor(threads, shared)

    @_call
    def cuGraphLaunch(self, graph: int, stream: int) -> None:
        """It stands for all that a run or a graph launches, which the host itself works out."""
        self.issuer.launch_elsewhere(stream)

    @_call
    def cuLaunchKernel(
        self, function: int, shape: tuple[int, ...], stream: int, arguments: bytes
    ) -> None:
        self._function(function).check_launch(shape, cooperative=False)
        self.issuer.launch(self._function(function), stream, arguments)

    @_call
    def cuLaunchKernelEx(
        self,
        function: int,
        shape: tuple[int, ...],
        stream: int,
        arguments: bytes,
        cooperative: bool,
    ) -> None:
        self._function(function).check_launch(shape, cooperative)
        self.issuer.launch(self._function(function), stream, arguments)
