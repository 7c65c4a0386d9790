"""Says why a file that was written for nvcc did not compile, where NVRTC's log does not."""

import re

from . import toolkit

_NOT_FOUND = re.compile(r'open source file "([^"]+)"')
# The C++ library's headers have no suffix. The rest are those of libraries that the host calls.
_HOST_HEADER = re.compile(
    r"\w+|(torch|ATen|c10|pybind11|thrust|sys)/.*"
    r"|(cublas|cudnn|cufft|cusparse|cusolver|nccl|curand\.|Python|unistd|time|omp|mpi).*"
)
_HOST_CODE = re.compile(r"\bint\s+main\s*\(|<<<")
_ONLY_DEVICE_CODE = (
    "Only device code compiles here, and this has a part for the host ({}). Either remove that "
    "part, or build the file with `nvcc -cubin` and pass the cubin, with signature=."
)


def likely_cause(log: str, text: str) -> str | None:
    if "\N{NO-BREAK SPACE}" in log:
        return "It has a no-break space, as code from a web page may; put a plain one there."
    if missing := _NOT_FOUND.search(log):
        if missing[1].startswith("curand_"):
            package = "nvidia-curand" + "-cu12" * (toolkit.nvrtc_version().major == 12)
            return f"<{missing[1]}> is not installed; run: pip install {package}"
        if _HOST_HEADER.fullmatch(missing[1]):
            return _ONLY_DEVICE_CODE.format(f"<{missing[1]}>")
        return toolkit.missing_headers()
    host_code = _HOST_CODE.search(text)
    return host_code and _ONLY_DEVICE_CODE.format(f"`{host_code[0].rstrip('( ')}`")
