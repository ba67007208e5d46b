"""A model's stored weights, under the model's own names and in its own layouts."""

from dataclasses import dataclass, field

from ktransformers.errors import KTransformersError
from ktransformers.kernels.cpu import native
from ktransformers.weights.files import ModelFile
from ktransformers.weights.packed import TILE_COLUMNS
from ktransformers.weights.sources import StoredModel
from ktransformers.weights.tensor import LazyTensor
from ktransformers.weights.types import TYPES, GroupType, WeightType
from ktransformers.weights.views import Quantized, Widened


@dataclass
class Checkpoint:
    stored: StoredModel
    stored_experts: StoredModel | None
    tensors: dict[str, LazyTensor]  # by state-dict name; tied weights are one object
    cpu: native.Cpu
    quantize: WeightType | None
    _quantized: dict[LazyTensor, LazyTensor] = field(default_factory=dict)

    @property
    def files(self) -> list[ModelFile]:
        return self.stored.files + (self.stored_experts.files if self.stored_experts else [])

    def for_kernel(self, tensor: LazyTensor, *, exact: bool = False) -> LazyTensor:
        """The tensor as the kernels will hold it: as stored, unless the user asked for floats to be quantized."""
        if tensor.type.is_float and self.quantize and not exact and tensor.columns % self.quantize.block_columns == 0:
            return self._quantized.setdefault(tensor, Quantized(tensor, self.quantize, self.cpu))
        if tensor.type.name in TILE_COLUMNS:
            return tensor
        if tensor.type.is_float or isinstance(tensor.type, GroupType):  # F64, or groups under 32 columns
            return Widened(tensor)
        sources = " or ".join(str(source) for source in (self.stored, self.stored_experts) if source)
        raise KTransformersError(
            f"{tensor.name} in {sources} has the type {tensor.type.name}, which has no kernel. "
            f"These have one: {', '.join(name for name in TILE_COLUMNS if name in TYPES)}."
        )
