"""Times contestants in turn, so that drift in the machine falls on all alike."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from .results import Figure, Row

OURS, LINK = "asyncuda", "link"
Contestant = Callable[[], Awaitable[Any]]
_SETTLE = 0.002  # Seconds for the last contestant's threads to stop spinning.
_TEAM = 2.2  # A contestant that kept more cores busy than this may leave them spinning for longer.
_TICK, _MOST_TICKS = 0.005, 40  # Linux counts a running thread's CPU time only at each tick.


@dataclass
class Timing:
    samples: list[float] = field(default_factory=list)
    wall: float = 0.0
    cpu: float = 0.0

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def cores(self) -> float:
        return self.cpu / self.wall

    @property
    def cpu_seconds(self) -> float:
        return self.cores * self.seconds


class Race(dict[str, Timing]):
    def speedup(self, *words: str, of: str = OURS) -> float | None:
        """Our speed over that of the fastest peer with all these words in its name."""
        peers = [
            timing.seconds
            for who, timing in self.items()
            if not who.startswith((OURS, LINK)) and all(word in who for word in words)
        ]
        return min(peers) / self[of].seconds if peers else None

    def share_of_link(self) -> float:
        return self[LINK].seconds / self[OURS].seconds

    def report(self, row: Row, case: str, unit: str, convert: Callable[[float], float]) -> None:
        for who, timing in self.items():
            row.figures.append(Figure(case, who, convert(timing.seconds), unit, timing.cores))

    def report_speed(self, row: Row, case: str, nbytes: int) -> None:
        self.report(row, case, "GB/s", lambda seconds: nbytes / seconds / 1e9)


async def race(
    contestants: dict[str, Contestant],
    check: Callable[[str, Any], Awaitable[None]],
    *,
    rounds: int = 11,
    budget: float = 0.25,
    burst: float = 0.02,
) -> Race:
    """Warm each up and check its result, then time rounds. A slow one stops at `budget` seconds.

    A sample is the mean of runs back to back for at least `burst` seconds.
    """
    timings = Race({who: Timing() for who in contestants})
    for who, run in contestants.items():
        await check(who, await run())
    had_a_team = True
    for _ in range(rounds):
        for who, run in contestants.items():
            timing = timings[who]
            if timing.wall > budget and timing.samples:
                continue
            _let_threads_settle(had_a_team)
            cpu, start, runs = time.process_time(), time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < burst or not runs:
                await run()
                runs += 1
            timing.samples.append(elapsed / runs)
            timing.wall += elapsed
            timing.cpu += time.process_time() - cpu
            had_a_team = timing.cores > _TEAM
    return timings


def _let_threads_settle(had_a_team: bool) -> None:
    """OpenMP's threads spin on after their work, on the next contestant's cores and account."""
    time.sleep(_SETTLE)
    for _ in range(_MOST_TICKS * had_a_team):
        cpu = time.process_time()
        time.sleep(_TICK)
        if time.process_time() - cpu < _TICK / 2:
            break


def blocking(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """A contestant that blocks the loop, which costs a peer the least."""

    async def call(*args: Any) -> Any:
        return function(*args)

    return call


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]


async def lateness_during(work: Awaitable[object]) -> list[float]:
    """How late each tick of a 1 ms ticker is, in ms."""
    late: list[float] = []

    async def tick() -> None:
        while True:
            due = time.perf_counter() + 0.001
            await asyncio.sleep(0.001)
            late.append((time.perf_counter() - due) * 1e3)

    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0.003)
    await work
    await asyncio.sleep(0.003)
    ticker.cancel()
    return late
