"""Families that share little with gguf_writer.py's have a file here, which is named after their `model_type`.

It defines:

- `CASES`, as in families.py. They get its depth, context length and token ids, but no epsilon or RoPE.
  The shared tests run 24 tokens, so every window, top-k budget and compression size must be well below that.
- `contents(model, tokenizer_keys)`, as in gguf_writer.py.
- Perhaps `AS_RELEASED` and `MAKERS_KEYS`, as in tests/families/test_llama_cpp_converter.py.
- `save_as_published(model, folder)`, if the converter cannot read what `save_pretrained` writes.
- Perhaps `LLAMA_CPP_TOLERANCES`, for cases in which llama.cpp approximates a function.
- Perhaps `LLAMA_CPP_OPTIONS`, for cases that it runs rightly only with some.
- Perhaps `CONVERTED_RULES`, if the converter's file holds weights that our kernels would not run exactly.
- Perhaps `prepare(model)`, for tensors that `tiny.stock` cannot make up, such as tables of integers.
"""

import pkgutil
from importlib import import_module

OWN = {module.name: import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)}


def joined(name):
    """All the files' tables of that name."""
    return {case: values for module in OWN.values() for case, values in getattr(module, name, {}).items()}
