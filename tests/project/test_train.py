"""examples/train.py, killed and resumed."""

import os
import signal
import subprocess
import sys

import pytest
from support import ROOT, child_environment

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")
SCRIPT = ROOT / "examples" / "train.py"
# Checkpoints fall in the middle of epochs, which have 32 steps.
OPTIONS = ("--steps", "120", "--every", "7")

# Dies halfway through writing its third checkpoint.
DIES_WRITING = f"""
import os, runpy, signal, safetensors.torch
save, written = safetensors.torch.save_file, []

def save_or_die(tensors, path):
    save(tensors, path)
    written.append(path)
    if len(written) == 3:
        os.truncate(path, os.path.getsize(path) // 2)
        os.killpg(0, signal.SIGKILL)

safetensors.torch.save_file = save_or_die
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""


def start(device, path, *program):
    """In a process group of its own, so that killing that takes the DataLoader's workers too."""
    return subprocess.Popen(
        [sys.executable, *program, "--checkpoint", path, *OPTIONS],
        env={**child_environment(device), "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def step_in(path):
    return int(safetensors.load_file(path)["step"])


@pytest.mark.timeout(240)
def test_a_killed_run_resumes_to_the_bits_of_one_that_was_never_stopped(device, tmp_path):
    whole, broken = tmp_path / "whole.safetensors", tmp_path / "broken.safetensors"
    with start(device, whole, SCRIPT) as unbroken:
        with start(device, broken, "-c", DIES_WRITING) as child:
            assert child.wait() == -signal.SIGKILL
        assert step_in(broken) == 14

        with start(device, broken, SCRIPT) as child:
            lines = [child.stdout.readline() for _ in range(4)]
            os.killpg(child.pid, signal.SIGKILL)
        assert (lines[0], lines[3]) == ("Resumed from step 14.\n", "Saved step 35.\n")
        reached = step_in(broken)
        assert 35 <= reached < 120

        with start(device, broken, SCRIPT) as child:
            resumed = child.stdout.read()
        never_stopped = unbroken.stdout.read()

    assert (child.returncode, unbroken.returncode) == (0, 0)
    assert resumed.startswith(f"Resumed from step {reached}.")
    assert float(never_stopped.split()[-1]) > 0.95
    expected, actual = safetensors.load_file(whole), safetensors.load_file(broken)
    assert expected.keys() == actual.keys() >= {"model.1.running_var", "adam.0.exp_avg_sq"}
    assert [key for key in expected if not torch.equal(expected[key], actual[key])] == []
    assert actual["adam.0.step"] == actual["model.1.num_batches_tracked"] == 120
