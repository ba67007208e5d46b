"""What this machine has, and how much of it the process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")  # tests describe other machines in a folder


def usable_cpus() -> set[int]:
    """The logical CPUs in the process's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """The physical cores among them, capped by the cgroup's CPU quota. SMT siblings add no arithmetic or bandwidth."""
    topology = ROOT / "sys/devices/system/cpu"
    cores = {_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in usable_cpus()}
    return max(1, math.floor(min([len(cores), *_cpu_quotas()])))


def available_memory() -> int:
    """The bytes of RAM that can be taken without swapping or meeting a cgroup's limit."""
    return max(0, min([psutil.virtual_memory().available, *_memory_headrooms()]))


def total_memory() -> int:
    return psutil.virtual_memory().total


def cpu_model() -> str | None:
    return _cpu_info("model name")


def cpu_features() -> list[str]:
    """By Linux's names."""
    return sorted((_cpu_info("flags") or _cpu_info("Features") or "").split())  # on x86, and on Arm


def numa_nodes() -> dict[int, str]:
    """Each node's logical CPUs, written as "0-15,32-47"."""
    folders = (ROOT / "sys/devices/system/node").glob("node[0-9]*")
    return dict(sorted((int(folder.name.removeprefix("node")), _read(folder / "cpulist")) for folder in folders))


def has_nvidia_gpu() -> bool:
    """Whether or not a driver, or torch, can use it."""
    is_on_the_bus = any(
        _read(device / "vendor") == "0x10de" and _read(device / "class").startswith("0x03")  # a display controller
        for device in ROOT.glob("sys/bus/pci/devices/*")
    )
    # Sandboxes and WSL hide the bus.
    return is_on_the_bus or any(ROOT.glob("dev/nvidia[0-9]*")) or any(ROOT.glob("usr/lib/wsl/lib/nvidia-smi"))


def _cpu_info(field: str) -> str | None:
    lines = (line.partition(":") for line in _read(ROOT / "proc/cpuinfo").splitlines())
    return next((value.strip() for name, _, value in lines if name.strip() == field), None)


def _cpu_quotas() -> Iterator[float]:
    for group in _control_groups("cpu"):
        limit = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = limit.partition(" ")
        if quota.isdigit() and period.isdigit():  # no limit reads "max" or "-1"
            yield int(quota) / int(period)


def _memory_headrooms() -> Iterator[int]:
    for group in _control_groups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        usage = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and usage.isdigit():
            stats = dict(line.split()[:2] for line in _read(group / "memory.stat").splitlines())
            # The page cache counts as used, but gives way.
            cache = sum(
                int(stats.get(f"total_{kind}", stats.get(kind, 0))) for kind in ("active_file", "inactive_file")
            )
            yield int(limit) - int(usage) + cache


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and all above it, in either version: any of them may set the limit."""
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
