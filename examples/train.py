"""A training script with no event loop, which may be killed at any moment and started again.

    python examples/train.py [--checkpoint file] [--steps 256] [--every 32]

A DataLoader feeds it through `gpu.prefetch`. A checkpoint is one download, which takes the values
as of its call, so training goes straight on while a thread writes it.
"""

import argparse
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

import asyncuda

CLASSES, SIDE, SAMPLES, BATCH = 4, 16, 4096, 128
State = dict[str, Any]  # Tensors by name.


def make_dataset(count: int, seed: int) -> Any:
    """Noise, in which the class says which quarter of the image is a little brighter."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=random)
    quarters = nn.functional.one_hot(labels, CLASSES).reshape(count, 1, 2, 2)
    brightness = quarters.repeat_interleave(SIDE // 2, 2).repeat_interleave(SIDE // 2, 3)
    images = torch.randn(count, 1, SIDE, SIDE, generator=random) + 0.7 * brightness
    return torch.utils.data.TensorDataset(images, labels)


def batch_indices(first: int, last: int) -> Iterator[list[int]]:
    """Each epoch's order depends only on its number, so a run can resume in the middle of one."""
    order = None
    for step in range(first, last):
        epoch, batch = divmod(step, SAMPLES // BATCH)
        if order is None or batch == 0:
            order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
        yield order[batch * BATCH : (batch + 1) * BATCH].tolist()


def make_model() -> Any:
    return nn.Sequential(
        nn.Conv2d(1, 8, 4, stride=4, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(8 * (SIDE // 4) ** 2, CLASSES),
    )


def state_of(model: Any, optimizer: Any) -> State:
    """The live tensors, under the flat names that safetensors needs."""
    state = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    for number, entries in optimizer.state_dict()["state"].items():
        state |= {f"adam.{number}.{name}": tensor for name, tensor in entries.items()}
    return state


def restore(saved: State, model: Any, optimizer: Any) -> None:
    weights: State = {}
    moments: dict[int, State] = {}
    for key, tensor in saved.items():
        part, _, name = key.partition(".")
        if part == "model":
            weights[name] = tensor
        elif part == "adam":
            number, _, name = name.partition(".")
            moments.setdefault(int(number), {})[name] = tensor
    model.load_state_dict(weights)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})


class Checkpoints:
    """Saves one at a time, each in place of the one before."""

    def __init__(
        self, gpu: asyncuda.BlockingDevice, writer: ThreadPoolExecutor, path: Path
    ) -> None:
        self._gpu = gpu
        self._writer = writer
        self._path = path
        self._writing: Future[None] | None = None

    def save(self, state: State, step: int) -> None:
        self.finish()
        with self._gpu.priority("low"):  # The next batches go first.
            download = self._gpu.download(state, convert=asyncuda.to_torch)
        self._writing = self._writer.submit(self._write, download, step)

    def finish(self) -> None:
        """Wait for the last checkpoint, and raise any error from writing it."""
        if self._writing is not None:
            self._writing.result()

    def _write(self, download: Future[State], step: int) -> None:
        tensors = download.result()
        unfinished = self._path.with_name(f"{self._path.name}.partial")
        safetensors.torch.save_file({**tensors, "step": torch.tensor(step)}, unfinished)
        flush(unfinished)
        os.replace(unfinished, self._path)  # All or nothing, whenever the process dies.
        flush(self._path.parent)
        print(f"Saved step {step}.", flush=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_device() -> asyncuda.BlockingDevice:
    if os.environ.get("ASYNCUDA_DEVICE") or asyncuda.devices():
        return asyncuda.open_blocking()
    print("There is no usable GPU here, so this runs on the simulator.")
    return asyncuda.open_blocking("sim")


def train(path: Path, steps: int, every: int) -> None:
    saved = safetensors.torch.load_file(path) if path.exists() else {}
    first = int(saved.get("step", 0))
    loader = torch.utils.data.DataLoader(
        make_dataset(SAMPLES, seed=0), batch_sampler=batch_indices(first, steps), num_workers=2
    )
    with open_device() as gpu, ThreadPoolExecutor(1) as writer:
        torch.manual_seed(0)
        model = make_model().to("cpu" if gpu.simulated else f"cuda:{gpu.ordinal}")
        optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
        if saved:
            restore(saved, model, optimizer)
            print(f"Resumed from step {first}.", flush=True)

        checkpoints = Checkpoints(gpu, writer, path)
        batches = gpu.prefetch(loader, convert=asyncuda.to_torch)
        for step, (images, labels) in enumerate(batches, first + 1):
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % every == 0 or step == steps:
                checkpoints.save(state_of(model, optimizer), step)
        checkpoints.finish()

        unseen = make_dataset(1024, seed=1).tensors
        images, labels = gpu.upload(unseen, convert=asyncuda.to_torch).result()
        with torch.no_grad():
            is_right = gpu.download(model.eval()(images).argmax(1) == labels).result()
        print(f"Accuracy on unseen images: {is_right.mean():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small model, or go on training it.")
    parser.add_argument("--checkpoint", type=Path, default=Path("out/train.safetensors"))
    parser.add_argument("--steps", type=int, default=256, help="in all, earlier runs included")
    parser.add_argument("--every", type=int, default=32, help="steps between checkpoints")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.every) < 1:
        parser.error("--steps and --every must be at least 1")
    arguments.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    # So that a resumed run gives the very same bits on a GPU. Resuming itself needs neither.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    train(arguments.checkpoint, arguments.steps, arguments.every)


if __name__ == "__main__":
    main()
