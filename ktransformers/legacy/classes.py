"""The classes of KTransformers' own copies of modeling files, and the stock ones that stand for them."""

import re

PACKAGE = "ktransformers.models"

# By the name in `modeling_<name>` and `configuration_<name>`: the model type.
_MODEL_TYPES = {"deepseek": "deepseek_v2"} | {
    name: name for name in ("deepseek_v3", "glm4_moe", "llama", "mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next")
}

# The stock module of each of theirs.
MODULES = {
    f"{PACKAGE}.{kind}_{name}": f"transformers.models.{model_type}.{kind}_{model_type}"
    for name, model_type in _MODEL_TYPES.items()
    for kind in ("modeling", "configuration")
}

# By model type, the classes that have another name today.
_RENAMED = {
    "deepseek_v2": {"DeepseekV2MoE": "DeepseekV2Moe", "MoEGate": "DeepseekV2TopkRouter"},
    "deepseek_v3": {"MoEGate": "DeepseekV3TopkRouter"},
}
# Kinds of scaling and of attention had a class each. Now they are settings of one.
_MERGED = {
    r"(Yarn|LinearScaling|DynamicNTKScaling)RotaryEmbedding$": "RotaryEmbedding",
    r"(FlashAttention2|SdpaAttention)$": "Attention",
}


def stock_class(path: str) -> str | None:
    """The stock class's path, if this one is in such a copy."""
    module, _, name = path.rpartition(".")
    if module not in MODULES:
        return None
    for pattern, merged in _MERGED.items():
        name = re.sub(pattern, merged, name)
    model_type = MODULES[module].split(".")[2]
    return f"{MODULES[module]}.{_RENAMED.get(model_type, {}).get(name, name)}"
