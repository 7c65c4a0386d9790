"""Turns, in which work is queued on the program's own streams."""
