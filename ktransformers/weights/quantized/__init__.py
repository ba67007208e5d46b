"""Quantized safetensors. A checkpoint spreads each weight over several tensors, and here they become one."""

from collections.abc import Mapping
from typing import Any

from ktransformers.errors import KTransformersError
from ktransformers.weights.nvfp4 import check_outer_scales
from ktransformers.weights.quantized import compressed_tensors, gptq, nvfp4, scaled
from ktransformers.weights.quantized.grouped import TensorParts
from ktransformers.weights.tensor import FileTensor, LazyTensor

_METHODS = ("auto-round", "awq", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq", "modelopt", "mxfp4", "mxfp8")
_METHOD_ALIASES = ("modelopt_fp4", "modelopt_mixed")  # vLLM's names, which some configs have

# How activations and the KV cache would be quantized. We keep both at a higher precision.
_ACTIVATION_SUFFIXES = (
    *(
        f".{name}_{part}"
        for name in ("input", "output", "q", "k", "v")
        for part in ("scale", "global_scale", "zero_point")
    ),
    *(".activation_scale", "_proj_input_scale", ".k_proj.k_bias", ".v_proj.v_bias"),
)
# ModelOpt's AWQ and SmoothQuant scale a layer's inputs, and its SVDQuant adds a product. Without them it is wrong.
_CORRECTIONS = ("pre_quant_scale", "svdquant_lora_a", "svdquant_lora_b")


def join_parts(tensors: Mapping[str, FileTensor], config: Mapping[str, Any] | None) -> dict[str, LazyTensor]:
    """The tensors under the names that a float checkpoint would give them. `config` is its quantization_config."""
    parts = TensorParts(tensors, config or {})
    if parts.method and parts.method not in _METHODS + _METHOD_ALIASES:
        raise KTransformersError(
            f"{next(iter(tensors.values())).file.repository} is quantized with {parts.method!r}, which cannot be read. "
            f"These can: {', '.join(_METHODS)}, and GGUF."
        )
    weights: dict[str, LazyTensor] = {}
    for name, tensor in tensors.items():
        try:
            weights |= _join_one(name, tensor, parts)
        except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
            raise parts.error(tensor, f"does not fit the checkpoint's quantization_config ({error})") from error
    check_outer_scales(weights.values())
    rest = {name: tensor for name, tensor in tensors.items() if name not in parts.taken}
    if weights:
        rest = {name: tensor for name, tensor in rest.items() if not name.endswith(_ACTIVATION_SUFFIXES)}
    return rest | weights


def _join_one(name: str, tensor: FileTensor, parts: TensorParts) -> dict[str, LazyTensor]:
    """Nothing, unless `tensor` holds the codes of a weight."""
    module, _, attribute = name.rpartition(".")
    if attribute.endswith(_CORRECTIONS):
        raise parts.error(
            tensor,
            "is a correction by ModelOpt's AWQ, SmoothQuant or SVDQuant, which cannot be applied. "
            "Use a checkpoint in plain NVFP4 or FP8",
        )
    if attribute == "qweight":
        return {f"{module}.weight": gptq.read(tensor, parts)}
    if attribute == "weight_packed":
        return {f"{module}.weight": compressed_tensors.read(tensor, parts)}
    if attribute.endswith("proj_blocks"):
        return {name.removesuffix("_blocks"): scaled.read_gpt_oss(tensor, parts)}
    if nvfp4.is_modelopts(tensor, parts):
        return {name: nvfp4.read_modelopt(tensor, parts)}
    if scaled.holds_codes(tensor, parts):
        reader = compressed_tensors if parts.method == "compressed-tensors" else scaled
        return {name: reader.read(tensor, parts)}
    return {}
