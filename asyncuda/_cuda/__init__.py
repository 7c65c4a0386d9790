"""Checked calls into the driver, and CUDA's binary formats."""
