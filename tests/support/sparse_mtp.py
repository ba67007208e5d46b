"""MTP heads of the families with sparse attention, most of which transformers' `MtpLayer` cannot run.

The reference is a stock model of one layer, whose input is replaced. So the masks, the indexer and the collapse of the
streams are transformers' own, and llama.cpp checks what is wired here.
"""

import copy
import json
import re

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import CONFIG_MAPPING

from tests.support import families, mtp, tiny
from tests.support.family_cases import deepseek_v4, glm5_next_text

_FULL_INDEXER = {"indexer_types": ["full"], "mlp_layer_types": ["sparse"]}
_HEAD_LAYER = {
    "deepseek_v32": {"first_k_dense_replace": 0},
    "glm_moe_dsa": _FULL_INDEXER,
    "glm5_next_text": _FULL_INDEXER | {"layer_types": ["full_attention"]},
    "deepseek_v4": {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]},
    "qwen4_exp_text": {"layer_types": ["full_attention"], "ple_layer_ids": []},
}
CASES = list(_HEAD_LAYER)

# Patterns for the names in a state dict of that model and the parts before its layer, and the published names.
_TRAILING = {
    r"model\.layers\.0\.(?!\w+_hc\.)": "model.layers.{layers}.",
    r"model\.norm": "model.layers.{layers}.shared_head.norm",
    r"(enorm|hnorm|eh_proj)": r"model.layers.{layers}.\1",
}
_V4 = {r"layers\.0\.": "mtp.0.", r"(norm|hc_head|enorm|hnorm|e_proj|h_proj)": r"mtp.0.\1"}
_QWEN = {
    r"model\.(layers\.0|hyper_connection_mixer)": r"mtp.\1",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "e_proj": "mtp.fc_embedding",
    "h_proj": "mtp.fc_hidden",
}


class _PlainResidual(nn.Module):
    """In place of a hyper-connection, since GLM-5.3-Flash's head has one stream."""

    def forward(self, streams):
        ones = torch.ones(*streams.shape[:2], 1)
        return ones, ones[..., None], streams[:, :, 0]


class Published(mtp.Published):
    def __init__(self, case, model_type=None):
        """`model_type` is that of a relative, which takes the case's sizes."""
        configs = families.config(case), families.config(case, num_hidden_layers=1, **_HEAD_LAYER[case])
        if model_type:
            configs = (CONFIG_MAPPING[model_type](**each.to_dict() | {"model_type": model_type}) for each in configs)
        self.stock, self.carrier = map(tiny.stock, configs)
        self.is_v4, self.is_qwen = "v4" in case, "qwen" in case
        self.embedding, self.output = self.stock.model.embed_tokens.weight, self.stock.lm_head.weight
        self.config = {"mtp_num_hidden_layers" if self.is_qwen else "num_nextn_predict_layers": 1}
        self.parts, layer = self._parts_before_the_layer(), self.carrier.model.layers[0]
        if case == "glm5_next_text":
            layer.attn_hc = layer.ffn_hc = _PlainResidual()

        self.tensors = deepseek_v4.makers_tensors(self.stock.state_dict()) if self.is_v4 else {}  # the model's
        tensors, self.head = self.carrier.state_dict(), {}
        tensors = (deepseek_v4.makers_tensors(tensors) if self.is_v4 else tensors) | self.parts.state_dict()
        for pattern, published in (_V4 if self.is_v4 else _QWEN if self.is_qwen else _TRAILING).items():
            published = published.format(layers=self.stock.config.num_hidden_layers)
            for name in filter(re.compile(pattern).match, tensors):
                tensor, name = tensors[name], re.sub(pattern, published, name, count=1)
                is_split = tensor.ndim == 3 and not self.is_qwen
                self.head |= mtp.separate(name, tensor) if is_split else {name: tensor}

    def _parts_before_the_layer(self):
        config, layer = self.stock.config, self.carrier.model.layers[0]
        width, epsilon = config.hidden_size, config.rms_norm_eps
        hnorm = copy.deepcopy(layer.attn_hyper_connection.hc_norm if self.is_qwen else layer.input_layernorm)
        linears = {"e_proj": width, "h_proj": width} if self.is_v4 or self.is_qwen else {"eh_proj": 2 * width}
        parts = nn.ModuleDict({name: nn.Linear(inputs, width, bias=False) for name, inputs in linears.items()})
        parts.update({"enorm": type(hnorm)(width, eps=epsilon), "hnorm": hnorm})
        for tensor in parts.state_dict().values():
            tensor.add_(0.2 * torch.randn_like(tensor))
        return parts

    def save(self, folder):
        if not self.is_v4:
            return super().save(folder)
        self.save_tokenizer(folder)
        config = deepseek_v4.makers_config(self.stock.config) | self.config
        (folder / "config.json").write_text(json.dumps(config))
        tensors = self.tensors | self.head
        save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors")
        return folder

    def save_as_published(self, folder):
        """GLM-5.3-Flash comes inside its multimodal model."""
        if self.stock.config.model_type != "glm5_next_text":
            return self.save(folder)
        glm5_next_text.save_as_published(self.stock, folder)
        self.save_tokenizer(folder)
        config = json.loads((folder / "config.json").read_text())
        config["text_config"] |= self.config
        (folder / "config.json").write_text(json.dumps(config))
        head = {name.replace("model.", "model.language_model."): each.clone() for name, each in self.head.items()}
        save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
        return folder

    def hidden_states(self, tokens):
        return self._run(self.stock, input_ids=torch.tensor([tokens]))[0]

    @torch.no_grad()
    def run_head(self, tokens, hidden):
        parts, embeddings = self.parts, self.embedding[tokens[1:]][None]
        if "eh_proj" in parts:
            first = parts.eh_proj(torch.cat([parts.enorm(embeddings), parts.hnorm(hidden[None])], dim=-1))
        else:
            streams = hidden[None].unflatten(2, (-1, embeddings.shape[2]))
            normed = parts.hnorm(hidden[None]).view_as(streams) if self.is_qwen else parts.hnorm(streams)
            first = (parts.h_proj(normed) + parts.e_proj(parts.enorm(embeddings))[:, :, None]).flatten(2)

        def replace_input(layer, arguments):
            return first.unflatten(2, (-1, *arguments[0].shape[3:])), *arguments[1:]

        with self.carrier.model.layers[0].register_forward_pre_hook(replace_input):
            states, last = self._run(self.carrier, inputs_embeds=embeddings)
        return states, last @ self.output.T

    @torch.no_grad()
    def _run(self, model, **inputs):
        """The states that a head takes, and those that the output matrix takes."""
        seen = []
        with model.model.layers[-1].register_forward_hook(lambda layer, arguments, output: seen.append(output)):
            last = model.model(**inputs, use_cache=False).last_hidden_state[0]
        return seen[0][0].flatten(1) if self.is_v4 or self.is_qwen else last, last
