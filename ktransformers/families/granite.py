"""IBM's Granite-MoE."""

from ktransformers.families.llama import Llama


class GraniteMoe(Llama):
    model_type = "granitemoe"
    architecture = "granitemoe"
    names = Llama.names | {
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps",
    }
