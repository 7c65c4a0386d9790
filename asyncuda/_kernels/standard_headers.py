"""Stands in for the C and C++ libraries' headers, which NVRTC lacks."""

import functools
import hashlib
import re
from pathlib import Path

FOLDER = Path(__file__).absolute().with_name("include")

# nvcc includes most of these by itself, so code that was written for it may leave them out.
_IMPLICIT = (
    "math.h",
    "float.h",
    "limits.h",
    "stdint.h",
    "stddef.h",
    "cmath",
    "cstddef",
    "asyncuda_unsigned.h",
)
_DEFINED = re.compile(r"#define (\w+)|typedef [^;]* (\w+);|using ::(\w+)")
_UNDEFINED = re.compile(r'identifier "(\w+)" is undefined|namespace "std" has no member "(\w+)"')
_CLASH = re.compile(r'invalid redeclaration of type name "u?int\w+_t"')


def options_that_mend(log: str) -> list[str]:
    """What may get a source to compile, given its errors.

    These are never passed at first, since a source that compiles as it is may define such names.
    """
    options = []
    for plain, in_std in _UNDEFINED.findall(log):
        if header := _definitions().get(f"std::{in_std}" if in_std else plain):
            # By its whole path, since a user's header of that name is not in the cache's key.
            options.append(f"--pre-include={FOLDER / header}")
    if _CLASH.search(log):
        options.append("-DASYNCUDA_INT64_IS_LONG_LONG")
    if "host functions are not allowed" in log:  # Such as those that <cuda.h> declares.
        options.append("-default-device")
    return list(dict.fromkeys(options))


@functools.cache
def digest() -> str:
    """For the cache's key, since a source may get these headers without naming them."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(FOLDER.iterdir())))).hexdigest()


@functools.cache
def _definitions() -> dict[str, str]:
    """The header that defines each name."""
    return {
        f"std::{in_std}" if in_std else macro or typedef: header
        for header in _IMPLICIT
        for macro, typedef, in_std in _DEFINED.findall((FOLDER / header).read_text())
    }
