"""Sizes and thread counts, fitted to what this process may really use."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
SMALLEST_PINNED_LIMIT = 64 * KiB
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Tuning:
    """The engine's settings. docs/architecture.md gives the measurements behind them."""

    copy_threads: int
    slots: int  # Staging slots in each direction.
    slot_bytes: int
    part_bytes: int  # The most that one copy thread takes at a time.
    stays_awake: bool  # Whether the engine and the loop spin while a completion is near.
    crowded: bool  # Too few CPUs to spin without yielding.
    spin_us: int  # How long the engine polls flat out after anything moved.
    worker_spin_us: int
    inline_bytes: int  # Up to this, waking a copy thread costs more than the copy.
    caches_slots: bool  # It spares memory's bandwidth, but a thread copies more slowly.
    tail_bytes: int = 64 * MiB  # The end of an upload, which is not left in the cores' own caches.
    lone_chunk_bytes: int = 32 * MiB
    shared_chunk_bytes: int = 5 * MiB

    @property
    def ring_bytes(self) -> int:
        return 2 * self.slots * self.slot_bytes


def tune(pinned_limit: int, copy_threads: int | None, simulated: bool) -> Tuning:
    cpus = usable_cpus()
    # The ring takes at most a quarter of the limit. The simulator's is small to open quickly.
    per_direction = min(4 * MiB if simulated else 32 * MiB, pinned_limit // 8)
    slot_bytes = max(4 * KiB, 1 << (per_direction // 8).bit_length() - 1)
    # Polling the simulator takes the GIL, so spinning on it would only slow the loop.
    spins = not simulated and cpus > 1
    threads = copy_threads or max(1, min(14, cpus * 7 // 8))
    return Tuning(
        copy_threads=threads,
        caches_slots=threads >= 10,
        slots=per_direction // slot_bytes,
        slot_bytes=slot_bytes,
        part_bytes=min(256 * KiB, slot_bytes),
        inline_bytes=min(64 * KiB, slot_bytes // 2),
        stays_awake=spins and cpus >= 4,
        crowded=simulated or cpus < 8,
        spin_us=400 if spins else 0,
        worker_spin_us=(1000 if cpus >= 8 else 200) if spins else 0,
    )


def default_pinned_limit() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for words in _cgroup_values("memory.max", "memory/memory.limit_in_bytes"):
        if words[0] != "max":
            limits.append(int(words[0]))
    return min(4 * GiB, min(limits) // 4)


def usable_cpus() -> int:
    """Affinity alone ignores a container's quota."""
    counts = [len(os.sched_getaffinity(0))]
    quotas = _cgroup_values("cpu.max")
    old_style = _cgroup_values("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if len(old_style) == 2:
        quotas.append(old_style[0] + old_style[1])
    for quota, period in quotas:
        if quota not in ("max", "-1"):
            counts.append(math.ceil(int(quota) / int(period)))
    return min(counts)


def _cgroup_values(*names: str) -> list[list[str]]:
    """The words in those files, in this process's cgroup and each one above it."""
    folders = {_CGROUP}
    for line in _words(Path("/proc/self/cgroup")):
        if line.startswith("0::"):
            own = Path(line.removeprefix("0::").lstrip("/"))
            folders.update(_CGROUP / folder for folder in (own, *own.parents))
    return [words for folder in folders for name in names if (words := _words(folder / name))]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
