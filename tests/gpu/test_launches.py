"""Decode is bound by launches: how many a layer takes, that fusing them changes nothing, and that they fill the GPU."""

from collections import Counter
from dataclasses import replace
from math import prod
from types import SimpleNamespace

import pytest
import torch

from ktransformers import optimize_and_load_gguf
from ktransformers.families.qwen import Qwen3Moe
from ktransformers.kernels.gpu.inputs import Activations
from ktransformers.kernels.gpu.matrix import GpuMatrix, Multiplier, Projection, Segments, multiply, multiply_gated
from ktransformers.kernels.gpu.routing import FUSED_TOKENS
from ktransformers.runtime.model_runner import ModelRunner
from ktransformers.runtime.program import Pairing
from tests.gpu.support.models import assert_close, assert_matches, in_pieces, loaded, saved_in_bf16
from tests.gpu.workloads.layers import SILU
from tests.support import blocks, families, tiny
from tests.support.quantizers import Gptq, quantized

# As narrow as K-quants allow. The heads have their real widths.
_WIDTHS = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 2, "num_experts_per_tok": 2}
CONFIGS = {
    "qwen3_moe": _WIDTHS | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128},
    "deepseek_v3": _WIDTHS
    | {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "first_k_dense_replace": 0,
        "n_shared_experts": 1,
    }
    | {"q_lora_rank": 256, "kv_lora_rank": 256, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    "qwen3_5_moe_text": _WIDTHS
    | {"num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 128}
    | {"shared_expert_intermediate_size": 256},
}
# A tensor's type, by a part of its name.
MIXES = {
    "Q4_K_M": {"attn_v.": "Q6_K", "ffn_down": "Q6_K", "": "Q4_K"},
    "dynamic": {
        "attn_v.": "Q6_K",
        "attn_kv_a": "Q8_0",
        "_shexp": "Q6_K",
        "ffn_down": "Q3_K",
        "_exps": "Q2_K",
        "": "Q4_K",
    },
    "BF16": {"": "BF16"},
}


def in_types(model_type, mix, path):
    stock = tiny.stock(families.config(model_type, **CONFIGS[model_type]))
    contents = families.contents(stock)
    for seed, (name, tensor) in enumerate(contents.tensors.items()):
        if name.startswith("blk.") and tensor.ndim > 1 and tensor.shape[-1] % 256 == 0 and "gate_inp" not in name:
            kind = next(kind for part, kind in MIXES[mix].items() if part in name)
            rows = blocks.random_rows(kind, prod(tensor.shape[:-1]), tensor.shape[-1], seed)
            contents.tensors[name] = kind, rows.reshape(*tensor.shape[:-1], -1)
    contents.write(path)
    return lambda rules=None, **options: optimize_and_load_gguf(tiny.empty(stock.config), rules, path, **options)


def launches_of_a_layer(graph):
    """From the first layer's attention to the second one's. The two signals of the hand-off are not launches."""
    names = [node.name for node in graph if node.kind != "driver"]
    first, second, *_ = (i for i, name in enumerate(names) if name in ("attend_splits_kernel", "_delta_rule_kernel"))
    return names[first:second]


@pytest.mark.simulated
@pytest.mark.full(but=["qwen3_moe-Q4_K_M-12", "deepseek_v3-Q4_K_M-18"])
@pytest.mark.parametrize(
    ("model_type", "mix", "count"),
    [
        ("qwen3_moe", "Q4_K_M", 12),
        ("qwen3_moe", "BF16", 13),
        ("deepseek_v3", "Q4_K_M", 18),
        ("deepseek_v3", "dynamic", 20),
        ("deepseek_v3", "BF16", 20),
        ("qwen3_5_moe_text", "Q4_K_M", 15),
    ],
)
def test_launches_of_a_decode_layer(model_type, mix, count, tmp_path, graphs):
    """With experts on both sides, which takes the most."""
    load = in_types(model_type, mix, tmp_path / "model.gguf")
    assert_matches(load(device="cuda", gpu_experts=4), load("reference", device="cpu"), (2, 1, 1, 1))
    launches = launches_of_a_layer(graphs[-1])
    assert len(launches) == count, Counter(launches)


def matches_packed(config, folder):
    saved = saved_in_bf16(config, folder)
    reference = loaded(saved, "reference", device="cpu", quantize="q8_0")
    assert_matches(loaded(saved, device="cuda", quantize="q8_0", gpu_experts=2), reference, (2, 1, 1))


@pytest.mark.full
@pytest.mark.parametrize(
    "case", ["glm4_moe", "gpt_oss", "granitemoe", "mimo_v2_flash", "qwen2_moe", "deepseek_v2", "gemma4_text", "step3p5"]
)
def test_families_with_packed_weights(case, tmp_path):
    """Only these reach the shuffled copies and the gated launch. Each token takes all experts, so none can tie."""
    keys = "n_routed_experts", "num_local_experts", "num_experts", "num_experts_per_tok", "top_k_experts"
    counts = dict.fromkeys(keys, 4)
    matches_packed(families.config(case, n_group=1, topk_group=1, **counts), tmp_path)


@pytest.mark.parametrize("case", ["olmoe", pytest.param("minimax_m2", marks=pytest.mark.full)])
def test_a_norm_of_all_heads_is_not_taken_for_one_of_each(case, tmp_path):
    """With one head of keys, their norm is both."""
    matches_packed(families.config(case, num_key_value_heads=1, num_hidden_layers=1), tmp_path)


def test_the_router_is_fused_up_to_its_limit(qwen):
    assert_matches(loaded(qwen, device="cuda", gpu_experts=0), qwen.stock, (FUSED_TOKENS, FUSED_TOKENS + 1))


@pytest.mark.full(but=["False"])
@pytest.mark.parametrize("act_order", [False, True])
def test_inputs_that_their_producer_cannot_shuffle(tmp_path, act_order):
    """A head has half the columns that one of Marlin's sums covers."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 64}
    dense = tiny.saved("qwen3", tmp_path / "dense", num_hidden_layers=1, **sizes)
    writer = Gptq(group_size=128, act_order=act_order)
    saved = quantized(dense, tmp_path / "quantized", lambda name: writer if "_proj" in name else None)
    assert_matches(loaded(saved, device="cuda"), saved.stock, (2, 1, 1))


def assert_both_devices_agree(saved, compose_layer, monkeypatch):
    monkeypatch.setattr(Qwen3Moe, "compose_layer", compose_layer)
    monkeypatch.setattr(ModelRunner, "_drop_layers_that_disagree", lambda *_: None)  # with the stock layer
    on_gpu, on_cpu = (loaded(saved, device=device, quantize="q8_0") for device in ("cuda", "cpu"))
    ids = tiny.ids(5)
    assert_close(in_pieces(on_gpu, ids, [4, 1]), in_pieces(on_cpu, ids, [4, 1]))


def _rotates_before_the_norm(build, layer, x, queries, keys):
    for heads in (queries, keys):
        build.program.rotate(heads, Pairing.HALVES, None)
    build.norm(layer.self_attn.q_norm, queries, queries)


def _rotates_twice(build, layer, x, queries, keys):
    build.norm(layer.self_attn.k_norm, keys, keys)
    for heads in (keys, queries, queries):
        build.program.rotate(heads, Pairing.NEIGHBOURS, None)


def _rotates_only_the_first_head(build, layer, x, queries, keys):
    whole = build.register("queries", queries.count * queries.width)
    build.program.rotate(whole.columns(0, queries.width), Pairing.HALVES, None)


def _changes_what_was_shuffled(build, layer, x, queries, keys):
    build.program.scale(x, 3.0)
    build.program.linears(x, [(layer.self_attn.q_proj, build.register("queries", queries.count * queries.width))])
    build.program.rotate(queries, Pairing.HALVES, None)


@pytest.mark.parametrize(
    "prepare", [_rotates_before_the_norm, _rotates_twice, _rotates_only_the_first_head, _changes_what_was_shuffled]
)
def test_steps_in_an_order_that_cannot_be_fused_give_what_the_cpu_does(qwen, prepare, monkeypatch):
    def compose_layer(build, layer):
        attention, x = layer.self_attn, build.norm(layer.input_layernorm)
        projected = build.linears(x, queries=attention.q_proj, keys=attention.k_proj, values=attention.v_proj)
        queries, keys, values = (each.heads(attention.head_dim) for each in projected)
        prepare(build, layer, x, queries, keys)
        attended = build.register("attended", projected[0].width)
        build.program.grouped_attention(
            (queries, keys, values), (build.layer, 0), 0.5, None, attended.heads(keys.width)
        )
        build.program.scale(attended, 2.0)
        if build.layer == 1:
            build.program.keep_output_rows(attended)
        [update] = build.linears(attended, attention_update=attention.o_proj)
        [routed] = Qwen3Moe.compose_mlp(build, layer.mlp, build.norm(layer.post_attention_layernorm))
        build.add(update, factor=3.0)
        build.add(routed, factor=0.5)

    assert_both_devices_agree(qwen, compose_layer, monkeypatch)


def test_a_packed_router_keeps_its_own_launch(tmp_path, monkeypatch):
    """The planner packs no router, so the keys' projection stands in. Each token takes all experts, so none can tie."""
    counts = dict.fromkeys(["num_local_experts", "num_experts", "num_experts_per_tok"], 16)
    config = tiny.config("qwen3_moe", num_hidden_layers=1, num_key_value_heads=1, **counts)

    def compose_layer(build, layer):
        moe = replace(Qwen3Moe.moe(layer.mlp), router=layer.self_attn.k_proj)
        build.add(build.attention(Qwen3Moe.attention(layer), build.norm(layer.input_layernorm)))
        build.add(*build.moe(moe, build.norm(layer.post_attention_layernorm)))

    assert_both_devices_agree(saved_in_bf16(config, tmp_path), compose_layer, monkeypatch)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q8_0", "IQ2_XXS", "INT4_G128", "FP8_G128"])
@pytest.mark.parametrize(
    ("heights", "columns", "experts"),
    [
        ([512], 2048, 0),  # Qwen3-30B's v_proj, if it has a type of its own
        ([4096, 512, 512], 2048, 0),
        ([2048], 4096, 0),
        ([768, 768], 2048, 8),
        ([2048], 768, 8),
        ([576], 7168, 0),  # DeepSeek-V3's kv_a_proj_with_mqa
        ([2048, 2048], 7168, 0),
    ],
)
def test_one_token_gives_each_multiprocessor_of_an_rtx_4090_a_program(
    gpu, monkeypatch, kind, heights, columns, experts
):
    grids = SimpleNamespace()
    monkeypatch.setattr(gpu, "multiprocessors", 128)
    monkeypatch.setattr(type(gpu), "launch", lambda _, kernel, grid, *__, **___: setattr(grids, kernel.__name__, grid))
    empty = torch.empty(max(1, experts), columns, dtype=torch.bfloat16, device=gpu.device)
    x, segments = Activations(empty[:1]), Segments(empty[:, 0], empty) if experts else None
    matrices = [
        Projection(GpuMatrix(Multiplier(gpu, kind, experts or 1, rows, columns), empty), None) for rows in heights
    ]
    if len(heights) == 2:
        multiply_gated(x, *matrices, SILU, Multiplier(gpu, kind, 1, columns, heights[0]).layout, segments)
    else:
        multiply(x, matrices, [empty.new_empty((len(empty), rows)) for rows in heights], segments)
    assert prod(grids.product_kernel) >= 128
