"""Checked calls into the driver, and what an open device holds there."""
