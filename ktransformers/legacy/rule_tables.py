"""The names in KTransformers' rule files, and ours for them. docs/migrating.md has the same in words."""

_PACKAGE = "ktransformers.operators"

DEFAULT = "default"
LINEAR = f"{_PACKAGE}.linear.KTransformersLinear"
EXPERTS = f"{_PACKAGE}.experts.KTransformersExperts"
ATTENTION = f"{_PACKAGE}.attention.KDeepseekV2Attention"

# By our operator, and then by their module: their operators. Those under `default` made up for what stock modules
# lacked, or did what the native decoder stack does.
_OPERATORS = {
    LINEAR: {"linear": "KTransformersLinear"},
    EXPERTS: {"experts": "KTransformersExperts KTransformersExpertsV2 KGlm4Experts"},
    ATTENTION: {"attention": "KDeepseekV2Attention", "balance_serve_attention": "flashinfer_attn deepseek_torch_attn"},
    DEFAULT: {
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
OPERATORS = {
    f"{_PACKAGE}.{module}.{name}": ours
    for ours, modules in _OPERATORS.items()
    for module, names in modules.items()
    for name in names.split()
}

# None leaves the choice to the device and the weights' type, and so rounds nothing.
OPS = {
    "VLinearMarlin": "KLinearMarlin",
    "KLinearQ8": None,
    # As the injection tutorial still spells them.
    "QuantizedLinearMarlin": "KLinearMarlin",
    "MLPCPUExperts": "KExpertsCPU",
    "MLPCUDAExperts": "KExpertsMarlin",
}

BACKENDS = ("llamafile", "AMXInt8", "AMXBF16")

# By our operator: the kwargs that it has no use for, and why.
IGNORED_KWARGS = {
    LINEAR: dict.fromkeys(
        ("num_bits", "group_size", "act_order", "is_k_full", "block_size"), "quantized weights keep their own format"
    )
    | dict.fromkeys(("stride", "group_max_len"), "the kernels divide their work themselves"),
    EXPERTS: {"backend": "the CPU's best kernels run on the file's own weights; only the option quantize rounds them"},
    ATTENTION: {"chunck_size": "attention always works in tiles"},
    DEFAULT: {"per_layer_prefill_intput_threshold": "the option gpu_prefill_threshold says when experts are streamed"}
    | dict.fromkeys(("generate_op", "prefill_op", "use_quant"), "the module stays stock"),
}

# By model type: the parts of modules' names that have changed.
RENAMED_MODULES = {"mixtral": {"block_sparse_moe": "mlp"}}
OLD_ROTARY_KEY, ROTARY_KEY = "model.layers.{}.self_attn.rotary_emb", "model.rotary_emb"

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
REFUSED = {
    "class": [
        (rf"^{_PACKAGE}\.ascend\.ascend_linear\.", _ASCEND, LINEAR),
        (rf"^{_PACKAGE}\.ascend\.ascend_experts\.\w*Experts", _ASCEND, EXPERTS),
        (rf"^{_PACKAGE}\.ascend\.ascend_attention\.KDeepseek", _ASCEND, ATTENTION),
        (rf"^{_PACKAGE}\.ascend\.", _ASCEND, "`class: default`"),
        (rf"^{_PACKAGE}\..*IPEXLLM$", _XPU, "`class: default`"),
        (rf"^{_PACKAGE}\.\w+\.KLlama(Model|Attention)$", _SPARSE, "`class: default`, which attends to every token"),
    ],
    **dict.fromkeys(("generate_op", "prefill_op"), _REFUSED_OPS),
    **dict.fromkeys(("generate_device", "prefill_device", "out_device", "device", "transfer_map"), _REFUSED_DEVICES),
}
