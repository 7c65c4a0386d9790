"""Hands the simulator what to run in place of a kernel."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays.array import DeviceArray, layout_of, ptr_of
from .._cuda.backend import Backend
from .._scheduler.block import Access
from .._scheduler.lane import READ
from .._scheduler.region import array_at


def stage_twin(
    backend: Backend,
    name: str,
    twin: Callable[..., object] | None,
    args: list[Any],
    accesses: list[Access],
) -> tuple[bytes, object]:
    if twin is None:
        raise TypeError(
            f"{name}.launch(): the simulator cannot run CUDA code; pass the kernel's NumPy twin "
            "to gpu.kernel() as cpu=."
        )
    modes = iter(mode for _, _, mode in accesses)
    twin_args, touched = [], []
    for arg in args:
        if isinstance(arg, DeviceArray):
            writes = next(modes) != READ
            if arg.size:
                touched.append((layout_of(arg).region(ptr_of(arg)), writes))
                arg = array_at(ptr_of(arg), arg.shape, arg.strides, arg.dtype)
            else:
                arg = np.empty(arg.shape, arg.dtype)
            arg.flags.writeable = writes
        elif isinstance(arg, np.ndarray | np.void | list):
            arg = arg.copy()  # Passed by value.
        twin_args.append(arg)
    return backend.stage_twin(lambda: _check_result(twin(*twin_args), twin_args), touched)


def _check_result(result: object, args: list[Any]) -> None:
    """A kernel returns nothing, so an answer that its twin returns would be lost."""
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError("A cpu= twin must be a plain function, which is not async.")
    arrays = [each for each in args if isinstance(each, np.ndarray)]
    for part in result if type(result) is tuple else [result]:
        is_array = isinstance(part, np.ndarray) and part.size
        if is_array and not any(np.may_share_memory(part, each) for each in arrays):
            raise TypeError(
                "A cpu= twin must write into its arguments, as `y[...] = 2 * x` does, but this "
                "one returned a new array."
            )
