"""chat, bench and profile with the model on a GPU."""

import json
from types import SimpleNamespace

import pytest
import torch

from ktransformers import load
from ktransformers.chat.messages import Message
from ktransformers.cli.main import main
from ktransformers.diagnostics import bench
from ktransformers.engine.defaults import RequestDefaults
from ktransformers.engine.sampler import Sampler, SamplingParams
from ktransformers.engine.scheduler import Scheduler
from ktransformers.kernels import bandwidth
from tests.gpu.support.rig import lagging
from tests.support import tiny

LAYERS, TOP_K = 1, 2
ON_THE_GPU = ("--device", "cuda", "--threads", 1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    return tiny.saved("qwen3_moe", folder, with_tokenizer=True, num_hidden_layers=LAYERS, eos_token_id=None)


@pytest.fixture
def model(saved):
    return load(saved.folder, device="cuda", threads=1)[0]


@pytest.fixture
def run(saved, capsys, monkeypatch):
    def call(command, *arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main([command, str(saved.folder), *map(str, arguments)])
        out, err = capsys.readouterr()
        assert exit_.value.code == 0, err
        return out

    monkeypatch.setattr(bandwidth, "_PROBE_BYTES", 1 << 20)
    return call


def test_the_sampler_draws_from_bf16_logits_as_from_the_same_values_in_ram(gpu):
    logits, sampling = torch.randn(300).bfloat16(), SamplingParams(repetition_penalty=1.3, top_k=50, top_p=0.9)
    here, there = Sampler(sampling, seed=0), Sampler(sampling, seed=0)
    assert [there.sample(logits.to(gpu.device)) for _ in range(9)] == [here.sample(logits.float()) for _ in range(9)]


@pytest.mark.full
def test_chat_answers_as_generate_does(run, model):
    tokenizer, messages = tiny.tokenizer(), [{"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
    answer = model.generate(ids.to(model.device), max_new_tokens=3)[0, ids.shape[1] :].tolist()
    out = run("chat", *ON_THE_GPU, "--prompt", "Hi", "--max-new-tokens", 3)
    assert out == tokenizer.decode(answer, skip_special_tokens=True) + "\n"


@pytest.mark.full
def test_chunks_are_longer_than_on_the_cpu(model, saved):
    models = (model, load(saved.folder, device="cpu", threads=1)[0])
    assert [Scheduler(each).limits.chunk_tokens for each in models] == [8192, 512]


@pytest.mark.full
def test_a_sampled_conversation_in_chunks_keeps_its_cache(model, saved):
    from ktransformers.chat.conversation import Conversation  # which needs llguidance, unlike the other tests here

    model.generation_config.update(do_sample=True, top_k=20)
    defaults = RequestDefaults(model.generation_config, max_tokens=2, temperature=0)
    chat, logits = Conversation(model, tiny.tokenizer(), defaults, chunk_size=16), []
    chat.reply("Hi" * 24, lambda text: None)
    chat.messages[-1] = Message("assistant", "?")  # so that the cache has to be cut back
    model.register_forward_hook(lambda _, __, output: logits.append(output.logits[0, -1].float().cpu()))
    result = chat.reply("And", lambda text: None).result
    assert result.cached_tokens == 64
    messages = [{"role": each.role, "content": each.content} for each in chat.messages[:-1]]
    ids = tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = tiny.logits(saved.stock, ids.input_ids)[0, -1]
    assert tiny.relative_error(logits[-result.output_tokens], expected) < 0.03  # bf16


@pytest.mark.simulated
def test_clocks_are_read_only_when_the_gpu_is_done(gpu, monkeypatch):
    done = gpu.host_zeros((1,), torch.int64)
    ids, scores = torch.ones(1, 1, dtype=torch.int64, device=gpu.device), torch.zeros(1, 9, device=gpu.device)
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=done.item))
    timer = bench._TokenTimer([5], gpu.device)
    with lagging(gpu):
        done.copy_(ids[0], non_blocking=True)
        timer(ids, scores)
    assert timer.times[-1] == 1


@pytest.mark.full
def test_bench_tells_the_bytes_in_ram_from_those_on_the_gpu(gpu, run, saved):
    flags = (*ON_THE_GPU, "--gpu-experts", 2, "--prompt-tokens", 3, "--new-tokens", 1, "--repetitions", 1)
    summary, config = json.loads(run("bench", *flags, "--depths", "0,8", "--json")), saved.stock.config
    shallow, deep = summary["results"]
    assert summary["gpus"] == {str(gpu.device): gpu.name}
    assert deep["bytes_per_token"] - shallow["bytes_per_token"] == 8 * LAYERS * 2 * config.num_key_value_heads * 16 * 2
    experts = LAYERS * TOP_K * 3 * config.hidden_size * config.moe_intermediate_size * 4 * 6 // 8
    assert deep["ram_bytes_per_token"] == pytest.approx(experts, abs=2 * config.hidden_size * 4)  # and an embedding

    *heading, titles, row = run("bench", *flags).partition("\n\nThese threads")[0].splitlines()
    assert f"GPU:     {gpu.device}, {gpu.name}" in heading
    calibration = summary["calibrations"][str(gpu.device)]
    assert calibration["handoff"] in calibration["handoff_microseconds"]
    assert any(line.lstrip().startswith("hand-off by ") for line in heading)
    assert (titles.endswith("RAM GB/s"), len(row)) == (True, len(titles))


@pytest.mark.full
@pytest.mark.parametrize("flags", [("--gpu-experts", 3), ("--gpu-experts", 0, "--gpu-prefill-threshold", 8)])
def test_profile_counts_the_choices_wherever_the_experts_run(run, tmp_path, flags):
    (tmp_path / "text.txt").write_text(text := "A few words to route")
    counts = []
    for placement in (("--device", "cpu"), (*ON_THE_GPU, *flags)):
        run("profile", tmp_path / "text.txt", "--output", tmp_path / "p.json", *placement)
        counts.append(torch.tensor(list(json.loads((tmp_path / "p.json").read_text())["counts"].values())))
    assert counts[1].sum(1).tolist() == [len(text) * TOP_K] * LAYERS
    assert (counts[1] - counts[0]).abs().sum() <= 2  # in bf16, a routing near-tie may go either way
