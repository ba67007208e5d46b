"""Writes the file that speed and accuracy are measured on: granite in llama.cpp's conventions, through its quantizer.

python benchmarks/granite_gguf.py models/granite-Q4_K_M.gguf [--type Q4_K_M]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

sys.path.append(str(Path(__file__).parent.parent))

from tests.support import gguf_writer, llama_cpp

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def tokenizer_keys(folder: Path) -> dict:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    tokens = {index: token for token, index in tokenizer["model"]["vocab"].items()} | added
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    keys = gguf_writer.byte_level_keys([tokens[index] for index in range(len(tokens))], merges, added, "refact")
    return keys | {"tokenizer.chat_template": template}


def write_quantized(path: Path, kind: str) -> None:
    folder = Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"]))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        unquantized = gguf_writer.contents(model, tokenizer_keys(folder)).write(Path(scratch, "bf16.gguf"))
        llama_cpp.quantize(unquantized, Path(scratch, "quantized.gguf"), kind).rename(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", default="Q4_K_M")
    arguments = parser.parse_args()
    write_quantized(arguments.out, arguments.type)
