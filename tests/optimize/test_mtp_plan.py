"""Where an MTP head is found, what it costs, and that no head keeps a model from loading unless it was asked for."""

import copy
import re
import shutil
from itertools import cycle

import pytest
import torch

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.cli.main import main
from ktransformers.errors import KTransformersWarning, OptionError
from ktransformers.kernels import devices
from ktransformers.kernels.devices import CPU
from ktransformers.optimize.optimize import apply_plan, plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan.report import describe_speculation, report_speculation
from ktransformers.weights.gguf_file import gguf_models, mtp_head_for
from ktransformers.weights.tensor import FileTensor
from tests.support import families, hub, mtp, tiny
from tests.support.engine import prompt
from tests.support.gguf_writer import Contents

TOKENS = prompt(20)
CASE = "glm4_moe"
ONE_TOKEN = ("--prompt", "Hi", "--max-new-tokens", 1)


def plan(source, **options):
    return plan_pretrained(source, None, None, Options(threads=1, **options))[1]


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_:
        main([*map(str, arguments)])
    printed = capsys.readouterr()
    assert exit_.value.code == 0, printed.err
    return printed


def assert_drafts_as_reference(model):
    published = mtp.Published(CASE)
    actual = mtp.draft_logits(model, TOKENS, published.hidden_states(TOKENS[:-1]), 2)
    torch.testing.assert_close(actual, published.draft_logits(TOKENS, 2), atol=2e-4, rtol=1e-4)


def head_contents():
    """Of an mtp-*.gguf. The head's layer is written as the last one of a copy of the model."""
    published = mtp.Published(CASE)
    carrier = copy.deepcopy(published.stock)
    carrier.model.layers[2] = published.layer.mtp_block
    contents, layer = families.contents(carrier), published.layer
    tensors = {n.replace("blk.2.", "blk.3."): t for n, t in contents.tensors.items() if n[:5] not in ("blk.0", "blk.1")}
    parts = {"enorm": layer.enorm, "hnorm": layer.hnorm, "eh_proj": layer.eh_proj, "shared_head_norm": layer.post_norm}
    tensors |= {f"blk.3.nextn.{name}.weight": part.weight.detach() for name, part in parts.items()}
    return Contents(contents.architecture, contents.keys | {"block_count": 4, "nextn_predict_layers": 1}, tensors)


@pytest.fixture
def apart(tmp_path):
    """The model's GGUF, and the head's beside it."""
    model = families.contents(families.stock(CASE)).write(tmp_path / "m-F32.gguf")
    return model, head_contents().write(tmp_path / "mtp-m-F32.gguf")


def test_the_head_is_counted_unread_and_shares_the_models_ends(tmp_path, monkeypatch):
    published = mtp.Published(CASE)
    with monkeypatch.context() as patch:
        patch.delattr(FileTensor, "_read_runs")
        with_head, without = plan(published.save(tmp_path)), plan(tmp_path, speculation="ngram")
    size = with_head.bytes_by_device()[CPU] - without.bytes_by_device()[CPU]
    assert size == pytest.approx(sum(tensor.nbytes for tensor in published.head.values()), rel=0.02)
    assert "n-grams and the MTP head (" in describe_speculation(report_speculation(with_head))

    model, plain = mtp.load(tmp_path, speculation="auto"), mtp.load(tmp_path, speculation="off")
    head = model.speculation.proposer._head
    assert head.lm_head.weight.matrix is model.lm_head.weight.matrix
    assert head.embed_tokens.weight.matrix is model.model.embed_tokens.weight.matrix
    assert repr(model) == repr(plain)
    assert dict(model.named_parameters()).keys() == dict(plain.named_parameters()).keys()
    assert plain.speculation.proposer is None
    assert_drafts_as_reference(copy.deepcopy(model))


@pytest.mark.full
def test_the_users_rules_do_not_reach_the_head(tmp_path):
    """Here the model's ends are dense, so the head packs its own."""
    (rules := tmp_path / "rules.yaml").write_text(
        "- match: {class: ktransformers.operators.experts.StockExperts}\n"
        "  replace: {class: ktransformers.operators.experts.KTransformersExperts}\n"
    )
    assert_drafts_as_reference(mtp.load(mtp.Published(CASE).save(tmp_path / "model"), rules))


@pytest.mark.full
def test_a_file_beside_the_model(apart, tmp_path):
    model, head = apart
    for source in (model, tmp_path, f"{tmp_path}:F32"):
        assert_drafts_as_reference(mtp.load(source))
    (tmp_path / "F32").mkdir()
    (tmp_path / "MTP").mkdir()
    model, head = model.rename(tmp_path / "F32/m-F32.gguf"), head.rename(tmp_path / "MTP/m-F32-MTP.gguf")
    assert [report_speculation(plan(source))["mtp"] for source in (model, tmp_path)] == [str(head)] * 2
    with pytest.raises(KTransformersError, match="holds only an MTP head"):
        plan(head)


@pytest.mark.full
def test_a_lone_model_in_a_folder_called_mtp_is_no_head(apart, tmp_path):
    (tmp_path / "models/MTP").mkdir(parents=True)
    model = apart[0].rename(tmp_path / "models/MTP/m-F32-MTP.gguf")
    for source in (tmp_path / "models", f"{tmp_path}/models:F32"):
        assert str(plan(source).checkpoint.stored) == str(model)


@pytest.mark.full
def test_the_head_in_a_later_shard(tmp_path):
    head, model = head_contents(), families.contents(families.stock(CASE))
    own = {name: tensor for name, tensor in head.tensors.items() if name.startswith("blk.")}
    for number, tensors in enumerate([model.tensors, own]):
        shard = Contents(head.architecture, head.keys, tensors)
        split = {"split.no": number, "split.count": 2, "split.tensors.count": len(model.tensors) + len(own)}
        shard.keys = shard.keys | split
        shard.write(tmp_path / f"m-0000{number + 1}-of-00002.gguf")
    assert_drafts_as_reference(mtp.load(tmp_path))


@pytest.mark.full
def test_experts_from_a_second_source(apart, tmp_path):
    published = mtp.Published(CASE)
    published.head = {name: tensor for name, tensor in published.head.items() if ".experts." not in name}
    assert_drafts_as_reference(mtp.load(published.save(tmp_path / "checkpoint"), expert_weights=apart[0]))


@pytest.mark.full
def test_on_the_hub_the_head_is_downloaded_only_to_be_used(apart, tmp_path, monkeypatch):
    with hub.serving({file.name: file.read_bytes() for file in apart}, tmp_path / "cache", monkeypatch) as server:
        assert plan(hub.REPOSITORY).mtp
        mtp.load(hub.REPOSITORY, speculation="ngram")
        assert server.downloaded == {"m-F32.gguf"}

        model, planned = plan_pretrained(hub.REPOSITORY, None, None, Options(threads=1))
        server.before_answering = lambda method, path: 404 if "mtp-" in path else None
        with pytest.warns(KTransformersWarning, match="the MTP head cannot be loaded: cannot download .* without it"):
            assert apply_plan(model, planned, model.config).speculation.proposer is None
        server.before_answering = lambda method, path: None
        assert_drafts_as_reference(mtp.load(hub.REPOSITORY))


@pytest.fixture
def on_hub(tmp_path, monkeypatch):
    """A checkpoint whose head has a file of its own."""
    folder = mtp.Published(CASE).save(tmp_path / "published", "mtp.safetensors")
    with hub.serving(
        {each.name: each.read_bytes() for each in folder.iterdir()}, tmp_path / "cache", monkeypatch
    ) as it:
        yield it


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:stock transformers cannot load")
def test_commands_that_decode_nothing_leave_the_head_alone(on_hub, tmp_path, capsys):
    on_hub.before_answering = lambda method, path: paths.append(path)
    paths, text = [], tmp_path / "text.txt"
    text.write_text("Some words to route.")
    run(capsys, "profile", hub.REPOSITORY, text, "--output", tmp_path / "profile.json", "--threads", 1)
    run(capsys, "convert", hub.REPOSITORY, tmp_path / "converted", "--to", "w8a16")
    assert paths and not [path for path in paths if "mtp" in path]

    shutil.copy(tmp_path / "published/mtp.safetensors", tmp_path / "converted")  # as the docs advise
    assert mtp.load(tmp_path / "converted").speculation.proposer


@pytest.mark.full
def test_a_required_head_is_downloaded_while_the_model_is_as_it_was(on_hub):
    model, planned = plan_pretrained(hub.REPOSITORY, None, None, Options(threads=1, speculation="mtp"))
    before, on_hub.before_answering = repr(model), lambda method, path: 404 if "mtp" in path else None
    with pytest.raises(KTransformersError, match=r"cannot download .*mtp\.safetensors"):
        apply_plan(model, planned, model.config)
    assert repr(model) == before
    assert optimize_and_load_gguf(model, threads=1, speculation="ngram").speculation.ngram


@pytest.mark.full
@pytest.mark.filterwarnings("always")
def test_chat_does_not_announce_a_head_that_has_failed_to_load(on_hub, capsys):
    """Its header is read in ranges, and only a download starts with HEAD."""
    on_hub.before_answering = lambda method, path: 404 if "mtp" in path and method == "HEAD" else None
    err = run(capsys, "chat", hub.REPOSITORY, "--threads", 1, *ONE_TOKEN).err
    assert "Speculation: n-grams; the MTP head has failed to load" in err


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("Q-35B-UD-Q4_K_M.gguf", ["mtp-Q-35B-BF16.gguf", "mtp-Q-35B-Q8_0.gguf", "mtp-Q-35B-Q4_0.gguf"], 2),
        ("Q6_K/Q-Q6_K-00001-of-00002.gguf", ["mtp-Q.gguf", "MTP/Q-Q8_0-MTP.gguf"], 1),
        ("Q-MTP-Q4_0.gguf", ["other-Q4_0.gguf", "mtp-other-Q4_0.gguf", "mtp-Q-Q8_0.gguf"], 2),
        ("finetune-Q4_0.gguf", ["finetune-Q8_0.gguf", "mtp-base-Q8_0.gguf"], 1),
        ("finetune-Q4_0.gguf", ["base-Q8_0.gguf", "mtp-base-Q8_0.gguf"], None),
        ("Q-Q4_0.gguf", ["Q-Q8_0-MTP.gguf", "MTP/Q-Q8_0.gguf"], None),  # whole models that have kept their heads
    ],
)
def test_which_file_is_the_models_head(model, others, expected):
    head = mtp_head_for(model, [model, *others])
    assert head == (None if expected is None else others[expected])
    assert head not in gguf_models([model, *others])


def assert_left_out(source, cause):
    """Warnings are errors here."""
    planned = plan(source)
    assert planned.mtp is None and planned.ngram and cause in planned.speculation_note
    with pytest.raises(OptionError, match="speculation='mtp' cannot be honoured") as refusal:
        plan(source, speculation="mtp")
    assert cause in str(refusal.value)


def test_a_model_without_a_head(tmp_path):
    families.stock(CASE).save_pretrained(tmp_path / "glm")
    assert_left_out(tmp_path / "glm", "the model's files have no MTP head")
    families.stock("olmoe").save_pretrained(tmp_path / "olmoe")
    assert not plan(tmp_path / "olmoe").speculation_note
    with pytest.raises(OptionError, match="no MTP head is supported for a OlmoeForCausalLM"):
        plan(tmp_path / "olmoe", speculation="mtp")
    with pytest.raises(OptionError, match="the weights that the model holds include no MTP head"):
        optimize_and_load_gguf(tiny.stock(families.config(CASE)), speculation="mtp")


@pytest.mark.full
def test_the_refusal_names_a_file_that_would_be_found(apart, tmp_path):
    """Beside a second model, a head with neither's name is meant for none."""
    model, head = apart
    shutil.copy(model, tmp_path / "other-F32.gguf")
    head = head.rename(tmp_path / "mtp-base.gguf")
    with pytest.raises(OptionError, match="Without that option, n-grams") as refusal:
        plan(model, speculation="mtp")
    head.rename(tmp_path / re.search(r"there is no (\S+) beside them", str(refusal.value))[1].replace("*", "any"))
    assert plan(model, speculation="mtp").mtp


@pytest.mark.full
def test_the_head_above_the_working_directory(apart, tmp_path, monkeypatch):
    (tmp_path / "F32").mkdir()
    apart[0].rename(tmp_path / "F32/m-F32.gguf")
    monkeypatch.chdir(tmp_path / "F32")
    assert plan("m-F32.gguf").mtp


DAMAGES = {
    "missing": lambda tensor: None,
    "too small": lambda tensor: tensor[..., :1],
    "flat": lambda tensor: tensor.flatten()[:8],
    "a scalar": lambda tensor: tensor.flatten()[0],
}


@pytest.mark.full
@pytest.mark.parametrize(("case", "stacked"), [("deepseek_v3", False), ("qwen3_5_moe_text", True)])
def test_any_damaged_safetensor_leaves_the_head_out(case, stacked, tmp_path):
    whole = mtp.Published(case, stacked).head
    names = [name for name in whole if ".experts." not in name or stacked or ".experts.1." in name]
    for name, damage in zip(names, cycle(DAMAGES)):
        published = mtp.Published(case, stacked)
        if (damaged := DAMAGES[damage](published.head.pop(name))) is not None:
            published.head[name] = damaged
        planned = plan(published.save(tmp_path))
        assert planned.mtp is None and "MTP head" in planned.speculation_note, name


@pytest.mark.full
def test_a_damaged_file_beside_the_model(apart):
    model, head = apart
    names = [name for name in head_contents().tensors if name.startswith("blk.") and "head_norm" not in name]
    for name, damage in zip(names, cycle(["missing", "flat"])):
        contents = head_contents()
        if (damaged := DAMAGES[damage](contents.tensors.pop(name))) is not None:
            contents.tensors[name] = damaged
        contents.write(head)
        assert plan(model).mtp is None, name
    head.write_bytes(head.read_bytes()[:-100])
    assert_left_out(model, "mtp-m-F32.gguf is truncated")
    families.contents(families.stock("qwen3_moe")).write(head)
    assert_left_out(model, "its architecture is 'qwen3moe'")
    families.contents(families.stock(CASE)).write(head)
    assert_left_out(model, "holds no head for a model of 3 layers")


def test_the_error_names_the_makers_tensor(tmp_path):
    published = mtp.Published("qwen3_next")
    del published.head["mtp.pre_fc_norm_hidden.weight"]
    assert_left_out(published.save(tmp_path), "lacks the tensor mtp.pre_fc_norm_hidden.weight")


@pytest.mark.full
def test_a_head_that_does_not_fit(tmp_path, monkeypatch):
    roomy = plan(mtp.Published(CASE).save(tmp_path))
    weights, head = roomy.bytes_by_device()[CPU] - roomy.mtp.bytes, roomy.mtp.bytes
    monkeypatch.setattr(devices, "available_memory", lambda device: weights + head // 2)
    assert "so it is loaded only with speculation='mtp'" in plan(tmp_path).speculation_note
    assert mtp.load(tmp_path, speculation="auto").speculation.proposer is None
    with pytest.raises(KTransformersError, match="The MTP head's part is"):
        mtp.load(tmp_path)
    monkeypatch.setattr(devices, "available_memory", lambda device: weights + 3 * head)
    assert plan(tmp_path).mtp and not plan(tmp_path, max_context=256).mtp


@pytest.mark.full
def test_the_head_gives_way_to_a_context_that_fits_only_without_it(tmp_path, monkeypatch, capsys):
    """It takes less than half of what the weights and the cache leave, and working memory needs the rest."""
    flags = mtp.Published(CASE).save(tmp_path), "--quantize", "q8_0", "--threads", 1, "--max-context", 256
    head = plan(tmp_path, quantize="q8_0").mtp.bytes

    def fits(available, *more):
        monkeypatch.setattr(devices, "available_memory", lambda device: available)
        with pytest.raises(SystemExit) as exit_:
            main(["plan", *map(str, flags), *more])
        capsys.readouterr()
        return exit_.value.code == 0

    least = next(size for size in range(head, 100 * head, head // 2) if fits(size, "--speculation", "ngram"))
    assert plan(tmp_path, quantize="q8_0", max_context=256).mtp and not fits(least, "--speculation", "mtp")
    assert "does not fit beside the cache" in run(capsys, "plan", *flags).out
    assert "does not fit beside the cache" in run(capsys, "chat", *flags, *ONE_TOKEN).err
