"""A plan, once cached, must never serve arguments that only look like those it was made for."""

import itertools
import pickle
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from support import assert_same, noise

import asyncuda
from asyncuda import to_torch
from asyncuda._copies import planned, plans

pytestmark = pytest.mark.anyio
Pair = namedtuple("Pair", "a b")
A, B = noise((4, 4)), noise((4, 4), seed=1)
LABELLED = np.dtype("f4", metadata={"unit": "m"})
TWINS = [
    A,
    A.T,
    A[::-1],
    A.reshape(2, 8),
    A.reshape(4, 4, 1),
    A.view("i4"),
    A.astype(">f4"),
    A.view(LABELLED),
    A.view([("x", "f4")]),
    pickle.loads(pickle.dumps(A)),
    [A],
    (A,),
    [A, A],
    [A, B],
    [[A], B],
    [A, B.T],
    [A, 1, B],
    [A, True, B],
    {1: A, 2: B},
    {True: A, 2: B},
    {2: A, 1: B},
    OrderedDict({1: A, 2: B}),
    Pair(A, B),
]


def seen(value):
    """All that a caller can tell of a result, in a form that compares exactly."""
    if isinstance(value, dict):
        return type(value), [(repr(key), seen(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [seen(each) for each in value]
    if isinstance(value, np.ndarray):
        return value.dtype, value.dtype.metadata, value.shape, value.strides, value.tobytes()
    if isinstance(value, asyncuda.DeviceArray):
        return value.dtype, value.dtype.metadata, value.shape, value.strides
    return repr(value)


async def round_trip(gpu, value):
    there = await gpu.upload(value)
    copied = await gpu.copy(there)
    back = await gpu.download(copied)
    first = seen(there), seen(copied), seen(back)
    await gpu.upload(value, out=copied)
    await gpu.copy(copied, out=there)
    await gpu.download(there, out=back)
    return first, seen(back)


async def test_each_call_gives_what_the_uncached_way_does_after_any_twin(gpu, monkeypatch):
    with monkeypatch.context() as unplanned:
        unplanned.setattr(planned, "flatten", lambda *_: None)
        expected = [await round_trip(gpu, each) for each in TWINS]
    assert not gpu._transfers.planned._plans
    for at in [*range(len(TWINS)), *reversed(range(len(TWINS)))]:
        assert await round_trip(gpu, TWINS[at]) == expected[at], at
    assert gpu._transfers.planned._plans


async def test_tensors_that_differ_only_in_strides_or_flags_are_told_apart(gpu):
    torch = pytest.importorskip("torch")
    t = torch.tensor(A + 1j * B)
    t = t if gpu.simulated else t.cuda()
    for twin in (t, t.T, t, t[:1].expand(4, 4), t.clone()):
        assert (await gpu.download(twin)).tolist() == twin.tolist()
        assert (await gpu.upload(twin.cpu(), convert=to_torch)).tolist() == twin.tolist()
    with pytest.raises(TypeError, match="conjugated lazily"):
        gpu.download(t.conj())


async def test_a_pinned_twin_is_read_during_the_call_too(gpu):
    pytest.importorskip("torch")
    for convert, source in itertools.product(
        (None, to_torch), (A.copy(), await gpu.pinned((4, 4), "f4"))
    ):
        source[:] = A
        op = gpu.upload(source, convert=convert)
        source[:] = B
        assert_same(await gpu.download(await op), A)


async def test_a_plan_never_excuses_a_check_of_addresses_or_owners(gpu):
    x, y = await gpu.upload([A, B])
    wide, host = gpu.zeros((5, 4), "f4"), np.zeros((5, 4), "f4")
    await gpu.upload([A, B], out=[x, y])
    await gpu.download([x, y], out=[A.copy(), B.copy()])
    await gpu.copy(x, out=y)
    for call in (
        lambda: gpu.upload([A, B], out=[wide[:4], wide[1:]]),
        lambda: gpu.download([x, y], out=[host[:4], host[1:]]),
        lambda: gpu.copy(wide[:4], out=wide[1:]),
    ):
        with pytest.raises(ValueError, match="overlaps"):
            call()
    await gpu.upload([A, B], out=[x, x])  # Tied weights.
    assert_same(await gpu.download(x), B)
    with pytest.raises(ValueError, match="read-only"):
        gpu.download([x, y], out=[A.copy(), np.frombuffer(B.tobytes(), "f4").reshape(4, 4)])
    async with asyncuda.open("sim") as other:
        theirs = await other.upload(A)
        with pytest.raises(ValueError, match="another Device"):
            gpu.download([x, theirs])
    y.free()
    with pytest.raises(ValueError, match="already freed"):
        gpu.download([x, y])


async def test_out_is_matched_by_key_whatever_its_order(gpu):
    out = {"a": gpu.empty_like(A), "b": gpu.empty_like(A)}
    await gpu.upload({"a": B, "b": A}, out=out)
    await gpu.upload({"b": B, "a": A}, out=out)
    np.testing.assert_equal(await gpu.download(out), {"a": A, "b": B})


async def test_a_graph_checks_again_whatever_differs_from_its_last_call(gpu):
    pytest.importorskip("torch")
    graph = await gpu.capture(
        lambda d, n: d["a"] - n * d["b"], {"a": A, "b": B}, 2, convert=to_torch
    )
    for given in (
        {"a": A, "b": B},
        {"b": B, "a": A},
        {"a": A.T.copy().T, "b": B.astype(">f4")},
    ) * 2:
        assert_same(await gpu.download(await graph(given, 2)), A - 2 * B)
    for args, problem in (
        (({"a": A, "b": B}, 3), "only arrays may differ"),
        (({"a": A, "c": B}, 2), "is missing"),
        (({"a": A, "b": B.view("i4")}, 2), "dtype int32"),
        (({"a": A, "b": B.reshape(2, 8)}, 2), r"shape \(2, 8\)"),
    ):
        await graph({"a": A, "b": B}, 2)
        with pytest.raises(ValueError, match=problem):
            graph(*args)


async def test_ever_new_shapes_keep_only_so_many_plans(gpu):
    for size in range(1, 2 * plans._MOST_PLANS):
        gpu.upload(np.zeros(size, "u1"))
    assert len(gpu._transfers.planned._plans) == plans._MOST_PLANS
