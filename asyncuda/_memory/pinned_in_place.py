"""`gpu.pin_in_place`: pins memory that the user owns, and unpins it once no copy uses it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace, TracebackType
from typing import Any

import anyio
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from .._cuda.driver import ALREADY_REGISTERED
from .._cuda.resources import Resources
from .._engine import Lease
from .._errors import ClosedError, CudaError, DeviceLostError
from .._scheduler.failure import Failure
from .._scheduler.lane import Lane
from .._scheduler.op import BORROWING, RUNNING, Operation
from .._scheduler.scheduler import Scheduler
from .pinned_pool import PinnedPool
from .registration import Registration

PIN_IN_PLACE = "gpu.pin_in_place()"
_PATIENCE = 0.5  # Seconds that a cancelled block still waits, since a kernel may never end.


class _Pin(Registration):
    """The bytes of a user's array. Blocks on arrays that lie within them share it.

    They are not rounded out to pages, since CUDA refuses to copy a neighbour that is partly pinned.
    """

    def __init__(self, address: int, size: int, host: NDArray[Any]) -> None:
        owner = _owner_of(host)
        super().__init__(address, size, (host, _export_of(owner)))
        # Nothing that we can hold stops `share_memory_()` from moving a tensor and freeing these.
        self.locate: Callable[[], int] | None = getattr(owner, "data_ptr", None)
        self.location = self.locate and self.locate()
        self.uses: set[_Use] = set()


@dataclass(eq=False, slots=True)
class _Use:
    pin: _Pin | None


class InPlacePins:
    def __init__(self, scheduler: Scheduler, resources: Resources, pool: PinnedPool) -> None:
        self._scheduler = scheduler
        self._resources = resources
        self._pool = pool
        self._pins: set[_Pin] = set()
        self._ended: list[_Use] = []  # By leases, so that no Ctrl-C leaves an array pinned.
        self._join = scheduler.guard.protect(self._join_or_pin)
        self._collect = scheduler.guard.protect(self._take_back)
        scheduler.on_repair(self._repair)
        scheduler.on_stop.append(self._leave_to_closing)
        scheduler.wakeups.listeners.append(self.collect)

    async def begin(self, host: NDArray[Any], leases: "list[Lease[_Use]]") -> None:
        """Pin the array. The caller must end what this adds to `leases`, even if it raises."""
        scheduler, (low, high) = self._scheduler, byte_bounds(host)
        scheduler.enter()
        self.collect()
        if not host.nbytes or self._is_the_pools(low):
            return await scheduler.follow(Lane(), ())
        start, size = low, high - low
        while not leases:
            met = self._meeting(start, size)
            if unpinning := next((pin.unpinning for pin in met if pin.unpinning), None):
                await unpinning
            elif met:
                if not met[0].holds(low, high):
                    raise _partly_pinned(host, "another block")
                self._join(met[0], leases)
            elif await self._is_pinned_elsewhere(host, start, size):
                return
            else:
                _check_writable(host)
                self._pool.check_size(size, PIN_IN_PLACE, "pin a part of it, or leave it unpinned")
                await self._pool.when_there_is_room(
                    partial(self._try_pin, start, size, host, leases), size
                )
            scheduler.enter()
        await self._until_pinned(host, leases[0])

    async def _until_pinned(self, host: NDArray[Any], lease: "Lease[_Use]") -> None:
        assert lease.item and lease.item.pin and lease.item.pin.pinning
        pinning = lease.item.pin.pinning
        try:
            await pinning
        except CudaError as error:
            if error.code == ALREADY_REGISTERED:
                raise _partly_pinned(host, "another library or device") from None
            if not isinstance(error, DeviceLostError):
                error.add_note(
                    f"CUDA would not pin these {host.nbytes:,} bytes; it may refuse a mapped file "
                    "or read-only pages. Copy the array into gpu.pinned(), or leave it unpinned."
                )
            raise

    def end(self, lease: "Lease[_Use]") -> Operation[None] | None:
        """Returns the operation that unpins the array, unless another block still needs it."""
        pin = lease.item.pin if lease.item else None
        lease.end()
        self._scheduler.refresh()
        self.collect()
        return pin.unpinning if pin else None

    async def until_unpinned(self, unpinning: Operation[None] | None) -> None:
        with suppress(ClosedError):
            if unpinning is not None:
                await unpinning
            elif self._scheduler.stop_reason is not None:  # This queues behind any closing.
                await self._scheduler.wakeups.run(self._resources.driver_thread.submit, bool)

    def collect(self) -> None:
        for pin in self._pins:
            if pin.locate and pin.locate() != pin.location:
                self._ended += pin.uses  # A new array may come to lie there, on other pages.
        if self._ended and self._scheduler.guard.settle():
            self._collect()

    def _is_the_pools(self, address: int) -> bool:
        self._pool.collect()
        return self._pool.holds(address) and not self._meeting(address, 1)

    def _meeting(self, start: int, size: int) -> list[_Pin]:
        return [pin for pin in self._pins if start - pin.size < pin.address < start + size]

    async def _is_pinned_elsewhere(self, host: NDArray[Any], start: int, size: int) -> bool:
        """Asking first also keeps closing from unpinning what another library pinned."""
        resources, high = self._resources, start + size

        def ask() -> list[range | None]:
            return [resources.driver.allocation_at(address) for address in (start, high - 1)]

        while True:
            before = self._pool.changes
            found = await self._scheduler.wakeups.run(resources.driver_thread.submit, ask)
            self._scheduler.enter()
            if not any(found) or self._meeting(start, size):
                return False
            if before == self._pool.changes:  # Or the driver may have seen a pin of ours.
                break
        if found[0] and high - 1 in found[0]:
            return True
        raise _partly_pinned(host, "another library or device")

    def _try_pin(
        self, start: int, size: int, host: NDArray[Any], leases: "list[Lease[_Use]]"
    ) -> bool | None:
        """None if there is no room yet. It adds no lease if another block has got there first."""
        if self._meeting(start, size):
            return False
        self._join(_Pin(start, size, host), leases)
        return bool(leases) or None

    def _join_or_pin(self, pin: _Pin, leases: "list[Lease[_Use]]") -> None:
        if pin.pinning is None:
            self._pins.add(pin)
            if pin.locate:
                self._scheduler.on_enter = self.collect
            if not self._pool.add(pin, self._scheduler.usage.get(), is_in_use=True):
                return self._pins.discard(pin)
            self._pool.pin(pin, PIN_IN_PLACE, partial(self._pinned, pin))
        use = _Use(pin)
        leases.append(self._scheduler.wakeups.wakeup_fd.lease(use, self._ended, True))
        pin.uses.add(use)  # After it has a lease, or nothing would ever take it out.

    def _pinned(self, pin: _Pin, failure: Failure | None) -> None:
        if failure is not None:
            # When the device is lost or closed, a pin that is reported as failed may yet succeed.
            self._forget(pin, is_unpinned=self._scheduler.stop_reason is None)

    def _take_back(self) -> None:
        ended = self._ended.copy()  # They leave the list last, so that Ctrl-C loses none.
        for use in ended:
            if use.pin is not None:
                use.pin.uses.discard(use)
                self._unpin_if_unused(use.pin)
                use.pin = None
        del self._ended[: len(ended)]

    def _unpin_if_unused(self, pin: _Pin) -> None:
        scheduler = self._scheduler
        if pin.uses or pin.unpinning or pin not in self._pins or scheduler.stop_reason is not None:
            return
        if pin.pinning is None:
            return self._forget(pin, is_unpinned=True)
        # Any copy may use the pages, even one that was called before they were pinned.
        users = [op.id for op in scheduler.ops.values() if op.kind in (BORROWING, RUNNING)]
        scheduler.unpinning.add(pin)
        # Not in the pool's lane, which would then wait for those copies too.
        pin.unpin(scheduler, Lane(), PIN_IN_PLACE, partial(self._unpinned, pin), users)

    def _unpinned(self, pin: _Pin, failure: Failure | None) -> None:
        self._forget(pin, is_unpinned=failure is None)  # Otherwise closing tries again.

    def _forget(self, pin: _Pin, *, is_unpinned: bool) -> None:
        if is_unpinned:
            self._resources.pinned.discard(pin.pages)
        self._pool.remove(pin)
        self._scheduler.unpinning.discard(pin)
        self._pins.discard(pin)
        if not self._pins:
            self._scheduler.on_enter = None

    def _leave_to_closing(self, _: Failure) -> None:
        """Closing unpins them all, and keeps each array alive until then."""
        for pin in list(self._pins):
            for use in pin.uses:
                use.pin = None
            self._forget(pin, is_unpinned=False)

    def _repair(self) -> None:
        for pin in list(self._pins):
            self._unpin_if_unused(pin)


class PinnedBlock:
    """What `gpu.pin_in_place` returns."""

    def __init__(self, pins: InPlacePins, host: NDArray[Any]) -> None:
        self._pins = pins
        self._host: NDArray[Any] | None = host
        self._leases: list[Lease[_Use]] = []

    async def __aenter__(self) -> None:
        if self._host is None:
            raise RuntimeError(f"This block was already entered; call {PIN_IN_PLACE} again.")
        host, self._host = self._host, None
        try:
            await self._pins.begin(host, self._leases)
        except BaseException:
            for lease in self._leases:
                lease.end()
            raise

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._leases:
            return
        if isinstance(error, GeneratorExit):  # There is no loop left to wait on.
            return self._leases.pop().end()
        unpinning = self._pins.end(self._leases.pop())
        must_hurry = error is not None and not isinstance(error, Exception)
        try:
            if not must_hurry:
                await self._pins.until_unpinned(unpinning)
        except anyio.get_cancelled_exc_class():
            must_hurry = True
            raise
        finally:
            if must_hurry:
                with anyio.move_on_after(_PATIENCE, shield=True):
                    await self._pins.until_unpinned(unpinning)


def _owner_of(host: Any) -> object:
    while getattr(host, "base", None) is not None:
        host = host.base
    return host.owner if type(host) is SimpleNamespace else host


def _export_of(owner: Any) -> memoryview | None:
    """A view of the buffer behind an array, which then cannot be closed or resized."""
    try:
        return memoryview(owner.obj if isinstance(owner, memoryview) else owner)
    except (TypeError, ValueError, BufferError):
        return None


def _check_writable(host: NDArray[Any]) -> None:
    if not host.flags.writeable:
        raise ValueError(
            f"{PIN_IN_PLACE}: the array of {host.nbytes:,} bytes is read-only, and CUDA pins pages "
            "for writing too. Pin a writable array over the same memory, or leave it unpinned."
        )


def _partly_pinned(host: NDArray[Any], by: str) -> ValueError:
    return ValueError(
        f"{PIN_IN_PLACE}: the array of {host.nbytes:,} bytes at {byte_bounds(host)[0]:#x} "
        f"overlaps memory that {by} has pinned. Pin one array that holds both, or use gpu.pinned()."
    )
