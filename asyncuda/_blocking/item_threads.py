"""Runs the plain function of a blocking `map`, each item as a task on a thread."""

import asyncio
import contextvars
from collections.abc import Callable
from functools import partial
from typing import Any

from .._cuda.backend import Backend
from .._interop.pytorch import Modes
from .._loop.backends import Waiter, wake
from .._loop.shared import SharedLoop, ThreadTask, this_thread
from .._loop.worker import Worker
from .._turns.stream import CurrentStreams
from .future import Future

_is_item = contextvars.ContextVar("asyncuda.is_item", default=False)


def is_inside_item() -> bool:
    return _is_item.get()


class ItemThreads:
    """They take over the modes and current streams of the thread that makes this."""

    def __init__(self, loop: SharedLoop, backend: Backend) -> None:
        self._loop = loop
        self._ordinal = backend.ordinal
        self._modes = Modes.of_this_thread()
        self._streams = CurrentStreams.of_this_thread(backend)
        self._all: list[Worker] = []
        self._idle: list[Worker] = []

    async def call(self, fn: Callable[[Any], Any], holder: list[Any]) -> Any:
        """If cancelled, the function's waits raise, and this stays until it has returned."""
        if not self._idle:
            self._all.append(Worker("asyncuda-map"))
            self._idle.append(self._all[-1])
        worker, running = self._idle.pop(), asyncio.current_task()
        assert running is not None
        task = ThreadTask(running.get_name())
        results: list[Any] = []
        errors: list[BaseException] = []
        waiter = self._loop.waiter()
        waiters: dict[Waiter, None] = {waiter: None}

        def wake_all() -> None:
            for each in waiters:
                wake(each)

        def work() -> None:
            this_thread.task = task
            try:
                results.append(self._call(fn, holder))
            except BaseException as error:
                errors.append(error)
            self._loop.post(wake_all)

        worker.submit(partial(contextvars.copy_context().run, work))
        try:
            await waiter
        except asyncio.CancelledError:
            task.cancel()
            await self._loop.wait_despite_cancellation(waiters, lambda: bool(results or errors))
            errors.clear()  # Its traceback holds this list, and the item's arrays.
            raise
        finally:
            self._idle.append(worker)
        if not errors:
            return results.pop()
        if isinstance(errors[0], Exception | asyncio.CancelledError) and not isinstance(
            errors[0], StopIteration
        ):
            raise errors.pop()
        # As itself, it would end the loop or the consumer's `for`.
        raise RuntimeError(f"gpu.map(): fn raised {type(errors[0]).__name__}.") from errors.pop()

    def _call(self, fn: Callable[[Any], Any], holder: list[Any]) -> Any:
        _is_item.set(True)
        self._streams.use(self._ordinal)

        def call() -> Any:
            result = fn(holder.pop())
            return result.result() if isinstance(result, Future) else result

        return call() if self._modes is None else self._modes.call(call)

    def stop(self) -> None:
        for worker in self._all:
            worker.stop()

    def join(self) -> None:
        for worker in self._all:
            worker.join()
