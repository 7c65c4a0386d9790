"""Real models through a batcher. The simulator takes small ones of the same kinds, in fp32."""

import asyncio
import copy
import os

import numpy as np
import pytest

from asyncuda import to_torch

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = pytest.mark.anyio
ROUNDING = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}
TOKENS = {"max_batch": 4, "lengths": (16, 48), "pad": 0, "convert": to_torch}


@pytest.fixture(params=ROUNDING, ids=str)
def dtype(request, gpu):
    if gpu.simulated and request.param != torch.float32:
        pytest.skip("a CPU is slow at 16 bits")
    torch.manual_seed(0)
    return request.param


def placed(model, gpu, dtype):
    return model.eval().to("cpu" if gpu.simulated else "cuda", dtype)


def sentence(length):
    ids = np.random.default_rng(length).integers(1000, 2000, length)
    return {"input_ids": ids, "attention_mask": np.ones(length, np.int64)}


async def check_answers(gpu, fn, samples, dtype, **options):
    async with gpu.batcher(fn, samples[0], **options) as predict:
        answers = await asyncio.gather(*map(predict, samples))
    for sample, answer in zip(samples, answers, strict=True):
        with torch.no_grad():
            expected = fn(await gpu.stack([sample], convert=to_torch))[0].float().cpu()
        assert answer.shape == expected.shape
        assert (to_torch(answer).float() - expected).norm() <= ROUNDING[dtype] * expected.norm()


async def test_minilm_and_its_missing_mask(gpu, dtype):
    if name := os.environ.get("ASYNCUDA_TEST_MINILM"):  # Its name on Hugging Face, or a folder.
        model = transformers.AutoModel.from_pretrained(name)
    else:  # Weights this big make attention count for as much as it does in the trained model.
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "initializer_range": 0.05}
        model = transformers.BertModel(transformers.BertConfig(**sizes, num_hidden_layers=6))
    model, samples = placed(model, gpu, dtype), [sentence(n) for n in (9, 1, 16, 17, 48, 30, 5)]
    await check_answers(
        gpu, lambda batch: model(**batch).last_hidden_state, samples, dtype, **TOKENS
    )
    with pytest.raises(ValueError, match="mask is missing"):
        await gpu.batcher(lambda ids: model(ids)[0], samples[0]["input_ids"], **TOKENS)


async def test_a_causal_language_model(gpu, dtype):
    sizes = {"n_layer": 2, "n_embd": 96, "vocab_size": 2000} if gpu.simulated else {"n_layer": 6}
    model = placed(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), gpu, dtype)
    samples = [sentence(n) for n in (9, 1, 16, 17, 48)]
    await check_answers(
        gpu, lambda batch: model(**batch, use_cache=False).logits, samples, dtype, **TOKENS
    )


async def test_a_resnet_and_its_training_mode(gpu, dtype):
    config = transformers.ResNetConfig(depths=[1] * 4 if gpu.simulated else [3, 4, 6, 3])
    model = placed(transformers.ResNetForImageClassification(config), gpu, dtype)
    side = 64 if gpu.simulated else 224
    images = list(np.random.default_rng(0).integers(0, 256, (7, 3, side, side), np.uint8))

    def classify(batch):
        return model(batch.to(dtype) / 255).logits

    await check_answers(gpu, classify, images, dtype, max_batch=4, convert=to_torch)
    state = copy.deepcopy(model.train().state_dict())
    with pytest.raises(ValueError, match=r"training mode; call model\.eval\(\)"):
        await gpu.batcher(classify, images[0], convert=to_torch)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
