"""What a run consists of, the most valuable first."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.gpu import ROOT, packages

# API errors are left to their callers, who provoke some on purpose.
_MEMCHECK = "--error-exitcode 86 --report-api-errors no --launch-timeout 0 --print-limit 10".split()  # noqa: SIM905
_KERNEL_TESTS = [f"tests/gpu/test_{name}.py" for name in ("products", "attention_kernels", "steps")]


@dataclass(frozen=True)
class Settings:
    folder: Path  # temporary
    is_simulated: bool
    for_pytest: Sequence[str] = ()

    @property
    def site(self) -> Path:
        return self.folder / "site"

    def events(self, step: str) -> Path:
        return self.folder / f"{step}.jsonl"

    def environment(self) -> dict[str, str]:
        paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")]), str(self.site)]
        switches = ("PYTHONUNBUFFERED", "HF_HUB_OFFLINE", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")
        variables = {"PYTHONPATH": os.pathsep.join(paths), **dict.fromkeys(switches, "1")}
        return os.environ | variables | ({"CUDA_VISIBLE_DEVICES": ""} if self.is_simulated else {})


Command = Callable[[str, Settings], list[str]]  # from the step's name


@dataclass(frozen=True)
class Step:
    name: str
    about: str
    command: Command
    seconds: int  # an estimate for 16 cores, which sets its share of the time
    is_required: bool = False  # by all later steps
    is_for_real_gpus: bool = False  # a simulation runs it only if it is named
    is_sanitized: bool = False
    may_be_cut_off: bool = False  # without failing the run
    prepares: str = ""  # the step whose kernels it compiles

    def obstacle(self) -> str | None:
        return "compute-sanitizer is not installed" if self.is_sanitized and not _sanitizer() else None

    def arguments(self, settings: Settings) -> list[str]:
        command = self.command(self.name, settings)
        return [str(_sanitizer()), *_MEMCHECK, *command] if self.is_sanitized else command


def _sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def _cases(function: str, *flags: str) -> Command:
    def command(name: str, settings: Settings) -> list[str]:
        simulate = ["--simulate"] * settings.is_simulated
        return [sys.executable, "-m", "benchmarks.gpu.child", function, str(settings.events(name)), *simulate, *flags]

    return command


def _pytest(name: str, settings: Settings, *, cores: float, arguments: Sequence[str] = ("tests/gpu",)) -> list[str]:
    """Most of the tests' time goes to compiling kernels, so they get that fraction of the cores."""
    workers = min(12, int(cores * len(os.sched_getaffinity(0))))
    is_parallel = workers > 1 and not packages.missing(["xdist"])
    return [
        *(sys.executable, "-m", "pytest", "-q", "--tb=short", "--no-summary", "--continue-on-collection-errors"),
        *("-p", "no:cacheprovider", "-p", "benchmarks.gpu.pytest_plugin"),
        *(f"--events={settings.events(name)}", f"--basetemp={settings.folder / name}"),
        *(["-p", "xdist.plugin", f"-n{workers}", "--dist=worksteal"] if is_parallel else []),
        *([] if settings.is_simulated else ["-m", "not simulated"]),
        *arguments,
        *settings.for_pytest,
    ]


def _tiles(name: str, settings: Settings) -> list[str]:
    """The simulated card has capability 8.9 itself, so there a few tests take Hopper's tiles."""
    few = ["--capability=9.0", _KERNEL_TESTS[0], "-k", "test_linear and Q4_K"]
    arguments = few if settings.is_simulated else ["--capability=8.9", *_KERNEL_TESTS]
    return _pytest(name, settings, cores=0.75, arguments=arguments)


def _remaining_tests(name: str, settings: Settings) -> list[str]:
    arguments = ["--full", f"--except-finished={settings.events('tests')}", "tests/gpu"]
    return _pytest(name, settings, cores=0.75, arguments=arguments)


def _warm_up(name: str, function: str) -> Step:
    about = f"compiles the kernels of {name} beside the tests, and runs whenever {name} does"
    command = _cases(function, "--warm-up")
    return Step(f"warm-up-{name}", about, command, 90, is_for_real_gpus=True, may_be_cut_off=True, prepares=name)


# The steps of a stage run side by side, so whatever is timed has a stage to itself. Triton compiles one kernel at a
# time, in 1 to 6 seconds, and keeps it on disk. So all compiling is done early, when many processes can share it.
STAGES = [
    [
        Step("machine", "the versions, the card and its driver", _cases("machine:describe"), 0, is_required=True),
        Step("build", "the C++ extension, in place, if it is stale", _cases("machine:build"), 0, is_required=True),
    ],
    [
        Step("doctor", "ktransformers doctor", _cases("machine:doctor"), 90),
        Step("tests", "tests/gpu", partial(_pytest, cores=0.75), 170),
        Step("graphs", "more batch sizes than graphs are kept, and two models", _cases("graphs:cases"), 90),
        _warm_up("products", "products:cases"),
        _warm_up("attention", "attention:cases"),
        _warm_up("sparse", "sparse:cases"),
        _warm_up("qwen3", "decode:qwen3"),
        _warm_up("deepseek", "decode:deepseek"),
        _warm_up("prefill", "prefill:cases"),
    ],
    [Step("handoff", "the round trip to the CPU experts, for each signalling", _cases("handoff:cases"), 15)],
    [Step("products", "products with packed weights, against bf16", _cases("products:cases"), 15)],
    [Step("qwen3", "Qwen3-30B's layers: hybrid decode against the CPU alone", _cases("decode:qwen3"), 35)],
    [Step("deepseek", "the same for DeepSeek's layers", _cases("decode:deepseek"), 35)],
    [Step("prefill", "streaming against the PCIe rate, and peak VRAM against the plan", _cases("prefill:cases"), 40)],
    [Step("attention", "decode against FlashInfer, and prefill against torch", _cases("attention:cases"), 15)],
    [Step("recurrent", "the delta rule, Mamba-2's scan and their convolution", _cases("recurrent:cases"), 15)],
    [Step("sparse", "the indexer, the attention after it, and a hyper-connection", _cases("sparse:cases"), 10)],
    [Step("scaling", "the CPU alone, on 1 to 16 threads", _cases("decode:scaling"), 35)],
    [
        Step(
            "sanitizer",
            "graphs, under compute-sanitizer",
            _cases("graphs:cases"),
            80,
            is_for_real_gpus=True,
            is_sanitized=True,
        ),
        Step("tiles", "the kernel tests, with the tile sizes of capability 8.9", _tiles, 45),
        Step("fork", "pinning up to 60 GB, and then forking", _cases("fork:cases"), 45),
    ],
    [
        Step("full", "the rest of tests/gpu --full", _remaining_tests, 30, is_for_real_gpus=True, may_be_cut_off=True),
        Step(
            "sanitizer-tests",
            "tests/gpu, under compute-sanitizer",
            partial(_pytest, cores=0.25),
            30,
            is_for_real_gpus=True,
            is_sanitized=True,
            may_be_cut_off=True,
        ),
    ],
]
STEPS = {step.name: step for stage in STAGES for step in stage}


def choose_stages(names: Sequence[str], settings: Settings) -> list[list[Step]]:
    def is_chosen(step: Step) -> bool:
        if step.is_required or step.name in names:
            return True
        return (not names or step.prepares in names) and not (step.is_for_real_gpus and settings.is_simulated)

    return [chosen for stage in STAGES if (chosen := list(filter(is_chosen, stage)))]
