"""Builds emulation/driver.cpp around the kernels' own source, once for each state of that source."""

import fcntl
import hashlib
import platform
import runpy
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ktransformers.kernels.cpu import native

ROOT = Path(__file__).parents[2]
SOURCE, EMULATION = ROOT / "csrc", Path(__file__).parent / "emulation"
FLAGS = runpy.run_path(SOURCE / "flags.py")
COMPILERS = {"x86_64": "g++", "aarch64": "aarch64-linux-gnu-g++"}

_PACKAGES = {
    "g++": "g++",
    "x86_64-linux-gnu-g++": "g++",
    "aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu",
    "clang++-19": "clang-19",
    "objdump": "binutils",
    "qemu-aarch64": "qemu-user",
    "qemu-x86_64": "qemu-user",
}
_SHARED = ["formats/format", "formats/quantize", "kernels/dispatch", "kernels/features", "runtime/system"]
_EMULATED = [*FLAGS["TARGETS"]["x86_64"]["avx2"], "-Wno-psabi", "-include", "intrinsics.h"]


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}, from Debian's package {_PACKAGES[program]}")


def compile_source(compiler, source, output, *flags):
    command = [compiler, "-std=c++20", *FLAGS["COMMON"], *flags, f"-I{SOURCE}", source, "-o", output]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def build_driver(machine, thorough):
    """Quickly built, unless `thorough`: then optimized as in a release for Arm, and with AddressSanitizer for x86."""
    units = {SOURCE / f"{name}.cpp": [] for name in [*_SHARED, "kernels/targets/portable"]} | {
        EMULATION / "driver.cpp": []
    }
    targets = FLAGS["TARGETS"][machine]
    if machine == "x86_64":
        if platform.machine() != machine or "avx2" not in native.supported_isas():
            pytest.skip("this machine lacks AVX2, which the emulation needs")
        if not Path("/usr/include/simde").exists():
            pytest.skip("needs SIMDe, from Debian's package libsimde-dev")
        units |= {SOURCE / f"kernels/targets/{name}.cpp": _EMULATED for name in targets}
        units[SOURCE / "kernels/features.cpp"] = ["-include", "described_cpu.h"]
        flags = ["-Og", f"-I{EMULATION}", *["-fsanitize=address"] * thorough]
    else:
        require(COMPILERS[machine], "qemu-aarch64")
        units |= {SOURCE / f"kernels/targets/{name}.cpp": own for name, own in targets.items()}
        flags = ["-static", *["-Og"] * (not thorough)]

    return built(f"{machine}-{'thorough' if thorough else 'quick'}", COMPILERS[machine], units, flags)


def built(name, compiler, units, flags, link_flags=()):
    """`units` has each source file's own flags. The result is kept until a source or a flag changes."""
    folder = ROOT / "build/tests" / name
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        binary = folder / f"binary-{_state_of_source(units, flags, link_flags)}"
        if not binary.exists():
            for stale in folder.glob("binary-*"):
                stale.unlink()
            _build(compiler, units, flags, link_flags, binary)
    return binary


def _build(compiler, units, flags, link_flags, binary):
    def compile_unit(source):
        output = binary.with_name(f"{source.parent.name}-{source.stem}.o")
        compile_source(compiler, source, output, "-c", *flags, *units[source])
        return output

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_unit, units))
    subprocess.run([compiler, *flags, *objects, *link_flags, "-o", binary], check=True)


def _state_of_source(*settings):
    paths = sorted(
        path for folder in (SOURCE, ROOT / "tests") for path in folder.rglob("*") if path.suffix in (".h", ".cpp")
    )
    content = repr([FLAGS["COMMON"], *settings]).encode() + b"".join(path.read_bytes() for path in paths)
    return hashlib.sha256(content).hexdigest()[:16]
