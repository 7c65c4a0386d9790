"""The blocking face has all that the async one has, and passes the async one's own tests."""

import inspect

import pytest
from copies import test_copies, test_nested, test_out
from models import test_run
from scheduling import test_failures
from support import SOURCE, add_twin, noise
from support.blocking import Awaited

import asyncuda

pytestmark = pytest.mark.anyio

# Those that need neither several tasks nor a cancel scope. test_waiting.py has the others' twins.
BORROWED = [
    test_copies.test_each_copy_returns_its_out,
    test_copies.test_buffers_are_sources_and_outs,
    test_copies.test_the_source_may_be_overwritten_once_the_await_returns,
    test_copies.test_the_source_lives_until_the_copy_is_done_and_no_longer,
    test_copies.test_a_mistake_raises_at_the_call_and_the_device_stays_usable,
    test_out.test_leaves_that_need_no_crossing_are_copied_too,
    test_out.test_a_withdrawn_copy_between_host_arrays_writes_nothing,
    test_nested.test_all_three_copies_keep_the_structure,
    test_nested.test_a_convert_that_failed_goes_on_where_it_stopped,
    test_nested.test_convert_applies_to_each_array_once,
    test_nested.test_a_withdrawn_batch_returns_all_its_memory,
    test_nested.test_errors_name_the_key_and_queue_nothing,
    test_failures.test_a_failed_copy_reaches_its_waiters_and_spoils_its_readers,
    test_failures.test_a_failed_launch_spoils_only_what_it_writes,
    test_failures.test_a_failed_allocation_reaches_the_first_use,
    test_failures.test_a_failed_pin_fails_pinned_but_not_a_download,
    test_run.test_an_error_reaches_its_waiter_marks_what_it_writes_and_leaks_nothing,
    test_run.test_a_run_shows_in_a_trace,
]
globals().update({test.__name__: test for test in BORROWED})


@pytest.fixture
def gpu(device):
    """Each test also shows that it works beside a running loop, as in Jupyter."""
    with asyncuda.open_blocking(device) as blocking:
        yield Awaited(blocking)


def interface_of(kind):
    def arguments(member):
        found = inspect.signature(member).parameters.values() if callable(member) else ()
        return [(each.name, each.kind, each.default) for each in found]

    names = [name for name in dir(kind) if name[0] != "_" or name == "__call__"]
    return {name.replace("aclose", "close"): arguments(getattr(kind, name)) for name in names}


def test_it_has_every_method_and_argument_of_the_async_face(device):
    with asyncuda.open_blocking(device) as gpu:
        kernel, graph = gpu.kernel(SOURCE, "add", cpu=add_twin), gpu.capture(lambda x: x, noise(4))
    assert interface_of(asyncuda.BlockingDevice) == interface_of(asyncuda.Device)
    assert interface_of(type(kernel)) == interface_of(asyncuda.Kernel)
    assert interface_of(type(graph)) == interface_of(asyncuda.Graph)
    opens = asyncuda.open_blocking, asyncuda.open
    assert inspect.signature(opens[0]).parameters == inspect.signature(opens[1]).parameters
