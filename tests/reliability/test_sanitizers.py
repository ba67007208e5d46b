"""The extension's own source, built with each sanitizer, under whole models and in native/scenarios.py."""

import os
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest

from ktransformers.kernels.cpu import native
from tests.support.specimens import FORMATS
from tests.targets.building import FLAGS, ROOT, SOURCE, built

NATIVE = Path(__file__).parent / "native"
RUNTIMES = {"address,undefined": "libasan.so", "thread": "libtsan.so"}
OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=5",  # Python frees little at its exit
    "TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1:atexit_sleep_ms=200",
}


def build(sanitizers, isa, has_all_formats):
    """In three units, since most of the time goes to the headers."""
    module, *bindings = sorted(SOURCE.glob("bindings/*.cpp"), key=lambda path: (path.stem != "module", path))
    core = sorted(set(SOURCE.glob("*/*.cpp")) - {module, *bindings})
    units = {
        SOURCE / f"kernels/targets/{isa}.cpp": FLAGS["TARGETS"][platform.machine()][isa],
        # pybind11 is slow to optimize.
        module: ["-O0", "-g0", f"-DKT_SOURCE={native.SOURCE}", *(f"-include{path}" for path in bindings)],
        NATIVE / "stand_ins.cpp": [f"-include{path}" for path in core],
    }
    units[module] += [] if has_all_formats else ["-fno-sanitize=undefined"]
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-Og", "-g1", "-fPIC", "-fvisibility=hidden"]
    flags += [f"-I{folder}" for folder in (pybind11.get_include(), sysconfig.get_path("include"))]
    flags += [] if has_all_formats else [f"-I{NATIVE / 'few'}"]
    name = f"{sanitizers}-{'all' if has_all_formats else 'few'}"
    return built(name, "g++", units, flags, ["-shared", "-Wl,--wrap=mmap,--wrap=munmap"])


def run_scenarios(extension, isa, models, libraries=()):
    found = (subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in libraries)
    environment = os.environ | OPTIONS | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    # The sanitizers of GCC 12 need addresses that newer kernels hand out at random.
    command = ["setarch", "-R", "env", f"LD_PRELOAD={' '.join(found)}", sys.executable, "-m"]
    command += ["tests.reliability.native.scenarios", extension, isa, *(model.source for model in models)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.split()[-1] == "work_is_left_in_flight"


@pytest.fixture
def models(specimens):
    return [specimens("deepseek_v3", "Q4_K"), specimens("qwen3_moe", "Q8_0")]


@pytest.fixture
def isa():
    """The best one that has all of its kernels in one unit."""
    for name in native.supported_isas():
        if name in ("avx512", "avx2", "neon"):
            return name
    pytest.skip("this machine runs only the portable kernels")


@pytest.mark.full(but=["address,undefined"])
@pytest.mark.parametrize("sanitizers", RUNTIMES)
def test_a_sanitizer_finds_nothing(sanitizers, isa, models):
    run_scenarios(build(sanitizers, isa, False), isa, models, [RUNTIMES[sanitizers], "libstdc++.so"])


@pytest.mark.full
@pytest.mark.parametrize("sanitizers", RUNTIMES)
def test_nor_in_recurrent_layers(sanitizers, isa, specimens):
    models = [specimens(case, "Q8_0") for case in ("nemotron_h", "qwen3_5_moe_text", "kimi_linear", "lfm2_moe")]
    run_scenarios(build(sanitizers, isa, False), isa, models, [RUNTIMES[sanitizers], "libstdc++.so"])


@pytest.mark.full
def test_nor_in_any_kind_of_format(isa, models, specimens):
    models += [specimens("gpt_oss" if index % 2 else "qwen3_next", kind) for index, kind in enumerate(FORMATS)]
    run_scenarios(build("address,undefined", isa, True), isa, models, ["libasan.so", "libstdc++.so"])
