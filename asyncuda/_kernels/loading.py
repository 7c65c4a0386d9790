"""From a user's text, file or bytes to a Kernel. All of the slow work is off the loop."""

import io
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from .._cuda.binaries import is_image, kernels_in, plain_name
from .._cuda.resources import Resources
from .._cuda.versions import nvrtc_mismatch
from .._errors import CompileError, CudaError, DeviceLostError, OutOfMemoryError
from .._interop.foreign import Foreign
from .._scheduler.scheduler import Scheduler
from .._util import brief
from .arguments import Binder
from .compiler import Compiled, Source, compile_kernel, compile_signature, no_such_kernel
from .cpu_twins import stage_twin
from .kernel import Function, Kernel
from .shapes import WARP, ShapeRules
from .toolkit import nvrtc_version

_SUFFIXES = (".cu", ".ptx", ".cubin", ".fatbin")


class KernelLoader:
    def __init__(
        self, scheduler: Scheduler, resources: Resources, foreign: Foreign, handle: object
    ) -> None:
        self._handle = handle
        self._foreign = foreign
        self._scheduler = scheduler
        self._resources = resources
        # Loading waits for running kernels, so nothing is loaded twice.
        self._modules: dict[bytes, int] = {}
        self._functions: dict[tuple[bytes, str], Function] = {}

    async def load(
        self,
        source: object,
        name: str,
        signature: str | None,
        options: Iterable[str],
        cpu: Callable[..., object] | None,
    ) -> Kernel:
        scheduler, resources = self._scheduler, self._resources
        scheduler.enter()
        options = _check_arguments(name, signature, options, cpu)
        build = partial(_build, source, name, signature, options, resources.info.compute_capability)
        compiled = await scheduler.wakeups.run(resources.compilers.submit, build)
        scheduler.enter()
        function = self._functions.get((compiled.image, compiled.symbol))
        if function is None:
            job = partial(self._load_function, compiled)
            function = await scheduler.wakeups.run(resources.driver_thread.submit, job)
        sizes = [size for _, size in function.places]
        if sizes != [parameter.passed_size for parameter in compiled.parameters]:
            raise ValueError(
                f"gpu.kernel(): {name} has parameters of {sizes} bytes, which do not match the "
                f"signature ({', '.join(map(str, compiled.parameters))})."
            )
        offsets = [offset for offset, _ in function.places]
        binder = Binder(f"{name}.launch()", compiled.parameters, offsets, scheduler, self._foreign)
        backend = resources.backend
        twin = partial(stage_twin, backend, name, cpu) if backend.is_simulated else None
        return Kernel(name, function, binder, scheduler, twin, self._handle)

    def _load_function(self, compiled: Compiled) -> Function:
        resources, driver = self._resources, self._resources.driver
        with resources.exclusive():
            module = self._load_module(compiled.image)
            symbol = _find_symbol(compiled.symbol, driver.function_names(module))
            handle = driver.load_function(module, symbol)
            rules = self._shape_rules(handle)
            driver.allow_shared_memory(handle, rules.most_shared)
            function = Function(handle, driver.parameters(handle), rules)
        self._functions[compiled.image, compiled.symbol] = function
        return function

    def _shape_rules(self, function: int) -> ShapeRules:
        driver = self._resources.driver
        attribute = partial(driver.function_attribute, function)
        most_threads = attribute("MAX_THREADS_PER_BLOCK")
        block_sizes = (min(n + WARP, most_threads) for n in range(0, most_threads, WARP))
        return ShapeRules(
            self._resources.launch_limits,
            most_threads,
            attribute("SHARED_SIZE_BYTES"),
            tuple(
                attribute(f"REQUIRED_CLUSTER_{way}") or 1 for way in ("WIDTH", "HEIGHT", "DEPTH")
            ),
            tuple(driver.blocks_per_multiprocessor(function, size) for size in block_sizes),
        )

    def _load_module(self, image: bytes) -> int:
        resources = self._resources
        if image not in self._modules:
            try:
                module = resources.driver.load_module(image + b"\0")  # PTX is read up to a NUL.
            except (DeviceLostError, OutOfMemoryError):
                raise
            except CudaError as error:
                raise self._cannot_load(error) from error
            self._modules[image] = module
            resources.teardown.at_release(partial(resources.driver.unload_module, module))
        return self._modules[image]

    def _cannot_load(self, error: CudaError) -> CompileError:
        driver, (major, minor) = self._resources.driver, self._resources.info.compute_capability
        mismatch = nvrtc_mismatch(driver.version(), driver.bindings_version, nvrtc_version())
        return CompileError(
            f"The driver cannot load this code: {error}. Build it for sm_{major}{minor}, with a "
            f"toolkit no newer than the driver. {mismatch or ''}".rstrip()
        )


def _check_arguments(
    name: object, signature: object, options: Iterable[str], cpu: object
) -> tuple[str, ...]:
    if not isinstance(name, str) or not name.strip():
        raise TypeError(f"gpu.kernel(): name must be the kernel's name, not {brief(name)}.")
    if signature is not None and not isinstance(signature, str):
        raise TypeError(
            'gpu.kernel(): signature must be text such as "float* x, int n", '
            f"not {brief(signature)}."
        )
    if cpu is not None and not callable(cpu):
        raise TypeError(f"gpu.kernel(): cpu must be a function, not {brief(cpu)}.")
    listed = tuple(options)
    if isinstance(options, str) or not all(isinstance(option, str) for option in listed):
        raise TypeError(
            'gpu.kernel(): options must be strings in a list, as in ["-DN=4"], '
            f"not {brief(options)}."
        )
    return listed


def _build(
    source: object,
    name: str,
    signature: str | None,
    options: tuple[str, ...],
    capability: tuple[int, int],
) -> Compiled:
    data, path = _read(source)
    if is_image(data):
        if signature is None:
            raise TypeError(
                f"gpu.kernel(): PTX and binaries do not record their types, so {name} needs "
                'signature=, such as signature="const float* x, float* y, int n".'
            )
        try:
            kernels_in(data)
        except ValueError as error:
            raise CompileError(f"Cannot load {path or 'the binary'}: {error}.") from None
        return Compiled(data, name, compile_signature(signature, options, capability))
    if b"\0" in data or (path and path.suffix in _SUFFIXES[1:]):
        raise CompileError(
            f"{path or 'The source'} is not CUDA C++, PTX, a cubin or a fatbin. If it is text that "
            "was saved as UTF-16, save it as UTF-8."
        )
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors="replace").read()
    compiled = compile_kernel(Source(text, path), name, options, capability)
    if (
        signature is not None
        and compile_signature(signature, options, capability) != compiled.parameters
    ):
        raise ValueError(
            f"gpu.kernel(): {name} takes ({', '.join(map(str, compiled.parameters))}), not "
            f"({signature}); C++ source needs no signature=."
        )
    return compiled


def _read(source: object) -> tuple[bytes, Path | None]:
    if isinstance(source, os.PathLike):
        return Path(source).read_bytes(), Path(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), None
    if not isinstance(source, str):
        raise TypeError(f"gpu.kernel(): source must be text, a Path or bytes, not {brief(source)}.")
    if source.endswith(_SUFFIXES) and "\n" not in source and "(" not in source:
        raise TypeError(f"gpu.kernel(): a str is source text; for a file, pass Path({source!r}).")
    return source.encode(), None


def _find_symbol(name: str, symbols: list[str]) -> str:
    if name in symbols:
        return name
    wanted = name.replace(" ", "")
    matches = [symbol for symbol in symbols if plain_name(symbol).replace(" ", "") == wanted]
    if len(matches) == 1:
        return matches[0]
    raise no_such_kernel(name, matches or [plain_name(symbol) for symbol in symbols])
