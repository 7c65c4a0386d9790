"""What users hand to `gpu.batcher`: results of many forms, and samples that hold indices."""

import asyncio
import json
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
from support import noise

from asyncuda import to_torch

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.anyio
both_ways = pytest.mark.parametrize("capture", [True, False], ids=["captured", "eager"])
RAGGED = {"lengths": (4, 8), "pad": 0, "convert": to_torch}


class Found:
    def __init__(self, row):
        self.box, self.score = row[:2], float(row.sum())


ROW_LISTS = {
    "dicts": lambda x: [{"kept": row[row > 0.5], "score": float(row.max())} for row in x],
    "arrays": lambda x: [row[row > 0.5] for row in x],
    "arrays of one": lambda x: [row.topk(1).values for row in x],
    "rounded differently": lambda x: [("top", float(row.max()) + len(x) * 1e-6) for row in x],
    "often empty": lambda x: [[{"at": at} for at in (row > 0.9).nonzero().tolist()] for row in x],
    "objects": lambda x: list(map(Found, x)),
    "namespaces": lambda x: [SimpleNamespace(top=float(row.max()) + len(x) * 1e-6) for row in x],
}


def plain(value):
    """Tensors, arrays and lists come out alike."""
    text = json.dumps(value, default=lambda at: at.tolist() if hasattr(at, "shape") else vars(at))
    return json.loads(text, parse_float=lambda number: round(float(number), 3))


async def answers_of(gpu, fn, samples, **options):
    async with gpu.batcher(fn, samples[0], **{"convert": to_torch, "max_batch": 4, **options}) as f:
        return await asyncio.gather(*map(f, samples))


@pytest.mark.parametrize("form", ROW_LISTS)
@pytest.mark.parametrize(
    ("wrap", "max_batch"),
    [(lambda rows: rows, 4), (lambda rows: {"rows": rows, "v": ["1"]}, 1)],
    ids=["bare", "beside a list of one"],
)
async def test_a_list_with_an_item_for_each_row_is_split(gpu, form, wrap, max_batch):
    def fn(x):
        return wrap(ROW_LISTS[form](x))

    samples = np.float32([[0.1, 0.7, 0.6], [0, 0, 0], [1, 1, 0.8], [0.2, 1, 0.3], [0.6, 0, 0]])
    answers = await answers_of(gpu, fn, samples, capture=False, max_batch=max_batch)
    assert plain(answers) == plain([*map(wrap, ROW_LISTS[form](torch.from_numpy(samples)))])
    with pytest.raises(ValueError, match="an item for each row.*capture=False"):
        await answers_of(gpu, fn, samples)


@both_ways
@pytest.mark.parametrize("max_batch", [1, 4])
async def test_a_list_of_a_batchs_arrays_keeps_its_form(gpu, capture, max_batch):
    options = {"max_batch": max_batch, "capture": capture}
    np.testing.assert_equal(
        await answers_of(gpu, lambda x: [x * 2], [np.float32([1, 2])], **options), [[[2, 4]]]
    )


async def test_one_lists_name_may_begin_anothers(gpu):
    Labels = namedtuple("Labels", "label label_id")
    fn, samples = lambda x: Labels(["a"] * len(x), x.argmax(1).tolist()), [[0.2, 0.1], [0.1, 0.2]]
    assert await answers_of(gpu, fn, samples, capture=False) == [("a", 0), ("a", 1)]


async def test_a_rows_item_is_cut_if_it_follows_the_length_and_may_be_missing(gpu):
    def fn(x):
        return [row[:, None] * row if row[0] else None for row in x]

    samples = [np.float32([1, 2, 3]), np.float32([5]), np.float32([0, 1])]
    answers = await answers_of(gpu, fn, samples, capture=False, **RAGGED)
    assert plain(answers) == plain([fn(each[None])[0] for each in samples])
    with pytest.raises(ValueError, match="cut each row's item"):
        await answers_of(gpu, lambda x: [{"x": at} for at in x], samples, capture=False, **RAGGED)


@both_ways
async def test_a_function_may_take_only_one_row(gpu, capture):
    fn, samples = lambda x: [x.view(1, 2) * 2], [np.float32([3, 1])]
    assert plain(await answers_of(gpu, fn, samples, max_batch=1, capture=capture)) == [[[6, 2]]]


@both_ways
async def test_no_two_answers_share_a_list(gpu, capture):
    def fn(x):
        return {"y": x * 2, "warnings": []}

    async with gpu.batcher(fn, noise(4), capture=capture, convert=to_torch) as predict:
        (await predict(noise(4)))["warnings"].append("the first caller's")
        assert (await predict(noise(4)))["warnings"] == []


@both_ways
async def test_a_function_may_return_nothing(gpu, capture):
    assert await answers_of(gpu, lambda x: None, [noise(4)] * 2, capture=capture) == [None] * 2


async def test_samples_may_be_text_alone(gpu):
    def lengths(texts):
        return torch.tensor([len(text) for text in texts])

    assert await answers_of(gpu, lengths, ["one", "and two", ""], capture=False) == [3, 7, 0]


@pytest.mark.parametrize(
    ("finish", "problem"),
    [
        (lambda ids: ids, "each row's own part"),
        (lambda ids: ids.tolist(), "the samples beside it.*returns the padding"),
        (lambda ids: ids.float().mean(1), "the samples beside it.*lacks a mask"),
    ],
)
async def test_padding_that_the_function_adds_is_found_at_the_entry(gpu, finish, problem):
    def fn(texts):
        rows = [torch.tensor([*text.encode()]) for text in texts]
        return finish(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True))

    with pytest.raises(ValueError, match=problem):
        await answers_of(gpu, fn, ["An example."], capture=False)


@pytest.mark.parametrize("board", [[-1, 0, 1], [1, 2, 2], [True, False, True]])
async def test_a_sample_of_a_few_small_values_can_be_checked(gpu, board):
    assert plain(await answers_of(gpu, lambda x: x.flip(1), [board])) == [board[::-1]]
    with pytest.raises(ValueError, match="the other rows"):
        await answers_of(gpu, lambda x: x.float() - x.float().mean(0), [board])


async def test_special_tokens_keep_their_count_in_the_checks_rows(gpu):
    def fn(ids):
        assert (ids == 2).sum() == len(ids) and (ids == 32000).sum() == 3 * len(ids)
        return ids.sum(1)

    sample = [0, 32000, 32000, 32000, 713, 16, 1296, 2]
    assert await answers_of(gpu, fn, [sample], capture=False) == [sum(sample)]


@both_ways
@pytest.mark.parametrize("dtype", ["i8", "f4"])
async def test_the_check_never_puts_one_columns_id_in_another(gpu, capture, dtype):
    where = "cpu" if gpu.simulated else "cuda"
    users, items = torch.arange(1000, device=where), torch.arange(20, device=where)

    def fn(x):
        ids = x.long()
        months = items.index_select(0, ids[:, 2] - 1)  # These count from 1.
        return users[ids[:, 0]] + items[ids[:, 1]] + months

    samples = np.array([[700, 0, 1], [5, 19, 12]], dtype)
    assert await answers_of(gpu, fn, samples, capture=capture) == [700, 35]


@both_ways
@pytest.mark.parametrize("length", [3, 7, 8])
async def test_lengths_and_positions_stay_inside_an_example_that_is_cut(gpu, capture, length):
    def fn(batch):
        x = batch["x"]
        return x.gather(1, batch["n"][:, None] - 1) + x.gather(1, batch["parents"])

    def sample(n):
        return {"x": np.arange(1, n + 1), "n": n, "parents": np.full(n, n - 1)}

    samples = [sample(n) for n in (length, 1, 5)]
    answers = await answers_of(gpu, fn, samples, capture=capture, **RAGGED)
    assert plain(answers) == [[2 * n] * n for n in (length, 1, 5)]


@pytest.mark.parametrize(
    ("fn", "options", "problem"),
    [
        (lambda x: (x[:, :2] * (x.mean(1)[:, None] + 8)).softmax(1), RAGGED, "is padded"),
        (lambda x: [{"p": row} for row in x.softmax(0)], {}, "the (other rows|size)"),
        (lambda x: x - x.mean(0), RAGGED | {"lengths": (2, 4, 8), "max_tokens": 8}, "other rows"),
        (lambda x: torch.dropout(x.repeat(1, 20), 0.5, True), {"max_batch": 1}, "chance"),
    ],
)
async def test_the_check_sees_what_the_example_alone_would_hide(gpu, fn, options, problem):
    with pytest.raises(ValueError, match=problem):
        await answers_of(gpu, fn, [np.float32([-1, -2, 3, 4, 5])], capture=False, **options)


async def test_a_function_that_cannot_take_the_batch_is_told_what_it_got(gpu):
    with pytest.raises(TypeError) as raised:
        await answers_of(gpu, lambda x: x * 2, [{"ids": noise((7, 1))}], **RAGGED)
    notes = "".join(raised.value.__notes__)
    assert "batch['ids'] is torch.float32 of shape (1, 4, 1)" in notes and "model(**batch)" in notes
    assert "cuts the example, of length 7" in notes


@pytest.mark.parametrize("reverse", [True, False])
async def test_a_sort_that_would_swap_callers_answers_is_refused(gpu, reverse):
    def shout(texts):
        return [text.upper() for text in sorted(texts, key=len, reverse=reverse)]

    with pytest.raises(ValueError, match="sorts the rows"):
        await gpu.batcher(shout, "An example.", capture=False)


async def test_a_list_of_words_is_the_requests_own(gpu):
    def join(sentences):
        for words in sentences:
            words.append(".")
        if any("bad" in words for words in sentences):
            raise KeyError("bad")
        return [" ".join(words) for words in sentences]

    example, words, ops = ["an", "example"], [], []
    async with gpu.batcher(join, example, capture=False) as serve:
        for word in ("a", "b", "c", "bad"):
            words.append(word)
            ops.append(serve(words))
        *answers, error = await asyncio.gather(*ops, return_exceptions=True)
    assert answers == ["a .", "a b .", "a b c ."] and type(error) is KeyError
    assert example == ["an", "example"]
