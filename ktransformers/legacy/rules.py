"""Loads rule files that were written for KTransformers, by translating them an entry at a time. Ours pass unchanged."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from transformers import PreTrainedConfig

from ktransformers.errors import KTransformersError, choose, nearest
from ktransformers.legacy.models import stock_class
from ktransformers.optimize.rules.classes import import_class, is_shipped, path_of
from ktransformers.optimize.rules.rule_file import NamePattern, RuleFile, Translation, load_rules
from ktransformers.optimize.rules.yaml_lines import YamlMapping
from ktransformers.weights.files import Source

_PACKAGE = "ktransformers.operators"

_DEFAULT = "default"
_LINEAR = f"{_PACKAGE}.linear.KTransformersLinear"
_EXPERTS = f"{_PACKAGE}.experts.KTransformersExperts"
_ATTENTION = f"{_PACKAGE}.attention.KDeepseekV2Attention"

# By our operator, and then by their module: their operators. Those under `default` made up for what stock modules
# lacked, or did what the native layers do.
_BY_REPLACEMENT = {
    _LINEAR: {"linear": "KTransformersLinear"},
    _EXPERTS: {"experts": "KTransformersExperts KTransformersExpertsV2 KGlm4Experts"},
    _ATTENTION: {"attention": "KDeepseekV2Attention", "balance_serve_attention": "flashinfer_attn deepseek_torch_attn"},
    _DEFAULT: {
        "RoPE": """RotaryEmbedding RotaryEmbeddingV2 RotaryEmbeddingV3 RotaryEmbeddingV4 YarnRotaryEmbedding
            YarnRotaryEmbeddingV3 DynamicNTKScalingRotaryEmbedding KQwen3MoeRotaryEmbedding KGlm4MoeRotaryEmbedding""",
        "balance_serve_attention": """KQwen2MoeAttention KQwen3MoeAttention KQwen3NextAttention KQwen3NextGatedDeltaNet
            KGlm4MoeAttention""",
        "experts": """KDeepseekV2MoE KDeepseekV3MoE KDeepseekV3MoEV2 KMistralSparseMoEBlock KQwen2MoeSparseMoeBlock
            KQwen2MoeSparseMoeBlockV2 KQwen3MoeSparseMoeBlockV2 KQwen3NextSparseMoeBlockV2 KGlm4MoeMoE""",
        "gate": "KMoEGate KMoEGateQwen2Moe",
        "layernorm": """RMSNorm DeepseekV3RMSNormTorch KQwen2MoeRMSNorm KQwen3MoeRMSNorm KQwen3NextRMSNorm
            KGlm4MoeRMSNorm""",
        "mlp": "kDeepseekV3MLP KQwen2MoeMLP KGlm4MoeMLP",
        "models": "KDeepseekV2Model KQwen2MoeModel",
    },
}
_OPERATORS = {
    f"{_PACKAGE}.{module}.{name}": ours
    for ours, modules in _BY_REPLACEMENT.items()
    for module, names in modules.items()
    for name in names.split()
}

# None leaves the choice to the device and the weights' type, and so quantizes nothing.
_OPS = {
    "VLinearMarlin": "KLinearMarlin",
    "KLinearQ8": None,
    # As the injection tutorial still spells them.
    "QuantizedLinearMarlin": "KLinearMarlin",
    "MLPCPUExperts": "KExpertsCPU",
    "MLPCUDAExperts": "KExpertsMarlin",
}

_BACKENDS = ("llamafile", "AMXInt8", "AMXBF16")

# By our operator: the kwargs that it has no use for, and why.
_IGNORED_KWARGS = {
    _LINEAR: dict.fromkeys(
        ("num_bits", "group_size", "act_order", "is_k_full", "block_size"), "quantized weights keep their own format"
    )
    | dict.fromkeys(("stride", "group_max_len"), "the kernels divide their work themselves"),
    _EXPERTS: {"backend": "the CPU's best kernels run on the file's own weights; only the option quantize rounds them"},
    _ATTENTION: {"chunck_size": "attention always works in tiles"},
    _DEFAULT: {"per_layer_prefill_intput_threshold": "the option gpu_prefill_threshold says when experts are streamed"}
    | dict.fromkeys(("generate_op", "prefill_op", "use_quant"), "the module stays stock"),
}

# By model type: the parts of modules' names that have changed.
_RENAMED_MODULES = {"mixtral": {"block_sparse_moe": "mlp"}}
_OLD_ROTARY_KEY, _ROTARY_KEY = "model.layers.{}.self_attn.rotary_emb", "model.rotary_emb"

_ASCEND, _XPU, _SPARSE = "Ascend NPUs", "Intel XPUs", "the sparse long-context mode"

# By key: a pattern for values that we do not support, what they are for, and what to use instead. The first counts.
_REFUSED_OPS = [
    (r"^KExperts.*W8A8", _ASCEND, "KExpertsCPU"),
    (r"^KLinear.*W8A8", _ASCEND, "KLinearCPUInfer, or KLinearMarlin on an NVIDIA GPU"),
    (r"^KLinearIPEXLLM$", _XPU, "KLinearCPUInfer, or KLinearMarlin on an NVIDIA GPU"),
]
_REFUSED_DEVICES = [
    (rf"^{name}(:\d+)?$", purpose, "cpu, cuda or auto") for name, purpose in (("npu", _ASCEND), ("xpu", _XPU))
]
_REFUSED = {
    "class": [
        (rf"^{_PACKAGE}\.ascend\.ascend_linear\.", _ASCEND, _LINEAR),
        (rf"^{_PACKAGE}\.ascend\.ascend_experts\.\w*Experts", _ASCEND, _EXPERTS),
        (rf"^{_PACKAGE}\.ascend\.ascend_attention\.KDeepseek", _ASCEND, _ATTENTION),
        (rf"^{_PACKAGE}\.ascend\.", _ASCEND, "`class: default`"),
        (rf"^{_PACKAGE}\..*IPEXLLM$", _XPU, "`class: default`"),
        (rf"^{_PACKAGE}\.\w+\.KLlama(Model|Attention)$", _SPARSE, "`class: default`, which attends to every token"),
    ],
    **dict.fromkeys(("generate_op", "prefill_op"), _REFUSED_OPS),
    **dict.fromkeys(("generate_device", "prefill_device", "out_device", "device", "transfer_map"), _REFUSED_DEVICES),
}


def load_translated_rules(source: Source | None, config: PreTrainedConfig) -> RuleFile:
    """Their files leave stock what their own operators could not hold, which would be dequantized and slow.

    So those modules fall back on the default rules, unless the file names a user's operator, which may count on them.
    """
    file = load_rules(source, lambda number, sections: _RuleTranslator(sections, config).translate(number))
    operators = [rule.operator for rule in file.rules if rule.operator]
    if not any(rule.translations for rule in file.rules) or not all(map(is_shipped, operators)):
        return file
    note = "so that the weights stay as the file has them"
    fallbacks = [
        replace(rule, number=None, line=None, translations=(Translation("replace.class", _DEFAULT, path, note),))
        for rule in load_rules(None).rules
        if (path := rule.operator and path_of(rule.operator))
    ]
    return replace(file, fallbacks=fallbacks)


class _RuleTranslator:
    def __init__(self, sections: Mapping[str, YamlMapping], config: PreTrainedConfig) -> None:
        self._sections = sections
        self._match = sections["match"].normalized()  # a copy, which stays as it is written
        self._kwargs = {str(name).lower(): _text(value) for name, value in sections["kwargs"].items()}
        self._config = config
        named = _text(sections["replace"].get("class", _DEFAULT))
        # None for a user's own, whose kwargs mean what it likes.
        self._operator = _DEFAULT if named.lower() == _DEFAULT else _OPERATORS.get(named)
        self._is_renamed = named in _OPERATORS and self._operator != named

    def translate(self, number: int) -> tuple[Translation, ...]:
        translations = []
        for section, mapping in self._sections.items():
            for key, value in list(mapping.items()):
                try:
                    translation = self._entry(section, key, value)
                except KTransformersError as error:
                    raise mapping.error(key, f"rule {number}: {error}") from None
                if translation:
                    translations.append(translation)
                    mapping[key] = translation.new
                    if translation.new is None:
                        del mapping[key]
        return tuple(translations)

    def _entry(self, section: str, key: object, value: object) -> Translation | None:
        """None if the entry can stay, or is a mistake that the rule parser will name."""
        name, text = str(key).lower(), _text(value)
        for each in value.values() if isinstance(value, dict) else [value]:
            _refuse_unsupported(name, _text(each))
        new, note = text, None
        if (section, name) == ("match", "name") and text:
            new = self._pattern(text)
        elif (section, name) == ("match", "class"):
            new = stock_class(text) or text
        elif (section, name) == ("replace", "class") and self._is_renamed:
            new = _OPERATORS[text]
            note = "the stock module is already right" if new == _DEFAULT else None
        elif (section, name) == ("replace", "class") and not self._operator:
            self._refuse_misspelt_operator(text)
        elif section == "kwargs" and self._operator:
            return self._kwarg(name, text)
        return None if new == text else Translation(f"{section}.{name}", text, new, note)

    def _refuse_misspelt_operator(self, path: str) -> None:
        """The rule parser could suggest only our own operators."""
        theirs = {known.rpartition(".")[2]: known for known in _OPERATORS}
        module, _, name = path.rpartition(".")
        if (not module or module.startswith(_PACKAGE)) and (closest := nearest(name, theirs, cutoff=0.85)):
            try:
                import_class(path, self._match.path.parent)
            except KTransformersError:
                raise KTransformersError(f"unknown class {path!r}. Did you mean {theirs[closest]!r}?") from None

    def _pattern(self, pattern: str) -> str:
        for old, new in _RENAMED_MODULES.get(self._config.model_type, {}).items():
            pattern = pattern.replace(old, new)
        if "rotary" not in (pattern + _text(self._match.get("class"))).lower():
            return pattern
        # Each layer had a rotary module. Now they share one.
        old_keys = map(_OLD_ROTARY_KEY.format, range(getattr(self._config, "num_hidden_layers", 0)))
        with suppress(KTransformersError):  # the rule parser will name the mistake
            is_in = NamePattern(pattern, self._match.where("name")).is_in
            if not is_in(_ROTARY_KEY) and any(map(is_in, old_keys)):
                return f"{pattern}|^{re.escape(_ROTARY_KEY)}$"
        return pattern

    def _kwarg(self, name: str, text: str) -> Translation | None:
        assert self._operator is not None
        key, ignored = f"kwargs.{name}", _IGNORED_KWARGS[self._operator]
        if self._operator == _DEFAULT and not self._is_renamed:
            return None
        if name in ignored:
            if name == "backend":
                choose("backend", text, _BACKENDS)
            return Translation(key, text, None, ignored[name])
        if name not in ("generate_op", "prefill_op"):
            return None
        op = next((ours for theirs, ours in _OPS.items() if theirs.lower() == text.lower()), text)
        # Our Marlin op would quantize floats to fewer bits than were asked for.
        if op is None or (op.lower() == "klinearmarlin" and self._kwargs.get("num_bits", "4") != "4"):
            return Translation(key, text, None, "the weights' own type chooses the kernel")
        return None if op == text else Translation(key, text, op)


def _refuse_unsupported(key: str, text: str) -> None:
    for pattern, purpose, instead in _REFUSED.get(key, ()):
        if re.search(pattern, text, re.IGNORECASE):
            raise KTransformersError(
                f"{text} is for {purpose}, which this package does not support. Use {instead}. "
                "Or give no rule file: the default rules fit any model and machine."
            )


def _text(value: object) -> str:
    """Empty for a list or a mapping."""
    return str(value).strip() if isinstance(value, str | int | float) else ""
