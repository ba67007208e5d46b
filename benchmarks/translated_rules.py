"""Prefill and decode on the CPU under rule files written for KTransformers, against the default rules.

python benchmarks/translated_rules.py models/deepseek2.gguf tests/fixtures/legacy_rules/deepseek_v3*.yaml

A ratio is the median of the rounds' ratios. The rounds are many and short, so that a machine whose speed drifts
treats all rule files alike within a round.
"""

import argparse
from pathlib import Path
from statistics import median

from engines import EngineProcess, Ours
from speed import PHASES, compare

DEFAULT = "default"
PROMPT_TOKENS, NEW_TOKENS = 128, 24


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("rules", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=31)
    arguments = parser.parse_args()

    files = {DEFAULT: None} | {str(path): path for path in arguments.rules}
    engines = {name: EngineProcess(Ours, arguments.model, arguments.threads, path) for name, path in files.items()}
    results = compare(engines, 0, arguments.rounds, PROMPT_TOKENS, NEW_TOKENS)
    print("| Rules | Prefill, tokens/s | Ratio | Decode, tokens/s | Ratio | Peak memory, MB |\n" + "|---" * 6 + "|")
    for name, result in results.items():
        cells = [Path(name).stem]
        for phase in PHASES:
            ratios = (speed / usual for speed, usual in zip(result[phase], results[DEFAULT][phase], strict=True))
            cells += [f"{median(result[phase]):.1f}", f"{median(ratios):.2f}x"]
        print(f"| {' | '.join(cells)} | {result['peak_memory'] / 1e6:.0f} |")
        engines[name].close()


if __name__ == "__main__":
    main()
