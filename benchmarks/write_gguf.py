"""Writes the files that speed and accuracy are measured on, in llama.cpp's conventions. A file's name says which.

python benchmarks/write_gguf.py models/NAME.gguf...

granite-Q4_K_M  the real granite, through llama.cpp's quantizer; or any other file type
qwen3moe        12 layers of Qwen3-30B-A3B's geometry, with random weights in the types of Q4_K_M
deepseek2       8 of DeepSeek-V3's layers at V2-Lite's widths, likewise
gptoss          6 layers of gpt-oss-20b's geometry, with MXFP4 experts and Q8_0 elsewhere
qwen35moe       8 layers of Qwen3.5-35B-A3B's geometry, likewise
qwen35moe-mtp   the same with an MTP head
gemma4          6 layers of gemma-4-26B-A4B's geometry, of which the last is global, likewise
nemotron_h_moe  the first 9 layers of Nemotron-3-Nano-30B-A3B's geometry, likewise
glm5            2 of GLM-5's MoE layers with their indexers, and half of their experts, likewise
deepseek4       3 layers of DeepSeek-V4-Flash, one of each kind, with half of their experts in MXFP4 and Q8_0 elsewhere
qwen4exp        4 layers of Qwen3.8-Flash-Next with half of their experts, and an n-gram table of 1 GB
experts-IQ2_XS  4 layers of qwen3moe, whose experts have this or any other tensor type
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import gguf
import torch
from engines import GRANITE
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

sys.path.append(str(Path(__file__).parent.parent))

import random_models

from tests.support import gguf_writer, llama_cpp


def tokenizer_keys(size: int | None = None) -> dict:
    """Granite's tokenizer, padded or cut to `size` tokens."""
    folder = Path(snapshot_download(GRANITE, allow_patterns=["*.json"]))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    known = {index: token for token, index in tokenizer["model"]["vocab"].items()} | added
    tokens = [known.get(index, f"[PAD{index}]") for index in range(size or len(known))]
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    kept = set(tokens)
    merges = [pair for pair in merges if kept.issuperset([*pair.split(" "), pair.replace(" ", "")])]
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    keys = {"tokenizer.chat_template": template, "tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.eos_token_id": 0}
    return gguf_writer.byte_level_keys(tokens, merges, added, "refact") | keys


def write_granite(path: Path, kind: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    unquantized = gguf_writer.contents(model, tokenizer_keys()).write(path.with_name("unquantized.gguf"))
    llama_cpp.quantize(unquantized, path, kind)


def halved(sizes: random_models.Sizes) -> random_models.Sizes:
    """With all of their experts, even these few layers would not fit in memory once for each engine."""
    return sizes._replace(experts=sizes.experts // 2, vocabulary=random_models.SMALL_VOCABULARY)


def write(path: Path) -> None:
    match path.stem.split("-"):
        case ["granite", kind] if f"MOSTLY_{kind}" in gguf.LlamaFileType.__members__:
            return write_granite(path, kind)
        case ["qwen3moe"]:
            model = random_models.qwen3moe(layers=12)
        case ["deepseek2"]:
            model = random_models.deepseek2(layers=8)
        case ["gptoss"]:
            model = random_models.gptoss(layers=6)
        case ["qwen35moe"]:
            model = random_models.qwen35moe(layers=8)
        case ["qwen35moe", "mtp"]:
            model = random_models.qwen35moe(layers=8, has_mtp=True)
        case ["gemma4"]:
            model = random_models.gemma4(layers=6)
        case ["nemotron_h_moe"]:
            model = random_models.nemotron_h_moe(layers=9)
        case ["glm5"]:
            model = random_models.glm5(layers=2, sizes=halved(random_models.GLM_5))
        case ["deepseek4"]:
            model = random_models.deepseek4(ratios=[0, 4, 128], sizes=halved(random_models.DEEPSEEK_V4_FLASH))
        case ["qwen4exp"]:
            model = random_models.qwen4exp(4, halved(random_models.QWEN38_FLASH_NEXT), ngram_rows=700_000)
        case ["experts", kind] if kind in gguf.GGMLQuantizationType.__members__:
            model = random_models.qwen3moe(layers=4, expert_type=kind)
        case _:
            raise SystemExit(f"{path.name} is none of the names that --help lists")
    model.keys |= tokenizer_keys(model.keys["vocab_size"])
    random_models.write(model, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    for path in parser.parse_args().files:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # so that `make` never sees half a file
            write(Path(scratch, path.name))
            Path(scratch, path.name).rename(path)


if __name__ == "__main__":
    main()
