"""The flags of `python -m sglang.launch_server`, for `ktransformers serve`."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ktransformers.errors import KTransformersError
from ktransformers.legacy.launch import table
from ktransformers.legacy.launch.table import (
    Action,
    Flag,
    Line,
    OwnFlags,
    Table,
    apply,
    each,
    idle,
    name_model,
    read,
    refused,
    renamed,
)

if TYPE_CHECKING:
    from ktransformers.weights.sources import StoredModel

_FLOATS = ("BF16", "F16", "F32")
_INT4_WORDS = "INT4 as GPTQ and AWQ pack it"

# The formats that go with each. The first method that takes a format is the one to advise.
METHODS = {
    "LLAMAFILE": ("GGUF",),
    "BF16": _FLOATS,
    **dict.fromkeys(("FP8", "FP8_PERCHANNEL", "MXFP8"), ("FP8",)),
    "MXFP4": ("MXFP4",),
    **dict.fromkeys(("RAWINT4", "AMXINT4", "MOE_INT4"), ("INT4",)),
    **dict.fromkeys(("AMXINT8", "MOE_INT8"), ("INT8",)),
    **dict.fromkeys(("GPTQ_INT4", "SYCL_GPTQ_INT4"), (_INT4_WORDS,)),
}
_CONVERSIONS = {"INT4": "w4a16", "INT8": "w8a16"}


def check_method(method: str | None, stored: "StoredModel") -> None:
    if method is None:
        return
    held, (expected, *_) = _experts_format(stored), METHODS[method]
    if held in METHODS[method]:
        return
    fitting = next((name for name, formats in METHODS.items() if held in formats), None)
    advice = f"Give --kt-method {fitting}, or none," if fitting else "Give no --kt-method"
    advice += " to run them as they are"
    if held in (*_FLOATS, "FP8") and expected in _CONVERSIONS:
        advice += f", or round them with `ktransformers convert --to {_CONVERSIONS[expected]} --experts-only`"
    raise KTransformersError(
        f"--kt-method {method} is for {expected}, but the experts in {stored} are {held}. {advice}."
    )


def _experts_format(stored: "StoredModel") -> str:
    """That of most of their weights."""
    from ktransformers.weights import quantized
    from ktransformers.weights.safetensors_file import ROUTED_EXPERTS, SafetensorsModel

    if not isinstance(stored, SafetensorsModel):
        return "GGUF"
    experts = {name: tensor for name, tensor in stored.tensors.items() if ROUTED_EXPERTS in name} or stored.tensors
    weights = Counter[str]()
    for tensor in quantized.fold(experts, stored.quantization_config()).values():
        weights[tensor.type.name.partition("_G")[0]] += tensor.rows * tensor.columns
    [(held, _)] = weights.most_common(1)
    return _INT4_WORDS if held == "INT4" and any(name.endswith(".qweight") for name in experts) else held


_PORT = "30000"
_BACKENDS = {"auto": "auto", "flashinfer": "flashinfer", "triton": "triton", "torch": "torch", "torch_native": "torch"}
_OTHER_BACKENDS = (
    *("aiter", "ascend", "compressed", "cutlass_mla", "dsa", "dsv4", "dual_chunk_flash_attn", "fa3", "fa4", "flashmla"),
    *("flex_attention", "intel_amx", "intel_xpu", "nsa", "trtllm_mha", "trtllm_mla", "wave"),
)
_PROFILE = "the GPU keeps each layer's first experts, or the most used of an --expert-profile"
_TEMPLATE = "the chat template says how calls and reasoning are written"


def translate(words: Iterable[str], own: OwnFlags) -> Line:
    """A line that has none of their flags is ours, and so nothing in it shrinks."""
    line, found = read("serve", words, FLAGS, own)
    is_whole_line = not line.operands and any(usage.startswith("--kt-") for usage in found)
    apply(FLAGS, line, found)
    if found:
        _choose_attention(line)
    if is_whole_line and line.get("--port") is None:
        line.translated["--port"] = _PORT
    return line


def _choose_attention(line: Line) -> None:
    """The flag has the same name here, but other values."""
    name = "--attention-backend"
    if (value := line.get(name)) is None:
        return
    line.own = [flag for flag in line.own if flag[0] != name]
    backend = Flag(name, value).choice([*_BACKENDS, *_OTHER_BACKENDS])
    if backend in _BACKENDS:
        _wish("attention_backend", lambda flag: _BACKENDS[backend])(line, Flag(name))
    else:
        line.note_idle(Flag(f"{name} {backend}"), "a GPU runs the first of flashinfer, triton and torch that works")


def _wish(option: str, read_value: Callable[[Flag], object]) -> Action:
    """Sets an option, which may then shrink to fit the plan."""

    def wish(line: Line, flag: Flag) -> None:
        if line.give(flag, f"--{option.replace('_', '-')}", read_value(flag)):
            line.wishes[option] = flag.name

    return wish


def _amount(flag: Flag) -> int:
    return flag.count(least=0)


def _is_the_model(line: Line, flag: Flag) -> bool:
    return any(_resolved(model) == _resolved(flag.value) for model in line.operands)


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _take_experts(line: Line, flag: Flag) -> None:
    if not _is_the_model(line, flag):
        line.give(flag, "--expert-weights", flag.value)


def _take_tokenizer(line: Line, flag: Flag) -> None:
    if not _is_the_model(line, flag):
        refused("the tokenizer is the model's own. Put its files into the model's folder")(line, flag)


def _state_method(line: Line, flag: Flag) -> None:
    line.method = flag.choice(METHODS)


def _share_experts(line: Line, flag: Flag) -> None:
    """Every layer gets the same share."""
    from ktransformers.families.routing import EXPERT_COUNT_NAMES
    from ktransformers.weights.sources import ModelSource

    share = flag.number(0, 1)
    file = (
        ModelSource(line.operands[0], line.get("--revision")).repository.find("config.json") if line.operands else None
    )
    config = file.read_json() if file else {}
    config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    if not isinstance(experts := next(filter(None, map(config.get, EXPERT_COUNT_NAMES)), None), int):
        raise KTransformersError(f"{flag.name} needs a config.json that counts the experts. Give --kt-num-gpu-experts.")
    _wish("gpu_experts", lambda flag: round(share * experts))(line, flag)


def _place_experts(line: Line, flag: Flag) -> None:
    if flag.choice(("uniform", "frequency", "front-loading", "random")) != "uniform":
        line.note_idle(flag, _PROFILE)


def _set_chunk(line: Line, flag: Flag) -> None:
    if flag.value == "-1":
        line.note_idle(Flag(f"{flag.name} -1"), "a long prompt is always read in chunks")
    else:
        line.give(flag, "--chunk-size", flag.count())


def _set_context(line: Line, flag: Flag) -> None:
    context, total = flag.count(), line.get("--max-total-tokens")
    if total is not None and context > Flag("--max-total-tokens", total).count():
        line.notes.append(f"{flag.name} {context} shrinks to at most {total}, which is --max-total-tokens.")
    else:
        line.give(flag, "--max-context", context)


FLAGS: Table = {
    "--model-path|--model PATH": name_model,
    "--tokenizer-path PATH": _take_tokenizer,
    "--kt-weight-path PATH": _take_experts,
    "--kt-method NAME": _state_method,
    "--kt-numa-nodes ID...": table.use_nodes,
    "--kt-threadpool-count N": table.use_pools,
    "--kt-cpuinfer N": table.use_threads,
    "--kt-num-gpu-experts N": _wish("gpu_experts", _amount),
    "--kt-gpu-experts-ratio SHARE": _share_experts,
    "--kt-max-deferred-experts-per-token N": _wish("deferred_experts", _amount),
    "--kt-enable-dynamic-expert-update": _wish("refresh_gpu_experts", lambda flag: None),
    "--kt-gpu-prefill-token-threshold N": renamed("--gpu-prefill-threshold", _amount),
    "--kt-expert-placement-strategy NAME": _place_experts,
    "--chunked-prefill-size N": _set_chunk,
    "--context-length N": _set_context,
    "--disable-cuda-graph": renamed("--no-use-cuda-graph", lambda flag: None),
    # Without meaning here.
    "--trust-remote-code": idle("a model's own code is never run"),
    "--mem-fraction-static|--mem-fraction SHARE": idle("a GPU is filled by plan, from the memory that is free"),
    "--tensor-parallel-size|--tp-size|--tp N": idle("the visible GPUs get whole layers, unless --device names one"),
    "--enable-mixed-chunk": idle("prompts and answers always share a step"),
    "--max-prefill-tokens N": idle("--chunked-prefill-size limits a step"),
    "--disable-shared-experts-fusion": idle("shared experts never join the routed ones"),
    "--disable-radix-cache": idle("the prefix cache is always on"),
    "--quantization NAME": idle("the files say their format, and --quantize rounds floats"),
    "--init-expert-location FILE": idle(_PROFILE),
    "--record-kt-gpu-expert-distribution": idle("`ktransformers profile` counts the experts' use"),
    "--random-seed N": idle("a request gives its own seed"),
    "--log-level NAME": idle("standard error gets one line a request"),
    **each("--tool-call-parser NAME, --reasoning-parser NAME", idle(_TEMPLATE)),
    **each("--enable-metrics, --enable-cache-report", idle("that is always on")),
    **each("--enable-p2p-check, --disable-custom-all-reduce", idle("no layer is split between GPUs")),
    **each("--dtype NAME, --kv-cache-dtype NAME", idle("the device decides the type of activations and of the cache")),
    **each("--cuda-graph-bs N..., --cuda-graph-max-bs N", idle("a graph is captured for each batch size as it occurs")),
    **each(
        "--fp8-gemm-backend NAME, --moe-runner-backend NAME, --sampling-backend NAME, --grammar-backend NAME",
        idle("there is only one"),
    ),
    **each(
        "--watchdog-timeout N, --skip-server-warmup, --sleep-on-idle, --disable-overlap-schedule, --page-size N",
        idle("it tunes SGLang's scheduler"),
    ),
    **each(
        "--speculative-algorithm NAME, --speculative-draft-model-path PATH, --speculative-num-steps N, "
        "--speculative-eagle-topk N, --speculative-num-draft-tokens N",
        idle("there is no speculative decoding"),
    ),
    **each("--enable-lora, --lora-backend NAME", idle("no adapter is loaded")),
    # Leaving these out would change the answers.
    **each(
        "--lora-paths PATH..., --kt-lora-path PATH, --kt-expert-lora-path PATH",
        refused("adapters are not loaded. Merge it into the weights, and serve those"),
    ),
    "--json-model-override-args JSON": refused("make the change in the model's config.json"),
}
