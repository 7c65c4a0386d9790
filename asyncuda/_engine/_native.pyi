from collections.abc import Callable, Sequence
from typing import Any, Final, Generic, TypeVar, final

from .steps import Step

_T = TypeVar("_T")

ENTRY_POINTS: Final[tuple[str, ...]]
"""The driver's functions that the engine calls, all with the signatures of CUDA 13.0."""
FATAL_CODES: Final[tuple[int, ...]]
"""The statuses after which the context is gone."""
UPLOAD: Final[int]
DOWNLOAD: Final[int]
COPY: Final[int]
ZERO: Final[int]
LAUNCH: Final[int]
TURN: Final[int]
BY_RUN: Final[int]
BY_RUN_ALONE: Final[int]
BY_LOOP: Final[int]
STREAM_FENCE: Final[int]
EVENT_FENCE: Final[int]
MAP: Final[int]
RELEASE: Final[int]
PIN: Final[int]
UNPIN: Final[int]
FAILED: Final[int]
WITHDRAWN: Final[int]
ABORTED: Final[int]
LOST: Final[int]
HIGH: Final[int]
NORMAL: Final[int]
LOW: Final[int]
MADV_POPULATE_WRITE: Final[int]

@final
class Engine:
    def __init__(self, **settings: object) -> None: ...
    def run(self) -> None:
        """Serve, without the GIL, until stopped."""
    def run_pager(self, make_room: Callable[[], bool], /) -> None:
        """If the device is full, it calls `make_room`, and tries again if that gives True."""
    def run_pinner(self) -> None: ...
    def list_pages(self, into: list[tuple[int, int]], /) -> None:
        """List each page's address (0 if unmapped) and handle, once all three threads end."""
    def submit(
        self,
        id: int,
        lane: int,
        priority: int,
        after: Sequence[int],
        needs: Sequence[int],
        steps: Sequence[Step],
        ops: dict[int, _T],
        op: _T,
        filler: int,
        /,
    ) -> None:
        """Also sets `ops[id] = op`, so that Ctrl-C cannot come between the two.

        Uploads read or sample their sources now, unless a download has yet to write those, or the
        id `filler` is still in `ops`. Then they do so when they start.
        """
    def take_turn(self, perform: Callable[[int], tuple[int, bool]], which: int | None, /) -> bool:
        """Call `perform(id)` in an operation's turn. Returns whether there was one to take.

        It gives the event behind the work that it queued, or 0, and whether it succeeded. `which`
        is the id of an operation that is known to be ready, 0 for the next if that is the loop's,
        or None to block, without the GIL, for the next that is a run thread's.
        """
    def queue(
        self,
        kind: int,
        stream: int,
        targets: Sequence[int],
        sources: Sequence[int],
        sizes: Sequence[int],
        patience: int,
        /,
    ) -> int:
        """`Backend.queue`, for a GPU."""
    def wait_until_read(self, id: int, /) -> bool:
        """Block, without the GIL, until it needs its sources no more. False after 0.1 s."""
    def cancel(self, id: int, /) -> None: ...
    def bytes_moved(self, up: bool, /) -> int:
        """The bytes of all finished uploads, or of all finished downloads. From any thread."""
    def hold(self, on: bool, /) -> None:
        """While held, the engine issues nothing and only queries. Holds nest."""
    def trace(self, on: bool, /) -> None:
        """Time the operations that are submitted while it is on. Traces nest."""
    def stop(self, abandon: bool, /) -> None:
        """End `run` when all work is over, or, if `abandon`, when the copy workers have stopped."""
    def stay_awake(self, for_waiter: bool, /) -> int:
        """Whether a completion is near. On an idle loop, it waits up to 100 µs for it.

        For a waiter, work that was submitted a moment ago counts as near too. The answer is 2
        if the loop is idle and a completion has arrived, and otherwise 0 or 1.
        """
    def linger(self) -> bool:
        """Wait with the GIL for a completion. False if the last submit was big, or 60 µs ago."""
    def unreaped(self) -> int:
        """How many reports `reap` would give."""
    def reap(
        self,
        gone: list[int],
        stopped: list[tuple[int, int, int, str, int, bool]],
        timed: list[tuple[int, int, int, int, int]],
        /,
    ) -> bool:
        """Append what has happened to the lists, and return whether anything had.

        Every operation is `gone` once the engine has forgotten it. One that failed is `stopped`
        before that. completions.py names the fields.
        """

@final
class Lease(Generic[_T]):
    @property
    def item(self) -> _T | None:
        """None once the lease has ended."""
    def end(self) -> None: ...

@final
class WakeupFd:
    listening: bool
    @property
    def fd(self) -> int: ...
    def signal(self) -> None: ...
    def clear(self) -> None: ...
    def close(self) -> None: ...
    def lease(self, item: _T, returns: list[_T], wakes_loop: bool, /) -> Lease[_T]:
        """Append `item` to `returns` when the lease ends or dies, unless the eventfd is closed.

        That also wakes the loop if `wakes_loop` is true, or while `listening` is set.
        """

@final
class Exporter:
    def __init__(self, wakeup_fd: int, /) -> None: ...
    def capsules(
        self,
        token: int,
        versioned: bool,
        device: tuple[int, int],
        addresses: list[int],
        formats: list[tuple[int, ...]],
        /,
    ) -> list[object]:
        """DLPack capsules. The last deleter to run hands `token` back, and wakes the loop.

        A format is the dtype's code, bits and lanes, then the shape, then the strides in items.
        """
    def take(self, into: list[int], /) -> None: ...
    def wait(self) -> None:
        """Block, without the GIL, until there is a token to take."""
    def detach(self) -> None:
        """Stop signalling the wake-up descriptor, so that it can be closed."""

@final
class NumpyHeap:
    """Buffers for NumPy's big arrays. Each is named by its address, its size and a serial."""

    def __init__(self, wakeup_fd: int, most_kept: int, /) -> None: ...
    def handler(self) -> object:
        """A handler that lends from the heap, and leaves other arrays to the current one."""
    def take_new(self, into: list[tuple[int, int, int]], /) -> bool:
        """Append the new buffers. Return whether there were any, or a free that woke the loop."""
    def idle(self) -> list[tuple[int, int, int]]: ...
    def in_use(self) -> int: ...
    def allow(self, nbytes: int, /) -> None:
        """Lend only while `in_use` stays within this. While it is 0, each free wakes the loop."""
    def withdraw(self, name: tuple[int, int, int], even_if_lent: bool, /) -> bool:
        """Stop lending and counting a buffer. Return False if an array has it and so it stays."""
    def disown(self, name: tuple[int, int, int], /) -> None:
        """Unmap a buffer that is not pinned, without the GIL, or else when its array is freed."""
    def stop(self) -> None:
        """Lend no more, and stop signalling the wake-up descriptor."""
    def close(self) -> None:
        """Stop, and disown every buffer."""

def get_numpy_handler() -> object: ...
def set_numpy_handler(handler: object, /) -> None:
    """Make it the allocator of NumPy's new arrays in the current context."""

def end_numpy_handler(handler: object, /) -> None:
    """Have it lend no more, in any context."""

def read_capsule(
    capsule: object, /
) -> tuple[int, tuple[int, int, int], tuple[int, ...], tuple[int, ...] | None, bool]:
    """The address, (code, bits, lanes), shape, strides in items, and whether it is read-only.

    A copy counts as read-only, since a write to it would be lost.
    """

def address(buffer: object, /) -> int: ...
def flat_address(buffer: object, /) -> int:
    """The address of a C-contiguous buffer, and 0 for any other."""

def flatten(
    value: object,
    numpy_type: type | None,
    describe: Callable[[Any], tuple[object, int, object] | None],
    is_written: bool,
    /,
) -> tuple[bytes, list[int], list[Any], object, bytes, list[Any]] | None:
    """Find the arrays in plain dicts, lists and tuples, which may also hold numbers and text.

    It reads contiguous arrays of `numpy_type` itself. For any other leaf, `describe` gives a
    layout, an address and an owner. The result is None if that gives None, or raises TypeError or
    ValueError, or if there are no arrays. Otherwise it has:

    - a signature of the arrays' shapes, and of the identities of their dtypes or layouts;
    - their addresses, and their owners;
    - an outline, which is a copy of `value` with `...` for each array;
    - its form, a signature of the containers, and of the identities of their keys and scalars;
    - the arrays' kinds: each NumPy array itself, or else its layout.
    """

def fill(outline: object, arrays: list[Any], /) -> Any:
    """A copy of an outline, with these in the places of its arrays."""

def first_changed(places: list[Any], start: int, /) -> int:
    """The number of the first place from `start` on that holds another object now, or -1.

    Each takes three items: a dict, a list or another object; a key, an index or an attribute's
    name; and the object that was there. With `...` for the key, that is the holder's length.
    """

def advise(start: int, size: int, advice: int, /) -> bool:
    """madvise, without the GIL. Returns whether it worked."""

def is_free(lock: object, /) -> bool:
    """Whether this thread could take it now."""

def demangle(symbol: str, /) -> str: ...
