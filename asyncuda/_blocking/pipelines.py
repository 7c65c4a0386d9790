"""`map` and `prefetch` as `with` and `for`. The pipeline itself runs on the loop, unchanged."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NoReturn

from .._errors import ClosedError
from .._loop.backends import wake
from .._loop.shared import SharedLoop
from .._loop.wakeups import Wakeups
from .._pipelines.pipeline import Pipeline, PipelineBlock, Relay
from .._pipelines.sources import END
from .._scheduler.op import Operation
from .item_threads import ItemThreads
from .waiting import closed_error, run_on_loop

Later = Callable[[], Any]  # Gives an item's result, on the consumer's thread.


def on_threads(threads: ItemThreads, fn: Callable[[Any], Any]) -> Callable[[Any], Awaitable[Later]]:
    async def call(holder: list[Any]) -> Later:
        return [await threads.call(fn, holder)].pop

    return lambda item: call([item])


def converting_later(upload: Callable[[Any], Operation[Any]]) -> Callable[[Any], Awaitable[Later]]:
    """Leaves `convert` to the consumer, on whose stream the result will be used."""

    async def finish(op: Operation[Any]) -> Later:
        make = op.hooks.make
        if make is None:
            return [await op].pop
        op.hooks = op.hooks._replace(make=None)
        await op
        return make

    return lambda item: finish(upload(item))


class Results(Iterator[Any], Relay):
    def __init__(self, loop: SharedLoop, wakeups: Wakeups, line: Pipeline, name: str) -> None:
        self.line = line
        self._loop = loop
        self._wakeups = wakeups
        self._name = name
        self._has_failed = False
        self.on_item: Callable[[Any, bool], None] = lambda state, is_end: None

    def __len__(self) -> int:
        return len(self.line)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> "Results":
        self.line.check_not_over()
        return self

    def __next__(self) -> Any:
        later = END if self._has_failed else run_on_loop(self._loop, self._name, self._take)
        self.on_item(self.line.state, later is END)
        if later is END:
            raise StopIteration
        try:
            return later()
        except Exception as error:
            self._has_failed = self.line.is_over = True
            if isinstance(error, StopIteration):  # As itself, it would end the results quietly.
                raise RuntimeError(f"{self._name}: convert raised StopIteration.") from error
            raise

    async def _take(self) -> Any:
        if self._wakeups.closed:  # Its items are being cancelled, which must not look like the end.
            raise closed_error()
        return await anext(self.line, END)


class _Holder:
    """A task that stays inside the pipeline's `async with`, which must end where it began."""

    def __init__(self, block: PipelineBlock, loop: SharedLoop, threads: ItemThreads | None) -> None:
        self._block = block
        self._loop = loop
        self._threads = threads
        self.leaving = loop.waiter()
        self._task: asyncio.Task[Exception | None] | None = None

    async def enter(self) -> None:
        self._task = asyncio.create_task(self._hold(), name="asyncuda pipeline")

    async def _hold(self) -> Exception | None:
        """Returns any error from closing the source."""
        try:
            async with self._block:
                await self.leaving
        except Exception as error:
            return error
        finally:
            if self._threads is not None:
                self._threads.stop()
        return None

    async def leave(self) -> Exception | None:
        wake(self.leaving)
        return None if self._task is None else await asyncio.shield(self._task)


class BlockingPipeline(AbstractContextManager[Iterator[Any]]):
    def __init__(self, loop: SharedLoop, block: PipelineBlock, threads: ItemThreads | None) -> None:
        wakeups = block.line.wakeups
        self._loop = loop
        self._name = block.line.name
        self._threads = threads
        self._holder = _Holder(block, loop, threads)
        self.results = Results(loop, wakeups, block.line, self._name)
        self._was_entered = False
        # Ctrl-C can skip `__exit__`, and the pipeline must still end.
        leave: Callable[[], object] = partial(wake, self._holder.leaving)
        self._lease = wakeups.wakeup_fd.lease(leave, wakeups.calls, True)

    def __len__(self) -> int:
        return len(self.results)

    def __enter__(self) -> Iterator[Any]:
        if self._was_entered:
            raise RuntimeError(f"This block was already entered; call {self._name} again.")
        self._was_entered = True
        try:
            run_on_loop(self._loop, self._name, self._holder.enter)
        except BaseException:
            self._lease.end()  # There will be no `__exit__`, and a traceback may keep this alive.
            raise
        return self.results

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        closing_error = None
        self._lease.end()
        with suppress(ClosedError):  # Closing the device has ended the pipeline.
            closing_error = run_on_loop(self._loop, self._name, self._holder.leave, is_cleanup=True)
            if self._threads is not None:
                self._threads.join()
        if closing_error is not None:
            if error is None:
                raise closing_error
            error.add_note(f"Closing the source also failed: {closing_error!r}")

    def __iter__(self) -> NoReturn:
        raise TypeError(
            f"{self._name} runs threads, which need a block to end with; write "
            f"`with {self._name[:-1]}...) as results:` and iterate over results."
        )
