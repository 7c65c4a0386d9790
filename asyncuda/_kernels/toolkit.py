"""Finds the NVRTC that goes with the bindings, and the headers that go with that NVRTC.

The cu12 extra leaves CUDA 13's packages installed beside CUDA 12's, and pathfinder prefers the
newer, whose code an older driver cannot load. So NVIDIA's wheels are looked for here, by version.
"""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cuda import pathfinder
from cuda.bindings import nvrtc

from .._cuda.driver import REAL_DRIVER
from .._cuda.versions import Version, install_command
from .._errors import CompileError


class _Headers(NamedTuple):
    sample: str  # One of them.
    folders: dict[int, str]  # Where a wheel puts them, by CUDA's major version.
    component: str  # Pathfinder's name, by which it finds them in conda or a toolkit.


_LIBRARIES = {12: "cuda_nvrtc/lib/libnvrtc.so.12", 13: "cu13/lib/libnvrtc.so.13"}
_HEADERS = (
    _Headers("cuda_fp16.h", {12: "cuda_runtime/include", 13: "cu13/include"}, "cudart"),
    _Headers("crt/mma.h", {12: "cuda_nvcc/include", 13: "cu13/include"}, "nvcc"),
    _Headers("cuda/std/cstdint", {12: "cuda_cccl/include", 13: "cu13/include/cccl"}, "cccl"),
)
# It is no dependency, since its wheel is big.
_CURAND = _Headers("curand_kernel.h", {12: "curand/include", 13: "cu13/include"}, "curand")


@functools.cache
def nvrtc_version() -> Version:
    """Loads NVRTC, so it must come before any other call into it."""
    major = REAL_DRIVER.bindings_version.major
    try:
        if wheels := _in_wheels(_LIBRARIES[major]):
            # The bindings take one that is already loaded. NVRTC 13.0 cannot find its own builtins.
            for library in (*wheels[0].parent.glob("libnvrtc-builtins.so.*"), wheels[0]):
                ctypes.CDLL(str(library))
        _, *numbers = nvrtc.nvrtcVersion()
    except (OSError, RuntimeError) as error:
        raise CompileError(
            f"NVRTC is missing, so kernels cannot compile; run: {install_command(major)}"
        ) from error
    return Version(*numbers)


@contextmanager
def keeping_locale() -> Iterator[None]:
    """NVRTC 12.4 leaves its thread in the C locale, where Python then reads files as ASCII."""
    use_locale = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(
        ("uselocale", ctypes.CDLL(None))
    )
    before = use_locale(None)
    try:
        yield
    finally:
        use_locale(before)


@functools.cache
def architectures() -> tuple[int, ...]:
    """Those that NVRTC compiles for, such as 90."""
    nvrtc_version()
    return tuple(nvrtc.nvrtcGetSupportedArchs()[1])


@functools.cache
def header_folders() -> tuple[Path, ...]:
    found = map(_find, (*_HEADERS, _CURAND))
    return tuple(dict.fromkeys(filter(None, found)))


def missing_headers() -> str | None:
    """Says which of CUDA's headers are not installed, and how to get them."""
    missing = [
        f"<{each.sample}>"
        for each in _HEADERS
        if not any((folder / each.sample).exists() for folder in header_folders())
    ]
    if not missing:
        return None
    command = install_command(nvrtc_version().major)
    return f"Some of CUDA's headers are missing, such as {' and '.join(missing)}; run: {command}"


def _find(headers: _Headers) -> Path | None:
    for folder in _in_wheels(headers.folders.get(nvrtc_version().major)):
        if (folder / headers.sample).exists():
            return folder
    found = pathfinder.find_nvidia_header_directory(headers.component)
    return Path(found) if found else None


def _in_wheels(name: str | None) -> list[Path]:
    paths = (Path(folder, "nvidia", name).absolute() for folder in sys.path if name)
    return [path for path in paths if path.exists()]
