"""Experts that the CPU and the GPU share: kept, streamed, refreshed and deferred."""

import json
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.operators.experts import KTransformersExperts
from tests.gpu.support import rig
from tests.gpu.support.models import BF16_ERROR, SMALL, assert_close, assert_matches, in_pieces, loaded, saved_in_bf16
from tests.support import blocks, families, llama4, tiny, topologies
from tests.support.deferral import deferring
from tests.support.family_cases import nemotron_h
from tests.support.quantizers import BlockFp8, CompressedTensors, Gptq, Mxfp4, Nvfp4, quantized
from tests.weights.test_quantized_models import KIMI, WIDER, experts_only

W4A16 = CompressedTensors(num_bits=4, group_size=128)
WRITERS = {
    "W4A16": W4A16,
    "INT4": KIMI,
    "INT8": CompressedTensors(num_bits=8, strategy="channel"),
    "FP8": BlockFp8(),
    "NVFP4": Nvfp4(),
    "act-order": Gptq(act_order=True),
}
GGUF_TYPES = [kind for kind in blocks.TYPES if not kind.startswith(("INT", "FP8")) and "_G" not in kind]


def gpu_ids(model):
    return [module.backend.gpu_ids for module in model.modules() if isinstance(module, KTransformersExperts)]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.saved("qwen3_moe", tmp_path_factory.mktemp("wide"), moe_intermediate_size=128, **WIDER)


def check_every_share(load, reference, count, launched):
    """None, one, some and all on the GPU, below and above the threshold for streaming."""
    for kept in (0, 1, count // 2, count):
        model = load(device="cuda", gpu_experts=kept, gpu_prefill_threshold=9)
        assert {tuple(ids) for ids in gpu_ids(model)} == {tuple(range(kept))}
        launched.clear()
        assert_matches(model, reference, (9, 5, 1, 1, 1))
        assert ("post_kernel" in launched) == (kept < count)


@pytest.mark.full
@pytest.mark.parametrize("name", WRITERS)
def test_any_split_gives_the_same_logits(wide, name, tmp_path, launched):
    saved = quantized(wide, tmp_path / "quantized", experts_only(WRITERS[name]))
    check_every_share(lambda **options: loaded(saved, **options), saved.stock, 8, launched)


@pytest.mark.full
@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_any_split_of_a_gguf_files_experts_gives_the_same_logits(kind, tmp_path, launched):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1, "num_local_experts": 4}
    stock = tiny.stock(families.config("qwen3_moe", **sizes))
    contents = families.contents(stock)
    for seed, name in enumerate([name for name in contents.tensors if "_exps" in name]):
        contents.tensors |= blocks.gguf_tensors(name, kind, blocks.random_rows(kind, 4 * 256, 256, seed), (4, 256))
    path = contents.write(tmp_path / "model.gguf")

    def load(rules=None, **options):
        return optimize_and_load_gguf(tiny.empty(stock.config), rules, path, **options)

    check_every_share(load, load("reference", device="cpu"), 4, launched)


@pytest.mark.full
def test_biases_and_clamped_activations(tmp_path, launched):
    saved = quantized(tiny.saved("gpt_oss", tmp_path / "float", **SMALL), tmp_path / "mxfp4", experts_only(Mxfp4()))
    check_every_share(lambda **options: loaded(saved, **options), saved.stock, 8, launched)


@pytest.mark.full
@pytest.mark.parametrize("latent", [None, 160])
def test_experts_without_a_gate_at_odd_widths(latent, tmp_path, launched):
    """From 256 columns on, a decode step splits them among several programs."""
    sizes = {"hidden_size": 288, "moe_latent_size": latent, "moe_intermediate_size": 96, "n_routed_experts": 4}
    stock = tiny.stock(families.config("nemotron_h", **sizes | nemotron_h.layers("*E")))
    contents = families.contents(stock)
    for name, kind in {"blk.1.ffn_up_exps.weight": "Q5_0", "blk.1.ffn_down_exps.weight": "Q8_0"}.items():
        contents.tensors[name] = (kind, gguf.quantize(contents.tensors[name].numpy(), gguf.GGMLQuantizationType[kind]))
    path = contents.write(tmp_path / "model.gguf")

    def load(rules=None, **options):
        return optimize_and_load_gguf(tiny.empty(stock.config), rules, path, **options)

    check_every_share(load, load("reference", device="cpu"), 4, launched)


@pytest.mark.full
def test_llama4s_experts(tmp_path, launched):
    saved = llama4.quantized_by_expert(llama4.saved(tmp_path / "float"), tmp_path / "fp8", llama4.FP8)
    check_every_share(lambda **options: loaded(saved, **options), saved.stock, 8, launched)


@pytest.mark.full
def test_w4a16_experts_on_the_gpu_beside_int4_ones_on_the_cpu(wide, tmp_path):
    for_gpu, for_cpu = (quantized(wide, tmp_path / name, experts_only(WRITERS[name])) for name in ("W4A16", "INT4"))
    model = loaded(for_gpu, device="cuda", expert_weights=for_cpu.folder, gpu_experts=3, gpu_prefill_threshold=9)
    for (name, mixed), theirs in zip(for_cpu.stock.named_parameters(), for_gpu.stock.parameters(), strict=True):
        if ".experts." in name:
            mixed.data[:3] = theirs[:3]
    actual = assert_matches(model, for_cpu.stock, (9, 5, 1, 1, 1))
    assert tiny.relative_error(actual, tiny.logits(for_gpu.stock, tiny.ids(17))) > BF16_ERROR  # so the test can tell


@pytest.mark.full(but=["True-3"])
@pytest.mark.parametrize("kept", [0, 3])
@pytest.mark.parametrize("fuse", [True, False])
def test_short_long_and_short_prompts(gpu, qwen, kept, fuse, launched, monkeypatch):
    monkeypatch.setattr("ktransformers.optimize.plan.hybrid_layers._STREAM_BUFFER", 2 * 32 * 64 * 4)  # two experts
    model = loaded(qwen, device="cuda", gpu_experts=kept, gpu_prefill_threshold=20, fuse=fuse)
    for length in (19, 20, 3):
        launched.clear()
        assert_matches(model, qwen.stock, (length,))
        assert ("post_kernel" in launched) == (length < 20)


def test_streaming_copies_from_the_cpus_own_memory(qwen):
    experts = loaded(qwen, device="cuda", gpu_experts=0, gpu_prefill_threshold=9).model.layers[0].mlp.experts
    for streamed, matrix in zip(experts.backend.streamed_bytes, experts.cpu_experts.matrices, strict=True):
        assert [part.data_ptr() for part in streamed] == [part.bytes().data_ptr() for part in matrix.parts]
        assert rig.IS_SIMULATED or all(part.is_pinned() for part in streamed)


def test_slices_on_numa_nodes_are_kept_streamed_and_refreshed_whole(tmp_path, monkeypatch, launched):
    saved = saved_in_bf16(tiny.config("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=96), tmp_path / "model")
    topologies.describe(monkeypatch, tmp_path, ["0", "1"])
    monkeypatch.setattr("ktransformers.kernels.gpu.streaming._SCATTERED_BYTES", 2 * 96 * 64 * 4)  # two experts
    model = loaded(saved, device="cuda", gpu_experts=3, gpu_prefill_threshold=9, refresh_gpu_experts=True)
    assert len(model.model.layers[0].mlp.experts.cpu_experts.matrices[-1].parts) == 3
    assert_matches(model, saved.stock, (12, 3, 1, 1))
    assert "post_kernel" in launched and gpu_ids(model) != [[0, 1, 2]]


@pytest.mark.full
@pytest.mark.parametrize("name", ["INT4", "NVFP4", "act-order"])
def test_any_split_of_quantized_slices_gives_the_same_logits(name, tmp_path, monkeypatch, launched):
    floats = tiny.saved("qwen3_moe", tmp_path / "float", moe_intermediate_size=256, **WIDER)
    saved = quantized(floats, tmp_path / "quantized", experts_only(WRITERS[name]))
    topologies.describe(monkeypatch, tmp_path, ["0", "1", "2"])
    check_every_share(lambda **options: loaded(saved, **options), saved.stock, 8, launched)


@pytest.mark.full
def test_a_profile_chooses_the_experts(qwen, tmp_path):
    counts = {"model.layers.0.mlp.experts": [1, 9, 0, 0, 5, 0, 0, 0], "model.layers.1.mlp.experts": [0] * 7 + [1]}
    (tmp_path / "profile.json").write_text(json.dumps({"version": 1, "counts": counts}))
    model = loaded(qwen, device="cuda", gpu_experts=2, expert_profile=tmp_path / "profile.json")
    assert gpu_ids(model) == [[1, 4], [7, 0]]
    assert_matches(model, qwen.stock)


@pytest.mark.full
def test_a_long_prompt_refreshes_the_experts_under_a_graph(qwen, captures):
    model = loaded(qwen, device="cuda", gpu_experts=3, gpu_prefill_threshold=20, refresh_gpu_experts=True)
    captures.clear()
    assert_matches(model, qwen.stock, (5, 1, 1, 1))
    assert gpu_ids(model) == [[0, 1, 2]] * 2

    assert_matches(model, qwen.stock, (40, 1, 1, 1))
    assert len(captures) == 1
    routers = qwen.stock(tiny.ids(43)[:, :40], output_router_logits=True).router_logits
    for kept, logits in zip(gpu_ids(model), routers, strict=True):
        usage = logits.topk(2).indices.flatten().bincount(minlength=8)
        assert sorted(kept) != [0, 1, 2] and usage[kept].sum() >= usage.topk(3).values.sum() - 2  # near ties


@pytest.mark.full
def test_deferred_experts_join_the_next_layer_in_decode_only(moe):
    ids, sizes = tiny.ids(13), [6] + [1] * 7
    actual = in_pieces(loaded(moe, device="cuda", gpu_experts=0, deferred_experts=1), ids, sizes)
    exact = tiny.logits(moe.stock, ids)
    with deferring(moe.stock, 1, first_token=6):
        expected = tiny.logits(moe.stock, ids)
    assert_close(actual[:, :6], exact[:, :6])
    assert_close(actual[:, 6:], expected[:, 6:])
    assert tiny.relative_error(actual[:, 6:], exact[:, 6:]) > 2 * tiny.relative_error(actual[:, 6:], expected[:, 6:])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"gpu_experts": 9}, "more than the 8 experts"),
        ({"gpu_experts": -1}, "at least 0"),
        ({"deferred_experts": 2}, "all of a token's 2 experts"),
        ({"gpu_experts": 1, "device": "cpu"}, "no GPU is used"),
        ({"deferred_experts": 1, "device": "cpu"}, "no GPU is used"),
        ({"attention_backend": "triton", "device": "cpu"}, "no GPU is used"),
        ({"attention_backend": "tritn"}, "Did you mean 'triton'"),
        ({"refresh_gpu_experts": True, "gpu_prefill_threshold": 0}, "streaming is turned off"),
        ({"expert_profile": "missing.json"}, "cannot be read"),
    ],
)
def test_impossible_options_are_refused_before_any_weight_is_read(qwen, options, complaint, no_reads):
    with pytest.raises(KTransformersError, match=complaint):
        loaded(qwen, **options)


@pytest.mark.full
def test_a_first_source_without_experts_leaves_the_gpus_to_the_second(wide, tmp_path):
    shutil.copytree(wide.folder, tmp_path / "dense")
    tensors = load_file(wide.folder / "model.safetensors")
    save_file({k: v for k, v in tensors.items() if ".experts." not in k}, tmp_path / "dense" / "model.safetensors")
    model = loaded(wide, weights=tmp_path / "dense", device="cuda", expert_weights=wide.folder, gpu_experts=2)
    assert gpu_ids(model) == [[0, 1]] * 2
    assert_matches(model, wide.stock, (4, 1, 1, 1))


def test_expert_ids_out_of_range_spoil_the_result_and_not_the_gpu(gpu, qwen):
    experts = loaded(qwen, device="cuda").model.layers[0].mlp.experts
    hidden, ids = torch.ones(2, 64, dtype=torch.bfloat16), torch.tensor([[0, 8], [0, 10**6]])
    out = experts(*(tensor.to(gpu.device) for tensor in (hidden, ids, torch.ones(2, 2))))
    assert out.isfinite().all(1).tolist() == [True, False]
