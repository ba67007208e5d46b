"""Latent attention against the stock modules."""

import copy
import weakref
from functools import partial

import gguf
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModel, DynamicCache, StaticCache

import ktransformers
from ktransformers import KTransformersError
from ktransformers.compat import CACHE_KEYWORD
from ktransformers.operators.attention import KDeepseekV2Attention, LatentAttention
from ktransformers.operators.linear import KTransformersLinear
from ktransformers.optimize.optimize import apply_plan, plan_model
from ktransformers.optimize.options import Options
from ktransformers.runtime.kv_cache import leases
from tests.optimize.test_loading import FIXTURES, fixture_model
from tests.optimize.test_rules import operators, rule
from tests.support import blocks, tiny
from tests.support.quantizers import BlockFp8, Gptq, quantized

ATTENTION = "ktransformers.operators.attention.KDeepseekV2Attention"
# All widths differ, and the rank is large enough for expanding to pay.
SIZES = {"num_hidden_layers": 2, "kv_lora_rank": 96, "qk_nope_head_dim": 32, "v_head_dim": 24}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
YARN |= {"mscale": 1.0, "mscale_all_dim": 0.7}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}

optimize_and_load_gguf = partial(
    ktransformers.optimize_and_load_gguf, fuse=False
)  # test_model_runner.py has the native tier


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny.saved("deepseek_v3", tmp_path_factory.mktemp("mla"), **SIZES)


@pytest.fixture(scope="module")
def model(saved):
    return optimize_and_load_gguf(saved.empty())


@pytest.fixture
def small_tiles(monkeypatch):
    """So that a short prompt crosses every kind of boundary."""
    for name, size in {"_TILE_QUERIES": 5, "_TILE_KEYS": 7, "_CPU_TILE_SCORES": 110}.items():
        monkeypatch.setattr(f"ktransformers.operators.attention.{name}", size)
    monkeypatch.setattr(leases, "_SPARE_TOKENS", 3)


@pytest.fixture(params=["absorbed", "expanded"])
def each_form(request, monkeypatch, small_tiles):
    monkeypatch.setattr(LatentAttention, "is_cheaper_absorbed", lambda *_: request.param == "absorbed")


@pytest.fixture
def forms_run(monkeypatch):
    names = []
    for name in ("absorbed", "expanded"):
        form = getattr(LatentAttention, name)
        monkeypatch.setattr(LatentAttention, name, lambda self, f=form: names.append(f.__name__) or f(self))
    return names


def new_cache(model):
    return {CACHE_KEYWORD: DynamicCache(config=model.config)}


@torch.no_grad()
def in_pieces(model, ids, sizes, cache=None):
    cache = cache or new_cache(model)
    return torch.cat([model(piece, **cache).logits for piece in ids.split(sizes, dim=1)], dim=1)


def padding(length, *counts):
    return (torch.arange(length) >= torch.tensor(counts)[:, None]).long()


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("deepseek_v2", {"q_lora_rank": None, "rope_parameters": YARN}),
        ("deepseek_v3", {"rope_parameters": YARN, "attention_bias": True}),
        ("glm4_moe_lite", {"rope_interleave": False}),
        pytest.param("deepseek_v2", {}, marks=pytest.mark.full),
        pytest.param("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}, marks=pytest.mark.full),
        pytest.param("axk1", {}, marks=pytest.mark.full),
        pytest.param("youtu", {}, marks=pytest.mark.full),
    ],
)
def test_logits_and_cache_are_the_stock_ones(model_type, overrides, tmp_path, each_form):
    saved = tiny.saved(model_type, tmp_path, **SIZES | copy.deepcopy(overrides))
    model, ids = optimize_and_load_gguf(saved.empty()), tiny.ids(30, batch=2)
    assert all(isinstance(layer.self_attn, KDeepseekV2Attention) for layer in model.model.layers)
    ours, stock = new_cache(model), new_cache(model)
    torch.testing.assert_close(
        in_pieces(model, ids, [13, 1, 1, 12, 1, 2], ours), in_pieces(saved.stock, ids, [30], stock), **CLOSE
    )
    torch.testing.assert_close(*([layer[:2] for layer in each[CACHE_KEYWORD]] for each in (ours, stock)), **CLOSE)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 2},
        {"cache_implementation": "static"},
        {"cache_implementation": "static", "prefill_chunk_size": 5},
        {"prefill_chunk_size": 5},
        {"use_cache": False},
    ],
    ids=str,
)
def test_modes_on_a_left_padded_batch(model, saved, options, each_form):
    def run(each):
        torch.manual_seed(1)
        mask = padding(12, 0, 9)
        return each.generate(tiny.ids(12, batch=2) * mask, attention_mask=mask, max_new_tokens=6, **options)

    assert torch.equal(run(model), run(saved.stock))


def test_modes_that_crop_the_cache(model, saved, small_tiles):
    ids = tiny.ids(8).repeat(1, 3)
    expected = saved.stock.generate(ids, max_new_tokens=12)
    assistant = tiny.stock(tiny.config("deepseek_v3", num_hidden_layers=1))
    for options in ({"prompt_lookup_num_tokens": 4}, {"assistant_model": assistant}):
        assert torch.equal(model.generate(ids, max_new_tokens=12, **options), expected)
    assert torch.equal(
        assistant.generate(ids, max_new_tokens=6, assistant_model=model), assistant.generate(ids, max_new_tokens=6)
    )


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda cache: copy_layers(copy.copy(cache))], ids=["deep", "flat"]
)
def test_a_cache_can_be_cropped_copied_and_given_to_a_stock_model(model, saved, duplicate):
    ids, other, cache = tiny.ids(20), tiny.ids(21)[:, :20], new_cache(model)
    other[:, :10] = ids[:, :10]
    with torch.inference_mode():
        in_pieces(model, ids[:, :14], [12, 1, 1], cache)
    cache[CACHE_KEYWORD].crop(-5)
    in_pieces(model, ids[:, 9:10], [1], cache)
    twin = {CACHE_KEYWORD: duplicate(cache[CACHE_KEYWORD])}
    for each, start in ((model, 10), (model, 12), (saved.stock, 14), (model, 16)):
        for tokens, branch in ((ids, cache), (other, twin)):
            logits = in_pieces(each, tokens[:, start : start + 2], [2], branch)
            torch.testing.assert_close(logits, tiny.logits(saved.stock, tokens)[:, start : start + 2], **CLOSE)


def copy_layers(cache):
    cache.layers = list(map(copy.copy, cache.layers))
    return cache


def test_writing_after_a_crop_spares_a_snapshot_and_without_one_copies_nothing(model):
    cache = {CACHE_KEYWORD: DynamicCache()}
    in_pieces(model, tiny.ids(12), [8, 4], cache)
    address = cache[CACHE_KEYWORD].layers[1].keys.data_ptr()
    cache[CACHE_KEYWORD].crop(-3)
    in_pieces(model, tiny.ids(3), [3], cache)
    snapshot = cache[CACHE_KEYWORD].layers[1].keys
    assert snapshot.data_ptr() == address

    expected = snapshot.clone()
    cache[CACHE_KEYWORD].crop(-5)
    in_pieces(model, tiny.ids(5), [5], cache)
    assert torch.equal(snapshot, expected)


def test_decoding_does_not_copy_the_cache(model):
    cache = {CACHE_KEYWORD: DynamicCache()}
    in_pieces(model, tiny.ids(9), [8, 1], cache)
    before = cache[CACHE_KEYWORD].layers[1].keys
    in_pieces(model, tiny.ids(5), 1, cache)
    after = cache[CACHE_KEYWORD].layers[1].keys
    assert (after.data_ptr(), after.shape[2]) == (before.data_ptr(), 14)


@pytest.mark.parametrize("kind", ["bool", "additive", "by head", "packed sequences", "holes"])
def test_other_masks(model, saved, kind, each_form):
    seen = (torch.rand(2, 1, 16, 16) < 0.5) | torch.eye(16, dtype=torch.bool)  # not causal
    inputs = {
        "bool": {"attention_mask": seen},
        "additive": {"attention_mask": torch.where(seen[:1], 0, torch.finfo(torch.float32).min)},
        "by head": {"attention_mask": torch.randn(2, 4, 16, 16)},
        "packed sequences": {"position_ids": torch.arange(16)[None] % 9, "use_cache": False},
        "holes": {"attention_mask": seen[:, 0, 0]},
    }[kind]
    torch.testing.assert_close(*(each(tiny.ids(16, 2), **inputs).logits for each in (model, saved.stock)), **CLOSE)


def test_a_model_that_is_not_causal(model, saved):
    ours, stock = (each(tiny.ids(), is_causal=False).logits for each in (model, saved.stock))
    torch.testing.assert_close(ours, stock, **CLOSE)


def test_eager_attention_and_its_weights(saved, forms_run):
    model, stock = optimize_and_load_gguf(saved.empty(attn_implementation="eager")), copy.deepcopy(saved.stock)
    stock.set_attn_implementation("eager")
    inputs = {"input_ids": tiny.ids(12, batch=2), "attention_mask": (mask := padding(12, 0, 5))}
    expected, actual = (each(**inputs, output_attentions=True) for each in (stock, model))
    assert (len(actual.attentions), forms_run) == (2, [])
    torch.testing.assert_close(actual.attentions, expected.attentions, **CLOSE)
    torch.testing.assert_close(model(**inputs).logits[mask == 1], expected.logits[mask == 1], **CLOSE)
    assert len(forms_run) == 2


def test_gradients_reach_the_inputs_through_the_cache(model, saved, each_form):
    embeddings = torch.randn(1, 14, 64, requires_grad=True)

    def gradient(each):
        cache = new_cache(each)
        loss = sum(each(inputs_embeds=piece, **cache).logits.sum() for piece in embeddings.split([11, 1, 2], dim=1))
        return torch.autograd.grad(loss, embeddings)

    torch.testing.assert_close(gradient(model), gradient(saved.stock), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["", "q_b_proj", "kv_a_layernorm", "kv_b_proj", "o_proj"])
def test_hooks_on_a_deep_copy(model, saved, name):
    def double(module, args, output):
        return (2 * output[0], None) if isinstance(output, tuple) else 2 * output

    twin, stock = copy.deepcopy(model), copy.deepcopy(saved.stock)
    for each in (twin, stock):
        each.model.layers[0].self_attn.get_submodule(name).register_forward_hook(double)
    torch.testing.assert_close(in_pieces(twin, tiny.ids(), [20, 1, 3]), tiny.logits(stock), **CLOSE)
    assert twin.model.layers[0].self_attn.kv_b_proj.weight is model.model.layers[0].self_attn.kv_b_proj.weight
    tiny.assert_same_logits(model, saved.stock)


def test_a_hook_can_compute_with_the_mask(model, saved):
    masks = []
    for each in map(copy.deepcopy, (model, saved.stock)):
        each.model.layers[0].register_forward_pre_hook(
            lambda _, args, kwargs: masks.append(kwargs["attention_mask"].float()), with_kwargs=True
        )
        each(tiny.ids(6, batch=2), attention_mask=padding(6, 0, 2))
    assert torch.equal(*masks)


def test_the_form_is_chosen_by_cost_unless_a_rule_forces_it(saved, rules, forms_run):
    for kwargs, expected in (("", "EAAE"), ("absorb_for_prefill: True", "AAAA")):
        model = optimize_and_load_gguf(saved.empty(), rules(rule("name: '0.self_attn$'", ATTENTION, kwargs)))
        forms_run.clear()
        logits = in_pieces(model, tiny.ids(300), [150, 1, 4, 145])
        assert "".join(name[0].upper() for name in forms_run) == expected
        torch.testing.assert_close(logits, tiny.logits(saved.stock, tiny.ids(300)), **CLOSE)


class Allocations(TorchDispatchMode):
    """The most bytes that torch's results have held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not (function.is_view or function._schema.is_mutable):
            for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage), None)
            self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_bytes(function, *args, **kwargs):
    with torch.no_grad(), Allocations() as allocations:
        function(*args, **kwargs)
    return allocations.peak


@pytest.mark.parametrize(
    ("kwargs", "implementation", "options"),
    [
        ("", "eager", {}),
        pytest.param("absorb_for_prefill: true", "sdpa", {}, marks=pytest.mark.full),
        pytest.param("", "sdpa", {"cache_implementation": "static"}, marks=pytest.mark.full),
    ],
)
def test_a_padded_prompt_needs_memory_in_proportion_to_its_length(tmp_path, rules, kwargs, implementation, options):
    widths = dict.fromkeys(["hidden_size", "intermediate_size", "q_lora_rank", "kv_lora_rank"], 8)
    widths |= dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_hidden_layers"], 1)
    widths |= dict.fromkeys(["head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 4)
    widths["max_position_embeddings"] = 8192
    empty = tiny.saved("deepseek_v3", tmp_path, **widths).empty(attn_implementation=implementation)
    model = optimize_and_load_gguf(empty, rules(rule("name: 'self_attn$'", ATTENTION, kwargs)))

    def peak(length):
        return peak_bytes(
            model.generate, tiny.ids(length), attention_mask=padding(length, 3), max_new_tokens=1, **options
        )

    assert peak(8192) < 2 * peak(4096)
    assert peak(8192) < 8192**2 / 2  # a mask alone would take a byte for each pair


@pytest.mark.parametrize(("tokens", "form"), [(1, "absorbed"), (128, "expanded")])
def test_a_long_cache_is_never_expanded_whole(model, forms_run, tokens, form, monkeypatch):
    monkeypatch.setattr(model.config, "max_position_embeddings", 16384)

    def peak(length):
        cache = StaticCache(model.config, length + tokens)
        for layer in range(2):
            cache.update(torch.randn(1, 1, length, 96), torch.randn(1, 1, length, 16), layer)
        return peak_bytes(model.model, tiny.ids(tokens), **{CACHE_KEYWORD: cache})

    expanded_bytes = 4096 * 4 * (32 + 24) * 4
    assert peak(8192) - peak(4096) < expanded_bytes / 10
    assert set(forms_run) == {form}


@pytest.mark.parametrize("attention_first", [True, False])
def test_the_projections_are_left_to_the_other_rules(saved, rules, attention_first):
    both = [rule("name: '1.self_attn$'", ATTENTION), rule("class: torch.nn.Linear")]
    model = optimize_and_load_gguf(saved.empty(), rules("".join(both if attention_first else reversed(both))))
    linears = {
        key.partition("1.self_attn.")[2] for key, op in operators(model).items() if type(op) is KTransformersLinear
    }
    assert linears == {"", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"}
    torch.testing.assert_close(in_pieces(model, tiny.ids(), [20, 1, 3]), tiny.logits(saved.stock), **CLOSE)


def test_a_users_operator_takes_kv_b_proj_from_the_attention(saved, rules):
    text = rule("name: 'self_attn$'", ATTENTION) + rule("name: kv_b", "tests.operators.test_custom_operators.Negated")
    stock = copy.deepcopy(saved.stock)
    for layer in stock.model.layers:
        layer.self_attn.kv_b_proj.weight.data.neg_()
    tiny.assert_same_logits(optimize_and_load_gguf(saved.empty(), rules(text)), stock)


def test_a_model_without_a_head(saved):
    with torch.device("meta"):
        model = AutoModel.from_config(saved.empty().config)
    optimize_and_load_gguf(model)
    for arguments in ((tiny.ids(8, 2),), (tiny.ids(8, 2), padding(8, 0, 3))):
        ours, stock = (each(*arguments).last_hidden_state for each in (model, saved.stock.model))
        torch.testing.assert_close(ours, stock, **CLOSE)


@pytest.mark.parametrize("model_type", ["mistral4", "qwen3_moe"])
def test_other_attention_is_refused_and_stays_stock_by_default(model_type, tmp_path, rules, no_reads):
    saved = tiny.saved(model_type, tmp_path, num_hidden_layers=1)
    with pytest.raises(KTransformersError, match=r"rule\.yaml:1: .*cannot replace model\.layers\.0\.self_attn, a "):
        optimize_and_load_gguf(saved.empty(), rules(rule("name: 'self_attn$'", ATTENTION)))
    assert plan_model(saved.empty(), None, None, Options()).placements["model.layers.0.self_attn"].operator is None


def quantized_fixture(layout, path):
    """The fixture with its MLA matrices quantized, and each layer's kv_b_proj as gguf-py reads those."""
    reader, writer = gguf.GGUFReader(FIXTURES / f"deepseek_v3.{layout}.gguf"), gguf.GGUFWriter(path, "deepseek2")
    for name, field in reader.fields.items():
        if name.startswith("deepseek2."):
            writer.add_key_value(name, field.contents(), field.types[0])
    kinds, values = {"attn_kv_b": "Q4_0", "attn_k_b": "Q8_0", "attn_v_b": "Q4_0"}, {}
    for tensor in reader.tensors:
        data, kind = tensor.data, tensor.tensor_type
        if new_kind := kinds.get(tensor.name.split(".")[-2]):
            data = gguf.quantize(gguf.dequantize(data, kind), kind := gguf.GGMLQuantizationType[new_kind])
            values[tensor.name] = torch.tensor(blocks.dequantize(data, new_kind))
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    if layout == "kv_b":
        return values["blk.1.attn_kv_b.weight"]
    return torch.cat([values["blk.1.attn_k_b.weight"].mT, values["blk.1.attn_v_b.weight"]], dim=1).flatten(0, 1)


@pytest.mark.parametrize(("layout", "types"), [("kv_b", ["Q4_0", "Q4_0"]), ("split_kv_b", ["Q8_0", "Q4_0"])])
def test_quantized_weights_stay_as_they_are_in_one_copy(layout, types, tmp_path, each_form):
    expected = quantized_fixture(layout, path := tmp_path / "model.gguf")
    model = fixture_model("deepseek_v3")
    plan = plan_model(model, None, path, Options())
    attention = apply_plan(model, plan, model.config).model.layers[1].self_attn
    placement, matrices = (
        plan.placements[f"{attention.key}.kv_b_proj"],
        [attention.packed_kv_b.keys, attention.packed_kv_b.values],
    )
    assert [tensor.type for tensor in placement.tensors] == [matrix.type.name for matrix in matrices] == types
    assert placement.bytes == sum(memoryview(matrix.native).nbytes for matrix in matrices) < expected.numel()
    assert torch.equal(attention.kv_b_proj.weight.clone(), expected)
    assert not list(attention.kv_b_proj.parameters())

    stock_attention = optimize_and_load_gguf(fixture_model("deepseek_v3"), "reference", path)
    logits = tiny.logits(stock_attention)
    assert tiny.relative_error(in_pieces(model, tiny.ids(), [20, 1, 3]), logits) < 0.03  # the fixtures' limit
    # An input that needs gradients is not rounded to int8, which leaves only the order of the sums.
    embeddings = model.get_input_embeddings()(tiny.ids()).requires_grad_()
    assert tiny.relative_error(model(inputs_embeds=embeddings).logits, logits) < 1e-4


@pytest.mark.parametrize("writer", [BlockFp8((16, 32)), Gptq(act_order=True)], ids=["fp8", "act-order"])
def test_quantized_safetensors_are_split_by_head(saved, writer, tmp_path, each_form):
    saved = quantized(saved, tmp_path / "model", lambda name: writer if "kv_b_proj" in name else None)
    model = optimize_and_load_gguf(saved.empty())
    assert model.model.layers[0].self_attn.packed_kv_b.keys.type.dtype is None
    for sizes in (24, 1):
        assert tiny.relative_error(in_pieces(model, tiny.ids(), sizes), tiny.logits(saved.stock)) < 0.03
