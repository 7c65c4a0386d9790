"""The BlockingDevice that users hold. Each method hands its call to a `Device`."""

import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    contextmanager,
    suppress,
)
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

from .._copies.result import Convert
from .._device.device import Device, Keys
from .._errors import ClosedError
from .._kernels.kernel import Kernel
from .._loop.shared import PrivateLoop, SharedLoop
from .._models.graph import Graph
from .._pipelines.pipeline import PREFETCH_DEPTH, PipelineBlock
from .._scheduler.op import Op
from .._serving.batcher import Batcher
from .._serving.entry import BatcherEntry
from .._stack.stack import listed_samples
from .._structures.tree import checked_skip
from .._util import brief
from .future import Future, Futures
from .item_threads import ItemThreads, is_inside_item
from .loader import Loader, loader_for
from .pipelines import BlockingPipeline, converting_later, on_threads
from .waiting import check_may_wait, run_on_loop

_Args = ParamSpec("_Args")
_T = TypeVar("_T")
_Inner = TypeVar("_Inner")
_Result = TypeVar("_Result")
_PATIENCE = 0.5  # Seconds that an interrupted close waits for the user's functions to return.


class _Face:
    """Stands for an object of the async face."""

    def __init__(self, inner: Any, futures: Futures) -> None:
        self._inner = inner
        self._futures = futures
        self._loop = futures.loop


# Each of these makes a method from the async one, whose arguments and docstring it keeps.


def _returns(
    method: Callable[Concatenate[_Inner, _Args], _T],
) -> Callable[Concatenate[_Face, _Args], _T]:
    @wraps(method)
    def call(self: _Face, /, *args: _Args.args, **kwargs: _Args.kwargs) -> _T:
        return self._loop.in_turn(partial(method, self._inner, *args, **kwargs))

    return call


def _starts(
    method: Callable[Concatenate[_Inner, _Args], Op[_T]],
) -> Callable[Concatenate[_Face, _Args], Future[_T]]:
    @wraps(method)
    def start(self: _Face, /, *args: _Args.args, **kwargs: _Args.kwargs) -> Future[_T]:
        return self._futures.start(partial(method, self._inner, *args, **kwargs))

    return start


def _starts_any(method: Callable[..., Op[Any]]) -> Callable[..., Future[Any]]:
    """For a method with overloads, of which `_starts` would give type checkers only the first."""
    return _starts(method)


def _listing_first(method: Callable[..., Future[Any]]) -> Callable[..., Future[Any]]:
    """An iterator may be slow, or wait for threads that call the device, so it gets no turn."""

    @wraps(method)
    def stack(self: _Face, /, samples: object, **kwargs: object) -> Future[Any]:
        return method(self, listed_samples(samples), **kwargs)

    return stack


def _blocks(
    method: Callable[Concatenate[_Inner, _Args], Awaitable[_T]],
) -> Callable[Concatenate[_Face, _Args], _T]:
    name = f"gpu.{method.__name__}()"

    @wraps(method)
    def block(self: _Face, /, *args: _Args.args, **kwargs: _Args.kwargs) -> _T:
        return run_on_loop(self._loop, name, partial(method, self._inner, *args, **kwargs))

    return block


def _giving(
    face: Callable[[_T, Futures], _Result], method: Callable[Concatenate[_Face, _Args], _T]
) -> Callable[Concatenate[_Face, _Args], _Result]:
    @wraps(method)
    def call(self: _Face, /, *args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        return face(method(self, *args, **kwargs), self._futures)

    return call


@contextmanager
def _block_in_turns(block: AbstractContextManager[_T], futures: Futures) -> Iterator[_T]:
    entered = futures.loop.in_turn(block.__enter__)
    try:
        yield entered
    finally:
        futures.loop.in_turn(partial(block.__exit__, None, None, None))


@contextmanager
def _block_on_loop(
    name: str, block: AbstractAsyncContextManager[_T], futures: Futures
) -> Iterator[_T]:
    run = partial(run_on_loop, futures.loop, name)
    kind, cause = None, None
    entered: Any = run(block.__aenter__)
    try:
        yield entered
    except BaseException as error:
        kind, cause = type(error), error
        raise
    finally:
        with suppress(ClosedError):  # Closing has done what leaving would.
            run(partial(block.__aexit__, kind, cause, None), is_cleanup=True)
        del cause  # Or its traceback would hold it in a cycle.


class BlockingKernel(_Face):
    """A GPU function, from `gpu.kernel(...)` on a blocking device."""

    launch = _starts(Kernel.launch)
    max_cooperative_grid = _returns(Kernel.max_cooperative_grid)

    @property
    def name(self) -> str:
        return cast(Kernel, self._inner).name

    def __repr__(self) -> str:
        return f"<asyncuda.BlockingKernel {self.name}>"


class BlockingGraph(_Face):
    """A function that `gpu.capture(...)` has recorded on a blocking device. Call it likewise."""

    __call__ = _starts(Graph.__call__)
    free = _returns(Graph.free)

    def __repr__(self) -> str:
        return f"<asyncuda.BlockingGraph {self._inner._name}>"


class BlockingBatcher(_Face):
    """A function that `gpu.batcher(...)` serves on a blocking device. Any thread may call it."""

    __call__ = _starts(Batcher.__call__)
    statistics = _returns(Batcher.statistics)

    def __repr__(self) -> str:
        return f"<asyncuda.BlockingBatcher {self._inner._name}>"


@contextmanager
def _batching(entry: BatcherEntry, futures: Futures) -> Iterator[BlockingBatcher]:
    with _block_on_loop("gpu.batcher()", entry, futures) as batcher:
        yield BlockingBatcher(batcher, futures)


class BlockingDevice(_Face):
    """An open GPU, from `asyncuda.open_blocking`. Any thread may call it, and counts as a task.

    It has the methods of `Device`. Those that are async there block here, and those that give an
    `Op` give a `concurrent.futures.Future`.
    """

    _inner: Device

    def __init__(self, device: Device, loop: SharedLoop) -> None:
        """Call it on the loop that `device` was opened on."""
        scheduler, engine = device._scheduler, None
        if isinstance(loop, PrivateLoop):
            # A loop that spun would keep the turn from its callers, so they spin instead.
            if scheduler.spin_wait.can_spin:
                engine = device._resources.engine
            scheduler.spin_wait.can_spin = False
        super().__init__(device, Futures(loop, scheduler, engine))

    @property
    def ordinal(self) -> int:
        return self._inner.ordinal

    @property
    def simulated(self) -> bool:
        return self._inner.simulated

    upload = _starts_any(Device.upload)
    download = _starts_any(Device.download)
    copy = _starts_any(Device.copy)
    stack = _listing_first(_starts_any(Device.stack))
    run = _starts(Device.run)

    empty = _returns(Device.empty)
    zeros = _returns(Device.zeros)
    empty_like = _returns(Device.empty_like)
    asarray = _returns(Device.asarray)
    priority = _returns(Device.priority)
    statistics = _returns(Device.statistics)

    allocate = _blocks(Device.allocate)
    pinned = _blocks(Device.pinned)
    trim = _blocks(Device.trim)
    kernel = _giving(BlockingKernel, _blocks(Device.kernel))

    pin_in_place = _giving(
        partial(_block_on_loop, "gpu.pin_in_place()"), _returns(Device.pin_in_place)
    )
    pinned_numpy = _giving(_block_in_turns, _returns(Device.pinned_numpy))
    trace = _giving(_block_in_turns, _returns(Device.trace))
    batcher = _giving(_batching, _returns(Device.batcher))

    def wait(self, *things: object) -> Future[None]:
        """Done when this thread's work so far is, and the given futures, arrays, streams, events.

        The thread's later work follows it, whether or not anyone takes its result.
        """
        unwrapped = [each._op if isinstance(each, Future) else each for each in things]
        return self._futures.start(partial(self._inner.wait, *unwrapped))

    def capture(
        self,
        fn: Callable[..., object],
        /,
        *examples: object,
        kwargs: Mapping[str, object] | None = None,
        copies: int = 1,
        reads: object = (),
        writes: object = (),
        convert: Convert | None = None,
    ) -> BlockingGraph:
        """Record the GPU work of `fn(*examples, **kwargs)` as a CUDA graph."""
        check_may_wait(self._loop, "gpu.capture()")
        # Not in a task, since it takes this thread's lane, streams and modes.
        start = partial(
            self._inner._capturer.capture, fn, examples, kwargs, copies, reads, writes, convert
        )
        return BlockingGraph(self._futures.start(start).result(), self._futures)

    def map(
        self,
        fn: Callable[[_T], Future[_Result] | _Result],
        source: Iterable[_T] | AsyncIterable[_T],
        *,
        depth: int = 3,
    ) -> AbstractContextManager[Iterator[_Result]]:
        """Run `fn(item)` on a thread each, `depth` at a time, and give the results in order.

        If `fn` returns one of this device's futures, its result is given. The first failure is
        raised at its place, and cancels the later items. Leaving the block cancels all that are
        left: their waits raise `asyncio.CancelledError`, and it stays until they have returned.
        """
        if inspect.iscoroutinefunction(fn):
            raise TypeError(
                f"gpu.map(): on a blocking device, fn must be a plain function, not {brief(fn)}; "
                "take each operation's result() where it awaits."
            )
        block = self._loop.in_turn(partial(self._inner.map, cast(Any, fn), source, depth=depth))
        assert isinstance(block, PipelineBlock)
        threads = ItemThreads(self._loop, self._inner._resources.backend)
        block.line.adapt(partial(on_threads, threads))
        return BlockingPipeline(self._loop, block, threads)

    def prefetch(
        self,
        source: Iterable[object] | AsyncIterable[object],
        *,
        depth: int = PREFETCH_DEPTH,
        row_align: int | None = None,
        row_axis: int = -1,
        convert: Convert | None = None,
        skip: Keys = (),
    ) -> Loader:
        """A loader of finished uploads of the items, which stands wherever its source does.

        Each `for` over it is a new pass, and `with` gives one. The source may refill one buffer.
        """
        options: dict[str, Any] = {"depth": depth, "row_align": row_align, "row_axis": row_axis}
        options |= {"convert": convert, "skip": checked_skip(skip, "gpu.prefetch()")}

        def new_pass(source: Any) -> BlockingPipeline:
            block = self._loop.in_turn(partial(self._inner.prefetch, source, **options))
            assert isinstance(block, PipelineBlock)
            block.line.adapt(converting_later)
            return BlockingPipeline(self._loop, block, None)

        new_pass(source)  # Wrong arguments raise here, and not at the first loop.
        return loader_for(source, new_pass)

    def close(self) -> None:
        """Finish queued work, free everything, stop its threads, and raise any error unseen.

        Ctrl-C makes it withdraw queued work, and running kernels then finish in the background.
        """
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error)

    def _close(self, cause: BaseException | None) -> None:
        is_hurried = cause is not None and not isinstance(cause, Exception)
        try:
            self._close_on_loop(cause)
        except KeyboardInterrupt as interrupt:
            is_hurried = True
            self._close_on_loop(interrupt)  # The first attempt may never have begun.
            raise
        finally:
            if self._inner._scheduler.wakeups.closed and not self._loop.has_turn():
                self._join_threads(is_hurried)

    def _close_on_loop(self, cause: BaseException | None) -> None:
        self._loop.check_not_forked()
        wakeups, close = self._inner._scheduler.wakeups, partial(self._inner._closer.close, cause)
        try:
            if not wakeups.closed:
                run_on_loop(self._loop, "gpu.close()", close, is_cleanup=True)
        except ClosedError:
            if not wakeups.closed:  # Otherwise another thread has closed it, and ended the loop.
                raise

    def _join_threads(self, is_hurried: bool) -> None:
        patience = _PATIENCE if is_hurried else None
        # The loop waits for the functions of `map`, so one of them cannot wait for the loop.
        if isinstance(self._loop, PrivateLoop) and not is_inside_item():
            self._loop.join(patience)
        self._futures.callbacks.join(patience)
        self._inner._closer.join_threads()
        self._inner._resources.compilers.shutdown(wait=not is_hurried)

    def __repr__(self) -> str:
        return f"<asyncuda.BlockingDevice {self.ordinal}: {self._inner._resources.info.name}>"
