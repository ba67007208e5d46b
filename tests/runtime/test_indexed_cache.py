"""What users may do with a stock cache whose native layers have indexers and compressors, against the stock model."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache

from ktransformers import KTransformersError, compat, optimize_and_load_gguf
from ktransformers.compat import CACHE_KEYWORD
from ktransformers.runtime import cpu_program
from ktransformers.runtime.cpu_program import CpuProgram
from ktransformers.runtime.kv_cache.adapter import PagedLayer
from ktransformers.runtime.kv_cache.blocks import BlockPool
from tests.runtime.test_model_runner import assert_close
from tests.support import families, tiny

WITH_TAILS = ("deepseek_v4", "glm5_next_text", "qwen4_exp_text")
KINDS = [
    pytest.param(case, marks=() if case == "deepseek_v4" else pytest.mark.full)
    for case in (*WITH_TAILS, "deepseek_v32", "glm_moe_dsa", "minimax_m3_vl_text")
]
LENGTH = 150  # past V4's first entry of 128 tokens


@pytest.fixture(scope="module", params=KINDS)
def models(request, tmp_path_factory):
    stock = tiny.stock(families.config(request.param, max_position_embeddings=512))
    stock.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    model = optimize_and_load_gguf(tiny.empty(stock.config), None, folder, threads=1, speculation="off")
    with torch.no_grad():
        model(tiny.ids())
        assert len(model.base_model.forward.native_layers) == model.config.num_hidden_layers
        yield model, stock


def has_tails(model):
    return model.config.model_type in WITH_TAILS


def is_opaque(model):
    """Older versions of transformers keep something else in place of entries and tails."""
    return has_tails(model) and not compat.HAS_COMPRESSED_CACHE


def refuses_modules(model, is_padded):
    """Then the older layout cannot be made from ours."""
    kind = model.config.model_type
    return is_opaque(model) and (kind == "qwen4_exp_text" or (kind == "deepseek_v4" and is_padded))


class Batch:
    """Rows with left padding. Each must get what the stock model gives it alone, in one pass."""

    def __init__(self, stock, length=LENGTH, padding=(0, 5)):
        if stock.config.model_type == "minimax_m3_vl_text":  # whose modules count their blocks from the padding's start
            size = stock.config.index_block_size if compat.HAS_COMPRESSED_CACHE else 0  # older ones cannot pad at all
            padding = [each * size for each in padding]
        self.ids, self.padding = tiny.ids(length, batch=len(padding)), torch.tensor(padding)[:, None]
        self.cache, self.length = DynamicCache(config=stock.config), 0
        alone = (tiny.logits(stock, row[None, start:])[0] for row, start in zip(self.ids, padding, strict=True))
        self.expected = torch.stack([torch.nn.functional.pad(each, (0, 0, length - len(each), 0)) for each in alone])

    def feed(self, model, count, **options):
        start, self.length = self.length, self.length + count
        positions = torch.arange(self.length) - self.padding
        inputs = {"attention_mask": (positions >= 0).long(), "position_ids": positions[:, start:].clamp(min=0)}
        logits = model(self.ids[:, start : self.length], **inputs, **{CACHE_KEYWORD: self.cache}, **options).logits
        is_token = positions[:, start:] >= 0
        assert_close(logits[is_token], self.expected[:, start : self.length][is_token])

    def crop(self, count):
        self.cache.crop(-count)
        self.length -= count

    def select(self, rows):
        self.cache.reorder_cache(rows := torch.tensor(rows))
        self.ids, self.padding, self.expected = self.ids[rows], self.padding[rows], self.expected[rows]


@pytest.mark.parametrize("padding", [(0, 5), (0, 0)])
def test_native_calls_and_calls_of_the_modules_take_turns(models, padding):
    """With padding, the first piece is nothing else in one row. The others end inside entries."""
    model, stock = models
    batch = Batch(stock, padding=padding)
    stays_stock = is_opaque(model) and model.config.model_type == "glm5_next_text"
    for count, as_modules in zip([3, 14, 1, 1, 100, 11, 1, 19], [False, True] * 4, strict=True):
        if as_modules and refuses_modules(model, any(padding)):
            with pytest.raises(KTransformersError, match="modules cannot go on from there"):
                batch.feed(model, count, output_hidden_states=True)
            return
        batch.feed(model, count, output_hidden_states=as_modules)
        assert any(isinstance(layer, PagedLayer) for layer in batch.cache.layers) or as_modules or stays_stock


@pytest.mark.parametrize("cached", [64, 127, 128, 134])
def test_the_modules_go_on_from_many_entries_after_a_reordering(models, cached):
    model, stock = models
    batch = Batch(stock, padding=(0, 0) if refuses_modules(model, is_padded=True) else (0, 5))
    batch.feed(model, cached)
    batch.select([1, 0])
    for count in (1, 1, 14):
        batch.feed(model, count, output_hidden_states=not refuses_modules(model, is_padded=False))


def test_the_stock_model_goes_on_from_a_native_call(models):
    model, stock = models
    batch = Batch(stock, 40, [0])
    batch.feed(model, 21)
    if is_opaque(model) and model.config.model_type != "deepseek_v4":
        with pytest.raises(KTransformersError, match="modules cannot go on from there"):
            batch.feed(stock, 19)
    elif compat.HAS_COMPRESSED_CACHE or not hasattr(model.config, "kv_lora_rank"):  # older MLA caches expanded keys
        batch.feed(stock, 19)


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("hidden", [slice(0, 6), slice(10, 13)], ids=["more padding", "a gap"])
def test_a_mask_that_hides_cached_tokens_gives_the_stock_result(models, hidden, is_copied):
    def generate(model):
        cache = model(ids[:, :41], use_cache=True)[CACHE_KEYWORD]
        settings = {"max_new_tokens": 5, "eos_token_id": None, "do_sample": False, "output_logits": True}
        settings[CACHE_KEYWORD] = copy.deepcopy(cache) if is_copied else cache
        return torch.stack(model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **settings).logits)

    model, stock = models
    ids, mask = tiny.ids(50, batch=2), torch.ones(2, 50, dtype=torch.long)
    mask[1, hidden] = 0
    if refuses_modules(model, is_padded=False):
        with pytest.raises(KTransformersError, match="modules cannot go on from there"):
            generate(model)
    else:
        assert_close(generate(model), generate(stock))


@pytest.mark.parametrize("as_modules", [False, True])
def test_a_mask_that_shows_cached_padding_is_refused(models, as_modules):
    model, stock = models
    batch = Batch(stock, 40)
    if batch.padding.any():
        batch.feed(model, 30)
        with pytest.raises(KTransformersError, match="were padding when they were cached"):
            model(batch.ids[:, 30:], output_hidden_states=as_modules, **{CACHE_KEYWORD: batch.cache})
        batch.feed(model, 10)


def test_a_cache_that_the_modules_began_goes_on(models):
    model, stock = models
    batch = Batch(stock, padding=[0] if is_opaque(model) else [2, 0, 7])
    batch.feed(model, 131, output_hidden_states=True)
    for count in (1, 18):
        batch.feed(model, count)


def test_a_cache_grows_and_is_copied_and_reordered(models):
    model, stock = models
    batch = Batch(stock, 400)
    batch.feed(model, 30)
    for copied in (copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        copied.feed(model, 9)
    batch.feed(model, 1)
    batch.feed(model, 300)
    batch.select([1, 0] if is_opaque(model) else [1, 0, 1])  # older versions keep Qwen's positions beside the layers
    for count in (1, 68):
        batch.feed(model, count)


def test_a_cache_that_was_reset_serves_the_modules_again(models):
    model, stock = models
    batch = Batch(stock, 30, [0])
    batch.feed(model, 21)
    if compat.HAS_COMPRESSED_CACHE or model.config.model_type == "glm5_next_text":
        batch.cache.reset()  # older versions leave their own layers as long as they were
        batch.length = 0
        batch.feed(model, 21, output_hidden_states=True)
    batch.feed(model, 9)


@pytest.mark.parametrize("is_looked_at", [False, True])
def test_a_recording_cache_goes_back_over_the_ends_of_entries(models, is_looked_at):
    model, stock = models
    batch = Batch(stock)
    batch.feed(model, 120)
    if is_opaque(model):
        with pytest.raises((KTransformersError, RuntimeError), match=r"cannot be cropped|does not track past"):
            batch.crop(1)
        return
    batch.cache.activate_past_recording(**{"recurrent_states_to_keep": 12} if compat.HAS_COMPRESSED_CACHE else {})
    for counts, rejected in [([12], 7), ([1], 0), ([3, 1], 4), ([9], 1)]:
        for count in counts:
            batch.feed(model, count)
        if is_looked_at:
            batch.cache = copy.deepcopy(batch.cache)
        batch.crop(rejected)
    batch.feed(model, 5, output_hidden_states=True)
    batch.feed(model, 3)
    batch.crop(6)
    batch.feed(model, 14)


def test_tails_refuse_to_go_back_further_than_was_recorded(models):
    model, stock = models
    batch = Batch(stock, 30)
    batch.feed(model, 21)
    if has_tails(model):
        with pytest.raises((KTransformersError, RuntimeError), match="crop"):
            batch.cache.layers[-1 if model.config.model_type != "glm5_next_text" else 1].crop(-2)
    else:
        batch.crop(8)
        batch.feed(model, 17)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 5}], ids=["greedy", "beams", "prompt lookup"]
)
def test_generate_gives_the_stock_tokens_and_leaves_a_cache_that_goes_on(models, options):
    model, stock = models
    if options and is_opaque(model):  # the stock layers neither reorder nor crop all that they keep
        options = {"num_beams": 3}
    prompt = tiny.ids(40).repeat(1, 3)
    settings = {"max_new_tokens": 14, "eos_token_id": None, "do_sample": False, "return_dict_in_generate": True}
    ours = model.generate(prompt, **settings, **options)
    without_cache = {"num_beams": options.get("num_beams", 1), "use_cache": not options}
    assert torch.equal(ours.sequences, stock.generate(prompt, **settings, **without_cache).sequences)
    if "num_beams" not in options:
        as_modules = {"output_hidden_states": not refuses_modules(model, False), CACHE_KEYWORD: ours[CACHE_KEYWORD]}
        assert_close(model(ours.sequences[:, -1:], **as_modules).logits, tiny.logits(stock, ours.sequences)[:, -1:])


def test_a_failure_leaves_the_cache_as_it_was_or_refused(models, monkeypatch):
    def fail(*args):
        run(*args)
        raise KeyboardInterrupt

    (model, stock), run = models, CpuProgram.run
    batch = Batch(stock, 40)
    for cached in (0, 22):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(CpuProgram, "run", fail)
            batch.feed(model, 17)
        batch.length = cached
        if cached and has_tails(model):
            with pytest.raises(KTransformersError, match="half updated"):
                batch.feed(model, 1)
        else:
            batch.feed(model, 18 if cached else 22)


def test_a_cache_without_the_indexers_rows_is_refused(models):
    model, stock = models
    batch = Batch(stock, 30, [0])
    batch.feed(model, 21)
    for layer in batch.cache.layers:
        for name, empty in {"compressed_states": {}, "indexer_keys": None, "idx_keys": None}.items():
            if hasattr(layer, name):
                setattr(layer, name, empty)
    with pytest.raises(KTransformersError, match=r"but not their (indexer|compressor)'s rows"):
        batch.feed(model, 1)


def test_a_long_prompts_sliding_rows_take_turns(tmp_path, monkeypatch):
    def record(pool, cache_id, spec):
        add_cache(pool, cache_id, spec)
        rows.append(pool.num_blocks * pool.block_size if spec.window else 0)

    rows, add_cache = [], BlockPool.add_cache
    monkeypatch.setattr(cpu_program, "CHUNK_TOKENS", 100)
    saved = tiny.saved("gpt_oss", tmp_path, sliding_window=70, max_position_embeddings=4096)
    model, batch = optimize_and_load_gguf(saved.empty()), Batch(saved.stock, 1200, [0, 333])
    monkeypatch.setattr(BlockPool, "add_cache", record)
    with torch.no_grad():
        for count in (30, 900, 1, 269):
            batch.feed(model, count)
    assert max(rows) < 1000  # of both sequences
