"""Runs the docs' `python` blocks. A `py` block needs a cluster or pytest, so only compiles."""

import ast
import asyncio
import importlib.util
import re

import numpy as np
import pytest
from support import ROOT, run_python

import asyncuda


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.mark.asyncio
async def test_the_guide(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"asyncio": asyncio, "np": np, "asyncuda": asyncuda, "gpu": gpu}
    for block in blocks("docs/guide.md", "py"):
        compile(block, "guide.md", "exec")
    for block in blocks("docs/guide.md", "python"):
        if "torch" in block and not importlib.util.find_spec("torch"):
            continue
        if running := eval(
            compile(block, "guide.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names
        ):
            await running
    assert (tmp_path / "steps.svg").exists()


def test_the_readme(device):
    [example] = blocks("README.md", "python")
    child = run_python(device, "-c", example)
    assert child.stdout == "[0. 2. 4. 6.]\n", child.stderr


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text()
    classes = (
        asyncuda.Batcher,
        asyncuda.Device,
        asyncuda.DeviceArray,
        asyncuda.Graph,
        asyncuda.Kernel,
        asyncuda.Simulator,
    )
    names = [
        *asyncuda.__all__,
        *(name for kind in classes for name in vars(kind) if name[0] != "_"),
    ]
    assert [name for name in names if not re.search(rf"\b{name}\b", reference)] == []
