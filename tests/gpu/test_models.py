"""Whole models on the GPU, against stock transformers on the CPU."""

import copy
import runpy
from pathlib import Path

import gguf
import pytest
import torch
from transformers import DynamicCache, GenerationConfig

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.errors import KTransformersWarning
from ktransformers.families.routing import active_experts
from ktransformers.kernels.gpu.matrix import GpuMatrix
from ktransformers.weights.loader import WeightLoader
from tests.gpu.support.models import BF16_ERROR, SMALL, assert_close, assert_matches, in_pieces, loaded, saved_in_bf16
from tests.gpu.test_sparse_layers import SPARSE
from tests.optimize.test_rules import rule
from tests.runtime.test_model_runner import CASES
from tests.support import families, tiny
from tests.support.quantizers import BlockFp8, CompressedTensors, Gptq, quantized
from tests.weights.test_quantized_models import KIMI, WIDER, everywhere, experts_only

W4A16 = CompressedTensors(num_bits=4, group_size=64)


def stock_with_rounded_linears(stock, model):
    stock = copy.deepcopy(stock)
    for name, module in stock.named_modules():
        if isinstance(module, torch.nn.Linear):
            rounded = model.get_submodule(name).weight.float().cpu()
            assert (rounded - module.weight).norm() < 0.11 * module.weight.norm()  # 16 steps over some 5 deviations
            module.weight.data = rounded
    return stock


@pytest.mark.full(but=["gpt_oss"])
@pytest.mark.parametrize("case", [case for case in CASES if case.partition("-")[0] not in SPARSE])
def test_each_family_matches_stock(gpu, case, tmp_path, gpu_runs):
    name, overrides = CASES[case]
    saved = saved_in_bf16(families.config(name, **overrides), tmp_path)
    stock, has_experts = saved.stock, bool(active_experts(saved.stock.config))
    model = optimize_and_load_gguf(tiny.empty(stock.config), None, tmp_path, device="cuda", gpu_experts=2 * has_experts)
    assert model.device == gpu.device
    gpu_runs.clear()
    assert_matches(model, stock, (19, 1, 1, 3, 1, 1, 1))
    assert gpu_runs == [list(range(len(stock.model.layers)))] * 7


@pytest.mark.full(but=["DeepSeek-V3-Chat-deepseek_v3--MARLIN"])
@pytest.mark.parametrize(
    ("rules", "model_type", "choose", "kernels"),
    [
        ("DeepSeek-V3-Chat", "deepseek_v3", lambda name: None, "MARLIN"),
        ("Kimi-K2", "deepseek_v3", experts_only(KIMI), "MARLIN"),
        ("Qwen3-MoE", "qwen3_moe", everywhere(W4A16), "MARLIN"),
        ("DeepSeek-V3-Chat", "deepseek_v3", everywhere(BlockFp8()), "FP8"),
        ("Qwen3-MoE", "qwen3_moe", everywhere(Gptq(act_order=True)), "INT"),
        ("Qwen3-MoE", "qwen3_moe", everywhere(Gptq(64, method="awq")), "MARLIN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_shipped_rules_generate(gpu, rules, model_type, choose, kernels, tmp_path, launched, captures):
    saved = tiny.saved(model_type, tmp_path / "float", moe_intermediate_size=64, **WIDER)
    if choose(".experts."):
        saved = quantized(saved, tmp_path / "quantized", choose)
    model = loaded(saved, rules)
    assert model.model.layers[1].self_attn.o_proj.weight.matrix.multiplier.format.family == kernels
    stock, prompt = stock_with_rounded_linears(saved.stock, model), tiny.ids(20)
    launched.clear()
    captures.clear()

    settings = {"min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(prompt.to(gpu.device), **settings)
    assert_close(torch.stack(output.logits, 1).cpu(), tiny.logits(stock, output.sequences.cpu())[:, 19:-1])
    assert captures == [5]  # one graph, replayed for each token but the prompt's
    assert {"product_kernel", "prefill_kernel", "attend_splits_kernel", "_route_kernel", "post_kernel"} <= set(launched)


@pytest.mark.full(but=["phi3"])
@pytest.mark.parametrize("model_type", ["phi3", "ernie4_5_moe"])
def test_a_model_of_no_family_runs_as_modules(model_type, tmp_path):
    saved = saved_in_bf16(tiny.config(model_type, **SMALL), tmp_path)
    model = loaded(saved, device="cuda")
    assert_matches(model, saved.stock)
    stock = type(saved.stock).from_pretrained(tmp_path, dtype=torch.bfloat16)
    exact = [[name for name, each in m.named_parameters() if each.dtype == torch.float32] for m in (model, stock)]
    assert exact[0] == exact[1]


@pytest.mark.full
def test_the_example(tmp_path, monkeypatch, capsys, launched):
    saved = tiny.saved("deepseek_v3", tmp_path, with_tokenizer=True, **SMALL)
    GenerationConfig(eos_token_id=list(range(0, tiny.VOCABULARY, 3))).save_pretrained(saved.folder)  # a short answer
    monkeypatch.setattr("sys.argv", ["example", str(saved.folder)])
    runpy.run_path(Path(__file__).parents[2] / "examples/deepseek_on_a_gpu.py")
    assert capsys.readouterr().out.endswith("\n") and launched["product_kernel"] and launched["post_kernel"]


def test_the_shipped_rules_run_without_a_gpu_and_round_nothing_there(deepseek):
    tiny.assert_same_logits(loaded(deepseek, "DeepSeek-V3-Chat", device="cpu"), deepseek.stock)


@pytest.mark.full
def test_floats_are_not_rounded_unless_a_rule_says_so(deepseek, launched):
    model = loaded(deepseek, device="cuda", gpu_experts=0)
    launched.clear()
    assert_matches(model, deepseek.stock)
    assert "product_kernel" not in launched
    router = model.model.layers[1].mlp.gate
    assert router.weight.dtype == router.e_score_correction_bias.dtype == torch.float32


@pytest.mark.full
@pytest.mark.parametrize("fuse", [True, False])
def test_a_gguf_file_runs_from_its_own_blocks(tmp_path, fuse):
    stock = families.stock("deepseek_v3")
    contents = families.contents(stock)
    for name, tensor in contents.tensors.items():
        if tensor.ndim > 1:
            contents.tensors[name] = "Q8_0", gguf.quantize(tensor.numpy(), gguf.GGMLQuantizationType.Q8_0)
    path = contents.write(tmp_path / "model.gguf")
    reference = optimize_and_load_gguf(tiny.empty(stock.config), "reference", path, device="cpu")
    model = optimize_and_load_gguf(tiny.empty(stock.config), None, path, device="cuda", gpu_experts=5, fuse=fuse)
    assert isinstance(model.lm_head.weight.matrix, GpuMatrix)
    assert_matches(model, reference)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_attention_backends_by_name(deepseek, backend, launched):
    assert_matches(loaded(deepseek, device="cuda", attention_backend=backend), deepseek.stock)
    assert ("attend_splits_kernel" in launched) == (backend == "triton")


@pytest.mark.full
def test_a_hooked_layer_runs_as_modules_between_the_others(moe, gpu_runs):
    model, ids, cache = loaded(moe, device="cuda", gpu_experts=2), tiny.ids(12), DynamicCache(config=moe.stock.config)
    logits = [in_pieces(model, ids[:, :6], [5, 1], cache)]
    seen = []
    with model.model.layers[1].mlp.register_forward_hook(lambda *args: seen.append(args)):
        gpu_runs.clear()
        logits.append(in_pieces(model, ids[:, 6:9], 1, cache))
        assert gpu_runs == [[0], [2, 3]] * 3 and len(seen) == 3
    logits.append(in_pieces(model, ids[:, 9:], 1, cache))
    assert_close(torch.cat(logits, 1)[:, 6:], tiny.logits(moe.stock, ids)[:, 6:])


@pytest.mark.full
def test_gradients_reach_the_inputs(gpu, qwen):
    def gradient(model):
        embeddings = qwen.stock.model.embed_tokens(tiny.ids(8)).detach().to(model.device, model.dtype).requires_grad_()
        model(inputs_embeds=embeddings).logits.float().square().sum().backward()
        return embeddings.grad.cpu().float()

    expected = gradient(loaded(qwen, "reference", device="cpu", quantize="q8_0"))
    assert tiny.relative_error(gradient(loaded(qwen, device="cuda", gpu_experts=1, quantize="q8_0")), expected) < 0.05
    with pytest.raises(KTransformersError, match="Use gpu_experts=0"):
        gradient(loaded(qwen, device="cuda"))


@pytest.mark.full
def test_a_copy_of_the_model_works(qwen):
    model = loaded(qwen, device="cuda", gpu_experts=2, quantize="q8_0")
    expected = assert_matches(model, qwen.stock, (4, 1, 1, 1))
    assert torch.equal(in_pieces(copy.deepcopy(model), tiny.ids(7), [4, 1, 1, 1]), expected)


@pytest.mark.full
def test_weights_that_are_not_finite_are_reported_and_spoil_no_later_request(gpu, tmp_path):
    stock = tiny.stock(tiny.config("qwen3_moe", **SMALL))
    stock.model.embed_tokens.weight.data[0] = torch.nan
    stock.save_pretrained(tmp_path)
    model = loaded(tiny.Saved(stock, tmp_path), device="cuda", gpu_experts=4)
    ids = tiny.ids(30)
    ids[0, 29] = 0
    with pytest.raises(KTransformersError, match="non-finite"):
        in_pieces(model, ids, [29, 1])
    assert_matches(model, stock)


class TestFailingKernels:
    @pytest.fixture(autouse=True)
    def wrong_products(self, monkeypatch):
        linear = GpuMatrix.linear
        monkeypatch.setattr(GpuMatrix, "linear", lambda *args: linear(*args) * (1 + 2 * BF16_ERROR))

    def test_fall_back_with_one_warning(self, qwen):
        with pytest.warns(KTransformersWarning, match="Q8_0 weights cannot be used") as warnings:
            model = loaded(qwen, device="cuda", quantize="q8_0")
        assert len(warnings) == 1
        assert_matches(model, qwen.stock)

    @pytest.mark.simulated
    @pytest.mark.filterwarnings("ignore:the kernel for Q8_0")
    def test_are_named_as_the_cause_if_bf16_does_not_fit(self, qwen, monkeypatch):
        fill = WeightLoader.fill

        def on_a_full_gpu(loader, *arguments):
            if loader.gpu_types.have_failed:
                raise torch.OutOfMemoryError
            fill(loader, *arguments)

        monkeypatch.setattr(WeightLoader, "fill", on_a_full_gpu)
        with pytest.raises(KTransformersError, match=r'kernel has failed are held in bf16.*device="cpu"'):
            loaded(qwen, device="cuda", quantize="q8_0")

    def test_raise_if_they_were_named(self, qwen, rules):
        with pytest.raises(KTransformersError, match="INT4_G64 weights cannot be used"):
            loaded(qwen, rules(rule("name: q_proj", kwargs="generate_op: KLinearMarlin")), device="cuda")
