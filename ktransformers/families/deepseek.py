"""DeepSeek-V3."""

from ktransformers.families.base import Family
from ktransformers.weights import views
from ktransformers.weights.tensor import LazyTensor


class DeepseekV3(Family):
    model_type = "deepseek_v3"
    architecture = "deepseek2"
    names = Family.names | {
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
    }

    def read(self, block: str, name: str) -> LazyTensor:
        if name != "attn_kv_b.weight":
            return super().read(block, name)
        keys, values = f"{block}attn_k_b.weight", f"{block}attn_v_b.weight"
        if block + name in self.file.tensors:
            self.unused -= {keys, values}  # some files hold both layouts
            return self.stored(block + name)
        # Keys are [heads, rank, nope], ready to be absorbed into the query; values are [heads, v, rank].
        heads = views.Joined([views.transpose(self.stored(keys)), self.stored(values)], dim=1)
        return views.Reshaped(heads, (heads.rows, heads.columns))
