"""A DataLoader with worker processes feeds a training loop through `gpu.prefetch`."""

import asyncio
from typing import Any

import torch
from any_device import any_device

import asyncuda

CLASSES, SIDE, EPOCHS = 4, 16, 4


def make_dataset(count: int, seed: int) -> Any:
    """Noise, in which the class says which quarter of the image is a little brighter."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=random)
    quarters = torch.nn.functional.one_hot(labels, CLASSES).reshape(count, 1, 2, 2)
    brightness = quarters.repeat_interleave(SIDE // 2, 2).repeat_interleave(SIDE // 2, 3)
    images = torch.randn(count, 1, SIDE, SIDE, generator=random) + 0.7 * brightness
    return torch.utils.data.TensorDataset(images, labels)


async def main() -> None:
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(
        make_dataset(4096, seed=0),
        batch_size=128,
        shuffle=True,
        num_workers=2,
        persistent_workers=True,
    )
    iter(loader)  # Forks the workers now, before the device has threads and pinned memory.
    async with any_device() as gpu:
        nn = torch.nn
        model = nn.Sequential(
            nn.Flatten(), nn.Linear(SIDE**2, 32), nn.ReLU(), nn.Linear(32, CLASSES)
        )
        model.to("cpu" if gpu.simulated else f"cuda:{gpu.ordinal}")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for epoch in range(EPOCHS):
            async with gpu.prefetch(loader, convert=asyncuda.to_torch) as batches:
                async for images, labels in batches:
                    loss = nn.functional.cross_entropy(model(images), labels)
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
            print(f"Epoch {epoch + 1}: loss {await gpu.download(loss):.3f}")

        unseen = make_dataset(1024, seed=1).tensors
        images, labels = await gpu.upload(unseen, convert=asyncuda.to_torch)
        is_right = await gpu.download(model(images).argmax(1) == labels)
        print(f"Accuracy on unseen images: {is_right.mean():.3f}")


if __name__ == "__main__":
    asyncio.run(main())
