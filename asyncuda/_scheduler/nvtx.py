"""Names traced operations in NVIDIA's profilers."""

import importlib
import os


class Ranges:
    """An NVTX range for each operation, from its call until its end is seen."""

    def __init__(self) -> None:
        self._nvtx = importlib.import_module("nvtx")
        self._open: dict[int, object] = {}

    def start(self, id: int, name: str, kind: str, nbytes: int) -> None:
        self._open[id] = self._nvtx.start_range(
            name, domain="asyncuda", category=kind, payload=nbytes
        )

    def end(self, id: int) -> None:
        if id in self._open:
            self._nvtx.end_range(self._open.pop(id))


def ranges_if_profiled() -> Ranges | None:
    """A profiler attaches to NVTX through this variable. Without it, ranges would go nowhere."""
    return Ranges() if os.environ.get("NVTX_INJECTION64_PATH") else None
