"""Scripts and custom operators that were written for KTransformers."""

import re

import gguf
import numpy as np
import pytest
import torch
import transformers
from ktransformers.models.modeling_qwen3_moe import Qwen3MoeForCausalLM, Qwen3MoeRMSNorm
from torch import nn

from ktransformers import KTransformersError, load_config
from ktransformers.operators.base_operator import BaseInjectedModule
from ktransformers.operators.linear import KLinearBase
from ktransformers.optimize.optimize import optimize_and_load_gguf
from ktransformers.util import custom_gguf
from ktransformers.util.custom_loader import GGUFLoader
from ktransformers.util.utils import InferenceState, prefill_and_generate
from tests.legacy.test_legacy_rules import FILES
from tests.optimize.test_rules import rule
from tests.support import families, tiny
from tests.support.specimens import specimen


class Recording(BaseInjectedModule):
    def __init__(self, key, gguf_loader, config, orig_module, **kwargs):
        super().__init__(key, gguf_loader, config, orig_module, **kwargs)
        self.kwargs = kwargs


class TutorialLinear(BaseInjectedModule, KLinearBase):
    """With the tutorial's quirks: the device is passed in the wrong place, and the second base gets no arguments."""

    def __init__(self, key, gguf_loader: GGUFLoader, config, orig_module=None, generate_device="cuda", **kwargs):
        super().__init__(key, gguf_loader, config, orig_module, generate_device, **kwargs)
        KLinearBase.__init__(self)
        self.w = None

    def load(self, w=None, device=None):
        w = self.load_weight(device=device or self.device)
        if isinstance(w, tuple):
            w, self.bias, self.has_bias = w[0], w[1].double(), True
        self.w = w.view(self.out_features, self.in_features).T

    def forward(self, x):
        return x @ self.w + (self.bias.to(self.dtype) if self.has_bias else 0)


class Backend(KLinearBase):
    def load(self):
        loaded = self.load_weight([self.key])
        self.weights = (loaded,) if isinstance(loaded, nn.Parameter) else loaded


class SwitchingLinear(BaseInjectedModule):
    """Holds a KLinearBase, as KTransformers' own linear operator does."""

    def __init__(self, key, gguf_loader, config, orig_module, generate_device="cuda", prefill_device="cuda", **kwargs):
        BaseInjectedModule.__init__(self, key, gguf_loader, config, orig_module, prefill_device, generate_device)
        self.backend = Backend(key, gguf_loader, config, orig_module, generate_device, **kwargs)
        self.mode = InferenceState.UNLOAD

    def load(self, mode=InferenceState.GENERATE):
        self.backend.load()
        self.weight, self.mode = self.backend.weights[0].T, mode

    def forward(self, x):
        return nn.functional.linear(x, *self.backend.weights)


class Norm(BaseInjectedModule, Qwen3MoeRMSNorm):
    forward = Qwen3MoeRMSNorm.forward


class Experts(BaseInjectedModule):
    """Reads the file's own bytes, by the names that KTransformers' experts use."""

    def load(self):
        loader, self.matrices = self.gguf_loader, {}
        for part in ("gate", "up", "down"):
            name = f"{self.key}.ffn_{part}_exps.weight"
            assert loader.has_tensor(name)
            data = loader.get_mmap_tensor(name)
            self.matrices[part] = [loader.load_expert_tensor(name, data, i, 0, "cpu") for i in range(self.num_experts)]

    def forward(self, x, chosen, weights):
        gate, up, down = (torch.stack(matrices)[chosen] for matrices in self.matrices.values())
        inner = self.act_fn(gate @ x[:, None, :, None]) * (up @ x[:, None, :, None])
        return ((down @ inner)[..., 0] * weights[..., None]).sum(1)


@pytest.fixture(scope="module")
def qwen2_file(tmp_path_factory):
    """Its attention has biases."""
    return families.contents(families.stock("qwen2_moe")).write(tmp_path_factory.mktemp("qwen2") / "model.gguf")


@pytest.fixture(scope="module")
def optimized(moe):
    """The way that their local_chat does it."""
    config = transformers.AutoConfig.from_pretrained(moe.folder)
    config._attn_implementation = "flash_attention_2"
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            model = Qwen3MoeForCausalLM(config)
        optimize_and_load_gguf(model, str(FILES / "qwen3_moe-serve.yaml"), str(moe.folder), config, "cpu")
    finally:
        torch.set_default_dtype(torch.float32)
    return model


@pytest.fixture
def generate(optimized, monkeypatch):
    def call(inputs, *args, settings=None, **kwargs):
        monkeypatch.setattr(optimized, "generation_config", transformers.GenerationConfig(**settings or {}))
        return prefill_and_generate(optimized, tiny.tokenizer(), inputs, *args, **kwargs)

    return call


def stock_tokens(moe, ids, count, **settings):
    output = moe.stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **settings)
    return output[0, ids.shape[1] :].tolist()


def test_the_vendored_modules_give_the_stock_classes():
    import ktransformers.models.modeling_deepseek as modeling
    from ktransformers.models.configuration_deepseek_v3 import DeepseekV3Config

    assert (modeling.DeepseekV2Model, DeepseekV3Config) == (transformers.DeepseekV2Model, transformers.DeepseekV3Config)
    assert issubclass(modeling.DeepseekV2ForCausalLM, transformers.DeepseekV2ForCausalLM)
    with pytest.raises(ImportError, match="AddAuxiliaryLoss"):
        from ktransformers.models.modeling_deepseek import AddAuxiliaryLoss  # noqa: F401


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_takes_the_config_of_a_makers_own_code(tmp_path):
    from ktransformers.models.modeling_deepseek_v3 import DeepseekV3ForCausalLM

    class MakersConfig(transformers.PreTrainedConfig):
        model_type = "kimi_k2"

        def __init__(self, rope_theta=1e4, rope_scaling=None, **kwargs):
            self.max_position_embeddings = kwargs.get("max_position_embeddings", 1)
            self.rope_theta, self.rope_scaling = rope_theta, rope_scaling
            super().__init__(**kwargs)

    saved = tiny.saved("deepseek_v3", tmp_path, num_hidden_layers=2, rope_parameters=dict(families.YARN))
    scaling = {name: value for name, value in families.YARN.items() if not name.startswith("rope_")} | {"type": "yarn"}
    sizes = {name: value for name, value in tiny.SIZES.items() if name in saved.stock.config.to_dict()}
    del sizes["head_dim"]
    config = MakersConfig(300.0, scaling, **sizes | {"num_hidden_layers": 2, "num_key_value_heads": 4})
    with torch.device("meta"):
        model = DeepseekV3ForCausalLM(config)
    optimize_and_load_gguf(model, FILES / "deepseek_v3.yaml", tmp_path, config, default_device="cpu")
    tiny.assert_same_logits(model, saved.stock)


def test_prefill_and_generate_prints_and_returns_the_stock_answer(moe, generate, capsys):
    chat = tiny.tokenizer().apply_chat_template([{"role": "user", "content": "Hi"}], return_tensors="pt")
    expected = stock_tokens(moe, chat.input_ids, 8)
    torch.set_default_dtype(torch.bfloat16)
    try:
        options = {"mode": "normal", "force_think": True, "chunk_size": 4, "use_flashinfer_mla": True, "num_heads": 4}
        assert generate(chat, 8, True, settings={"do_sample": False}, **options) == expected
    finally:
        torch.set_default_dtype(torch.float32)
    text, _, timings = capsys.readouterr().out.partition("\nprompt eval count:")
    assert text == f"<think>\n{tiny.tokenizer().decode(expected)}"
    assert re.findall(r"(\d+) token\(s\)", timings) == [str(chat.input_ids.shape[1]), "8"]
    assert len(re.findall(r"eval rate: +[\d.]+ tokens/s", timings)) == 2


def test_it_samples_unless_told_otherwise(moe, generate):
    torch.manual_seed(1)
    expected = stock_tokens(moe, tiny.ids(5), 8, do_sample=True)
    torch.manual_seed(1)
    assert generate(tiny.ids(5), 8) == expected != stock_tokens(moe, tiny.ids(5), 8)


def test_it_stops_at_a_stop_token_or_the_end_of_the_context(moe, generate, capsys):
    first = stock_tokens(moe, tiny.ids(5), 1)
    assert generate(tiny.ids(5), settings={"do_sample": False, "eos_token_id": first}) == first
    assert capsys.readouterr().out.startswith("\nprompt eval count:")
    assert len(generate(tiny.ids(509), settings={"suppress_tokens": [2]})) == 3


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        (tiny.ids(3), {"mode": "long_context"}, 'Use "normal"'),
        (tiny.ids(3), {"chunk_size": 0}, "chunk_size must be"),
        (tiny.ids(3, batch=2), {}, r"one prompt.*\[2, 3\]"),
        ("Hi", {}, "not a str"),
        (tiny.ids(0), {}, "one prompt"),
        (tiny.ids(512), {}, "the prompt has 512 tokens"),
    ],
)
def test_bad_arguments(generate, inputs, options, words):
    with pytest.raises(KTransformersError, match=words):
        generate(inputs, **options)


def test_custom_operators_give_the_stock_logits(qwen2_file, rules):
    text = rule("name: '[qo]_proj'", f"{__name__}.TutorialLinear", "generate_device: cuda, my_param: true")
    text += rule("class: torch.nn.Linear", f"{__name__}.SwitchingLinear")
    text += rule("class: ktransformers.models.modeling_qwen2_moe.Qwen2MoeRMSNorm", f"{__name__}.Norm")
    text += rule("name: 'experts$'", f"{__name__}.Experts", more="recursive: false")
    model = optimize_and_load_gguf(tiny.empty(load_config(qwen2_file)), rules(text), default_device="cpu")
    tiny.assert_same_logits(model, families.stock("qwen2_moe"))
    assert model.lm_head.mode is InferenceState.GENERATE
    assert model.gguf_loader is model.lm_head.gguf_loader


def test_the_loader_agrees_with_gguf_py(tmp_path):
    contents = families.contents(families.stock("mixtral"))
    name, kind = "blk.1.ffn_down_exps.weight", gguf.GGMLQuantizationType.Q8_0
    contents.tensors[name] = kind.name, gguf.quantize(contents.tensors[name].detach().numpy(), kind)
    path = contents.write(tmp_path / "model.gguf")
    loader = optimize_and_load_gguf(tiny.empty(load_config(path))).gguf_loader
    assert isinstance(loader, custom_gguf.GGUFLoader)

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert loader.tensor_info == {
        name: {"ggml_type": each.tensor_type, "shape": each.shape.tolist(), "offset": each.data_offset}
        for name, each in stored.items()
    }
    assert loader.tensor_file_map == dict.fromkeys(stored, str(path))
    assert loader.gguf_file_meta["general.architecture"] == "llama"
    assert loader.tensor_device_map["model.layers.0.self_attn"]["generate_device"] == "cpu"

    old = "model.layers.1.block_sparse_moe.experts.ffn_down_exps.weight"
    for asked, held in ((name, name), (old, name), ("model.layers.0.self_attn.q_proj.weight", "blk.0.attn_q.weight")):
        assert loader.get_mmap_tensor(asked).tobytes() == stored[held].data.tobytes()
        data, number = loader.get_undequanted_tensor_and_ggml_type(asked)
        assert (data.numpy().tobytes(), number) == (stored[held].data.tobytes(), stored[held].tensor_type)
    values = gguf.dequantize(stored[name].data, kind)
    assert np.array_equal(loader.load_gguf_tensor(old), values)
    assert np.array_equal(loader.load_expert_tensor(old, None, 5, 0), values[5])

    with pytest.raises(KTransformersError, match=r"Use model\.gguf_loader"):
        GGUFLoader(str(path))
    with pytest.raises(KTransformersError, match="no expert 8"):
        loader.load_expert_tensor(name, None, 8, 0)
    with pytest.raises(KTransformersError, match="as one tensor"):
        loader.get_mmap_tensor("model.layers.0.mlp.experts.gate_up_proj")
    with pytest.raises(KTransformersError, match=r"Did you mean 'lm_head\.weight'"):
        loader.get_ggml_type("lm_haed.weight")


def test_the_loader_reads_safetensors_too(moe, optimized):
    loader, weight = optimized.gguf_loader, moe.stock.lm_head.weight.detach()
    assert torch.equal(loader.load_tensor("lm_head.weight"), weight)
    assert loader.get_mmap_tensor("lm_head.weight").tobytes() == weight.numpy().tobytes()
    assert loader.get_ggml_type("lm_head.weight") == gguf.GGMLQuantizationType.F32


def test_an_fp8_weight_cannot_be_scaled_twice(tmp_path):
    made, name = specimen("qwen3_moe", "fp8", tmp_path), "model.layers.0.self_attn.q_proj.weight"
    loader = made.load().gguf_loader
    torch.testing.assert_close(loader.load_tensor(name), made.stock.get_parameter(name))
    with pytest.raises(KTransformersError, match="must not be applied again"):
        loader.load_tensor(f"{name}_scale_inv")
