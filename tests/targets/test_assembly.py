"""What the compilers make of the source, which no emulation of that source would show."""

import platform
import re
import subprocess

import pytest

from benchmarks import inner_loops
from tests.targets.building import FLAGS, compile_source, require

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="this machine is not x86")

CLANG = "clang++-19"
both_compilers = pytest.mark.parametrize("compiler", ["g++", pytest.param(CLANG, marks=pytest.mark.full)])

CONFIGURES = """
#include <unistd.h>
#include "simd/amx.h"
extern "C" void show(const void* configuration) { _exit(write(1, configuration, 64) != 64); }
int main(int count, char**) { const kt::Amx::Registers registers(10 + count, 4 * count); }
"""

# The same instructions twice: as we write them, and as the compiler's own intrinsics do.
TILE_INSTRUCTIONS = """
#include <immintrin.h>
#include "simd/tile_registers.h"
void f(void* rows, long stride) {
#ifdef OURS
  using T = kt::TileRegisters;
  T::zero<3>(); T::load<4>(rows, stride); T::multiply_bytes<1, 5, 6>(); T::multiply_bfloats<2, 4, 7>();
  T::store<0>(rows, stride); T::release();
#else
  _tile_zero(3); _tile_loadd(4, rows, stride); _tile_dpbssd(1, 5, 6); _tile_dpbf16ps(2, 4, 7);
  _tile_stored(0, rows, stride); _tile_release();
#endif
}
"""


@both_compilers
def test_the_tile_configuration_is_stored_before_it_is_loaded(compiler, tmp_path):
    """Runs the optimized assembly, with a call in place of the one instruction."""
    require(compiler)
    source, assembly, program = (tmp_path / name for name in ("unit.cpp", "unit.s", "program"))
    source.write_text(CONFIGURES)
    # Without AVX-512, which this CPU may lack, and without a red zone, which the call would overwrite.
    compile_source(compiler, source, assembly, "-S", "-Wno-psabi", "-mno-red-zone")
    text, count = re.subn(r"ldtilecfg\s+(\S+)", r"lea \1, %rdi; call show", assembly.read_text())
    assembly.write_text(text)
    subprocess.run([compiler, assembly, "-o", program], check=True)
    row_bytes, rows = [64, 0] * 4 + [16, 0] * 2 + [64, 0] * 2, [11] * 6 + [4] * 2
    assert count == 1
    assert list(subprocess.check_output([program])) == [1, *[0] * 15, *row_bytes, *[0] * 16, *rows, *[0] * 8]


@both_compilers
def test_our_tile_instructions_are_those_of_the_intrinsics(compiler, tmp_path):
    require(compiler, "objdump")
    (source := tmp_path / "unit.cpp").write_text(TILE_INSTRUCTIONS)

    def instructions(definition):
        compile_source(compiler, source, tmp_path / "unit.o", "-c", definition, *FLAGS["TARGETS"]["x86_64"]["amx"])
        return re.findall(
            r"\t(t(?:ile|dp).*)", subprocess.check_output(["objdump", "-d", tmp_path / "unit.o"], text=True)
        )

    ours = instructions("-DOURS")
    assert len(ours) == 6
    assert ours == instructions("-DTHEIRS")


@pytest.mark.parametrize("isa", inner_loops.CPUS)
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "Q6_K" else pytest.mark.full) for kind in inner_loops.TYPES]
)
def test_a_prefill_loop_spills_no_vector(isa, kind):
    require("aarch64-linux-gnu-g++" if isa == "neon" else "x86_64-linux-gnu-g++")
    loop = inner_loops.compile_loop(isa, kind)
    assert len(loop.matching(inner_loops.MULTIPLIES)) >= 48
    assert loop.spills == []
    if isa == "avx_vnni":  # without the prefix, the assembler takes AVX-512's encoding
        assert all(line.startswith("{vex}") for line in loop.matching(inner_loops.DOTS))
