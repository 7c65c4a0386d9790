"""Runs the code of the docs' pages on one topic each, and the guide's shared fixtures."""

import ast
import asyncio

import numpy as np
import pytest
from project.test_docs import blocks
from support import child_environment, run_python

import asyncuda


def test_the_page_on_scripts_and_threads(device):
    child = run_python(device, "-W", "error", "-c", "".join(blocks("docs/blocking.md", "python")))
    assert (child.returncode, child.stderr) == (0, "")


@pytest.mark.asyncio
async def test_the_page_on_watching_a_device(gpu):
    names = {"asyncio": asyncio, "np": np, "asyncuda": asyncuda, "gpu": gpu}
    for block in blocks("docs/production.md", "python"):
        await eval(compile(block, "production.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    assert list(await gpu.download(names["here"])) == [0, 1, 2, 3]


@pytest.mark.asyncio
async def test_the_page_on_serving(gpu):
    pytest.importorskip("torch")
    names = {"asyncio": asyncio, "np": np, "asyncuda": asyncuda, "gpu": gpu}
    for block in blocks("docs/serving.md", "python"):
        await eval(compile(block, "serving.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    expected = names["table"].weight[7:12].mean(0).tolist()
    assert names["answer"]["mean"].tolist() == pytest.approx(expected, abs=1e-5)


def test_the_page_on_training(device, tmp_path):
    pytest.importorskip("torch")
    code = "".join(blocks("docs/training.md", "python"))
    child = run_python(device, "-c", f"import os; os.chdir({str(tmp_path)!r})\n{code}")
    assert child.returncode == 0 and (tmp_path / "checkpoint.pt").exists(), child.stderr


def test_the_guides_ways_to_share_a_device(device, pytester, monkeypatch):
    for name in ("PYTHONPATH", "ASYNCUDA_DEVICE"):
        monkeypatch.setenv(name, child_environment(device)[name])
    ways = [block for block in blocks("docs/guide.md", "py") if "module_gpu" in block]
    header = "import numpy as np, pytest, pytest_asyncio\n"
    pytester.makepyfile(**{f"test_{number}": header + way for number, way in enumerate(ways)})
    result = pytester.runpytest_subprocess("-p", "no:asyncuda", "-p", "asyncuda.pytest_plugin")
    result.assert_outcomes(passed=3)  # anyio's runs on asyncio and on trio.
