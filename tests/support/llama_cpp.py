"""llama.cpp, as a second reader of our GGUF files, as their quantizer and converter, and for its test data."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch

SOURCE = Path(__file__).parents[2] / ".venv/llama.cpp"
needs_source = pytest.mark.skipif(not SOURCE.exists(), reason="needs llama.cpp's source: make .venv/llama.cpp")

# The converter knows only real tokenizers, so it is told to take any for byte-level BPE. All else is its own doing.
_CONVERT = """
import sys
import convert_hf_to_gguf
from conversion.base import TextModel
from conversion.gemma import Gemma4Model

TextModel.no_mtp = True  # as --no-mtp, which it takes only for some families. Stock models have no MTP head.
TextModel.get_vocab_base_pre = lambda self, _: "glm4" if self.hparams["model_type"].startswith("glm") else "qwen2"
TextModel._set_vocab_sentencepiece = TextModel._set_vocab_glm = TextModel._set_vocab_gpt2
Gemma4Model.set_vocab = TextModel._set_vocab_gpt2
for folder in sys.argv[1:]:
    sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", f"{folder}.gguf"]
    convert_hf_to_gguf.main()
"""


def convert(folders):
    """Writes FOLDER.gguf beside each. It takes a process of its own, as it has its own version of gguf-py."""
    command = [sys.executable, "-c", _CONVERT, *folders]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(SOURCE / "gguf-py"), os.getenv("PYTHONPATH", "")])}
    result = subprocess.run(command, cwd=SOURCE, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def logits(path, ids, **options):
    import llama_cpp

    fp32_cache = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
    model = llama_cpp.Llama(str(path), n_threads=1, n_threads_batch=1, logits_all=True, **fp32_cache, **options)
    try:
        model.eval(ids[0].tolist())
        return torch.tensor(model.scores[None, : ids.shape[1]])
    finally:
        model.close()


def vocabulary(path):
    import llama_cpp

    return llama_cpp.Llama(str(path), vocab_only=True, verbose=False)


def quantize(source, target, kind):
    """`kind` is a file type, such as Q4_K_M."""
    import llama_cpp

    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"].value
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(parameters)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")
    return target
