"""The way from other threads back to the loop."""

import select
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

from .._engine import WakeupFd
from .._errors import ClosedError
from .backends import Loop, Waiter, wake
from .worker import Worker

_T = TypeVar("_T")
Submit = Callable[[Callable[[], None]], object]


class Wakeups:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.wakeup_fd = WakeupFd()
        self.calls: list[Callable[[], object]] = []  # Run once, on the loop, at the next wake-up.
        self.listeners: list[Callable[[], None]] = []  # Run at every wake-up.
        self.stay_awake: Callable[[], bool] = bool  # While true, the descriptor stays readable.
        self.take_turns: Callable[[], object] = bool  # Launches the graphs whose turn has come.
        self.on_device_dropped: Callable[[], object] = bool
        self.on_close: list[Callable[[], object]] = []
        self.workers = WeakSet[Worker]()  # The pipelines' threads, which end by themselves.
        self._waiters: set[Waiter] = set()
        self._listening: set[object] = set()
        self.closed = False
        loop.watch(self.wakeup_fd.fd, self._on_signal)

    def post(self, call: Callable[[], object]) -> None:
        """Run `call` on the loop, from any thread."""
        self.calls.append(call)
        self.wakeup_fd.signal()

    def listen_for_leases(self, who: object, on: bool) -> None:
        """While anyone listens, such as a task short of memory, a lease's end wakes the loop."""
        (self._listening.add if on else self._listening.discard)(who)
        self.wakeup_fd.listening = bool(self._listening)

    async def run(self, submit: Submit, job: Callable[[], _T]) -> _T:
        """Run `job` on another thread. If cancelled, leave at once while it goes on."""
        waiter = self.loop.waiter()
        outcome: dict[str, Any] = {}

        def run_and_report() -> None:
            try:
                outcome["result"] = job()
            except BaseException as error:
                outcome["error"] = error
            self.post(partial(wake, waiter))

        try:
            self._waiters.add(waiter)
            if not self.closed:  # Or nothing would wake the waiter.
                submit(run_and_report)
                await waiter
        finally:
            self._waiters.discard(waiter)
        if "error" in outcome:
            raise outcome.pop("error")
        if "result" not in outcome:
            raise ClosedError("The device was closed before this call could finish.")
        result: _T = outcome.pop("result")
        return result

    def block_loop_until(self, is_over: Callable[[], bool]) -> None:
        """For code on the loop that cannot await. `is_over` must take the completions itself."""
        poller = select.poll()
        poller.register(self.wakeup_fd.fd, select.POLLIN)
        try:
            while not is_over():
                poller.poll()
                self.wakeup_fd.clear()
                self.take_turns()
        finally:
            self.wakeup_fd.signal()  # The loop has yet to hear what was cleared.

    def close(self) -> None:
        """Stop listening. The descriptor stays open, since the engine may still signal it."""
        if not self.closed:
            self.closed = True
            self.loop.unwatch(self.wakeup_fd.fd)
            self.listeners.clear()
            self.take_turns = bool
            for waiter in self._waiters:
                wake(waiter)
            while self.on_close:
                self.on_close.pop(0)()

    def _on_signal(self) -> None:
        try:
            if not self.stay_awake():
                self.wakeup_fd.clear()
            for listener in self.listeners.copy():
                listener()
            self.take_turns()
            calls = self.calls
            while calls:
                calls[0]()
                del calls[:1]
        except KeyboardInterrupt:
            self.wakeup_fd.signal()  # Those who wait for the rest must still hear of it.
            raise
