"""Records a function as CUDA graphs. All of this happens on a run thread."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from .._arrays import dlpack
from .._arrays.array import DeviceArray
from .._errors import CudaError, DeviceLostError, OutOfMemoryError
from .._interop import cupy, pytorch
from .._interop.host_arrays import as_host_array, is_host_array
from .._layout.layout import Layout, array_layout
from .._layout.region import array_at
from .._resources.resources import Resources
from .._structures.left_behind import looks_like_data
from .._structures.tree import Tree
from .stream import on_stream

CAPTURE = "gpu.capture()"
_CAPTURE_UNSUPPORTED = 900
_FIRST_WARM_UPS = 3  # Libraries tune, and torch.compile compiles again, in the first few calls.


class Output(NamedTuple):
    layout: Layout
    address: int
    owner: Any


class Recording(NamedTuple):
    executable: int
    structure: Tree
    outputs: list[Output]


def record(
    resources: Resources,
    call: Callable[[], Any],
    name: str,
    own_streams: set[int],
    on_free: list[Callable[[], object]],
    *,
    is_first: bool,
) -> Recording:
    """Each has a stream that no other uses, since cuBLAS's workspace belongs to the stream."""
    driver, streams = resources.driver, resources.lasting_streams
    stream = streams.take("capture", resources.priorities[0])
    on_free.append(partial(streams.give_back, stream))
    own_streams.add(stream)
    with on_stream(resources.backend, stream):
        try:
            for _ in range(_FIRST_WARM_UPS if is_first else 1):
                outputs_of(call(), is_simulated=False)
        finally:
            driver.synchronize(stream)
            pytorch.forget_casts()
        try:
            with pytorch.private_memory(resources.ordinal, on_free), cupy.private_memory(on_free):
                recording = _capture(resources, stream, call)
        except (DeviceLostError, OutOfMemoryError):
            raise
        except Exception as error:
            pytorch.clear_last_error()
            raise _cannot_be_captured(name, error) from error
        finally:
            pytorch.forget_casts()
    on_free.append(partial(driver.destroy_graph, recording.executable))
    driver.upload_graph(recording.executable, stream)
    driver.synchronize(stream)
    return recording


def _capture(resources: Resources, stream: int, call: Callable[[], Any]) -> Recording:
    driver = resources.driver
    driver.begin_capture(stream)
    try:
        structure, outputs = outputs_of(call(), is_simulated=False)
    except BaseException:
        with suppress(CudaError):  # Even a broken capture must be ended.
            driver.destroy_graph(driver.end_capture(stream))
        raise
    return Recording(driver.end_capture(stream), structure, outputs)


def _cannot_be_captured(name: str, error: Exception) -> CudaError:
    reason = str(error).strip().partition("\n")[0]
    return CudaError(
        f"{CAPTURE}: {name} runs, but cannot be captured: {reason} A graph cannot wait for the "
        "GPU, as .item(), .cpu() and a branch on a value do, nor draw random numbers, as dropout "
        "does before model.eval(). Use gpu.run() for such a function.",
        _CAPTURE_UNSUPPORTED,
    )


def outputs_of(result: object, *, is_simulated: bool) -> tuple[Tree, list[Output]]:
    """The structure of a result, and each of its arrays in C order."""
    what = f"{CAPTURE}: the result"
    tree = Tree([result], DeviceArray, _is_array, what)
    stuck = [other for _, other in tree.others if looks_like_data(other)]
    if holder := tree.only_holder_of_tensors():
        stuck.append(holder[0])
    if stuck:
        kind = stuck[0] if isinstance(stuck[0], type) else type(stuck[0])
        raise TypeError(
            f"{what} holds a {kind.__name__}, whose arrays a graph cannot give back; return them "
            "in a dict, or see asyncuda.register_structure()."
        )
    outputs = [(_on_host if is_simulated else _on_device)(leaf) for leaf in tree.leaves]
    tree.plan_rebuilding(lambda *_: None)
    return tree, outputs


def shapes_of(layouts: Iterable[Layout]) -> list[tuple[tuple[int, ...], str]]:
    """What must stay the same in a function's results from one call to the next."""
    return [(layout.shape, layout.dtype.name) for layout in layouts]


def _is_array(value: object) -> bool:
    return (
        isinstance(value, DeviceArray) or is_host_array(value) or dlpack.offers(value, "__dlpack__")
    )


def _on_device(leaf: Any) -> Output:
    if pytorch.is_cuda_tensor(leaf):
        found = pytorch.describe(leaf.detach().resolve_conj().resolve_neg().contiguous())
        return Output(array_layout(found.dtype, found.shape), found.address, found.owner)
    if cupy.is_array(leaf):
        tight = leaf if leaf.flags.c_contiguous else leaf.copy()
        return Output(array_layout(tight.dtype, tight.shape), tight.data.ptr, tight)
    if isinstance(leaf, DeviceArray) and leaf._layout.contiguous:
        return Output(array_layout(leaf.dtype, leaf.shape), leaf.ptr, leaf)
    raise TypeError(
        f"{CAPTURE}: the result holds a {type(leaf).__name__}, which a graph cannot fill; return "
        "CUDA tensors, CuPy arrays or contiguous DeviceArrays."
    )


def _on_host(leaf: Any) -> Output:
    if isinstance(leaf, DeviceArray):
        host = array_at(leaf.ptr or 1, leaf.shape, leaf.strides, leaf.dtype, leaf)
    else:
        host = as_host_array(leaf, "the result")
    return Output(array_layout(host.dtype, host.shape), 0, host)
