"""Does the server stay up, and stay right? Sixteen clients put it through all that it should bear.

python benchmarks/soak.py models/granite-Q4_K_M.gguf

The exit status is 1 after a crash, a hang, a wrong answer, a failure that was not injected, or growth.
"""

import argparse
import os
import signal
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from http.client import HTTPException
from importlib.resources import files
from pathlib import Path

import psutil
import yaml
from server_process import CONTEXT, Server
from soak_client import FAULTS, Client, fixed_answer

from ktransformers import load_tokenizer
from ktransformers.server.process import TRIM_SECONDS

CLIENTS = 16
ROUNDS = 3  # the server is measured at rest after each. The first warms it up.
STALL_SECONDS = 300  # without any token or finished choice. One request among many may wait much longer.
# From the first round to the last. Heaps fragment, and Python starts the workers of its pool as it needs them.
# Up to four idle workers are kept for templates, and four for schemas. Each has a pipe, which is not counted as a file.
MAX_GROWTH = {"Resident MB": 32, "Threads": 2, "Open files": 0, "Worker processes": 8}


class FatalError(Exception):
    """The soak cannot go on."""


class Soak:
    def __init__(self, server: Server, triggers: dict[str, int]) -> None:
        self.problems: list[str] = []
        self.rows: dict[str, object] = {}
        self._server, self._triggers = server, triggers

    def run(self, minutes: float, seed: int) -> None:
        server, answers = self._server, []

        def ask_cold_and_cached() -> None:
            answers.append([fixed_answer(server).tokens, fixed_answer(server)])

        self._watch(ask_cold_and_cached)
        clients = [Client(server, f"{seed}/{number}", self._triggers, answers[0][1]) for number in range(CLIENTS)]
        start, rests = time.monotonic(), []
        for done in range(1, ROUNDS + 1):
            end = start + 60 * minutes * done / ROUNDS
            self._watch(self._force_preemption, *(partial(self._keep_acting, client, end) for client in clients))
            rests.append(self._measure_when_idle())
            print(f"After {(time.monotonic() - start) / 60:.1f} minutes: {rests[-1]}", flush=True)
        self._count(clients)
        for name, most in MAX_GROWTH.items():
            self.rows[f"{name} after each round"] = ", ".join(str(rest[name]) for rest in rests)
            self._check(rests[-1][name] - rests[0][name] <= most, f"{name}: grown by more than {most}")

        # This ends only if no block has leaked. It also evicts the fixed request, which is then cold again.
        self._watch(partial(server.stream, "completions", prompt=self._filler(CONTEXT - 1), max_tokens=1))
        self.rows["A prompt that needs every block"] = "answered"
        self._watch(ask_cold_and_cached)
        first, last = ([cold, cached.tokens] for cold, cached in answers)
        self._check(first == last, f"the fixed answer was {first}, and is {last}")
        self.rows["The fixed answer, cold and cached, to the last bit"] = "same" if first == last else "other"
        server.process.terminate()
        self._check(server.process.wait(STALL_SECONDS) == 0, "the server did not stop cleanly")

    def _filler(self, length: int) -> list[int]:
        return [max(self._triggers.values()) + 1 + place % 7 for place in range(length)]

    def _force_preemption(self) -> None:
        """The prompt leaves room for only one of its answers, so the others are preempted. By chance, that is rare."""
        fields = {"prompt": self._filler(CONTEXT - 250), "n": 3, "max_tokens": 150, "ignore_eos": True}
        *_, (_, last) = self._server.stream("completions", **fields)
        self._check(last["usage"]["completion_tokens"] == 3 * 150, f"preempted answers are not whole: {last['usage']}")

    def _keep_acting(self, client: Client, end: float) -> None:
        while self._server.process.poll() is None:
            try:
                client.act()
            except Exception:
                self.problems.append(traceback.format_exc())
            if time.monotonic() > end:
                return

    def _watch(self, *works: Callable[[], object]) -> None:
        """Runs them at once, for as long as the server makes progress."""
        failures = []

        def attempt(work: Callable[[], object]) -> None:
            try:
                work()
            except Exception:
                failures.append(traceback.format_exc())

        threads = [threading.Thread(target=attempt, args=[work], daemon=True) for work in works]
        for thread in threads:
            thread.start()
        for _ in self._while_it_progresses():
            if not (threads := [thread for thread in threads if thread.is_alive()]):
                break
            threads[0].join(1)
        if failures:
            raise FatalError(failures[0])

    def _while_it_progresses(self) -> Iterator[Counter[str]]:
        """The metrics, again and again. Polls are counted, and not time, in which the machine may have slept."""
        progress, idle_polls = None, 0
        while idle_polls < STALL_SECONDS:
            yield (metrics := self._metrics())
            now = [value for name, value in metrics.items() if name.startswith(("generated_tokens", "choices"))]
            progress, idle_polls = now, idle_polls + 1 if now == progress else 0
        raise FatalError(
            f"a hang: nothing has moved, with {metrics['running']} running and {metrics['waiting']} waiting"
        )

    def _metrics(self) -> Counter[str]:
        try:
            with self._server.connect(STALL_SECONDS) as connection:
                connection.request("GET", "/health")
                health = connection.getresponse()
                complaint = health.read()
                if health.status != 200:
                    raise FatalError(f"/health says {complaint!r}")
                connection.request("GET", "/metrics")
                lines = connection.getresponse().read().decode().splitlines()
        except (OSError, HTTPException) as error:
            raise FatalError(f"the server does not answer: {error!r}") from None
        pairs = (line.removeprefix("ktransformers_").split() for line in lines if line.startswith("ktransformers_"))
        return Counter({name: round(float(value)) for name, value in pairs})

    def _measure_when_idle(self) -> dict[str, int]:
        for metrics in self._while_it_progresses():
            time.sleep(1)  # also for the last connections to be closed
            if not metrics["running"] + metrics["waiting"]:
                break
        self._check(not metrics["cache_used_tokens"], f"{metrics['cache_used_tokens']} tokens of cache are in use")
        time.sleep(TRIM_SECONDS)
        process = self._server.process
        workers = sum(len(fork_server.children()) for fork_server in process.children())
        sizes = self._server.resident_megabytes, process.num_threads(), process.num_fds() - workers, workers
        return dict(zip(MAX_GROWTH, sizes, strict=True))

    def _count(self, clients: list[Client]) -> None:
        """The server's own counts also cover the requests whose clients had left."""
        counts, metrics = sum((client.counts for client in clients), Counter[str]()), self._metrics()
        injected = sum(counts[f"Injected faults: {fault}"] for fault in FAULTS)
        failed = metrics['choices_total{reason="error"}']
        faulty = sum(count for name, count in metrics.items() if name.startswith('responses_total{status="5'))
        unexpected = faulty - counts.pop("Injected faults that got a 502, the others being streams", 0)
        self._check(failed == injected, f"{injected} faults were injected, and {failed} choices have failed")
        self._check(metrics["preemptions_total"] > 0, "no choice was preempted for lack of cache")
        self._check(not unexpected and "internal_error" not in self._server.log, "there are errors of the server's own")
        self.rows |= dict(sorted(counts.items())) | {
            "Choices that failed": failed,
            "Other statuses of 5xx": unexpected,
            "Choices cancelled": metrics['choices_total{reason="cancelled"}'],
            "Choices preempted for lack of cache": metrics["preemptions_total"],
            "Prompt tokens": f"{metrics['prompt_tokens_total']}, of which {metrics['cached_tokens_total']} cached",
            "Generated tokens": metrics["generated_tokens_total"],
            "Most that a batch moved a probability of the fixed answer": f"{max(each.drift for each in clients):.3f}",
        }

    def _check(self, condition: bool, problem: str) -> None:
        if not condition:
            self.problems.append(problem)


def write_rules(path: Path, triggers: dict[str, int]) -> None:
    """The default ones, behind those for the faults."""
    own = [
        {"match": match, "replace": {"class": f"soak_faults.{name}", "kwargs": {"triggers": dict(triggers)}}}
        for name, match in (("Embedding", {"class": "torch.nn.Embedding"}), ("Head", {"name": "^lm_head$"}))
    ]
    path.write_text(yaml.safe_dump(own) + (files("ktransformers") / "optimize_rules/default.yaml").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    tokenizer = load_tokenizer(arguments.path)
    triggers = {
        fault: tokenizer.encode(trigger, add_special_tokens=False)[-1] for fault, (trigger, _) in FAULTS.items()
    }
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    with tempfile.TemporaryDirectory() as folder:
        write_rules(rules := Path(folder, "rules.yaml"), triggers)
        # A cache of one context is too small for all clients, so sequences are evicted and preempted.
        server = Server(arguments.path, arguments.threads, "--rules", rules, "--max-total-tokens", CONTEXT)
    with server:
        soak = Soak(server, triggers)
        try:
            soak.run(arguments.minutes, arguments.seed)
        except (FatalError, psutil.Error) as error:
            with suppress(psutil.Error):
                server.process.send_signal(signal.SIGABRT)  # it logs where its threads are
            soak.problems.insert(0, f"{error}\nThe server's exit status is {server.process.wait()}.")

    print("| | |\n|---|---|", *(f"| {name} | {value} |" for name, value in soak.rows.items()), sep="\n")
    if soak.problems:
        with tempfile.NamedTemporaryFile("w", prefix="soak-", suffix=".log", delete=False) as log:
            log.write(server.log)
        summary = f"FAILED, with {len(soak.problems)} problems. The server's log is {log.name}."
        raise SystemExit("\n".join([*soak.problems[:10], summary]))
    print("Passed.")


if __name__ == "__main__":
    main()
