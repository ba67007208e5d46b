"""Decode with speculation against decode without, in interleaved rounds. The texts must be the same.

python benchmarks/speculation.py models/granite-Q4_K_M.gguf --mtp models/qwen35moe-mtp.gguf

The first model runs in two servers, with its default sampling and another seed in each round. The second has random
weights, so its MTP head runs, but its drafts are then replaced by ones of which a set share is right.
"""

import argparse
import difflib
import heapq
import inspect
import random
import re
import textwrap
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import psutil
from server_process import Server

from ktransformers import load
from ktransformers.engine.requests import Request
from ktransformers.engine.sampler import SamplingParams
from ktransformers.engine.scheduler import Scheduler
from ktransformers.speculation.proposer import Speculation

REWRITES = [
    f"Rename `{old}` to `{new}` in this function. Reply with the whole code.\n\n```python\n{inspect.getsource(code)}```"
    for code, old, new in [
        (textwrap.dedent, "margin", "common"),
        (difflib.get_close_matches, "cutoff", "threshold"),
        (heapq.nsmallest, "result", "best"),
    ]
]
PROSE = [
    "Why did the Bronze Age end?",
    "Write a story about a lighthouse keeper.",
    "Explain how vaccines work.",
    "Write an essay on the value of public libraries.",
    "Describe a walk through Lisbon.",
    "Write a letter that thanks a teacher.",
    "How do glaciers shape a landscape?",
    "Tell the history of the bicycle.",
]
CODE_TOKENS, PROSE_TOKENS, STREAM_TOKENS, MTP_TOKENS = 320, 192, 128, 448
ACCEPTANCE = 0.8

Run = Callable[[int], tuple[float, list]]  # from a seed to the tokens a second, and the answers


def compare(name: str, off: Run, on: Run, rounds: int) -> str:
    speeds, same = [], 0
    for seed in range(rounds):
        results = {}
        for run in (off, on) if seed % 2 else (on, off):
            time.sleep(0.3)  # the last one's threads stop spinning
            results[run] = run(seed)
        speeds.append((results[off][0], results[on][0]))
        same += results[off][1] == results[on][1]
    ratios = [with_drafts / without for without, with_drafts in speeds]
    without, with_drafts = map(median, zip(*speeds, strict=True))
    return (
        f"{name}: {without:.1f} tokens/s without and {with_drafts:.1f} with speculation, {median(ratios):.3f}x "
        f"({min(ratios):.2f} to {max(ratios):.2f}); the same text in {same} of {rounds} rounds"
    )


def ask(server: Server, message: str, max_tokens: int, seed: int) -> tuple[float, float, int, str]:
    """The times of the first and the last token, the tokens after the first, and the text."""
    fields = {"max_tokens": max_tokens, "seed": seed, "temperature": None}
    fields["cache_salt"] = str(time.perf_counter())  # a hit could differ between the servers, and with it the rounding
    *events, (end, last) = server.stream("chat/completions", messages=[{"role": "user", "content": message}], **fields)
    texts = [(moment, text) for moment, event in events if (text := event["choices"][0]["delta"].get("content"))]
    return texts[0][0], end, last["usage"]["completion_tokens"] - 1, "".join(text for _, text in texts)


def in_turn(server: Server, messages: list[str], max_tokens: int, seed: int) -> tuple[float, list[str]]:
    starts, ends, counts, texts = zip(*(ask(server, each, max_tokens, seed) for each in messages), strict=True)
    return sum(counts) / (sum(ends) - sum(starts)), list(texts)


def at_once(server: Server, messages: list[str], max_tokens: int, seed: int) -> tuple[float, list[str]]:
    with ThreadPoolExecutor(len(messages)) as pool:
        starts, ends, counts, texts = zip(
            *pool.map(lambda each: ask(server, each, max_tokens, seed), messages), strict=True
        )
    return sum(counts) / (max(ends) - min(starts)), list(texts)


def served(path: Path, threads: int, rounds: int) -> Iterator[str]:
    with Server(path, threads, "--speculation", "off") as off, Server(path, threads) as on:
        for server in (off, on):
            ask(server, PROSE[0], 8, 0)  # warms up
        for name, run, messages, tokens in [
            ("Rewriting code", in_turn, REWRITES, CODE_TOKENS),
            ("Prose", in_turn, PROSE[:2], PROSE_TOKENS),
            ("Eight streams of prose", at_once, PROSE, STREAM_TOKENS),
        ]:
            logged = len(on.log)
            line = compare(name, *(partial(run, server, messages, tokens) for server in (off, on)), rounds)
            time.sleep(0.3)  # the log follows the response
            counts = re.findall(r"(\d+) of (\d+) draft tokens", on.log[logged:].replace(",", ""))
            accepted, drafted = (sum(int(each[column]) for each in counts) for column in (0, 1))
            yield f"{line}; {accepted} of {drafted} draft tokens accepted"


class Synthetic:
    """Runs a proposer, and then makes each of its tokens the right one by chance."""

    def __init__(self, proposer: object) -> None:
        self._proposer, self._chance, self.text = proposer, random.Random(0), []

    def __getattr__(self, name: str) -> object:
        return getattr(self._proposer, name)

    def propose(self, requests: list) -> list[list[int]]:
        [request], [draft] = requests, self._proposer.propose(requests)
        right = self.text[request.num_cached + len(request.tokens) :][: len(draft)]
        return [[token if self._is_right(token, request) else token ^ 1 for token in right]]

    def _is_right(self, token: int, request: object) -> bool:
        return self._chance.random() < ACCEPTANCE and token < request.vocab_size


class Answer:
    def __init__(self) -> None:
        self.ids, self.times = [], []

    def on_token(self, token: object) -> None:
        self.ids.append(token.id)
        self.times.append(time.perf_counter())

    def on_finish(self, result: object) -> None:
        pass


def synthetic_mtp(path: Path, threads: int, rounds: int) -> str:
    """It samples, since a greedy random model loops, and a draft would then read the same few experts."""
    model = load(path, threads=threads, device="cpu", speculation="mtp")[0]
    model.speculation.proposer.min_probability = 0  # a random head is never sure
    head, prompt = Synthetic(model.speculation.proposer), list(range(100, 132))
    off, on = (Scheduler(model, max_context=512, speculation=Speculation(proposer=each)) for each in (None, head))

    def run(scheduler: Scheduler, _: int) -> tuple[float, list[int]]:
        scheduler.reset()
        request = Request(prompt, answer := Answer(), SamplingParams(), seed=0, max_tokens=MTP_TOKENS + 1)
        scheduler.waiting.append(scheduler.prepare(request))
        while scheduler.waiting or scheduler.running:
            scheduler.step()
        return MTP_TOKENS / (answer.times[-1] - answer.times[0]), answer.ids

    head.text = prompt + run(off, 0)[1]
    line = compare(f"MTP head, synthetic acceptance of {ACCEPTANCE:.0%}", partial(run, off), partial(run, on), rounds)
    counts = on.stats().draft_counts
    return f"{line}; {counts} in {counts.drafts} drafts"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path, nargs="?", help="a real chat model")
    parser.add_argument("--mtp", type=Path, help="a model with an MTP head")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not (arguments.path or arguments.mtp):
        parser.error("give a model, or --mtp, or both")
    for line in served(arguments.path, arguments.threads, arguments.rounds) if arguments.path else ():
        print(line, flush=True)
    if arguments.mtp:
        print(synthetic_mtp(arguments.mtp, arguments.threads, arguments.rounds))
