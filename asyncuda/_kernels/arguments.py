"""Checks a launch's arguments against the kernel's parameters, and packs them."""

import numbers
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays.array import DeviceArray, Owner, access_to, layout_of, ptr_of
from .._interop.foreign import Foreign
from .._interop.streams import TorchMark
from .._scheduler.block import Access
from .._scheduler.lane import READ, UPDATE
from .._util import brief, whole_number
from .signature import Parameter

_STRUCT_CODES = {
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "uint8": "B",
    "uint16": "H",
    "uint32": "I",
    "uint64": "Q",
    "char": "b",
    "float16": "e",
    "float32": "f",
    "float64": "d",
}
_ALIGN = "np.dtype(fields, align=True) pads fields as C++ does"
_OTHER_DTYPES = {"char": ("int8", "uint8", "bytes8"), "pointer": ("uint64", "int64")}


class Binder:
    def __init__(
        self,
        name: str,
        parameters: Sequence[Parameter],
        offsets: Sequence[int],
        owner: Owner,
        foreign: Foreign,
    ) -> None:
        self._name = name
        self._parameters = parameters
        self._owner = owner
        self._foreign = foreign
        # Each pointer's index, access mode and alignment, and the dtypes it has accepted so far.
        self._pointers: list[tuple[int, int, int, set[np.dtype[Any]]]] = []
        self._floats: list[int] = []
        self._packed_apart: list[int] = []
        layout, end = "<", 0
        for index, (parameter, offset) in enumerate(zip(parameters, offsets, strict=True)):
            if parameter.pointer:
                mode = READ if parameter.const else UPDATE
                self._pointers.append((index, mode, parameter.alignment, set()))
                code = "Q"
            elif parameter.lanes == 1 and parameter.element in _STRUCT_CODES:
                code = _STRUCT_CODES[parameter.element]
                if "float" in parameter.element:
                    self._floats.append(index)
            else:
                self._packed_apart.append(index)
                code = f"{parameter.size}s"
            layout += f"{offset - end}x{code}"
            end = offset + parameter.passed_size
        self._pack = struct.Struct(layout).pack

    def bind(self, args: list[Any]) -> tuple[bytes, list[Access]]:
        """Foreign arrays in `args` are replaced by views of them."""
        if len(args) != len(self._parameters):
            raise TypeError(
                f"{self._name} takes {len(self._parameters)} arguments "
                f"({', '.join(map(str, self._parameters))}), but {len(args)} were given."
            )
        values = list(args)
        accesses = []
        mark = None
        for index, mode, alignment, accepted in self._pointers:
            array = args[index]
            if array is None:
                values[index] = 0
                continue
            if type(array) is not DeviceArray:
                mark = mark or TorchMark(as_fence=True)
                array = args[index] = self._foreign.array(
                    array, self._describe(index), may_write=mode != READ, mark=mark
                )
            layout, values[index] = layout_of(array), ptr_of(array)
            if layout.dtype not in accepted or not layout.launchable or values[index] % alignment:
                self._check_array(index, array)
                accepted.add(array.dtype)
            accesses.append(access_to(array, self._owner, self._name, mode))
        for index in self._floats:
            if type(args[index]) is not float:  # struct would take anything that has __float__.
                self._pack_value(index, args[index])
        for index in self._packed_apart:
            values[index] = self._pack_value(index, args[index])
        try:
            return self._pack(*values), accesses
        except (struct.error, OverflowError, TypeError):
            for index, parameter in enumerate(self._parameters):
                if not parameter.pointer:
                    self._pack_value(index, args[index])  # Raises an error that says which.
            raise

    def _describe(self, index: int) -> str:
        return f"{self._name}: argument {index} ({self._parameters[index]})"

    def _check_array(self, index: int, array: DeviceArray) -> None:
        what, parameter = self._describe(index), self._parameters[index]
        if not _holds(array.dtype, parameter):
            way_out = "convert it before uploading, or reinterpret it with array.view(dtype)"
            if array.dtype.fields and parameter.element == "struct":
                way_out = _ALIGN
            raise TypeError(f"{what} was given an array of {array.dtype}; {way_out}.")
        if not layout_of(array).launchable:
            raise ValueError(
                f"{what} is not C-contiguous: its strides are {array.strides}. Pass gpu.copy() of "
                "it, or view.strided if the kernel takes strides (gpu.asarray() makes a view)."
            )
        if ptr_of(array) % parameter.alignment:
            raise ValueError(
                f"{what} must start at a multiple of {parameter.alignment} bytes, and this view "
                f"starts at {ptr_of(array):#x}; slice it elsewhere, or gpu.copy() it."
            )

    def _pack_value(self, index: int, value: Any) -> bytes:
        what, parameter = self._describe(index), self._parameters[index]
        if parameter.element == "struct":
            return _pack_record(value, parameter.size, what)
        if parameter.lanes == 1:
            return _pack_number(value, parameter.element, what)
        if not isinstance(value, tuple | list | np.ndarray) or np.shape(value) != (
            parameter.lanes,
        ):
            raise TypeError(f"{what} must be {parameter.lanes} numbers, not {brief(value)}.")
        return b"".join(_pack_number(each, parameter.element, what) for each in value)


def _holds(dtype: np.dtype[Any], parameter: Parameter) -> bool:
    """Whether an array of this dtype may be passed for the pointer."""
    if parameter.element == "void":
        return True
    if parameter.in_rows and dtype.fields:
        return dtype.itemsize % parameter.size == 0
    if parameter.in_rows and dtype.kind == "S":
        return parameter.size == 1
    if dtype.fields:
        is_compound = parameter.element == "struct" or parameter.lanes > 1
        return is_compound and dtype.itemsize == parameter.size
    if parameter.members and dtype.kind in "iufc" and dtype.itemsize > 1:  # Bytes hold anything.
        return dtype.name in parameter.members and parameter.size % dtype.itemsize == 0
    if parameter.element == "struct":
        # A struct that had such a float would be aligned for it.
        is_too_wide = dtype.kind in "fc" and dtype.alignment > parameter.alignment
        return parameter.size % dtype.itemsize == 0 and not is_too_wide
    if dtype.kind == "c":
        is_pairs = parameter.lanes == 2 or parameter.in_rows
        return is_pairs and parameter.element == f"float{4 * dtype.itemsize}"
    return dtype.name in _OTHER_DTYPES.get(parameter.element, (parameter.element,))


def _pack_record(value: Any, size: int, what: str) -> bytes:
    is_one = isinstance(value, np.generic | np.ndarray) and value.size == 1
    if not is_one or value.dtype.hasobject or value.dtype.kind in "biuf":
        raise TypeError(
            f"{what} must be one NumPy record, as in np.array((1, 2), dtype), not {brief(value)}."
        )
    if value.dtype.itemsize != size:
        raise TypeError(f"{what} was given a record of {value.dtype.itemsize} bytes; {_ALIGN}.")
    return np.asarray(value).astype(value.dtype.newbyteorder("=")).tobytes()


def _pack_number(value: Any, element: str, what: str) -> bytes:
    if type(value) is np.ndarray and not value.ndim:  # As the download of a sum is.
        value = value[()]
    if element == "bool":
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{what} must be True or False, not {brief(value)}.")
        return bytes([bool(value)])
    code = _STRUCT_CODES.get(element, "")
    if "float" not in element:
        bits = 8 * struct.calcsize(code)
        least = 0 if code.isupper() else -(1 << bits - 1)
        return struct.pack(f"<{code}", whole_number(value, what, least, least + (1 << bits) - 1))
    is_real = isinstance(value, numbers.Real) or (
        isinstance(value, np.generic) and "float" in value.dtype.name
    )
    if not is_real:
        raise TypeError(f"{what} must be a real number, not {brief(value)}.")
    if not code:
        return _pack_narrow_float(value, element, what)
    try:
        return struct.pack(f"<{code}", float(value))
    except OverflowError:
        raise ValueError(f"{what} cannot hold {value!r}.") from None


def _pack_narrow_float(value: Any, element: str, what: str) -> bytes:
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError(f"{what} needs the ml_dtypes package; install it.") from None
    packed = np.array(float(value), getattr(ml_dtypes, element))
    if np.isfinite(float(value)) and not np.isfinite(packed):
        raise ValueError(f"{what} cannot hold {value!r}.")
    return packed.tobytes()
