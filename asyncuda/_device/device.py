"""The Device that users hold. Its methods only delegate."""

import os
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Literal, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._arrays.array import DeviceArray
from .._arrays.layout import layout_like, new_layout
from .._copies.result import Convert
from .._copies.transfers import Transfers
from .._cuda.resources import Resources
from .._interop.foreign import Foreign
from .._interop.host_arrays import as_host_array, is_cpu_tensor
from .._interop.pytorch import is_cuda_tensor
from .._interop.tables import columns_of, is_table
from .._kernels.kernel import Kernel
from .._kernels.loading import KernelLoader
from .._memory.device_pool import DevicePool
from .._memory.pinned_in_place import PIN_IN_PLACE, InPlacePins, PinnedBlock
from .._memory.pinned_numpy import PinnedNumpy
from .._memory.pinned_pool import PinnedPool
from .._models.capture import Capturer
from .._models.graph import Graph
from .._models.run import run
from .._models.services import Services
from .._pipelines.pipeline import PREFETCH_DEPTH, pipeline
from .._pipelines.refills import skipped_parts, with_cuda_tensors_cloned
from .._scheduler.op import DEVICE_ONLY, Op
from .._scheduler.scheduler import Scheduler
from .._scheduler.trace import Trace
from .._serving.batch_sizes import Shapes
from .._serving.entry import BatcherEntry
from .._stack.stack import stack
from .._structures.tree import checked_skip
from .._turns.turns import Turns
from .close import Closer
from .statistics import Statistics, statistics_of

_T = TypeVar("_T")
_Result = TypeVar("_Result")
Shape = int | Sequence[int]
HostArray = NDArray[Any] | bytes | bytearray | memoryview
DType = DTypeLike | Any  # PyTorch's dtypes work too.
Keys = Iterable[Hashable]
Index = tuple[ArrayLike | None, ArrayLike | None]


class Device:
    """An open GPU, from `asyncuda.open`. It belongs to the event loop that opened it.

    Operations start when called. Those of one task run in order; those of different tasks wait
    for each other only where they touch the same device bytes and one of them writes.
    """

    def __init__(self, scheduler: Scheduler, resources: Resources, closer: Closer) -> None:
        self._scheduler = scheduler
        self._resources = resources
        self._closer = closer
        self._pool = DevicePool(scheduler, resources)
        self._pinned = PinnedPool(scheduler, resources)
        self._in_place = InPlacePins(scheduler, resources, self._pinned)
        self._pinned_numpy = PinnedNumpy(scheduler, resources, self._pinned)
        self._foreign = Foreign(scheduler, resources)
        turns = Turns(scheduler, resources)
        self._transfers = Transfers(
            scheduler, self._pool, self._pinned, self._foreign, resources, turns
        )
        self._handle = closer.close_when_dropped(self._pool.is_empty)
        self._kernels = KernelLoader(scheduler, resources, self._foreign, self._handle)
        self._services = Services(
            scheduler, resources, self._pool, self._foreign, self._transfers, turns, self._handle
        )
        self._capturer = Capturer(self._services)

    @property
    def ordinal(self) -> int:
        return self._resources.ordinal

    @property
    def simulated(self) -> bool:
        return self._resources.backend.is_simulated

    @overload
    def upload(
        self,
        src: HostArray,
        *,
        out: DeviceArray | None = None,
        row_align: int | None = None,
        row_axis: int = -1,
        index: Index | None = None,
    ) -> Op[DeviceArray]: ...
    @overload
    def upload(
        self,
        src: object,
        *,
        out: object = None,
        row_align: int | None = None,
        row_axis: int = -1,
        index: Index | None = None,
        convert: Convert | None = None,
        skip: Keys = (),
    ) -> Op[Any]: ...
    def upload(
        self,
        src: object,
        *,
        out: object = None,
        row_align: int | None = None,
        row_axis: int = -1,
        index: Index | None = None,
        convert: Convert | None = None,
        skip: Keys = (),
    ) -> Op[Any]:
        """Copy an array, or a structure of them, to the device. Leave it alone until done.

        `index=(src_rows, out_rows)` gathers and scatters along the first axis. `convert` is
        applied to each resulting array. The values of the keys and fields in `skip` pass untouched.

        If cancelled, `out` may be partly written, and reading it raises `AbortedError`.
        """
        return self._transfers.upload(src, out, (row_align, row_axis), index, convert, skip)

    @overload
    def download(self, src: DeviceArray, *, index: Index | None = None) -> Op[NDArray[Any]]: ...
    @overload
    def download(
        self,
        src: object,
        *,
        out: object = None,
        index: Index | None = None,
        convert: Convert | None = None,
        skip: Keys = (),
    ) -> Op[Any]: ...
    def download(
        self,
        src: object,
        *,
        out: object = None,
        index: Index | None = None,
        convert: Convert | None = None,
        skip: Keys = (),
    ) -> Op[Any]:
        """Copy a device array, or a structure of them, to the host. Leave `out` alone until done.

        If cancelled, `out` may be partly written.
        """
        op = self._transfers.download(src, out, index, convert, skip)
        if out is not None:
            op.lane.download = op.id
        return op

    @overload
    def copy(
        self,
        src: DeviceArray,
        *,
        row_align: int | None = None,
        row_axis: int = -1,
        index: Index | None = None,
    ) -> Op[DeviceArray]: ...
    @overload
    def copy(
        self,
        src: object,
        *,
        out: object = None,
        row_align: int | None = None,
        row_axis: int = -1,
        index: Index | None = None,
        skip: Keys = (),
    ) -> Op[Any]: ...
    def copy(
        self,
        src: object,
        *,
        out: object = None,
        row_align: int | None = None,
        row_axis: int = -1,
        index: Index | None = None,
        skip: Keys = (),
    ) -> Op[Any]:
        """Copy on the device. A new array is tight unless `row_align` is given.

        If cancelled, `out` may be partly written, and reading it raises `AbortedError`.
        """
        return self._transfers.copy(src, out, (row_align, row_axis), index, skip)

    def stack(
        self,
        samples: Iterable[object],
        *,
        pad: object = None,
        skip: Keys = (),
        out: object = None,
        row_align: int | None = None,
        row_axis: int = -1,
        convert: Convert | None = None,
    ) -> Op[Any]:
        """`upload(np.stack(samples))`, with no big array between. Leave them alone until done.

        Samples may be structures: their arrays, numbers and lists of numbers are stacked, and other
        values, and those of the keys in `skip`, become lists. With `pad`, a value or a dict of them
        by key, shapes may differ, `out` may be larger, and the rest is filled.

        If cancelled, `out` may be partly written, and reading it raises `AbortedError`.
        """
        return stack(self._transfers, samples, pad, skip, out, (row_align, row_axis), convert)

    def empty(
        self, shape: Shape, dtype: DType, *, row_align: int | None = None, row_axis: int = -1
    ) -> DeviceArray:
        """A new array, at once, or `OutOfMemoryError` if live arrays would pass `device_limit`.

        With `row_align`, each row starts at a multiple of that many bytes, and the padding is
        zero. A row is `row_axis` and the axes after it.
        """
        return self._pool.empty(new_layout(shape, dtype, row_align, row_axis))

    def zeros(
        self, shape: Shape, dtype: DType, *, row_align: int | None = None, row_axis: int = -1
    ) -> DeviceArray:
        """Like `empty`, and queues filling it with zeros."""
        return self._pool.empty(new_layout(shape, dtype, row_align, row_axis), zeroed=True)

    def empty_like(
        self, like: Any, *, row_align: int | None = None, row_axis: int = -1
    ) -> DeviceArray:
        """`empty` with the shape and dtype of a device or host array, but not its padding."""
        return self._pool.empty(layout_like(_typed(like, self._foreign), row_align, row_axis))

    async def allocate(
        self, shape: Shape, dtype: DType, *, row_align: int | None = None, row_axis: int = -1
    ) -> DeviceArray:
        """Like `empty`, but waits its turn for room under `device_limit`."""
        return await self._pool.allocate(new_layout(shape, dtype, row_align, row_axis))

    async def pinned(self, shape: Shape, dtype: DType) -> NDArray[Any]:
        """A NumPy array in pinned memory, which needs no staging. Waits its turn for room.

        It returns to the pool with its last view, and stays valid after the device closes.
        """
        return await self._pinned.new_array(new_layout(shape, dtype))

    def pin_in_place(self, array: object) -> AbstractAsyncContextManager[None]:
        """Pin a NumPy array, buffer or CPU tensor for the block, so that it needs no staging.

        Entering waits its turn for room under `pinned_limit`. Leaving waits for the copies that are
        in flight, and for running kernels. If cancelled, it waits half a second at most, and the
        array is kept alive until it has been unpinned in the background.
        """
        self._scheduler.enter()
        what, way_out = f"{PIN_IN_PLACE}: the array", "pin each host array in a block of its own"
        host = as_host_array(array, what, may_write=True, way_out=way_out)
        return PinnedBlock(self._in_place, host)

    def pinned_numpy(self) -> AbstractContextManager[None]:
        """Make NumPy's big new arrays pinned ones, while the pool is under half of `pinned_limit`.

        It never waits. Tasks and threads that inherit the context share it until the block ends.
        """
        return self._pinned_numpy.block()

    async def kernel(
        self,
        source: str | bytes | os.PathLike[str],
        name: str,
        *,
        signature: str | None = None,
        options: Iterable[str] = (),
        cpu: Callable[..., object] | None = None,
    ) -> Kernel:
        """Compile and load a kernel. Loading waits for running kernels, so do it up front.

        Args:
            source: CUDA C++ text, the `Path` of a .cu, .ptx, .cubin or .fatbin file, or the
                bytes of one.
            name: The `__global__` function, such as `"scale"` or `"ops::scale<float>"`.
            signature: For PTX and binaries, its C++ parameters: `"const float* x, int n"`.
            options: For NVRTC, such as `"-DTILE=16"`.
            cpu: What the simulator runs instead, once per launch, with arrays as NumPy views.
        """
        return await self._kernels.load(source, name, signature, options, cpu)

    def run(
        self,
        fn: Callable[..., _Result],
        /,
        *args: object,
        kwargs: Mapping[str, object] | None = None,
        reads: object = (),
        writes: object = (),
        convert: Convert | None = None,
        stream: object = None,
    ) -> Op[_Result]:
        """Call `fn(*args, **kwargs)` on a thread, with the caller's streams current there.

        Runs and graph calls take turns, as they would on one thread. With `stream`, a PyTorch or
        CuPy stream, its work goes there instead, and may overlap theirs.

        It is done when the GPU work that `fn` queued is. Device arrays among the arguments count as
        read and written, unless they are in `reads`. `reads` and `writes` also name what `fn`
        reaches in other ways. `convert` is applied to each `DeviceArray` among the arguments.

        Once `fn` has begun it cannot be stopped: a cancelled waiter stays until it returns. If it
        raises, or is cancelled before it begins, reading what it writes raises `AbortedError`.
        """
        return run(self._services, fn, args, kwargs, reads, writes, convert, stream)

    async def capture(
        self,
        fn: Callable[..., object],
        /,
        *examples: object,
        kwargs: Mapping[str, object] | None = None,
        copies: int = 1,
        reads: object = (),
        writes: object = (),
        convert: Convert | None = None,
    ) -> Graph:
        """Record the GPU work of `fn(*examples, **kwargs)` as a CUDA graph.

        It calls `fn` a few times, and leaves the model's state as it found it.

        Args:
            copies: How many calls may overlap on the GPU. Each has buffers of its own.
            reads: Device arrays that every call reads, if PyTorch does not see them.
            writes: Likewise, those that every call changes.
            convert: Applied to the device array that stands for each array among the examples.
        """
        return await self._capturer.capture(fn, examples, kwargs, copies, reads, writes, convert)

    def batcher(
        self,
        fn: Callable[[Any], object],
        example: object,
        *,
        max_batch: int = 32,
        lengths: Iterable[int] | None = None,
        max_tokens: int | None = None,
        pad: object = None,
        max_wait: float = 0,
        max_queue: int = 4096,
        capture: bool = True,
        check: bool = True,
        convert: Convert | None = None,
    ) -> BatcherEntry:
        """Serve `fn`, which takes a batch, to callers who each have one sample like `example`.

        It gives a `Batcher`, by `async with`, or by `await` and later `await batcher.aclose()`.

        Args:
            lengths: A first axis may vary, and is filled up to the next of these with `pad`.
            max_tokens: The most rows times length in a batch.
            max_wait: Seconds that a request may wait for company although the GPU is free.
            capture: Whether to record a graph for each shape, or else to call `fn` through `run`.
            check: Whether to refuse a `fn` whose answers depend on neighbours or on padding.
            convert: Applied to each array of a batch, for `fn`.
        """
        return BatcherEntry(
            self._services,
            self._capturer,
            self._pinned,
            fn,
            example,
            Shapes(max_batch, lengths, max_tokens, pad),
            pad=pad,
            max_wait=max_wait,
            max_queue=max_queue,
            capture=capture,
            check=check,
            convert=convert,
        )

    def asarray(self, array: object) -> DeviceArray:
        """A view of another library's device array, ordered after its current stream as of now.

        Before using what that library writes to it later, call `wait` on its stream or an event.
        """
        self._scheduler.enter()
        return self._foreign.array(array, "gpu.asarray(): the array", may_write=True)

    def wait(self, *things: object) -> Op[None]:
        """Done when this task's work so far is, and the given operations, arrays, streams, events.

        The task's later work follows it, whether or not it is awaited.
        """
        return self._foreign.wait(things)

    def priority(self, level: Literal["high", "normal", "low"]) -> AbstractContextManager[None]:
        """Give what is called inside, and in tasks started inside, that share of the GPU.

        Order is unchanged, so what an urgent operation must follow becomes urgent too.
        """
        return self._scheduler.prioritized(level)

    def map(
        self,
        fn: Callable[[_T], Awaitable[_Result]],
        source: Iterable[_T] | AsyncIterable[_T],
        *,
        depth: int = 3,
    ) -> AbstractAsyncContextManager[AsyncIterator[_Result]]:
        """Run `fn(item)` in a task each, `depth` at a time, and give the results in order.

        The first failure is raised at its place, and cancels the later items. Leaving the block
        cancels all that are left, and closes `source` if it is a generator. A plain iterable is
        read in a thread.
        """
        return pipeline(
            self._scheduler, self._resources.backend, fn, source, depth, "gpu.map()", self._handle
        )

    def prefetch(
        self,
        source: Iterable[object] | AsyncIterable[object],
        *,
        depth: int = PREFETCH_DEPTH,
        row_align: int | None = None,
        row_axis: int = -1,
        convert: Convert | None = None,
        skip: Keys = (),
    ) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
        """Give finished uploads of the items, in order, like `map` over `upload`.

        The next uploads are under way before each is given, so they overlap even a training step
        that never awaits. The source may refill one buffer.
        """
        skipped = checked_skip(skip, "gpu.prefetch()")

        def upload(item: object) -> Op[Any]:
            # A collate function may give None for a bad batch, and accelerate moves its own.
            if item is None or is_cuda_tensor(item):
                return self._scheduler.submit(
                    self._scheduler.enter(), name, DEVICE_ONLY, (), (), result=item
                )
            return self._transfers.upload(item, None, (row_align, row_axis), None, convert, skipped)

        name, backend = "gpu.prefetch()", self._resources.backend
        block = pipeline(
            self._scheduler, backend, upload, source, depth, name, self._handle, uploads=True
        )
        # On the reader's thread, since joining a column's chunks is a copy.
        block.line.source.prepare = lambda item: (
            columns_of(item, skipped, name)
            if is_table(type(item))
            else with_cuda_tensors_cloned(item, skipped, name)
        )
        block.line.source.parts_of = lambda item: skipped_parts(item, skipped, name)
        return block

    def trace(self) -> AbstractContextManager[Trace]:
        """Record a timeline of the operations called inside the block, to `save` afterwards."""
        self._scheduler.enter()
        return self._scheduler.tracer.recording()

    def statistics(self) -> Statistics:
        """Memory and work as of now, and totals since opening. Any thread may call it."""
        return statistics_of(self._scheduler, self._resources.engine, self._pool, self._pinned)

    async def trim(self) -> None:
        """Give idle device and pinned memory back. Unpinning waits for running kernels."""
        self._scheduler.enter()
        self._transfers.results.trim()
        unpinning = self._pinned.trim()
        await self._pool.trim()
        for op in unpinning:
            await op

    async def aclose(self) -> None:
        """Finish queued work, free everything, and raise any error that no one saw.

        If cancelled, it withdraws queued work, and running kernels finish in the background.
        """
        await self._closer.close(None)

    def __repr__(self) -> str:
        return f"<asyncuda.Device {self.ordinal}: {self._resources.info.name}>"


def _typed(like: Any, foreign: Foreign) -> Any:
    """Return `like`, or for a tensor a view of it, so that the dtype is NumPy's."""
    if isinstance(getattr(like, "dtype", None), np.dtype) or not hasattr(like, "__dlpack__"):
        return like
    what = "gpu.empty_like(): the array"
    return (
        as_host_array(like, what)
        if is_cpu_tensor(like)
        else foreign.array(like, what, may_write=False)
    )
