"""Plans the model of an SGLang line, whose values were chosen for another machine."""

import importlib.util
from collections.abc import Mapping
from dataclasses import replace

from transformers import PreTrainedModel

from ktransformers.errors import OptionError, warn
from ktransformers.legacy.launch.sglang import check_method
from ktransformers.optimize.optimize import plan_pretrained
from ktransformers.optimize.options import Options
from ktransformers.optimize.plan.planner import Plan
from ktransformers.weights.files import Source


def plan_to_fit(
    flags: Mapping[str, str],
    method: str | None,
    source: Source,
    weights: Source | None,
    rules: Source | None,
    options: Options,
) -> tuple[PreTrainedModel, Plan]:
    """`plan_pretrained`, but an option that one of their `flags` has set is lowered where ours would be refused."""
    changes = {}  # by option, so that one which is lowered twice is announced once
    is_flashinfer = options.attention_backend == "flashinfer" and "attention_backend" in flags
    if is_flashinfer and importlib.util.find_spec("flashinfer"):
        options = replace(options, attention_backend="auto")  # which tries it first, and only warns if it fails
    while True:
        try:
            model, plan = plan_pretrained(source, weights, rules, options)
            check_method(method, plan.checkpoint.stored_experts or plan.checkpoint.stored)
            if not all(budget.fits for budget in plan.budgets.values()):
                plan.check_memory()
            break
        except OptionError as error:
            if error.option not in flags or error.supported == getattr(options, error.option):
                raise
            changes[error.option] = f"{error} Going on with {error.option}={error.supported!r}."
            options = replace(options, **{error.option: error.supported})  # type: ignore[arg-type]
    if is_flashinfer and not plan.budgets:
        changes.setdefault("attention_backend", "no GPU is used. Going on with attention_backend='auto'.")
    for option, change in changes.items():
        warn(f"{flags[option]}: {change}")
    return model, plan
