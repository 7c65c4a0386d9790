"""The `gpu`, `module_gpu` and `sim` fixtures, and the `gpu` marker. pytest loads this by itself."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import pytest

from ._cuda.driver import REAL_DRIVER
from ._device.device import Device
from ._device.open import open_without_loop
from ._errors import CudaError
from ._sim import Simulator

_LIST_GPUS = "import asyncuda, json; print(json.dumps([each.name for each in asyncuda.devices()]))"
_MARKER = "gpu: needs a real GPU; skipped without one"
_SHARED_MARKER = (
    "asyncuda: this project has its own gpu marker, so it skips only tests with asyncuda's fixtures"
)
_PATIENCE = 2.0  # Seconds for a test's unawaited work to finish; later errors fail its teardown.


@dataclass
class _Choice:
    gpus: list[str]
    ordinal: int | None  # None for the simulator.
    culprits: dict[int, str] = field(default_factory=dict)  # The test that lost each GPU.


_CHOICE = pytest.StashKey[_Choice]()
_DEVICE = pytest.StashKey[Device]()
_MARKER_REPORTED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("asyncuda")
    group.addoption(
        "--asyncuda-device",
        default=os.environ.get("ASYNCUDA_DEVICE") or "auto",
        help="for the gpu fixture: an ordinal, sim, or auto (a GPU if there is one)",
    )
    group.addoption(
        "--require-gpu", action="store_true", help="fail, rather than skip or simulate, with no GPU"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    wanted, worker = config.getoption("asyncuda_device"), getattr(config, "workerinput", {})
    if wanted not in ("auto", "sim") and not wanted.isdecimal():
        raise pytest.UsageError(f"--asyncuda-device is an ordinal, sim or auto, not {wanted!r}")
    gpus = [] if wanted == "sim" else worker["asyncuda_gpus"] if worker else _list_gpus()
    ordinal = None
    if wanted.isdecimal():
        ordinal = int(wanted)
        if ordinal >= len(gpus):
            raise pytest.UsageError(f"There is no GPU {ordinal}: {len(gpus)} were found.")
    elif gpus:
        ordinal = int(worker.get("workerid", "gw0").removeprefix("gw")) % len(gpus)
    config.stash[_CHOICE] = _Choice(gpus, ordinal)


def _list_gpus() -> list[str]:
    """In another process, since starting CUDA in this one would break tests that fork."""
    try:
        REAL_DRIVER.version()
    except CudaError:
        return []
    listing = subprocess.run([sys.executable, "-c", _LIST_GPUS], capture_output=True, text=True)
    return list(json.loads(listing.stdout.splitlines()[-1])) if listing.returncode == 0 else []


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["asyncuda_gpus"] = node.config.stash[_CHOICE].gpus


def pytest_report_header(config: pytest.Config) -> list[str]:
    choice = config.stash[_CHOICE]
    device = "the simulator"
    if choice.ordinal is not None:
        device = f"GPU {choice.ordinal}, {choice.gpus[choice.ordinal]}"
    return [f"asyncuda: the gpu fixture is {device}", *_report_marker(config)]


def pytest_report_collectionfinish(config: pytest.Config) -> list[str]:
    """A conftest in a subfolder registers its markers only after the header is printed."""
    return _report_marker(config) if config.getoption("verbose") >= 0 else []


def _report_marker(config: pytest.Config) -> list[str]:
    if _MARKER_REPORTED in config.stash or not _project_has_marker(config):
        return []
    config.stash[_MARKER_REPORTED] = True
    return [_SHARED_MARKER]


def _project_has_marker(config: pytest.Config) -> bool:
    lines = config.getini("markers")
    return any(line != _MARKER and re.match(r"\s*gpu\s*([:(]|$)", line) for line in lines)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if not item.get_closest_marker("gpu") or item.config.stash[_CHOICE].ordinal is not None:
        return
    # A project may have a `gpu` or a `sim` of its own too, so ours are known by what they request.
    ours = {"asyncuda_device", "_asyncuda_sim", "_asyncuda_contexts"}
    if ours.intersection(getattr(item, "fixturenames", ())) or not _project_has_marker(item.config):
        _check_not_required(item.config)
        pytest.skip("needs a real GPU")


def _check_not_required(config: pytest.Config) -> None:
    if config.getoption("require_gpu"):
        pytest.fail("--require-gpu was given, but no real GPU is in use.", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    nodes = item.listchain() if "module_gpu" in getattr(item, "fixturenames", ()) else [item]
    devices = [node.stash[_DEVICE] for node in nodes if _DEVICE in node.stash]
    for device in devices:
        _check_not_lost(item.config, None if device.simulated else device.ordinal)
    try:
        yield
    except BaseException as error:
        # The test has failed already, and on a shared device its errors must not fail the next.
        for other in _unseen_errors(devices):
            error.add_note(f"Also, unseen by the test: {other!r}")
        raise
    if errors := _unseen_errors(devices):
        errors[0].add_note("The test never saw this error.")
        for other in errors[1:]:
            errors[0].add_note(f"Also, unseen by the test: {other!r}")
        raise errors[0]


def _unseen_errors(devices: list[Device]) -> list[Exception]:
    errors = []
    for device in devices:
        scheduler, give_up = device._scheduler, time.monotonic() + _PATIENCE
        # Operations with waiters belong to tasks that are still running, in a fixture perhaps.
        while scheduler.ops and time.monotonic() < give_up:
            if any(op.waiters for op in scheduler.ops.values()):
                break
            scheduler.reap()
            scheduler.wakeups.take_turns()
            if not any(scheduler.in_flight):
                break
            time.sleep(0.001)
        errors += [failure.error() for failure in scheduler.errors.unseen()]
    return errors


@pytest.fixture
def _asyncuda_sim() -> Simulator:
    return Simulator()


@pytest.fixture
def sim(_asyncuda_sim: Simulator) -> Simulator:
    """The simulator's controls. A test that asks for both gets this simulator as its `gpu`."""
    return _asyncuda_sim


@pytest.fixture
def asyncuda_device(request: pytest.FixtureRequest) -> int | Simulator:
    """What `gpu` opens. Override it, with parameters, to run each test on several devices."""
    ordinal = request.config.stash[_CHOICE].ordinal
    if "sim" not in request.fixturenames:
        if ordinal is not None:
            return ordinal
        _check_not_required(request.config)
    simulator: Simulator = request.getfixturevalue("sim")
    return simulator


@pytest.fixture(scope="session")
def _asyncuda_contexts() -> Iterator[set[int]]:
    """Kept alive between tests, since making one takes a good part of a second."""
    retained: set[int] = set()
    yield retained
    for ordinal in retained:
        with suppress(CudaError):
            REAL_DRIVER.release_context(ordinal)


@pytest.fixture
def gpu(
    request: pytest.FixtureRequest, asyncuda_device: int | Simulator, _asyncuda_contexts: set[int]
) -> Iterator[Device]:
    """An open device, which joins the first event loop that uses it."""
    with _opened(request, asyncuda_device, _asyncuda_contexts) as device:
        yield device


@pytest.fixture(scope="module")
def module_gpu(request: pytest.FixtureRequest, _asyncuda_contexts: set[int]) -> Iterator[Device]:
    """One device for all of a module's tests and fixtures. It moves to each one's event loop."""
    ordinal = request.config.stash[_CHOICE].ordinal
    if ordinal is None:
        _check_not_required(request.config)
    with _opened(
        request, Simulator() if ordinal is None else ordinal, _asyncuda_contexts
    ) as device:
        yield device


@contextmanager
def _opened(
    request: pytest.FixtureRequest, chosen: int | Simulator, contexts: set[int]
) -> Iterator[Device]:
    # Synchronous, because no async fixture works under both pytest-asyncio and anyio's plugin.
    if isinstance(chosen, int):
        _check_not_lost(request.config, chosen)
        if chosen not in contexts:
            REAL_DRIVER.find(chosen)
            REAL_DRIVER.retain_context(chosen)
            contexts.add(chosen)
    device = request.node.stash[_DEVICE] = open_without_loop(chosen)
    yield device
    del request.node.stash[_DEVICE]
    device._closer.close_without_loop()


def _check_not_lost(config: pytest.Config, ordinal: int | None) -> None:
    culprits = config.stash[_CHOICE].culprits
    if ordinal is not None and ordinal in culprits:
        cause = REAL_DRIVER.faults[ordinal]
        pytest.fail(f"{culprits[ordinal]} lost the GPU: {cause}", pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    try:
        yield
    finally:
        for ordinal in REAL_DRIVER.faults:
            item.config.stash[_CHOICE].culprits.setdefault(ordinal, item.nodeid)
