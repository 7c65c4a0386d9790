"""Builds the native engine. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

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

setup(ext_modules=[engine], options={"bdist_wheel": {"py_limited_api": "cp311"}})
