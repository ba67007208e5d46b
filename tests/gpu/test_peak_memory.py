"""A GPU holds no more than the plan says, once the reserve is taken out that would swamp a small model."""

import gc
from dataclasses import replace

import pytest
import torch

from ktransformers.families import family_of
from ktransformers.optimize.optimize import apply_plan, plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan import vram
from ktransformers.runtime.forward_batch import BatchEntry, ForwardBatch
from ktransformers.runtime.gpu_resources import GRAPH_SIZES
from ktransformers.runtime.kv_cache.manager import KVCacheManager, StockLayers
from ktransformers.runtime.kv_cache.spec import MAX_DECODE_TOKENS, Capacity
from ktransformers.runtime.model_runner import ModelRunner
from tests.gpu.support import execution
from tests.gpu.support.models import saved_in_bf16
from tests.support import tiny
from tests.support.quantizers import Gptq, quantized
from tests.weights.test_quantized_models import experts_only

CHUNK, PROMPT = 1024, 3072
# The widths in their proportions: an eighth of Qwen3-30B-A3B's and Qwen3.5-35B's, a thirty-second of DeepSeek-V3's.
SHAPES = {
    "qwen3_moe": {"moe_intermediate_size": 96, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 64},
    "deepseek_v3": {"moe_intermediate_size": 64, "intermediate_size": 576, "q_lora_rank": 64, "qk_rope_head_dim": 64}
    | {"qk_nope_head_dim": 128, "v_head_dim": 128, "num_key_value_heads": 4, "n_group": 1, "head_dim": 64},
    "qwen3_5_moe_text": {"moe_intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    | {"head_dim": 256, "linear_key_head_dim": 64, "linear_value_head_dim": 128}
    | {"layer_types": ["linear_attention", "full_attention"]},
}
SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "num_experts_per_tok": 8, "max_position_embeddings": PROMPT}


@pytest.mark.full(but=["qwen3_moe-3-False", "qwen3_moe-3-True"])
@pytest.mark.parametrize(
    ("model_type", "gpu_experts", "act_order"),
    [
        ("qwen3_moe", 3, False),
        ("qwen3_moe", 3, True),
        ("qwen3_moe", 8, False),
        ("deepseek_v3", 3, False),
        ("qwen3_5_moe_text", 3, False),
    ],
)
def test_a_prompt_of_the_whole_context_stays_within_the_plan(
    gpu, model_type, gpu_experts, act_order, tmp_path, monkeypatch
):
    monkeypatch.setattr(vram, "_CHUNKS", (CHUNK,))
    saved = saved_in_bf16(tiny.config(model_type, **SIZES, **SHAPES[model_type]), tmp_path / "dense")
    if act_order:
        saved = quantized(saved, tmp_path / "gptq", experts_only(Gptq(group_size=32, act_order=True)))
    options = Options(device="cuda", quantize="q8_0", gpu_experts=gpu_experts, gpu_prefill_threshold=CHUNK // 2)
    model, plan = plan_pretrained(saved.folder, None, None, options)
    budget = plan.budgets[gpu.device]
    assert (budget.setup.chunk_tokens, budget.setup.cache_tokens) == (CHUNK, PROMPT)

    square = torch.ones(8, 8, device=gpu.device)
    square @ square  # cuBLAS takes its workspace, which is part of the reserve
    gc.collect()
    before = torch.cuda.memory_allocated(gpu.device)
    model = apply_plan(model, plan, model.config)
    with torch.inference_mode():
        model.base_model(tiny.ids(2).to(gpu.device))  # makes the checks that wait for the first call
        # The simulated kernels are far too slow for this prompt, and no allocation depends on their results.
        monkeypatch.setattr(execution, "execute", lambda *launch: None)
        torch.cuda.reset_peak_memory_stats(gpu.device)
        model.base_model(tiny.ids(PROMPT).to(gpu.device))
        gpu.synchronize()
    peak = torch.cuda.max_memory_allocated(gpu.device) - before
    assert 0.5 < peak / (budget.total - vram.RESERVE) <= 1


@pytest.mark.full
@pytest.mark.parametrize("vocabulary", [256, 32768], ids=["graphs", "logits"])
@torch.no_grad()
def test_the_plan_counts_the_graphs_and_the_logits_of_drafts(gpu, vocabulary, tmp_path, monkeypatch):
    monkeypatch.setattr(vram, "_CHUNKS", (MAX_DECODE_TOKENS,))  # so that a prompt's activations hide nothing
    config = tiny.config("qwen3_moe", vocab_size=vocabulary, **SIZES, **SHAPES["qwen3_moe"])
    folder, options = saved_in_bf16(config, tmp_path).folder, Options(device="cuda", gpu_experts=8, max_context=64)
    model, plan = plan_pretrained(folder, None, None, options)
    without = plan_pretrained(folder, None, None, replace(options, speculation="off"))[1]
    model = apply_plan(model, plan, model.config)
    runner = ModelRunner.for_engine(model, family_of(model.base_model))
    manager = KVCacheManager(runner.cache_specs(), Capacity(64), StockLayers(), runner.gpu_pools())
    manager.allocate(sequence := manager.new_sequence(), 0, MAX_DECODE_TOKENS)

    def step(tokens):
        runner.execute(ForwardBatch([BatchEntry(sequence, 0, tokens, is_decoding=True)], tiny.ids(tokens)[0] % 256))

    monkeypatch.setattr(execution, "execute", lambda *launch: None)
    monkeypatch.setattr("ktransformers.runtime.gpu.executor.require_close", lambda *_: None)
    step(1)  # takes cuBLAS's workspaces, which are part of the reserve
    gc.collect()
    before = torch.cuda.memory_allocated(gpu.device)
    torch.cuda.reset_peak_memory_stats(gpu.device)
    for tokens in GRAPH_SIZES:
        step(tokens)
    peak = torch.cuda.max_memory_allocated(gpu.device) - before
    assert without.budgets[gpu.device].working < vram.RESERVE + peak <= plan.budgets[gpu.device].working
