"""CUDA C++ to cubins, with NVRTC. It needs no GPU, and runs off the loop."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuda import pathfinder
from cuda.bindings import nvrtc

from .._cuda.binaries import kernels_in, plain_name
from .._errors import CompileError
from . import cache
from .includes import find_includes
from .signature import Parameter, parse_probe, probe_expression
from .templates import template_kernels

_SIGNATURE_HEADERS = {"half": "cuda_fp16.h", "bfloat16": "cuda_bf16.h", "fp8": "cuda_fp8.h"}

# NVRTC has no C library, and nearly every kernel wants these types.
_INTEGER_TYPES = {"8": "char", "16": "short", "32": "int", "64": "long", "ptr": "long"}
_STDINT = "#pragma once\n" + "".join(
    f"typedef signed {c_type} int{bits}_t; typedef unsigned {c_type} uint{bits}_t;\n"
    f"namespace std {{ using ::int{bits}_t; using ::uint{bits}_t; }}\n"
    for bits, c_type in _INTEGER_TYPES.items()
)


@dataclass(frozen=True)
class Source:
    text: str
    path: Path | None = None


@dataclass(frozen=True)
class Compiled:
    image: bytes
    symbol: str
    parameters: tuple[Parameter, ...]


def compile_kernel(
    source: Source, name: str, options: tuple[str, ...], capability: tuple[int, int]
) -> Compiled:
    options = _all_options(source, options, capability)
    scan = functools.partial(find_includes, source.text, source.path, options, _toolkit_folders())
    includes = scan()
    version = _checked(nvrtc.nvrtcVersion())
    key = (source, name, options, includes.contents, _headers(), version) if includes else None
    found = cache.read(key) if key else None
    if found is None:
        try:
            found = _compile(source, options, [f"&{name}", probe_expression(name)])
        except CompileError as error:
            raise _diagnose(source, name, options, error) from None
        # If a header changed meanwhile, there is no telling which version was compiled.
        if key and scan() == includes:
            cache.write(key, *found)
    (symbol, probe), image = found
    return Compiled(image, symbol, parse_probe(probe))


def compile_signature(
    signature: str, options: tuple[str, ...], capability: tuple[int, int]
) -> tuple[Parameter, ...]:
    """Read C++ parameters, which declarations such as `struct P { float a; };` may precede."""
    declarations, semicolon, parameters = signature.rpartition(";")
    headers = [
        "stdint.h",
        *(name for word, name in _SIGNATURE_HEADERS.items() if word in signature),
    ]
    text = "".join(f"#include <{header}>\n" for header in headers)
    text += f'#line 1 "signature"\n{declarations}{semicolon} __global__ void f({parameters}) {{}}'
    try:
        return compile_kernel(Source(text), "f", options, capability).parameters
    except CompileError as error:
        raise ValueError(
            f'signature must be C++ parameters, such as "const float* x, int n", '
            f"not {signature!r}.\n{error}"
        ) from None


def _diagnose(
    source: Source, name: str, options: tuple[str, ...], error: CompileError
) -> CompileError:
    """Compile again without naming the kernel, to tell a bad source from a bad name."""
    try:
        _, image = _compile(source, options, [])
    except CompileError as source_error:
        return source_error
    names = [plain_name(symbol) for symbol in kernels_in(image) or ()]
    names += [f"{found}<...>" for found in template_kernels(source.text)]
    problem = no_such_kernel(name, names)
    if any(name.partition("<")[0] == known.partition("<")[0] for known in names):
        problem.add_note(str(error))  # Such as a template that fails for these arguments.
    return problem


def no_such_kernel(name: str, names: list[str]) -> CompileError:
    if not names:
        return CompileError(f"There is no kernel {name!r}: nothing there is declared __global__.")
    return CompileError(
        f"No single kernel is named {name!r}. There are: {', '.join(sorted(names))}."
    )


def _all_options(
    source: Source, options: tuple[str, ...], capability: tuple[int, int]
) -> tuple[str, ...]:
    folders = [source.path.parent.absolute()] if source.path else []
    added = [f"-I{folder}" for folder in (*folders, *_toolkit_folders())]
    if not any(option.startswith(("-arch", "--gpu-architecture")) for option in options):
        added.append("-arch=sm_{}{}".format(*capability))
    return (*options, *added)


@functools.cache
def _toolkit_folders() -> tuple[Path, ...]:
    found = (pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl"))
    return tuple(Path(folder) for folder in found if folder)


@functools.cache
def _headers() -> dict[str, str]:
    return {
        "asyncuda_probe.cuh": Path(__file__).with_name("probe.cuh").read_text(),
        "stdint.h": _STDINT,
        "cstdint": "#include <stdint.h>\n",
    }


def _compile(
    source: Source, options: tuple[str, ...], expressions: list[str]
) -> tuple[list[str], bytes]:
    """The lowered name of each expression, and the cubin."""
    headers = _headers()
    filename = str(source.path or "<source>")
    program = _checked(
        nvrtc.nvrtcCreateProgram(
            source.text.encode(),
            filename.encode(),
            len(headers),
            [text.encode() for text in headers.values()],
            [name.encode() for name in headers],
        )
    )
    try:
        for expression in expressions:
            _checked(nvrtc.nvrtcAddNameExpression(program, expression.encode()))
        flags = [option.encode() for option in (*options, "--pre-include=asyncuda_probe.cuh")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            text = log.rstrip(b"\0").decode(errors="replace").strip()
            raise CompileError(f"{filename} did not compile ({status.name}):\n{text}")
        image = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        if not image:
            raise CompileError(f"{options} give no machine code; use -arch=sm_XX, or no -arch.")
        lowered = (nvrtc.nvrtcGetLoweredName(program, each.encode()) for each in expressions)
        return [_checked(result).decode() for result in lowered], image
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(_checked(get_size(program)))
    if buffer:
        _checked(get(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> Any:
    status, *outputs = result
    if status:
        raise CompileError(f"NVRTC failed with {status.name}.")
    return outputs[0] if len(outputs) == 1 else outputs
