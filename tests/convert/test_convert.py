"""`ktransformers convert`, against compressed-tensors' own rounding and stock transformers' loading."""

import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    CompressedTensorsConfig,
)

from ktransformers import KTransformersError, load
from ktransformers.cli.main import main
from ktransformers.convert.conversion import convert
from ktransformers.convert.output import Shard
from ktransformers.errors import KTransformersWarning
from ktransformers.operators.experts import KTransformersExperts, StockExperts
from tests.families.test_models import MODEL_TYPES
from tests.optimize.test_loading import FIXTURES
from tests.support import tiny
from tests.support.quantizers import BlockFp8, CompressedTensors, Gptq, quantized

W4 = ("--to", "w4a16")
ONLY_OURS = "stock transformers cannot load the quantized experts"


@pytest.fixture
def run(capsys):
    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main(["convert", *map(str, arguments)])
        return exit_.value.code, "".join(capsys.readouterr())

    return call


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    tiny.stock(tiny.config("qwen3_moe")).bfloat16().save_pretrained(folder, max_shard_size="200KB")
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def source(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "the söurce")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rewrite(folder, change, **config):
    """Saves the checkpoint again as one file, after `change` has had its tensors."""
    tensors = tensors_in(folder)
    change(tensors)
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def by_the_library(weight, bits, group_size):
    """What compressed-tensors stores for a weight, and what it reads back."""
    return CompressedTensors(dtype=weight.dtype, num_bits=bits, group_size=group_size)(weight)


def assert_rounded_by_the_library(out, original, bits, group_size):
    """Returns the modules that were rounded."""
    written, expected, rounded = tensors_in(out), {}, set()
    for name, tensor in original.items():
        if name in written:
            expected[name] = tensor
        else:
            rounded.add(stem := name.removesuffix(".weight"))
            expected |= {f"{stem}.{key}": part for key, part in by_the_library(tensor, bits, group_size)[0].items()}
    torch.testing.assert_close(written, expected, atol=0, rtol=0)
    return rounded


def load_in_stock(out, kind=AutoModelForCausalLM):
    model, problems = kind.from_pretrained(out, output_loading_info=True)
    assert not problems["missing_keys"]
    tiny.logits(model)  # the first pass decompresses
    return model


def assert_stock_refuses(out):
    for options in (
        {},
        {"ignore_mismatched_sizes": True},
        {"quantization_config": CompressedTensorsConfig(dequantize=True)},
    ):
        with pytest.raises(ValueError, match="fused experts: load with ktransformers"):
            AutoModelForCausalLM.from_pretrained(out, **options)


def assert_stock_holds_the_rounded_model(out, original, bits, group_size, kind=AutoModelForCausalLM):
    model = load_in_stock(out, kind)
    loaded = model.state_dict()
    for name, weight in original.state_dict().items():
        if not torch.equal(loaded[name], weight):
            assert torch.equal(loaded[name].flatten(0, -2), by_the_library(weight.flatten(0, -2), bits, group_size)[1])
        else:
            assert not name.endswith(("gate_up_proj", "experts.down_proj"))
    return model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("bits", [4, 8])
def test_every_stored_value_is_the_librarys(run, source, out, dtype, bits, monkeypatch):
    def with_extremes(tensors):
        tensors |= {name: (tensor + 1e-3 * torch.randn(tensor.shape)).to(dtype) for name, tensor in tensors.items()}
        weight = tensors["model.layers.0.self_attn.q_proj.weight"]
        weight[0], weight[1, :32], weight[2, 5], weight[3, 9] = 0, 1e-7, 6e4, -6e4

    rewrite(source, with_extremes)
    monkeypatch.setattr("ktransformers.weights.tensor.CHUNK_WEIGHTS", 1024)
    monkeypatch.setattr("ktransformers.convert.output._MAX_SHARD_BYTES", 100_000)
    assert run(source, out, "--to", f"W{bits}A16")[0] == 0
    rounded = assert_rounded_by_the_library(out, tensors_in(source), bits, 32)
    assert rounded == {name.removesuffix(".weight") for name in tensors_in(source) if "_proj" in name}
    assert len(list(out.glob("*.safetensors"))) > 1


@pytest.mark.parametrize("model_type", ["deepseek_v3", "mixtral", "qwen2_moe"])
@pytest.mark.parametrize("options", [(*W4,), ("--to", "w8a16", "--experts-only")], ids=" ".join)
def test_stock_transformers_and_we_load_the_same_model(run, tmp_path, out, model_type, options):
    saved = tiny.saved(model_type, tmp_path / "source", with_tokenizer=True, num_hidden_layers=2)
    assert run(saved.folder, out, *options)[0] == 0
    stock = assert_stock_holds_the_rounded_model(out, saved.stock, int(options[1][1]), 32)
    assert tiny.relative_error(tiny.logits(load(out, rules="reference")[0]), tiny.logits(stock)) < 1e-4
    rounded = [name for name in tensors_in(out) if name.endswith("_packed")]
    assert all(".experts." in name for name in rounded) == ("--experts-only" in options)
    assert not any("gate." in name or "lm_head" in name for name in rounded)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_kernels_run_the_result_as_it_is(run, source, out, bits):
    assert run(source, out, "--to", f"w{bits}a16")[0] == 0
    model, stock = load(out)[0], AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    layer = model.model.layers[0]
    for matrix in (layer.self_attn.q_proj.weight.matrix, layer.mlp.experts.cpu_experts.matrices[-1]):
        assert matrix.type.name.startswith(f"INT{bits}_G32")
    assert tiny.relative_error(tiny.logits(model), tiny.logits(stock)) < 0.03  # the fixtures' limit


@pytest.mark.parametrize("options", [(), ("--experts-only",)], ids=str)
@pytest.mark.parametrize(
    "writer",
    [BlockFp8(), CompressedTensors("float-quantized", num_bits=8, type="float", strategy="channel")],
    ids=["block", "channel"],
)
def test_fp8_is_rounded_as_the_bf16_that_it_stands_for(run, tmp_path, out, writer, options):
    floats = tiny.saved("deepseek_v3", tmp_path / "float", num_hidden_layers=2)
    fp8 = quantized(floats, tmp_path / "fp8", lambda _: writer)
    fp8.stock.save_pretrained(tmp_path / "values")
    assert run(fp8.folder, out, *W4, *options)[0] == 0
    values = {name: x.bfloat16() if "_proj" in name else x for name, x in tensors_in(tmp_path / "values").items()}
    assert len(assert_rounded_by_the_library(out, values, 4, 32)) == (24 if options else 40)
    load_in_stock(out)


@pytest.mark.parametrize("writer", [Gptq(), CompressedTensors(num_bits=8, group_size=32)], ids=["gptq", "w8a16"])
def test_integers_are_not_rounded_again(run, moe, tmp_path, out, writer):
    code, text = run(quantized(moe, tmp_path / "source", lambda _: writer).folder, out, *W4)
    assert (code, "is quantized already" in text, out.exists()) == (1, True, False)


def assert_we_run_the_rounded_experts(out, original, bits):
    """`out` has only its experts rounded. This rounds the original's too."""
    for module in original.modules():
        if isinstance(module, StockExperts):
            for name, weight in module.named_parameters(recurse=False):
                if weight.ndim == 3 and "bias" not in name:
                    for matrix in weight.data.mT if module.is_transposed else weight.data:
                        matrix.copy_(by_the_library(matrix.contiguous(), bits, 32)[1])
    assert tiny.relative_error(tiny.logits(load(out, rules="reference")[0]), tiny.logits(original)) < 1e-4
    model = load(out)[0]
    experts = next(module for module in model.modules() if isinstance(module, KTransformersExperts))
    assert experts.cpu_experts.matrices[-1].type.name.startswith(f"INT{bits}_G32")
    return model


@pytest.mark.filterwarnings(f"always:{ONLY_OURS}")
@pytest.mark.parametrize(("model_type", "bits"), [("granitemoe", 4), ("gpt_oss", 8)])
def test_experts_that_stock_loads_only_fused_stay_fused(run, tmp_path, out, model_type, bits):
    saved = tiny.saved(model_type, tmp_path / "source", with_tokenizer=True, num_hidden_layers=2)
    code, text = run(saved.folder, out, "--to", f"w{bits}a16", "--experts-only")
    assert (code, ONLY_OURS in text, "with 32 matrices" in text) == (0, True, True), text
    model = assert_we_run_the_rounded_experts(out, saved.stock, bits)
    assert tiny.relative_error(tiny.logits(model), tiny.logits(saved.stock)) < 0.03
    assert_stock_refuses(out)

    # Version 0.1.0 wrote the same files, with the usual status.
    config = json.loads((out / "config.json").read_text())
    config["quantization_config"]["quantization_status"] = "compressed"
    (out / "config.json").write_text(json.dumps(config))
    assert torch.equal(tiny.logits(load(out)[0]), tiny.logits(model))


def test_fused_experts_are_stored_as_the_library_stores_each_and_the_warning_comes_first(tmp_path, out):
    source = tiny.saved("granitemoe", tmp_path / "source", num_hidden_layers=1).folder
    with pytest.raises(KTransformersWarning, match=ONLY_OURS):
        convert(str(source), str(out), "w4a16", None, False)
    assert not out.exists()
    with pytest.warns(match=ONLY_OURS):
        convert(str(source), str(out), "w4a16", None, False)
    written, stem = tensors_in(out), "model.layers.0.block_sparse_moe.input_linear"
    fused = tensors_in(source)[f"{stem}.weight"]
    for key in ("weight_packed", "weight_scale"):
        assert torch.equal(written[f"{stem}.{key}"], torch.stack([by_the_library(x, 4, 32)[0][key] for x in fused]))
    assert written[f"{stem}.weight_shape"].tolist() == list(fused.shape)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:groups of 32 do not divide", f"always:{ONLY_OURS}")
@pytest.mark.parametrize("model_type", [*(case.values[0] for case in MODEL_TYPES), "llama", "gemma3_text"])
def test_every_model_loads_in_stock_transformers_or_else_in_ours(run, tmp_path, out, model_type):
    saved = tiny.saved(model_type, tmp_path / "source", with_tokenizer=True)
    code, text = run(saved.folder, out, *W4)
    assert code == 0, text
    if ONLY_OURS in text:
        assert not any(".experts.0." in name for name in tensors_in(saved.folder))
        load(out)
        assert_stock_refuses(out)
        assert run(saved.folder, tmp_path / "experts", *W4, "--experts-only")[0] == 0
        assert_we_run_the_rounded_experts(tmp_path / "experts", saved.stock, 4)
    else:
        assert_stock_holds_the_rounded_model(out, saved.stock, 4, 32)


def test_fused_experts_of_a_multimodal_model_are_taken_apart(run, tmp_path, out):
    text = tiny.config("qwen3_5_moe_text").to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    original = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    original.save_pretrained(source := tmp_path / "source", save_original_format=False)
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors_in(source)
    assert run(source, out, *W4)[0] == 0
    assert "model.language_model.layers.0.mlp.experts.7.up_proj.weight_packed" in tensors_in(out)
    assert_stock_holds_the_rounded_model(out, original, 4, 32, AutoModelForImageTextToText)


def test_mtp_layers_stay_float_and_a_kimi_config_becomes_a_stock_one(run, tmp_path, out):
    saved = tiny.saved("deepseek_v3", tmp_path / "source", num_hidden_layers=3)
    rewrite(saved.folder, lambda _: None, num_hidden_layers=2, num_nextn_predict_layers=1, model_type="kimi_k2")
    assert run(saved.folder, out, *W4)[0] == 0
    rounded = assert_rounded_by_the_library(out, tensors_in(saved.folder), 4, 32)
    assert {name.split(".")[2] for name in rounded} == {"0", "1"}
    del saved.stock.model.layers[2]
    assert_stock_holds_the_rounded_model(out, saved.stock, 4, 32)


def test_the_other_files_are_carried_over(run, source, out):
    (source / "additional_chat_templates").mkdir()
    carried = ["LICENSE", "__init__.py", "tiktoken.model", "additional_chat_templates/tools.jinja"]
    for name in [*carried, "pytorch_model.bin", "pytorch_model.bin.index.json", "README.md", "._tokenizer.json"]:
        (source / name).write_text("" if name == "__init__.py" else name)
    out.mkdir(parents=True)
    assert run(source, out, *W4)[0] == 0
    written, original = files_in(out), files_in(source)
    same = {str(name) for name, content in written.items() if original[name] == content}
    assert same == {
        *carried,
        "chat_template.jinja",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert AutoTokenizer.from_pretrained(out).chat_template["default"] == tiny.CHAT_TEMPLATE


def test_widths_that_the_group_size_does_not_divide(run, tmp_path):
    widths = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 192, "tie_word_embeddings": True}
    saved = tiny.saved("llama", tmp_path / "source", num_hidden_layers=2, **widths)
    assert "14 matrices in 4 bits and groups of 64" in run(saved.folder, tmp_path / "fitted", *W4)[1]
    with pytest.warns(match="192 columns of model.layers.0.mlp.down_proj.weight, so 2 such matrices stay float"):
        convert(str(saved.folder), str(tmp_path / "out"), "w4a16", 128, False)
    assert "model.layers.1.mlp.down_proj.weight" in tensors_in(tmp_path / "out")
    assert_stock_holds_the_rounded_model(tmp_path / "out", saved.stock, 4, 128)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda source, out: (source, out, "--to", "w4a8"), "Did you mean 'w4a16'"),
        (lambda source, out: (source, out, *W4, "--group-size", 0), "positive multiple of 32"),
        (lambda source, out: (source, out, *W4, "--group-size", 64), "down_proj.weight. Groups of 32 would"),
        (lambda source, out: (source, source / ".." / source.name, *W4), "the source's own folder"),
        (lambda source, out: (source, source.parent, *W4), "is not empty"),
        (lambda source, out: (source, source / "config.json", *W4), "is not a folder"),
        (lambda source, out: (source, source / "config.json" / "out", *W4), "cannot write to"),
        (lambda source, out: (source, "", *W4), "has no name"),
        (lambda source, out: (source / "nowhere", out, *W4), "no such file or folder"),
        (lambda source, out: (FIXTURES / "mixtral.gguf", out, *W4), "is a GGUF model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_one_line_and_write_nothing(run, source, out, tmp_path, no_reads, arguments, words):
    before = files_in(tmp_path)
    code, text = run(*arguments(source, out))
    assert (code, text.count("\n"), words in text) == (1, 1, True), text
    assert (files_in(tmp_path), out.exists()) == (before, False)


@pytest.mark.parametrize(
    ("model_type", "words"), [("llama4_text", "not on transformers' common interface"), ("llama", "has no experts")]
)
def test_models_without_experts_to_round(run, tmp_path, out, no_reads, model_type, words):
    code, text = run(tiny.saved(model_type, tmp_path / "source").folder, out, *W4, "--experts-only")
    assert (code, words in text, out.exists()) == (1, True, False)


def test_a_non_finite_weight_is_named_and_the_mended_source_converts(run, source, out, sharded):
    for name, value in (("model.layers.1.mlp.experts.3.up_proj.weight", torch.nan), ("model.norm.weight", -torch.inf)):
        rewrite(source, lambda tensors: tensors.update(tensors_in(sharded)) or tensors[name][3].fill_(value))  # noqa: B023
        code, text = run(source, out, *W4)
        assert (code, f"{name} holds a NaN or an infinity" in text) == (1, True)
        assert os.listdir(out) == ["unfinished"]
    assert run(sharded, out, *W4)[0] == 0


def test_too_little_disk_space_is_found_beforehand(run, source, out, no_reads, monkeypatch):
    usage = shutil.disk_usage(source)._replace(free=50_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    code, text = run(source, out, *W4)
    assert (code, "and 50.0 kB is free" in text) == (1, True)


@pytest.fixture
def shards_written(monkeypatch):
    """Put an exception in `failure`, and the second shard raises it when it is half written."""

    class Log(list):
        failure = None

    def write(shard, stream, progress):
        if log.failure and len(log) == 1:
            stream.write(b"half")
            failure, log.failure = log.failure, None
            raise failure
        log.append(real(shard, stream, progress))

    log, real = Log(), Shard.write
    monkeypatch.setattr(Shard, "write", write)
    return log


def assert_nothing_looks_whole(out):
    assert not [*out.rglob("*.safetensors"), *out.rglob("*.json")]
    with pytest.raises(KTransformersError):
        load(out)


@pytest.mark.parametrize(
    ("failure", "code", "words"),
    [(KeyboardInterrupt(), 130, "Interrupted"), (OSError(errno.ENOSPC, "No space left"), 1, "No space left")],
)
def test_an_interrupted_run_resumes(run, source, out, tmp_path, shards_written, failure, code, words):
    shards_written.failure = failure
    result = run(source, out, *W4)
    assert (result[0], words in result[1], "same command resumes" in result[1]) == (code, True, True)
    assert_nothing_looks_whole(out)
    assert run(source, out, *W4)[0] == 0
    assert len(shards_written) == len(list(out.glob("*.safetensors")))  # none twice
    run(source, tmp_path / "at once", *W4)
    assert files_in(out) == files_in(tmp_path / "at once")
    assert "is not empty" in run(source, out, *W4)[1]


def test_only_the_same_conversion_resumes_and_one_at_a_time(run, source, out, shards_written):
    shards_written.failure = KeyboardInterrupt()
    run(source, out, *W4)
    before = files_in(out)
    assert "with other options" in run(source, out, "--to", "w8a16")[1]
    assert "with other options" in run(source, out, *W4, "--experts-only")[1]
    with (out / "unfinished" / "job").open() as job:
        fcntl.flock(job, fcntl.LOCK_EX)
        assert "another conversion is writing" in run(source, out, *W4)[1]
    os.utime(next(source.glob("*.safetensors")), (1, 1))
    assert "from other files" in run(source, out, *W4)[1]
    assert files_in(out) == before


def test_a_run_that_stops_while_moving_its_files_overwrites_nothing(run, source, out, tmp_path, monkeypatch):
    def fail_at_the_config(path, target, real=Path.rename):
        if target.name == "config.json":
            raise KeyboardInterrupt
        return real(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", fail_at_the_config)
        assert run(source, out, *W4)[0] == 130
    (out / "config.json").write_text("mine")
    assert "config.json is in the way" in run(source, out, *W4)[1]
    assert (out / "config.json").read_text() == "mine"
    (out / "config.json").unlink()
    assert run(source, out, *W4)[0] == run(source, tmp_path / "at once", *W4)[0] == 0
    assert files_in(out) == files_in(tmp_path / "at once")


KILLED_IN_THE_SECOND_SHARD = """
import os, signal, sys
from ktransformers.cli.main import main
from ktransformers.convert.output import Shard

def write(shard, stream, progress, real=Shard.write, done=[]):
    done.append(real(shard, stream, lambda _: done and os.kill(os.getpid(), signal.SIGKILL)))

Shard.write = write
main(sys.argv[1:])
"""


@pytest.mark.full
def test_a_killed_run_resumes(run, source, out, tmp_path):
    command = [sys.executable, "-c", KILLED_IN_THE_SECOND_SHARD, "convert", source, out, *W4]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert_nothing_looks_whole(out)
    assert run(source, out, *W4)[0] == run(source, tmp_path / "at once", *W4)[0] == 0
    assert files_in(out) == files_in(tmp_path / "at once")


@pytest.mark.full
@pytest.mark.download
def test_a_real_model_from_the_hub(run, out):
    assert run("HuggingFaceTB/SmolLM2-135M-Instruct", out, "--to", "w8a16")[0] == 0
    model, tokenizer = load(out)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    for each in (model, load_in_stock(out)):
        assert "Paris" in tokenizer.decode(each.generate(**inputs, max_new_tokens=10)[0])
