"""Chooses the NUMA nodes to run on, and each one's threads and CPUs."""

from collections.abc import Sequence

from ktransformers import machine
from ktransformers.errors import KTransformersError
from ktransformers.kernels.extension import native


def choose_nodes(named: Sequence[int] | None) -> dict[int, set[int]]:
    """Each node's usable CPUs. If it is empty, nothing is pinned or bound."""
    if named is None:
        return machine.default_nodes()
    cpus, usable = machine.usable_cpus_by_node(), machine.usable_nodes()
    if (node := next((node for node in named if node not in usable), None)) is not None:
        lack = "memory" if cpus.get(node) else "CPU"
        problem = f"has no {lack} that this process may use" if node in cpus else "does not exist"
        choices = ", ".join(map(str, usable)) or "none"
        raise KTransformersError(f"numa_nodes: node {node} {problem}. The nodes that it can use: {choices}.")
    return {node: usable[node] for node in named}


def staff_nodes(nodes: dict[int, set[int]], threads: int) -> list[native.Node]:
    """Deals out the threads in proportion to the nodes' cores. There are no more of them than CPUs."""
    cores = {node: len(machine.one_per_core(cpus)) for node, cpus in nodes.items()}
    turns = sorted((thread / cores[node], -cores[node], node) for node in nodes for thread in range(len(nodes[node])))
    dealt = [node for *_, node in turns[:threads]]
    return [
        native.Node(node, dealt.count(node), sorted(_best_cpus(cpus, dealt.count(node))), cores[node])
        for node, cpus in nodes.items()
    ]


def _best_cpus(cpus: set[int], threads: int) -> set[int]:
    """Efficiency cores only when the others are taken, and SMT siblings only after those."""
    cores = machine.one_per_core(cpus)
    choices = cores - machine.efficiency_cpus(cores), cores, cpus
    return next(choice for choice in choices if len(choice) >= max(1, threads))
