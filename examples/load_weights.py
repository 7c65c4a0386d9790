"""Load a safetensors file into PyTorch tensors on the GPU, straight from a memory map.

python examples/load_weights.py model.safetensors
"""

import argparse
import asyncio
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from any_device import any_device
from numpy.typing import NDArray
from tqdm import tqdm

import asyncuda

Arrays = dict[str, NDArray[Any]]
GROUP_BYTES = 256 << 20
DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "C64": np.complex64,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def map_file(path: Path) -> Arrays:
    """Views of the file, which is read only as they are copied."""
    try:
        file = np.asarray(np.memmap(path, np.uint8, "r"))
        header_end = 8 + int(file[:8].view("<u8")[0])
        if header_end > file.size:
            raise ValueError("its header runs past its end")
        header, data = json.loads(file[8:header_end].tobytes()), file[header_end:]
        header.pop("__metadata__", None)
        return {
            name: data[slice(*entry["data_offsets"])]
            .view(DTYPES[entry["dtype"]])
            .reshape(entry["shape"])
            for name, entry in header.items()
        }
    except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error!r}") from None


def groups(arrays: Arrays) -> Iterator[Arrays]:
    """Each is one operation, and one step of the progress bar."""
    group: Arrays = {}
    size = 0
    for name, array in arrays.items():
        group[name], size = array, size + array.nbytes
        if size >= GROUP_BYTES:
            yield group
            group, size = {}, 0
    yield group


async def load(
    gpu: asyncuda.Device, arrays: Arrays, on_progress: Callable[[int], object]
) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    async with gpu.prefetch(list(groups(arrays)), convert=torch.from_dlpack) as loaded:
        async for group in loaded:
            tensors |= group
            on_progress(sum(tensor.nbytes for tensor in group.values()))
    return tensors


async def main() -> None:
    parser = argparse.ArgumentParser(description="Load a safetensors file onto the GPU.")
    parser.add_argument("path", type=Path)
    try:
        arrays = map_file(parser.parse_args().path)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    total = sum(array.nbytes for array in arrays.values())
    async with any_device() as gpu:
        started = time.perf_counter()
        with tqdm(total=total, unit="B", unit_scale=True) as progress:
            tensors = await load(gpu, arrays, progress.update)
        seconds = time.perf_counter() - started
        print(f"Loaded {len(tensors)} tensors, {total / 1e6:,.0f} MB, in {seconds:.2f} s on {gpu}.")


if __name__ == "__main__":
    asyncio.run(main())
