"""Fuzzes a parser, guided by coverage. Anything but a result or a KTransformersError is a finding.

pip install --target .venv/atheris atheris
PYTHONPATH=.venv/atheris python -m tests.reliability.fuzz gguf|rules [libFuzzer's flags]

The corpus and the findings are kept in build/fuzz/. Name a finding's file to run just that.
"""

import argparse
import os
import random
import re
import struct
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris

with atheris.instrument_imports(include=["yaml"]):
    import yaml  # noqa: F401

import gguf
from torch import nn

from tests.support import tiny

with atheris.instrument_imports(include=["ktransformers"]):
    from ktransformers import KTransformersError
    from ktransformers.families import config_from_gguf
    from ktransformers.legacy.rules import load_translated_rules
    from ktransformers.loading.tokenizer_gguf import tokenizer_from_gguf
    from ktransformers.optimize.rules import classes
    from ktransformers.optimize.rules import rule_file as rules
    from ktransformers.weights.files import LocalFile
    from ktransformers.weights.gguf_file import read_gguf

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
LIMITS = ["-max_total_time=600", "-timeout=10", "-rss_limit_mb=2048"]


class Gguf:
    """An input is the header of a lone file or a first shard. What is accepted goes on to a config and a tokenizer."""

    FILE_BYTES = 1 << 21  # room for the fixtures' tensors
    FLAGS = ("-max_len=16384",)
    KEY = re.compile(rb"(?<=\0{7})[a-z0-9]+(\.[a-z_]+)+(?=[\0-\x0c]\0{3})")

    def __init__(self, folder):
        first, *others = sorted(FIXTURES.glob("qwen3_moe-*.gguf"))
        self.path = folder / first.name
        for shard in others:
            (folder / shard.name).symlink_to(shard)
        names = [name for group in vars(gguf.Keys).values() if isinstance(group, type) for name in vars(group).values()]
        self.words = [name for name in names if isinstance(name, str) and re.fullmatch(r"[\w{}]+\.[\w.]+", name)]

    def seeds(self):
        yield b"GGUF" + struct.pack("<IQQ", 3, 0, 0)
        for path in FIXTURES.glob("*.gguf"):
            yield path.read_bytes()[: gguf.GGUFReader(path).data_offset]

    def run(self, data):
        self.path.write_bytes(data)
        with suppress(KTransformersError):
            read_gguf(LocalFile(self.path))
        os.truncate(self.path, self.FILE_BYTES)
        with suppress(KTransformersError):
            model = read_gguf(LocalFile(self.path))
            for tensor in model.tensors.values():
                assert 0 < tensor.offset <= tensor.offset + tensor.nbytes <= tensor.file.fetch().stat().st_size
            with suppress(KTransformersError):
                config_from_gguf(model)
            tokenizer_from_gguf(model)

    def mutate(self, data, size, rng):
        """Gives a key a value of any type. Changing bytes alone would nearly always break all that follows."""
        if rng.random() < 0.6 or not (keys := list(self.KEY.finditer(data, 24))):
            return atheris.Mutate(data, size)
        key = rng.choice(keys)[0]
        if rng.random() < 0.3:
            key = rng.choice(self.words).format(arch=key.decode().split(".")[0], id=0).encode()
        hidden = b"%03d" % rng.randrange(1000) + key[3:]
        rest = data[24:].replace(self._string(key), self._string(hidden))
        kind = rng.randrange(13)
        count = (int.from_bytes(data[16:24], "little") + 1) % 2**64
        entry = self._string(key) + struct.pack("<I", kind) + self._value(kind, rng)
        return (data[:16] + struct.pack("<Q", count) + entry + rest)[:size]

    def _value(self, kind, rng):
        if kind == gguf.GGUFValueType.STRING:
            return self._string(rng.choice([b"", b"llama", b"gpt2", b"yarn", b"a b", b"{{", rng.randbytes(3)]))
        if kind == gguf.GGUFValueType.ARRAY:
            kind = rng.randrange(13)
            count = rng.choice([0, 1] if kind == gguf.GGUFValueType.ARRAY else [0, 1, 2, 384])
            return struct.pack("<IQ", kind, count) + b"".join(self._value(kind, rng) for _ in range(count))
        code = "BbHhIif?..Qqd"[kind]
        if code in "fd":
            return struct.pack(code, rng.choice([0, 1, 4, -1, 0.5, 1e38, 1e-45, float("inf"), float("nan")]))
        size = struct.calcsize(code)
        return (rng.choice([0, 1, 2, 3, 4, -1, 1 << rng.randrange(64)]) % 256**size).to_bytes(size, "little")

    @staticmethod
    def _string(text):
        return struct.pack("<Q", len(text)) + text


class Rules:
    """An input is a rule file. What is accepted is matched against some modules."""

    FLAGS = ("-max_len=1024",)
    KEYS = ("lm_head", "model.layers.10.self_attn.kv_a_proj_with_mqa", "model.layers.3.mlp.experts")
    TAGS = "null bool int float binary timestamp omap pairs set str seq map merge value"
    VALUES = (
        *(f"!!{tag} {value}" for tag in TAGS.split() for value in ("''", "1", "[]", "{=: x}", "[{a: b}]")),
        *("&a [1]", "&a {name: x}", "*a", "{<<: *a}", "[*a, *a]", "~", ".nan", "1:2.5", "0x1f", "2020-01-01", "="),
        *(r'"\0"', r'"\ud800"', r'"\U00110000"', "'~x/y'", "'(.|..)*'", "'(a{9}){9}'", "'(?i)(?<=a)rotary'"),
        *("torch.ops.a.B", "torch.classes.a.B", "typing.Any", "{1: cuda}", "npu:0", "0-3,7"),
    )

    def __init__(self, folder):
        self.path, self.config, self.module = folder / "rule.yaml", tiny.config("mixtral"), nn.Identity()
        self.words = [*self.VALUES, "weights: ", "rules:", "layers: ", "transfer_map: ", "<<: ", "? ", "---", "%YAML "]
        for text in self.seeds():
            self.run(text)
        # A rule file imports what it names, and importing a module at random may run anything.
        classes._import = sys.modules.get

    def seeds(self):
        yield b"weights: a/b\nrules:\n- &a {match: {layers: [1, 2-]}, replace: {}}\n- {<<: *a, recursive: false}\n"
        for path in (*rules.SHIPPED.glob("*.yaml"), *FIXTURES.glob("legacy_rules/*.yaml")):
            yield from re.findall(rb"(?m)^- .*\n(?: .*\n)*", path.read_bytes())

    def run(self, data):
        self.path.write_bytes(data)
        try:
            rule_file = load_translated_rules(self.path, self.config)
            for key in self.KEYS:
                rule_file.rule_for(key, self.module)
        except KTransformersError as error:
            assert str(self.path).encode() in str(error).encode()

    def mutate(self, data, size, rng):
        """Replaces a whole value."""
        if rng.random() < 0.7 or not (values := list(re.finditer(rb"(?<=: )[^\n{},]+", data))):
            return atheris.Mutate(data, size)
        start, end = rng.choice(values).span()
        return (data[:start] + rng.choice(self.VALUES).encode() + data[end:])[:size]


def main():
    targets = {"gguf": Gguf, "rules": Rules}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parser", choices=targets)
    arguments, flags = parser.parse_known_args()
    warnings.simplefilter("ignore")

    kept = ROOT / "build/fuzz" / arguments.parser
    (kept / "corpus").mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=kept) as folder:
        target = targets[arguments.parser](Path(folder))
        for number, seed in enumerate(target.seeds()):
            (kept / f"corpus/seed-{number}").write_bytes(seed)
        entries = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in target.words)
        (kept / "words").write_text("".join(f'"{entry}"\n' for entry in entries))
        if all(flag.startswith("-") for flag in flags):
            flags.append(str(kept / "corpus"))
        ours = [*LIMITS, *target.FLAGS, f"-dict={kept}/words", f"-artifact_prefix={kept}/", "-print_final_stats=1"]
        atheris.Setup(
            [sys.argv[0], *ours, *flags],
            target.run,
            custom_mutator=lambda data, size, seed: target.mutate(data, size, random.Random(seed)),
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
