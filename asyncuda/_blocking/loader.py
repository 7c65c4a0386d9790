"""What `prefetch` gives on a blocking device. It stands wherever its source does."""

import copy
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, NoReturn, Self

from .._pipelines.sources import Source, is_read_once
from .pipelines import BlockingPipeline

NewPass = Callable[[Any], BlockingPipeline]
_NOT_AHEAD: Any = object()


class _Passes:
    """What a loader knows, kept apart from the attributes that it shares with its source."""

    def __init__(self, source: Any, new_pass: NewPass) -> None:
        self.source = source
        self.new_pass = new_pass
        self.has_read = False
        self.state: Any = _NOT_AHEAD  # The source's, as of the last item that was delivered.
        self.reader: Source | None = None  # Of the last pass that gave an item.
        self.last: Callable[[], object] = bool  # Gives that pass, unless it was dropped.

    def begin(self) -> BlockingPipeline:
        if self.has_read and is_read_once(self.source):
            raise RuntimeError(
                f"gpu.prefetch(): its source is a {type(self.source).__name__}, which can be read "
                "only once. For more epochs, pass a DataLoader. To go on where a loop left off, "
                "keep one `iter(loader)`, and loop over that."
            )
        pipeline = self.new_pass(self.source)
        reader, last = pipeline.results.line.source, weakref.ref(pipeline)
        pipeline.results.on_item = partial(self._note_item, reader, last)
        return pipeline

    def settle(self) -> None:
        """Once a pass is dropped, wait for its reader, and notice what the user changes since."""
        if self.reader is not None and self.last() is None:
            self.reader.stop_reading()
            with suppress(Exception):
                now, then = self.source.state_dict(), self.reader.state
                if repr(now) != repr(then):  # Arrays in it would make `==` raise.
                    self.state = _NOT_AHEAD

    def _note_item(
        self, reader: Source, last: Callable[[], object], state: Any, is_end: bool
    ) -> None:
        self.reader, self.last = reader, last
        self.has_read, self.state = True, _NOT_AHEAD if is_end else state


class Loader:
    """Each `for` is a new pass, and dropping a pass ends it. `with` gives one pass."""

    __slots__ = ()
    _passes: _Passes
    _entered: list[BlockingPipeline]  # Not in `_passes`, so that a dropped loader ends them now.

    def _set_up(self, source: Any, new_pass: NewPass) -> Self:
        object.__setattr__(self, "_passes", _Passes(source, new_pass))
        object.__setattr__(self, "_entered", [])
        return self

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self._passes.begin())

    def __len__(self) -> int:
        return len(self._passes.source)

    def __bool__(self) -> bool:
        with suppress(TypeError):  # It has no length.
            return len(self) > 0
        return True

    def __copy__(self) -> "Loader":
        return loader_for(copy.copy(self._passes.source), self._passes.new_pass)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Loader":
        return loader_for(copy.deepcopy(self._passes.source, memo), self._passes.new_pass)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("What gpu.prefetch() gives cannot be pickled; pickle its source instead.")

    def __enter__(self) -> Iterator[Any]:
        passes = self._passes
        pipeline = passes.begin()
        results = pipeline.__enter__()
        passes.has_read = True
        self._entered.append(pipeline)
        return results

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)


class _WithState:
    __slots__ = ()
    _passes: _Passes

    def state_dict(self) -> Any:
        """As of the last item that was delivered, although the source has been read further."""
        self._passes.settle()
        state = self._passes.state
        if isinstance(state, Exception):
            raise state
        return self._passes.source.state_dict() if state is _NOT_AHEAD else state

    def load_state_dict(self, state: Any) -> Any:
        self._passes.settle()
        self._passes.state = _NOT_AHEAD
        return self._passes.source.load_state_dict(state)


class _Forwarding(Loader):
    __slots__ = ("_entered", "_passes")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._passes.source, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._passes.source, name, value)


class _ForwardingState(_WithState, _Forwarding):
    __slots__ = ()


class _Subclass(Loader):
    """Frameworks shard a DataLoader by building another of its class, and pass over all else."""

    __slots__ = ()
    _source_class: ClassVar[type]
    _new_pass: ClassVar[NewPass]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._stand_for(self._source_class(*args, **kwargs))

    def _stand_for(self, source: Any) -> Self:
        object.__setattr__(self, "__dict__", vars(source))
        return self._set_up(source, type(self)._new_pass)


def loader_for(source: Any, new_pass: NewPass) -> Loader:
    cls, has_state = type(source), hasattr(type(source), "state_dict")
    data = sys.modules.get("torch.utils.data")
    # accelerate's loaders only pose as DataLoaders, and it tells them apart by their true class.
    if data and isinstance(source, data.DataLoader) and not issubclass(cls, Loader):
        members = {
            "__slots__": ("_entered", "_passes"),
            "_source_class": cls,
            "_new_pass": staticmethod(new_pass),
        }
        subclass = type(cls.__name__, (*[_WithState] * has_state, _Subclass, cls), members)
        new: _Subclass = object.__new__(subclass)
        return new._stand_for(source)
    loader = object.__new__(_ForwardingState if has_state else _Forwarding)
    return loader._set_up(source, new_pass)


class _Pass(Iterator[Any]):
    """It asks its source for no more than a plain loop would have, until the first item is wanted.

    So a shuffle draws its seed at the same point among the program's other draws.
    """

    def __init__(self, pipeline: BlockingPipeline) -> None:
        self._pipeline: BlockingPipeline | None = pipeline
        self._results: Iterator[Any] | None = None
        self._has_failed = False
        self._source = pipeline.results.line.source
        self._source.begin()
        if self._source.shares_workers:
            weakref.finalize(self, self._source.stop_reading).atexit = False

    def __len__(self) -> int:
        return len(self._source.iterable)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        pipeline = self._pipeline
        if self._has_failed:
            raise RuntimeError(
                "gpu.prefetch(): this pass has ended with an error, and cannot go on. To skip bad "
                "samples, catch their errors in the dataset."
            )
        if pipeline is None:
            raise StopIteration
        if self._results is None:
            self._results = pipeline.__enter__()
        try:
            return next(self._results)
        except StopIteration:
            self._pipeline = None
            pipeline.__exit__(None, None, None)
            raise
        except Exception:
            self._has_failed = True
            raise
