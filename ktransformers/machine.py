"""What this machine has, and how much of it the process may really use."""

import ctypes
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

ROOT = Path("/")  # tests describe other machines in a folder

_NODES = "sys/devices/system/node"
_EFFICIENCY_CAPACITY = 0.75  # of the fastest core's; cores of one kind differ by less


def usable_cpus() -> set[int]:
    """The logical CPUs in the process's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_cores(cpus: Iterable[int] | None = None) -> int:
    """The physical cores among `cpus` or the usable ones, capped by the CPU quota. SMT siblings add no speed."""
    return max(1, math.floor(min(len(one_per_core(cpus or usable_cpus())), cpu_quota())))


def cpu_quota() -> float:
    """How many CPUs' time the cgroups grant. Infinite if they set no limit."""
    return min(_cpu_quotas(), default=math.inf)


def one_per_core(cpus: Iterable[int]) -> set[int]:
    """The first logical CPU of each physical core."""
    cores = {_cpu_file(cpu, "topology/thread_siblings_list") or cpu: cpu for cpu in sorted(cpus, reverse=True)}
    return set(cores.values())


def efficiency_cpus(cpus: set[int]) -> set[int]:
    """The efficiency cores among `cpus`. Intel lists them, and Arm rates each CPU's capacity."""
    if listed := parse_list(_read(ROOT / "sys/devices/cpu_atom/cpus")):
        return cpus & listed
    capacities = {cpu: int(_cpu_file(cpu, "cpu_capacity") or 0) for cpu in cpus}
    return {cpu for cpu in cpus if capacities[cpu] < _EFFICIENCY_CAPACITY * max(capacities.values())}


def available_memory() -> int:
    """The bytes of RAM that can be taken without swapping, meeting a cgroup's limit or leaving the allowed nodes."""
    arc = _reclaimable_arc()
    limits = [psutil.virtual_memory().available + arc, *_memory_headrooms()]
    nodes = usable_memory_nodes()
    if nodes != _memory_nodes() and (sizes := [size for size in map(available_on_node, nodes) if size is not None]):
        limits.append(sum(sizes) + arc * len(nodes) // len(_memory_nodes()))
    return max(0, min(limits))


def trim_heap() -> None:
    """Tensors of ever new sizes leave holes in glibc's heap, which it would never give back by itself."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def total_memory() -> int:
    return psutil.virtual_memory().total


def cpu_model() -> str | None:
    return _cpu_info("model name")


def cpu_features() -> list[str]:
    """The CPU's flags, by Linux's names."""
    return sorted((_cpu_info("flags") or _cpu_info("Features") or "").split())  # on x86, and on Arm


def numa_nodes() -> dict[int, str]:
    """Each node's logical CPUs, written as "0-15,32-47"."""
    folders = (ROOT / _NODES).glob("node[0-9]*")
    return dict(sorted((int(folder.name.removeprefix("node")), _read(folder / "cpulist")) for folder in folders))


def usable_cpus_by_node() -> dict[int, set[int]]:
    """A system that knows nothing of NUMA is node 0."""
    return {node: parse_list(cpus) & usable_cpus() for node, cpus in numa_nodes().items()} or {0: usable_cpus()}


def usable_nodes() -> dict[int, set[int]]:
    """The NUMA nodes on which the process may use both CPUs and memory."""
    with_memory = usable_memory_nodes()
    return {node: cpus for node, cpus in usable_cpus_by_node().items() if cpus and node in with_memory}


def default_nodes() -> dict[int, set[int]]:
    """The usable nodes, if there are several. CPUs whose node has no memory join the nearest one."""
    if len(nodes := usable_nodes()) < 2:
        return {}
    for node, cpus in usable_cpus_by_node().items():
        if node not in nodes:
            nodes[min(nodes, key=_distances(node).__getitem__)] |= cpus
    return nodes


def usable_memory_nodes() -> set[int]:
    """The nodes that have memory, within the process's cpuset and `numactl --membind`."""
    nodes = _memory_nodes()
    cpuset = re.search(r"Mems_allowed_list:\s*(\S+)", _read(ROOT / "proc/self/status"))
    # A mapping without a policy of its own, such as the first, shows the process's. The rest takes long to write.
    binding = re.match(r"\w+ bind[^:]*:(\S+)", _read(ROOT / "proc/self/numa_maps", 1024))
    return nodes.intersection(*(parse_list(limit[1]) for limit in (cpuset, binding) if limit))


def available_on_node(node: int) -> int | None:
    """The bytes that are free or cache files, if the system says."""
    fields = r"(?:MemFree|Active\(file\)|Inactive\(file\)|SReclaimable):\s*(\d+) kB"
    kilobytes = re.findall(fields, _read(ROOT / _NODES / f"node{node}/meminfo"))
    return 1024 * sum(map(int, kilobytes)) if kilobytes else None


def parse_list(text: str) -> set[int]:
    """Linux's way to write CPUs and nodes: "0-2,5"."""
    ranges = (part.partition("-") for part in text.split(",") if part)
    return {number for first, _, last in ranges for number in range(int(first), int(last or first) + 1)}


def has_nvidia_gpu() -> bool:
    """Whether or not a driver, or torch, can use it."""
    is_on_the_bus = any(
        _read(device / "vendor") == "0x10de" and _read(device / "class").startswith("0x03")  # a display controller
        for device in ROOT.glob("sys/bus/pci/devices/*")
    )
    # Sandboxes and WSL hide the bus.
    return is_on_the_bus or any(ROOT.glob("dev/nvidia[0-9]*")) or any(ROOT.glob("usr/lib/wsl/lib/nvidia-smi"))


def _memory_nodes() -> set[int]:
    return parse_list(_read(ROOT / _NODES / "has_memory")) or set(numa_nodes()) or {0}


def _distances(node: int) -> dict[int, int]:
    """The distance to each node, in the firmware's units."""
    distances = map(int, _read(ROOT / _NODES / f"node{node}/distance").split())
    return defaultdict(int, zip(numa_nodes(), distances, strict=False))


def _cpu_file(cpu: int, name: str) -> str:
    return _read(ROOT / f"sys/devices/system/cpu/cpu{cpu}" / name)


def _cpu_info(field: str) -> str | None:
    lines = (line.partition(":") for line in _read(ROOT / "proc/cpuinfo").splitlines())
    return next((value.strip() for name, _, value in lines if name.strip() == field), None)


def _cpu_quotas() -> Iterator[float]:
    for group in _control_groups("cpu"):
        limit = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = limit.partition(" ")
        if quota.isdigit() and period.isdigit():  # no limit reads "max" or "-1"
            yield int(quota) / int(period)


def _reclaimable_arc() -> int:
    """ZFS caches files outside the page cache, so Linux counts them as used. They give way down to `c_min`."""
    stats = dict(re.findall(r"^(size|c_min)\s+\d+\s+(\d+)$", _read(ROOT / "proc/spl/kstat/zfs/arcstats"), re.MULTILINE))
    return max(0, int(stats.get("size", 0)) - int(stats.get("c_min", 0)))


def _memory_headrooms() -> Iterator[int]:
    for group in _control_groups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        usage = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and usage.isdigit():
            stats = dict(line.split()[:2] for line in _read(group / "memory.stat").splitlines())
            # The page cache counts as used, but gives way.
            cache = (stats.get(f"total_{kind}", stats.get(kind, 0)) for kind in ("active_file", "inactive_file"))
            yield int(limit) - int(usage) + sum(map(int, cache))


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and all above it, in either version: any of them may set the limit."""
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path, size: int = -1) -> str:
    try:
        with path.open(errors="replace") as file:
            return file.read(size).strip()
    except OSError:
        return ""
