"""Which versions of the driver, the bindings and NVRTC go together, and how to mend a mismatch."""

from typing import NamedTuple


class Version(NamedTuple):
    major: int
    minor: int

    @classmethod
    def from_code(cls, code: int) -> "Version":
        """CUDA spells 12.4 as 12040."""
        return cls(code // 1000, code % 1000 // 10)

    @property
    def code(self) -> int:
        return 1000 * self.major + 10 * self.minor

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


OLDEST = Version(12, 4)  # The first to tell a kernel's parameters, and to load one on request.
_FIRST_DRIVERS = {12: 550, 13: 580}

# The version of each signature in engine/base/cuda_api.h. Asking for the driver's own version
# instead would get whichever signature is newest. One that is newer than OLDEST may be absent.
ENTRY_POINT_VERSIONS = {
    "cuCtxSetCurrent": 4000,
    "cuCtxPushCurrent": 4000,
    "cuCtxPopCurrent": 4000,
    "cuThreadExchangeStreamCaptureMode": 10010,
    "cuMemcpyHtoDAsync": 3020,
    "cuMemcpyDtoHAsync": 3020,
    "cuMemcpyDtoDAsync": 3020,
    "cuMemcpy2DAsync": 3020,
    "cuMemsetD8Async": 3020,
    "cuLaunchKernel": 4000,
    "cuLaunchKernelEx": 11060,
    "cuEventCreate": 2000,
    "cuEventDestroy": 4000,
    "cuEventRecord": 2000,
    "cuEventQuery": 2000,
    "cuStreamQuery": 2000,
    "cuStreamSynchronize": 2000,
    "cuStreamIsCapturing": 10000,
    "cuPointerGetAttributes": 7000,
    "cuMemCreate": 10020,
    "cuMemRelease": 10020,
    "cuMemMap": 10020,
    "cuMemUnmap": 10020,
    "cuMemSetAccess": 10020,
    "cuMemHostRegister": 6050,
    "cuMemHostUnregister": 4000,
    "cuMemcpyBatchAsync": 12080,
}


def install_command(major: int) -> str:
    """Gets the bindings, NVRTC and the headers for that CUDA."""
    if major <= 12:
        return 'pip install "asyncuda[cu12]"'
    return "pip install nvidia-cuda-nvrtc nvidia-cuda-runtime nvidia-cuda-crt nvidia-cuda-cccl"


def driver_mismatch(driver: Version, bindings: Version) -> str | None:
    """Why the bindings cannot use this driver, and the way out."""
    if driver < OLDEST:
        return (
            f"the driver offers CUDA {driver}, and {OLDEST} is needed; "
            f"upgrade it to {_FIRST_DRIVERS[OLDEST.major]} or later"
        )
    if bindings.major > driver.major:
        return _too_new("cuda-bindings", bindings, driver)
    return None


def nvrtc_mismatch(driver: Version | None, bindings: Version, nvrtc: Version) -> str | None:
    """Why this NVRTC does not suit the driver or the bindings, and the way out."""
    if driver and driver >= OLDEST and nvrtc.major > driver.major:
        return _too_new("NVRTC", nvrtc, driver)
    command = install_command(min(bindings, driver or bindings).major)
    if nvrtc < OLDEST:
        return f"NVRTC is {nvrtc}, and {OLDEST} is needed; run: {command}"
    if nvrtc.major != bindings.major:
        return f"NVRTC is {nvrtc}, but cuda-bindings is {bindings}; run: {command}"
    return None


def _too_new(name: str, version: Version, driver: Version) -> str:
    upgrade = _FIRST_DRIVERS.get(version.major, f"one for CUDA {version.major}")
    return (
        f"{name} is {version}, but the driver offers only CUDA {driver}; upgrade the driver to "
        f"{upgrade} or later, or run: {install_command(driver.major)}"
    )
