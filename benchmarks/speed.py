"""Prefill, decode and peak memory against llama.cpp and stock transformers, in interleaved rounds.

python benchmarks/speed.py models/granite-Q4_K_M.gguf TEXT
"""

import argparse
import time
from pathlib import Path
from statistics import median

from contestants import Contestant, LlamaCpp, Ours, Stock, first_tokens

PREFILL_TOKENS, DECODE_TOKENS, DECODE_PROMPT_TOKENS = 512, 64, 8


def measure(contestant: Contestant, ids: list[int]) -> tuple[float, float]:
    """Prefill and decode, in tokens a second."""
    time.sleep(0.3)  # the last contestant's threads stop spinning
    [prefill_seconds] = contestant.call("token_times", ids, 1)
    times = contestant.call("token_times", ids[:DECODE_PROMPT_TOKENS], DECODE_TOKENS + 1)
    return len(ids) / prefill_seconds, DECODE_TOKENS / (times[DECODE_TOKENS] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    path, threads = arguments.gguf, arguments.threads
    ids = first_tokens(arguments.text, PREFILL_TOKENS)
    contestants = {
        "ktransformers": Contestant(Ours, path, threads),
        "llama.cpp": Contestant(LlamaCpp, path, threads),
        "llama.cpp, flash attention": Contestant(LlamaCpp, path, threads, False, True),
        "transformers, fp32": Contestant(Stock, "float32", threads),
        "transformers, bf16": Contestant(Stock, "bfloat16", threads),
    }
    for contestant in contestants.values():
        contestant.call("token_times", ids[:DECODE_PROMPT_TOKENS], 4)  # warms up
    rounds = [{name: measure(each, ids) for name, each in contestants.items()} for _ in range(arguments.rounds)]

    print("| Engine | Prefill, tokens/s | Decode, tokens/s | Peak memory, MB |\n|---|---|---|---|")
    for name, contestant in contestants.items():
        speeds = zip(*(results[name] for results in rounds), strict=True)
        cells = [f"{median(values):.1f} ({min(values):.1f}-{max(values):.1f})" for values in speeds]
        print(f"| {name} | {' | '.join(cells)} | {contestant.peak_memory() / 1e6:.0f} |")
    print(f"\nThe file has {path.stat().st_size / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
