"""What KTransformers' custom operators use beyond what ours do: more methods of `gguf_loader`, and `KLinearBase`."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import gguf
import torch
from torch import nn
from transformers import PreTrainedConfig

from ktransformers.errors import KTransformersError
from ktransformers.kernels.devices import compute_dtype
from ktransformers.weights.loader import Checkpoint, WeightLoader
from ktransformers.weights.nvfp4 import Nvfp4Tensor
from ktransformers.weights.tensor import FileTensor, InMemoryModel, InMemoryTensor, LazyTensor
from ktransformers.weights.types import Rows

# They add a GGUF tensor's name to a module's: f"{self.key}.ffn_up_exps.weight".
_BEFORE_GGUF_NAME = re.compile(r"^model\.layers\.(\d+)\.(?:(?:mlp|block_sparse_moe)\.experts\.)?")


class GGUFLoader(WeightLoader):
    """The `gguf_loader` of operators and of the model, for safetensors too."""

    def __init__(self, checkpoint: Checkpoint, *args: Any, **kwargs: Any) -> None:
        if not isinstance(checkpoint, Checkpoint):
            raise KTransformersError(
                "a GGUFLoader cannot be built from a path. Use model.gguf_loader, or gguf.GGUFReader for a lone file."
            )
        super().__init__(checkpoint, *args, **kwargs)

    def get_mmap_tensor(self, name: str) -> Rows:
        """The bytes that the file holds, flat and read-only. They are read: a map would follow a file that changes."""
        if isinstance(tensor := self._stored(name), Nvfp4Tensor):
            raise KTransformersError(f"the blocks of {tensor.name} lack their outer scale. Use load_gguf_tensor.")
        self.taken.add(tensor.name)
        content = tensor.read(0, tensor.rows).ravel()
        content.flags.writeable = False
        return content

    def get_ggml_type(self, name: str) -> int:
        tensor = self._stored(name)
        if (number := _ggml_type(tensor)) is None:
            kind = f"{tensor.type.name} with an outer scale" if tensor.type.header_bytes else tensor.type.name
            raise KTransformersError(f"{tensor.name} has the type {kind}, which is none of GGML's.")
        return number

    def get_undequanted_tensor_and_ggml_type(self, name: str) -> tuple[torch.Tensor, int]:
        return torch.tensor(self.get_mmap_tensor(name)), self.get_ggml_type(name)

    def load_expert_tensor(
        self,
        name: str,
        data: object,
        expert_id: int,
        elements_per_expert: int,
        device: torch.device | str = "cpu",
        target_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """One expert's matrix, dequantized. The name says all that `data` and `elements_per_expert` would."""
        tensor = self._named(name)
        if len(tensor.shape) != 3 or not 0 <= expert_id < tensor.shape[0]:
            raise KTransformersError(f"{name} has the shape {list(tensor.shape)}, and so no expert {expert_id}.")
        self.taken.add(tensor.name)
        rows = tensor.decode(expert_id * tensor.shape[1], (expert_id + 1) * tensor.shape[1])
        return rows.to(device, target_dtype or self._dtype(name, device))

    def load_tensor(
        self, name: str, device: torch.device | str = "cpu", target_dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """KTransformers' gave FP8 codes, which its operators then scale."""
        if name.endswith("_scale_inv") and self.has_tensor(name):
            weight = name.removesuffix("_scale_inv")
            raise KTransformersError(f"load_tensor gives {weight} dequantized, so {name} must not be applied again.")
        return self.load_gguf_tensor(name, device, target_dtype)

    load_dequantized_tensor = WeightLoader.load_gguf_tensor

    @cached_property
    def tensor_info(self) -> dict[str, dict[str, Any]]:
        """By the file's names. A shape starts with its last dimension, as in a GGUF."""
        return {
            name: {"ggml_type": _ggml_type(tensor), "shape": list(tensor.shape[::-1]), "offset": _place(tensor).offset}
            for name, tensor in self._in_files.items()
        }

    @cached_property
    def tensor_file_map(self) -> dict[str, str]:
        return {name: str(_place(tensor).file) for name, tensor in self._in_files.items()}

    @cached_property
    def tensor_device_map(self) -> dict[str, dict[str, str]]:
        """By module."""
        kwargs = ("generate_device", "prefill_device")
        return {key: dict.fromkeys(kwargs, str(device)) for key, device in self.devices.items()}

    @property
    def gguf_file_meta(self) -> dict[str, Any]:
        return getattr(self.checkpoint.stored, "metadata", {})

    def _find(self, name: str) -> LazyTensor | None:
        return super()._find(name) or self._in_files.get(_BEFORE_GGUF_NAME.sub(r"blk.\1.", name))

    @cached_property
    def _in_files(self) -> dict[str, LazyTensor]:
        tensors, experts = (
            {} if stored is None or isinstance(stored, InMemoryModel) else stored.tensors
            for stored in (self.checkpoint.stored, self.checkpoint.stored_experts)
        )
        return tensors | {name: tensor for name, tensor in experts.items() if re.search(r"_exps\.|\.experts\.", name)}

    def _stored(self, name: str) -> LazyTensor:
        if isinstance(tensor := self._named(name), InMemoryTensor):
            return tensor
        stored = self._in_files.get(tensor.name)
        if stored is None or (stored.type, stored.nbytes) != (tensor.type, tensor.nbytes):
            raise KTransformersError(
                f"the files do not hold {name} as one tensor. Use load_gguf_tensor, or a name from tensor_info."
            )
        return stored


class KLinearBase:
    """A second base of a linear operator, beside BaseInjectedModule. The subclass writes `load` and `forward`."""

    def __init__(
        self,
        key: str | None = None,
        gguf_loader: WeightLoader | None = None,
        config: PreTrainedConfig | None = None,
        orig_module: nn.Module | None = None,
        device: str | None = None,
        **kwargs: Any,
    ) -> None:
        """What BaseInjectedModule's constructor has set may be left out."""
        self.key: str = key or self.key
        self.gguf_loader: WeightLoader = gguf_loader or self.gguf_loader
        self.config = config or getattr(self, "config", None)
        self.device: str = device or getattr(self, "device", "cpu")
        self.dtype = compute_dtype(torch.device(self.device))
        self.out_features, self.in_features = self.gguf_loader.shape(f"{self.key}.weight")
        self.has_bias = self.loaded = False

    def load_weight(
        self, override_key: str | Sequence[str] | None = None, device: str | None = None
    ) -> nn.Parameter | tuple[nn.Parameter, ...]:
        """The weight, dequantized; or the weight and the bias, if there is one. Of several keys the first counts."""
        key = override_key if isinstance(override_key, str) else (override_key or [self.key])[0]
        names = ["weight", "bias"] if self.gguf_loader.has_tensor(f"{key}.bias") else ["weight"]
        tensors = self.load_multi(key, names, device or self.device).values()
        weight, *bias = (nn.Parameter(tensor, requires_grad=False) for tensor in tensors)
        return (weight, *bias) if bias else weight

    def load_multi(self, key: str, keys: Sequence[str], device: str = "cpu") -> dict[str, torch.Tensor]:
        return {name: self.gguf_loader.load_gguf_tensor(f"{key}.{name}", device) for name in keys}


def _place(tensor: LazyTensor) -> FileTensor:
    """Of a GGUF's NVFP4, that of its blocks."""
    stored = tensor.blocks if isinstance(tensor, Nvfp4Tensor) else tensor
    assert isinstance(stored, FileTensor)
    return stored


def _ggml_type(tensor: LazyTensor) -> int | None:
    """None also for NVFP4, whose rows hold their outer scale here."""
    return None if tensor.type.header_bytes else gguf.GGMLQuantizationType.__members__.get(tensor.type.name)
