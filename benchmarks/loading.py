"""The time to load from a warm page cache, and the peak memory, against llama.cpp with its repacking on.

python benchmarks/loading.py FILE.gguf...
"""

import argparse
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from engines import peak_memory

Loader = Callable[[Path, int], tuple[float, int]]


def recycle_memory(path: Path) -> None:
    """A virtual machine is slow to get idle memory back from its host. So both engines get used pages."""
    touch = f"import numpy; numpy.ones({path.stat().st_size}, numpy.uint8)"
    subprocess.run([sys.executable, "-c", touch], check=True)


def ours(path: Path, threads: int) -> tuple[float, int]:
    import ktransformers.optimize.optimize

    recycle_memory(path)
    start = time.perf_counter()
    ktransformers.load(path, threads=threads, device="cpu")
    return time.perf_counter() - start, peak_memory()


def llama_cpp(path: Path, threads: int) -> tuple[float, int]:
    from llama_cpp import Llama

    recycle_memory(path)
    start = time.perf_counter()
    model = Llama(str(path), n_ctx=512, n_threads=threads, verbose=False)
    seconds = time.perf_counter() - start
    model.close()
    return seconds, peak_memory()


def in_a_fresh_process(load: Loader, path: Path, threads: int) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(load, path, threads).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    print("| File | MB | Seconds: ours | llama.cpp | Peak MB: ours | llama.cpp |\n|---|---|---|---|---|---|")
    for path in arguments.files:
        rounds = [
            [in_a_fresh_process(load, path, arguments.threads) for load in (ours, llama_cpp)]
            for _ in range(arguments.rounds + 1)
        ][1:]  # the first one warms the cache
        seconds = [f"{median(result[0] for result in results):.2f}" for results in zip(*rounds, strict=True)]
        peaks = [f"{max(result[1] for result in results) / 1e6:.0f}" for results in zip(*rounds, strict=True)]
        print(f"| {path.stem} | {path.stat().st_size / 1e6:.0f} | {' | '.join(seconds + peaks)} |")


if __name__ == "__main__":
    main()
