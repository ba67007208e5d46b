"""Builds the C++ extension. The rest of the package is described in pyproject.toml."""

import os
import runpy
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

SOURCE = Path("csrc")
TARGETS = SOURCE / "kernels/targets"
FLAGS = runpy.run_path("csrc/flags.py")
FINGERPRINT = runpy.run_path("ktransformers/kernels/fingerprint.py")
MACHINE = sysconfig.get_platform().rpartition("-")[2]  # which a cross build sets
TARGET_FLAGS: dict[str, list[str]] = {"portable": FLAGS["PORTABLE"], **FLAGS["TARGETS"].get(MACHINE, {})}

# What the build needs, as a file that compiles only if it is there.
NEEDS = {
    "#include <span>\nstd::span<int> numbers;": (
        "a C++20 compiler, such as GCC 12 or Clang 19. Install one (`apt install g++`, `dnf install gcc-c++`), "
        "or name it in CC and CXX"
    ),
    "#include <Python.h>": (
        "this Python's headers. Install them (`apt install python3-dev`, `dnf install python3-devel`)"
    ),
}


def own_flags(source: Path) -> list[str]:
    if source.parent == TARGETS:
        return TARGET_FLAGS[source.stem]
    return [f"-DKT_SOURCE={FINGERPRINT['fingerprint'](SOURCE)}"] if source.name == "module.cpp" else []


class BuildPerTarget(build_ext):
    """Compiles the units in parallel, each with its instruction set's flags."""

    def build_extension(self, ext: Extension) -> None:
        self.check_tools(ext)
        compile_units = self.compiler.compile

        def compile_each(sources: list[str], *, extra_postargs: list[str], **options: object) -> list[str]:
            def compile_one(source: str) -> str:
                return compile_units([source], extra_postargs=extra_postargs + own_flags(Path(source)), **options)[0]

            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                # The targets take longest, so they start first.
                return list(pool.map(compile_one, sorted(sources, key=lambda source: Path(source).parent != TARGETS)))

        self.compiler.compile = compile_each
        super().build_extension(ext)

    def check_tools(self, ext: Extension) -> None:
        if not sysconfig.get_platform().startswith("linux"):
            raise PlatformError("ktransformers runs only on Linux.")
        flags = [*ext.extra_compile_args, *(flag for own in TARGET_FLAGS.values() for flag in own)]
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            for text, need in NEEDS.items():
                probe.write_text(text + "\n")
                try:
                    self.compiler.compile([str(probe)], output_dir=folder, extra_postargs=flags)
                except CompileError as error:
                    raise PlatformError(f"building ktransformers needs {need}.") from error


files = FINGERPRINT["source_files"](SOURCE)
units = [path for path in files if path.suffix == ".cpp" and (path.parent != TARGETS or path.stem in TARGET_FLAGS)]

setup(
    ext_modules=[
        Pybind11Extension(
            "ktransformers.kernels._native",
            sources=list(map(str, units)),
            depends=list(map(str, files)),
            include_dirs=[str(SOURCE)],
            cxx_std=20,
            extra_compile_args=FLAGS["COMMON"],
            extra_link_args=["-pthread"],
            libraries=["dl"],
        )
    ],
    cmdclass={"build_ext": BuildPerTarget},
)
