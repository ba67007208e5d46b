"""The same binary on emulated CPUs, where a stray AVX instruction would be fatal."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ktransformers.kernels.cpu import native

# Imports the extension alone: torch takes minutes under emulation.
SCRIPT = """
import _native as native, numpy as np
cpu = native.Cpu(native.supported_isas()[0], 2)
x = np.ones((5, 256), np.float32)
for kind in native.tile_columns():
    matrix = native.Matrix(kind, 1, 256, 256)
    cpu.pack(matrix, 0, 0, np.zeros((256, native.packed_bytes(kind, 1, 256, 256) // 256), np.uint8))
    cpu.linear(matrix, 0, x[:1]), cpu.dequantize(matrix, 0, np.arange(3))
    cpu.experts(native.Experts([[matrix] * 3], native.Gating()), x, np.zeros((5, 1), np.int64), x[:, :1].copy())
print(cpu.isa)
"""


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
@pytest.mark.parametrize(("model", "isa"), [("Nehalem", "portable"), ("IvyBridge", "portable"), ("Haswell", "avx2")])
def test_an_older_cpu_gets_what_it_can_run(model, isa):
    command = ["qemu-x86_64", "-cpu", model, sys.executable, "-c", SCRIPT]
    # The variable would force NumPy's own kernels onto a CPU that lacks them.
    environment = {name: value for name, value in os.environ.items() if name != "OPENBLAS_CORETYPE"}
    result = subprocess.run(
        command, env=environment, cwd=Path(native.__file__).parent, capture_output=True, text=True, timeout=300
    )
    assert result.stdout.strip() == isa, result.stderr
