"""Drops CUDA graphs while others live on, whose replays must not read memory that went with those."""

import gc
from functools import cache, partial

import torch
from transformers import DynamicCache, PreTrainedModel

from benchmarks.gpu import models
from benchmarks.gpu.context import Cases, Context
from ktransformers.compat import CACHE_KEYWORD
from ktransformers.kernels.self_check import require_close
from ktransformers.runtime.gpu_resources import GRAPH_SIZES
from ktransformers.runtime.kv_cache.spec import MAX_DECODE_TOKENS

# As many graphs are kept as there are padded sizes. So one more size drops the first, and the next captures after that.
BATCH_SIZES = sorted({*GRAPH_SIZES, 5, MAX_DECODE_TOKENS + 1, MAX_DECODE_TOKENS + 2})
TOLERANCE = 0.03


def cases(context: Context) -> Cases:
    model = models.DEEPSEEK.shortened().scaled(context)  # MLA's graphs call cuBLAS, which keeps a workspace
    options = {"gpu_experts": model.sizes.experts // 2, "max_context": 16384, "threads": models.SHARING_THREADS}
    load = partial(models.load, context, model, **options)
    first, (sizes, again) = cache(load), context.size((BATCH_SIZES, 8), ([1], 1))

    def outlive() -> None:
        second = load()
        check_decode(context, second, 1)
        first.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()
        check_decode(context, second, 1)

    def check(size: int) -> None:
        check_decode(context, first(), size)

    return {
        **{f"batch {size}": partial(check, size) for size in sizes},
        f"batch {again} again": partial(check, again),
        "a second model outlives the first": outlive,
    }


@torch.no_grad()
def check_decode(context: Context, model: PreTrainedModel, batch: int) -> None:
    """Against a prefill of the same tokens, which uses no graph."""
    ids, kv_cache = models.random_ids(model, batch, context.size(5, 2)), DynamicCache(config=model.config)
    decoded = [model(piece, **{CACHE_KEYWORD: kv_cache}).logits for piece in ids.split(1, dim=1)]
    require_close("the decode", torch.cat(decoded, dim=1), model(ids).logits, TOLERANCE, "median row")
