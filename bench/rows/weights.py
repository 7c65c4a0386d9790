"""Loading a model, as examples/load_weights.py does."""

import importlib.util
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..context import Context, GiB, noise
from ..results import Row
from ..timing import OURS, Contestant, race

_EXAMPLES = Path(__file__).parents[2] / "examples"
_TENSORS = 128


async def weights(bench: Context) -> Row:
    row = Row("A 2 GiB safetensors file in the page cache, to PyTorch tensors on the GPU")
    if not all(importlib.util.find_spec(name) for name in ("torch", "safetensors", "ml_dtypes")):
        return Row(f"{row.work}: left out, since it needs torch, safetensors and ml_dtypes")
    import safetensors.numpy
    import safetensors.torch

    sys.path.append(str(_EXAMPLES))
    example = importlib.import_module("load_weights")
    data = noise(bench.scaled(2 * GiB)).reshape(_TENSORS, -1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        safetensors.numpy.save_file({f"layer {n}": each for n, each in enumerate(data)}, path)

        async def ours() -> Any:
            return await example.load(bench.gpu, example.map_file(path), int)

        async def theirs() -> Any:
            return safetensors.torch.load_file(path, device="cuda")

        async def check(who: str, tensors: dict[str, Any]) -> None:
            for n in range(_TENSORS if who == OURS else 1):
                await bench.check(data[n], OURS, await bench.gpu.download(tensors[f"layer {n}"]))

        contestants: dict[str, Contestant] = {OURS: ours}
        if bench.torch:
            contestants["safetensors.torch.load_file"] = theirs
        timings = await race(contestants, check, rounds=5, budget=1)
    timings.report_speed(row, "2 GiB", data.nbytes)
    if speedup := timings.speedup():
        row.at_least("times safetensors.torch.load_file", speedup, 3)
    return row
