"""What `--kt-method` says of the experts. The files decide how they are read, so it is only compared with them."""

from collections import Counter
from typing import TYPE_CHECKING

from ktransformers.errors import KTransformersError

if TYPE_CHECKING:
    from ktransformers.weights.sources import StoredModel

_FLOATS = ("BF16", "F16", "F32")
_INT4_WORDS = "INT4 as GPTQ and AWQ pack it"

# The formats that go with each. The first method that takes a format is the one to advise.
METHODS = {
    "LLAMAFILE": ("GGUF",),
    "BF16": _FLOATS,
    **dict.fromkeys(("FP8", "FP8_PERCHANNEL", "MXFP8"), ("FP8",)),
    "MXFP4": ("MXFP4",),
    **dict.fromkeys(("RAWINT4", "AMXINT4", "MOE_INT4"), ("INT4",)),
    **dict.fromkeys(("AMXINT8", "MOE_INT8"), ("INT8",)),
    **dict.fromkeys(("GPTQ_INT4", "SYCL_GPTQ_INT4"), (_INT4_WORDS,)),
}
_CONVERSIONS = {"INT4": "w4a16", "INT8": "w8a16"}


def check_method(method: str | None, stored: "StoredModel") -> None:
    if method is None:
        return
    held, (expected, *_) = _experts_format(stored), METHODS[method]
    if held in METHODS[method]:
        return
    fitting = next((name for name, formats in METHODS.items() if held in formats), None)
    advice = f"Give --kt-method {fitting}, or none," if fitting else "Give no --kt-method"
    advice += " to run them as they are"
    if held in (*_FLOATS, "FP8") and expected in _CONVERSIONS:
        advice += f", or round them with `ktransformers convert --to {_CONVERSIONS[expected]} --experts-only`"
    raise KTransformersError(
        f"--kt-method {method} is for {expected}, but the experts in {stored} are {held}. {advice}."
    )


def _experts_format(stored: "StoredModel") -> str:
    """That of most of their weights."""
    from ktransformers.weights import quantized
    from ktransformers.weights.safetensors_file import ROUTED_EXPERTS, SafetensorsModel

    if not isinstance(stored, SafetensorsModel):
        return "GGUF"
    experts = {name: tensor for name, tensor in stored.tensors.items() if ROUTED_EXPERTS in name} or stored.tensors
    weights = Counter[str]()
    for tensor in quantized.fold(experts, stored.quantization_config()).values():
        weights[tensor.type.name.partition("_G")[0]] += tensor.rows * tensor.columns
    [(held, _)] = weights.most_common(1)
    return _INT4_WORDS if held == "INT4" and any(name.endswith(".qweight") for name in experts) else held
