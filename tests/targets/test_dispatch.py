"""Which target is chosen: on emulated CPUs, on described ones, and when one is forced or wrong."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ktransformers import KTransformersError, optimize_and_load_gguf
from ktransformers.errors import KTransformersWarning
from ktransformers.kernels import isa as isa_check
from ktransformers.kernels.cpu import native, select_cpu
from tests.support import blocks, tiny
from tests.targets.building import require
from tests.targets.driver import X86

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
for isa in set(native.built_isas()) - set(native.supported_isas()):
    try:
        print(native.Cpu(isa, 1, bf16_products=True))
    except ValueError:
        pass
print(cpu.isa)
"""


@pytest.mark.full(but=["IvyBridge-portable", "Haswell-avx2"])
@pytest.mark.skipif(platform.machine() != "x86_64", reason="this machine is not x86")
@pytest.mark.parametrize(("model", "isa"), [("Nehalem", "portable"), ("IvyBridge", "portable"), ("Haswell", "avx2")])
def test_an_older_cpu_gets_what_it_can_run(model, isa):
    """The extension itself, where a stray instruction of a later set would be fatal."""
    require("qemu-x86_64")
    command = ["qemu-x86_64", "-cpu", model, sys.executable, "-c", SCRIPT]
    # The variable would force NumPy's own kernels onto a CPU that lacks them.
    environment = {name: value for name, value in os.environ.items() if name != "OPENBLAS_CORETYPE"}
    result = subprocess.run(
        command, env=environment, cwd=Path(native.__file__).parent, capture_output=True, text=True, timeout=300
    )
    assert result.stdout.strip() == isa, result.stderr


@pytest.mark.parametrize(
    ("model", "supported"), [("cortex-a72", "portable"), ("neoverse-n1", "neon portable"), ("max", "neon portable")]
)
def test_an_arm_cpu_gets_what_it_can_run(driver_of, model, supported):
    assert (
        subprocess.check_output(["qemu-aarch64", "-cpu", model, driver_of("aarch64")], text=True).strip() == supported
    )


def without(field, *bits):
    return X86(**{field: getattr(X86, field) & ~sum(1 << bit for bit in bits)})


# The bits are numbered as in Intel's manual. A star marks bf16 products.
DESCRIBED = {
    "Sapphire Rapids": (X86(), "amx* avx512* avx_vnni avx2"),
    "tiles refused": (X86(grants_tiles=False), "avx512* avx_vnni avx2"),
    "a kernel without tiles": (without("enabled_state", 17, 18), "avx512* avx_vnni avx2"),
    "no AMX-INT8": (without("leaf7_edx", 25), "avx512* avx_vnni avx2"),
    "no AMX-BF16": (without("leaf7_edx", 22), "avx512* avx_vnni avx2"),
    "no subleaf 1, as on Ice Lake": (X86(leaf7_eax=0), "avx512 avx2"),
    "no AVX-VNNI, as on Zen 4": (without("subleaf1_eax", 4), "amx* avx512* avx2"),
    "no AVX-512 VNNI": (without("leaf7_ecx", 11), "avx_vnni avx2"),
    "no AVX-512, as on Alder Lake": (without("leaf7_ebx", 16, 17, 30, 31), "avx_vnni avx2"),
    "AVX-512 not enabled": (without("enabled_state", 5, 6, 7), "avx_vnni avx2"),
    "AVX not enabled": (without("enabled_state", 2), ""),
    "no OSXSAVE": (without("leaf1_ecx", 27), ""),
    "no F16C": (without("leaf1_ecx", 29), ""),
}


@pytest.mark.parametrize(("cpu", "supported"), DESCRIBED.values(), ids=DESCRIBED)
def test_a_described_cpu_gets_what_it_has_and_may_use(driver_of, cpu, supported):
    names = subprocess.check_output([driver_of("x86_64")], env=cpu.environment(), text=True)
    assert names.split() == [*supported.split(), "portable"]


def test_a_target_can_be_forced(monkeypatch):
    monkeypatch.setenv("KTRANSFORMERS_ISA", "Portable")
    assert select_cpu().isa == "portable"
    with pytest.warns(KTransformersWarning, match="bf16_products has no effect with the portable kernels"):
        select_cpu(bf16_products=True)
    monkeypatch.setenv("KTRANSFORMERS_ISA", "portible")
    with pytest.raises(KTransformersError, match="Did you mean 'portable'"):
        select_cpu()


@pytest.mark.parametrize("isa", sorted({"amx", "avx512", "avx_vnni", "avx2", "neon"} - set(blocks.ISAS)))
def test_forcing_a_target_that_the_cpu_lacks_is_an_error(monkeypatch, isa):
    monkeypatch.setenv("KTRANSFORMERS_ISA", isa)
    with pytest.raises(KTransformersError, match=f"this CPU lacks {isa}, .* It runs: {blocks.ISAS[0]}"):
        select_cpu()


@pytest.mark.parametrize("isa", blocks.ISAS)
@pytest.mark.parametrize("bf16_products", [False, True])
def test_every_target_here_passes_its_comparison(isa, bf16_products):
    isa_check.check_isa(isa, bf16_products)


@pytest.mark.skipif(len(blocks.ISAS) == 1, reason="this machine runs only the portable kernels")
@pytest.mark.parametrize("fault", [1.001, float("nan")])
def test_a_wrong_target_gives_way_to_the_next(monkeypatch, moe, fault):
    best, following = blocks.ISAS[:2]
    linear = native.Cpu.linear

    def faulty(cpu, matrix, index, x):
        return linear(cpu, matrix, index, x) * (fault if cpu.isa == best and len(x) > 8 else 1)

    monkeypatch.delenv("KTRANSFORMERS_ISA", raising=False)
    monkeypatch.setattr(native.Cpu, "linear", faulty)
    monkeypatch.setattr(isa_check, "_results", isa_check._results.__wrapped__)  # without the cache
    with pytest.warns(KTransformersWarning, match=f"the {best} kernels are wrong .* 19 x BF16 .* Using {following}"):
        model = optimize_and_load_gguf(moe.empty())
    assert model.lm_head.weight.matrix.cpu.isa == following
    torch.testing.assert_close(tiny.logits(model, tiny.ids(20)), tiny.logits(moe.stock, tiny.ids(20)))
