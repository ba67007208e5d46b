"""How llama.cpp's converter names and lays out a model's tensors, and the way back."""

import re
from typing import ClassVar

from transformers import PreTrainedConfig

from ktransformers.errors import KTransformersError
from ktransformers.weights import views
from ktransformers.weights.gguf_file import GGUFModel
from ktransformers.weights.tensor import LazyTensor

_STATE_NAME = re.compile(r"(?:model\.)?(?:layers\.(?P<layer>\d+)\.)?(?P<stem>.*?)(?P<suffix>\.weight|\.bias)?")


class MissingTensor(KTransformersError):
    pass


class Family:
    """Reads one GGUF model as the stock model of `config`. Subclasses override what differs."""

    model_type: ClassVar[str]  # transformers' name
    architecture: ClassVar[str]  # GGUF's name

    # The model's names, without the layer and ".weight" or ".bias", to GGUF's. A GGUF name with a dot is complete.
    names: ClassVar[dict[str, str]] = {
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "lm_head": "output",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
        "mlp.gate": "ffn_gate_inp",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
        "mlp.experts.down_proj": "ffn_down_exps",
        "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
        "mlp.shared_experts.up_proj": "ffn_up_shexp",
        "mlp.shared_experts.down_proj": "ffn_down_shexp",
    }

    def __init__(self, file: GGUFModel, config: PreTrainedConfig) -> None:
        self.file = file
        self.config = config
        self.unused = set(file.tensors) - {"rope_freqs.weight"}  # transformers computes those from the config

    def tensor(self, name: str) -> LazyTensor:
        """The tensor with this state-dict name, in the model's layout."""
        parts = _STATE_NAME.fullmatch(name)
        assert parts is not None
        if (stem := self.names.get(parts["stem"])) is None:
            raise MissingTensor(f"{self.architecture} files have no tensor for the model's {name}.")
        block = f"blk.{parts['layer']}." if parts["layer"] else ""
        try:
            return self.read(block, stem if "." in stem else stem + (parts["suffix"] or ".weight"))
        except MissingTensor as error:
            raise MissingTensor(f"{self.file} lacks the tensor {error}, which the model needs as {name}.") from None

    def read(self, block: str, name: str) -> LazyTensor:
        """Undoes what the converter did to the tensor `block + name`."""
        if name == "ffn_gate_up_exps.weight" and block + name not in self.file.tensors:
            return views.Joined([self.stored(f"{block}ffn_{half}_exps.weight") for half in ("gate", "up")], dim=1)
        return self.stored(block + name)

    def stored(self, name: str) -> LazyTensor:
        if name not in self.file.tensors:
            raise MissingTensor(name)
        self.unused.discard(name)
        return self.file.tensors[name]
