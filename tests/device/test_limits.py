"""Limits that are set from outside the process: cgroups and `ulimit -v`."""

import os

import numpy as np
import pytest
from support import GiB, MiB, assert_same, noise, run_child

import asyncuda
from asyncuda._engine import tuning


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes the files of a machine with 64 CPUs."""
    monkeypatch.setattr(tuning, "_CGROUP", tmp_path)
    monkeypatch.setattr(tuning, "_PROCESS", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def limits():
    return tuning.usable_cpus(), tuning.default_pinned_limit()


def test_limits_follow_the_cgroup(machine):
    machine({"cpu.max": "50000 100000", "memory.max": 400 * MiB})
    assert limits() == (1, 100 * MiB)
    tuned = tuning.tune(100 * MiB, None, simulated=False)
    assert (tuned.copy_threads, tuned.spin_us, tuned.stays_awake) == (1, 0, False)
    assert tuned.ring_bytes <= 25 * MiB


def test_a_nested_cgroup_v2_has_the_least_of_the_limits_above_it(machine):
    machine(
        {
            "self/cgroup": "0::/my jobs/step",
            "my jobs/cpu.max": "300000 100000",
            "my jobs/memory.max": "max",
            "my jobs/step/cpu.max": "max 100000",
            "my jobs/step/memory.max": GiB,
        }
    )
    assert limits() == (3, 256 * MiB)


@pytest.mark.parametrize("cpu", ["cpu", "cpu,cpuacct"])
@pytest.mark.parametrize("root", ["", "/docker/abc"], ids=["host", "container"])
def test_a_nested_cgroup_v1_has_the_least_of_the_limits_above_it(machine, tmp_path, cpu, root):
    mounts = [f"1 0 0:1 {root or '/'} {tmp_path / each} rw - cgroup" for each in (cpu, "memory")]
    machine(
        {
            "self/cgroup": f"3:{cpu}:{root}/job/step\n2:memory:{root}/uid/job/step\n0::/",
            "self/mountinfo": "\n".join(mounts),
            f"{cpu}/cpu.cfs_quota_us": -1,
            f"{cpu}/cpu.cfs_period_us": 100000,
            f"{cpu}/job/cpu.cfs_quota_us": 100000,
            f"{cpu}/job/cpu.cfs_period_us": 50000,
            f"{cpu}/job/step/cpu.cfs_quota_us": -1,
            f"{cpu}/job/step/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/uid/job/memory.limit_in_bytes": 2 * GiB,
            "memory/uid/job/step/memory.limit_in_bytes": 2**63 - 4096,
            "memory/uid/other/memory.limit_in_bytes": MiB,
        }
    )
    assert limits() == (2, 512 * MiB)


def test_a_limit_on_addresses_is_shared_with_the_rest_of_the_process(device):
    limit = 1024 * GiB if isinstance(device, int) else 16 * GiB
    program = f"""
        import mmap, resource
        resource.setrlimit(resource.RLIMIT_AS, ({limit}, {limit}))

        async def main():
            async with asyncuda.open() as gpu:
                assert_same(await gpu.download(await gpu.upload(noise(MiB))), noise(MiB))
                mmap.mmap(-1, {limit} // 4, flags=mmap.MAP_PRIVATE, prot=0).close()
                assert GiB < gpu._resources.device_limit <= gpu._resources.space.size
                with pytest.raises(asyncuda.OutOfMemoryError, match="device_limit"):
                    await gpu.allocate(gpu._resources.space.size, np.uint8)

        asyncio.run(main())
        """
    child = run_child(device, program)
    assert child.returncode == 0, child.stderr


@pytest.mark.anyio
async def test_a_refused_reservation_is_tried_smaller():
    more_than_any_cpu_can_address = 1 << 57
    simulator = asyncuda.Simulator()
    reserve = simulator._backend.driver.reserve
    simulator._backend.driver.reserve = lambda size, alignment: reserve(
        size if size <= 32 * MiB else more_than_any_cpu_can_address, alignment
    )
    async with asyncuda.open(simulator) as gpu:
        for size in (3 * MiB, 16 * MiB):
            a = noise(size, np.uint8)
            assert_same(await gpu.download(await gpu.upload(a)), a)
        with pytest.raises(asyncuda.OutOfMemoryError, match="device_limit"):
            gpu.empty(17 * MiB, np.uint8)
