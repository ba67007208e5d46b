"""The server's speed with one stream and with eight, its prefix cache, and its memory over many requests.

python benchmarks/serving.py models/granite-Q4_K_M.gguf

All engines continue the same eight texts greedily, in interleaved rounds and without speculation. The client shares
the server's cores.
"""

import argparse
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil
from engines import BatchedLlamaCpp, EngineProcess, Ours
from server_process import TEXT, Server

from ktransformers import load_tokenizer

OPENINGS = [
    "The history of the Roman Empire begins",
    "def merge_sort(items):",
    "To bake a good loaf of bread, you first",
    "Die Hauptstadt von Österreich ist",
    "In quantum mechanics, the wave function",
    "Dear hiring manager, I am writing to",
    "The five longest rivers of Africa are",
    "Once upon a time, a small robot",
]
NEW_TOKENS, CHAT_TOKENS, REQUESTS = 128, 4000, 1000


def decode(server: Server, prompts: list[list[int]], stop_token: int) -> float:
    """Tokens a second in all, from the first that any stream gets."""
    fields = {"max_tokens": NEW_TOKENS, "logit_bias": {stop_token: -100}}
    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = list(pool.map(lambda ids: server.stream("completions", prompt=ids, **fields), prompts))
    tokens = sum(events[-1][1]["usage"]["completion_tokens"] - 1 for events in streams)
    return tokens / (max(events[-1][0] for events in streams) - min(events[0][0] for events in streams))


def speeds(path: Path, threads: int, rounds: int) -> Iterator[str]:
    tokenizer = load_tokenizer(path)
    prompts, stop = tokenizer(OPENINGS).input_ids, tokenizer.eos_token_id
    generate = EngineProcess(Ours, path, threads)
    peers = [EngineProcess(BatchedLlamaCpp, path, threads, len(prompts), flash) for flash in (True, False)]
    with Server(path, threads, "--speculation", "off") as server:
        runs = {
            "`model.generate`, one stream": lambda: generate.call("decode", prompts[0], NEW_TOKENS),
            "Server, one stream": lambda: decode(server, prompts[:1], stop),
            "Server, eight streams": lambda: decode(server, prompts, stop),
            "llama.cpp, eight sequences": lambda: peers[0].call("decode", prompts, NEW_TOKENS, stop),
            "The same without flash attention": lambda: peers[1].call("decode", prompts, NEW_TOKENS, stop),
        }
        results: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(rounds + 1):  # the first warms up
            for name, run in runs.items():
                time.sleep(0.3)  # the last one's threads stop spinning
                results[name].append(run())
    for engine in (generate, *peers):
        engine.close()
    for name, (_, *values) in results.items():
        yield f"{name}: {median(values):.1f} tokens/s ({min(values):.1f} to {max(values):.1f})"


def second_turn(path: Path, threads: int, rounds: int) -> Iterator[str]:
    tokenizer = load_tokenizer(path)
    document = tokenizer.decode(tokenizer(TEXT[: 8 * CHAT_TOKENS]).input_ids[: CHAT_TOKENS - 150])
    chats, warm = [], []
    with Server(path, threads) as server:
        for number in range(rounds):
            chat = [{"role": "user", "content": f"Document {number}:\n{document}\n\nWhat is this about?"}]
            chat.append({"role": "assistant", "content": server.chat(chat, 64).text})
            chat.append({"role": "user", "content": "Does the licence let me sell copies of the work?"})
            chats.append(chat)
            warm.append(server.chat(chat, 32))
    with Server(path, threads) as server:
        cold = [server.chat(chat, 32) for chat in chats]
    warm_seconds, cold_seconds = (median(answer.seconds for answer in answers) for answers in (warm, cold))
    usage, pairs = warm[0].usage, list(zip(warm, cold, strict=True))
    same = sum(first.text == second.text for first, second in pairs)
    differences = [difference for first, second in pairs for difference in first.differences(second)]
    yield (
        f"Second turn, {usage['prompt_tokens_details']['cached_tokens']} of {usage['prompt_tokens']} tokens cached: "
        f"{warm_seconds:.3f} s to the first token, {warm_seconds / cold_seconds:.1%} of the cold {cold_seconds:.2f} s; "
        f"{same} of {rounds} answers are the same, and the chosen tokens' probabilities differ by "
        f"{median(differences):.4f} in the median and {max(differences):.4f} at most"
    )


def memory(path: Path, threads: int, rounds: int) -> Iterator[str]:
    def ask(number: int) -> None:
        generator = random.Random(number)
        start = generator.randrange(len(TEXT) - 500)
        server.chat([{"role": "user", "content": TEXT[start : start + generator.randrange(20, 400)]}], 8)

    with Server(path, threads) as server, ThreadPoolExecutor(8) as pool:
        sizes = []
        for first in range(0, REQUESTS, 100):
            list(pool.map(ask, range(first, first + 100)))
            sizes.append(server.resident_megabytes)
    yield f"Resident MB after each 100 requests: {', '.join(map(str, sizes))}"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speeds, second_turn, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    for part in [parts[arguments.only]] if arguments.only else parts.values():
        for line in part(arguments.path, arguments.threads, arguments.rounds):
            print(line, flush=True)
