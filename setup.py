"""Builds the native engine. Everything else is in pyproject.toml."""

import os
import sysconfig
from glob import glob

from setuptools import Extension, setup

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    raise SystemExit(
        "asyncuda does not support free-threaded Python: its engine uses the stable ABI, and its "
        "bookkeeping relies on the GIL. Use a standard build, such as python3.14 for python3.14t."
    )

engine = Extension(
    "asyncuda._engine._native",
    sources=sorted(glob("engine/**/*.cpp", recursive=True)),
    depends=sorted(glob("engine/**/*.h", recursive=True)),
    include_dirs=["engine"],
    language="c++",
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-pthread", "-Wextra"],
    extra_link_args=["-pthread"],
)

# The Makefile installs the checkout once for each extra, and builds the engine only once itself.
engines = [] if os.environ.get("ASYNCUDA_SKIP_ENGINE") else [engine]
setup(ext_modules=engines, options={"bdist_wheel": {"py_limited_api": "cp311"}})
