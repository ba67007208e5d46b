"""Times two answers through the scheduler, with and without speculation. It takes real text, which repeats itself."""

import inspect
import textwrap
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median

from transformers import PreTrainedModel

from ktransformers.engine.limits import context_length
from ktransformers.engine.requests import Request, RequestResult, Token
from ktransformers.engine.sampler import SamplingParams
from ktransformers.engine.scheduler import Scheduler
from ktransformers.speculation.proposer import Speculation


@dataclass(frozen=True)
class Comparison:
    task: str
    off: float  # tokens a second
    on: float
    draft_tokens: int  # of all runs
    accepted_tokens: int


def compare(
    model: PreTrainedModel,
    encode: Callable[[str], list[int]],
    speculation: Speculation,
    new_tokens: int,
    repetitions: int,
) -> Iterator[Comparison]:
    """The greedy answer to each task that fits the model's context. The speeds are medians of interleaved runs."""
    for task, message in _tasks().items():
        prompt = encode(message)
        context = len(prompt) + new_tokens + 1
        if context > (context_length(model) or context):
            continue
        make = partial(Scheduler, model, max_context=context, max_running=1)
        both = make(speculation=Speculation()), make(speculation=speculation)
        speeds = [[_decode(scheduler, prompt) for scheduler in both] for _ in range(repetitions)]
        (off, on), counts = map(median, zip(*speeds, strict=True)), both[1].stats().draft_counts
        yield Comparison(task, off, on, counts.drafted, counts.accepted)


def _tasks() -> dict[str, str]:
    code = inspect.getsource(textwrap.indent)
    return {
        "code": f"Rename `prefix` to `margin` in this function. Reply with the whole code.\n\n```python\n{code}```",
        "prose": "Write an essay on why cities need trees.",
    }


def _decode(scheduler: Scheduler, prompt: list[int]) -> float:
    """Tokens a second, from the first one until the context is full."""
    timer = _Timer()
    scheduler.waiting.append(scheduler.prepare(Request(prompt, timer, SamplingParams(temperature=0))))
    while timer.result is None:
        scheduler.step()
    if timer.result.error:
        raise timer.result.error
    return (len(timer.times) - 1) / (timer.times[-1] - timer.times[0])


class _Timer:
    def __init__(self) -> None:
        self.times: list[float] = []
        self.result: RequestResult | None = None

    def on_token(self, token: Token) -> bool:
        self.times.append(time.perf_counter())
        return False

    def on_finish(self, result: RequestResult) -> None:
        self.result = result
