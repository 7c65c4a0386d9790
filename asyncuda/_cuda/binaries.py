"""Reads PTX, cubins and fatbins far enough to check their length and describe their kernels."""

import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .._engine import demangle
from .._util import round_up

_ELF_MAGIC = b"\x7fELF"
_FATBIN_MAGIC = b"\x50\xed\x55\xba"
_ELF_NO_BITS = 8
_INFO_SECTION = b".nv.info"
_RESERVED_SHARED = 1024  # From sm_90 on, a kernel's shared section begins with CUDA's own bytes.
_VARIABLE_LENGTH = 4
_PARAMETER_INFO, _WIDE_PARAMETER_INFO = 0x17, 0x45
_MOST_THREADS, _REGISTERS, _CLUSTER = 0x05, 0x2F, 0x3D
# No search may read on past the next place where it could start, or its cost is quadratic.
_PTX = re.compile(rb"^[^\S\n]*\.version\s+\d+\.\d+", re.MULTILINE)
_PTX_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^()]*)\))?")
_PTX_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+(\d+)\s+)?\.[a-z]+(\d+)[^,\[]*(?:\[(\d+)\])?")
_PTX_BOUND = re.compile(r"\.(maxntid|reqnctapercluster)\s+(\d{1,9}(?:\s*+,\s*+\d{1,9}){0,2})")
_PTX_SHARED = re.compile(
    r"(\.extern\s++)?\.shared\s++(?:\.align\s++(\d{1,9})\s++)?\.[a-z]++(\d{1,3})\s++[\w$]++"
    r"(?:\[(\d{1,9})\])?\s*+;"
)


@dataclass(frozen=True)
class KernelInfo:
    """Zero stands for what the image does not say."""

    parameters: list[tuple[int, int]]  # The offset and size of each.
    most_threads: int  # From __launch_bounds__.
    cluster: tuple[int, ...]  # From __cluster_dims__.
    static_shared: int
    registers: int


class _Section(NamedTuple):
    body: bytes
    size: int
    info: int


def is_image(data: bytes) -> bool:
    """Whether this is something the driver loads, rather than C++."""
    if data.startswith((_ELF_MAGIC, _FATBIN_MAGIC)):
        return True
    return b"__global__" not in data and _PTX.search(data) is not None


def kernels_in(image: bytes) -> dict[str, KernelInfo] | None:
    """Each kernel by its symbol, or None for a compressed fatbin.

    Raises ValueError if the image is cut short: the driver takes no length, so it would overrun.
    """
    try:
        if image.startswith(_ELF_MAGIC):
            return _cubin_kernels(image)
        if image.startswith(_FATBIN_MAGIC):
            return _fatbin_kernels(image)
    except (struct.error, IndexError, OverflowError) as error:
        raise ValueError("it is damaged or cut short") from error
    return _ptx_kernels(image.decode(errors="replace"))


def plain_name(symbol: str) -> str:
    """`ops::scale<float>` for that kernel's mangled name."""
    name = demangle(symbol).removeprefix("void ")
    depth = 0
    for index in reversed(range(len(name))):
        depth += (name[index] == ")") - (name[index] == "(")
        if depth == 0:
            return name[:index] if name.endswith(")") else name
    return name


def _slice(data: bytes, start: int, size: int) -> bytes:
    if start + size > len(data):
        raise IndexError(start + size)
    return data[start : start + size]


def _cubin_sections(image: bytes) -> dict[bytes, _Section]:
    programs, table = struct.unpack_from("<QQ", image, 0x20)
    program_size, program_count, entry_size, count, names_index = struct.unpack_from(
        "<5H", image, 0x36
    )
    _slice(image, programs, program_size * program_count)
    sections = []
    for index in range(count):
        header = _slice(image, table + index * entry_size, entry_size)
        name, kind, _, _, start, size, _, info = struct.unpack_from("<IIQQQQII", header)
        in_file = kind < _ELF_NO_BITS or start + size <= len(image)
        body = _slice(image, start, size) if in_file else b""
        sections.append((name, _Section(body, size, info)))
    names = sections[names_index][1].body
    return {names[at : names.find(b"\0", at)]: section for at, section in sections}


def _cubin_kernels(image: bytes) -> dict[str, KernelInfo]:
    sections, absent = _cubin_sections(image), _Section(b"", 0, 0)
    # The architecture moved to the flags' second byte in version 8 of the format.
    architecture = image[0x31 if image[8] >= 8 else 0x30]
    reserved = _RESERVED_SHARED if architecture >= 90 else 0
    registers = dict(
        struct.unpack_from("<II", value)
        for attribute, value in _attributes(sections.get(_INFO_SECTION, absent).body)
        if attribute == _REGISTERS
    )
    kernels = {}
    for name, section in sections.items():
        if not name.startswith(_INFO_SECTION + b"."):
            continue
        symbol = name.removeprefix(_INFO_SECTION + b".")
        attributes = list(_attributes(section.body))
        values, no_sizes = dict(attributes), bytes(12)
        symbol_index = sections.get(b".text." + symbol, absent).info & 0xFFFFFF
        kernels[symbol.decode(errors="replace")] = KernelInfo(
            sorted(_cubin_parameters(attributes)),
            math.prod(struct.unpack_from("<3I", values.get(_MOST_THREADS, no_sizes))),
            struct.unpack_from("<3I", values.get(_CLUSTER, no_sizes)),
            max(sections.get(b".nv.shared." + symbol, absent).size - reserved, 0),
            registers.get(symbol_index, 0),
        )
    return kernels


def _attributes(info: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position < len(info):
        form, attribute, length = struct.unpack_from("<BBH", info, position)
        start, position = position + 4, position + 4 + length * (form == _VARIABLE_LENGTH)
        yield attribute, info[start:position]


def _cubin_parameters(attributes: list[tuple[int, bytes]]) -> Iterator[tuple[int, int]]:
    for attribute, value in attributes:
        if attribute in (_PARAMETER_INFO, _WIDE_PARAMETER_INFO):
            _, _, offset, packed = struct.unpack_from("<IHHI", value)
            yield offset, packed >> 18 if attribute == _PARAMETER_INFO else packed & 0xFFFF


def _fatbin_kernels(image: bytes) -> dict[str, KernelInfo] | None:
    position, size = struct.unpack_from("<HQ", image, 6)
    end = position + len(_slice(image, position, size))
    while position < end:
        _, _, header_size, size = struct.unpack_from("<HHIQ", image, position)
        member = _slice(image, position + header_size, size)
        if member.startswith(_ELF_MAGIC):
            return _cubin_kernels(member)
        if member.rstrip(b"\0").isascii() and _PTX.search(member):
            return _ptx_kernels(member.decode())
        position += max(header_size + size, 1)
    return None


def _ptx_kernels(text: str) -> dict[str, KernelInfo]:
    kernels = {}
    pieces = _PTX_ENTRY.split(re.sub(r"//[^\n]*", "", text))
    for symbol, declared, rest in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        directives, _, body = rest.partition("{")
        bounds = {
            name: (*map(int, sizes.split(",")), 1, 1)[:3]
            for name, sizes in _PTX_BOUND.findall(directives)
        }
        # Shared variables outside the kernel are not counted: only the driver knows who uses them.
        variables = _PTX_SHARED.findall(body.partition("\n}")[0])
        shared = _ptx_places([sizes for external, *sizes in variables if not external])
        kernels[symbol] = KernelInfo(
            _ptx_places(_PTX_PARAMETER.findall(declared or "")),
            math.prod(bounds.get("maxntid", (0,))),
            bounds.get("reqnctapercluster", (0, 0, 0)),
            sum(shared[-1]) if shared else 0,
            registers=0,
        )
    return kernels


def _ptx_places(variables: list[list[str]]) -> list[tuple[int, int]]:
    """The offset and size of each, from its alignment, its type's bits and its length."""
    places, offset = [], 0
    for alignment, bits, count in variables:
        width = max(int(bits) // 8, 1)
        offset = round_up(offset, int(alignment or 0) or width)
        places.append((offset, width * int(count or 1)))
        offset += places[-1][1]
    return places
