"""CUDA C++ to cubins or PTX, with NVRTC. It needs no GPU, and runs off the loop."""

import functools
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from .._cuda.binaries import kernels_in, plain_name
from .._errors import CompileError
from . import cache, standard_headers, toolkit
from .byte_order_marks import MARK, UnmarkedCopies
from .compile_errors import likely_cause
from .includes import Includes, find_includes
from .signature import Parameter, parse_probe, probe_expression
from .targets import choose_target
from .templates import template_kernels

_SIGNATURE_HEADERS = {"half": "cuda_fp16.h", "bfloat16": "cuda_bf16.h", "fp8": "cuda_fp8.h"}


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
    includes = _scan(source, options)
    compiler = toolkit.nvrtc_version(), _headers(), standard_headers.digest()
    key = (source, name, options, includes.contents, compiler) if includes else None
    found = cache.read(key) if key else None
    if found is None:
        try:
            found = _compile_mending(source, options, [f"&{name}", probe_expression(name)])
        except CompileError as error:
            raise _diagnose(source, name, options, error) from None
        # If a header changed meanwhile, there is no telling which version was compiled.
        if key and _scan(source, options) == includes:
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
        _, image = _compile_mending(source, options, [])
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
    way_out = " Give each overload a name of its own." * (names.count(name) > 1)
    return CompileError(
        f"No single kernel is named {name!r}. There are: {', '.join(sorted(names))}.{way_out}"
    )


def _all_options(
    source: Source, options: tuple[str, ...], capability: tuple[int, int]
) -> tuple[str, ...]:
    folders = [source.path.parent.absolute()] if source.path else []
    added = [f"-I{folder}" for folder in (*folders, *_system_folders())]
    if not any(option.startswith(("-arch", "--gpu-architecture")) for option in options):
        target = choose_target(capability, toolkit.architectures(), toolkit.nvrtc_version())
        added.append(f"-arch={target}")
    return (*options, *added)


def _system_folders() -> tuple[Path, ...]:
    # Ours come first, since some systems keep CUDA's headers beside the host's C library.
    return (standard_headers.FOLDER, *toolkit.header_folders())


def _scan(source: Source, options: tuple[str, ...]) -> Includes | None:
    return find_includes(source.text, source.path, options, _system_folders())


@functools.cache
def _headers() -> dict[str, str]:
    """These go ahead of every folder. The integer types are here in case one is /usr/include."""
    return {
        "asyncuda_probe.cuh": Path(__file__).with_name("probe.cuh").read_text(),
        **{name: (standard_headers.FOLDER / name).read_text() for name in ("stdint.h", "cstdint")},
    }


def _compile_mending(
    source: Source, options: tuple[str, ...], expressions: list[str]
) -> tuple[list[str], bytes]:
    """Compile, and try again for as long as the errors are ones that nvcc would not have had."""
    build = _compile
    while True:
        try:
            return build(source, options, expressions)
        except CompileError as error:
            log = str(error)
            if MARK in log and build is _compile:
                build = _compile_without_marks
            elif new := [o for o in standard_headers.options_that_mend(log) if o not in options]:
                options = (*new, *options)
            elif cause := likely_cause(log, source.text):
                raise CompileError(f"{cause}\n{log}") from None
            else:
                raise


def _compile_without_marks(
    source: Source, options: tuple[str, ...], expressions: list[str]
) -> tuple[list[str], bytes]:
    system = tuple(f"{os.path.realpath(folder)}/" for folder in _system_folders())
    if (includes := _scan(source, options)) is None:
        try:
            return _compile(source, options, expressions)
        except CompileError as error:
            raise CompileError(
                f"{error}\nA header starts with a byte order mark; save it without one."
            ) from None
    paths = {path for path, (file, _) in includes.contents.items() if not file.startswith(system)}
    with tempfile.TemporaryDirectory(prefix="asyncuda-") as root:
        copies = UnmarkedCopies(root, paths)
        copy = Source(copies.text(source.text), copies.path(source.path or "<source>"))
        try:
            return _compile(copy, copies.options(options), expressions)
        except CompileError as error:
            raise CompileError(str(error).replace(root, "")) from None


def _compile(
    source: Source, options: tuple[str, ...], expressions: list[str]
) -> tuple[list[str], bytes]:
    """The lowered name of each expression, and the cubin, or the PTX for a virtual architecture."""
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
        with toolkit.keeping_locale():
            (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            text = log.rstrip(b"\0").decode(errors="replace").strip()
            raise CompileError(f"{filename} did not compile ({status.name}):\n{text}")
        image = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        image = image or _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0")
        if not image:
            raise CompileError(f"{options} give neither machine code nor PTX; leave out -dlto.")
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
