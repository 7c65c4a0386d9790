"""The undocumented calls that we rely on still agree with what the public ones show."""

import numpy as np
import pytest

from asyncuda._interop import private_calls

torch = pytest.importorskip("torch")


def test_a_version_counts_changes_in_place():
    tensor = torch.ones(3)
    before = private_calls.version_of(tensor)
    assert (tensor + 1).sum() == 6 and private_calls.version_of(tensor) == before
    tensor[1:].add_(1)
    assert private_calls.version_of(tensor) != before


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_the_current_stream_is_the_public_one(device):
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream()):
        with torch.cuda.stream(stream):
            assert private_calls.stream_getter()(0) == stream.cuda_stream


def test_the_global_hooks_are_those_that_were_registered():
    module = torch.nn.modules.module
    with module.register_module_forward_hook(min), module.register_module_forward_pre_hook(max):
        assert [[*each.values()] for each in private_calls.global_hooks().values()] == [
            [min],
            [max],
        ]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of forking under threads.
def test_an_iterator_of_persistent_workers_begins_again_at_each_iter():
    loader = torch.utils.data.DataLoader(range(3), num_workers=1, persistent_workers=True)
    items = iter(loader)
    assert next(items) == 0 and not private_calls.has_begun_again(items)
    assert iter(loader) is items and private_calls.has_begun_again(items) and next(items) == 0
    items._shutdown_workers()


def test_only_an_array_that_numpy_allocated_has_its_own_memory():
    assert private_calls.has_numpys_own_memory(np.ones(3))
    assert not private_calls.has_numpys_own_memory(torch.ones(3).numpy())


def test_pages_are_unshared_only_once_no_tensor_uses_them():
    tensor = torch.ones(1024)
    storage = tensor.untyped_storage()
    assert private_calls.unshared_pages(storage) is None
    del tensor
    expected = (storage.data_ptr(), 4096, None) if torch.__version__ >= (2, 7) else None
    assert private_calls.unshared_pages(storage) == expected
