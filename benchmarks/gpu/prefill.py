"""Long prompts: streaming the experts against the PCIe rate, and the peak of VRAM against the plan."""

import gc
from functools import partial

import torch

from benchmarks.gpu import models, targets
from benchmarks.gpu.context import Cases, Context, Skip
from benchmarks.gpu.events import Figures
from benchmarks.gpu.models import Model
from ktransformers.kernels.gpu.streaming import link_rate
from ktransformers.optimize.optimize import apply_plan

GIB = 1 << 30
FREE_BYTES = 23 * GIB  # an RTX 4090's, with no desktop on it
PROMPT_TOKENS = 32_000


def cases(context: Context) -> Cases:
    deepseek, qwen3 = (model.scaled(context) for model in (models.DEEPSEEK_V3, models.QWEN3))
    measure = long_prompt if context.is_warm_up else peak_vram  # a warm-up shares the GPU, so it must not fill it
    return {
        "VRAM, DeepSeek-V3": partial(measure, context, deepseek),  # first, so that loading the kernels counts
        "streaming, DeepSeek-V3": partial(streaming, context, context.size(deepseek, qwen3)),
        "VRAM, Qwen3": partial(measure, context, qwen3),
    } | models.writing(context, models.DEEPSEEK_V3)


@torch.no_grad()
def streaming(context: Context, model: Model) -> Figures:
    """The experts' bytes over the time of the whole prefill, attention and all."""
    rate, loaded = link_rate(context.gpu), models.load(context, model, gpu_experts=0, gpu_prefill_threshold=2)

    def share(tokens: int) -> float:
        seconds = context.seconds(partial(loaded, models.random_ids(loaded, 1, tokens), logits_to_keep=1))
        return model.expert_bytes() / seconds / rate

    short, long = context.size((1024, 4096), (2, 3))
    return {"PCIe GB/s": rate / 1e9, targets.STREAMING.name: share(short), f"the same at {long} tokens": share(long)}


def peak_vram(context: Context, model: Model) -> Figures:
    """With all but FREE_BYTES taken. The peak counts torch's reserve, and what the driver and libraries take."""
    device = context.gpu.device
    gc.collect()
    torch.cuda.empty_cache()
    surplus = torch.cuda.mem_get_info(device)[0] - context.size(FREE_BYTES, context.gpu.free_memory() - 1024)
    ballast = torch.empty(max(0, surplus), dtype=torch.uint8, device=device)
    torch.cuda.reset_peak_memory_stats(device)
    free, reserved = torch.cuda.mem_get_info(device)[0], torch.cuda.memory_reserved(device)
    allocated = torch.cuda.memory_allocated(device)

    figures = long_prompt(context, model)
    outside_torch = free - torch.cuda.mem_get_info(device)[0] - (torch.cuda.memory_reserved(device) - reserved)
    peak = (torch.cuda.max_memory_reserved(device) - reserved + outside_torch) / GIB
    del ballast
    return figures | {
        "free GiB": free / GIB,
        "peak GiB": peak,
        "peak GiB in tensors": (torch.cuda.max_memory_allocated(device) - allocated) / GIB,
        targets.VRAM.name: peak / figures["planned GiB"],
    }


def long_prompt(context: Context, model: Model) -> Figures:
    """Generates after one, with half of the experts on the GPU and the others streamed."""
    tokens = context.size(1024 if context.is_warm_up else PROMPT_TOKENS, 2)
    options = {"max_context": PROMPT_TOKENS + 768, "gpu_experts": model.sizes.experts // 2, "gpu_prefill_threshold": 2}
    empty, plan = models.planned(context, model, **options)
    if not (budget := plan.budgets[context.gpu.device]).fits:
        raise Skip("this machine's GPU has too little free memory for the model")
    loaded = apply_plan(empty, plan, empty.config)
    ids = models.random_ids(loaded, 1, tokens)
    loaded.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=2, max_new_tokens=2, do_sample=False)
    return {"planned GiB": budget.total / GIB}
