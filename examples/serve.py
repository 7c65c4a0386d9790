"""An HTTP server that batches requests around a PyTorch model.

    python examples/serve.py [--port 8080]

POST /classify takes 3x32x32 little-endian float32 values, and gives the class scores as JSON.
GET /statistics gives the device's memory and the work in flight.
"""

import argparse
import asyncio
import dataclasses
import math
from typing import Any

import numpy as np
import torch
from aiohttp import web
from any_device import any_device
from numpy.typing import NDArray

import asyncuda

SHAPE = (3, 32, 32)
BODY_BYTES = 4 * math.prod(SHAPE)
LARGEST_BATCH, LONGEST_QUEUE = 64, 1024
Job = tuple[NDArray[np.float32], asyncio.Future[list[float]]]


def make_model() -> Any:
    torch.manual_seed(0)
    nn = torch.nn
    layers = (
        nn.Conv2d(3, 16, 3),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(256, 10),
    )
    return nn.Sequential(*layers).eval().requires_grad_(False)


class Classifier:
    def __init__(self, gpu: asyncuda.Device) -> None:
        self.gpu = gpu
        where = "cpu" if gpu.simulated else f"cuda:{gpu.ordinal}"
        self.model = make_model().to(where)
        self.model(torch.zeros(1, *SHAPE, device=where))  # The first call loads kernels, slowly.
        self.queue: asyncio.Queue[Job] = asyncio.Queue(LONGEST_QUEUE)

    async def serve_batches(self) -> None:
        while True:
            jobs = [await self.queue.get()]
            while len(jobs) < LARGEST_BATCH and not self.queue.empty():
                jobs.append(self.queue.get_nowait())
            if jobs := [job for job in jobs if not job[1].cancelled()]:
                await self.run_while_wanted(jobs)

    async def run_while_wanted(self, jobs: list[Job]) -> None:
        """When the last client of a batch has gone, the batch is cancelled."""
        images, answers = zip(*jobs, strict=True)
        work = asyncio.create_task(self.classify(np.stack(images)))
        all_gone = asyncio.gather(*answers, return_exceptions=True)
        all_gone.add_done_callback(lambda _: work.cancel())
        await asyncio.wait([work])
        for row, answer in enumerate(answers):
            if answer.done():
                continue
            if error := work.exception():
                answer.set_exception(error)
            else:
                answer.set_result(work.result()[row])

    async def classify(self, batch: NDArray[np.float32]) -> list[list[float]]:
        x = await self.gpu.upload(batch, convert=torch.from_dlpack)
        try:
            scores = self.gpu.download(self.model(x))  # It follows PyTorch's stream.
        finally:
            del x  # Or a cancellation's traceback would hold it.
        return list((await scores).tolist())

    async def handle(self, request: Any) -> Any:
        body = await request.read()  # aiohttp answers 413 past client_max_size.
        if len(body) != BODY_BYTES:
            raise web.HTTPBadRequest(text=f"Send {BODY_BYTES} bytes of float32, not {len(body)}.")
        image = np.frombuffer(body, "<f4").reshape(SHAPE)
        if not (np.abs(image) <= 1e6).all():
            raise web.HTTPBadRequest(text="Every value must be a number from -1e6 to 1e6.")
        if self.queue.full():
            raise web.HTTPServiceUnavailable(text="Too many requests are waiting; try again.")
        answer = asyncio.get_running_loop().create_future()
        self.queue.put_nowait((image, answer))
        return web.json_response({"scores": await answer})  # A disconnection cancels this wait.

    async def statistics(self, request: Any) -> Any:
        return web.json_response(dataclasses.asdict(self.gpu.statistics()))


async def start(classifier: Classifier, port: int) -> Any:
    app = web.Application(client_max_size=2 * BODY_BYTES)
    app.router.add_post("/classify", classifier.handle)
    app.router.add_get("/statistics", classifier.statistics)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    return runner


async def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a PyTorch model over HTTP.")
    parser.add_argument("--port", type=int, default=8080)
    port = parser.parse_args().port
    async with any_device() as gpu:
        classifier = Classifier(gpu)
        runner = await start(classifier, port)
        print(f"Serving on http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
        try:
            await classifier.serve_batches()
        finally:
            await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(main())
