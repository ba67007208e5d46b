"""The text model of the dense Qwen3-VL."""

from tests.support.family_cases import qwen3_vl_moe_text as moe

CASES = {
    "qwen3_vl_text": {"head_dim": 32, "rms_norm_eps": 0.02, "rope_parameters": moe.ROPE, "tie_word_embeddings": True}
}

contents = moe.contents
save_as_published = moe.save_as_published
