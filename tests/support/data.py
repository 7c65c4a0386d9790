"""Arrays to copy, and comparing them."""

import numpy as np

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30


def noise(shape, dtype=np.float32, seed=0):
    """Values that differ everywhere, and that float arithmetic with small integers keeps exact."""
    return np.random.default_rng(seed).integers(0, 1 << 20, shape).astype(dtype)


def random_bytes(shape, dtype=np.uint8, seed=0):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(size)), dtype).reshape(shape)


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(actual, expected)
