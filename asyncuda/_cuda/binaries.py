"""Reads PTX, cubins and fatbins far enough to check their length and list their kernels."""

import re
import struct
from collections.abc import Iterator

from .._engine import demangle
from .._util.checks import round_up

Parameters = list[tuple[int, int]]  # The offset and size of each.

_ELF_MAGIC = b"\x7fELF"
_FATBIN_MAGIC = b"\x50\xed\x55\xba"
_ELF_NO_BITS = 8
_INFO_SECTION = b".nv.info."
_VARIABLE_LENGTH = 4
_PARAMETER_INFO, _WIDE_PARAMETER_INFO = 0x17, 0x45
# No search may read on past the next place where it could start, or its cost is quadratic.
_PTX = re.compile(rb"^[^\S\n]*\.version\s+\d+\.\d+", re.MULTILINE)
_PTX_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^()]*)\))?")
_PTX_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+(\d+)\s+)?\.[a-z]+(\d+)[^,\[]*(?:\[(\d+)\])?")


def is_image(data: bytes) -> bool:
    """Whether this is something the driver loads, rather than C++."""
    if data.startswith((_ELF_MAGIC, _FATBIN_MAGIC)):
        return True
    return b"__global__" not in data and _PTX.search(data) is not None


def kernels_in(image: bytes) -> dict[str, Parameters] | None:
    """Each kernel's parameters by symbol, or None for a compressed fatbin.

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


def _cubin_kernels(image: bytes) -> dict[str, Parameters]:
    programs, table = struct.unpack_from("<QQ", image, 0x20)
    program_size, program_count, entry_size, count, names_index = struct.unpack_from(
        "<5H", image, 0x36
    )
    _slice(image, programs, program_size * program_count)
    sections = []
    for index in range(count):
        header = _slice(image, table + index * entry_size, entry_size)
        name, kind, _, _, start, size = struct.unpack_from("<IIQQQQ", header)
        in_file = kind < _ELF_NO_BITS or start + size <= len(image)
        sections.append((name, _slice(image, start, size) if in_file else b""))
    names = sections[names_index][1]
    kernels = {}
    for name_offset, body in sections:
        section = names[name_offset:].partition(b"\0")[0]
        if section.startswith(_INFO_SECTION):
            symbol = section.removeprefix(_INFO_SECTION).decode(errors="replace")
            kernels[symbol] = sorted(_cubin_parameters(body))
    return kernels


def _cubin_parameters(info: bytes) -> Iterator[tuple[int, int]]:
    position = 0
    while position < len(info):
        form, attribute, length = struct.unpack_from("<BBH", info, position)
        position += 4
        if attribute in (_PARAMETER_INFO, _WIDE_PARAMETER_INFO):
            _, _, offset, packed = struct.unpack_from("<IHHI", info, position)
            yield offset, packed >> 18 if attribute == _PARAMETER_INFO else packed & 0xFFFF
        position += length if form == _VARIABLE_LENGTH else 0


def _fatbin_kernels(image: bytes) -> dict[str, Parameters] | None:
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


def _ptx_kernels(text: str) -> dict[str, Parameters]:
    kernels = {}
    for symbol, declared in _PTX_ENTRY.findall(re.sub(r"//[^\n]*", "", text)):
        parameters, offset = [], 0
        for alignment, bits, count in _PTX_PARAMETER.findall(declared):
            width = max(int(bits) // 8, 1)
            offset = round_up(offset, int(alignment or 0) or width)
            parameters.append((offset, width * int(count or 1)))
            offset += parameters[-1][1]
        kernels[symbol] = parameters
    return kernels
