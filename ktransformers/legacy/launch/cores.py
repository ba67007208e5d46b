"""Their thread pools and threads, as many of them as this machine has room for."""

import re

from ktransformers import machine
from ktransformers.legacy.launch.line import Flag, Line

_NODES = "--numa-nodes"
_LIST = re.compile(r"([0-9]{1,4}(-[0-9]{1,4})?(,|$))+")


def use_pools(line: Line, flag: Flag) -> None:
    """Each pool lay on a node of its own, from the first on."""
    pools, nodes = flag.count(), list(machine.usable_nodes())
    if line.get(_NODES) is not None:
        line.note_idle(flag, "there is one pool for each node that is named")
    elif pools < len(nodes):
        line.give(flag, _NODES, _listed(nodes[:pools]))
    elif pools > (most := max(len(nodes), 1)):
        line.notes.append(f"{flag.name} {pools} shrinks to {most}: there is one pool for each usable NUMA node.")


def use_nodes(line: Line, flag: Flag) -> None:
    if not re.fullmatch(r"[0-9]{1,4}( [0-9]{1,4})*", flag.value):
        raise flag.misfit("node ids with spaces between them")
    named = set(map(int, flag.value.split()))
    usable = sorted(named & machine.usable_nodes().keys())
    if (not usable or line.give(flag, _NODES, _listed(usable))) and (others := sorted(named.difference(usable))):
        outcome = f"shrinks to {_listed(usable)}" if usable else "has no effect here"
        line.notes.append(f"{flag.name} {outcome}: this process cannot use node {_listed(others)}.")


def use_threads(line: Line, flag: Flag) -> None:
    """Goes below the rows that choose nodes."""
    named = line.get(_NODES) or ""
    nodes = machine.parse_list(named) if _LIST.fullmatch(named) else set()  # the option will name its own mistake
    cores = machine.usable_cores(
        {cpu for node, cpus in machine.usable_nodes().items() if node in nodes for cpu in cpus}
    )
    if line.give(flag, "--threads", min(threads := flag.count(), cores)) and threads > cores:
        line.notes.append(f"{flag.name} {threads} shrinks to {cores}: one thread for each usable physical core.")


def _listed(nodes: list[int]) -> str:
    return ",".join(map(str, nodes))
