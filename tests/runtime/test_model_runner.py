"""Native layers, against stock transformers, and what makes them hand back to the modules."""

import copy
import json
import os
import signal
import threading

import pytest
import torch
from transformers import DynamicCache

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.cli.main import main
from ktransformers.compat import CACHE_KEYWORD
from ktransformers.engine.scheduler import Scheduler
from ktransformers.errors import KTransformersWarning
from ktransformers.families.layers import Moe
from ktransformers.families.qwen import Qwen3Moe
from ktransformers.runtime import cpu_program
from ktransformers.runtime.experts.backend import RouterConfig
from ktransformers.runtime.kv_cache import adapter
from tests.support import blocks, families, tiny
from tests.support.engine import ask, assert_as_stock, prompt

EXTRA = {
    "olmoe-clipped": ("olmoe", {"clip_qkv": 0.8}),
    "mixtral-window": ("mixtral", {"sliding_window": 7}),
    "qwen3_moe-window": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 70}),
    "qwen2_moe-window": ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2}),
    "deepseek_v2-groups": ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}),
    "deepseek_v3-halves": ("deepseek_v3", {"rope_interleave": False, "attention_bias": True, "kv_lora_rank": 40}),
    "llama-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}),
    "mimo_v2_flash-wide": (
        "mimo_v2_flash",
        {"head_dim": 192, "v_head_dim": 128, "sliding_window": 129, "rope_parameters": None},
    ),
    "llama-narrow": ("llama", {"head_dim": 24, "num_key_value_heads": 1}),
}
CASES = {name: (name, {}) for name in families.CASES if name != "deepseek_v2-lite"} | EXTRA
CASES["deepseek_v2-lite"] = ("deepseek_v2-lite", {"num_hidden_layers": 3})


def pair(case, folder, dtype=torch.float32, rules=None, **options):
    """Ours and the stock model, with weights that `dtype` holds exactly."""
    name, overrides = CASES[case]
    stock = tiny.stock(families.config(name, **overrides))
    for parameter in stock.parameters():
        parameter.data = parameter.data.to(dtype).float()
    copy.deepcopy(stock).to(dtype).save_pretrained(folder)
    return optimize_and_load_gguf(tiny.empty(stock.config), rules, folder, threads=1, **options), stock


@pytest.fixture
def qwen(tmp_path, native_runs):
    models = pair("qwen3_moe", tmp_path)
    native_runs.clear()
    return models


@torch.no_grad()
def in_pieces(model, ids, sizes):
    cache = {CACHE_KEYWORD: DynamicCache(config=model.config)}
    return torch.cat([model(piece, use_cache=True, **cache).logits for piece in ids.split(sizes, dim=1)], dim=1)


def assert_close(ours, stock):
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)


@pytest.mark.full(but=[case for case in CASES if not case.endswith(("-other-sizes", "-shared"))])
@pytest.mark.parametrize("case", CASES)
def test_every_family_matches_stock_on_prompts_and_single_tokens(case, tmp_path, native_runs):
    model, stock = pair(case, tmp_path)
    native_runs.clear()
    ids, sizes = tiny.ids(230, batch=2), [70, 1, 1, 5, 150, 1, 2]
    # The stock delta rule's chunked form is 1.2e-4 from its own recurrence, which is the nearer to fp64.
    has_delta_rule = hasattr(stock.config, "linear_conv_kernel_dim")
    assert_close(in_pieces(model, ids, sizes), in_pieces(stock, ids, 1 if has_delta_rule else sizes))
    assert native_runs == [list(range(stock.config.num_hidden_layers))] * len(sizes)


@pytest.mark.parametrize("isa", blocks.ISAS)
@pytest.mark.parametrize("case", ["gpt_oss", "deepseek_v3", "llama-narrow", "mimo_v2_flash-wide"])
def test_a_16_bit_checkpoint_gets_a_16_bit_cache(case, isa, tmp_path, monkeypatch):
    monkeypatch.setenv("KTRANSFORMERS_ISA", isa)
    model, stock = pair(case, tmp_path, torch.bfloat16)
    ids = tiny.ids(200)
    assert tiny.relative_error(in_pieces(model, ids, [190, *[1] * 10]), tiny.logits(stock, ids)) < 2e-3
    ours, theirs = (each(ids, use_cache=True)[CACHE_KEYWORD].layers[0] for each in (model, stock))
    assert ours.keys.dtype == ours.values.dtype == torch.float16
    for mine, expected in ((ours.keys, theirs.keys), (ours.values, theirs.values)):
        torch.testing.assert_close(mine.float(), expected, atol=1e-4, rtol=2**-10)


@pytest.mark.parametrize("case", ["gpt_oss", "deepseek_v3", "qwen3_next", "mixtral-window"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 4},
        {"use_cache": False},
        {"prefill_chunk_size": 5},
        {"pad": 1},
    ],
    ids=str,
)
def test_modes_of_generate(case, options, tmp_path, native_runs):
    model, stock = pair(case, tmp_path)
    native_runs.clear()
    ids = tiny.ids(8).repeat(1, 3)
    if "pad" in options:
        ids = tiny.ids(10, batch=3)
        options = {"attention_mask": (torch.arange(10) >= torch.tensor([[0], [4], [9]])).long()}
    options = {"min_new_tokens": 12, "max_new_tokens": 12, **options}
    # Older versions of transformers mark Qwen3-Next as stateful, and do not speculate with it.
    if case == "qwen3_next" and "prompt_lookup_num_tokens" in options and getattr(stock, "_is_stateful", False):
        for each in (stock, model):
            with pytest.raises(ValueError, match="assisted generation is not supported with stateful models"):
                each.generate(ids, **options)
        return
    assert torch.equal(model.generate(ids, **options), stock.generate(ids, **options))
    assert native_runs


@pytest.mark.parametrize("case", ["gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("wanted", [0, 1, 9, 99])
def test_chunks_inside_a_call_and_outputs_that_nobody_wants(case, wanted, tmp_path, monkeypatch):
    ids, (model, stock) = tiny.ids(30, batch=3), pair(case, tmp_path)
    whole = model(ids).logits
    monkeypatch.setattr(cpu_program, "CHUNK_TOKENS", 7)
    logits = model(ids, logits_to_keep=wanted).logits
    assert_close(logits, stock(ids, logits_to_keep=wanted).logits)
    assert torch.equal(logits, whole[:, -wanted:])


@pytest.mark.parametrize("case", ["gpt_oss", "deepseek_v3"])
def test_the_cache_outgrows_its_buffer(case, tmp_path):
    model, stock = pair(case, tmp_path)
    for each in (model, stock):
        each.config.max_position_embeddings = 2000
    ids = tiny.ids(1500)
    assert_close(in_pieces(model, ids, [100, 150, 5, 1, 1, 700, 1, 1, 541]), tiny.logits(stock, ids))


@pytest.mark.parametrize("case", ["gpt_oss", "deepseek_v3"])
@torch.no_grad()
def test_both_tiers_the_stock_model_and_copies_share_a_cache(case, tmp_path):
    model, stock = pair(case, tmp_path)
    ids, cache = tiny.ids(40), DynamicCache(config=model.config)
    expected = tiny.logits(stock, ids)
    turns = [(model, {}), (model, {"output_hidden_states": True}), (model, {}), (stock, {}), (model, {})]
    for turn, (each, options) in enumerate(turns):
        piece = slice(8 * turn, 8 * turn + 8)
        for clone in (copy.deepcopy(cache), copy.copy(cache)):
            clone.layers = [copy.copy(layer) for layer in clone.layers]
            assert_close(model(ids[:, piece], **{CACHE_KEYWORD: clone}).logits, expected[:, piece])
        assert_close(each(ids[:, piece], **options, **{CACHE_KEYWORD: cache}).logits, expected[:, piece])


@torch.no_grad()
def test_a_cropped_cache_is_extended_in_place(qwen):
    model, stock = qwen
    ids = tiny.ids(30)
    cache = model(torch.cat([ids[:, :20], ids[:, :9]], 1), use_cache=True)[CACHE_KEYWORD]
    address = cache.layers[0].keys.data_ptr()
    cache.crop(-9)
    assert_close(model(ids[:, 20:], **{CACHE_KEYWORD: cache}).logits, tiny.logits(stock, ids)[:, 20:])
    assert cache.layers[0].keys.data_ptr() == address


@torch.no_grad()
def test_a_snapshot_outlives_a_crop(qwen):
    model, stock = qwen
    ids = tiny.ids(30)
    cache = cache_of(model, ids[:, :19])
    model(ids[:, 19:20], **cache)
    snapshot = copy.copy(cache[CACHE_KEYWORD])
    snapshot.layers = [copy.copy(layer) for layer in snapshot.layers]
    cache[CACHE_KEYWORD].crop(-9)
    model(ids[:, :9], **cache)
    assert_close(model(ids[:, 20:], **{CACHE_KEYWORD: snapshot}).logits, tiny.logits(stock, ids)[:, 20:])


@torch.no_grad()
def test_a_hook_that_is_added_between_two_tokens(qwen):
    def run(each):
        cache = cache_of(each, tiny.ids())
        each(tiny.ids(1), **cache)
        each.model.layers[1].mlp.register_forward_hook(lambda module, args, out: 2 * out)
        return each(tiny.ids(1), **cache).logits

    assert_close(*map(run, qwen))


def test_gradients_reach_a_prefix_in_the_cache(qwen):
    prefix = torch.randn(1, 2, 5, 32, requires_grad=True)

    def gradient(each):
        cache = DynamicCache([(prefix, prefix)] * 3)
        return torch.autograd.grad(each(tiny.ids(), **{CACHE_KEYWORD: cache}).logits.sum(), prefix)

    torch.testing.assert_close(*map(gradient, qwen), atol=1e-3, rtol=1e-3)


def test_a_config_that_is_changed_later(tmp_path):
    models = pair("mixtral", tmp_path)
    tiny.assert_same_logits(*models)
    for each in models:
        each.config.sliding_window = 7
    assert_close(*(each(tiny.ids(), use_cache=False).logits for each in models))


def test_a_forward_that_the_user_set_before_loading(tmp_path):
    _, stock = pair("llama", tmp_path)
    empty = tiny.empty(stock.config)
    for each in (empty, stock):
        each.model.layers[2].mlp.forward = torch.tanh
    tiny.assert_same_logits(optimize_and_load_gguf(empty, None, tmp_path), stock)


@torch.no_grad()
def test_a_hybrid_model_has_a_context_limit_too(tmp_path):
    model, _ = pair("qwen3_next", tmp_path)
    cache = cache_of(model, tiny.ids(256))
    with pytest.raises(KTransformersError, match="would hold 257 tokens"):
        model(tiny.ids(1), **cache)


def test_a_hooked_layer_runs_as_modules_between_native_ones(qwen, native_runs):
    hooks = [each.model.layers[1].mlp.register_forward_hook(lambda module, args, out: 2 * out) for each in qwen]
    tiny.assert_same_logits(*qwen)
    for hook in hooks:
        hook.remove()
    tiny.assert_same_logits(*qwen)
    assert native_runs == [[0], [2], [0, 1, 2]]


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer.mlp.gate, "top_k", 1),
        lambda layer: setattr(layer.self_attn, "q_norm", torch.nn.Identity()),
        lambda layer: setattr(layer.mlp, "forward", torch.tanh),
        lambda layer: setattr(layer.input_layernorm.weight, "data", torch.ones(64)),
        lambda layer: setattr(layer.input_layernorm, "weight", torch.nn.Parameter(torch.ones(64), False)),
    ],
)
@pytest.mark.parametrize("is_copy", [False, True])
def test_a_changed_layer_runs_as_modules(change, is_copy, qwen, native_runs):
    models = copy.deepcopy(qwen) if is_copy else qwen
    tiny.assert_same_logits(*models)
    native_runs.clear()
    for each in models:
        change(each.model.layers[0])
    tiny.assert_same_logits(*models)
    assert native_runs == [[1, 2]]


def test_norms_and_routers_are_shared_with_the_modules(qwen, native_runs):
    tiny.assert_same_logits(*qwen)
    for each in qwen:
        each.model.layers[0].mlp.gate.weight.data.neg_()
        each.model.layers[2].input_layernorm.weight.data.mul_(2)
    tiny.assert_same_logits(*qwen)
    assert native_runs == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"attention_mask": (torch.arange(24) != 5)[None].long()},
        {"attention_mask": torch.ones(1, 1, 24, 24, dtype=torch.bool)},
        {"position_ids": torch.arange(24)[None] % 10, "use_cache": False},
        {"output_router_logits": True},
    ],
    ids=["hole", "4D", "packed", "routers"],
)
@torch.no_grad()
def test_calls_that_the_modules_take(options, qwen, native_runs):
    assert_close(*(each(tiny.ids(), **options).logits for each in qwen))
    assert not native_runs


@torch.no_grad()
def test_positions_and_embeddings_of_the_users_own(qwen, native_runs):
    inputs = {"inputs_embeds": torch.randn(2, 9, 64), "position_ids": torch.randint(200, (2, 9)).sort().values}
    assert_close(*(each(**inputs, attention_mask=torch.ones(2, 9)).logits for each in qwen))
    assert_close(*(each.model(tiny.ids(), torch.ones(1, 24))[0] for each in qwen))
    assert len(native_runs) == 2


DENSE_LINEARS = """
- match: {class: ktransformers.operators.experts.StockExperts}
  replace: {class: ktransformers.operators.experts.KTransformersExperts}
- match: {name: 'layers\\.1\\.self_attn\\.o_proj'}
  replace: {class: ktransformers.operators.base_operator.BaseInjectedModule}
"""


def test_a_users_rules_with_stock_linears_and_an_operator_of_their_own(tmp_path, rules, native_runs, capsys):
    model, stock = pair("qwen2_moe", tmp_path / "model", rules=rules(DENSE_LINEARS))
    native_runs.clear()
    tiny.assert_same_logits(model, stock)
    assert native_runs == [[0], [2]]

    with pytest.raises(SystemExit):
        main(["plan", str(tmp_path / "model"), "--rules", str(rules(DENSE_LINEARS)), "--json"])
    assert json.loads(capsys.readouterr().out)["tiers"] == [
        {"layers": "0,2", "tier": "native", "reason": "every module has a native step; the cache is fp32"},
        {"layers": "1", "tier": "modules", "reason": "self_attn.o_proj is a BaseInjectedModule"},
    ]


def test_fuse_can_be_turned_off(tmp_path, native_runs, capsys):
    tiny.assert_same_logits(*pair("qwen3_moe", tmp_path, fuse=False))
    assert not native_runs
    with pytest.raises(SystemExit):
        main(["plan", str(tmp_path), "--no-fuse"])
    assert "Layers 0-2 run as modules: fuse is off" in capsys.readouterr().out


def test_native_steps_that_disagree_are_turned_off(tmp_path, native_runs, monkeypatch):
    monkeypatch.setattr(Qwen3Moe, "moe", lambda block: Moe(block.experts, block.gate, RouterConfig(1)))
    with pytest.warns(KTransformersWarning, match="will run as modules"):
        models = pair("qwen3_moe", tmp_path)
    native_runs.clear()
    tiny.assert_same_logits(*models)
    assert not native_runs


def cache_of(model, ids):
    return {CACHE_KEYWORD: model(ids, use_cache=True)[CACHE_KEYWORD]}


def other_stock(**overrides):
    return tiny.stock(families.config("qwen3_moe", **overrides))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: model(torch.tensor([[5, tiny.VOCABULARY]])), "outside the vocabulary"),
        (lambda model: model(torch.tensor([[-1]])), "outside the vocabulary"),
        (lambda model: model(tiny.ids(257)), "would hold 257 tokens, and the model's limit is 256"),
        (lambda model: model(tiny.ids(57), **cache_of(model, tiny.ids(200))), "would hold 257 tokens"),
        (lambda model: model(tiny.ids(0)), "the batch is empty"),
        (lambda model: model(tiny.ids(4, batch=0)), "the batch is empty"),
        (lambda model: model(tiny.ids(batch=2), **cache_of(model, tiny.ids())), "another model or batch"),
        (lambda model: model(tiny.ids(), **cache_of(other_stock(head_dim=16), tiny.ids())), "another model"),
        (lambda model: model(tiny.ids(), **cache_of(other_stock(num_hidden_layers=2), tiny.ids())), "another model"),
        (lambda model: model(tiny.ids(), **cache_of(other_stock(num_hidden_layers=4), tiny.ids())), "another model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("fuse", [True, False])
@torch.no_grad()
def test_bad_input_is_named_and_does_no_harm(call, words, fuse, tmp_path):
    model, stock = pair("qwen3_moe", tmp_path, fuse=fuse)
    with pytest.raises(KTransformersError, match=words):
        call(model)
    tiny.assert_same_logits(model, stock)


def test_a_cache_from_another_model_of_the_same_shape_is_refused(qwen, tmp_path):
    model, stock = qwen
    stock.model.layers[0].input_layernorm.weight.data += 1
    stock.save_pretrained(tmp_path / "other")
    other = optimize_and_load_gguf(tiny.empty(stock.config), None, tmp_path / "other")
    copy.deepcopy(model)(tiny.ids(), **cache_of(model, tiny.ids()))
    with pytest.raises(KTransformersError, match="filled by another model"):
        other(tiny.ids(), **cache_of(model, tiny.ids()))


@torch.no_grad()
def test_ctrl_c_ends_a_native_call_and_leaves_the_cache_as_it_was(qwen, monkeypatch):
    model, stock = qwen
    model.config.max_position_embeddings = 10**7
    ids = tiny.ids(30)
    cache, reserve = cache_of(model, ids[:, :20]), adapter.reserve
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))

    def start_the_timer(*args):
        if timer.ident is None:
            timer.start()
        return reserve(*args)

    monkeypatch.setattr(adapter, "reserve", start_the_timer)
    with pytest.raises(KeyboardInterrupt):
        model(tiny.ids(500_000), logits_to_keep=1, **cache)  # would take many minutes
    assert_close(model(ids[:, 20:], **cache).logits, tiny.logits(stock, ids)[:, 20:])


class Wrapped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


@pytest.mark.parametrize(
    "change",
    [
        lambda decoder: decoder.layers.__setitem__(1, Wrapped(decoder.layers[1])),
        lambda decoder: setattr(decoder.layers[1].self_attn, "k_proj", Wrapped(decoder.layers[1].self_attn.k_proj)),
        lambda decoder: setattr(decoder.layers[1], "mlp", torch.nn.Linear(64, 64)),
        lambda decoder: setattr(decoder, "rotary_emb", Wrapped(decoder.rotary_emb)),
        lambda decoder: setattr(decoder, "norm", torch.nn.RMSNorm(64, elementwise_affine=False)),
        lambda decoder: setattr(decoder.config, "num_hidden_layers", 2),
    ],
    ids=["layer", "k_proj", "mlp", "rotary", "norm", "depth"],
)
def test_a_model_that_was_changed_before_loading(change):
    stock = tiny.stock(families.config("llama"))
    change(stock.model)
    model = optimize_and_load_gguf(copy.deepcopy(stock))
    tiny.assert_same_logits(model, stock)
    assert_as_stock(stock, ask(Scheduler(model), prompt(70)))


def test_a_hook_on_one_layer_does_not_spare_the_others_their_self_check(tmp_path, monkeypatch):
    _, stock = pair("qwen3_moe", tmp_path)
    monkeypatch.setattr(Qwen3Moe, "moe", lambda block: Moe(block.experts, block.gate, RouterConfig(1)))
    empty = tiny.empty(stock.config)
    hook = empty.model.layers[0].register_forward_hook(lambda *_: None)
    with pytest.warns(KTransformersWarning, match="layer 1 and those like it"):
        model = optimize_and_load_gguf(empty, None, tmp_path)
    hook.remove()
    tiny.assert_same_logits(model, stock)
