"""The compile cache follows every header that a kernel can reach, or else is not used."""

from pathlib import Path

import pytest

from asyncuda._kernels import compiler

INT, FLOAT = "typedef int T;\n", "typedef float T;\n"
EITHER = f"\n{FLOAT}#else\n{INT}#endif"


@pytest.fixture(autouse=True)
def compiles(tmp_path, monkeypatch):
    monkeypatch.setenv("ASYNCUDA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    Path("inc").mkdir()
    calls, real = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *args: calls.append(1) or real(*args))
    return calls


def type_of(text, *options):
    source = compiler.Source(text + "\n__global__ void k(T) {}")
    return str(compiler.compile_kernel(source, "k", options, (9, 0)).parameters[0])


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    ("text", "options", "cached"),
    [
        ("#include <t.h>", ["-I", "inc"], True),
        ("#include <t.h>", ["--include-path", "inc"], True),
        ("#include <t.h>", [" -I inc "], True),
        ("#include <t.h>", ["-I=inc", "-std=c++17", "-D", "N=1", "--fmad=false", "-G"], True),
        ("", ["-include", "inc/t.h"], True),
        ("", ["-include=inc/t.h"], True),
        ("", ["--pre-include", "t.h", "-Iinc"], True),
        ('/* c */ #include "inc/t.h"', [], True),
        ('/* c\n */ #include "inc/t.h"', [], True),
        ('#inc\\\nlude "inc/\\\r\nt.h"', [], True),
        ('%:include "inc/t.h"', [], True),
        ("#include_next <t.h>", ["-Iinc"], True),
        ('// We #include it here.\n#include "inc/t.h"', [], True),
        ('#include <cuda_fp16.h>\n#include "inc/t.h"', [], True),
        ('# /* c */ include "inc/t.h"', [], False),
        ('#include /* c */ "inc/t.h"', [], False),
        ("#include HEADER", ['-DHEADER="inc/t.h"'], False),
    ],
)
def test_an_edited_header_is_noticed(compiles, text, options, cached):
    write("inc/t.h", INT)
    assert type_of(text, *options) == "int32"
    write("inc/t.h", FLOAT)
    assert type_of(text, *options) == type_of(text, *options) == "float32"
    assert len(compiles) == (2 if cached else 3)


@pytest.mark.parametrize(
    ("text", "options", "cached"),
    [
        ("#if __has_include(<t.h>)", [], True),
        ('#if defined(__has_include) && __has_include ( "inc/t.h" )', [], True),
        ("#ifdef __has_include\n#endif // __has_include\n#if __has_include(<t.h>)", [], True),
        ("#define NAME <t.h>\n#if __has_include(NAME)", [], False),
        ("#define HAS(name) __has_include(name)\n#if HAS(<t.h>)", [], False),
        ("#if HAS", ["-DHAS=__has_include(<t.h>)"], False),
    ],
)
def test_a_header_that_appears_or_goes_is_noticed(compiles, text, options, cached):
    assert type_of(text + EITHER, "-Iinc", *options) == "int32"
    write("inc/t.h", "")
    assert type_of(text + EITHER, "-Iinc", *options) == "float32"
    Path("inc/t.h").unlink()
    assert type_of(text + EITHER, "-Iinc", *options) == "int32"
    assert len(compiles) == (2 if cached else 3)


def test_a_linked_header_includes_from_beside_the_link():
    write("elsewhere/outer.h", '#include "t.h"\n')
    Path("inc/outer.h").symlink_to("../elsewhere/outer.h")
    for header, expected in ((INT, "int32"), (FLOAT, "float32")):
        write("inc/t.h", header)
        assert type_of('#include "inc/outer.h"') == expected


def test_a_link_that_is_pointed_elsewhere_is_noticed():
    write("int/t.h", INT)
    write("float/t.h", FLOAT)
    text = '#if 0\n#include "int/t.h"\n#include "float/t.h"\n#endif\n#include "link/t.h"'
    for target in ("int", "float"):
        Path("link").symlink_to(target)
        assert type_of(text) == f"{target}32"
        Path("link").unlink()


def test_headers_may_include_each_other(compiles):
    write("inc/t.h", f'#ifndef ONCE\n#define ONCE\n#include "../inc/t.h"\n{INT}#endif\n')
    assert type_of('#include "inc/t.h"') == type_of('#include "inc/t.h"') == "int32"
    assert len(compiles) == 1


def test_a_header_that_only_the_toolkit_includes_is_followed(tmp_path, monkeypatch):
    write("toolkit/vendor.h", "#if 0\n#include MACRO\n#endif\n#include <t.h>\n")
    monkeypatch.setattr(compiler, "_system_folders", lambda: (tmp_path / "toolkit",))
    for header, expected in ((INT, "int32"), (FLOAT, "float32")):
        write("inc/t.h", header)
        assert type_of("#include <vendor.h>", "-Iinc") == expected
    assert len(list(Path("cache").iterdir())) == 2


@pytest.mark.parametrize("undone", [False, True])
def test_a_header_edited_during_the_compile_does_not_spoil_the_cache(monkeypatch, undone):
    real = compiler._compile

    def compile_while_editing(*args):
        write("inc/t.h", FLOAT)
        result = real(*args)
        if undone:
            write("inc/t.h", INT)
        return result

    write("inc/t.h", INT)
    monkeypatch.setattr(compiler, "_compile", compile_while_editing)
    assert type_of('#include "inc/t.h"') == "float32"
    monkeypatch.setattr(compiler, "_compile", real)
    write("inc/t.h", INT)
    assert type_of('#include "inc/t.h"') == "int32"


@pytest.mark.parametrize("options", [["--use-pch=a.pch"], ["-pch"], ["--new-option", "a.txt"]])
def test_an_option_that_may_name_another_file_turns_the_cache_off(monkeypatch, options):
    real = compiler._compile
    monkeypatch.setattr(
        compiler, "_compile", lambda source, given, names: real(source, given[-1:], names)
    )
    assert type_of(INT, *options) == "int32"
    assert not Path("cache").exists()
