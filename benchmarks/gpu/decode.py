"""Whole models through `model.generate`: each placement against the CPU alone, and the CPU on more and more threads."""

from functools import cache, partial

import torch
from transformers import DynamicCache, PreTrainedModel

from benchmarks.gpu import models, targets
from benchmarks.gpu.context import Cases, Context, Skip
from benchmarks.gpu.events import Figures
from benchmarks.gpu.models import Model
from ktransformers import machine
from ktransformers.compat import CACHE_KEYWORD
from ktransformers.diagnostics.bench import Benchmark
from ktransformers.families import family_of
from ktransformers.kernels.self_check import require_close
from ktransformers.runtime.forward_batch import BatchEntry, ForwardBatch
from ktransformers.runtime.gpu_resources import calibrations
from ktransformers.runtime.kv_cache.manager import KVCacheManager, StockLayers
from ktransformers.runtime.kv_cache.spec import BLOCK_SIZE, Capacity
from ktransformers.runtime.model_runner import ModelRunner

THREADS = (1, 2, 4, 8, 16)
STEP_TOKENS = (1, 2, 4, 8, 16)  # a token and its drafts
TOLERANCE = 0.1  # of the median position's logits: the CPU rounds activations to int8, and the GPU to bf16


def qwen3(context: Context) -> Cases:
    return placements(context, models.QWEN3.scaled(context)) | models.writing(context, models.QWEN3)


def deepseek(context: Context) -> Cases:
    cases = placements(context, models.DEEPSEEK.scaled(context))
    if context.is_simulated:  # where the others would only repeat Qwen3's, slowly
        return dict(list(cases.items())[:2])
    return cases | models.writing(context, models.DEEPSEEK)


def placements(context: Context, model: Model) -> Cases:
    others = {
        "all on the GPU": {"gpu_experts": model.sizes.experts},
        "half of the experts on the GPU": {"gpu_experts": model.sizes.experts // 2},
        "hybrid, without graphs": {"gpu_experts": 0, "use_cuda_graph": False},
        "hybrid, with deferred experts": {"gpu_experts": 0, "deferred_experts": context.size(3, 1)},
    }
    return {
        "the CPU alone": lambda: on_cpu(context, model)[1],
        "hybrid": partial(on_gpu, context, model, targets.HYBRID.name, gpu_experts=0),
        **{
            case: partial(on_gpu, context, model, "decode over the CPU alone", **options)
            for case, options in others.items()
        },
        "hybrid, verifying drafts": partial(verification, context, model),
    }


def scaling(context: Context) -> Cases:
    """The most threads first, since one thread takes longest."""
    counts = context.size(THREADS, THREADS[:2])
    return {f"threads={count}": partial(on_threads, context, count) for count in reversed(counts)}


@cache
def on_cpu(context: Context, model: Model) -> tuple[list[torch.Tensor], Figures]:
    loaded = models.load(context, model, device="cpu")
    return logits(context, loaded), speeds(context, loaded)


def on_gpu(context: Context, model: Model, ratio: str, **options: object) -> Figures:
    expected, alone = on_cpu(context, model)
    loaded = models.load(context, model, **options)
    if "deferred_experts" not in options:  # which changes the model
        for phase, *pair in zip(("the prefill", "the decode"), logits(context, loaded), expected, strict=True):
            require_close(phase, *pair, TOLERANCE, "median row")
    figures = speeds(context, loaded)
    chosen = "; ".join(map(str, calibrations(loaded).values()))
    return figures | {ratio: figures["decode tokens/s"] / alone["decode tokens/s"], "measured at load": f"({chosen})"}


@torch.no_grad()
def verification(context: Context, model: Model) -> Figures:
    """Each step has new random tokens, which share fewer experts than a real draft's would."""
    loaded = models.load(context, model, gpu_experts=0)
    runner = ModelRunner.for_engine(loaded, family_of(loaded.base_model))
    kv_cache = KVCacheManager(runner.cache_specs(), Capacity(BLOCK_SIZE), StockLayers(), runner.gpu_pools())
    kv_cache.allocate(sequence := kv_cache.new_sequence(), 0, BLOCK_SIZE)

    def step(tokens: int) -> None:
        ids = torch.randint(loaded.config.vocab_size, (tokens,))
        runner.execute(ForwardBatch([BatchEntry(sequence, 0, tokens, is_decoding=True)], ids))

    counts = context.size(STEP_TOKENS, STEP_TOKENS[1:2])
    return {f"ms for a step of {count}": 1e3 * context.seconds(partial(step, count), rounds=9) for count in counts}


def on_threads(context: Context, count: int) -> Figures:
    if count > (cpus := len(machine.usable_cpus())):
        raise Skip(f"this machine has {cpus} CPUs")
    benchmark = Benchmark(models.load(context, models.QWEN3.scaled(context), device="cpu", threads=count), 0)
    return {
        "decode tokens/s": context.median(partial(benchmark.decode, context.size(8, 2))),
        "prefill tokens/s": context.median(partial(benchmark.prefill, context.size(32 * count, 8)), rounds=1),
    }


@torch.no_grad()
def logits(context: Context, model: PreTrainedModel) -> list[torch.Tensor]:
    """Of a prompt, and of the tokens that are decoded after it."""
    sizes, kv_cache = context.size([40, *[1] * 8], [2, 1]), DynamicCache(config=model.config)
    pieces = models.random_ids(model, 1, sum(sizes)).split(sizes, dim=1)
    prompt, *decoded = [model(ids, **{CACHE_KEYWORD: kv_cache}).logits[0].cpu() for ids in pieces]
    return [prompt, torch.cat(decoded)]


def speeds(context: Context, model: PreTrainedModel) -> Figures:
    benchmark = Benchmark(model, 0)
    return {
        "decode tokens/s": context.median(partial(benchmark.decode, context.repeats(32))),
        "prefill tokens/s": context.median(partial(benchmark.prefill, context.size(512, 2)), rounds=2),
    }
