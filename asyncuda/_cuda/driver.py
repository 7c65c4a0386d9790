"""Checked calls into CUDA, or into the simulator. Nothing above sees a status code.

Any of these may block, so only those that queue a graph's call are made on the loop's thread.
"""

from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cuda

from .._engine import ENTRY_POINTS
from .._errors import (
    INVALID_DEVICE,
    NO_DEVICE,
    CudaError,
    DeviceLostError,
    NoDeviceError,
    cuda_error,
)
from .limits import LaunchLimits
from .versions import ENTRY_POINT_VERSIONS, OLDEST, Version, driver_mismatch

_INVALID_VALUE = 1
_NOT_FOUND = 500
ALREADY_REGISTERED = 712
LARGEST_UNPINNED = 64 * 1024  # The driver takes this much along in the call itself.
_NOT_REGISTERED = 713
_CAPTURE_IMPLICIT = 906
_UNKNOWN = 999
_LEGACY_DEFAULT_STREAM = 1
_WAY_OUT = 'To run without one, use asyncuda.open("sim") or set ASYNCUDA_DEVICE=sim.'


@dataclass(frozen=True)
class DeviceInfo:
    """A GPU. `memory` is in bytes."""

    ordinal: int
    name: str
    memory: int
    compute_capability: tuple[int, int]


class Driver:
    def __init__(self, library: Any = cuda) -> None:
        self._library = library
        self.bindings_version = Version.from_code(library.CUDA_VERSION)
        # By ordinal, so that opening a lost device again gives the first cause.
        self.faults: dict[int, DeviceLostError] = {}

    def _call(self, name: str, *args: object) -> Any:
        try:
            status, *outputs = getattr(self._library, name)(*args)
        except RuntimeError as error:  # No driver, or one that lacks the function.
            raise CudaError(f"{name} is not available: {error}", _NOT_FOUND) from None
        except (ValueError, KeyError) as error:  # A status newer than the bindings.
            raise CudaError(f"{name} failed: {error}", _UNKNOWN) from None
        if status:
            raise cuda_error(name, int(status))
        return outputs[0] if len(outputs) == 1 else outputs

    # Devices and contexts

    def start(self) -> int:
        """Initialise CUDA, and return the number of GPUs."""
        try:
            if mismatch := driver_mismatch(self.version(), self.bindings_version):
                raise CudaError(mismatch, NO_DEVICE)
            self._call("cuInit", 0)
            return int(self._call("cuDeviceGetCount"))
        except DeviceLostError:
            raise
        except CudaError as error:
            if error.code == _NOT_FOUND:
                reason, code = "no NVIDIA driver (libcuda.so.1) is installed", NO_DEVICE
            else:
                reason, code = str(error), error.code
            raise NoDeviceError(f"No GPU is usable: {reason}. {_WAY_OUT}", code) from None

    def version(self) -> Version:
        """The newest CUDA that the driver offers. It may be asked before CUDA has started."""
        return Version.from_code(self._call("cuDriverGetVersion"))

    def find(self, ordinal: int) -> DeviceInfo:
        count = self.start()
        if ordinal >= count:
            there = "is 1 GPU" if count == 1 else f"are {count} GPUs"
            raise NoDeviceError(
                f"There is no GPU {ordinal}: there {there}, numbered from 0. {_WAY_OUT}",
                INVALID_DEVICE,
            )
        return self.describe(ordinal)

    def describe(self, ordinal: int) -> DeviceInfo:
        name: bytes = self._call("cuDeviceGetName", 256, ordinal)
        return DeviceInfo(
            ordinal,
            name.partition(b"\0")[0].decode(),
            self._call("cuDeviceTotalMem", ordinal),
            (
                self._attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR"),
                self._attribute(ordinal, "COMPUTE_CAPABILITY_MINOR"),
            ),
        )

    def launch_limits(self, ordinal: int) -> LaunchLimits:
        return LaunchLimits(
            tuple(self._attribute(ordinal, f"MAX_GRID_DIM_{axis}") for axis in "XYZ"),
            tuple(self._attribute(ordinal, f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ"),
            self._attribute(ordinal, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            self._attribute(ordinal, "MULTIPROCESSOR_COUNT"),
            self._attribute(ordinal, "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            self._attribute(ordinal, "RESERVED_SHARED_MEMORY_PER_BLOCK"),
            128 if self._attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR") >= 8 else 256,
        )

    def _attribute(self, ordinal: int, name: str) -> int:
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call("cuDeviceGetAttribute", attribute, ordinal))

    def retain_context(self, ordinal: int) -> int:
        return int(self._call("cuDevicePrimaryCtxRetain", ordinal))

    def release_context(self, ordinal: int) -> None:
        self._call("cuDevicePrimaryCtxRelease", ordinal)

    def enter_context(self, context: int) -> None:
        """Prepare this thread to make driver calls."""
        self._call("cuCtxSetCurrent", context)
        # In any other mode, our calls would break a graph capture on another thread.
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._call("cuThreadExchangeStreamCaptureMode", relaxed)

    def push_context(self, context: int) -> None:
        """For a thread of the program's, which must get its own back by `pop_context`."""
        self._call("cuCtxPushCurrent", context)

    def pop_context(self) -> None:
        self._call("cuCtxPopCurrent")

    def entry_points(self) -> dict[str, int]:
        """The address of each call that the engine makes, or 0 if the driver is too old for it."""
        addresses, offered = dict.fromkeys(ENTRY_POINTS, 0), self.version().code
        for name in ENTRY_POINTS:
            version = ENTRY_POINT_VERSIONS[name]
            if version > offered:
                continue
            address, _ = self._call(
                "cuGetProcAddress", name.encode(), version, _LEGACY_DEFAULT_STREAM
            )
            if not address and version <= OLDEST.code:
                raise CudaError(f"The CUDA driver lacks {name}; upgrade it.", _NOT_FOUND)
            addresses[name] = int(address or 0)
        return addresses

    # Streams

    def stream_priorities(self) -> tuple[int, int]:
        """The least urgent and the most urgent, which is the smaller number."""
        least, greatest = self._call("cuCtxGetStreamPriorityRange")
        return least, greatest

    def create_stream(self, priority: int) -> int:
        flags = int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(self._call("cuStreamCreateWithPriority", flags, priority))

    def synchronize(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)

    def is_capturing(self, stream: int) -> bool:
        """Whether waiting for it would ruin a graph capture."""
        try:
            return bool(int(self._call("cuStreamIsCapturing", stream)))
        except CudaError as error:
            if error.code != _CAPTURE_IMPLICIT:
                raise
            return True

    def destroy_stream(self, stream: int) -> None:
        self._call("cuStreamDestroy", stream)

    def create_event(self) -> int:
        return int(self._call("cuEventCreate", int(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)))

    def destroy_event(self, event: int) -> None:
        self._call("cuEventDestroy", event)

    def record(self, event: int, stream: int) -> None:
        self._call("cuEventRecord", event, stream)

    def try_record(self, event: int, stream: int) -> int:
        """Returns the event, or 0. The engine then asks the stream itself, and finds the cause."""
        return 0 if not event or self._library.cuEventRecord(event, stream)[0] else event

    def wait_for_event(self, stream: int, event: int) -> None:
        self._call("cuStreamWaitEvent", stream, event, 0)

    def copy_up(self, dst: int, src: int, size: int, stream: int) -> None:
        """From memory that is not pinned, over `LARGEST_UNPINNED` bytes wait for the stream."""
        self._call("cuMemcpyHtoDAsync", dst, src, size, stream)

    def copy_down(self, dst: int, src: int, size: int, stream: int) -> None:
        self._call("cuMemcpyDtoHAsync", dst, src, size, stream)

    def copy_within(self, dst: int, src: int, size: int, stream: int) -> None:
        self._call("cuMemcpyDtoDAsync", dst, src, size, stream)

    # Graphs

    def begin_capture(self, stream: int) -> None:
        """In relaxed mode, which lets this thread and all others make any call meanwhile."""
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._call("cuStreamBeginCapture", stream, relaxed)

    def is_capture_empty(self, stream: int) -> bool:
        """The count of the nodes that the next one would follow comes last in every version."""
        return not self._call("cuStreamGetCaptureInfo", stream)[-1]

    def end_capture(self, stream: int) -> int:
        """Return an executable graph."""
        graph = self._call("cuStreamEndCapture", stream)
        try:
            # So that memory which a library allocates inside the graph does not stop a relaunch.
            flags = cuda.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH
            executable = int(self._call("cuGraphInstantiate", graph, int(flags)))
        finally:
            self._call("cuGraphDestroy", graph)
        return executable

    def launch_graph(self, executable: int, stream: int) -> None:
        self._call("cuGraphLaunch", executable, stream)

    def destroy_graph(self, executable: int) -> None:
        self._call("cuGraphExecDestroy", executable)

    # Pinned memory

    def pin(self, address: int, size: int) -> None:
        self._call("cuMemHostRegister", address, size, cuda.CU_MEMHOSTREGISTER_PORTABLE)

    def unpin(self, address: int) -> None:
        """Does nothing if the memory is not pinned."""
        try:
            self._call("cuMemHostUnregister", address)
        except CudaError as error:
            if error.code != _NOT_REGISTERED:
                raise

    def allocation_at(self, address: int) -> range | None:
        """The addresses that CUDA pinned or allocated along with this one, if it knows of it."""
        names = cuda.CUpointer_attribute
        wanted = names.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, names.CU_POINTER_ATTRIBUTE_RANGE_SIZE
        try:
            start, size = (int(self._call("cuPointerGetAttribute", one, address)) for one in wanted)
        except CudaError as error:
            if error.code != _INVALID_VALUE:
                raise
            return None
        return range(start, start + size)

    # Device memory

    def free_bytes(self) -> int:
        return int(self._call("cuMemGetInfo")[0])

    def has_virtual_memory(self, ordinal: int) -> bool:
        return bool(self._attribute(ordinal, "VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED"))

    def has_rdma(self, ordinal: int) -> bool:
        return bool(self._attribute(ordinal, "GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED"))

    def page_granularity(self, ordinal: int) -> int:
        minimum = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        return int(self._call("cuMemGetAllocationGranularity", _page_properties(ordinal), minimum))

    def reserve(self, size: int, alignment: int) -> int:
        return int(self._call("cuMemAddressReserve", size, alignment, 0, 0))

    def unreserve(self, address: int, size: int) -> None:
        self._call("cuMemAddressFree", address, size)

    def release_page(self, handle: int) -> None:
        self._call("cuMemRelease", handle)

    def unmap(self, address: int, size: int) -> None:
        self._call("cuMemUnmap", address, size)

    def allocate(self, size: int) -> int:
        return int(self._call("cuMemAlloc", size))

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    # Kernels

    def load_module(self, image: bytes) -> int:
        return int(self._call("cuModuleLoadData", image))

    def unload_module(self, module: int) -> None:
        self._call("cuModuleUnload", module)

    def function_names(self, module: int) -> list[str]:
        count = self._call("cuModuleGetFunctionCount", module)
        functions = self._call("cuModuleEnumerateFunctions", count, module) if count else []
        return [self._call("cuFuncGetName", int(function)).decode() for function in functions]

    def load_function(self, module: int, symbol: str) -> int:
        function = int(self._call("cuModuleGetFunction", module, symbol.encode()))
        self._call("cuFuncLoad", function)  # Or its first launch would, and block the engine.
        return function

    def parameters(self, function: int) -> list[tuple[int, int]]:
        """The offset and size of each parameter."""
        found: list[tuple[int, int]] = []
        while True:
            try:
                offset, size = self._call("cuFuncGetParamInfo", function, len(found))
            except CudaError as error:
                if error.code == _INVALID_VALUE:
                    return found
                raise
            found.append((offset, size))

    def function_attribute(self, function: int, name: str) -> int:
        attribute = getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return int(self._call("cuFuncGetAttribute", attribute, function))

    def blocks_per_multiprocessor(self, function: int, threads: int) -> int:
        """How many blocks one SM can hold at once, if they have no dynamic shared memory."""
        return int(self._call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, 0))

    def allow_shared_memory(self, function: int, size: int) -> None:
        attribute = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call("cuFuncSetAttribute", function, attribute, size)


def _page_properties(ordinal: int) -> Any:
    properties = cuda.CUmemAllocationProp()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    return properties


REAL_DRIVER = Driver()


def devices() -> list[DeviceInfo]:
    """Describe each GPU; with no driver or no GPU, return `[]`.

    The first call starts CUDA, which can take a second: make it before the loop runs, or in a
    thread.
    """
    try:
        count = REAL_DRIVER.start()
    except NoDeviceError:
        return []
    return [REAL_DRIVER.describe(ordinal) for ordinal in range(count)]
