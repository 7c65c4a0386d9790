"""Runs the `python` blocks of docs/kernels.md."""

import ast
import re

import numpy as np
import pytest
from support import ROOT


@pytest.mark.anyio
async def test_the_page_on_kernels(gpu):
    text = (ROOT / "docs/kernels.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    for block in blocks:
        code = compile(block, "kernels.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        await eval(code, {"np": np, "gpu": gpu})
