"""Estimates, with llvm-mca, how well the prefill loops use CPUs that are not at hand. Nothing is run or timed.

python benchmarks/inner_loops.py [--mca llvm-mca-19] [--clang clang++-19]
"""

import argparse
import re
import runpy
import subprocess
from dataclasses import dataclass
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "csrc"
FLAGS = runpy.run_path(str(SOURCE / "flags.py"))

TYPES = ["Q4_K", "Q4_0", "Q8_0", "Q6_K", "Q2_K", "BF16"]  # one for each kind of arithmetic
CPUS = {
    "avx512": ["znver4", "sapphirerapids"],
    "avx_vnni": ["alderlake"],
    "neon": ["neoverse-n1", "neoverse-n2", "neoverse-v1", "neoverse-v2"],
}
DOTS = re.compile(r"^(\{vex\}\s*)?(vpdpbusd|sdot)")
MULTIPLIES = re.compile(r"^(\{vex\}\s*)?(vpdpbusd|vpmaddwd|vfmadd|vmulps|sdot|fmla|fmul)")
VECTOR_SPILL = re.compile(r"%[xyz]mm.*\(%r[sb]p\)|\(%r[sb]p\).*%[xyz]mm|^(ldr|str|ldp|stp)\s+[qds]\d.*\[sp")

UNIT = """
#include "simd/{isa}.h"
#include "kernels/make_target.h"
using namespace kt;
using Kernel = decltype(kernel_of<{struct}, {type}>());
auto keep = &SharedLoops<{struct}, Kernel>::pass_over<Kernel::kTokens>;
"""


@dataclass(frozen=True)
class Loop:
    machine: str
    instructions: list[str]

    def matching(self, pattern: re.Pattern[str]) -> list[str]:
        return [line for line in self.instructions if pattern.search(line)]

    @property
    def spills(self) -> list[str]:
        return self.matching(VECTOR_SPILL)


def compile_loop(isa: str, type: str, clang: str | None = None) -> Loop:
    """The straight run of instructions with the most multiplies: one group of columns, for a full batch of tokens."""
    machine = next(machine for machine, targets in FLAGS["TARGETS"].items() if isa in targets)
    compiler = [clang, f"--target={machine}-linux-gnu"] if clang else [f"{machine}-linux-gnu-g++"]
    flags = ["-std=c++20", "-fPIC", *FLAGS["COMMON"], *FLAGS["TARGETS"][machine][isa], f"-I{SOURCE}"]
    unit = UNIT.format(isa=isa, struct=isa.title().replace("_", ""), type=type)
    assembly = _output([*compiler, *flags, "-S", "-xc++", "-", "-o-"], unit)
    blocks: list[list[str]] = [[]]
    for line in map(str.strip, assembly.splitlines()):
        if re.match(r"[\w.$]+:|j\w+\s|b\.?(eq|ne|[gl][te])?\s|[ct]bn?z\s", line):
            blocks.append([])
        elif line and not line.startswith((".", "#", "//")):
            blocks[-1].append(line)
    return max((Loop(machine, block) for block in blocks), key=lambda loop: len(loop.matching(MULTIPLIES)))


def shares_of_peak(loop: Loop, cpu: str, mca: str) -> tuple[float, float]:
    """The cycles that the ports need for all multiplies, and for the dot products alone, over those of the loop."""

    def figure(name: str, instructions: list[str]) -> float:
        report = _output([mca, f"-mtriple={loop.machine}", f"-mcpu={cpu}", "-iterations=100"], "\n".join(instructions))
        return float(re.findall(rf"{name}:\s+([\d.]+)", report)[0])

    cycles = figure("Total Cycles", loop.instructions) / 100
    multiplies = loop.matching(MULTIPLIES)
    every, dots = (figure("Block RThroughput", part) for part in (multiplies, loop.matching(DOTS) or multiplies))
    return every / cycles, dots / cycles


def _output(command: list[str], text: str) -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19")
    parser.add_argument("--clang", help="compile with this instead of GCC")
    arguments = parser.parse_args()

    print(f"| Target | CPU | {' | '.join(TYPES)} | Spills |\n|{'---|' * (len(TYPES) + 3)}")
    for isa, cpus in CPUS.items():
        loops = [compile_loop(isa, type, arguments.clang) for type in TYPES]
        for cpu in cpus:
            cells = ("{:.0%} ({:.0%})".format(*shares_of_peak(loop, cpu, arguments.mca)) for loop in loops)
            print(f"| `{isa}` | {cpu} | {' | '.join(cells)} | {sum(len(loop.spills) for loop in loops)} |")


if __name__ == "__main__":
    main()
