"""Builds the C++ extension. The rest of the package is described in pyproject.toml."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

TARGETS = Path("csrc/kernels/targets")

# Each instruction set is one unit with flags of its own, chosen at run time. All else keeps to the baseline.
TARGET_FLAGS: dict[str, list[str]] = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    TARGET_FLAGS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    TARGET_FLAGS["avx512"] = TARGET_FLAGS["avx2"] + [f"-mavx512{name}" for name in ("f", "bw", "dq", "vl", "vnni")]
    TARGET_FLAGS["avx_vnni"] = TARGET_FLAGS["avx2"] + ["-mavxvnni"]
    TARGET_FLAGS["avx512_bf16"] = TARGET_FLAGS["avx512"] + ["-mavx512bf16"]
    TARGET_FLAGS["amx"] = TARGET_FLAGS["avx512_bf16"] + ["-mamx-tile", "-mamx-int8", "-mamx-bf16"]

# A compiler that fused multiplies and adds by itself would make a token's result depend on its batch.
FLAGS = ["-O3", "-ffp-contract=off", "-fno-wrapv", "-Wall", "-Wextra", "-pthread"]


class BuildPerTarget(build_ext):
    """Compiles the units in parallel, each with its instruction set's flags."""

    def build_extension(self, ext: Extension) -> None:
        compile_units = self.compiler.compile

        def compile_each(sources: list[str], *, extra_postargs: list[str], **options: object) -> list[str]:
            def compile_one(source: str) -> str:
                flags = TARGET_FLAGS[Path(source).stem] if Path(source).parent == TARGETS else []
                return compile_units([source], extra_postargs=extra_postargs + flags, **options)[0]

            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                return list(pool.map(compile_one, sources))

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
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
            libraries=["dl"],
        )
    ],
    cmdclass={"build_ext": BuildPerTarget},
)
