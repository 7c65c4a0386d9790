"""Measures asyncuda beside PyTorch, CuPy, JAX and the bare link: `python -m bench`."""
