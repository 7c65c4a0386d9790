"""Users' own containers: the source is only read, and nothing stays behind in silence."""

import asyncio
import dbm.dumb
import gc
import importlib
import pickle
import shelve
import threading
import types
import weakref
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, device_in_thread, noise

import asyncuda
from asyncuda import DeviceArray

pytestmark = pytest.mark.anyio


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Lookup(dict):
    __getattr__ = dict.__getitem__

    def __reduce__(self):
        return Lookup, (dict(self),)


class Mirrored(OrderedDict):
    """Like a Hugging Face model's output, it keeps each item as an attribute too."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


class Two(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))

    def __getnewargs__(self):
        return tuple(self)


class Tagged(list):
    def __init__(self, items, tags=("tag",)):
        super().__init__(items)
        self.tags = list(tags)


class Caseless(MutableMapping):
    def __init__(self, **items):
        self.pairs = {}
        self.update(items)

    def __getitem__(self, key):
        return self.pairs[key.lower()][1]

    def __setitem__(self, key, value):
        self.pairs[key.lower()] = key, value

    def __delitem__(self, key):
        del self.pairs[key.lower()]

    def __iter__(self):
        return (key for key, _ in self.pairs.values())

    def __len__(self):
        return len(self.pairs)


class Folder(Caseless):
    """Each array is a file, and `pairs` only says which."""

    def __init__(self, root):
        self.root, self.pairs = str(root), {}

    def __getitem__(self, key):
        return np.load(f"{self.root}/{key}.npy")

    def __setitem__(self, key, value):
        np.save(f"{self.root}/{key}.npy", value)
        self.pairs[key] = key, None


class WrittenThrough(dict):
    def __init__(self, path):
        self.path = path

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        self.path.write_bytes(pickle.dumps(dict(self)))


@dataclass
class Cached:
    data: object
    label: object = "cat"

    @cached_property
    def x(self):
        return self.data

    @cached_property
    def flat(self):
        return self.data.reshape(-1)


@dataclass(frozen=True, slots=True)
class Slotted:
    a: object
    b: object


Named = namedtuple("Named", "a b")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("wrap", [lambda shelf: shelf, lambda shelf: ChainMap({}, shelf)])
@pytest.mark.parametrize("writeback", [False, True])
async def test_a_shelf_is_unchanged_and_comes_back_as_a_dict(gpu, tmp_path, writeback, wrap):
    with shelve.Shelf(dbm.dumb.open(tmp_path / "shelf"), writeback=writeback) as shelf:
        shelf.update(w=noise(5), name="first")
        shelf.sync()
        before = files_in(tmp_path)
        moved = await gpu.upload(wrap(shelf))
        assert type(moved) is dict
        assert_same((await gpu.download(moved))["w"], noise(5))
        moved["name"] = "second"
        del moved
        gc.collect()
        assert files_in(tmp_path) == before
    with shelve.Shelf(dbm.dumb.open(tmp_path / "shelf")) as shelf:
        assert_same(shelf["w"], noise(5))


@pytest.mark.parametrize("make", [Folder, lambda folder: WrittenThrough(folder / "file")])
async def test_a_hand_written_store_is_unchanged(gpu, tmp_path, make):
    store = make(tmp_path)
    store["w"] = noise(5)
    before, moved = files_in(tmp_path), await gpu.upload(store)
    assert type(moved) is dict
    assert_same(await gpu.download(moved["w"]), noise(5))
    assert files_in(tmp_path) == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
async def test_a_zarr_group_is_unchanged(gpu, tmp_path, caplog):
    group = pytest.importorskip("zarr").open_group(str(tmp_path), mode="w")
    if not isinstance(group, MutableMapping):
        pytest.skip("only zarr 2's groups are mappings")
    group["w"] = noise(5)
    before, moved = files_in(tmp_path), await gpu.upload(group)
    assert (type(moved), files_in(tmp_path)) == (dict, before)
    assert "['w']" in caplog.text


async def test_whatever_pointed_at_a_moved_array_points_at_the_new_one(gpu):
    a, lock = noise((2, 3)), threading.Lock()
    cached, helped = Cached(a), UserDict(x=a)
    assert cached.x is a and cached.flat.shape == (6,)
    helped.helper, helped.lock, helped.get_x = types.SimpleNamespace(x=a), lock, helped.get
    for source in (Attributes(x=a), Lookup(x=a), Mirrored(x=a)):
        moved = (await gpu.upload([source]))[0]
        assert type(moved) is type(source) and type(moved.x) is DeviceArray
        assert moved.x is moved["x"] and source.x is a
    moved = await gpu.upload(cached)
    assert moved.x is moved.data and moved.flat.ptr == moved.data.ptr
    moved = await gpu.upload(helped)
    assert moved.helper.x is moved["x"] is moved.get_x("x") and helped.helper.x is a
    assert moved.lock is lock


async def test_a_result_has_its_own_collections_and_shares_the_rest(gpu):
    source, shared = Tagged([noise(3)]), types.SimpleNamespace(big=[1])
    source.shared = shared
    moved = await gpu.upload(source)
    moved.tags.append("more")
    assert source.tags == ["tag"] and moved.shared is shared


async def test_a_child_that_knows_its_parent_knows_the_new_one(gpu):
    child = Cached(noise(3))
    child.parent = parent = {"child": child, "w": noise(4)}
    moved = await gpu.upload(parent)
    assert moved["child"].parent is moved


@pytest.mark.parametrize("make", [dict, UserDict, Caseless, Mirrored])
async def test_an_array_that_is_given_twice_is_copied_twice(gpu, make):
    a = noise(3)
    moved = await gpu.upload(make(one=a, two=a))
    assert moved["one"].ptr != moved["two"].ptr


@pytest.mark.parametrize("make", [Attributes, UserDict, Caseless, Mirrored, Slotted])
async def test_a_result_does_not_keep_the_source(gpu, make):
    source = make(a=noise(3), b=noise(4))
    alive, op = weakref.ref(source.a if make is Slotted else source["a"]), gpu.upload(source)
    del source
    await gpu.wait()
    gc.collect()
    assert alive() is None and op.done()


def containers(inner):
    pairs = st.tuples(inner, inner)
    by_key = [dict, OrderedDict, UserDict, Attributes, Lookup, Mirrored, Caseless, Slotted, Named]
    makers = [lambda a, b, make=make: make(a=a, b=b) for make in by_key]
    makers += [
        Two,
        Cached,
        lambda *both: both,
        lambda *both: list(both),
        lambda *both: Tagged(both),
    ]
    makers += [lambda a, b: ChainMap({"a": a}, {"b": b}), lambda a, b: defaultdict(list, a=a, b=b)]
    makers += [lambda a, b: Counter({"a": a, "b": b})]
    return st.builds(lambda make, pair: make(*pair), st.sampled_from(makers), pairs)


def spelled_out(value, leaf):
    """Everything in it, with types, attributes, and `leaf` of each array."""
    if isinstance(value, np.ndarray | DeviceArray):
        return leaf(value)
    if isinstance(value, Slotted):
        return Slotted, spelled_out(value.a, leaf), spelled_out(value.b, leaf)
    items = value.items() if isinstance(value, MutableMapping) else ()
    items = enumerate(value) if isinstance(value, list | tuple) else items
    attributes = vars(value).items() if type(value).__dictoffset__ else ()
    inside = [(key, spelled_out(each, leaf)) for key, each in (*items, *attributes)]
    return type(value), inside or value


def test_a_source_is_never_changed_and_comes_back_whole(device):
    leaves = st.integers(1, 9).map(noise) | st.integers(1, 9).map(noise) | st.text(max_size=2)

    async def check(gpu, source):
        def as_it_is():
            return spelled_out(source, lambda a: (id(a), a.tobytes()))

        before = as_it_is()
        moved = await gpu.upload(source)
        assert spelled_out(moved, type) == spelled_out(source, lambda _: DeviceArray)
        back = await gpu.download(await gpu.copy(moved))
        assert spelled_out(back, np.ndarray.tobytes) == spelled_out(source, np.ndarray.tobytes)
        await gpu.upload(source, out=moved)
        if isinstance(moved, MutableMapping | list):
            moved.clear()
        assert as_it_is() == before

    with device_in_thread(device) as (call, gpu):

        @settings(max_examples=120)
        @given(containers(st.recursive(leaves, containers, max_leaves=5)))
        def run(source):
            call(check, gpu, source)

        run()


async def test_skipped_values_pass_untouched_and_are_never_walked(gpu, caplog):
    a, cycle = noise(3), []
    cycle.append(cycle)
    source = {"x": a, "keep": cycle, "deep": [Named(a, a), Slotted(a, a), UserDict(b=cycle, c=a)]}
    skip = ["keep", "b"]
    moved = await gpu.upload(source, skip=skip)
    for each in (moved, await gpu.copy(moved, skip=skip), await gpu.download(moved, skip=skip)):
        named, slotted, user = each["deep"]
        assert each["keep"] is user["b"] is cycle and named.b is slotted.b is a
        assert named.a is not a and slotted.a is not a
    out = {"x": moved["x"]}
    assert await gpu.upload({"x": -a, "keep": a}, out=out, skip="keep") is out
    async with gpu.prefetch([source], skip=iter(skip)) as batches:
        assert [batch["keep"] is cycle async for batch in batches] == [True]
    with pytest.raises(TypeError, match="skip must be keys in a list.*not 3"):
        gpu.upload(source, skip=3)
    assert not caplog.records


async def test_a_registered_class_is_a_structure(gpu, caplog):
    class Graph:
        def __init__(self, nodes, name):
            self.nodes, self.name = nodes, name

    source = {"graph": Graph(noise(3), "first")}
    assert (await gpu.upload(source))["graph"] is source["graph"]
    assert "['graph']" in caplog.text and "register_structure" in caplog.text
    asyncuda.register_structure(
        Graph, lambda graph: {"nodes": graph.nodes}, lambda old, new: Graph(new["nodes"], old.name)
    )
    moved = await gpu.upload(source)
    await gpu.upload({"graph": Graph(-noise(3), "")}, out=moved)
    back = (await gpu.download(moved))["graph"]
    assert back.name == "first"
    assert_same(back.nodes, -noise(3))
    with pytest.raises(TypeError, match="pack must be a function, not None"):
        asyncuda.register_structure(Graph, vars, None)
    asyncuda.register_structure(Graph, lambda graph: [graph.nodes], Graph)
    with pytest.raises(TypeError, match="Graph must return a dict"):
        gpu.upload(source)


async def test_data_that_stays_behind_is_warned_of_once_for_each_type(gpu, device, caplog):
    class Movable:
        def to(self, where): ...

    masked = Cached(noise(3))
    masked.mask = noise(4)
    async with asyncuda.open(device) as other:
        suspects = [
            Movable(),
            types.MappingProxyType({"a": noise(3)}),
            types.SimpleNamespace(parts=[noise(3)]),
            gpu.upload(noise(3)),
            other.zeros(3, "f4"),
        ]
        if importlib.util.find_spec("pandas"):
            suspects.append(importlib.import_module("pandas").Series([1.0]))
        for suspect in suspects:
            caplog.clear()
            for _ in range(2):
                assert (await gpu.upload({"x": noise(3), "odd": suspect}))["odd"] is suspect
            [message] = caplog.messages
            assert all(word in message for word in ("['odd']", "skip=", "register_structure"))
            assert type(suspect).__name__ in message
    caplog.clear()
    await gpu.upload([masked])
    await gpu.upload([1.0, 2.0])
    assert ["attribute" in caplog.messages[0], "no array" in caplog.messages[1]] == [True, True]


async def test_scalars_and_arrays_on_the_right_side_are_no_cause_for_a_warning(gpu, caplog):
    x, plain = gpu.zeros(3, "f4"), [1, np.float32(2), "text", b"raw", None, object(), len, range(3)]
    for source in ({}, [[]], {"x": x}, {"a": noise(3), "x": x, "plain": plain}):
        await gpu.upload(source)
    await gpu.download({"a": noise(3), "x": x, "plain": plain})
    assert not caplog.records


async def test_an_error_from_convert_names_its_key(gpu):
    def convert(x):
        raise (KeyError(3) if len(x) == 3 else RuntimeError("no"))

    with pytest.raises(RuntimeError, match=r"convert at \['b'\]\[0\]: no"):
        await gpu.upload({"b": [noise(4)]}, convert=convert)
    with pytest.raises(KeyError) as caught:
        await gpu.upload({"b": noise(3)}, convert=convert)
    assert caught.value.args == (3,) and "['b']" in caught.value.__notes__[0]


async def test_a_container_that_is_given_twice_comes_back_as_two(gpu):
    batch = UserDict(x=noise(3))
    first, second = await gpu.upload([batch, batch])
    assert first.data is not second.data and first["x"].ptr != second["x"].ptr


async def test_a_request_keeps_its_future_its_callback_and_its_headers(gpu):
    class Headers(Caseless):
        def __getitem__(self, key):
            return "".join(super().__getitem__(key))

    log, reply, headers = [], asyncio.get_running_loop().create_future(), Headers(Host=["a", "b"])
    request = Cached(noise(3), label=[reply, headers])
    request.report = log.append
    moved = await gpu.upload(request)
    moved.report("done")
    assert moved.label[0] is reply and moved.label[1]["host"] == "ab" and log == ["done"]


async def test_a_mapping_that_wraps_each_value_keeps_its_type(gpu):
    class Wrapped(Caseless):
        def __getitem__(self, key):
            return self.pairs[key][1].value

        def __setitem__(self, key, value):
            self.pairs[key] = key, types.SimpleNamespace(value=value)

    source = Wrapped(x=noise(3), lr=0.1)
    moved = await gpu.upload(source)
    assert (type(moved), type(moved["x"]), type(source["x"])) == (Wrapped, DeviceArray, np.ndarray)


async def test_a_store_is_refused_as_out(gpu, tmp_path):
    with shelve.Shelf(dbm.dumb.open(tmp_path / "shelf")) as shelf:
        shelf["w"] = noise(3)
        with pytest.raises(TypeError, match="Shelf.*would be lost"):
            gpu.download({"w": gpu.zeros(3, "f4")}, out=shelf)
