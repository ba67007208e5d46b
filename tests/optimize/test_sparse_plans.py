"""Plans of the models with sparse attention, against arithmetic from their published configs and against real peaks."""

import ctypes
import json
import re
from pathlib import Path

import pytest
import torch

from ktransformers.cli.main import main
from ktransformers.engine.scheduler import Scheduler
from ktransformers.kernels.devices import CPU
from ktransformers.optimize.optimize import apply_plan, plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan.needs import CacheReads
from ktransformers.optimize.plan.step_time import dense_bytes
from tests.support import sparse, sparse_checkpoints
from tests.support.engine import ask
from tests.support.sparse import CONTEXT, NARROW, PUBLISHED

GB = 10**9
MODELS = pytest.mark.parametrize("name", PUBLISHED)


@pytest.fixture
def run(capsys, monkeypatch, no_reads):
    def call(path, free, *flags):
        monkeypatch.setattr("ktransformers.machine.available_memory", lambda: free)
        with pytest.raises(SystemExit) as exit_:
            main(["plan", str(path), "--device", "cpu", *map(str, flags)])
        return exit_.value.code, *capsys.readouterr()

    return call


@MODELS
@pytest.mark.full(but=["deepseek_v4"])
def test_the_plan_of_a_published_model(name, run, tmp_path):
    model, path = PUBLISHED[name], sparse.write_published(name, tmp_path)
    code, out, err = run(path, 1000 * GB, "--max-context", CONTEXT, "--json")
    summary = json.loads(out)
    memory = summary["memory"]["cpu"]
    assert (code, err, {each["tier"] for each in summary["tiers"]}) == (0, "", {"native"})
    assert sum(each["disk_bytes"] for each in summary["modules"]) == model.table_bytes
    assert memory["weights"] == pytest.approx(path.stat().st_size - model.table_bytes, rel=2e-3)
    model.assert_cache(memory["cache"], CONTEXT)
    assert summary["decode"]["cache_bytes_at_context"] == 2 * model.values_read
    # The running sequences' states and two spare ones, and a chunk's activations.
    assert 0.5 * GB < memory["working"] - 18 * 4 * model.state_values < 3.5 * GB


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "write", "growth"),
    [
        ("deepseek_v32", sparse_checkpoints.deepseek_v32, 4 / 128),  # each row of a block gets its own scale
        ("glm_moe_dsa", sparse_checkpoints.glm_5_2, 4 / 128),
        ("glm5_next", sparse_checkpoints.glm_5_3_flash, 4 / 128),
        ("qwen4_exp", sparse_checkpoints.qwen3_8_flash_next, 4 / 128),
        ("deepseek_v4", sparse_checkpoints.deepseek_v4_flash, 0),
        ("minimax_m3", sparse_checkpoints.minimax_m3, 3 / 33),  # a scale of one byte becomes an fp32
    ],
)
def test_the_plan_of_a_makers_checkpoint(name, write, growth, run, tmp_path):
    stored, has_head = write(tmp_path).stat().st_size, name != "minimax_m3"
    code, out, err = run(tmp_path, 1000 * GB, "--max-context", CONTEXT, "--json")
    summary = json.loads(out)
    assert (code, err, {each["tier"] for each in summary["tiers"]}) == (0, "", {"native"})
    assert ("mtp" in summary["speculation"]["proposers"]) == has_head
    on_disk, memory = sum(each["disk_bytes"] for each in summary["modules"]), summary["memory"]["cpu"]
    assert on_disk == (320_001_536 * 160 if name == "qwen4_exp" else 0)
    assert memory["weights"] == pytest.approx((stored - on_disk) * (1 + growth), rel=4e-3)
    without_head = json.loads(run(tmp_path, 1000 * GB, "--max-context", CONTEXT, "--speculation", "off", "--json")[1])
    PUBLISHED[name].assert_cache(without_head["memory"]["cpu"]["cache"], CONTEXT)


@pytest.mark.full
@pytest.mark.parametrize("name", ["deepseek_v4", "glm_moe_dsa"])
def test_working_memory_is_the_same_for_any_context(name, run, tmp_path):
    path = sparse.write_published(name, tmp_path)
    plans = (json.loads(run(path, 1000 * GB, "--max-context", each, "--json")[1]) for each in (8192, CONTEXT))
    assert len({plan["memory"]["cpu"]["working"] for plan in plans}) == 1


@pytest.mark.full
def test_an_ngram_table_takes_no_ram_and_a_token_reads_its_rows(run, tmp_path):
    path = sparse.write_published("qwen4_exp", tmp_path)
    code, out, _ = run(path, path.stat().st_size - 15 * GB)
    assert (code, out.count("28.8 GB on disk"), out.count("On disk: 28.8 GB")) == (0, 1, 1)

    model, plan = plan_pretrained(path, None, None, Options(device="cpu"))
    weights = sum(each.bytes for key, each in plan.placements.items() if not key.endswith((".experts", "embed_tokens")))
    assert dense_bytes(model, plan.placements)[CPU] - weights == 2560 * 144 // 256 + 16 * 90


@pytest.mark.full
@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "qwen4_exp"])
def test_the_advice_for_too_long_a_context_works(name, run, tmp_path):
    path = sparse.write_published(name, tmp_path)
    memory = json.loads(run(path, 1000 * GB, "--max-context", CONTEXT, "--json")[1])["memory"]["cpu"]
    free = memory["weights"] + memory["cache"] // 2 + memory["working"] // 4
    code, _, err = run(path, free, "--max-context", CONTEXT)
    flags = re.search(r"It fits with (--max-context \d+)", err)[1]
    assert (code, run(path, free, *flags.split())[0]) == (1, 0)


@pytest.mark.parametrize(
    ("name", "length", "values"),
    [
        ("deepseek_v32", 2048, 2048 * 576),  # nothing is scored while all tokens are selected
        ("deepseek_v32", 2049, 2048 * 576 + 2049 * 128),
        ("deepseek_v4", 100, (2 * 100 + 25) * 512),
        ("qwen4_exp", 4099, (2048 + 3) * 2 * 512 + 1024 * 128),  # with the unfinished entry's tokens
        ("minimax_m3", 4099, (4099 + 15 * 128 + 3) * 4 * 256 + 4099 * 128),  # its own block is one of the 16
    ],
)
def test_what_a_token_reads_of_the_cache(name, length, values, tmp_path):
    path = sparse.write_hollow(NARROW[name](), tmp_path / "narrow.gguf")
    model, plan = plan_pretrained(path, None, None, Options(device="cpu"))
    assert CacheReads(model, plan.tiers.native_specs).at(length) == {CPU: 2 * values}


@pytest.mark.full
def test_bench_counts_the_selected_entries_and_the_indexers_keys(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ktransformers.kernels.bandwidth._PROBE_BYTES", 1 << 20)
    contents = NARROW["glm_moe_dsa"]()
    contents.keys["attention.indexer.top_k"] = 32
    flags = "--depths 100,300 --prompt-tokens 2 --new-tokens 2 --repetitions 1 --speculation off --json"
    with pytest.raises(SystemExit):
        main(["bench", str(sparse.write_hollow(contents, tmp_path / "narrow.gguf")), *flags.split()])
    shallow, deep = json.loads(capsys.readouterr().out)["results"]
    assert deep["bytes_per_token"] - shallow["bytes_per_token"] == 200 * 128 * 2


def resident_peak(work):
    """How far the process grows meanwhile. The native steps' memory is not torch's."""

    def status(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


@MODELS
@pytest.mark.full
def test_a_long_prefill_stays_within_the_working_memory_that_was_counted(name, tmp_path):
    contents, length = NARROW[name](), 6144
    contents.keys["attention.indexer.top_k"] //= 4  # for speed
    path = sparse.write_hollow(contents, tmp_path / "narrow.gguf")
    empty, plan = plan_pretrained(path, None, None, Options(device="cpu", speculation="off"))
    model = apply_plan(empty, plan, empty.config)
    scheduler = Scheduler(model, max_context=length + 64, max_running=1, chunk_size=2048)
    limits, ids = scheduler.limits, torch.randint(1, 256, [length], generator=torch.Generator().manual_seed(0))
    ask(scheduler, [0] * 8, 2)
    peak = resident_peak(lambda: ask(scheduler, ids.tolist(), 1))
    assert limits.working_bytes / 8 < peak <= limits.working_bytes + limits.cache_bytes
