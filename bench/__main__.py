import argparse
import asyncio
import dataclasses
import datetime
import gc
import json
import platform
import re
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import asyncuda

from .context import Context, GiB
from .link import Link
from .peers import installed_peers
from .results import Row, describe, number
from .rows import ROWS


def describe_machine(bench: Context) -> dict[str, Any]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    simulated = bench.gpu.simulated
    return {
        "date": datetime.date.today().isoformat(),
        "simulated": simulated,
        "gpu": "simulator" if simulated else asyncuda.devices()[bench.gpu.ordinal].name,
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": bench.cores,
        "python": platform.python_version(),
        "peers": {peer.name: peer.version for peer in bench.peers},
    }


def print_row(name: str, row: Row, seconds: float) -> None:
    print(f"\n{name}: {row.work} ({seconds:.0f} s)")
    for figure in row.figures:
        cores = "" if figure.cores is None else f"{figure.cores:5.1f} cores"
        print(
            f"  {figure.case:22} {figure.who:38} {number(figure.value):>8} {figure.unit:8} {cores}"
        )
    for verdict in row.verdicts:
        print(f"  {describe(verdict)}", flush=True)


async def measure(names: list[str], smoke: bool, path: Path) -> int:
    async with asyncuda.open("sim" if smoke else None) as gpu:
        if gpu.simulated:
            print("On the simulator: this shows that the rows run, and its figures mean nothing.")
            bench = await Context.make(gpu, None, [])
        else:
            bench = await Context.make(gpu, Link(gpu.ordinal, GiB), installed_peers())
        results: dict[str, Any] = {"machine": describe_machine(bench), "rows": {}}
        print(results["machine"])
        for name in names:
            gc.collect()
            gc.freeze()  # Or every full collection would walk the peers' modules and models.
            gpu._pool.collect()  # Or this row would pay for taking back the last one's arrays.
            start = time.perf_counter()
            try:
                # Each thread keeps an OpenMP team, and leftover teams would halve PyTorch's speed.
                with ThreadPoolExecutor() as threads:
                    asyncio.get_running_loop().set_default_executor(threads)
                    row = await ROWS[name](bench)
            except Exception:
                print(f"\n{name} FAILED:\n{traceback.format_exc()}")
                continue
            print_row(name, row, time.perf_counter() - start)
            results["rows"][name] = dataclasses.asdict(row)
            path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    print(f"\nWrote {path}")
    return 0 if len(results["rows"]) == len(names) else 1


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description="Measure asyncuda on a GPU.")
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default, all")
    parser.add_argument("--json", type=Path, default=Path("out/bench.json"), help="for the results")
    parser.add_argument("--smoke", action="store_true", help="run tiny sizes on the simulator")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    names = list(dict.fromkeys(arguments.rows or ROWS))
    try:
        return asyncio.run(measure(names, arguments.smoke, arguments.json))
    except asyncuda.NoDeviceError as error:
        print(f"The benchmark needs a GPU; --smoke only checks that it runs. {error}")
        return 1


sys.exit(main())
