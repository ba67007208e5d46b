"""The config that a GGUF's metadata gives, and the metadata that is refused."""

import math

import pytest
import torch

from ktransformers import KTransformersError, load_config, optimize_and_load_gguf
from ktransformers.errors import KTransformersWarning
from tests.support import families, tiny

pytestmark = pytest.mark.usefixtures("no_reads")


@pytest.fixture
def edited(tmp_path):
    """Writes a family's file with other keys or tensors. None removes one."""

    def write(case, changes):
        contents = families.contents(families.stock(case))
        for name, value in changes.items():
            entries = contents.tensors if name.endswith((".weight", ".bias", ".scale")) else contents.keys
            if value is None:
                del entries[name]
            else:
                entries[name] = value
        return contents.write(tmp_path / "model.gguf")

    return write


def refusal(path):
    with pytest.raises(KTransformersError) as error:
        optimize_and_load_gguf(tiny.empty(load_config(path)), gguf_path=path)
    assert "model.gguf" in str(error.value)
    return str(error.value)


EVERYWHERE = "block_count context_length embedding_length attention.head_count attention.layer_norm_rms_epsilon"
REQUIRED = {
    "llama": f"{EVERYWHERE} feed_forward_length",
    "mixtral": "expert_count expert_used_count",
    "granitemoe": "logit_scale",
    "gpt_oss": "attention.sliding_window expert_feed_forward_length",
    "qwen3_5_moe_text": "expert_feed_forward_length expert_shared_feed_forward_length",
    "qwen3_next": "ssm.conv_kernel ssm.state_size ssm.group_count ssm.time_step_rank ssm.inner_size",
    "deepseek_v3": "attention.q_lora_rank attention.kv_lora_rank attention.value_length_mla rope.dimension_count "
    "expert_feed_forward_length expert_shared_count expert_group_used_count feed_forward_length",
}


@pytest.mark.parametrize(("case", "key"), [(case, key) for case, keys in REQUIRED.items() for key in keys.split()])
def test_a_missing_key_is_named(case, key, edited):
    message = refusal(edited(case, {key: None}))
    assert "lacks the required metadata key" in message
    assert message.endswith(f".{key}.")


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("llama", {"block_count": "3"}, "llama.block_count is '3', and must be a whole number"),
        ("llama", {"block_count": 0}, "llama.block_count is 0"),
        ("llama", {"block_count": 4_000_000}, "no tensor of blk.3"),
        ("llama", {"block_count": 2}, "it has blk.2."),
        ("llama", {"embedding_length": 4_000_000_000}, "embedding_length is 4000000000"),
        ("llama", {"embedding_length": 128}, "token_embd.weight gives the shape [300, 64]"),
        ("llama", {"attention.head_count": -4}, "head_count is -4"),
        ("llama", {"attention.head_count": 4.0}, "head_count is 4.0"),
        ("llama", {"attention.head_count_kv": 3}, "a divisor of the 4 heads"),
        ("llama", {"attention.layer_norm_rms_epsilon": math.nan}, "epsilon is nan, and must be a positive number"),
        ("llama", {"rope.freq_base": math.inf}, "freq_base is inf"),
        ("llama", {"rope.freq_base": -1.0}, "freq_base is -1.0"),
        ("llama", {"rope.scaling.type": "longrope"}, "'longrope', and must be one of 'none', 'linear', 'yarn'"),
        ("llama", {"tokenizer.ggml.eos_token_id": "2"}, "eos_token_id is '2'"),
        ("llama", {"token_embd.weight": None}, "lacks the tensor token_embd.weight"),
        ("llama", {"blk.1.attn_q.bias": None}, "lacks the tensor blk.1.attn_q.bias"),
        ("llama-3", {"rope_freqs.weight": torch.ones(5)}, "rope_freqs.weight must hold 8 positive"),
        ("llama-3", {"rope_freqs.weight": torch.zeros(8)}, "rope_freqs.weight must hold 8 positive"),
        ("mixtral", {"expert_used_count": 9}, "expert_used_count is 9, and must be a whole number from 1 to 8"),
        ("mixtral", {"rope.freq_base": 1.0}, "freq_base is 1.0, and must be more than 1"),
        ("mimo_v2_flash", {"attention.sliding_window_pattern": 2}, "pattern is 2, and must be a list"),
        ("mimo_v2_flash", {"attention.head_count_kv": [6, 3, 6]}, "divisors of the 4 heads"),
        ("mimo_v2_flash", {"rope.freq_base_swa": 1.0}, "freq_base_swa is 1.0, and must be more than 1"),
        ("mimo_v2_flash", {"rope.dimension_count_swa": 16}, "dimension_count_swa is 16"),
        ("mimo_v2_flash", {"blk.0.attn_sinks.weight": None}, "lacks the tensor blk.0.attn_sinks.weight"),
        ("minimax_m2", {"rope.dimension_count": 34}, "at most the head's width of 32"),
        ("deepseek_v3", {"expert_group_count": 5}, "expert_group_count is 5"),
        ("deepseek_v3", {"expert_group_count": 6, "expert_group_used_count": 1}, "enough groups to choose 3"),
        ("deepseek_v3", {"expert_gating_func": 4}, "expert_gating_func is 4"),
        ("deepseek_v3", {"expert_weights_norm": "yes"}, "must be true or false"),
        ("deepseek_v3", {"nextn_predict_layers": 3}, "nextn_predict_layers is 3"),
        ("deepseek_v3", {"blk.1.attn_k_b.weight": torch.ones(64)}, "attn_k_b.weight gives the shape [64]"),
        ("gpt_oss", {"blk.1.ffn_down_exps.weight": torch.ones(64)}, "ffn_down_exps.weight gives the shape [64]"),
        ("qwen3_next", {"ssm.time_step_rank": 5}, "a multiple of the 2 key heads"),
        ("qwen3_next", {"attention.recurrent_layers": [True]}, "at least 3 whole numbers"),
        ("qwen3_5_text", {"blk.0.attn_gate.weight": torch.ones(200, 64)}, "gives the shape [200, 64]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_value_is_named(case, changes, words, edited):
    assert words in refusal(edited(case, changes))


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("deepseek_v2", "expert_weights_norm", True),
        ("deepseek_v3", "attention.temperature_scale", 0.5),
        ("gpt_oss", "rope.freq_base_swa", 7.0),
        ("granitemoe", "expert_shared_feed_forward_length", 64),
        ("llama", "attention.causal", False),
        ("llama", "attention.value_length", 16),
        ("llama", "feed_forward_length", [96, 96, 32]),
        ("mimo_v2_flash", "attention.head_count_kv", [4, 1, 4]),
        ("mimo_v2_flash", "attention.head_count_kv", [2, 1, 1]),
        ("mimo_v2_flash", "attention.head_count_kv", 4),
        ("minimax_m2", "expert_gating_func", 1),
        ("mixtral", "expert_weights_norm", False),
        ("qwen3", "rope.dimension_count", 16),
        ("qwen3", "rope.scaling.attn_factor", 1.5),
        ("qwen3_moe", "expert_group_count", 2),
        ("qwen3_moe", "expert_weights_scale", 2.5),
    ],
    ids=str,
)
def test_what_the_stock_model_cannot_express_is_refused(case, key, value, edited):
    assert f".{key} is {value}, which the model in transformers cannot express" in refusal(edited(case, {key: value}))


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("qwen2", {"output.bias": torch.ones(300)}, "holds output.bias, for which the model has no place"),
        ("qwen3", {"blk.0.ffn_up.scale": torch.ones(1)}, "holds blk.0.ffn_up.scale"),
        ("deepseek_v3", {"expert_gating_func": 1, "expert_weights_norm": False}, "holds blk.1.exp_probs_b.bias"),
        ("mimo_v2_flash", {"blk.1.attn_sinks.weight": torch.ones(4)}, "holds blk.1.attn_sinks.weight"),
        ("llama", {"prism.hadamard.version": 1}, "Hadamard-rotated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_part_of_a_model_is_dropped(case, changes, words, edited):
    assert words in refusal(edited(case, changes))


def test_an_unknown_architecture(tmp_path):
    contents = families.contents(families.stock("qwen3"))
    contents.architecture = "gemma3"
    message = refusal(contents.write(tmp_path / "model.gguf"))
    assert "unknown architecture 'gemma3'" in message
    assert "qwen3moe" in message


def test_optional_keys_take_llama_cpps_defaults(edited):
    absent = ["rope.freq_base", "rope.scaling.original_context_length", "expert_weights_scale", "expert_weights_norm"]
    absent += ["rope.scaling.yarn_beta_fast", "expert_group_count", "leading_dense_block_count"]
    absent += ["attention.head_count_kv", "attention.key_length", "attention.value_length", "rope.dimension_count"]
    config = load_config(edited("glm4_moe", dict.fromkeys(absent)))
    assert (config.routed_scaling_factor, config.norm_topk_prob, config.first_k_dense_replace) == (1.0, False, 0)
    assert (config.n_group, config.topk_group, config.num_key_value_heads, config.head_dim) == (1, 1, 4, 16)
    rope = {"rope_theta": 10000.0, "original_max_position_embeddings": 256, "beta_fast": 32, "partial_rotary_factor": 1}
    assert rope.items() <= config.rope_parameters.items()

    for case, normed in {"qwen2_moe": False, "olmoe": False, "qwen3_moe": True, "qwen3_next": True}.items():
        assert load_config(edited(case, {"expert_weights_norm": None})).norm_topk_prob is normed
    assert load_config(edited("qwen2_moe", {"expert_feed_forward_length": None})).moe_intermediate_size == 96 // 3
    granite = load_config(edited("granitemoe", dict.fromkeys(["embedding_scale", "residual_scale"])))
    assert (granite.embedding_multiplier, granite.residual_multiplier) == (1.0, 1.0)
    assert load_config(edited("llama", {"rope.scaling.type": "none"})).rope_parameters["rope_type"] == "default"


def test_gpt_oss_as_it_was_first_published(edited):
    config = load_config(
        edited("gpt_oss", {"attention.sliding_window_pattern": None, "rope.scaling.yarn_truncate": None})
    )
    assert config.layer_types == ["sliding_attention", "full_attention", "sliding_attention"]
    assert config.rope_parameters["truncate"] is False


def test_llama_3_gets_its_own_rope_parameters_back(edited):
    assert load_config(edited("llama-3", {})).rope_parameters == families.stock("llama-3").config.rope_parameters


# Ramps over several, one or none of the frequencies, and ramps that reach past the fastest.
@pytest.mark.parametrize(("original", "high"), [(32, 4.0), (64, 1.5), (100, 1.01), (128, 32.0), (255, 9.0)])
def test_other_ramps_of_llama_3s_formula_are_found(original, high, tmp_path):
    rope = families.CASES["llama-other-divisors"]["rope_parameters"]
    rope = rope | {"original_max_position_embeddings": original, "high_freq_factor": high}
    stock = tiny.stock(families.config("llama", rope_parameters=rope))
    config = load_config(families.contents(stock).write(tmp_path / "model.gguf"))
    assert config.rope_parameters["rope_type"] == "llama3"  # whose tables, unlike LongRoPE's, are known to be fixed
    frequencies = type(stock.model.rotary_emb)(config).inv_freq
    torch.testing.assert_close(frequencies, stock.model.rotary_emb.inv_freq, rtol=1e-5, atol=0)


def test_any_other_divisors_are_followed(edited):
    divisors = torch.tensor([1, 3, 2, 5, 1, 1, 9, 2.0])
    config = load_config(edited("llama-3", {"rope_freqs.weight": divisors}))
    frequencies = type(families.stock("llama-3").model.rotary_emb)(config).inv_freq
    torch.testing.assert_close(frequencies, 5e4 ** -(torch.arange(8) / 8) / divisors)


def test_a_multiplier_that_cancels_yarns_magnitude(edited):
    config = load_config(edited("qwen3_moe", {"rope.scaling.yarn_attn_factor": 0.8782488562869419}))
    assert config.rope_parameters["attention_factor"] == 1.0


def test_harmless_oddities(edited):
    oddities = {"tokenizer.ggml.padding_token_id": 2**32 - 1, "attention.head_count": [4, 4, 4], "expert_count": 0}
    config = load_config(edited("llama", oddities | {"vocab_size": 32000, "a_later_key": 1}))
    assert (config.pad_token_id, config.num_attention_heads, config.vocab_size) == (None, 4, tiny.VOCABULARY)


def test_a_passed_config_needs_no_metadata(edited, monkeypatch):
    monkeypatch.undo()  # weights are read here
    path = edited("qwen3", dict.fromkeys(EVERYWHERE.split()))
    stock = families.stock("qwen3")
    tiny.assert_same_logits(optimize_and_load_gguf(tiny.empty(stock.config), gguf_path=path, threads=1), stock)


def without_groups(experts, chosen):
    return {"expert_count": experts, "expert_used_count": chosen, "expert_group_count": None}


@pytest.mark.parametrize(("case", "experts", "groups"), [("deepseek_v3", (256, 8), 4), ("deepseek_v2", (160, 6), 3)])
def test_older_deepseek_files_get_their_true_groups(case, experts, groups, edited):
    with pytest.warns(KTransformersWarning, match=f"8 groups, of which the top {groups}"):
        config = load_config(edited(case, without_groups(*experts)))
    assert (config.n_group, config.topk_group) == (8, groups)
    assert getattr(config, "topk_method", None) == {"deepseek_v2": "group_limited_greedy"}.get(case)


def test_other_models_get_no_groups(edited):
    assert load_config(edited("deepseek_v3", without_groups(384, 8))).n_group == 1  # Kimi-K2
    assert load_config(edited("deepseek_v2", without_groups(64, 6))).topk_method == "greedy"  # V2-Lite
    assert load_config(edited("deepseek_v3", without_groups(256, 8) | {"expert_group_count": 1})).n_group == 1
