"""The Python side of emulation/driver.cpp."""

import os
import subprocess
from dataclasses import astuple, dataclass

import numpy as np

from ktransformers.kernels.extension import codebooks
from tests.support import blocks

MAX_TOKENS = 96


@dataclass(frozen=True)
class X86:
    """What CPUID, XCR0 and Linux answer. The defaults are a Xeon 8480+'s (Sapphire Rapids)."""

    leaf1_ecx: int = 0x7FFEFBFF
    leaf7_eax: int = 0x2
    leaf7_ebx: int = 0xF3BFBFFB
    leaf7_ecx: int = 0xFB417FEE
    leaf7_edx: int = 0xFFDD4432
    subleaf1_eax: int = 0x1C30
    enabled_state: int = 0x602E7
    grants_tiles: bool = True

    def environment(self):
        return os.environ | {"DESCRIBED_CPU": " ".join(f"{int(field):x}" for field in astuple(self))}


class Driver:
    def __init__(self, command, isa, bf16_products):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([*command, isa, str(int(bf16_products))], env=X86().environment(), **pipes)
        for name, ranks in codebooks().items():
            self.call("install_codebook", name, ranks)

    def call(self, *arguments):
        for argument in arguments:
            data = argument.encode() if isinstance(argument, str) else np.asarray(argument).tobytes()
            self.process.stdin.write(len(data).to_bytes(8, "little") + data)
        self.process.stdin.flush()
        size = self.process.stdout.read(8)
        assert size, f"the driver ended with status {self.process.wait()}"
        return np.frombuffer(self.process.stdout.read(int.from_bytes(size, "little")), np.float32)

    def multiply(self, kind, stored, x):
        out = self.call("multiply", kind, len(stored), x.shape[1], stored, x)
        return out.reshape(MAX_TOKENS, -1)[: len(x), : len(stored)]

    def dequantize(self, kind, stored):
        rows, columns = len(stored), blocks.columns_of(stored, kind)
        panels = self.call("widen", kind, rows, columns, stored, np.full(16, 2, np.float32)) / 2
        return np.concatenate(panels.reshape(-(-rows // 16), -1, 16), axis=1).T[:rows, :columns]
