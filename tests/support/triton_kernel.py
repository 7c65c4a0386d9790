"""In a file of its own, since Triton reads a kernel's source and its module's globals."""

import torch
import triton
import triton.language as tl


@triton.jit
def _plus_one(x, y, count: tl.constexpr):
    at = tl.arange(0, count)
    tl.store(y + at, tl.load(x + at) + 1)


def plus_one(x):
    y = torch.empty_like(x)
    _plus_one[(1,)](x, y, len(x))
    return y
