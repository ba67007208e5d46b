"""What clients can be told about the loaded model."""

from collections import Counter
from dataclasses import dataclass

from ktransformers.kernels.devices import CPU
from ktransformers.optimize.plan import Plan
from ktransformers.weights.gguf_file import GGUFModel


@dataclass(frozen=True)
class ModelCard:
    family: str
    file_format: str
    weight_type: str  # of most weights, as they lie in memory
    weights: int
    bytes: int
    gpu_bytes: int  # those of them


def describe(family: str, plan: Plan) -> ModelCard:
    placements = plan.placements.values()
    weights: Counter[str] = Counter()
    for holding in (holding for placement in placements for holding in placement.holdings if holding.bytes):
        weights[holding.type] += holding.weights
    return ModelCard(
        family,
        file_format="gguf" if isinstance(plan.checkpoint.stored, GGUFModel) else "safetensors",
        weight_type=max(weights, key=weights.__getitem__, default=""),
        weights=weights.total(),
        bytes=sum(placement.bytes for placement in placements),
        gpu_bytes=sum(placement.bytes for placement in placements if placement.device != CPU),
    )
