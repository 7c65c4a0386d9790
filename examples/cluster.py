"""The photo job on Dask. It starts a local cluster unless it is given a scheduler's address.

    python examples/cluster.py [files or folders ...] [--out folder] [--scheduler address]

Files are read and written here, so the workers need no shared disk.
"""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cloudpickle
import photos
from distributed import Client, LocalCluster, as_completed
from photos import Pixels

import asyncuda
import asyncuda.dask

AT_ONCE = 8


async def blur_on_worker(image: Pixels, source: str) -> Pixels:
    gpu = asyncuda.dask.device()
    # After a worker's first task, this finds the kernels compiled and loaded.
    return await photos.blur(gpu, await photos.load_kernels(gpu, source), image)


def blur_files(client: Any, jobs: list[tuple[Path, Path]]) -> photos.Tally:
    tally, source = photos.Tally(), photos.KERNEL.read_text()
    running, waiting = as_completed(), iter(jobs)
    images: dict[Any, tuple[Pixels, Path]] = {}

    def submit_next() -> None:
        for path, target in waiting:
            try:
                image = photos.decode(path)
            except photos.UNREADABLE as error:
                print(f"Skipped {path}: {error}")
                tally.skipped += 1
                continue
            future = client.submit(blur_on_worker, image, source, pure=False)
            images[future] = image, target
            running.add(future)
            return

    for _ in range(AT_ONCE):
        submit_next()
    for future in running:
        image, target = images.pop(future)
        tally.wrong += not photos.check_and_save(image, future.result(), target)
        tally.saved += 1
        submit_next()
    return tally


def main() -> int:
    parser = photos.argument_parser("Blur photographs on a Dask cluster.")
    parser.add_argument("--scheduler", help="such as tcp://127.0.0.1:8786")
    arguments = parser.parse_args()
    jobs = photos.list_jobs(arguments.inputs or photos.sample_photographs(), arguments.out)
    arguments.out.mkdir(parents=True, exist_ok=True)
    cloudpickle.register_pickle_by_value(photos)  # The workers do not have this folder.
    with ExitStack() as stack:
        cluster = arguments.scheduler or stack.enter_context(
            LocalCluster(
                n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
            )
        )
        client = stack.enter_context(Client(cluster))
        has_gpus = all(client.run(asyncuda.devices).values())
        if not has_gpus:
            print("Not every worker has a GPU, so this runs on the simulator.")
        client.register_plugin(asyncuda.dask.DevicePlugin(None if has_gpus else "sim"))
        return blur_files(client, jobs).report(arguments.out)


if __name__ == "__main__":
    sys.exit(main())
