"""Damaged input to the readers of signatures and cubins."""

from contextlib import suppress

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SOURCE

import asyncuda
from asyncuda._cuda.binaries import kernels_in
from asyncuda._kernels.compiler import Source, compile_kernel
from asyncuda._kernels.signature import parse_probe


@settings(max_examples=300)
@given(st.lists(st.integers(0, 2**64 - 1), max_size=4), st.text(max_size=3), st.integers(0, 80))
def test_the_signature_parser_gives_parameters_or_a_compile_error(codes, junk, at):
    symbol = "_Z14asyncuda_probeI14asyncuda_codesIJ" + "".join(f"Ly{n}E" for n in codes) + "EEEvv"
    with suppress(asyncuda.CompileError):
        assert all(
            each.size and each.alignment for each in parse_probe(symbol[:at] + junk + symbol[at:])
        )


def test_the_cubin_reader_survives_damage():
    cubin = compile_kernel(Source(SOURCE), "add", (), (9, 0)).image
    assert any("add" in symbol for symbol in kernels_in(cubin))
    random = np.random.default_rng(0)
    for _ in range(500):
        damaged = np.frombuffer(cubin, np.uint8).copy()
        damaged[random.integers(4, random.choice([64, len(cubin)]), 8)] = random.integers(0, 256, 8)
        with suppress(ValueError):
            assert isinstance(kernels_in(damaged.tobytes()), dict)
