"""Files that would take hours or all memory are refused. Each is just beyond a limit, or far beyond it."""

import os
import struct

import pytest

from ktransformers import KTransformersError, load, optimize_and_load_gguf
from ktransformers.optimize.rules.yaml_lines import read_yaml

UINT8, STRING, ARRAY = 0, 8, 9


def laughs(first, following):
    return f"- &a0 {first}\n" + "".join(
        f"- &a{n + 1} {following.format(', '.join([f'*a{n}'] * 9))}\n" for n in range(20)
    )


def rule(name):
    return f"- {{match: {{name: '{name}'}}, replace: {{class: default}}}}\n"


RULE_FILES = {
    "alias bomb": (laughs("[x]", "[{}]"), "over 50,000 values, with its aliases written out"),
    "merge bomb": (laughs("{x: 1}", "{{<<: [{}]}}"), "over 50,000 values"),
    "text bomb": (laughs("x" * 4096, "[{}]"), "over 1,048,576 characters"),
    "alias in itself": ("- &a [*a]", "the alias *a lies inside what it names"),
    "deep": ("[" * 33 + "]" * 33, "nests more than 32 deep"),
    "deep by aliases": ("- &a0 []\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(40)), "nests more than 32"),
    "long value": (rule("x" * 4097), "a value has over 4,096 characters"),
    "long file": ("#" * (2**20 + 1), "over 1 MiB"),
    "many rules": (rule("x").replace("- ", "- &a ") + "- *a\n" * 2000, "2,000"),
    "large pattern": (rule("((a{999}){999}){999}"), "over 4,096 parts"),
    "slow pattern": (rule("(.?|..?)*(.|..)*(.*)*\\1\\2\\3[^a-z0-9._]"), "takes over 1 s to search for"),
    "half a character": ('- "\\ud800"', "no valid str"),
    "beyond Unicode": ('- "\\U00110000"', "broken YAML"),
    "huge number": ("- 0x" + "f" * 4000, "no valid int"),
}


@pytest.mark.parametrize("name", RULE_FILES)
def test_a_rule_file(name, moe, rules, no_reads):
    text, words = RULE_FILES[name]
    with pytest.raises(KTransformersError, match=r"rule\.yaml") as error:
        optimize_and_load_gguf(moe.empty(), rules(text))
    assert words in str(error.value)
    assert len(str(error.value)) < 500


def test_yaml_at_the_limits_is_read(rules):
    assert str(read_yaml(rules("[" * 32 + "]" * 32))) == "[" * 32 + "]" * 32
    assert read_yaml(rules("x" * 4096)) == "x" * 4096


def text(content):
    return struct.pack("<Q", len(content)) + content


def header(tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def with_key(kind, value, key=b"key"):
    return header(keys=1) + text(key) + struct.pack("<I", kind) + value


def array(kind, count):
    return struct.pack("<IQ", kind, count)


HEADERS = {
    "tensors": (header(tensors=131_073), "131,073 tensors, and the limit is 131,072"),
    "keys": (header(keys=16_385), "16,385 metadata keys, and the limit is 16,384"),
    "items": (with_key(ARRAY, array(STRING, 4_194_305)), "4,194,305 array items"),
    "arrays": (with_key(ARRAY, array(ARRAY, 16_385)), "16,385 arrays in arrays"),
    "nesting": (with_key(ARRAY, array(ARRAY, 1) * 5000), "nest"),
    "name": (with_key(UINT8, b"", b"k" * 65_536), "a name has 65,536 bytes"),
    "dimension": (header(tensors=1) + text(b"t") + struct.pack("<IQQ", 2, 0, 2**31), "a dimension of 2,147,483,648"),
    "shards": (with_key(STRING, text(b"many"), b"split.count"), "split.count is 'many', not a whole number"),
    "alignment": (with_key(ARRAY, array(UINT8, 10**6), b"general.alignment"), "its alignment is [0, 0,"),
}


@pytest.mark.parametrize("name", HEADERS)
def test_a_gguf_header(name, tmp_path):
    content, words = HEADERS[name]
    (path := tmp_path / "model.gguf").write_bytes(content)
    os.truncate(path, 2**32)
    with pytest.raises(KTransformersError, match=r"model\.gguf") as error:
        load(path)
    assert words in str(error.value)
    assert len(str(error.value)) < 500
