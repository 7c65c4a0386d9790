"""Asks pip whether installing the given wheel beside PyTorch would replace any of its packages.

PyTorch's packages take gigabytes, so only their metadata is installed, which is all that pip reads.
"""

import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

# A release for each of CUDA 12.4, 12.8 and 13.0, and our extra for it. 2.10 pins the bindings too.
CASES = {"2.6.0": "[cu12]", "2.10.0": "[cu12]", "2.14.1": ""}


def would_install(environment: Path, requirement: str) -> dict[str, dict]:
    pip = [sys.executable, "-m", "pip", "--python", environment, "install", "--quiet"]
    report = subprocess.check_output([*pip, "--dry-run", "--report", "-", requirement])
    packages = (each["metadata"] for each in json.loads(report)["install"])
    return {each["name"].lower().replace("-", "_"): each for each in packages}


def install_metadata(environment: Path, name: str, metadata: dict) -> None:
    [site] = environment.glob("lib/*/site-packages")
    folder = site / f"{name}-{metadata['version']}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {metadata['version']}"]
    lines += [f"Provides-Extra: {each}" for each in metadata.get("provides_extra", ())]
    lines += [f"Requires-Dist: {each}" for each in metadata.get("requires_dist", ())]
    folder.mkdir()
    (folder / "METADATA").write_text("\n".join(lines) + "\n")


for release, extra in CASES.items():
    with tempfile.TemporaryDirectory() as folder:
        environment = Path(folder)
        venv.create(environment)
        theirs = would_install(environment, f"torch=={release}")
        if not (nvrtc := [each for name, each in theirs.items() if "nvrtc" in name]):
            sys.exit(f"pip offers no CUDA build of torch {release}, so this would show nothing.")
        for name, metadata in theirs.items():
            install_metadata(environment, name, metadata)
        ours = would_install(environment, sys.argv[1] + extra)
    beside = f"asyncuda{extra} beside torch {release}, with NVRTC {nvrtc[0]['version']},"
    if replaced := sorted(ours.keys() & theirs.keys()):
        sys.exit(f"{beside} replaces {', '.join(replaced)}.")
    print(f"{beside} replaces none of its {len(theirs)} packages.")
