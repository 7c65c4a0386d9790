"""Reads a pipeline's items from any iterable, without blocking the loop."""

import contextvars
import inspect
from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import anyio

from .._errors import ClosedError
from .._loop.wakeups import Wakeups
from .._loop.worker import Worker
from .._util.checks import brief

END: Any = object()
_PATIENCE = 0.1  # Seconds for a reading thread to finish. It may be blocked for ever.


class Source(Protocol):
    may_wait: bool

    async def read(self) -> Any:
        """The next item, or END."""

    async def close(self) -> None:
        """Generators are closed, so that their cleanup runs now."""


def open_source(source: object, wakeups: Wakeups, name: str) -> Source:
    if isinstance(source, AsyncIterable):
        return _AsyncSource(source)
    if type(source) in (list, tuple, range):
        return _ReadySource(source)  # type: ignore[arg-type]
    if isinstance(source, Iterable) or hasattr(source, "__getitem__"):
        return _BlockingSource(source, wakeups)
    raise TypeError(
        f"{name}: source must be an iterable or an async iterable, not {brief(source)}."
    )


class _ReadySource:
    may_wait = False

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = iter(items)

    async def read(self) -> Any:
        return next(self._items, END)

    async def close(self) -> None:
        pass


class _AsyncSource:
    may_wait = True

    def __init__(self, items: AsyncIterable[Any]) -> None:
        self._items = aiter(items)

    async def read(self) -> Any:
        return await anext(self._items, END)

    async def close(self) -> None:
        if inspect.isasyncgen(self._items):
            await self._items.aclose()


class _BlockingSource:
    """Reads a plain iterable, always on the same thread, since some iterables insist on that."""

    may_wait = True

    def __init__(self, iterable: Any, wakeups: Wakeups) -> None:
        self._iterable = iterable
        self._items: Iterator[Any] | None = None
        self._wakeups = wakeups
        self._context = contextvars.copy_context()
        self._worker: Worker | None = None
        self._closing_error: Exception | None = None

    async def read(self) -> Any:
        if self._worker is None:
            self._worker = Worker("asyncuda-reader")
            self._wakeups.workers.add(self._worker)
        return await self._wakeups.run(self._worker.submit, partial(self._context.run, self._next))

    def _next(self) -> Any:
        if self._items is None:
            self._items = iter(self._iterable)
        return next(self._items, END)

    async def close(self) -> None:
        worker = self._worker
        if worker is None:
            return

        worker.submit(partial(self._context.run, self._close))
        try:
            with anyio.move_on_after(_PATIENCE), suppress(ClosedError):
                await self._wakeups.run(worker.submit, bool)  # A no-op that runs after `_close`.
        finally:
            worker.stop()
        if self._closing_error is not None:
            raise self._closing_error

    def _close(self) -> None:
        items, self._items = self._items, None
        try:
            if inspect.isgenerator(items):
                items.close()
        except Exception as error:
            self._closing_error = error
