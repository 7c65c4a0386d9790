"""`prefetch` stands wherever a DataLoader does."""

import copy
import gc
import pickle
import threading
import time
from functools import partial
from itertools import cycle, islice

import numpy as np
import pytest
from support import MiB, assert_same, noise
from support.blocking import our_threads, wait_for

import asyncuda
from asyncuda import to_torch

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of forking under threads.


@pytest.fixture
def blocking(device):
    with asyncuda.open_blocking(device) as gpu:
        yield gpu


def frames(size, count=40):
    frame = np.empty(size, np.uint8)
    for number in range(count):
        frame[:] = number
        yield {"frame": frame}


async def frames_later(size):
    for each in frames(size):
        yield each


def levels(batches):
    ends = (batch["frame"].aminmax() for batch in batches)
    return [least.item() if least == most else "mixed" for least, most in ends]


@pytest.mark.parametrize("size", [8, 6 * MiB])
@pytest.mark.parametrize("source", [frames, frames_later])
def test_a_source_may_refill_one_buffer(blocking, source, size):
    assert levels(blocking.prefetch(source(size), convert=to_torch)) == list(range(40))


@pytest.mark.anyio
async def test_it_may_under_a_step_that_never_awaits_but_not_under_map(gpu):
    async with gpu.prefetch(frames(MiB), depth=4, convert=to_torch) as batches:
        assert levels([each async for each in batches]) == list(range(40))

    async def slow(item):
        await gpu.run(time.sleep, 0.01)
        return item["frame"][0]

    async def collect(source):
        async with gpu.map(slow, source) as results:
            return [each async for each in results]

    with pytest.raises(RuntimeError, match="refilled the memory of item 0.*copy"):
        await collect(frames(8))
    whole = np.arange(8)
    assert await collect({"frame": whole[at : at + 4]} for at in range(4)) == [0, 1, 2, 3]


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("kind", [list, np.array])
def test_a_skipped_value_that_is_refilled_is_an_error(blocking, kind, depth):
    def labelled(buffers):
        for number in range(9):
            (label := buffers[number % len(buffers)])[0] = number
            yield {"x": np.array(number), "label": label}

    def labels(count):
        source = labelled([kind([0]) for _ in range(count)])
        return [each["label"][0] for each in blocking.prefetch(source, depth=depth, skip=["label"])]

    with pytest.raises(RuntimeError, match="refilled the memory of item 0.*copy"):
        labels(1)
    assert labels(depth + 1) == list(range(9))


def test_each_for_is_a_new_pass_and_the_source_is_reached(blocking):
    plain = DataLoader(torch.arange(10), batch_size=4)
    loader = blocking.prefetch(plain, convert=to_torch)
    for _ in range(3):
        assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in plain]
    assert (len(loader), loader.batch_size, loader.sampler) == (3, 4, plain.sampler)
    assert [(a.sum(), b.sum()) for a, b in zip(loader, loader, strict=True)] == [
        (6, 6),
        (22, 22),
        (17, 17),
    ]
    rebuilt = type(loader)(plain.dataset, batch_size=5)  # As Lightning does, to add a sampler.
    assert isinstance(rebuilt, DataLoader) and [len(batch) for batch in rebuilt] == [5, 5]
    assert pytest.importorskip("tqdm").tqdm(loader, disable=True).total == 3


def test_a_spent_pass_is_an_error(blocking):
    once = blocking.prefetch(frames(8, 2), convert=to_torch)
    assert levels(once) == [0, 1] and once
    with pytest.raises(RuntimeError, match="generator, which can be read only once"):
        iter(once)
    with pytest.raises(TypeError, match="no len"):
        len(once)
    for start in (blocking.prefetch, lambda items: blocking.map(len, items)):
        with start([noise(2)] * 3) as batches:
            assert len(batches) == len(list(batches)) == 3
            with pytest.raises(RuntimeError, match="one pass.*new block"):
                iter(batches)
        with start([noise(2)] * 3) as batches:
            pass
        with pytest.raises(RuntimeError, match="one pass"):
            list(batches)


@pytest.mark.anyio
async def test_a_spent_pass_is_an_error_when_awaited_too(gpu):
    async with gpu.prefetch([noise(2)] * 3) as batches:
        assert len(batches) == len([each async for each in batches]) == 3
        with pytest.raises(RuntimeError, match="one pass"):
            aiter(batches)


class SlowSecond(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, number):
        time.sleep(0.3 * (number == 2))
        return number


def test_a_break_with_persistent_workers_leaves_the_next_epoch_whole(blocking):
    plain = DataLoader(SlowSecond(), num_workers=1, persistent_workers=True)
    loader = blocking.prefetch(plain, convert=to_torch)
    kept = iter(loader)
    next(kept)
    for _ in range(2):
        assert [each.item() for each in islice(loader, 2)] == [0, 1]
        assert [each.item() for each in loader] == list(range(6))
    plain._iterator._shutdown_workers()


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt(), KeyError("k")], ids=repr)
def test_an_exit_in_the_source_reaches_the_loop_in_its_place(blocking, error):
    def source():
        yield noise(2)
        raise error

    batches = iter(blocking.prefetch(source()))
    next(batches)
    with pytest.raises(type(error)):
        next(batches)
    assert_same(blocking.download(blocking.upload(noise(2)).result()).result(), noise(2))


def test_the_source_runs_in_the_callers_modes(blocking):
    layer = torch.nn.Linear(2, 2)

    def source():
        made = layer(torch.ones(1, 2))
        yield {"made": made, "has_grad": made.requires_grad}

    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        [batch] = blocking.prefetch(source(), convert=to_torch)
    assert (batch["made"].dtype, batch["has_grad"]) == (torch.bfloat16, False)


class Resumable:
    position = epoch = 0

    def __iter__(self):
        while self.position < 8:
            self.position += 1
            yield np.array(self.position - 1)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]

    def set_epoch(self, epoch):
        self.epoch = epoch


def test_state_is_as_of_the_last_item_that_was_delivered(blocking):
    source = Resumable()
    loader = blocking.prefetch(source, convert=to_torch, depth=3)
    batches = iter(loader)
    assert [next(batches).item() for _ in range(2)] == [0, 1]
    wait_for(lambda: source.position == 5)
    state = loader.state_dict()
    del batches
    assert state == loader.state_dict() == {"position": 2}
    loader.load_state_dict(state)
    loader.set_epoch(4)
    assert [each.item() for each in loader] == [2, 3, 4, 5, 6, 7]
    assert (loader.state_dict(), source.epoch) == ({"position": 0}, 4)


def test_a_batch_that_was_collated_to_none_stays_none(blocking):
    source = DataLoader(range(3), collate_fn=lambda rows: torch.tensor(rows) if rows[0] else None)
    batches = blocking.prefetch(source, convert=to_torch)
    assert [batch and batch.tolist() for batch in batches] == [None, [1], [2]]


def test_threads_and_memory_stay_flat_over_a_thousand_epochs(blocking):
    loader = blocking.prefetch(DataLoader(torch.arange(3.0)), convert=to_torch)
    threads = threading.active_count()
    for epoch in range(1000):
        assert len(list(islice(loader, 1 if epoch % 2 else None))) == (1 if epoch % 2 else 3)
        if epoch in (99, 999):
            iter(loader)  # A pass that never begins.
            wait_for(lambda: threading.active_count() <= threads)
            wait_for(lambda: not any("reader" in each.name for each in our_threads()))
            gc.collect()
            objects = len(gc.get_objects())
            first = objects if epoch == 99 else first  # noqa: F821
    assert objects < first + 500


def test_tables_go_up_as_their_columns(blocking, tmp_path):
    pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    parquet = pytest.importorskip("pyarrow.parquet")
    vectors = pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2))
    batch = pa.record_batch(
        {"id": [7, 8, 9], "ok": [True, False, True], "text": ["é", "", "c"], "v": vectors}
    )
    expected = batch.to_pydict()
    chunked = pa.Table.from_batches([batch[:1], batch[1:]])
    parquet.write_table(chunked, tmp_path / "a.parquet")

    def plain(columns):
        return {
            name: each if type(each) is list else each.tolist() for name, each in columns.items()
        }

    for table in (batch, chunked, batch.to_pandas()):
        assert plain(blocking.upload(table, convert=to_torch).result()) == expected
    streamed = parquet.ParquetFile(tmp_path / "a.parquet").iter_batches(2)
    parts = [plain(each) for each in blocking.prefetch(streamed, convert=to_torch)]
    assert {name: parts[0][name] + parts[1][name] for name in expected} == expected
    for table, message in [
        (pa.table({"bad": [1, None]}), "1 nulls"),
        (pa.table({"bad": pa.array([[1, None]], pa.list_(pa.int8(), 2))}), "1 nulls"),
        (pa.table({"bad": [[1, None], [2, 3]]}), "list"),
        (pa.table({"bad": [[1], [2, 3]]}), "list"),
        (pd.DataFrame({"bad": pd.array([1, None], "Int64")}), "1 nulls"),
        (pd.DataFrame({"bad": [{}, {}]}), "dict"),
    ]:
        with pytest.raises((TypeError, ValueError), match=rf"column 'bad'.*{message}.*skip="):
            blocking.upload(table)
    assert np.isnan(
        blocking.upload(pd.DataFrame({"x": [np.nan]}), convert=to_torch).result()["x"].item()
    )


def test_a_source_that_was_read_ahead_is_not_read_again(blocking):
    numbers = (np.array(number) for number in range(99))
    for first in (0, 3):
        three = blocking.prefetch(islice(numbers, 3), convert=to_torch)
        assert [each.item() for each in three] == [first, first + 1, first + 2]
    assert next(iter(blocking.prefetch(numbers, convert=to_torch))).item() == 6
    with pytest.raises(RuntimeError, match="read this generator ahead.*islice"):
        blocking.prefetch(numbers)


@pytest.mark.parametrize("wrap", [cycle, enumerate, partial(map, abs), zip])
def test_a_loader_that_was_read_ahead_through_a_built_in_is_not_read_again(blocking, wrap):
    plain = DataLoader(range(99))
    for _ in range(2):  # A new one begins afresh, although it may have the old one's address.
        source = wrap(plain)
        next(iter(blocking.prefetch(source)))
        for again in (source, enumerate(source)):
            with pytest.raises(RuntimeError, match="has read this .* ahead"):
                blocking.prefetch(again)
        del source, again


def test_a_zip_with_a_range_takes_turns_at_one_iterator(blocking):
    numbers = cycle(DataLoader(range(999)))
    for first in range(0, 90, 3):
        three = blocking.prefetch(zip(range(3), numbers, strict=False), convert=to_torch)
        assert [each.item() for _, each in islice(three, 3)] == [first, first + 1, first + 2]


@pytest.mark.parametrize("wrap", [iter, partial(map, abs)])
def test_the_one_iterator_of_persistent_workers_may_be_given_for_each_epoch(blocking, wrap):
    plain = DataLoader(range(9), num_workers=1, persistent_workers=True)
    for _ in range(2):
        with blocking.prefetch(source := wrap(plain), convert=to_torch, depth=1) as batches:
            assert next(batches).item() == 0
        wait_for(lambda: not any("reader" in each.name for each in our_threads()))
        with pytest.raises(RuntimeError, match="has read this .* ahead"):
            blocking.prefetch(source)
    plain._iterator._shutdown_workers()


def test_a_pass_does_not_seem_to_end_after_an_error(blocking):
    batches = iter(blocking.prefetch(np.array(1 / number) for number in (1, 0, 2)))
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    with pytest.raises(RuntimeError, match="ended with an error"):
        next(batches)


def test_state_follows_what_is_set_after_a_break(blocking):
    loader = blocking.prefetch(Resumable(), convert=to_torch)
    next(iter(loader))
    assert loader.state_dict() == {"position": 1}
    loader.position = 7
    assert loader.state_dict() == {"position": 7}


@pytest.mark.parametrize("source", [[np.ones(2)] * 3, DataLoader(range(3))])
def test_a_loader_is_copied_but_not_pickled(blocking, source):
    loader = blocking.prefetch(source, convert=to_torch)
    assert len(list(copy.copy(loader))) == len(list(copy.deepcopy(loader))) == 3
    with pytest.raises(TypeError, match="pickle its source"):
        pickle.dumps(loader)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x]])
def test_a_source_may_refill_a_tensor_on_the_gpu(blocking, wrap):
    buffer = torch.zeros(2, device="cuda")
    batches = list(blocking.prefetch(wrap(buffer.fill_(number)) for number in range(8)))
    assert [each[0].max().item() for each in batches] == list(range(8))


def test_a_tables_named_index_and_tensor_columns_arrive_whole(blocking):
    pandas, arrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    frame = pandas.DataFrame({"id": [7, 9], "x": [0.5, 1.5]}).set_index("id")
    assert blocking.upload(frame, convert=to_torch).result()["id"].tolist() == [7, 9]
    images = noise((2, 2, 3))
    table = arrow.table({"image": arrow.FixedShapeTensorArray.from_numpy_ndarray(images)})
    assert_same(blocking.download(blocking.upload(table).result()).result()["image"], images)


def test_the_plain_loader_may_follow_a_pass_that_was_left_early(blocking):
    plain = DataLoader(SlowSecond(), num_workers=1, persistent_workers=True)
    for _ in blocking.prefetch(plain, convert=to_torch):
        break
    assert [each.item() for each in plain] == list(range(6))
    plain._iterator._shutdown_workers()


def test_a_peek_that_takes_an_epochs_workers_does_not_end_it_in_silence(blocking):
    plain = DataLoader(range(50), num_workers=1, persistent_workers=True)
    loader = blocking.prefetch(plain, convert=to_torch)
    epoch = iter(loader)
    next(epoch), next(iter(loader))
    with pytest.raises(RuntimeError, match="later loop.*second loader"):
        list(epoch)
    plain._iterator._shutdown_workers()


def test_an_iterator_that_begins_again_is_a_loader_and_an_empty_one_is_false(blocking):
    class Restarting:
        def __iter__(self):
            self.left = iter(range(5))
            return self

        def __next__(self):
            return torch.tensor(next(self.left))

    loader = blocking.prefetch(Restarting(), convert=to_torch)
    for count in (5, 1, 5):
        assert [each.item() for each in islice(loader, count)] == list(range(count))
    assert loader and not blocking.prefetch(DataLoader(range(3), 4, drop_last=True))


def test_a_subclass_of_tensor_keeps_its_class_and_attributes(blocking):
    class Boxes(torch.Tensor):
        pass

    boxes = torch.ones(2, 4).as_subclass(Boxes)
    boxes.format = "xyxy"
    [batch] = blocking.prefetch([{"boxes": boxes, "x": torch.ones(1)}], convert=to_torch)
    assert (type(batch["boxes"]), batch["boxes"].format) == (Boxes, "xyxy")
    assert batch["boxes"].tolist() == boxes.tolist() and type(batch["x"]) is torch.Tensor


def test_map_refuses_a_source_that_refills_one_list(blocking):
    refilled = threading.Event()

    def batches():
        batch = [noise(2)]
        yield batch
        batch[0] = noise(3)
        refilled.set()
        yield batch

    with blocking.map(lambda batch: refilled.wait(20) and len(batch[0]), batches()) as results:
        with pytest.raises(RuntimeError, match="refilled.*item 0.*yield a copy"):
            list(results)


def test_map_finds_a_refilled_buffer_behind_many_lists(blocking):
    refilled, frame = threading.Event(), np.zeros(8)

    def items():
        yield {"ids": [[number] for number in range(50)], "frame": frame}
        frame[:] = 1
        refilled.set()
        yield {"ids": [[number] for number in range(50)], "frame": frame}

    with blocking.map(lambda item: refilled.wait(20) and item["frame"][0], items()) as results:
        with pytest.raises(RuntimeError, match="refilled.*item 0.*yield a copy"):
            list(results)
