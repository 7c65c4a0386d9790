"""Running programs in a child process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def child_environment(device):
    paths = [str(ROOT / "tests"), str(ROOT), os.environ.get("PYTHONPATH", "")]
    name = str(device) if isinstance(device, int) else "sim"
    return {**os.environ, "ASYNCUDA_DEVICE": name, "PYTHONPATH": os.pathsep.join(paths)}


def run_python(device, *arguments, timeout=90):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=child_environment(device),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run_child(device, program):
    """For programs that end the process or lose its device."""
    prelude = "import asyncio, os, sys, numpy as np, pytest, asyncuda\nfrom support import *\n"
    return run_python(device, "-c", prelude + textwrap.dedent(program))
