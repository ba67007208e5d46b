"""Machines with several NUMA nodes. The system refuses the CPUs and nodes that it lacks, and the work goes on."""

from ktransformers import machine
from ktransformers.kernels.cpu import native

NODES = "sys/devices/system/node"


def describe(monkeypatch, root, nodes, files=(), allowed=None):
    """`nodes` has each one's CPUs, as Linux lists them. CPU n + 100 is the SMT sibling of CPU n."""
    cpus = machine.parse_list(",".join(nodes))
    described = {f"{NODES}/node{node}/cpulist": text for node, text in enumerate(nodes)}
    for cpu in cpus:
        described[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 100},{cpu % 100 + 100}"
    for name, text in (described | dict(files)).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "ROOT", root)
    monkeypatch.setattr(machine, "usable_cpus", lambda: cpus if allowed is None else machine.parse_list(allowed))


def meminfo(node, free, cached=0):
    """In kB."""
    fields = {"MemTotal": 10**9, "MemFree": free, "Active(anon)": 7, "Inactive(file)": cached}
    return {
        f"{NODES}/node{node}/meminfo": "\n".join(f"Node {node} {name}:  {size} kB" for name, size in fields.items())
    }


def cpu_with_nodes(isa, threads, cores):
    """A node for each number of cores, with the threads dealt out in turn. All are on this machine's CPUs."""
    cpus = sorted(machine.usable_cpus())
    nodes = [native.Node(node, len(range(node, threads, len(cores))), cpus, each) for node, each in enumerate(cores)]
    return native.Cpu(isa, threads, nodes=nodes)
