"""Prints each minimum version that pyproject.toml declares, as a constraint for pip."""

import re
import tomllib
from pathlib import Path

settings = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
project = settings["project"]
for requirements in (
    settings["build-system"]["requires"],
    project["dependencies"],
    *project["optional-dependencies"].values(),
):
    for requirement in requirements:
        if match := re.match(r"([\w.-]+)[^;]*>=\s*([\w.]+)", requirement):
            print(f"{match[1]}=={match[2]}")
