import asyncio

import pytest
from support import noise
from support.storm import storm

import asyncuda


def test_a_short_storm_of_every_operation(device):
    asyncio.run(storm(device, 3, 12))


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["stack", "upload"])
async def test_a_copy_is_cancelled_between_its_steps_while_pinning_holds_the_engine(gpu, kind):
    """Zeroing comes first, and the queue that it waited in must be forgotten by the next step."""
    a, pinned, cancelled = noise((300, 200)), noise(1 << 16), []

    async def copy(seed):
        for attempt in range(150):
            if kind == "stack":
                op = gpu.stack([a[:9, :7], a[:5, :30]], pad=0)
            else:
                op = gpu.upload(a[:, ::2], row_align=4096)
            try:
                await asyncio.wait_for(op, (seed + attempt) % 7 / 2000)
            except (TimeoutError, asyncuda.AbortedError):
                cancelled.append(attempt)

    copies = asyncio.gather(*map(copy, range(4)))
    while not copies.done():
        async with gpu.pin_in_place(pinned):
            pass
    await copies
    assert cancelled and (await gpu.download(await gpu.upload(a)) == a).all()
