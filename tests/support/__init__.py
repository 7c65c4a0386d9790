"""Helpers that the tests share."""

from .data import GiB, KiB, MiB, assert_same, noise, random_bytes
from .kernels import SOURCE, Kernels, add_twin, fill_on_stream
from .processes import ROOT, child_environment, run_child, run_python
from .waiting import (
    LOOPS,
    Gate,
    device_in_thread,
    download_until_lent,
    every_loop,
    in_task,
    is_pinned,
    let_device_work,
    only_simulated,
    until,
    until_empty,
)

__all__ = [
    "LOOPS",
    "ROOT",
    "SOURCE",
    "Gate",
    "GiB",
    "Kernels",
    "KiB",
    "MiB",
    "add_twin",
    "assert_same",
    "child_environment",
    "device_in_thread",
    "download_until_lent",
    "every_loop",
    "fill_on_stream",
    "in_task",
    "is_pinned",
    "let_device_work",
    "noise",
    "only_simulated",
    "random_bytes",
    "run_child",
    "run_python",
    "until",
    "until_empty",
]
