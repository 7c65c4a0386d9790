"""Reads a pipeline's items from any iterable, without blocking the loop."""

import contextvars
import copy
import gc
import inspect
import os
import threading
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Sized
from contextlib import suppress
from functools import partial
from itertools import cycle, starmap, zip_longest
from typing import Any

import anyio

from .._cuda.backend import Backend
from .._errors import ClosedError
from .._interop.private_calls import has_begun_again
from .._interop.pytorch import Modes
from .._loop.worker import Worker
from .._scheduler.op import Operation
from .._scheduler.scheduler import Scheduler
from .._turns.stream import CurrentStreams
from .._util import brief
from .refills import parts_of

END: Any = object()
_PATIENCE = 0.1  # Seconds for a reading thread to finish. It may be blocked for ever.
_WRAPPERS = cycle, enumerate, filter, map, starmap, zip, zip_longest


class Source:
    """This one reads a list, a tuple or a range, which never waits and refills nothing."""

    may_wait = False
    shares_workers = False  # With its later passes, so a read must not outlast this one.
    waits_for_uploads = False  # Whether `read` does so itself.
    first_on_demand: int | None = None  # From this item on, none may be read ahead.
    state: Any = None  # Its `state_dict()` after the last read, or the error from that.

    def __init__(self, iterable: Any) -> None:
        self.iterable = iterable
        self.upload: Operation[Any] | None = None  # Of the last item.
        self.prepare: Callable[[Any], Any] = lambda item: item
        self.parts_of: Callable[[Any], list[Any]] = parts_of  # Those that it must not refill.
        self._items: Any = None

    def begin(self) -> None:
        """For a thread: call `iter` now, as a plain loop would."""

    def stop_reading(self) -> None:
        """For a thread: wait for the read that is under way, and begin no other."""

    async def read(self) -> Any:
        """The next item, or END."""
        self._items = self._items or iter(self.iterable)
        return next(self._items, END)

    async def close(self) -> None:
        """Generators are closed, so that their cleanup runs now."""


def is_read_once(source: Any) -> bool:
    """Whether it is an iterator. Some loaders are too, but begin again at each `iter`."""
    code = getattr(getattr(type(source), "__iter__", None), "__code__", None)
    return isinstance(source, Iterator | AsyncIterator) and not (code and code.co_names)


def _iterators_in(source: object) -> list[object]:
    """Itself, or those that it wraps if it is a `zip` or the like, which has no weak references."""
    if type(source) not in _WRAPPERS:
        return [source] if is_read_once(source) else []
    held = [x for at in gc.get_referents(source) for x in (at if type(at) is tuple else [at])]
    return [found for each in held for found in _iterators_in(each)]


def open_source(source: object, scheduler: Scheduler, backend: Backend, name: str) -> Source:
    # A new one among them may bound the pass, as an `islice` does.
    inner = _iterators_in(source)
    if inner and all(id(each) in _read_ahead and not has_begun_again(each) for each in inner):
        raise RuntimeError(
            f"{name}: an earlier pass has read this {type(inner[0]).__name__} ahead, so items "
            "would be missing. Keep that pass and loop over it again, or give each an islice() of "
            "it, and read that to its end. If you have rewound it, pass islice(source, None)."
        )
    if isinstance(source, AsyncIterable):
        return _AsyncSource(source)
    if type(source) in (list, tuple, range):
        return Source(source)
    if isinstance(source, Iterable) or hasattr(source, "__getitem__"):
        return _BlockingSource(source, scheduler, backend, name)
    raise TypeError(
        f"{name}: source must be an iterable or an async iterable, not {brief(source)}."
    )


class _AsyncSource(Source):
    may_wait = True
    _items: AsyncIterator[Any] | None

    async def read(self) -> Any:
        if self._items is None:
            self._items = aiter(self.iterable)
        return await anext(self._items, END)

    async def close(self) -> None:
        items = self.iterable if self._items is None else self._items
        if inspect.isasyncgen(items):
            await items.aclose()


class _Readers:
    """Those of one iterable. They take turns, since its iterators may share its workers."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.latest: dict[int, object] = {}  # By the id of an iterator, the last to be given it.


_readers: weakref.WeakValueDictionary[int, _Readers] = weakref.WeakValueDictionary()

# By id, sources that are their own iterators, from a pass's first read until it finds their end.
_read_ahead: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _BlockingSource(Source):
    """Reads a plain iterable, always on the same thread, since some iterables insist on that."""

    may_wait = waits_for_uploads = True
    _items: Iterator[Any] | None

    def __init__(self, iterable: Any, scheduler: Scheduler, backend: Backend, name: str) -> None:
        super().__init__(iterable)
        self._scheduler, self._ordinal, self._name = scheduler, backend.ordinal, name
        self._context, self._modes = contextvars.copy_context(), Modes.of_this_thread()
        self._streams = CurrentStreams.of_this_thread(backend)
        self._readers, self._token = _readers.setdefault(id(iterable), _Readers()), object()
        self._worker: Worker | None = None
        self._closing_error: Exception | None = None
        self._is_closed = False
        self._count, self._pid = 0, os.getpid()
        self.shares_workers = getattr(iterable, "persistent_workers", False) is True
        # accelerate's loaders tell the training step when they have given their last batch.
        if hasattr(type(iterable), "reset") and hasattr(iterable, "gradient_state"):
            with suppress(TypeError):
                self.first_on_demand = len(iterable) - 1 if isinstance(iterable, Sized) else None
            if self.first_on_demand is None:
                raise self._ends_unannounced()

    def begin(self) -> None:
        self._thread().call(partial(self._as_the_caller, self._iter))

    def stop_reading(self) -> None:
        self._is_closed = True
        if os.getpid() == self._pid:  # A forked worker has the lock, but not its holder.
            with self._readers.lock:
                pass

    async def read(self) -> Any:
        upload, self.upload = self.upload, None
        job = partial(self._as_the_caller, partial(self._next, upload.id if upload else None))
        return await self._scheduler.wakeups.run(self._thread().submit, job)

    def _thread(self) -> Worker:
        if self._worker is None:
            self._worker = Worker("asyncuda-reader")
            self._scheduler.wakeups.workers.add(self._worker)
            weakref.finalize(self, self._worker.stop).atexit = False
        return self._worker

    def _as_the_caller(self, job: Callable[[], Any]) -> Any:
        return self._context.run(job if self._modes is None else partial(self._modes.call, job))

    def _iter(self) -> None:
        self._streams.use(self._ordinal, may_start=False)
        with self._readers.lock:
            self._items = iter(self.iterable)
            self._readers.latest[id(self._items)] = self._token

    def _next(self, upload: int | None) -> Any:
        # Not through the loop, which a training step may be holding.
        while upload and not (self._scheduler.wait_until_read(upload) or self._is_closed):
            pass
        with self._readers.lock:
            if self._items is None and not self._is_closed:
                self._iter()
            if self._is_closed:
                return END
            if self._readers.latest.get(id(self._items)) is not self._token:
                raise RuntimeError(
                    f"{self._name}: a later loop over this loader has taken its only iterator, "
                    "as with persistent workers. Finish this one first, or make a second loader."
                )
            assert self._items is not None
            if not self._count and is_read_once(self.iterable):
                for each in _iterators_in(self._items):
                    with suppress(TypeError):  # The built-in iterators have no weak references.
                        _read_ahead[id(each)] = each
            item = next(self._items, END)
            if item is END:
                for each in _iterators_in(self._items):
                    _read_ahead.pop(id(each), None)
                return END
            self._count += 1
            if self._count <= (self.first_on_demand or 0) and self.iterable.end_of_dataloader:
                raise self._ends_unannounced()
            if hasattr(type(self.iterable), "state_dict"):
                try:
                    self.state = copy.deepcopy(self.iterable.state_dict())
                except Exception as error:
                    self.state = error
        return self.prepare(item)

    def _ends_unannounced(self) -> TypeError:
        return TypeError(
            f"{self._name}: this loader of accelerate's has no true len(), so reading ahead would "
            "tell the training step of its end too early; use it as it is, or give its dataset one."
        )

    async def close(self) -> None:
        worker, self._is_closed, self.upload = self._worker, True, None
        if worker is None:
            return
        worker.submit(partial(self._as_the_caller, self._close))
        try:
            with (
                anyio.move_on_after(None if self.shares_workers else _PATIENCE),
                suppress(ClosedError),
            ):
                await self._scheduler.wakeups.run(worker.submit, bool)  # It runs after `_close`.
        finally:
            worker.stop()
        if self._closing_error is not None:
            raise self._closing_error

    def _close(self) -> None:
        items, self._items = self._items, None
        with self._readers.lock:
            if self._readers.latest.get(id(items)) is not self._token:
                return
            del self._readers.latest[id(items)]
            try:
                if inspect.isgenerator(items):
                    items.close()
            except Exception as error:
                self._closing_error = error
