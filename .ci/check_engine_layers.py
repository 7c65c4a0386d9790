"""Checks that the engine's files include only from lower layers, and that headers compile alone."""

import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ENGINE = Path(__file__).parent.parent / "engine"
LAYERS = {"python": 1, ".": 2, "transfer": 3, "streams": 4, "order": 4, "memory": 4, "base": 5}


def wrong_includes(path: Path) -> list[str]:
    own, text = str(path.parent.relative_to(ENGINE)), path.read_text()
    headers = re.findall(r'^#include "(.*)"', text, re.MULTILINE)
    problems = [
        f"{path} includes {header}, which is not in a lower layer"
        for header in headers
        if (folder := str(Path(header).parent)) != own and LAYERS[folder] <= LAYERS[own]
    ]
    if "<Python.h>" in text and own != "python":
        problems.append(f"{path} includes Python.h outside engine/python")
    return problems


def compile_alone(header: Path) -> list[str]:
    python = sysconfig.get_path("include")
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{ENGINE}", f"-I{python}", "-xc++", "-"]
    source = f'#include "{header}"'
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    return [f"{header} does not compile alone:\n{result.stderr}"] if result.returncode else []


headers = sorted(ENGINE.rglob("*.h"))
with ThreadPoolExecutor() as pool:
    found = [
        *map(wrong_includes, [*headers, *ENGINE.rglob("*.cpp")]),
        *pool.map(compile_alone, headers),
    ]
sys.exit("\n".join(problem for each in found for problem in each) or None)
