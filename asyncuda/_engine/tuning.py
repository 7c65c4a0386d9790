"""Sizes, thread counts and spin times, fitted to what this process may really use."""

import math
import os
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .._util import GiB, KiB, MiB

SMALLEST_PINNED_LIMIT = LANDING_BYTES = 64 * KiB
_CGROUP = Path("/sys/fs/cgroup")
_PROCESS = Path("/proc/self")


@dataclass(frozen=True)
class Tuning:
    """The engine's settings. The figures in this file are from an H200, PCIe 5 and 16 cores."""

    copy_threads: int
    download_threads: int  # More would not make a download faster.
    slots: int  # Staging slots in each direction.
    slot_bytes: int
    part_bytes: int  # The most that one copy thread takes at a time.
    stays_awake: bool  # Whether the engine and the loop spin while a completion is near.
    crowded: bool  # Too few CPUs to spin without yielding.
    spin_us: int  # How long the engine polls flat out for work that it has just issued.
    idle_spin_us: int  # How long it waits awake for the next call, if calls come back to back.
    worker_spin_us: int  # How long copy threads wait awake for the next chunk of a bulk transfer.
    sm_patience_us: int  # How long a small copy waits for a built-in kernel to get an SM.
    inline_bytes: int  # Up to this, waking a copy thread costs more than the copy.
    caches_slots: bool  # Fill slots through the cache: less memory traffic, but slower per thread.
    thread_bytes: int  # A transfer wakes one copy thread for each this many bytes.
    landings: int  # Pinned buffers, into which a caller's own stream copies small downloads.
    # Only within this much do copy threads spin. Spinning after every chunk kept ten cores busy.
    bulk_bytes: int = 16 * MiB
    # The end of an upload, which is not left in the cores' own caches. From there, the link read
    # 16 MiB at 18 GB/s, and from the shared cache at 30.
    tail_bytes: int = 64 * MiB
    # For pinned memory; a staged chunk is one slot at most.
    # Each chunk costs 4 to 8 µs of the link, which a second stream does not hide.
    lone_chunk_bytes: int = 32 * MiB
    shared_chunk_bytes: int = 5 * MiB

    @property
    def ring_bytes(self) -> int:
        return 2 * self.slots * self.slot_bytes + self.landings * LANDING_BYTES


def tune(pinned_limit: int, copy_threads: int | None, simulated: bool) -> Tuning:
    cpus = usable_cpus()
    # The ring takes at most a quarter of the limit. The simulator's is small to open quickly.
    per_direction = min(4 * MiB if simulated else 32 * MiB, pinned_limit // 8)
    # Eight slots of 4 MiB uploaded at 44 GB/s, sixteen at 39, and six of 1 MiB at 18.
    slot_bytes = max(4 * KiB, 1 << (per_direction // 8).bit_length() - 1)
    # Polling the simulator takes the GIL, so spinning on it would only slow the loop.
    spins = not simulated and cpus > 1
    # On four cores, a fourth copy thread made the loop 3 to 5 ms late.
    threads = copy_threads or max(1, min(14, cpus * 7 // 8))
    return Tuning(
        copy_threads=threads,
        download_threads=min(threads, 8),
        thread_bytes=min(3 * MiB // 2, slot_bytes),
        landings=16 if pinned_limit >= GiB else 0,
        # Streaming stores hold an upload to 31 GB/s, but three threads reach 20 with them and 14
        # without.
        caches_slots=threads >= 10,
        slots=per_direction // slot_bytes,
        slot_bytes=slot_bytes,
        part_bytes=min(256 * KiB, slot_bytes),
        inline_bytes=min(64 * KiB, slot_bytes // 2),
        stays_awake=spins and cpus >= 4,
        crowded=simulated or cpus < 8,
        sm_patience_us=1_000_000 if simulated else 100,
        spin_us=400 if spins else 0,
        idle_spin_us=250 if spins else 0,
        worker_spin_us=(500 if cpus >= 8 else 200) if spins else 0,
    )


def default_pinned_limit() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory"):
        words = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdecimal()]
    return min(4 * GiB, min(limits) // 4)


def usable_cpus() -> int:
    """The CPUs in our affinity mask, capped by any container's quota."""
    counts = [len(os.sched_getaffinity(0))]
    for folder in _cgroups("cpu"):
        old_style = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match _words(folder / "cpu.max") or old_style:
            case [quota, period] if quota.isdecimal():  # With no limit it is "max" or -1.
                counts.append(math.ceil(int(quota) / int(period)))
    return min(counts)


def free_addresses() -> int | None:
    """The bytes of address space that `ulimit -v` still allows, or None if there is no limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return None
    pages, *_ = _words(_PROCESS / "statm") or ["0"]
    return max(0, limit - int(pages) * resource.getpagesize())


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of each one above it, in either version."""
    yield from (_CGROUP, _CGROUP / controller)
    for line in _lines(_PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        # Version 2 names no controllers. Version 1 has a tree for each set of them.
        if not controllers or controller in controllers.split(","):
            tree = _CGROUP / controllers
            own = _within_mount(Path(path), tree)
            yield from (tree / folder for folder in (own, *own.parents))


def _within_mount(cgroup: Path, tree: Path) -> Path:
    """A container may mount only its own part of the tree, yet be told the whole path."""
    for line in _lines(_PROCESS / "mountinfo"):
        root, mount_point = line.split(" ")[3:5]
        if mount_point == str(tree) and cgroup.is_relative_to(root):
            return cgroup.relative_to(root)
    return cgroup.relative_to("/")


def _words(path: Path) -> list[str]:
    return [word for line in _lines(path) for word in line.split()]


def _lines(path: Path) -> list[str]:
    try:
        return [os.fsdecode(line) for line in path.read_bytes().split(b"\n") if line]
    except OSError:
        return []
