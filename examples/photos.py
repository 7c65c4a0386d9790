"""Blur photographs on the GPU, many at a time, and check each result against NumPy.

python examples/photos.py [files or folders ...] [--out folder]
"""

import argparse
import asyncio
import importlib.util
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from any_device import any_device
from numpy.typing import NDArray
from PIL import Image, ImageOps
from tqdm import tqdm

import asyncuda

Pixels = NDArray[Any]  # Height, width and channels, of uint8 or uint16.
KERNEL = Path(__file__).with_name("blur.cu")
PIXEL_TYPES = {"uint8": "unsigned char", "uint16": "unsigned short"}
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
AT_ONCE = 8


def blur_in_numpy(image: Pixels) -> Pixels:
    padded = np.pad(image.astype(np.uint32), ((1, 1), (1, 1), (0, 0)), mode="edge")
    rows = padded[:-2] + 2 * padded[1:-1] + padded[2:]
    return np.asarray((rows[:, :-2] + 2 * rows[:, 1:-1] + rows[:, 2:] + 8) // 16, image.dtype)


def blur_twin(src: Pixels, src_pitch: int, dst: Pixels, *sizes: int) -> None:
    dst[...] = blur_in_numpy(src)


async def load_kernels(gpu: asyncuda.Device, source: Path | str) -> dict[str, asyncuda.Kernel]:
    return {
        dtype: await gpu.kernel(source, f"blur<{pixel}>", cpu=blur_twin)
        for dtype, pixel in PIXEL_TYPES.items()
    }


async def blur(gpu: asyncuda.Device, kernels: dict[str, asyncuda.Kernel], image: Pixels) -> Pixels:
    height, width, channels = image.shape
    x = await gpu.upload(image, row_align=16, row_axis=1)
    y = gpu.empty_like(x, row_align=16, row_axis=1)
    grid = (-(-width * channels // 256), min(height, 65535))
    kernels[x.dtype.name].launch(x, x.pitch, y, y.pitch, *x.shape, grid=grid, block=256)
    return await gpu.download(y)


def decode(path: Path) -> Pixels:
    with Image.open(path) as opened:
        image = ImageOps.exif_transpose(opened)
    if image.mode not in ("L", "LA", "RGB", "RGBA", "I", "F") and not image.mode.startswith("I;16"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = np.atleast_3d(np.asarray(image))
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind == "f" or pixels.min() < 0 or pixels.max() > 65535:
        raise ValueError("its pixels are not 8-bit or 16-bit integers")
    return pixels.astype(np.uint16)


def check_and_save(image: Pixels, blurred: Pixels, path: Path) -> bool:
    Image.fromarray(blurred[..., 0] if blurred.shape[2] == 1 else blurred).save(
        path, compress_level=1
    )
    return np.array_equal(blurred, blur_in_numpy(image))


def sample_photographs() -> list[Path]:
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        sys.exit("Name some images, or install scikit-image for its sample photographs.")
    folder = Path(package.origin).with_name("data")
    return sorted(path for path in folder.iterdir() if path.suffix in (".png", ".jpg"))


def list_jobs(inputs: list[Path], out: Path) -> list[tuple[Path, Path]]:
    """Each source with its result's path, which is no other result's and no source's."""
    sources: list[Path] = []
    for given in inputs:
        if given.is_dir():
            earlier = None if given.resolve() == out.resolve() else out.resolve()
            found = (path for path in sorted(given.rglob("*")) if path.is_file())
            sources += (path for path in found if earlier not in path.resolve().parents)
        else:
            sources.append(given)
    taken, jobs = {source.resolve() for source in sources}, []
    for source in sources:
        target, copy = out / f"{source.stem}-blurred.png", 1
        while target.resolve() in taken:
            copy += 1
            target = out / f"{source.stem}-blurred-{copy}.png"
        taken.add(target.resolve())
        jobs.append((source, target))
    return jobs


@dataclass
class Tally:
    saved: int = 0
    wrong: int = 0
    skipped: int = 0
    pixels: int = 0
    worst_stall: float = 0.0

    def report(self, out: Path) -> int:
        """Returns the exit status."""
        right = self.saved - self.wrong
        print(f"Saved {self.saved} to {out}: {right} match NumPy exactly. Skipped {self.skipped}.")
        return 1 if self.wrong or not self.saved else 0


async def watch_the_loop(tally: Tally) -> None:
    while True:
        due = time.perf_counter() + 0.001
        await asyncio.sleep(0.001)
        tally.worst_stall = max(tally.worst_stall, time.perf_counter() - due)


async def blur_files(gpu: asyncuda.Device, jobs: list[tuple[Path, Path]], tally: Tally) -> None:
    async def blur_file(job: tuple[Path, Path]) -> str | None:
        """Returns a complaint, if there is one."""
        source, target = job
        try:
            image = await asyncio.to_thread(decode, source)
        except UNREADABLE as error:
            tally.skipped += 1
            return f"Skipped {source}: {error}"
        blurred = await blur(gpu, kernels, image)
        is_right = await asyncio.to_thread(check_and_save, image, blurred, target)
        tally.saved += 1
        tally.wrong += not is_right
        tally.pixels += image.shape[0] * image.shape[1]
        return None if is_right else f"WRONG: {target} differs from NumPy's result"

    kernels = await load_kernels(gpu, KERNEL)
    Image.init()  # Imports every codec, which would otherwise hold the GIL in mid-run.
    with tqdm(total=len(jobs), unit="photo") as progress:
        started, watcher = time.perf_counter(), asyncio.create_task(watch_the_loop(tally))
        async with gpu.map(blur_file, jobs, depth=AT_ONCE) as complaints:
            async for complaint in complaints:
                if complaint:
                    progress.write(complaint)
                progress.update()
        watcher.cancel()
    seconds = time.perf_counter() - started
    print(
        f"{tally.saved / seconds:.1f} photos and {tally.pixels / seconds / 1e6:.1f} megapixels a "
        f"second{' on the simulator' * gpu.simulated}, with decoding, checking and saving. "
        f"The loop's worst stall was {tally.worst_stall * 1e3:.1f} ms."
    )


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("inputs", nargs="*", type=Path, help="by default, scikit-image's samples")
    parser.add_argument("--out", type=Path, default=Path("out/photos"))
    return parser


async def main() -> int:
    arguments = argument_parser("Blur photographs on the GPU.").parse_args()
    jobs = list_jobs(arguments.inputs or sample_photographs(), arguments.out)
    arguments.out.mkdir(parents=True, exist_ok=True)
    tally = Tally()
    async with any_device() as gpu:
        print(f"Blurring {len(jobs)} files on {gpu}")
        await blur_files(gpu, jobs, tally)
    return tally.report(arguments.out)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
