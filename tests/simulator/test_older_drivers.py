"""CUDA 12, on a simulator that poses as its driver, and on a library that poses as libcuda."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import SOURCE, add_twin, assert_same, noise, run_python

import asyncuda
from asyncuda._cuda import driver
from asyncuda._cuda.versions import (
    ENTRY_POINT_VERSIONS,
    OLDEST,
    Version,
    driver_mismatch,
    nvrtc_mismatch,
)
from asyncuda._engine import ENTRY_POINTS
from asyncuda._kernels import loading, toolkit

CU12 = 'run: pip install "asyncuda[cu12]"'
FAKE_DRIVER = """
#include <string.h>
static int version(int* number) { *number = VERSION; return 0; }
static int no_device() { return 100; }
int cuGetProcAddress_v2(const char* name, void** function) {
    *function = strcmp(name, "cuDriverGetVersion") ? (void*)no_device : (void*)version;
    return 0;
}
"""


@pytest.fixture
def posing_as(monkeypatch):
    def simulator(version):
        monkeypatch.setenv("ASYNCUDA_SIM_DRIVER", version)
        return asyncuda.Simulator()

    return simulator


@pytest.fixture(scope="module")
def signatures():
    """The versions in which each driver call got a new signature, from CUDA's own header."""
    text = (toolkit.header_folders()[0] / "cudaTypedefs.h").read_text()
    found = {}
    for name, version in re.findall(r"\*PFN_(\w+)_v(\d+)\)", text):
        found.setdefault(name, set()).add(int(version))
    return found


def test_each_entry_point_is_asked_for_by_a_version_that_cuda_has(signatures):
    assert set(ENTRY_POINT_VERSIONS) == set(ENTRY_POINTS)
    for name, version in ENTRY_POINT_VERSIONS.items():
        if version <= OLDEST.code:
            assert version == max(each for each in signatures[name] if each <= OLDEST.code), name
        elif name in signatures:  # Unless the header is older.
            assert version in signatures[name], name


def test_python_calls_nothing_that_the_oldest_driver_lacks(signatures):
    names = set(re.findall(r'"(cu[A-Z]\w+)"', Path(driver.__file__).read_text()))
    names = {name.replace("GraphInstantiate", "GraphInstantiateWithFlags") for name in names}
    known = names & set(signatures)  # CUDA 12's header forgets a few.
    assert len(known) > 30
    assert [name for name in known if min(signatures[name]) > OLDEST.code] == []


@pytest.mark.anyio
@pytest.mark.parametrize(("version", "has_batches"), [("12.4", False), ("12.8", True)])
async def test_scattered_copies_work_with_or_without_batches(posing_as, version, has_batches):
    sim = posing_as(version)
    await assert_scattered_copies_work(sim)
    assert bool(sim._api.calls["cuMemcpyBatchAsync"]) == has_batches


@pytest.mark.anyio
async def test_either_driver_works_when_asked_only_for_what_the_oldest_has(device, monkeypatch):
    used = driver.REAL_DRIVER if isinstance(device, int) else device._backend.driver
    monkeypatch.setattr(used, "version", lambda: OLDEST)
    monkeypatch.setattr(used, "bindings_version", OLDEST)
    await assert_scattered_copies_work(device)


async def assert_scattered_copies_work(device):
    arrays = [noise(100 + n) for n in range(8)]
    async with asyncuda.open(device) as gpu:
        apart = [gpu.empty(2 * each.size, each.dtype)[: each.size] for each in arrays]
        await gpu.upload(arrays, out=apart)
        for result, expected in zip(await gpu.download(apart), arrays, strict=True):
            assert_same(result, expected)


@pytest.mark.anyio
async def test_a_driver_that_is_too_old_is_refused(posing_as):
    with pytest.raises(asyncuda.NoDeviceError, match=r"CUDA 12.2, and 12.4 is needed.*550"):
        await asyncuda.open(posing_as("12.2"))
    with pytest.raises(ValueError, match="such as 12.4, not '550'"):
        posing_as("550")


@pytest.mark.anyio
async def test_code_that_is_too_new_for_the_driver_gets_the_command(posing_as, monkeypatch):
    sim = posing_as("12.4")
    async with asyncuda.open(sim) as gpu:
        monkeypatch.setattr(loading, "nvrtc_version", lambda: Version(13, 0))
        sim._api.call_hooks.append(lambda call: 200 * (call == "cuModuleLoadData"))
        with pytest.raises(asyncuda.CompileError, match=f"NVRTC is 13.0.*{re.escape(CU12)}"):
            await gpu.kernel(SOURCE, "add", cpu=add_twin)


@pytest.mark.parametrize(
    ("versions", "problem"),
    [
        ("13.0 13.5 13.5", None),
        ("13.0 12.9 12.6", None),
        ("12.4 12.9 12.9", None),
        ("12.8 13.0 13.0", f"cuda-bindings is 13.0.*only CUDA 12.8.*580.*{re.escape(CU12)}"),
        ("12.8 12.9 13.0", f"NVRTC is 13.0.*only CUDA 12.8.*{re.escape(CU12)}"),
        ("13.0 12.9 12.1", f"NVRTC is 12.1, and 12.4 is needed; {re.escape(CU12)}"),
        ("13.0 13.0 12.8", "NVRTC is 12.8, but cuda-bindings is 13.0.*install nvidia-cuda-nvrtc "),
        ("11.8 13.0 13.0", "CUDA 11.8, and 12.4 is needed; upgrade it to 550"),
    ],
)
def test_each_mismatch_is_named_with_its_way_out(versions, problem):
    offered, bindings, nvrtc = (Version(*map(int, each.split("."))) for each in versions.split())
    found = driver_mismatch(offered, bindings) or nvrtc_mismatch(offered, bindings, nvrtc)
    assert re.search(problem, found) if problem else found is None


def test_nvrtc_is_of_the_same_cuda_as_the_bindings():
    # In a process of its own, since here another library may have loaded an NVRTC first.
    program = "from asyncuda._kernels import toolkit; print(toolkit.nvrtc_version().major)"
    child = run_python("sim", "-c", program)
    assert child.stdout == f"{driver.REAL_DRIVER.bindings_version.major}\n", child.stderr


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("version", [Version(12, 2), Version(12, 8)], ids=str)
def test_the_command_line_names_a_mismatch(tmp_path, monkeypatch, version):
    command = ["cc", "-xc", "-", "-shared", "-fPIC", f"-DVERSION={version.code}"]
    subprocess.run(
        [*command, "-o", tmp_path / "libcuda.so.1"], input=FAKE_DRIVER.encode(), check=True
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    child = run_python("sim", "-m", "asyncuda")
    assert (child.returncode, child.stderr) == (1, "")
    assert f"Driver for CUDA {version}\n" in child.stdout
    assert ("upgrade it to 550" in child.stdout) == (version < OLDEST)
    needs_cu12 = version >= OLDEST and driver.REAL_DRIVER.bindings_version.major > 12
    assert (CU12 in child.stdout) == needs_cu12
