"""Builds the C++ extension. The rest of the package is described in pyproject.toml."""

import os
import runpy
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

TARGETS = Path("csrc/kernels/targets")
FLAGS = runpy.run_path("csrc/flags.py")
MACHINE = sysconfig.get_platform().rpartition("-")[2]  # which a cross build sets
TARGET_FLAGS: dict[str, list[str]] = {"portable": FLAGS["PORTABLE"], **FLAGS["TARGETS"].get(MACHINE, {})}


class BuildPerTarget(build_ext):
    """Compiles the units in parallel, each with its instruction set's flags."""

    def build_extension(self, ext: Extension) -> None:
        compile_units = self.compiler.compile

        def compile_each(sources: list[str], *, extra_postargs: list[str], **options: object) -> list[str]:
            def compile_one(source: str) -> str:
                flags = TARGET_FLAGS[Path(source).stem] if Path(source).parent == TARGETS else []
                return compile_units([source], extra_postargs=extra_postargs + flags, **options)[0]

            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                # The targets take longest, so they start first.
                return list(pool.map(compile_one, sorted(sources, key=lambda source: Path(source).parent != TARGETS)))

        self.compiler.compile = compile_each
        super().build_extension(ext)


sources = [path for path in Path("csrc").rglob("*.cpp") if path.parent != TARGETS or path.stem in TARGET_FLAGS]

setup(
    ext_modules=[
        Pybind11Extension(
            "ktransformers.kernels._native",
            sources=sorted(map(str, sources)),
            depends=sorted(map(str, Path("csrc").rglob("*.h"))),
            include_dirs=["csrc"],
            cxx_std=20,
            extra_compile_args=FLAGS["COMMON"],
            extra_link_args=["-pthread"],
            libraries=["dl"],
        )
    ],
    cmdclass={"build_ext": BuildPerTarget},
)
