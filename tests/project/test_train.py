"""examples/train.py, killed and resumed."""

import os
import signal
import subprocess
import sys

import pytest
from support import ROOT, child_environment

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")

# Importing PyTorch takes far longer than a run, so one process does that, and forks each run.
# A run has a process group of its own, so that killing it takes the DataLoader's workers too.
LAUNCHER = """
import os, runpy, signal, sys
import safetensors.torch, torch._dynamo, torch._inductor.config

save, written = safetensors.torch.save_file, []

def die_halfway_through_the_third(tensors, path):
    save(tensors, path)
    written.append(path)
    if len(written) == 3:
        os.truncate(path, os.path.getsize(path) // 2)
        os.killpg(0, signal.SIGKILL)

for line in sys.stdin:
    fate, path = line.rstrip().split(" ", 1)
    if child := os.fork():
        print("Ended with", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    os.setpgid(0, 0)
    print(os.getpid(), flush=True)
    if fate == "doomed":
        safetensors.torch.save_file = die_halfway_through_the_third
    # Checkpoints fall in the middle of epochs, which have 32 steps.
    sys.argv[1:] = "--checkpoint", path, "--steps", "120", "--every", "7"
    runpy.run_path("examples/train.py", run_name="__main__")
    break
"""


@pytest.fixture
def train(device):
    """Gives a function that runs the script, and returns the lines that it printed."""
    # With the second, asking whether there is a GPU does not start CUDA before the fork.
    settings = {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    with subprocess.Popen(
        [sys.executable, "-c", LAUNCHER],
        env=child_environment(device) | settings,
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as launcher:

        def run(path, fate="free", kill_at=None):
            print(fate, path, file=launcher.stdin, flush=True)
            pid, lines = int(launcher.stdout.readline()), []
            for line in launcher.stdout:
                lines.append(line.rstrip())
                if lines[-1] == kill_at:
                    os.killpg(pid, signal.SIGKILL)
                if "Ended with" in line:
                    break
            return lines

        yield run


def step_in(path):
    return int(safetensors.load_file(path)["step"])


@pytest.mark.timeout(240)
def test_a_killed_run_resumes_to_the_bits_of_one_that_was_never_stopped(train, tmp_path):
    whole, broken = tmp_path / "whole.safetensors", tmp_path / "broken.safetensors"
    *_, accuracy, end = train(whole)
    assert end == "Ended with 0" and float(accuracy.split()[-1]) > 0.95

    assert train(broken, "doomed") == ["Saved step 7.", "Saved step 14.", "Ended with -9"]
    lines = train(broken, kill_at="Saved step 35.")
    assert lines[0] == "Resumed from step 14." and lines[-1].endswith("Ended with -9")
    reached = step_in(broken)
    assert 35 <= reached < 120
    lines = train(broken)
    assert (lines[0], lines[-2:]) == (f"Resumed from step {reached}.", [accuracy, end])

    expected, actual = safetensors.load_file(whole), safetensors.load_file(broken)
    assert expected.keys() == actual.keys() >= {"model.1.running_var", "adam.0.exp_avg_sq"}
    assert [key for key in expected if not torch.equal(expected[key], actual[key])] == []
    assert actual["adam.0.step"] == actual["model.1.num_batches_tracked"] == 120
