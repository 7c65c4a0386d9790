"""Compiling, loading and launching kernels."""
