"""What each NUMA node will hold."""

from collections.abc import Mapping
from dataclasses import dataclass

from transformers import PreTrainedModel

from ktransformers import machine
from ktransformers.errors import format_bytes, warn
from ktransformers.kernels.cpu import native
from ktransformers.kernels.devices import CPU
from ktransformers.operators.experts import KTransformersExperts
from ktransformers.optimize.placement import Placement
from ktransformers.weights.checkpoint import Checkpoint
from ktransformers.weights.slicing import slice_experts


@dataclass(frozen=True)
class NodeLoad:
    node: native.Node
    experts: int  # the bytes of its slices
    bytes: int  # with an even share of the other weights in RAM
    available: int | None


def plan_node_loads(
    model: PreTrainedModel, placements: Mapping[str, Placement], checkpoint: Checkpoint
) -> list[NodeLoad]:
    if not (nodes := checkpoint.cpu.nodes):
        return []
    experts, others = [0] * len(nodes), 0
    for key, placement in placements.items():
        if placement.device != CPU:
            continue
        if placement.operator and issubclass(placement.operator, KTransformersExperts):
            [down] = placement.operator._matrices(key, model.get_submodule(key), checkpoint)["down_proj"]
            slicing = slice_experts(down, nodes)
            experts = [size + round(placement.bytes * slicing.share(index)) for index, size in enumerate(experts)]
        else:
            others += placement.bytes
    return [
        NodeLoad(node, size, size + others // len(nodes), machine.available_on_node(node.id))
        for node, size in zip(nodes, experts, strict=True)
    ]


def warn_of_full_nodes(loads: list[NodeLoad]) -> None:
    for load in loads:
        if load.available is not None and load.bytes > load.available:
            warn(
                f"NUMA node {load.node.id} should hold {format_bytes(load.bytes)}, and has "
                f"{format_bytes(load.available)} available. The rest goes to other nodes, where it is slower to read."
            )
