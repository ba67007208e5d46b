"""Any build of `llama-bench` as an engine: llama.cpp's own, or ik_llama.cpp's."""

import os
import re
import shlex
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median


class LlamaBench:
    """Each measurement is a new process, which loads the file and fills the cache again."""

    def __init__(self, command: str, path: Path, threads: int) -> None:
        program, *extra = shlex.split(command)
        program = os.path.expanduser(program)
        usage = subprocess.run([program, "--help"], capture_output=True, text=True).stdout
        self.takes_depth = "--n-depth" in usage
        self._command = [program, "-m", str(path), "-t", str(threads), "-o", "json", *extra]
        self._depth = 0
        self._peak_memory = 0
        self._shallow_prefills: list[float] = []

    def fill(self, depth: int) -> None:
        self._depth = depth

    def measure(self, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
        if self._depth and not self.takes_depth:
            return self._measure_without_depth_flag(prompt_tokens, new_tokens)
        # ik_llama.cpp warms up on one token, so its first prompt pays for page faults. The second counts.
        rest = ("-d", self._depth, "-r", 1) if self._depth else ("-r", 2)
        (prefill, decode), _ = self._run("-p", prompt_tokens, "-n", new_tokens, *rest, tests=2)
        if not self._depth:
            self._shallow_prefills.append(prefill)
        return {"prefill": prompt_tokens / prefill, "decode": new_tokens / decode}

    def peak_memory(self) -> int:
        return self._peak_memory

    def close(self) -> None:
        pass

    def _measure_without_depth_flag(self, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
        """ik_llama.cpp times decode after a prompt, but no prompt after a prompt. So its prefill is an estimate.

        The difference of two long prompts would drown in their noise. But a token's cost grows in a line with its
        position, and two points give that line: the mean token of a short prompt, and that of the cache's filling.
        """
        depth = self._depth
        if depth < 4 * prompt_tokens:
            raise SystemExit(f"{self._command[0]} has no -d, and so needs a depth of 0 or at least {4 * prompt_tokens}")
        if not self._shallow_prefills:
            self._shallow_prefills += self._run("-p", prompt_tokens, "-n", 0, "-r", 2, tests=1)[0]
        (decode,), log = self._run("-p", 0, "-n", 0, "-gp", f"{depth},{new_tokens}", "-r", 1, "-v", tests=1)
        if not (filling := re.search(rf"prompt eval time =\s*([\d.]+) ms /\s*{depth} tokens", log)):
            raise SystemExit(f"{self._command[0]} did not log the time of its prompt")
        shallow, halfway = median(self._shallow_prefills) / prompt_tokens, float(filling[1]) / 1e3 / depth
        deep = shallow + (halfway - shallow) * 2 * depth / (depth - prompt_tokens)
        return {"prefill": 1 / deep, "decode": new_tokens / decode}

    def _run(self, *arguments: object, tests: int) -> tuple[list[float], str]:
        """The seconds of each test's last repetition, and all that was printed."""
        command = [*self._command, *map(str, arguments)]
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
                output = process.stdout.read()
                _, status, usage = os.wait4(process.pid, 0)
            errors.seek(0)
            log = output + errors.read()
        time.sleep(4)  # a virtual machine now hands the freed memory to its host, which would slow the next engine
        self._peak_memory = max(self._peak_memory, usage.ru_maxrss * 1024)
        # Not json.loads: ik_llama.cpp prints notes amid its JSON.
        seconds = [int(last) / 1e9 for last in re.findall(r'"samples_ns": \[[^\]]*?(\d+) \]', output)]
        if status or len(seconds) != tests:
            raise SystemExit(f"{log[-2000:]}\n{shlex.join(command)} failed, or did not run {tests} tests")
        return seconds, log
