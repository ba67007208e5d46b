"""The KV cache holds whatever the checkpoint's bf16 does.

Each case scales some channels by a power of two and what reads them by its inverse, so the function stays the same.
"""

import copy

import pytest
import torch

from ktransformers import optimize_and_load_gguf
from ktransformers.compat import CACHE_KEYWORD
from tests.runtime.test_model_runner import in_pieces
from tests.support import families, tiny
from tests.support.steps import Steps

LAYER = 1


def by_head(tensor, width):
    return tensor.unflatten(0, (-1, width))


def scale_rows(linear, width, rows, factor):
    for tensor in (linear.weight, linear.bias):
        if tensor is not None:
            by_head(tensor, width)[:, rows] *= factor


def values(layer, factor, rows=slice(0, 1)):
    attention = layer.self_attn
    scale_rows(attention.v_proj, attention.head_dim, rows, factor)
    by_head(attention.o_proj.weight.T, attention.head_dim)[:, rows] /= factor


def all_values(layer, factor):
    values(layer, factor, slice(None))


def keys(layer, factor):
    attention, width = layer.self_attn, layer.self_attn.head_dim
    pair = slice(0, None, width // 2)  # that RoPE turns together
    scale_rows(attention.k_proj, width, pair, factor)
    scale_rows(attention.q_proj, width, pair, 1 / factor)


def normed_keys(layer, factor):
    layer.self_attn.k_norm.weight *= factor
    layer.self_attn.q_norm.weight /= factor


def input_norm(layer, factor):
    layer.input_layernorm.weight *= factor
    layer.self_attn.o_proj.weight /= factor
    layer.self_attn.q_proj.weight /= factor**2


def latents(layer, factor):
    layer.self_attn.kv_a_layernorm.weight[0] *= factor
    layer.self_attn.kv_b_proj.weight[:, 0] /= factor


def rotated_keys(layer, factor):
    attention = layer.self_attn
    attention.kv_a_proj_with_mqa.weight[attention.kv_lora_rank :] *= factor
    scale_rows(attention.q_b_proj, attention.qk_head_dim, slice(attention.qk_nope_head_dim, None), 1 / factor)


def load(family, change, folder):
    stock = tiny.stock(families.config(family))
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.data = parameter.data.bfloat16().float()
        change(stock.model.layers[LAYER])
    copy.deepcopy(stock).bfloat16().save_pretrained(folder)
    return optimize_and_load_gguf(tiny.empty(stock.config), None, folder, threads=1), stock


def layers_in_fp32(model):
    cache = model(tiny.ids(), use_cache=True)[CACHE_KEYWORD]
    keys = [getattr(layer, "keys", None) for layer in cache.layers]
    return [index for index, each in enumerate(keys) if each is not None and each.dtype == torch.float32]


@pytest.mark.parametrize("exponent", [16, -24, *(pytest.param(x, marks=pytest.mark.full) for x in (40, -40, -18))])
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("mixtral", values),
        ("mixtral", keys),
        ("mixtral", input_norm),
        ("gpt_oss", all_values),
        ("qwen3_moe", normed_keys),
        ("olmoe", normed_keys),
        ("qwen3_next", values),
        ("deepseek_v3", latents),
        ("deepseek_v3", rotated_keys),
    ],
)
def test_only_the_layer_that_leaves_fp16s_range_gets_fp32(family, change, exponent, tmp_path):
    model, stock = load(family, lambda layer: change(layer, 2.0**exponent), tmp_path)
    ids = tiny.ids(80)
    assert tiny.relative_error(in_pieces(model, ids, [75, *[1] * 5]), tiny.logits(stock, ids)) < 2e-3
    assert layers_in_fp32(model) == [LAYER]


@torch.no_grad()
def test_the_servers_blocks_hold_outliers_too(tmp_path):
    model, stock = load("mixtral", lambda layer: values(layer, 2.0**20), tmp_path)
    ids = tiny.ids(40, batch=2)
    logits = Steps(model).run([(sequence, row, [39]) for sequence, row in enumerate(ids)])
    assert tiny.relative_error(logits, tiny.logits(stock, ids)[:, -1]) < 2e-3


def dead_values(layer):
    layer.self_attn.v_proj.weight[0] *= 2.0**-60
    layer.self_attn.v_proj.weight[1] = 0


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("mixtral", lambda layer: values(layer, 2.0**10)),
        ("mixtral", lambda layer: values(layer, 2.0**-10)),
        ("mixtral", dead_values),
        ("qwen3_next", dead_values),
        ("qwen3_moe", lambda layer: layer.self_attn.k_norm.weight[:1].mul_(2.0**-30)),
        ("deepseek_v2-lite", lambda layer: layer.self_attn.kv_a_layernorm.weight[:1].mul_(2.0**-30)),
    ],
)
def test_dead_channels_and_moderate_outliers_stay_in_fp16(family, change, tmp_path):
    model, stock = load(family, change, tmp_path)
    assert tiny.relative_error(tiny.logits(model), tiny.logits(stock)) < 2e-3
    assert layers_in_fp32(model) == []


@torch.no_grad()
def test_the_input_that_makes_a_value_greatest(tmp_path):
    """Ordinary tokens stay far below 65,504 here."""
    model, stock = load("mixtral", lambda layer: values(layer, 2.0**14), tmp_path)
    layer = stock.model.layers[LAYER]
    aligned = 1e4 * (layer.self_attn.v_proj.weight[0] * layer.input_layernorm.weight).expand(1, 3, -1)
    expected = stock(inputs_embeds=aligned, use_cache=True)
    assert expected[CACHE_KEYWORD].layers[LAYER].values.max() > 65_504
    assert tiny.relative_error(model(inputs_embeds=aligned).logits, expected.logits) < 2e-3
