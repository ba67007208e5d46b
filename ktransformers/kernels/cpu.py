"""The threads and NUMA nodes that the C++ extension runs on, and the arrays that it takes."""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from ktransformers import machine
from ktransformers.errors import KTransformersError, warn
from ktransformers.kernels.extension import native
from ktransformers.kernels.isa import select_isa

_TORCH_GRAIN = 32768  # the fewest elements that torch gives a thread
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def select_cpu(
    threads: int | None = None, bf16_products: bool = False, numa_nodes: Sequence[int] | None = None
) -> native.Cpu:
    """The best instruction set, on `threads` threads or one a usable core, on those nodes or all usable ones."""
    _warn_of_openmp_binding()
    isa, nodes = select_isa(bf16_products), choose_nodes(numa_nodes)
    cpus = set().union(*nodes.values()) or machine.usable_cpus()
    threads = min(machine.usable_cores(cpus) if threads is None else _clamp_threads(threads, cpus), native.MAX_THREADS)
    return native.Cpu(isa, threads, bf16_products=bf16_products, nodes=_assign_threads(nodes, threads))


def choose_nodes(named: Sequence[int] | None) -> dict[int, set[int]]:
    """Each node's usable CPUs. If the result is empty, nothing is pinned or bound."""
    if named is None:
        return machine.default_nodes()
    cpus, usable = machine.usable_cpus_by_node(), machine.usable_nodes()
    if (node := next((node for node in named if node not in usable), None)) is not None:
        lack = "memory" if cpus.get(node) else "CPU"
        problem = f"has no {lack} that this process may use" if node in cpus else "does not exist"
        choices = ", ".join(map(str, usable)) or "none"
        raise KTransformersError(f"numa_nodes: node {node} {problem}. The nodes that it can use: {choices}.")
    return {node: usable[node] for node in named}


def _assign_threads(nodes: dict[int, set[int]], threads: int) -> list[native.Node]:
    """Divides the threads in proportion to the nodes' cores. There are no more of them than CPUs."""
    cores = {node: len(machine.one_per_core(cpus)) for node, cpus in nodes.items()}
    turns = sorted((thread / cores[node], -cores[node], node) for node in nodes for thread in range(len(nodes[node])))
    assigned = [node for *_, node in turns[:threads]]
    return [
        native.Node(node, assigned.count(node), sorted(_best_cpus(cpus, assigned.count(node))), cores[node])
        for node, cpus in nodes.items()
    ]


def _best_cpus(cpus: set[int], threads: int) -> set[int]:
    """Efficiency cores only when the others are taken, and SMT siblings only after those."""
    cores = machine.one_per_core(cpus)
    choices = cores - machine.efficiency_cpus(cores), cores, cpus
    return next(choice for choice in choices if len(choice) >= max(1, threads))


def _warn_of_openmp_binding() -> None:
    """Importing torch then narrows the affinity mask to OpenMP's first place, which is usually one CPU."""
    names = [name for name in _BINDING_VARIABLES if os.environ.get(name)]
    usable, total = len(machine.usable_cpus()), os.cpu_count() or 1
    if names and os.environ.get("OMP_PROC_BIND", "").strip().lower() != "false" and usable < total:
        warn(
            f"OpenMP has confined the model to {usable} of {total} CPUs. Unset {' and '.join(names)}, "
            "and choose CPUs with numa_nodes or taskset."
        )


def _clamp_threads(threads: int, cpus: set[int]) -> int:
    """Threads spin while they wait for each other, so one without a CPU of its own would hold up all the rest."""
    limit = math.ceil(min(len(cpus), machine.cpu_quota()))
    if threads > limit:
        warn(f"threads={threads} is more than the {limit} CPUs that the model may use; using {limit}.")
    elif threads > (cores := len(machine.one_per_core(cpus))):
        warn(f"threads={threads} is more than the {cores} physical cores. Threads that share a core seldom gain speed.")
    return min(threads, limit)


def share_threads_with_torch(cpu: native.Cpu) -> None:
    """With as many threads as ours, torch's run our kernels too, instead of spinning beside them."""
    if torch.get_num_threads() != cpu.threads:
        torch.set_num_threads(cpu.threads)


def start_threads(count: int) -> None:
    """Starts the calling thread's OpenMP team now, while glibc still has a malloc arena for each of its threads.

    There are only eight arenas a core. Two of the team that shared one would sleep on its lock in every layer.
    """
    torch.set_num_threads(count)  # OpenMP keeps it for each thread
    torch.ones(count * _TORCH_GRAIN).sum()


def dismiss_threads() -> None:
    """Ends the calling thread's OpenMP team. While there are two, neither spins, and every barrier sleeps."""
    native.dismiss_host_team()


def as_array(tensor: torch.Tensor, dtype: torch.dtype = torch.float32) -> NDArray[Any]:
    """The tensor as the extension takes it. Copies only when it has to."""
    if tensor.dtype is not dtype:
        tensor = tensor.to(dtype)
    return tensor.contiguous().numpy(force=True)


def needs_gradient(*tensors: torch.Tensor) -> bool:
    """The kernels have no backward pass, so such inputs go through torch."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
