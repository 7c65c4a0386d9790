"""Turns the driver's status codes into exceptions."""

from .._engine import FATAL_CODES
from .._errors import OUT_OF_MEMORY, CudaError, DeviceLostError, OutOfMemoryError, code_name


def cuda_error(doing: str, code: int) -> CudaError:
    """The error of the right class for a failed driver call."""
    message = f"{doing} failed with {code_name(code)} ({code})"
    if code in FATAL_CODES:
        return DeviceLostError(message, code)
    if code == OUT_OF_MEMORY:
        return OutOfMemoryError(message)
    return CudaError(message, code)
