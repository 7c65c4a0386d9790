"""An HTTP server for sentence embeddings, whose model is replayed as CUDA graphs.

    python examples/serve.py [--port 8080] [--model NAME]

POST /embed takes UTF-8 text, and gives its embedding as JSON.
GET /statistics gives the device's memory and the work in flight.
"""

import argparse
import asyncio
import dataclasses
import string
from typing import Any

import numpy as np
import torch
import transformers
from aiohttp import web
from any_device import any_device

import asyncuda

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LENGTHS = (16, 64, 256)  # A text is padded to the shortest of these that holds it.
LARGEST_BODY, MOST_REQUESTS = 16 * 1024, 1024


def load(name: str) -> tuple[Any, Any]:
    """The tokenizer and the model."""
    try:
        auto = transformers.AutoTokenizer, transformers.AutoModel
        return auto[0].from_pretrained(name), auto[1].from_pretrained(name).eval()
    except OSError:
        if name != MODEL:
            raise
    print(f"{name} cannot be downloaded, so this serves a model of its shape with random weights.")
    letters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    tokenizer = transformers.BertTokenizer(vocab={token: at for at, token in enumerate(tokens)})
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return tokenizer, transformers.BertModel(config).eval()


class Embedder:
    def __init__(self, gpu: asyncuda.Device, tokenizer: Any, model: Any) -> None:
        self.gpu = gpu
        self.tokenizer = tokenizer
        self.model = model.to("cpu" if gpu.simulated else f"cuda:{gpu.ordinal}")
        self.graphs: dict[int, asyncuda.Graph] = {}
        self.requests = 0

    async def capture(self) -> None:
        for length in LENGTHS:
            self.graphs[length] = await self.gpu.capture(
                self.forward, *self.padded([0], length), convert=asyncuda.to_torch
            )

    def forward(self, ids: Any, mask: Any) -> Any:
        """The mean of the tokens' states, at unit length."""
        with torch.inference_mode():
            # Given a 2D mask, the model would ask whether it is all ones, which a graph cannot.
            hidden = (1 - mask[:, None, None, :]) * torch.finfo(mask.dtype).min
            states = self.model(ids, attention_mask=hidden).last_hidden_state
            return torch.nn.functional.normalize((states * mask[..., None]).sum(1))

    def padded(self, tokens: list[int], length: int) -> tuple[Any, Any]:
        ids = np.full((1, length), self.tokenizer.pad_token_id, np.int64)
        mask = np.zeros((1, length), np.float32)
        ids[0, : len(tokens)], mask[0, : len(tokens)] = tokens, 1
        return ids, mask

    async def embed(self, text: str) -> list[float]:
        tokens = self.tokenizer(text, truncation=True, max_length=LENGTHS[-1])["input_ids"]
        length = next(each for each in LENGTHS if each >= len(tokens))
        embedding = await self.graphs[length](*self.padded(tokens, length))
        return list((await self.gpu.download(embedding))[0].tolist())

    async def handle(self, request: Any) -> Any:
        try:
            text = (await request.read()).decode("utf-8-sig")  # aiohttp answers 413 if it is long.
        except UnicodeDecodeError as error:
            raise web.HTTPBadRequest(text=f"Send the text as UTF-8: {error}.") from None
        if self.requests >= MOST_REQUESTS:
            raise web.HTTPServiceUnavailable(text="Too many requests are waiting; try again.")
        self.requests += 1
        try:  # If the client disconnects, this is cancelled, and its work withdrawn.
            return web.json_response({"embedding": await self.embed(text)})
        finally:
            self.requests -= 1

    async def statistics(self, request: Any) -> Any:
        return web.json_response(dataclasses.asdict(self.gpu.statistics()))


async def start(embedder: Embedder, port: int) -> Any:
    await embedder.capture()
    app = web.Application(client_max_size=LARGEST_BODY)
    app.router.add_post("/embed", embedder.handle)
    app.router.add_get("/statistics", embedder.statistics)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    return runner


async def main() -> None:
    parser = argparse.ArgumentParser(description="Serve sentence embeddings over HTTP.")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--model", default=MODEL, help="a BERT on Hugging Face, or its folder")
    arguments = parser.parse_args()
    tokenizer, model = load(arguments.model)
    async with any_device() as gpu:
        runner = await start(Embedder(gpu, tokenizer, model), arguments.port)
        print(f"Serving on http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
        try:
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(main())
