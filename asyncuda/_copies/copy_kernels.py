"""Loads the built-in kernels while a device opens, since loading waits for running kernels."""

import functools
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .._cuda.driver import Driver
from .._cuda.resources import NO_COPY_KERNELS, CopyKernels, Resources
from .._errors import CompileError
from .._kernels.compiler import Source, compile_kernel
from . import copy_twins

_TWINS: dict[str, Callable[[bytes], copy_twins.Twin]] = {
    "asyncuda_arrange": partial(copy_twins.arrange, 6),
    "asyncuda_arrange_deep": partial(copy_twins.arrange, 64),
    "asyncuda_peek": copy_twins.peek,
}
_log = logging.getLogger("asyncuda")


@dataclass
class _Module:
    handle: int
    kernels: CopyKernels = NO_COPY_KERNELS
    users: int = 0


# Devices on one GPU share a module, so that opening another does not wait for the first's kernels.
_modules: dict[tuple[Driver, int], _Module] = {}
_lock = threading.Lock()


def load_copy_kernels(resources: Resources) -> CopyKernels:
    try:
        image = _image(resources.info.compute_capability)
    except CompileError as error:
        _log.warning(
            "The built-in copy kernels did not compile, so permuted, reversed and indexed copies "
            "will be slow; `python -m asyncuda` checks the installation. %s",
            error,
        )
        return NO_COPY_KERNELS
    driver, key = resources.driver, (resources.driver, resources.ordinal)
    with _lock:
        if key not in _modules:
            _modules[key] = _Module(driver.load_module(image + b"\0"))
        module = _modules[key]
        module.users += 1
        resources.teardown.at_release(partial(_release, key))
        if module.kernels is NO_COPY_KERNELS:
            handles = [driver.load_function(module.handle, name) for name in _TWINS]
            for handle, twin in zip(handles, _TWINS.values(), strict=True):
                resources.backend.set_copy_twin(handle, twin)
            module.kernels = CopyKernels(*handles)
        return module.kernels


@functools.cache
def _image(capability: tuple[int, int]) -> bytes:
    text = Path(__file__).with_suffix(".cu").read_text()
    return compile_kernel(Source(text), next(iter(_TWINS)), (), capability).image


def _release(key: tuple[Driver, int]) -> None:
    with _lock:
        module = _modules[key]
        module.users -= 1
        if module.users:
            return
        del _modules[key]
    key[0].unload_module(module.handle)
