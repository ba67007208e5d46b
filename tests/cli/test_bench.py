"""`ktransformers bench`: what it runs and what it counts. The only clock here is a made-up one."""

import json
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from ktransformers import load
from ktransformers.cli.main import main
from ktransformers.diagnostics import bench
from ktransformers.diagnostics.bench import Benchmark
from ktransformers.kernels import bandwidth
from ktransformers.kernels.devices import CPU
from ktransformers.operators.experts import StockExperts
from ktransformers.optimize.optimize import plan_pretrained
from ktransformers.optimize.options import Options
from tests.families.test_models import MODEL_TYPES
from tests.support import families, tiny

SMALL = ("--prompt-tokens", 8, "--new-tokens", 4, "--repetitions", 2, "--threads", 1)


@pytest.fixture
def run(capsys, monkeypatch):
    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main(["bench", *map(str, arguments)])
        return exit_.value.code, *capsys.readouterr()

    monkeypatch.setattr(bandwidth, "_PROBE_BYTES", 1 << 20)
    return call


def record_passes(model):
    """The tokens and the last logits of each forward pass."""
    passes = []
    model.register_forward_hook(
        lambda _, __, kwargs, output: passes.append((kwargs["input_ids"], output.logits[0, -1].clone())),
        with_kwargs=True,
    )
    return passes


def test_json_has_each_depth_with_the_bytes_of_its_cache(run, moe):
    code, out, err = run(moe.folder, *SMALL, "--depths", "0, 100,0", "--json", "--rules", "reference")
    summary, config = json.loads(out), moe.stock.config
    shallow, deep = summary["results"]
    assert (code, err, shallow["depth"], deep["depth"]) == (0, "", 0, 100)
    values = 2 * config.num_hidden_layers * moe.stock.model.layers[0].self_attn.k_proj.out_features
    assert deep["bytes_per_token"] - shallow["bytes_per_token"] == 100 * values * 4
    assert deep["bytes_per_second"] == deep["bytes_per_token"] * deep["decode"]["median"]
    assert (summary["gpus"], deep["ram_bytes_per_token"]) == ({}, deep["bytes_per_token"])
    assert deep["prefill"].keys() == {"median", "min", "max"}


@pytest.mark.parametrize(("available", "expected"), [(1 << 40, 28e9), (1 << 20, 22e9)])
def test_the_bandwidth_is_the_best_from_before_loading_and_between_decode_runs(
    run, moe, monkeypatch, available, expected
):
    speeds = iter([21e9, 22e9, 20e9, 28e9, 19e9])
    monkeypatch.setattr(bandwidth.BandwidthProbe, "measure", lambda self: next(speeds))
    monkeypatch.setattr(bandwidth, "machine", SimpleNamespace(available_memory=lambda: available))
    assert f"read RAM at up to {expected / 1e9} GB/s" in run(moe.folder, *SMALL, "--speculation", "off")[1]


@pytest.mark.full
def test_speculation_is_measured_apart_from_the_table(run, tmp_path, monkeypatch):
    folder = tiny.saved("qwen3_moe", tmp_path, with_tokenizer=True, max_position_embeddings=2048).folder
    decode, were_on = Benchmark.decode, []
    monkeypatch.setattr(
        Benchmark, "decode", lambda self, n: were_on.append(self._model.speculation.is_on) or decode(self, n)
    )
    code, out, _ = run(folder, *SMALL, "--new-tokens", 40, "--json")
    tasks = json.loads(out)["speculation"]
    assert (code, were_on, [each["task"] for each in tasks]) == (0, [False] * 2, ["code", "prose"])
    assert sum(each["draft_tokens"] for each in tasks) >= sum(each["accepted_tokens"] for each in tasks) > 0
    assert "draft tokens accepted" in run(folder, *SMALL)[1].splitlines()[-1]
    assert "Speculation on" not in run(folder, *SMALL, "--speculation", "off")[1]


@pytest.mark.full
@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize("template", ["{{ raise_exception('a system message is needed') }}", "{% if %}"])
def test_a_failing_chat_template_loses_no_result(run, tmp_path, template):
    folder = tiny.saved("qwen3_moe", tmp_path, with_tokenizer=True).folder
    (folder / "chat_template.jinja").write_text(template)
    code, out, err = run(folder, *SMALL, "--json")
    assert (code, "speculation cannot be measured" in err) == (0, True), err
    assert [len(json.loads(out)[key]) for key in ("results", "speculation")] == [1, 0]


def cache_after_prefill(model_type, tokens, **overrides):
    with torch.no_grad():
        return tiny.stock(tiny.config(model_type, **overrides))(tiny.ids(tokens), use_cache=True).past_key_values


@pytest.mark.parametrize(
    ("model_type", "overrides", "values"),
    [
        ("qwen3_moe", {}, 4 * 20 * 2 * 2 * 16),
        # Two layers keep all but one token of their window.
        ("gpt_oss", {"sliding_window": 8}, 2 * (20 + 7) * 2 * 2 * 16),
        # Three layers have a state of 16 x 16 for each of 4 heads, and 4 inputs of a convolution over 128 channels.
        ("qwen3_next", {}, 20 * 2 * 2 * 16 + 3 * (4 * 16 * 16 + 4 * 128)),
    ],
)
def test_a_stock_cache_is_counted_whole(model_type, overrides, values):
    assert bench.cache_bytes(cache_after_prefill(model_type, 20, **overrides)) == {CPU: 4 * values}


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa"])
def test_an_indexers_keys_are_counted(model_type):
    narrow, wide = (bench.cache_bytes(cache_after_prefill(model_type, 20, index_head_dim=size)) for size in (32, 48))
    assert wide - narrow == {CPU: tiny.LAYERS * 20 * 16 * 4}


@pytest.mark.full
@pytest.mark.parametrize(("model_type", "indexers"), [("deepseek_v32", 3), ("glm_moe_dsa", 2)])
def test_only_the_indexers_keys_grow_in_sparse_layers_that_run_as_modules(model_type, indexers, run, tmp_path):
    stock = families.stock(model_type)
    families.contents(stock).write(path := tmp_path / "model.gguf")
    shallow, deep = json.loads(run(path, *SMALL, "--no-fuse", "--depths", "20,50", "--json")[1])["results"]
    assert deep["bytes_per_token"] - shallow["bytes_per_token"] == 30 * indexers * stock.config.index_head_dim * 4


def test_a_layer_is_counted_whatever_its_names_and_a_shared_tensor_once():
    shared = torch.zeros(1, 2, 3, 4)
    layer = SimpleNamespace(
        keys=shared, values=shared, length=torch.tensor([3]), other={"a": [torch.zeros(1, 5), None]}
    )
    assert bench.layer_bytes(layer) == {CPU: 4 * (24 + 5)}


def test_the_native_layers_cache_counts_as_the_stock_one(moe):
    cache = Benchmark(load(moe.folder, threads=1)[0], 10).cache_after(4)
    assert bench.cache_bytes(cache) == bench.cache_bytes(moe.stock(tiny.ids(15), use_cache=True).past_key_values)


def test_the_table_has_a_row_for_each_depth(run, tmp_path):
    code, out, _ = run(tiny.saved("jamba", tmp_path).folder, *SMALL, "--depths", "0,20")
    heading, shallow, deep = (line.split() for line in out.splitlines()[-5:-2])
    assert (code, heading[:5], shallow[0]) == (0, ["Depth", "Prefill", "8", "Decode", "4"], "0")
    assert deep[:2] == ["20", "-"]  # Mamba layers cannot add a prompt to a cache


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("qwen3_moe", {}), ("deepseek_v3", {}), ("gpt_oss", {"sliding_window": 8}), ("qwen3_next", {})],
)
def test_every_measurement_starts_from_the_same_cache(model_type, overrides, tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "_FILL_CHUNK", 7)
    saved = tiny.saved(model_type, tmp_path, with_tokenizer=True, **overrides)
    model = load(saved.folder, rules="reference", threads=1)[0]
    model.generation_config.eos_token_id = list(range(256))  # must not end a measurement
    benchmark, passes = Benchmark(model, 20), record_passes(model)
    for measure, count, lengths in [(benchmark.decode, 3, [1] * 4), (benchmark.prefill, 5, [5])] * 2:
        passes.clear()
        measure(count)
        assert [ids.shape[1] for ids, _ in passes] == lengths
        whole = torch.cat([benchmark._history, *(ids for ids, _ in passes)], dim=1)
        assert tiny.relative_error(passes[-1][1], saved.stock(whole).logits[0, -1].detach()) < 1e-4


def test_speeds_count_the_right_passes(moe, monkeypatch):
    model = load(moe.folder, threads=1)[0]
    benchmark, passes = Benchmark(model, 10), record_passes(model)
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: len(passes) / 4))
    assert (benchmark.prefill(8), benchmark.decode(1), benchmark.decode(30)) == (32, 4, 4)
    assert len({int(ids) for ids, _ in passes[-30:]}) > 25


@pytest.mark.parametrize("tied", [False, True])
def test_a_token_reads_its_experts_one_embedding_row_and_the_whole_head(tmp_path, tied):
    saved = tiny.saved("qwen3_moe", tmp_path, tie_word_embeddings=tied, vocab_size=320)  # whole panels
    config, weights = saved.stock.config, saved.stock.state_dict()
    experts = sum(tensor.numel() for name, tensor in weights.items() if ".experts." in name)
    others = sum(tensor.numel() for name, tensor in weights.items() if ".experts." not in name and "embed" not in name)
    expected = others + experts * config.num_experts_per_tok // config.num_experts + config.hidden_size
    assert bench.weight_bytes(*plan_pretrained(saved.folder, None, "reference", Options())) == {CPU: 4 * expected}


@pytest.mark.full
@pytest.mark.parametrize("model_type", [case.values[0] for case in MODEL_TYPES])
def test_every_model_says_how_many_experts_are_active(model_type):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny.config(model_type))
    key, experts = next(item for item in model.named_modules() if isinstance(item[1], StockExperts))
    assert 1 <= bench._active_experts(model, key) <= len(experts.down_proj)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *[(("--depths", text), "--depths takes whole numbers") for text in ("", "-1", "8k", "0,,1", "8,000", "1.5")],
        (("--depths", "0,504"), "at a depth of 504 takes a context of 513, and the model's holds 512"),
        (("--new-tokens", 600), "the model's holds 512"),
        (("--prompt-tokens", 0), "--prompt-tokens"),
        (("--repetitions", 0), "--repetitions"),
    ],
)
def test_mistakes_are_found_before_loading(run, moe, no_reads, arguments, words):
    code, out, err = run(moe.folder, *SMALL, *arguments)
    assert (code > 0, out, words in err) == (True, "", True), err


def test_an_interrupt_keeps_the_finished_rows(run, moe, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("ktransformers.diagnostics.bench.can_resume", interrupt)  # the second depth asks
    code, out, err = run(moe.folder, *SMALL, "--depths", "0,20")
    assert (code, out.splitlines()[-1].split()[0], err.strip()) == (130, "0", "")
