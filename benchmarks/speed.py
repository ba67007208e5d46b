"""Prefill, decode and peak memory against other engines, on random tokens, in interleaved rounds.

python benchmarks/speed.py models/*.gguf --json speed.json
python benchmarks/speed.py models/qwen3moe.gguf --against --llama-bench ik_llama.cpp "ik/build/bin/llama-bench -rtr 1"
python benchmarks/speed.py models/glm5.gguf --against --ik ik_llama.cpp "ik repack_tensors=1 dsa=1 mla_attn=1"

--ik takes a built checkout of ik_llama.cpp, and fields of its llama_model_params or llama_context_params. Every engine
but a llama-bench fills its cache once for each depth.

Engines skip different parts of the last layer for tokens that need no logits. In a file of two or three layers that
would decide the result, so --all-logits makes them all compute everything.
"""

import argparse
import json
import re
import shlex
import shutil
import sys
import time
from pathlib import Path
from statistics import median

from engines import EngineProcess, LlamaCpp, Ours, Stock
from ik_llama import IkLlamaCpp, library_path
from llama_bench import LlamaBench

OURS = "ktransformers"
PEERS = ("llama.cpp", "llama.cpp-no-flash", "transformers-float32", "transformers-bfloat16")
PROMPT_TOKENS, NEW_TOKENS = 512, 64
PHASES = ("prefill", "decode")


def start(path: Path, arguments: argparse.Namespace) -> dict[str, EngineProcess | LlamaBench]:
    threads, context = arguments.threads, max(arguments.depths) + max(arguments.prompt_tokens, arguments.new_tokens, 32)
    engines = {OURS: EngineProcess(Ours, path, threads, None, arguments.all_logits)}
    for name in arguments.against:
        if name.startswith("llama.cpp"):
            options = {"n_ctx": context, "flash_attn": name == "llama.cpp", "logits_all": arguments.all_logits}
            engines[name] = EngineProcess(LlamaCpp, path, threads, options)
        elif path.name.startswith("granite"):  # the only one with a checkpoint
            engines[name] = EngineProcess(Stock, name.removeprefix("transformers-"), threads)
    for name, (checkout, settings) in arguments.ik:
        engines[name] = EngineProcess(
            IkLlamaCpp, checkout, path, threads, context, settings | {"logits_all": arguments.all_logits}
        )
    return engines | {name: LlamaBench(command, path, threads) for name, command in arguments.llama_bench}


def compare(
    engines: dict[str, EngineProcess | LlamaBench],
    depth: int,
    rounds: int,
    prompt_tokens: int = PROMPT_TOKENS,
    new_tokens: int = NEW_TOKENS,
) -> dict[str, dict]:
    """By engine: each round's tokens a second, and the peak memory so far."""
    results = {name: {phase: [] for phase in PHASES} for name in engines}
    for engine in engines.values():
        engine.fill(depth)
    for _ in range(rounds):
        for name, engine in engines.items():
            time.sleep(0.3)  # the last engine's threads stop spinning
            speeds = engine.measure(prompt_tokens, new_tokens)
            print(f"  {name}: prefill {speeds['prefill']:.1f}, decode {speeds['decode']:.1f}", file=sys.stderr)
            for phase in PHASES:
                results[name][phase].append(speeds[phase])
    for name, engine in engines.items():
        results[name]["peak_memory"] = engine.peak_memory()
        results[name]["estimated"] = ["prefill"] if depth and not getattr(engine, "takes_depth", True) else []
    return results


def table(runs: list[dict]) -> str:
    lines = [
        "| File | Depth | Engine | Prefill, tokens/s | Our lead | Decode, tokens/s | Our lead | Peak memory, MB |",
        "|---" * 8 + "|",
    ]
    for entry in runs:
        for name, result in entry["engines"].items():
            cells = [f"{entry['file']} ({entry['bytes'] / 1e6:.0f} MB)", entry["depth"]] if name == OURS else ["", ""]
            cells.append(name)
            for phase in PHASES:
                speeds, mark = result[phase], "≈" if phase in result["estimated"] else ""
                cells.append(f"{mark}{median(speeds):.1f} ({min(speeds):.1f}-{max(speeds):.1f})")
                lead = median(entry["engines"][OURS][phase]) / median(speeds)
                cells.append("" if name == OURS else f"{mark}{lead:.2f}x")
            lines.append(f"| {' | '.join(map(str, cells))} | {result['peak_memory'] / 1e6:.0f} |")
    if any("≈" in line for line in lines):
        lines.append("\n≈ Estimated from a short prompt and the time to fill the cache: that llama-bench has no `-d`.")
    return "\n".join(lines)


def parse_ik(text: str) -> tuple[Path, dict[str, int]]:
    checkout, *settings = shlex.split(text)
    return Path(checkout).expanduser(), {name: int(value) for name, value in (each.split("=") for each in settings)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--against", nargs="*", choices=PEERS, default=PEERS[:1], help="by default, llama.cpp")
    parser.add_argument("--llama-bench", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"))
    parser.add_argument("--ik", nargs=2, action="append", default=[], metavar=("NAME", "'CHECKOUT FIELD=NUMBER...'"))
    parser.add_argument("--prompt-tokens", type=int, default=PROMPT_TOKENS)
    parser.add_argument("--new-tokens", type=int, default=NEW_TOKENS)
    parser.add_argument("--all-logits", action="store_true", help="for every token of a prompt")
    parser.add_argument("--depths", type=int, nargs="+", default=[0, 8192])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="saves every measurement, for chart.py")
    arguments = parser.parse_args()

    try:
        arguments.ik = [(name, parse_ik(text)) for name, text in arguments.ik]
    except ValueError:
        parser.error("--ik takes a name, and then a folder with settings, such as 'ik dsa=1 mla_attn=1'")
    libraries = [library_path(checkout) for _, (checkout, _) in arguments.ik]
    programs = [Path(shlex.split(command)[0]).expanduser() for _, command in arguments.llama_bench]
    missing = [path for path in arguments.files + libraries if not path.is_file()]
    if missing := missing + [program for program in programs if not shutil.which(program)]:
        parser.error(f"{missing[0]} was not found")
    names = [OURS, *arguments.against, *(name for name, _ in arguments.llama_bench + arguments.ik)]
    if len(set(names)) < len(names):
        parser.error(f"two engines have one name: {', '.join(names)}")
    if arguments.all_logits and (arguments.llama_bench or any("transformers" in name for name in arguments.against)):
        parser.error("--all-logits works only against llama.cpp and --ik")
    sizes = arguments.prompt_tokens, arguments.new_tokens
    if min(arguments.depths) < 0 or min(arguments.threads, arguments.rounds, *sizes) < 1:
        parser.error("depths start at 0, and threads, rounds and tokens at 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    report = {
        "cpu": cpu[1] if cpu else "an unnamed CPU",
        "threads": arguments.threads,
        "prompt_tokens": arguments.prompt_tokens,
        "new_tokens": arguments.new_tokens,
        "runs": [],
    }
    try:
        for path in arguments.files:
            engines = start(path, arguments)
            for depth in sorted(set(arguments.depths)):  # so that each depth's peak memory is its own
                print(f"{path.stem} at depth {depth}", file=sys.stderr)
                entry = {"file": path.stem, "bytes": path.stat().st_size, "depth": depth}
                results = compare(engines, depth, arguments.rounds, arguments.prompt_tokens, arguments.new_tokens)
                report["runs"].append(entry | {"engines": results})
                if arguments.json:
                    arguments.json.write_text(json.dumps(report, indent=1))
            for engine in engines.values():
                engine.close()
    finally:  # a run that is cut short still shows what it has
        print(table(report["runs"]))


if __name__ == "__main__":
    main()
