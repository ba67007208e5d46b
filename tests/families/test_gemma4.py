"""What is special to Gemma-4: wide heads, a scaled and tied embedding, capped logits, and the small variants."""

import copy

import pytest
import torch

from ktransformers import KTransformersError, load, load_config, optimize_and_load_gguf
from ktransformers.cli.main import main
from ktransformers.compat import CACHE_KEYWORD
from ktransformers.runtime.model_runner import ModelRunner
from tests.engine.test_models import check_overlapping_requests
from tests.families.test_families import fuse, loaded
from tests.families.test_makers_checkpoints import Folder
from tests.runtime.test_model_runner import assert_close, in_pieces
from tests.support import blocks, families, llama_cpp, tiny
from tests.support.quantizers import Nvfp4

FULL, SLIDING = "full_attention", "sliding_attention"
PER_LAYER_EMBEDDINGS = {"hidden_size_per_layer_input": 16}
SHARED_KV = {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL], "num_kv_shared_layers": 2}
E2B = PER_LAYER_EMBEDDINGS | SHARED_KV | {"attention_k_eq_v": False, "use_double_wide_mlp": True}


def stock_model(case="gemma4_text", **overrides):
    return tiny.stock(families.config(case, **overrides))


def written(stock, folder):
    return families.contents(stock).write(folder / "model.gguf")


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.full)], ids=str)
@pytest.mark.parametrize("isa", [blocks.ISAS[0], *(pytest.param(i, marks=pytest.mark.full) for i in blocks.ISAS[1:])])
def test_heads_of_the_real_widths(isa, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("KTRANSFORMERS_ISA", isa)
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512}
    stock = stock_model(**heads, sliding_window=70, rope_parameters=None)
    stored = copy.deepcopy(stock).to(dtype)
    stored.save_pretrained(tmp_path)
    stock.load_state_dict(stored.state_dict())
    model, ids = optimize_and_load_gguf(tiny.empty(stock.config), gguf_path=tmp_path, threads=2), tiny.ids(200)
    errors = tiny.relative_errors(in_pieces(model, ids, [150, *[1] * 10, 40]), tiny.logits(stock, ids))
    assert model.model.forward.native_layers == [0, 1, 2]
    assert max(errors.median(), errors[:, 150:160].median()) < (2e-3 if dtype == torch.bfloat16 else 1e-5)
    cache = model(ids, use_cache=True)[CACHE_KEYWORD]
    assert [layer.values.shape[1::2] for layer in cache.layers] == [(4, 256), (4, 256), (1, 512)]


@pytest.mark.parametrize("variant", [{}, pytest.param(E2B, marks=pytest.mark.full)], ids=["26B", "E2B"])
def test_the_embeddings_stay_packed_and_the_head_shares_one(variant, tmp_path):
    stock = stock_model(**variant)
    contents = families.contents(stock)
    for name in {"token_embd.weight", "per_layer_token_embd.weight"} & contents.tensors.keys():
        table, kind = contents.tensors[name], "Q8_0" if name == "token_embd.weight" else "F16"
        contents.tensors[name] = kind, (rows := blocks.random_rows(kind, *table.shape))
        table.copy_(torch.from_numpy(blocks.dequantize(rows, kind)))
    model = loaded(contents.write(tmp_path / "model.gguf"))
    assert model.model.embed_tokens.weight.matrix is model.lm_head.weight.matrix
    assert model.lm_head.weight.matrix.type.name == "Q8_0"
    assert not variant or model.model.embed_tokens_per_layer.weight.matrix.type.name == "F16"
    assert_close(*(each.model(tiny.ids()).last_hidden_state for each in (model, stock)))


def test_logits_are_capped_in_generate_and_in_the_engine(tmp_path):
    stock = stock_model(final_logit_softcapping=0.75)
    model = loaded(written(stock, tmp_path))
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (torch.cat(each.generate(tiny.ids(), **options).logits) for each in (model, stock))
    assert 0.7 < ours.abs().max() <= 0.75
    assert_close(ours, theirs)
    check_overlapping_requests(model, stock)


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        pytest.param(E2B, "later layers reuse", id="E2B"),
        pytest.param(SHARED_KV, "later layers reuse", id="shared", marks=pytest.mark.full),
        pytest.param(PER_LAYER_EMBEDDINGS, "an embedding for each layer", id="per-layer", marks=pytest.mark.full),
    ],
)
def test_the_small_variants_run_as_modules(variant, reason, tmp_path, capsys):
    stock = stock_model("gemma4_text-dense", **variant)
    model, ids = load(path := written(stock, tmp_path), threads=1)[0], tiny.ids(40)
    assert not isinstance(model.model.forward, ModelRunner)
    assert_close(in_pieces(model, ids, [20, 1, 1, 18]), tiny.logits(stock, ids))
    assert torch.equal(*(each.generate(ids, max_new_tokens=8, do_sample=False) for each in (model, stock)))
    check_overlapping_requests(model, stock)
    with pytest.raises(SystemExit):
        main(["plan", str(path)])
    assert reason in " ".join(capsys.readouterr().out.split())


@pytest.mark.full
@llama_cpp.needs_source
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_small_variant_from_llama_cpps_converter(is_fused, tmp_path):
    """The maker's checkpoints hold keys and values that no layer uses."""
    folder = Folder(stock_model("gemma4_text-dense", **E2B), tmp_path / "model")
    for name in ("k_proj", "v_proj", "k_norm"):
        for source in (1, 2):
            unused = torch.randn_like(folder.tensors[f"model.layers.{source}.self_attn.{name}.weight"])
            folder.tensors[f"model.layers.{source + 2}.self_attn.{name}.weight"] = unused
    tiny.tokenizer().save_pretrained(folder.save())
    folder.check()
    if is_fused:
        contents = families.contents(folder.stock)
        contents.tensors |= {
            f"blk.{layer}.attn_{kind}.weight": folder.tensors[f"model.layers.{layer}.self_attn.{kind}_proj.weight"]
            for layer in (3, 4)
            for kind in "kv"
        }
        fuse(contents, "attn_qkv.weight", [f"attn_{kind}.weight" for kind in "qkv"])
        contents.write(tmp_path / "model.gguf")
    else:
        llama_cpp.convert([folder.path])
    tiny.assert_same_logits(loaded(tmp_path / "model.gguf"), folder.stock)


def test_a_drafter_gets_the_keys_that_it_shares(tmp_path):
    stock = families.stock("gemma4_text")
    with torch.no_grad():
        ours, theirs = (
            each(tiny.ids(), return_shared_kv_states=True).shared_kv_states
            for each in (loaded(written(stock, tmp_path)), stock)
        )
    assert_close(dict(ours), dict(theirs))


def with_experts_apart(tensors):
    """As quantizers save them. They are views."""
    apart = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in tensors.keys() - apart.keys():
        stem, _, kind = name.rpartition(".")
        parts = ("down",) if kind == "down_proj" else ("gate", "up")
        for part, matrices in zip(parts, tensors[name].chunk(len(parts), dim=1), strict=True):
            apart |= {f"{stem}.{index}.{part}_proj.weight": matrix for index, matrix in enumerate(matrices)}
    return apart


@pytest.mark.full
@pytest.mark.parametrize("has_experts_apart", [False, True])
def test_the_published_checkpoint(has_experts_apart, tmp_path):
    folder = Folder(families.stock("gemma4_text"), tmp_path)
    del folder.config["per_layer_config"]
    folder.config |= {"head_dim": 16, "global_head_dim": 32, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
    folder.config |= {"use_bidirectional_attention": "vision"}
    folder.config = {"model_type": "gemma4", "text_config": folder.config, "audio_config": None, "vision_config": {}}
    folder.rename(r"^model\.", "model.language_model.")
    folder.add("model.vision_tower.std_bias", "model.embed_vision.embedding_projection.weight")
    if has_experts_apart:
        folder.tensors = {name: view.clone() for name, view in with_experts_apart(folder.tensors).items()}
    tiny.tokenizer().save_pretrained(folder.save())
    model = load(tmp_path, threads=1)[0]
    tiny.assert_same_logits(model, folder.stock)
    assert model.model.forward.native_layers == [0, 1, 2]
    if has_experts_apart:
        del folder.tensors["model.language_model.layers.1.experts.7.up_proj.weight"]
        with pytest.raises(KTransformersError, match=r"missing: .*layers\.1\.experts\.7\.up_proj"):
            load(folder.save())


@pytest.mark.full
@llama_cpp.needs_source
def test_nvfp4_experts(tmp_path):
    """llama.cpp's converter multiplies the router's scale for each expert into the expert's own."""
    folder, writer = Folder(stock_model(moe_intermediate_size=64), tmp_path / "model"), Nvfp4()
    folder.tensors = {name: tensor for name, tensor in folder.tensors.items() if ".experts." not in name}
    for name, view in with_experts_apart(folder.stock.state_dict()).items():
        if ".experts." in name:
            parts, values = writer(view)
            folder.tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
            view.copy_(values)
    folder.config["quantization_config"] = writer.config
    tiny.tokenizer().save_pretrained(folder.save())
    llama_cpp.convert([folder.path])
    for source in (folder.path, tmp_path / "model.gguf"):
        tiny.assert_same_logits(loaded(source, "reference"), folder.stock)
        model = loaded(source)
        assert tiny.relative_error(tiny.logits(model), tiny.logits(folder.stock)) < 0.03
        assert model.model.forward.native_layers == [0, 1, 2]


def test_scales_that_a_file_lacks_are_one(tmp_path):
    stock = stock_model()
    for layer in stock.model.layers:
        layer.layer_scalar.fill_(1)
        layer.router.per_expert_scale.data.fill_(1)
    contents = families.contents(stock)
    contents.tensors = {name: tensor for name, tensor in contents.tensors.items() if (tensor != 1).any()}
    tiny.assert_same_logits(loaded(contents.write(tmp_path / "model.gguf")), stock)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("attention.sliding_window_pattern", [True, False, True], "cannot express"),
        ("attention.head_count_kv", [2, 1, 1], "cannot express"),
        ("attention.head_count_kv", [3, 3, 1], "divisors of the 4 heads"),
        ("attention.shared_kv_layers", 1, "a layer of each type"),
        ("attention.value_length_swa", 8, "cannot express"),
        ("feed_forward_length", [96, 96, 192], "cannot express"),
        ("hidden_activation", "silu", "gelu_pytorch_tanh"),
        ("rope.dimension_count_swa", 8, "cannot express"),
        ("rope.scaling.factor", 8.0, "cannot express"),
        ("rope_freqs.weight", torch.full((16,), 2.0), "a run of ones"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_stock_model_cannot_follow_is_named(key, value, words, tmp_path):
    contents = families.contents(families.stock("gemma4_text"))
    (contents.tensors if key.endswith(".weight") else contents.keys)[key] = value
    with pytest.raises(KTransformersError, match=f"{key} .*{words}"):
        load_config(contents.write(tmp_path / "model.gguf"))
