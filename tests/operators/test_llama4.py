"""Llama 4's experts, which are not on transformers' common interface, against the stock model."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.diagnostics.expert_usage import count_choices, routed_experts
from tests.support import tiny
from tests.support.llama4 import FP8, W4A16, quantized_by_expert, saved

ONLY_EXPERTS = (
    r"[{match: {name: '\.experts$'}, replace: {class: ktransformers.operators.experts.KTransformersExperts}}]"
)
ONLY_BLOCKS = "[{match: {name: '1.feed_forward$'}, replace: {class: ktransformers.operators.llama4.KLlama4Moe}}]"


def loaded(model, rules=None, **options):
    return optimize_and_load_gguf(model.empty(), rules, model.folder, threads=1, **options)


@pytest.fixture(scope="module")
def top_1(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama4"))


@pytest.mark.parametrize("top_k", [1, 3])
def test_the_kernels_get_only_the_chosen_pairs(top_k, tmp_path):
    stock, calls = saved(tmp_path, num_experts_per_tok=top_k), []
    experts = (model := loaded(stock)).model.layers[1].feed_forward.experts
    experts.register_forward_pre_hook(lambda module, args: calls.append(len(args[0])))
    tiny.assert_same_logits(model, stock.stock)
    assert experts.backend.native is not None and calls == [top_k * tiny.ids().numel()]


@pytest.mark.parametrize("text", [ONLY_EXPERTS, ONLY_BLOCKS], ids=["experts", "blocks"])
def test_either_operator_works_beside_the_stock_other(top_1, text, rules):
    tiny.assert_same_logits(loaded(top_1, rules(text)), top_1.stock)


def test_gradients_reach_the_inputs(top_1):
    gradients = []
    for model in (loaded(top_1), top_1.stock):
        embeddings = top_1.stock.model.embed_tokens(tiny.ids()).detach().requires_grad_()
        gradients += torch.autograd.grad(model(inputs_embeds=embeddings).logits.square().sum(), embeddings)
    assert tiny.relative_error(*gradients) < 1e-4


@pytest.mark.parametrize("text", [None, ONLY_EXPERTS], ids=["default", "experts"])
def test_a_profile_counts_the_routers_choices(top_1, text, rules):
    experts, ids = routed_experts(top_1.stock), tiny.ids()
    counts = count_choices(loaded(top_1, text and rules(text)), experts, ids.tolist())
    chosen = []
    router = top_1.stock.model.layers[1].feed_forward.router
    with router.register_forward_hook(lambda module, args, out: chosen.append(out[1].argmax(-1))):
        tiny.logits(top_1.stock, ids)
    assert counts == {"model.layers.1.feed_forward.experts": chosen[0].bincount(minlength=8).tolist()}


@pytest.mark.full
@pytest.mark.parametrize(("writer", "kind"), [(FP8, "FP8"), (W4A16, "INT4")], ids=["FP8", "W4A16"])
def test_quantized_checkpoints_with_a_layer_for_each_expert_stay_quantized(top_1, writer, kind, tmp_path):
    stored = quantized_by_expert(top_1, tmp_path / "quantized", writer)
    model = loaded(stored)
    matrices = model.model.layers[1].feed_forward.experts.cpu_experts.matrices
    assert all(matrix.type.name.startswith(kind) for matrix in matrices)
    assert tiny.relative_error(tiny.logits(loaded(stored, "reference")), tiny.logits(stored.stock)) < 1e-4
    assert tiny.relative_error(tiny.logits(model), tiny.logits(stored.stock)) < 0.02


@pytest.mark.full
def test_a_missing_expert_is_named(top_1, tmp_path):
    stored = quantized_by_expert(top_1, tmp_path / "quantized", FP8)
    tensors = load_file(path := stored.folder / "model.safetensors")
    save_file({name: tensor.clone() for name, tensor in tensors.items() if "experts.3.up" not in name}, path)
    with pytest.raises(KTransformersError, match=r"missing: .*experts\.3\.up_proj\.weight"):
        loaded(stored)
