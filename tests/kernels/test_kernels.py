import struct

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import nvrtc
from support import add_twin, assert_same, noise, only_simulated

import asyncuda
from asyncuda._cuda import binaries
from asyncuda._kernels import compiler, toolkit

pytestmark = pytest.mark.anyio

ADD = """
__global__ void add(const float* x, float* y, int n, float value) {
    if (threadIdx.x < n) y[threadIdx.x] = x[threadIdx.x] + value;
}
"""
SIGNATURE = "const float* x, float* y, int n, float value"


async def assert_adds(gpu, kernel, expected=2):
    x = await gpu.upload(noise(8))
    kernel.launch(x, x, 8, 2.0, grid=1, block=8)
    assert_same(await gpu.download(x), noise(8) + expected)


def build(gpu, kind):
    architecture = "{}{}".format(*gpu._resources.info.compute_capability)
    toolkit.nvrtc_version()  # Loads the NVRTC that goes with the bindings.
    _, program = nvrtc.nvrtcCreateProgram(ADD.encode(), b"add.cu", 0, [], [])
    with toolkit.keeping_locale():
        nvrtc.nvrtcCompileProgram(program, 1, [f"-arch=sm_{architecture}".encode()])
    if kind == "ptx":
        return compiler._fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0")
    cubin = compiler._fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    if kind == "cubin":
        return cubin
    cubin += bytes(-len(cubin) % 8)
    is_elf, linux_64_bit = 2, 0x11
    member = struct.pack(
        "<HHIQ8xHHI8xQ16x", is_elf, 0x101, 64, len(cubin), 8, 1, int(architecture), linux_64_bit
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 64 + len(cubin)) + member + cubin


@pytest.mark.parametrize("kind", ["cu", "ptx", "cubin", "fatbin"])
async def test_files_and_bytes(gpu, tmp_path, kind):
    data = ADD.encode() if kind == "cu" else build(gpu, kind)
    path = tmp_path / f"add.{kind}"
    path.write_bytes(data)
    for source in (path, data):
        await assert_adds(gpu, await gpu.kernel(source, "add", signature=SIGNATURE, cpu=add_twin))
    with pytest.raises(asyncuda.CompileError, match="'sub'. There are: add"):
        await gpu.kernel(path, "sub", signature=SIGNATURE)


async def test_a_binary_is_checked_against_its_signature(gpu):
    cubin = build(gpu, "cubin")
    with pytest.raises(TypeError, match="signature="):
        await gpu.kernel(cubin, "add")
    with pytest.raises(ValueError, match=r"\[8, 8, 4, 4\] bytes"):
        await gpu.kernel(cubin, "add", signature="float* x, float* y, long n, float value")
    with pytest.raises(ValueError, match="C\\+\\+ parameters"):
        await gpu.kernel(cubin, "add", signature="flot* x")
    with pytest.raises(asyncuda.CompileError, match="cut short"):
        await gpu.kernel(cubin[: len(cubin) // 2], "add", signature=SIGNATURE)


async def test_templates_namespaces_headers_and_options(gpu):
    source = """
    #include <cuda_fp16.h>
    #include <stdint.h>
    namespace ops {
    template <class T> __global__ void scale(T* __restrict__ x, uint8_t n, T factor) {
        if (threadIdx.x < n) x[threadIdx.x] *= factor * T(EXTRA);
    }
    }
    """

    def twin(x, n, factor):
        x *= 3 * factor

    kernel = await gpu.kernel(source, "ops::scale<__half>", options=["-DEXTRA=3"], cpu=twin)
    x = await gpu.upload(np.arange(8, dtype=np.float16))
    kernel.launch(x, 8, 0.5, grid=(1, 1), block=(8,))
    assert_same(await gpu.download(x), np.arange(8, dtype=np.float16) * 1.5)


async def test_every_kind_of_value_arrives(gpu):
    source = """
    #include <cuda_bf16.h>
    struct Pair { char a; double b; };
    enum class Mode : short { kOff, kOn };
    __global__ void echo(double* out, char c, Pair pair, bool flag, unsigned long long big,
                         float2 point, __nv_bfloat16 half, Mode mode, const void* null) {
        double all[] = {double(c), double(pair.a), pair.b, double(flag), double(big), point.x,
                        point.y, double(float(half)), double(mode), double(null == nullptr)};
        for (int i = 0; i < 10; ++i) out[i] = all[i];
    }
    """

    def twin(out, c, pair, flag, big, point, half, mode, null):
        out[:] = [c, pair["a"], pair["b"], flag, big, *point, half, mode, null is None]

    kernel, out = await gpu.kernel(source, "echo", cpu=twin), gpu.zeros(10, np.float64)
    pair = np.array((3, 4.5), np.dtype([("a", "i1"), ("b", ">f8")], align=True))
    arguments = [out, -7, pair, True, 2**63, (1, 2.5), ml_dtypes.bfloat16(1.5), np.int64(1), None]
    kernel.launch(*arguments, grid=1, block=1)
    pair["a"] = 99
    assert list(await gpu.download(out)) == [-7, 3, 4.5, 1, 2**63, 1, 2.5, 1.5, 1, 1]

    for index, value, message in [
        (2, np.zeros((), "i1,f8"), "9 bytes.*align=True"),
        (2, (3, 4.5), "NumPy record"),
        (3, "yes", "True or False"),
        (5, (1, 2, 3), "2 numbers"),
    ]:
        with pytest.raises(TypeError, match=f"argument {index}.*{message}"):
            kernel.launch(*arguments[:index], value, *arguments[index + 1 :], grid=1, block=1)


async def test_dynamic_shared_memory_beyond_the_default(gpu):
    source = """
    __global__ void far(int* out) { extern __shared__ int s[]; s[15000] = 7; *out = s[15000]; }
    """
    kernel, out = await gpu.kernel(source, "far", cpu=lambda out: out.fill(7)), gpu.zeros((), "i4")
    kernel.launch(out, grid=1, block=1, shared=60_004)
    assert await gpu.download(out) == 7


async def test_wrong_launches_raise_at_the_call(gpu):
    kernel, x = await gpu.kernel(ADD, "add", cpu=add_twin), gpu.zeros(8, np.float32)
    freed = gpu.empty_like(x)
    freed.free()
    good = (x, x, 8, 2.0)
    for args, shape, error, message in [
        ((x, x, 8), {}, TypeError, "takes 4 arguments.*3 were"),
        ((x, x, 2**40, 2.0), {}, ValueError, "argument 2.*1,099,511,627,776"),
        ((x, x, 8.0, 2.0), {}, TypeError, "argument 2.*integer, not 8.0"),
        ((x, x, 8, "2"), {}, TypeError, "argument 3.*real number"),
        ((x, x, 8, np.complex64(1j)), {}, TypeError, "argument 3.*real number"),
        (good, {"grid": np.array([2, 2])}, TypeError, "grid x must be an integer"),
        ((x, x, 8, 1e300), {}, ValueError, "argument 3.*cannot hold"),
        ((x, x, x, 2.0), {}, TypeError, "argument 2"),
        ((noise(8), x, 8, 2.0), {}, TypeError, "argument 0.*host memory"),
        ((gpu.wait(), x, 8, 2.0), {}, TypeError, "await it"),
        ((x.ptr, x, 8, 2.0), {}, TypeError, "DeviceArray"),
        ((x, gpu.empty(8, "f8"), 8, 2.0), {}, TypeError, r"float32\*.*float64"),
        ((x, freed, 8, 2.0), {}, ValueError, "freed"),
        (good, {"grid": -1}, ValueError, "grid x.*not -1"),
        (good, {"grid": 1.5}, TypeError, "grid x.*not 1.5"),
        (good, {"grid": (1, 70000)}, ValueError, "grid y.*65,535"),
        (good, {"grid": (1, 1, 1, 1)}, ValueError, "three dimensions"),
        (good, {"block": 2048}, ValueError, "block x.*1,024"),
        (good, {"block": (64, 64)}, ValueError, "4,096 threads"),
        (good, {"shared": 1 << 20}, ValueError, "shared"),
    ]:
        with pytest.raises(error, match=message):
            kernel.launch(*args, **{"grid": 1, "block": 8, **shape})
    assert not (await gpu.download(x)).any()
    await assert_adds(gpu, kernel)


STRUCTS = """
#include <cuda/std/complex>
struct Point { float x, y; };
struct __align__(16) Body { float2 at; float mass; };
struct Ray { struct { double x, y; } from; double along[2]; };
struct Edge { int from; unsigned to; };
struct Mixed { int id; float score; };
class Sealed { float x, y; public: template <class T> constexpr Sealed(T t) : x(t.x), y(t.y) {} };
struct Bits { unsigned low : 3, high : 29; };
union Either { float real; int bits; };
struct Packed { union { uint4 raw; short parts[8]; }; };
struct Tagged { float weight; struct { Either value; } inner; };
struct Table { float entries[5000]; };
"""


@pytest.mark.parametrize(
    ("parameter", "right", "wrong"),
    [
        ("float x[][4]", ["f4", "c8", "f4,f4,f4,f4"], ["f8", "i4", "c16", "S16"]),
        ("const char x[][16]", ["S16", "u1"], ["i4"]),
        ("const volatile short (*x)[2][2]", ["i2"], ["f2"]),
        ("cuda::std::complex<float>* x", ["c8", "f4"], ["f8", "c16"]),
        ("const cuda::std::complex<double>* x", ["c16", "f8"], ["c8"]),
        ("Point* x", ["f4", "c8", "u1", "f4,f4"], ["f8", "f4,f4,f4", "i4", "f2"]),
        ("const Body* x", ["f4", "f4,f4,f4,f4"], ["f8", "c16"]),
        ("Ray* x", ["f8", "c16", "u1"], ["f4", "c8", "i8"]),
        ("Edge x[][2]", ["i4", "u4", "i4,i4"], ["i8", "f4"]),
        ("Mixed* x", ["i4", "f4", "i8", "i4,f4"], ["f8"]),
        ("Sealed* x", ["f4", "u1"], ["f8"]),
        ("Bits* x", ["u4", "u1"], ["f8"]),
        ("Either* x", ["f4", "i4"], ["f8"]),
        ("Packed* x", ["i2", "f2", "u4"], ["f4,f4"]),
        ("Tagged* x", ["f4", "i4"], ["f8"]),
        ("Table* x", ["f4", "u1"], ["f8"]),
    ],
)
async def test_a_pointer_to_several_numbers_takes_only_arrays_of_them(gpu, parameter, right, wrong):
    kernel = await gpu.kernel(f"{STRUCTS}__global__ void k({parameter}) {{}}", "k", cpu=len)
    for dtype in right:
        await kernel.launch(gpu.zeros(8, dtype), grid=1, block=1)
    for dtype in wrong:
        with pytest.raises(TypeError, match="argument 0.*was given an array of"):
            kernel.launch(gpu.zeros(8, dtype), grid=1, block=1)


async def test_a_number_is_no_record_but_an_array_with_no_axes_is_a_number(gpu):
    source = "struct Point { float x, y; }; __global__ void k(Point p) {}"
    with pytest.raises(TypeError, match="one NumPy record"):
        (await gpu.kernel(source, "k", cpu=id)).launch(np.float64(2), grid=1, block=1)
    kernel, x = await gpu.kernel(ADD, "add", cpu=add_twin), gpu.zeros(8, np.float32)
    kernel.launch(x, x, 8, np.array(2, "f4"), grid=1, block=8)
    assert (await gpu.download(x)).tolist() == [2] * 8


async def doubled(x):
    x *= 2


@pytest.mark.parametrize(
    ("twin", "message"), [(lambda x: 2 * x, "a new array"), (doubled, "async")]
)
async def test_a_twin_whose_work_would_be_dropped_is_an_error(twin, message):
    async with asyncuda.open("sim") as gpu:
        kernel = await gpu.kernel("__global__ void k(float* x) {}", "k", cpu=twin)
        with pytest.raises(asyncuda.DeviceLostError, match=message):
            await kernel.launch(gpu.zeros(8, "f4"), grid=1, block=1)


@only_simulated
async def test_a_twin_gets_a_list_as_it_was_at_the_launch(gpu, sim):
    seen, pair = [], [0, 0]
    kernel = await gpu.kernel("__global__ void k(int2 v) {}", "k", cpu=seen.append)
    with sim.paused():
        for pair[0] in range(3):
            kernel.launch(pair, grid=1, block=1)
    await gpu.wait()
    assert seen == [[0, 0], [1, 0], [2, 0]]


async def test_a_compile_error_has_the_users_line_numbers(gpu, tmp_path):
    path = tmp_path / "bad.cu"
    path.write_text("// one\n// two\n__global__ void k() { missing(); }\n")
    with pytest.raises(asyncuda.CompileError, match=r'bad.cu\(3\): error.*"missing"'):
        await gpu.kernel(path, "k")


async def test_a_missing_kernel_lists_those_there_are(gpu):
    source = ADD + 'extern "C" __global__ void c() {}\ntemplate <int N> __global__ void t() {}'
    with pytest.raises(asyncuda.CompileError, match=r"'ad'. There are: add, c, t<...>\.$"):
        await gpu.kernel(source, "ad")


@only_simulated
async def test_mistaken_sources_and_options(gpu):
    with pytest.raises(TypeError, match=r"Path\('add.cu'\)"):
        await gpu.kernel("add.cu", "add")
    with pytest.raises(TypeError, match="in a list"):
        await gpu.kernel(ADD, "add", options="-DN=1")
    with pytest.raises(asyncuda.CompileError, match="--no-such"):
        await gpu.kernel(ADD, "add", options=["--no-such"])
    with pytest.raises(TypeError, match="cpu="):
        (await gpu.kernel(ADD, "add")).launch(None, None, 0, 0, grid=1, block=1)


def test_the_cache_saves_a_compile_but_never_serves_stale_or_damaged_code(tmp_path, monkeypatch):
    monkeypatch.setenv("ASYNCUDA_CACHE_DIR", str(tmp_path / "cache"))
    compiles, real = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *args: compiles.append(1) or real(*args))
    (tmp_path / "outer.h").write_text('#include "type.h"\n')
    source = compiler.Source('#include "outer.h"\n__global__ void k(T) {}', tmp_path / "k.cu")

    def type_with(header):
        (tmp_path / "type.h").write_text(header)
        return str(compiler.compile_kernel(source, "k", (), (9, 0)).parameters[0]), len(compiles)

    assert type_with("typedef int T;") == type_with("typedef int T;") == ("int32", 1)
    assert type_with("typedef float T;") == ("float32", 2)
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert type_with("typedef float T;") == ("float32", 3)
    monkeypatch.setenv("ASYNCUDA_CACHE_DIR", str(tmp_path / "type.h"))  # Not a folder.
    assert type_with("typedef float T;") == ("float32", 4)


@only_simulated
async def test_template_kernels_are_listed_whatever_decorates_them(gpu):
    source = """
    #define BOUNDS(n) __launch_bounds__(n)
    // template <int N> __global__ void commented() {}
    template <class T> __device__ T helper(T x) { return x; }
    template <int N> __global__ void __launch_bounds__((N + 1) * 32) a(int (*rows)[N]) {}
    template <int N = (1 > 0)> __global__ BOUNDS(32) void b (int x) {}
    template <class T> static __global__ void /* f( */ c(T);
    """
    with pytest.raises(asyncuda.CompileError, match=r"There are: a<...>, b<...>, c<...>\.$"):
        await gpu.kernel(source, "missing")


# Each is so long that a search of quadratic cost would outlast the timeout of a test.
@only_simulated
@pytest.mark.parametrize(
    "filler", ["\n", " \n", "/* ", "template < ", "template <> __global__ ", "x", "*/ #include <"]
)
async def test_a_long_source_is_read_in_linear_time(gpu, filler):
    source = f'#define UNUSED R"({filler * 400_000})"\n{ADD}'
    with pytest.raises(asyncuda.CompileError, match="There are: add"):
        await gpu.kernel(source, "missing")


@pytest.mark.parametrize(
    "filler", [b"\n", b".entry a(", b".param ", b".version \n", b".maxntid 1,", b"{.shared .b8 a"]
)
def test_long_ptx_is_read_in_linear_time(filler):
    assert not binaries.is_image(filler * 1_000_000)
    kernels = binaries.kernels_in(b".entry k(.param .u32 n)\n" + filler * 1_000_000)
    assert kernels["k"].parameters == [(0, 4)]
