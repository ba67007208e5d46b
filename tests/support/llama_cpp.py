"""llama.cpp, as a second reader of our GGUF files and as their quantizer."""

import ctypes

import gguf
import torch


def logits(path, ids, **options):
    import llama_cpp

    fp32_cache = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
    model = llama_cpp.Llama(str(path), n_threads=1, n_threads_batch=1, logits_all=True, **fp32_cache, **options)
    try:
        model.eval(ids[0].tolist())
        return torch.tensor(model.scores[None, : ids.shape[1]])
    finally:
        model.close()


def quantize(source, target, kind):
    """`kind` is a file type, such as Q4_K_M."""
    import llama_cpp

    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"].value
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(parameters)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")
    return target
