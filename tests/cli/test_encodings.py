"""Text reaches the model as it was written, or is refused with the name of its file."""

import io
import re

import pytest

from ktransformers import KTransformersError, load_tokenizer
from ktransformers.cli.main import main
from ktransformers.optimize.plan.expert_profile import read_expert_profile
from ktransformers.optimize.rules.rule_file import load_rules
from ktransformers.optimize.rules.yaml_lines import read_yaml
from tests.weights.test_sources import save_own_files

CHINESE, JAPANESE = "请把这句话翻译成英文。", "いくつかの層について"
NOT_UTF8 = {
    "gbk": CHINESE.encode("gbk"),
    "shift-jis": JAPANESE.encode("shift_jis"),  # some of its bytes are control characters in UTF-8
    "cp1252": "Füße".encode("cp1252"),
    "cut": CHINESE.encode()[:-1],
}
UTF16 = {"utf-16": CHINESE.encode("utf-16"), "utf-16 without a BOM": "Hello".encode("utf-16-le")}


@pytest.mark.parametrize("kind", NOT_UTF8 | UTF16)
@pytest.mark.parametrize("origin", ["prompt.txt", "standard input", "--prompt"])
def test_a_prompt_that_is_not_utf8_is_refused(tmp_path, monkeypatch, capsys, origin, kind):
    content = (NOT_UTF8 | UTF16)[kind]
    (file := tmp_path / "prompt.txt").write_bytes(content)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    arguments = {
        "prompt.txt": ["--prompt_file", str(file)],
        "standard input": [],
        "--prompt": ["--prompt", content.decode(errors="surrogateescape")],
    }
    with pytest.raises(SystemExit, match="1"):
        main(["chat", str(tmp_path), *arguments[origin]])
    assert re.search(f"{origin} is not .* Save it as UTF-8", capsys.readouterr().err)


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_a_template_is_refused_by_name_until_it_is_saved_as_utf8(tmp_path, encoding):
    save_own_files(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(CHINESE, encoding)
    with pytest.raises(KTransformersError, match=r"chat_template\.jinja is not UTF-8 .* Save it as UTF-8"):
        load_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(CHINESE, "utf-8-sig")
    assert load_tokenizer(tmp_path).chat_template == CHINESE


@pytest.mark.parametrize("kind", NOT_UTF8)
def test_a_rule_files_comments_may_be_in_any_encoding_but_not_its_values(rules, kind):
    text = NOT_UTF8[kind]
    assert read_yaml(rules(b"# %b\na: %b # %b\n" % (text, CHINESE.encode(), text))) == {"a": CHINESE}
    with pytest.raises(KTransformersError, match=r"yaml:2: a value is not UTF-8\. Save the file as UTF-8"):
        read_yaml(rules(b"a: 1\nb: %b\n" % text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "cp1252"])
def test_stored_rule_files_keep_their_paths_and_no_break_spaces(rules, tmp_path, encoding):
    (tmp_path / "José").mkdir()
    text = "\ufeff" * (encoding != "cp1252") + "weights:\r\n\xa0\xa0./José:Q4_K_M\r\n"
    assert load_rules(rules(text.encode(encoding))).weights == tmp_path / "José:Q4_K_M"


def test_a_cut_rule_file_in_utf16_is_refused(rules):
    with pytest.raises(KTransformersError, match=r"yaml is not valid UTF-16.* Save it as UTF-8"):
        read_yaml(rules("a: 12".encode("utf-16")[:-1]))


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_a_profiles_other_members_may_be_in_any_encoding(tmp_path, encoding):
    (tmp_path / "p.json").write_text(f'{{"note": "{CHINESE}", "version": 1, "counts": {{"a": [1, 2]}}}}', encoding)
    assert read_expert_profile(tmp_path / "p.json", {"a": 2}) == {"a": [1, 2]}
