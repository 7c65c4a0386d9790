"""Sources compile as they would under nvcc, with no headers but those of our dependencies."""

import codecs
import locale
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import asyncuda
from asyncuda._cuda.binaries import kernels_in
from asyncuda._cuda.versions import Version
from asyncuda._kernels import compiler, standard_headers, toolkit
from asyncuda._kernels.targets import choose_target

ENDS = ("MIN", "MAX")
STANDARD = sorted(path.name for path in standard_headers.FOLDER.iterdir())


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(text, *options, path=None, capability=(9, 0)):
    return compiler.compile_kernel(compiler.Source(text, path), "k", options, capability)


def including(*headers):
    return "".join(f"#include <{header}>\n" for header in headers)


def write_marked(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(codecs.BOM_UTF8 + text.encode())


@pytest.mark.parametrize("stdint_first", [True, False])
@pytest.mark.parametrize(
    ("header", "body"),
    [
        ("mma.h", "nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> f;"),
        ("cooperative_groups.h", "cooperative_groups::this_grid().sync();"),
        ("cuda/std/cstdint", "*x = cuda::std::uint64_t(1);"),
        ("cuda.h", 'static_assert(sizeof(CUtensorMap) == 128, "");'),
        ("cuda_pipeline.h", "__pipeline_commit();"),
        ("cuda_runtime.h", "*x = make_int2(1, 2).y;"),
    ],
)
def test_cudas_headers_compile_beside_stdint(header, body, stdint_first):
    headers = ("stdint.h", header) if stdint_first else (header, "stdint.h")
    compiled = build(f"{including(*headers)}__global__ void k(int64_t* x, uint64_t) {{ {body} }}")
    assert list(map(str, compiled.parameters)) == ["int64*", "uint64"]


@pytest.mark.parametrize("cuda_first", [True, False])
def test_every_standard_header_compiles_beside_cudas_own(cuda_first):
    cudas = ["cuda/std/cmath", "cuda/std/cfloat", "cuda/atomic", "cuda_bf16.h", "cuda.h"]
    text = including(*(cudas + STANDARD if cuda_first else STANDARD + cudas))
    text += """
    static_assert(std::is_same<std::uint64_t, cuda::std::uint64_t>::value, "");
    static_assert(std::numeric_limits<float>::max() == FLT_MAX, "");
    __global__ void k(float* x) { *x = std::exp(std::forward<float>(1)) + std::abs(*x); }
    """
    assert str(build(text).parameters[0]) == "float32*"


def test_cub_compiles():
    text = """
    #include <cub/block/block_reduce.cuh>
    __global__ void k(float* x) {
        __shared__ cub::BlockReduce<float, 64>::TempStorage room;
        *x = cub::BlockReduce<float, 64>(room).Sum(x[threadIdx.x]);
    }
    """
    compiled = build(text)
    assert kernels_in(compiled.image)[compiled.symbol].static_shared


def test_the_constants_are_those_of_cudas_own_library():
    checks = [
        f"{prefix}_{macro} == limits<{kind}>::{member}"
        for prefix, kind in (("FLT", "float"), ("DBL", "double"))
        for macro, member in (
            *(("MAX", "max()"), ("MIN", "min()"), ("EPSILON", "epsilon()")),
            *(("DIG", "digits10"), ("MANT_DIG", "digits"), ("TRUE_MIN", "denorm_min()")),
            *(("MIN_EXP", "min_exponent"), ("MAX_EXP", "max_exponent")),
            *(("MIN_10_EXP", "min_exponent10"), ("MAX_10_EXP", "max_exponent10")),
        )
    ]
    signed = {"SHRT": "short", "INT": "int", "LONG": "long", "LLONG": "long long"}
    signed |= {"INT8": "char", "INT16": "short", "INT32": "int", "INT64": "long"}
    for prefix, kind in signed.items():
        checks += [f"{prefix}_{end} == limits<signed {kind}>::{end.lower()}()" for end in ENDS]
        checks += [f"U{prefix}_MAX == limits<unsigned {kind}>::max()"]
    checks += ["INFINITY > limits<double>::max()", "HUGE_VAL > limits<double>::max()"]
    # Our values are taken first, because CUDA's header defines the same macros.
    text = including("float.h", "limits.h", "math.h", "stdint.h")
    text += "".join(f"constexpr auto v{i} = {c.split()[0]};\n" for i, c in enumerate(checks))
    text += "#include <cuda/std/limits>\n"
    text += "template <class T> using limits = cuda::std::numeric_limits<T>;"
    text += "".join(
        f'static_assert(v{i} {check.partition(" ")[2]}, "{check}");\n'
        for i, check in enumerate(checks)
    )
    assert build(text + "__global__ void k() {}").parameters == ()


def test_what_nvcc_includes_by_itself_needs_no_include():
    text = """
    __global__ void k(float* x, uint32_t n, std::size_t) {
        *x = n < INT_MAX ? std::sqrt(M_PI) : -INFINITY + FLT_MAX + offsetof(float2, y);
    }
    """
    assert list(map(str, build(text).parameters)) == ["float32*", "uint32", "uint64"]
    with pytest.raises(asyncuda.CompileError, match='"typo" is undefined') as caught:
        build(text.replace("n <", "typo <"))
    assert 'INFINITY" is' not in str(caught.value)


def test_a_header_that_was_not_asked_for_is_never_the_users():
    Path("math.h").write_text("#error")
    assert build("__global__ void k(float* x) { *x = std::exp(M_PI); }", "-I.").parameters


def test_a_source_may_define_those_names_itself():
    text = """
    constexpr float M_PI = 3, INFINITY = 1e30f;
    typedef unsigned short uint32_t;
    __global__ void k(uint32_t) {}
    """
    assert str(build(text).parameters[0]) == "uint16"


def test_int64_is_long_as_under_nvcc():
    text = (
        "#include <stdint.h>\n__global__ void k(long* x, int64_t* y) { x = y; *x = min(*y, 1L); }"
    )
    assert len(build(text).parameters) == 2


def test_a_users_own_math_header_comes_first():
    Path("math.h").write_text("typedef short T;")
    assert str(build("#include <math.h>\n__global__ void k(T) {}", "-I.").parameters[0]) == "int16"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('#include "inc/a.h"', []),
        ("#include <a.h>", ["-I", "inc"]),
        ('#include "HERE/inc/a.h"', []),
        ("", ["-include", "inc/a.h"]),
        ("", ["--pre-include=HERE/inc/a.h"]),
        ('#include "link/a.h"\n#include <a.h>\n#include "inc/../inc/a.h"', ["-Ilink"]),
    ],
)
def test_headers_may_start_with_a_byte_order_mark(tmp_path, text, options):
    write_marked("inc/a.h", '#pragma once\n#include "../more/b.h"\nstruct Once {};\n')
    Path("link").symlink_to("inc")
    text, *options = (each.replace("HERE", str(tmp_path)) for each in (text, *options))
    for kind, expected in (("int", "int32"), ("uint8_t", "uint8")):
        write_marked("more/b.h", f"typedef {kind} T;\n")
        compiled = build(text + "\n__global__ void k(T) {}", *options)
        assert str(compiled.parameters[0]) == expected


def test_an_error_in_a_marked_header_names_the_users_file(tmp_path):
    write_marked("a.h", "// one\nmissing x;\n")
    with pytest.raises(asyncuda.CompileError, match=rf"\n{tmp_path}/a.h\(2\): error"):
        build('#include "a.h"', path=tmp_path / "k.cu")
    with pytest.raises(asyncuda.CompileError, match="byte order mark; save it without"):
        build('#define NAME "a.h"\n#include NAME', path=tmp_path / "k.cu")


def test_compiling_leaves_the_threads_locale_alone():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(build, "__global__ void k(char, short, char) {}").result()
        assert thread.submit(locale.getencoding).result() == locale.getencoding()


def test_a_missing_package_of_headers_is_named(monkeypatch):
    monkeypatch.setattr(toolkit, "header_folders", tuple)
    with pytest.raises(asyncuda.CompileError, match=r"such as <cuda_fp16.h>.*run: pip install"):
        build("#include <mma.h>\n__global__ void k() {}")


@pytest.mark.parametrize(
    ("capability", "known", "nvrtc", "target"),
    [
        ((10, 3), (90, 100, 103), (13, 0), "sm_103"),
        ((10, 7), (90, 100, 103), (13, 0), "sm_100f"),
        ((12, 1), (90, 100, 120), (12, 8), "sm_120"),
        ((8, 8), (80, 86, 87, 90), (12, 9), "sm_80"),
        ((10, 0), (80, 90), (12, 4), "compute_90"),
        ((11, 0), (90, 100, 103, 120), (12, 9), "compute_103"),
    ],
)
def test_the_target_is_the_gpus_own_or_its_familys_or_ptx(capability, known, nvrtc, target):
    assert choose_target(capability, known, Version(*nvrtc)) == target


def test_options_that_give_no_code_are_refused():
    with pytest.raises(asyncuda.CompileError, match="neither machine code nor PTX"):
        build("__global__ void k() {}", "-dlto")


def test_a_gpu_older_than_nvrtc_is_sent_to_cuda_12():
    with pytest.raises(asyncuda.CompileError, match=r"sm_70.*before sm_75.*asyncuda\[cu12\]"):
        choose_target((7, 0), (75, 80), Version(13, 0))


def test_nvrtc_compiles_for_gpus_that_it_does_not_know():
    text, newest = "__global__ void k(int* x) { *x = 1; }", max(toolkit.architectures()) // 10
    of_a_family, beyond = build(text, capability=(newest, 9)), build(text, capability=(99, 0))
    assert of_a_family.image.startswith(b"\x7fELF")
    assert b".entry" in beyond.image
    assert beyond.parameters == of_a_family.parameters


KERNEL = "__global__ void k(uint* x, ushort y, ulong z) { *x = y + z; }\n"


def test_the_short_names_of_unsigned_types():
    assert len(build(KERNEL).parameters) == 3
    own = "#include <stddef.h>\ntypedef char uint, ushort, ulong;\n"
    assert [str(each) for each in build(own + KERNEL).parameters][1:] == ["char", "char"]


@pytest.mark.parametrize(
    "host_part",
    [
        "#include <iostream>\n",
        "#include <cublas_v2.h>\n",
        "#include <torch/extension.h>\n",
        "int main() { float* x; cudaMalloc(&x, 4); }\n",
    ],
)
def test_a_files_host_part_is_named_first(host_part):
    with pytest.raises(asyncuda.CompileError, match="^Only device code.*remove.*cubin"):
        build(host_part + KERNEL)


def test_curand_compiles_or_its_package_is_named():
    text = "#include <curand_kernel.h>\n__global__ void k(float* x) {"
    text += "curandState s; curand_init(1, 0, 0, &s); *x = curand_uniform(&s); }"
    if any((folder / "curand_kernel.h").exists() for folder in toolkit.header_folders()):
        assert build(text).image
    else:
        with pytest.raises(asyncuda.CompileError, match="pip install nvidia-curand"):
            build(text)


@pytest.mark.anyio
async def test_files_as_editors_save_them(gpu):
    path, text = Path("k.cu"), f"// A comment.\n{KERNEL}"
    path.write_text(text, newline="\r")
    assert (await gpu.kernel(path, "k")).name == "k"
    path.write_text(text, "utf-16")
    with pytest.raises(asyncuda.CompileError, match="UTF-16, save it as UTF-8"):
        await gpu.kernel(path, "k")
    path.write_text(text.replace(" {", "\N{NO-BREAK SPACE}{"), "utf-8")
    with pytest.raises(asyncuda.CompileError, match="no-break space"):
        await gpu.kernel(path, "k")
