"""A kernel's parameter types, as probe.cuh encodes them."""

import re
from dataclasses import dataclass

from .._errors import CompileError

_PROBE = re.compile(r"_Z14asyncuda_probeI14asyncuda_codesIJ((?:Ly\d{1,20}E)*)EEEvv", re.ASCII)
_POINTER, _CONST, _ROWS = 1 << 12, 1 << 13, 1 << 14
_INTEGER_SIZES = (1, 2, 4, 8)
# By the kind's letter and the element's size.
_DTYPE_NAMES = {
    **{("i", size): f"int{8 * size}" for size in _INTEGER_SIZES},
    **{("u", size): f"uint{8 * size}" for size in _INTEGER_SIZES},
    **{("f", size): f"float{8 * size}" for size in (2, 4, 8)},
    ("c", 1): "char",
    ("b", 1): "bool",
    ("p", 8): "pointer",
    ("B", 2): "bfloat16",
    ("4", 1): "float8_e4m3fn",
    ("5", 1): "float8_e5m2",
}
# By a struct's letter, the dtypes for its members, if those are all of one kind.
_STRUCTS = {
    "V": (),
    "F": ("float32", "complex64"),
    "D": ("float64", "complex128"),
    "I": ("int32", "uint32"),
}


@dataclass(frozen=True)
class Parameter:
    """The fields after `const` describe the value, or for a pointer what it points to."""

    pointer: bool
    const: bool
    element: str  # A dtype's name, or "char", "pointer", "struct" or "void".
    lanes: int  # 4 for float4.
    size: int
    alignment: int
    in_rows: bool = False  # As in `float x[][4]`.
    members: tuple[str, ...] = ()

    @property
    def passed_size(self) -> int:
        return 8 if self.pointer else self.size

    def __str__(self) -> str:
        name = f"struct of {self.size} bytes" if self.element == "struct" else self.element
        name = f"{self.members[0]} {name}" if self.members else name
        lanes = f"[{self.lanes}]" if self.lanes > 1 else ""
        return f"{'const ' * self.const}{name}{lanes}{'*' * self.pointer}"


def probe_expression(kernel: str) -> str:
    return f"asyncuda_probe<decltype(asyncuda_describe(&{kernel}))>"


def parse_probe(symbol: str) -> tuple[Parameter, ...]:
    """Decode the mangled name that NVRTC gives for `probe_expression`."""
    match = _PROBE.fullmatch(symbol)
    if match is None:
        raise CompileError(f"Cannot read the kernel's signature from {symbol!r}.")
    return tuple(_decode(int(code)) for code in re.findall(r"\d+", match[1]))


def _decode(code: int) -> Parameter:
    pointer, const = bool(code & _POINTER), bool(code & _CONST)
    letter, lanes = chr(code & 0xFF), code >> 8 & 0xF
    alignment, size = code >> 16 & 0xFFFF, code >> 32
    if pointer and not size:
        return Parameter(pointer, const, "void", 1, 1, 1)
    if size and alignment and lanes and size % lanes == 0:
        element = "struct" if letter in _STRUCTS else _DTYPE_NAMES.get((letter, size // lanes))
        if element:
            in_rows, members = bool(code & _ROWS), _STRUCTS.get(letter, ())
            return Parameter(pointer, const, element, lanes, size, alignment, in_rows, members)
    raise CompileError(f"Cannot read a kernel parameter's type from the code {code:#x}.")
