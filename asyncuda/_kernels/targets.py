"""Chooses what NVRTC compiles for, also when the GPU is newer than it is."""

from collections.abc import Collection

from .._cuda.versions import Version, install_command
from .._errors import CompileError

_FIRST_WITH_FAMILIES = Version(12, 9)
_FIRST_FAMILY = 100
_OLDEST_IN_CUDA_12 = 50


def choose_target(capability: tuple[int, int], known: Collection[int], nvrtc: Version) -> str:
    """The GPU's own machine code, else its family's, else PTX for the driver to compile."""
    major, minor = capability
    own, family = 10 * major + minor, 10 * major
    if own in known:
        return f"sm_{own}"
    if family in known:
        # Code for the first of a family runs on the rest. The "f" adds what only they can do.
        has_features = family >= _FIRST_FAMILY and nvrtc >= _FIRST_WITH_FAMILIES
        return f"sm_{family}{'f' * has_features}"
    if older := [each for each in known if each < own]:
        return f"compute_{max(older)}"
    way_out = f"; run: {install_command(12)}" if own >= _OLDEST_IN_CUDA_12 else "."
    raise CompileError(
        f"This GPU is sm_{own}, and NVRTC {nvrtc} compiles for nothing before "
        f"sm_{min(known)}{way_out}"
    )
