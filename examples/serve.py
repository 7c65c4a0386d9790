"""An HTTP server for sentence embeddings, on `gpu.batcher`.

    pip install ".[serve]"
    python examples/serve.py [--port 8080] [--model NAME]

POST /embed takes UTF-8 text, and gives its embedding as JSON. It answers 429 when it is full.
GET /statistics gives the batcher's counts. Ctrl-C finishes the requests that were accepted.
"""

import argparse
import asyncio
import dataclasses
import string
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import torch
import transformers
import uvicorn
from any_device import any_device
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse

import asyncuda

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LENGTHS = (16, 64, 256)  # A text is padded to the shortest of these that holds it.
LARGEST_BODY = 16 * 1024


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


def embeddings(model: Any, batch: dict[str, Any]) -> Any:
    """The mean of each text's states, at unit length."""
    states = model(**batch).last_hidden_state
    return torch.nn.functional.normalize((states * batch["attention_mask"][..., None]).sum(1))


def make_app(open_device: Callable[[], Any], tokenizer: Any, model: Any, **limits: int) -> Any:
    def tokenize(text: str) -> dict[str, list[int]]:
        ids = tokenizer(text, truncation=True, max_length=LENGTHS[-1])["input_ids"]
        # An id past the vocabulary is a device assert, which would lose the GPU for everyone.
        if max(ids) >= model.config.vocab_size:
            raise HTTPException(400, f"The model does not know the token {max(ids)}.")
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}

    @asynccontextmanager
    async def lifespan(app: Any) -> AsyncIterator[None]:
        async with open_device() as gpu:
            model.to("cpu" if gpu.simulated else f"cuda:{gpu.ordinal}")
            async with gpu.batcher(
                partial(embeddings, model),
                tokenize("A short example."),
                lengths=LENGTHS,
                pad={"input_ids": tokenizer.pad_token_id, "attention_mask": 0},
                convert=asyncuda.to_torch,
                **limits,
            ) as app.state.embed:
                yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/embed")
    async def embed(request: Request) -> Any:
        try:
            answer = app.state.embed(tokenize(await text_of(request)))
        except asyncuda.QueueFullError:
            raise HTTPException(429, "Too many requests are waiting; try again.") from None
        # After its body, all that a client can send is that it has left.
        leaving = asyncio.create_task(request.receive())
        leaving.add_done_callback(lambda _: answer.cancel())
        try:
            return JSONResponse({"embedding": (await answer).tolist()})
        except asyncuda.AbortedError:
            raise HTTPException(503, "The request was withdrawn.") from None
        finally:
            leaving.cancel()

    @app.get("/statistics")
    async def statistics() -> Any:
        return dataclasses.asdict(app.state.embed.statistics())

    return app


async def text_of(request: Request) -> str:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_BODY:
            raise HTTPException(413, f"Send at most {LARGEST_BODY:,} bytes.")
    try:
        return body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise HTTPException(400, f"Send the text as UTF-8: {error}.") from None


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve sentence embeddings over HTTP.")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--model", default=MODEL, help="a BERT on Hugging Face, or its folder")
    arguments = parser.parse_args()
    uvicorn.run(make_app(any_device, *load(arguments.model)), port=arguments.port)


if __name__ == "__main__":
    main()
