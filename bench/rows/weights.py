"""Loading a model, as examples/load_weights.py does."""

import asyncio
import importlib.util
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..context import Context, GiB, MiB, noise
from ..results import Figure, Row
from ..timing import OURS, Contestant, race

_EXAMPLES = Path(__file__).parents[2] / "examples"
_TENSORS = 128
_USUAL = "safetensors.torch.load_file"


def _by_kvikio(kvikio: Any, path: Path) -> dict[str, Any]:
    """One read of the whole file, on as many threads as there are cores."""
    import torch

    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    whole = torch.empty(path.stat().st_size - 8 - size, dtype=torch.uint8, device="cuda")
    with kvikio.CuFile(str(path), "r") as file:
        file.read(whole, file_offset=8 + size)
    return {
        name: whole[slice(*entry["data_offsets"])].view(torch.float32)
        for name, entry in header.items()
    }


def _by_fastsafetensors(library: Any, path: Path) -> dict[str, Any]:
    loader = library.SafeTensorsFileLoader(None, "cuda:0", nogds=True, bbuf_size_kb=64 * 1024)
    loader.add_filenames({0: [str(path)]})
    files = loader.copy_files_to_device(max_copy_block_size=128 * MiB)  # A thread for each block.
    tensors = {name: files.get_tensor(name).clone() for name in loader.get_keys()}
    files.close()
    loader.close()
    return tensors


_PEERS: dict[str, tuple[str, Callable[[Any, Path], Any]]] = {
    _USUAL: ("safetensors.torch", lambda library, path: library.load_file(path, device="cuda")),
    "kvikio": ("kvikio", _by_kvikio),
    "fastsafetensors": ("fastsafetensors", _by_fastsafetensors),
}


async def weights(bench: Context) -> Row:
    row = Row("A 2 GiB safetensors file in the page cache, to PyTorch tensors on the GPU")
    if not all(importlib.util.find_spec(name) for name in ("torch", "safetensors", "ml_dtypes")):
        return Row(f"{row.work}: left out, since it needs torch, safetensors and ml_dtypes")
    import safetensors.numpy

    os.environ.setdefault("KVIKIO_NTHREADS", str(bench.cores))
    os.environ.setdefault("KVIKIO_COMPAT_MODE", "ON")  # The file is in the page cache.
    os.environ.setdefault("FASTSAFETENSORS_ODIRECT", "0")
    sys.path.append(str(_EXAMPLES))
    example = importlib.import_module("load_weights")
    data = noise(bench.scaled(2 * GiB)).reshape(_TENSORS, -1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        safetensors.numpy.save_file({f"layer {n}": each for n, each in enumerate(data)}, path)

        async def ours() -> Any:
            return await example.load(bench.gpu, example.map_file(path), int)

        async def check(who: str, tensors: dict[str, Any]) -> None:
            for n in range(_TENSORS) if who == OURS else (0, _TENSORS - 1):
                await bench.check(data[n], OURS, await bench.gpu.download(tensors[f"layer {n}"]))

        contestants: dict[str, Contestant] = {OURS: ours}
        for who, (module, load) in _PEERS.items() if bench.torch else ():
            if importlib.util.find_spec(module):
                contestants[who] = partial(
                    asyncio.to_thread, load, importlib.import_module(module), path
                )
        for who, run in contestants.items():
            start = time.perf_counter()
            await run()
            row.figures.append(
                Figure("first call", who, data.nbytes / (time.perf_counter() - start) / 1e9, "GB/s")
            )
        timings = await race(contestants, check, rounds=5, budget=0.5)
    timings.report_speed(row, "later calls", data.nbytes)
    if speedup := timings.speedup(_USUAL):
        row.at_least(f"later calls, times {_USUAL}", speedup, 3)
    return row
