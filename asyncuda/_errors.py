"""The exceptions that users catch."""

from cuda.bindings.driver import CUresult

from ._engine import FATAL_CODES

OUT_OF_MEMORY = 2
NO_DEVICE = 100
INVALID_DEVICE = 101


class AsyncudaError(Exception):
    """The base of every error that asyncuda defines."""


class CudaError(AsyncudaError):
    """CUDA refused or failed. `code` is the CUresult, and `name` its name."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code
        self.name = code_name(code)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.args[0], self.code), self.__dict__


class NoDeviceError(CudaError):
    """There is no usable GPU, or none with that ordinal."""


class OutOfMemoryError(CudaError):
    """Device or pinned memory ran out, or would pass its limit."""

    def __init__(self, message: str, code: int = OUT_OF_MEMORY) -> None:
        super().__init__(message, code)


class DeviceLostError(CudaError):
    """The device faulted. CUDA cannot use it again in this process."""


class CompileError(AsyncudaError):
    """A kernel did not compile or load, or there is none of that name."""


class BufferOverflowError(AsyncudaError, ValueError):
    """The source of a copy is larger than `out`."""


class AbortedError(AsyncudaError):
    """An operation was cancelled, or reads what a failed or cancelled one should have written."""


class ClosedError(AsyncudaError):
    """The device was closed."""


class QueueFullError(AsyncudaError):
    """A batcher has `max_queue` requests waiting already."""


class ChangedError(AsyncudaError, RuntimeError):
    """The program changed something that an operation or a graph was still relying on."""


class NotOnHostError(ValueError, TypeError):
    """`of_another_device`, in an upload. That raises TypeError for any array in device memory."""


def of_another_device(
    what: str, where: str = "", error: type[ValueError] = ValueError
) -> ValueError:
    """The one error for an array that a device cannot use, since it lies on another."""
    return error(
        f"{what} belongs to another Device{where}. Copy it by way of the host, as in "
        "`await gpu.upload(await other.download(x))`, where `other` is the device that it is on."
    )


def cuda_error(doing: str, code: int) -> CudaError:
    """The error of the right class for a failed driver call."""
    message = f"{doing} failed with {code_name(code)} ({code})"
    if code in FATAL_CODES:
        return DeviceLostError(message, code)
    if code == OUT_OF_MEMORY:
        return OutOfMemoryError(message)
    return CudaError(message, code)


def code_name(code: int) -> str:
    try:
        return str(CUresult(code).name)
    except (ValueError, KeyError):  # The driver is newer than the bindings.
        return f"CUDA_ERROR_{code}"


for _error in (
    AsyncudaError,
    CudaError,
    NoDeviceError,
    OutOfMemoryError,
    DeviceLostError,
    CompileError,
    BufferOverflowError,
    AbortedError,
    ClosedError,
    QueueFullError,
):
    _error.__module__ = "asyncuda"  # As tracebacks and pickles should name them.
