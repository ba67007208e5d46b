"""What is special to LFM2: its convolutions, its router, and its maker's checkpoints."""

import pytest

from tests.families.test_families import fused_experts, fused_qkv, loaded, written
from tests.families.test_gguf_config import edited, refusal
from tests.families.test_makers_checkpoints import Folder, use_older_rope_keys
from tests.runtime.test_model_runner import assert_close, in_pieces
from tests.support import families, tiny

__all__ = ["edited"]


@pytest.mark.full
@pytest.mark.parametrize("layout", [fused_qkv, fused_experts])
def test_other_layouts(layout, tmp_path):
    tiny.assert_same_logits(loaded(written("lfm2_moe", layout, tmp_path)), families.stock("lfm2_moe"))


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "overrides", "keys"),
    [
        ("lfm2", {"conv_bias": True, "conv_L_cache": 2}, {}),
        ("lfm2", {"head_dim": 32}, {"attention.key_length": 32}),
        ("lfm2", {"layer_types": ["full_attention"] * 3}, {"attention.head_count_kv": 2}),
        ("lfm2_moe", {"use_expert_bias": False, "num_dense_layers": 0, "tie_word_embeddings": False}, {}),
        (
            "lfm2_moe",
            {"routed_scaling_factor": 1.7, "norm_topk_prob": False},
            {"expert_weights_scale": 1.7, "expert_weights_norm": False},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value),
)
def test_other_shapes_than_the_released_models(case, overrides, keys, tmp_path):
    stock, ids = tiny.stock(families.config(case, **overrides)), tiny.ids(80)
    contents = families.contents(stock)
    contents.keys |= keys
    model = loaded(contents.write(tmp_path / "model.gguf"))
    assert_close(in_pieces(model, ids, [1, 1, 69, 1, 8]), tiny.logits(stock, ids))
    assert model.base_model.forward.native_layers == [0, 1, 2]


@pytest.mark.usefixtures("no_reads")
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"attention.head_count_kv": [4, 2, 0]}, "[4, 2, 0], which the model in transformers cannot express"),
        ({"attention.head_count_kv": [0, 3, 0]}, "must be 0 or a divisor of the 4 heads"),
        ({"attention.head_count_kv": [0, 2]}, "at least 3 whole numbers"),
        ({"attention.sliding_window": 30}, "sliding_window is 30, which the model in transformers cannot express"),
        ({"attention.causal": False}, "causal is False, which the model in transformers cannot express"),
        ({"expert_gating_func": 1}, "expert_gating_func is 1, which the model in transformers cannot express"),
        ({"shortconv.l_cache": 3}, "shortconv.conv.weight gives the shape [64, 1, 4]"),
        ({"blk.2.exp_probs_b.bias": None}, "lacks the tensor blk.2.exp_probs_b.bias"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused(changes, words, edited):
    assert words in refusal(edited("lfm2_moe", changes))


def test_the_makers_moe_checkpoint(tmp_path):
    folder = Folder(families.stock("lfm2_moe"), tmp_path)
    use_older_rope_keys(folder.config)
    del folder.config["tie_word_embeddings"], folder.config["rope_scaling"]
    names = ["0.conv.conv.weight", "1.feed_forward.experts.0.w1.weight", "1.feed_forward.expert_bias"]
    assert {f"model.layers.{name}" for name in names} < set(folder.tensors)
    folder.check()


@pytest.mark.full
def test_the_makers_first_dense_checkpoints(tmp_path):
    folder = Folder(families.stock("lfm2"), tmp_path)
    config = folder.config
    use_older_rope_keys(config)
    del config["layer_types"]
    config |= {"full_attn_idxs": [1], "block_ff_dim": config.pop("intermediate_size")}
    config["tie_embedding"] = config.pop("tie_word_embeddings")
    folder.check()
