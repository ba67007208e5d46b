"""Qwen3.8-Flash-Next and Qwen4: the indexer, the n-gram embedding and its table on disk, and bad files."""

import copy
import json
import math
import os
import pickle
import subprocess
import sys
from dataclasses import replace

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

from ktransformers import KTransformersError, load, load_config, optimize_and_load_gguf
from ktransformers.convert.conversion import convert
from ktransformers.errors import KTransformersWarning
from ktransformers.operators.embedding import DiskWeight
from tests.families.test_families import fuse, fused_delta_net, loaded
from tests.runtime.test_model_runner import in_pieces
from tests.support import families, sparse, tiny
from tests.support.family_cases.qwen4_exp_text import NGRAMS, WITHOUT_NGRAMS

CASE, EOS, TABLE = "qwen4_exp_text", 7, "per_layer_token_embd.weight"
HASHES = "model.layers.1.ple.ple_embedding"
# Alone, twice in a row, and at either end.
IDS = tiny.ids(tiny.PAST_SPANS).index_fill(1, torch.tensor([0, 9, 20, 21, 33, 35, 69]), EOS)


def written(folder, change=lambda contents: None, stock=None):
    contents = families.contents(stock or families.stock(CASE))
    change(contents)
    return contents.write(folder / "model.gguf")


def from_folder(folder, **options):
    tiny.tokenizer().save_pretrained(folder)
    return load(folder, threads=1, **options)[0]


def table_of(model):
    return model.get_submodule(f"{HASHES}.ngram_embedding")


def assert_native_and_like(model, stock, piece=1024):
    torch.testing.assert_close(in_pieces(model, IDS, piece), tiny.logits(stock, IDS), atol=1e-4, rtol=1e-4)
    assert model.base_model.forward.native_layers == [0, 1, 2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return loaded(written(tmp_path_factory.mktemp("qwen4")))


@pytest.mark.parametrize("piece", [1, 3, 1024])
def test_past_the_budget_and_across_eos_tokens(piece, model):
    assert_native_and_like(model, families.stock(CASE), piece)


def test_shuffled_indexers_fail_the_comparison(model):
    errors = tiny.relative_errors(
        tiny.logits(model, IDS), tiny.logits(tiny.with_shuffled_indexers(families.stock(CASE)), IDS)
    )[0]
    assert errors[:11].max() < 1e-4  # two entries and an unfinished one fit the budget
    assert errors[11:].median() > 0.01


@pytest.mark.full
@pytest.mark.parametrize("options", [{}, {"fuse": False}], ids=["native", "modules"])
def test_left_padding(options, tmp_path):
    ids, mask = torch.cat([IDS[:, :30], IDS[:, 30:60], IDS[:, 40:]]), torch.ones(3, 30, dtype=torch.long)
    mask[1, :5] = mask[2, :29] = 0
    settings = {"max_new_tokens": 14, "min_new_tokens": 14, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (
        each.generate(ids, attention_mask=mask, do_sample=False, **settings).logits
        for each in (loaded(written(tmp_path), **options), families.stock(CASE))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def merged(contents):
    fused_delta_net(contents, None)
    for stem in ("hc_attn", "hc_ffn"):
        fuse(contents, f"{stem}_down_inject.weight", [f"{stem}_down.weight", f"{stem}_inject.weight"])


def a_row_for_each_streams_norm(contents):
    norms = (name for name in contents.tensors if "norm" in name and ("hc_" in name or "ple_" in name))
    contents.tensors |= {name: contents.tensors[name].view(4, -1) for name in norms}


def scaled_table(contents):
    contents.tensors |= {TABLE: contents.tensors[TABLE] * 8, "per_layer_token_embd.scale": torch.tensor([1 / 8])}


def another_token_ends_a_turn(contents):
    contents.keys["tokenizer.ggml.eos_token_id"] = int(IDS[0, 3])


@pytest.mark.full
@pytest.mark.parametrize("layout", [merged, a_row_for_each_streams_norm, scaled_table, another_token_ends_a_turn])
def test_other_layouts(layout, tmp_path):
    assert_native_and_like(loaded(written(tmp_path, layout)), families.stock(CASE))


@pytest.mark.full
def test_a_split_set_with_the_table_in_a_file_of_its_own(tmp_path):
    whole = families.contents(families.stock(CASE))
    split = {"split.count": 2, "split.tensors.count": len(whole.tensors)}
    table = {TABLE: whole.tensors.pop(TABLE)}
    first = replace(whole, keys=whole.keys | split | {"split.no": 0}).write(tmp_path / "model-00001-of-00002.gguf")
    replace(whole, keys=split | {"split.no": 1}, tensors=table).write(tmp_path / "model-00002-of-00002.gguf")
    assert_native_and_like(loaded(first), families.stock(CASE))


@pytest.mark.full
def test_the_hash_is_the_files_to_the_last_bit(tmp_path):
    stock = tiny.stock(families.config(CASE, seed=5))
    multipliers = stock.get_buffer(f"{HASHES}.layer_multipliers")
    assert not torch.equal(multipliers.double().long(), multipliers)
    assert_native_and_like(loaded(written(tmp_path, stock=stock)), stock)


@pytest.mark.full
def test_a_file_without_n_grams(tmp_path):
    stock = tiny.stock(families.config(CASE, ple_layer_ids=[]))
    assert_native_and_like(loaded(written(tmp_path, stock=stock)), stock)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("blk.2.indexer.k_proj.weight", None, r"lacks the tensor blk\.2\.indexer\.k_proj\.weight"),
        ("blk.2.indexer.q_norm.weight", None, r"lacks the tensor blk\.2\.indexer\.q_norm\.weight"),
        ("attention.indexer.top_k", None, "lacks the required metadata key qwen4exp.attention.indexer.top_k"),
        ("attention.compress_ratios", None, "lacks the required metadata key qwen4exp.attention.compress_ratios"),
        ("attention.compress_ratios", [0, 0, 0], "compress_ratios has only zeros, which would turn the indexer off"),
        ("attention.compress_ratios", [0, 0, 3], "must be the same divisor of the indexer's top_k of 8"),
        (TABLE, None, f"lacks the tensor {TABLE}, which is the model's n-gram table"),
        (TABLE, torch.ones(300, 32), "head_vocab_sizes is .* keep each head in the n-gram table's 300 rows"),
        ("ple.layers", None, "ple.layers is missing"),
        ("ple.layers", [2], "must be a list of one layer, which has a delta net"),
        ("ple.layers", [0, 1], "must be a list of one layer"),
        ("ple.eos_token_id", None, "ple.eos_token_id is missing"),
        ("ple.ngram_size", 1, "ple.ngram_size is 1, and must be at least 2"),
        ("ple.layer_multipliers", [3.0, 5.0, 7.0], "layer_multipliers is .* whole numbers"),
        ("ple.layer_multipliers", [3, 5], "layer_multipliers is .* at least 3 whole numbers"),
        ("ple.layer_multipliers", [3, 5, 2**62], "layer_multipliers is .* fit in 63 bits"),
        ("ple.head_vocab_sizes", [211, 0], "head_vocab_sizes is .* positive numbers"),
        ("ple.head_offsets", [0, 2**40], "head_offsets is .* below the n-gram table's 512 rows"),
    ],
)
def test_a_bad_file_is_named_before_loading(name, value, message, tmp_path, no_reads):
    def change(contents):
        holder = contents.tensors if name.endswith(".weight") else contents.keys
        del holder[name]
        holder |= {} if value is None else {name: value}

    with pytest.raises(KTransformersError, match=message):
        loaded(written(tmp_path, change))


@pytest.mark.full
def test_a_config_beside_the_file_gives_the_ratio_that_it_lacks(tmp_path):
    path = written(tmp_path, lambda contents: contents.keys.update({"attention.compress_ratios": [0, 0, 0]}))
    families.config(CASE).save_pretrained(tmp_path)
    assert_native_and_like(loaded(path), families.stock(CASE))


@pytest.mark.full
def test_the_mtp_block_gives_the_ratio_that_the_others_lack(tmp_path):
    keys = {"attention.compress_ratios": [0, 0, 0, 3], "block_count": 4, "nextn_predict_layers": 1}
    stock = families.stock(f"{CASE}-other-sizes")
    assert_native_and_like(loaded(written(tmp_path, lambda contents: contents.keys.update(keys), stock)), stock)


def test_the_released_model_gets_its_ratio_if_the_file_has_only_zeros(tmp_path):
    contents = sparse.NARROW["qwen4_exp"]()
    contents.keys["attention.compress_ratios"] = [0] * 4
    with pytest.warns(KTransformersWarning, match="has only zeros. .* taken as 4"):
        assert load_config(sparse.write_hollow(contents, tmp_path / "model.gguf")).indexer_compress_ratio == 4


def test_a_config_without_an_indexer_is_named(tmp_path):
    values = {key: value for key, value in families.config(CASE).to_dict().items() if "indexer" not in key}
    (tmp_path / "config.json").write_text(json.dumps(values))
    with pytest.raises(KTransformersError, match=r"lacks indexer_n_heads, .* the model's indexer cannot run"):
        load_config(tmp_path)


def as_published(folder, change=lambda tensors: None):
    """Inside the multimodal model, and with the table in shards."""
    stock = copy.deepcopy(families.stock(CASE))
    whole = tiny.multimodal("qwen4_exp", stock.config)
    whole.model.language_model, whole.lm_head = stock.model, stock.lm_head
    whole.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return stock


def in_fp8(folder):
    """Only the table. Returns a stock model with the same values."""
    scale = torch.tensor([2**-8]).bfloat16()

    def change(tensors):
        shards = [name for name in tensors if ".shard_" in name]
        assert len(shards) == 4
        tensors |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn) for name in shards}
        tensors[shards[0].partition("shard_")[0] + "weight_scale"] = scale

    weight = table_of(stock := as_published(folder, change)).weight.data
    weight.copy_((weight / scale).to(torch.float8_e4m3fn).float() * scale)
    return stock


@pytest.mark.parametrize("save", [as_published, in_fp8])
def test_the_makers_safetensors(save, tmp_path):
    stock, model = save(tmp_path), from_folder(tmp_path)
    assert isinstance(table_of(model).weight, DiskWeight)
    assert_native_and_like(model, stock)


@pytest.mark.full
@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("shard_1.weight", None, "without .*shard_1.weight, which is missing"),
        ("shard_3.weight", None, "or the table goes on after .*shard_2.weight"),
        ("index_qk_proj.weight", None, "lacks the tensor .*indexer.index_qk_proj.weight"),
        ("layer_multipliers", torch.Tensor.float, "layer_multipliers has the type F32, and should have I64"),
        ("ngram_heads_vocab_sizes", torch.zeros_like, "ngram_heads_vocab_sizes must be positive numbers"),
    ],
)
def test_bad_safetensors_are_named_before_loading(suffix, change, message, tmp_path, no_reads):
    def damage(tensors):
        tensor = tensors.pop(name := next(name for name in tensors if name.endswith(suffix)))
        tensors |= {name: change(tensor)} if change else {}

    as_published(tmp_path, damage)
    with pytest.raises(KTransformersError, match=message):
        from_folder(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("save", [as_published, in_fp8])
def test_convert_keeps_the_tables_values(save, tmp_path):
    expected = table_of(save(tmp_path / "source")).weight
    convert(str(tmp_path / "source"), str(tmp_path / "output"), "w8a16", 32, experts_only=False)
    table = table_of(from_folder(tmp_path / "output"))
    assert isinstance(table.weight, DiskWeight)
    assert torch.equal(table(torch.arange(len(expected))), expected)


OTHER_MODELS = {
    "qwen4_moe_text": WITHOUT_NGRAMS | NGRAMS | {"ple_layer_ids": [1, 2], "output_gate_type": None},
    "qwen4_text": WITHOUT_NGRAMS,
}


@pytest.mark.full
@pytest.mark.parametrize("model_type", OTHER_MODELS)
def test_qwen4_from_safetensors(model_type, tmp_path):
    if model_type not in CONFIG_MAPPING:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type.removesuffix("_text")}))
        with pytest.raises(KTransformersError, match=r"lacks\. Upgrade it"):
            load_config(tmp_path)
        return
    saved = tiny.saved(model_type, tmp_path, num_hidden_layers=3, eos_token_id=EOS, **OTHER_MODELS[model_type])
    assert_native_and_like(from_folder(tmp_path), saved.stock, piece=5)


@pytest.mark.full
def test_a_model_in_memory():
    stock = families.stock(CASE)
    assert_native_and_like(optimize_and_load_gguf(copy.deepcopy(stock), threads=1), stock)


def test_the_table_cannot_be_loaded_by_accident(model):
    with pytest.raises(KTransformersError, match="stays on disk"):
        table_of(model).weight.sum()
    with pytest.raises(KTransformersError, match="cannot be pickled"):
        pickle.dumps(table_of(model).weight.table)
    assert repr(table_of(model).weight) == "DiskWeight([512, 32])"


@pytest.mark.parametrize("options", [{}, {"fuse": False}], ids=["native", "modules"])
def test_a_file_that_is_truncated_later(options, tmp_path):
    model = loaded(path := written(tmp_path), **options)
    os.truncate(path, 100)
    with pytest.raises(KTransformersError, match=r"model\.gguf has been truncated since the model was loaded"):
        tiny.logits(model)


_MEASURE = """
import copy, resource, sys, torch, ktransformers
resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))  # so not even a mapping of the table would fit
for path in sys.argv[1:]:
    model, _ = ktransformers.load(path, threads=1)
    model.state_dict(), repr(model)
    for each in (model, copy.deepcopy(model)):
        each.generate(torch.randint(300, (1, 2000)), max_new_tokens=8)
        assert each.base_model.forward.native_layers == [0, 1, 2]
    print(model.get_memory_footprint(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
"""


def with_sparse_table(path, base):
    """Of the real width and type, and with the real number of heads."""
    sizes = {"heads_per_ngram": 8, "ple_embed_dim": 2560, "max_position_embeddings": 4096}
    contents = families.contents(tiny.stock(families.config(CASE, **sizes)))
    with torch.device("meta"):
        hashes = tiny.empty(families.config(CASE, ngram_vocab_size_base=base, **sizes)).get_submodule(HASHES)
    contents.keys |= {"ple.head_vocab_sizes": hashes.head_vocab_sizes, "ple.head_offsets": hashes.head_offsets}
    del contents.tensors[TABLE]
    writer, shape = contents.writer_with_keys(path), hashes.ngram_embedding.weight.shape
    for name, tensor in contents.tensors.items():
        writer.add_tensor_info(name, tensor.shape, tensor.numpy().dtype, tensor.nbytes)
    size = math.prod(gguf.quant_shape_to_byte_shape(shape, sparse.Q.IQ4_NL))
    writer.add_tensor_info(TABLE, shape, None, size, raw_dtype=sparse.Q.IQ4_NL)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in contents.tensors.values():
        writer.write_tensor_data(tensor.contiguous().numpy())
    writer.close()
    os.truncate(path, path.stat().st_size + size)
    return path


@pytest.mark.full
def test_a_table_of_the_real_size_takes_no_memory(tmp_path):
    paths = [with_sparse_table(tmp_path / f"{base}.gguf", base) for base in (200, 20_000_000)]
    assert paths[1].stat().st_size > 28.8e9
    result = subprocess.run([sys.executable, "-c", _MEASURE, *paths], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    (small_footprint, small_peak), (footprint, peak) = (map(int, line.split()) for line in result.stdout.splitlines())
    assert footprint == small_footprint
    assert peak - small_peak < 64 << 20
