"""Times two answers through the scheduler, with and without speculation. It takes real text, which repeats itself."""

import inspect
import textwrap
import time
from collections.abc import Iterator
from dataclasses import dataclass

from transformers import PreTrainedModel, PreTrainedTokenizerBase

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
    draft_tokens: int
    accepted_tokens: int


def compare(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, speculation: Speculation, new_tokens: int
) -> Iterator[Comparison]:
    """One greedy answer to each task that fits the model's context."""
    for task, message in _tasks().items():
        prompt = _encode(tokenizer, message)
        context = len(prompt) + new_tokens + 1
        if context <= (context_length(model) or context):
            (off, _), (on, result) = (_decode(model, each, prompt, context) for each in (Speculation(), speculation))
            yield Comparison(task, off, on, result.draft_counts.drafted, result.draft_counts.accepted)


def _tasks() -> dict[str, str]:
    code = inspect.getsource(textwrap.indent)
    return {
        "code": f"Rename `prefix` to `margin` in this function. Reply with the whole code.\n\n```python\n{code}```",
        "prose": "Write an essay on why cities need trees.",
    }


def _encode(tokenizer: PreTrainedTokenizerBase, message: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer.encode(message + "\n\n")
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": message}], add_generation_prompt=True, tokenize=False
    )
    return tokenizer.encode(str(text), add_special_tokens=False)


def _decode(
    model: PreTrainedModel, speculation: Speculation, prompt: list[int], context: int
) -> tuple[float, RequestResult]:
    """Tokens a second, from the first one until the context is full."""
    scheduler, timer = Scheduler(model, max_context=context, max_running=1, speculation=speculation), _Timer()
    scheduler.waiting.append(scheduler.prepare(Request(prompt, timer, SamplingParams(temperature=0))))
    while timer.result is None:
        scheduler.step()
    if timer.result.error:
        raise timer.result.error
    return (len(timer.times) - 1) / (timer.times[-1] - timer.times[0]), timer.result


class _Timer:
    def __init__(self) -> None:
        self.times: list[float] = []
        self.result: RequestResult | None = None

    def on_token(self, token: Token) -> bool:
        self.times.append(time.perf_counter())
        return False

    def on_finish(self, result: RequestResult) -> None:
        self.result = result
