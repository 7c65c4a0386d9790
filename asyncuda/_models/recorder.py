"""Records a function as a CUDA graph. All of this happens on a run thread, in a turn."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from .._arrays.array import DeviceArray
from .._cuda.resources import Resources
from .._engine import address
from .._errors import CudaError
from .._interop import cupy, pytorch
from .._scheduler.region import Region
from .._turns.reach import Place
from .._turns.stream import CurrentStreams, Stream, show_stream
from .outputs import CAPTURE, Outputs

OLDEST_TORCH = (2, 6)
# By ordinal. The libraries remember each stream that they meet, so none is ever destroyed.
_spare_streams: defaultdict[int, list[int]] = defaultdict(list)


@dataclass(eq=False)
class _Memory:
    """What PyTorch's graphs on one stream allocate from."""

    stream: int
    id: Any
    first_graph: object = None  # PyTorch's pool ends with its last graph.


_workspaces: dict[int, _Memory] = {}  # By stream, memory that is kept for good. See `Pool`.


class Pool(_Memory):
    """A stream to capture on, and the memory that PyTorch's graphs on it share.

    The two go together, since cuBLAS has a workspace for each stream, and makes it in the first
    graph's memory. It stays there after the pool's end, and the stream cannot serve again. Once
    that has happened, workspaces are made apart, or capturing again and again would leak them.
    """

    def __init__(self, resources: Resources) -> None:
        torch, spare = pytorch.with_cuda(), _spare_streams[resources.ordinal]
        spoiled = _streams_with_memory(torch) if spare else set()
        clean = [each for each in spare if each not in spoiled]
        self.keeps_workspaces_apart = len(clean) < len(spare)
        if clean:
            spare.remove(stream := clean[-1])
        else:
            resources.driver.retain_context(resources.ordinal)  # A stream ends with its context.
            stream = resources.driver.create_stream(resources.priorities[0])
        super().__init__(stream, torch and torch.cuda.graph_pool_handle())
        weakref.finalize(self, spare.append, stream)


def _streams_with_memory(torch: Any) -> set[int]:
    if not torch or torch.cuda.get_allocator_backend() != "native":
        return set()
    # Outside every graph's pool lies only what a graph keeps for its random numbers.
    apart = {(0, 0), *(tuple(each.id) for each in _workspaces.values())}
    return {
        each["stream"]
        for each in torch.cuda.memory_snapshot()
        if each["allocated_size"] and tuple(each["segment_pool_id"]) not in apart
    }


def make_workspaces_apart(resources: Resources, pool: Pool, *, has_backward: bool) -> None:
    """By a small graph that is never launched. This changes the thread's current streams."""
    torch, stream = sys.modules["torch"], pool.stream

    def multiply() -> None:
        with torch.inference_mode(False), torch.enable_grad():
            x = torch.ones(16, 16, device=f"cuda:{resources.ordinal}", requires_grad=has_backward)
            y = torch.nn.functional.linear(x @ x, x, x[0])
            if has_backward:  # Autograd's thread has workspaces of its own.
                torch.autograd.grad(y.sum(), x)

    multiply()
    memory = _workspaces.setdefault(stream, _Memory(stream, torch.cuda.graph_pool_handle()))
    CurrentStreams.of(Stream(stream), resources.backend).use(resources.ordinal)
    with _capturing_by_torch(resources, memory, Recording([], [], _not_recorded)):
        multiply()


@dataclass
class Recording:
    """One copy of a graph, with its own buffers."""

    inputs: list[DeviceArray]
    outputs: list[int]
    launch: Callable[[int], object]  # On that stream.
    stream: int = 0  # The one that it was captured on.
    keep: list[object] = field(default_factory=list)
    on_free: Callable[[], object] = bool


def check_torch_version() -> None:
    version = getattr(sys.modules.get("torch"), "__version__", None)
    if version is not None and version < OLDEST_TORCH:
        raise RuntimeError(
            f"{CAPTURE} needs PyTorch {'.'.join(map(str, OLDEST_TORCH))} or later, not {version}; "
            "upgrade it, or use gpu.run()."
        )


def record(
    resources: Resources,
    call: Callable[[], Outputs],
    inputs: list[DeviceArray],
    pool: Pool,
    leftovers: list[Place],
) -> Recording:
    """The function must have been warmed up. This changes the thread's current streams."""
    torch, ordinal, stream = pytorch.with_cuda(), resources.ordinal, pool.stream
    recording = Recording(inputs, [], _not_recorded, stream, [pool])
    CurrentStreams.of(Stream(stream), resources.backend).use(ordinal)
    show_stream(stream)
    capturing = _capturing_by_torch if torch else _capturing_by_driver
    with cupy.private_memory(recording.keep), capturing(resources, pool, recording):
        outputs = call().arrays
    recording.outputs = [each.address for each in outputs]
    # Results leave within the turn, so the next graph in the pool may use their memory as scratch.
    is_pooled = torch and torch.cuda.get_allocator_backend() == "native"
    recording.keep += [
        each for each in outputs if not (is_pooled and isinstance(each.owner, torch.UntypedStorage))
    ]
    if leftovers:
        left = [(place, place.read().detach()) for place in leftovers]
        recording.keep.append(replay := recording.launch)  # So that it ends with the recording.
        recording.launch = partial(_launch_and_leave, weakref.proxy(replay), left, ordinal)
    return recording


def _not_recorded(stream: int) -> None:
    raise AssertionError("The capture has failed.")


@contextmanager
def _capturing_by_driver(resources: Resources, pool: Pool, recording: Recording) -> Iterator[None]:
    driver = resources.driver
    driver.begin_capture(pool.stream)
    try:
        yield
    except BaseException:
        with suppress(CudaError):  # Even a broken capture must be ended.
            driver.destroy_graph(driver.end_capture(pool.stream))
        raise
    executable = driver.end_capture(pool.stream)
    recording.launch = partial(driver.launch_graph, executable)
    recording.on_free = partial(driver.destroy_graph, executable)


@contextmanager
def _capturing_by_torch(
    resources: Resources, pool: _Memory, recording: Recording
) -> Iterator[None]:
    torch, driver = sys.modules["torch"], resources.driver
    graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[resources.ordinal]
    filler = torch.empty(2, dtype=torch.uint8, device=f"cuda:{resources.ordinal}")
    pad = partial(driver.copy_within, filler.data_ptr(), filler.data_ptr() + 1, 1, pool.stream)
    torch.cuda.empty_cache()  # PyTorch cannot do so for lack of room once a capture has begun.
    # A capture takes over the generator's state, and other threads could then draw no numbers.
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        graph.capture_begin(pool.id, capture_error_mode="relaxed")
    finally:
        generator.graphsafe_set_state(state)
    pool.first_graph = pool.first_graph or graph
    try:
        yield
        if driver.is_capture_empty(pool.stream):  # PyTorch would warn of that.
            pad()
            recording.keep.append(filler)
        graph.capture_end()
    except BaseException:
        # PyTorch's allocator leaves a capture only by `capture_end`, which a broken one never
        # gets through. So it is given a sound one to end.
        with suppress(CudaError):
            driver.destroy_graph(driver.end_capture(pool.stream))
        with suppress(CudaError, RuntimeError):
            driver.begin_capture(pool.stream)
            pad()
            graph.capture_end()
        with suppress(RuntimeError):  # CUDA's runtime reports the failure again at the next launch.
            filler.zero_()
        raise
    recording.launch = partial(pytorch.on_stream, resources.ordinal, graph.replay)


def _launch_and_leave(
    launch: Callable[[int], object], left: list[tuple[Place, Any]], ordinal: int, stream: int
) -> None:
    """Gradients stay in the graph's memory, since copies of them would be as big as the model."""

    def leave() -> None:
        for place, tensor in left:
            place.write(tensor if place.key == "grad" else tensor.clone())

    launch(stream)
    pytorch.on_stream(ordinal, leave, stream)


def simulate(
    resources: Resources, call: Callable[[], Outputs], inputs: list[DeviceArray], first: Outputs
) -> Recording:
    """The simulator has no graphs, so a launch calls the function, and fills fixed buffers."""
    buffers = [np.empty(layout.shape, layout.dtype) for layout in first.layouts]
    keep = [resources.backend.admit(Region(address(each), each.nbytes)) for each in buffers]

    def launch(stream: int) -> None:
        resources.backend.note_launch(stream)
        resources.driver.synchronize(stream)
        for buffer, output in zip(buffers, call().arrays, strict=True):
            buffer[...] = output.owner

    return Recording(inputs, list(map(address, buffers)), launch, keep=keep)
