"""The PTX runner, on PTX that is written here. compiled/test_faults.py gives it Triton's."""

import random
import re
import subprocess
from collections import Counter

import numpy as np
import pytest
import triton

from tests.gpu.support.ptx import Fault, Kernel

pytestmark = pytest.mark.simulated

MODULE = """
.version 8.7
.target sm_89
.address_size 64
.extern .shared .align 16 .b8 global_smem[];
.visible .entry tiny(
    .param .u64 pointer
)
.reqntid {threads}
{{
    .reg .b32 a, b, c, d, e, thread, program, place;
    .reg .b64 base, own, wide;
    .reg .pred p;
    ld.param.b64 base, [pointer];
    mov.u32 thread, %tid.x;
    mov.u32 program, %ctaid.x;
    shl.b32 place, thread, 2;
    mad.lo.s32 a, program, {threads}, thread;
    mad.wide.u32 own, a, 4, base;
    {body}
    ret;
}}
"""


def run(body, threads=64, programs=1, words=None, seed=0):
    """Each thread has a word of global memory at `own`, and one of shared memory at `place`. Returns the former."""
    memory = np.arange(words or threads * programs, dtype=np.uint32)
    start, kernel = memory.ctypes.data, Kernel(MODULE.format(threads=threads, body=body), 4 * threads)
    kernel.launch((programs,), [start], [(start, start + memory.nbytes)], seed)
    return memory.tolist()


def integer(rng):
    return rng.choice([0, 1, -1, 7, -7, 2**31, 2**31 - 1, *(rng.getrandbits(32) for _ in range(3))]) % 2**32


def divisor(rng):
    return integer(rng) or 4


def count(rng):
    return rng.choice([0, 1, 4, 8, 15, 16, 17, 31, 32, 33, 40, 63, 64, 200, 255, 256, 260])


def real(rng):
    special = [0.0, -0.0, 1e-45, -1e-45, np.inf, -np.inf, np.nan, 1.5, 2.5, -2.5, 2.0**31, -(2.0**32), 3.4e38]
    return int(np.float32(rng.choice([*special, *(rng.gauss(0, 9) for _ in range(9))])).view(np.uint32))


def forms(opcodes, *makers, then=""):
    operands = ", ".join(["p" if then else "d", *"abce"[: len(makers)]])
    return [(f"{opcode} {operands}; {then}", makers) for opcode in opcodes.split()]


FOLDED = [
    *forms("abs.s32 neg.s32 not.b32 popc.b32 cvt.rn.f32.s32 cvt.rn.f32.u32", integer),
    *forms("cvt.s32.s8 cvt.s8.s32 cvt.u8.s32 cvt.u32.s16 cvt.s32.u16", integer),
    *forms("add.s32 sub.s32 mul.lo.s32 mul.hi.s32 mul.hi.u32 min.s32 max.u32 and.b32 or.b32 xor.b32", integer, integer),
    *forms("div.s32 div.u32 rem.s32 rem.u32", integer, divisor),
    *forms("mad.lo.s32", integer, integer, integer),
    *forms("shl.b32 shr.u32 shr.s32", integer, count),
    *forms("shf.l.wrap.b32 shf.r.wrap.b32 shf.l.clamp.b32 shf.r.clamp.b32", integer, integer, count),
    *forms("bfe.u32 bfe.s32", integer, count, count),
    *forms("bfi.b32", integer, integer, count, count),
    *forms("cvt.rzi.s32.f32 cvt.rni.s32.f32 cvt.rzi.u32.f32 cvt.rmi.f32.f32 cvt.rpi.ftz.f32.f32", real),
    *forms("mul.ftz.f32 min.f32 max.f32 cvt.rn.f16x2.f32", real, real),
    *forms("setp.lt.s32 setp.lt.u32 setp.ne.b32", integer, integer, then="selp.b32 d, 1, 2, p;"),
    *forms("setp.eq.f32 setp.ne.f32 setp.ge.f32 setp.nan.f32 setp.num.f32", real, real, then="selp.b32 d, 1, 2, p;"),
    *forms("setp.equ.f32 setp.neu.f32 setp.ltu.f32", real, real, then="selp.b32 d, 1, 2, p;"),
    ("mul.wide.s32 wide, a, b; shr.s64 wide, wide, c; cvt.u32.u64 d, wide;", (integer, integer, count)),
    ("mul.wide.u32 wide, a, b; shl.b64 wide, wide, c; mov.b64 {e, d}, wide;", (integer, integer, count)),
]


def constants_stored(module, folder):
    """By byte offset, the constants that the machine code stores."""
    tools, source, binary = triton.knobs.nvidia, folder / "tiny.ptx", folder / "tiny.cubin"
    source.write_text(module)
    subprocess.run([tools.ptxas.path, "-arch=sm_89", source, "-o", binary], check=True)
    listing = subprocess.check_output([tools.nvdisasm.path, "-c", binary], text=True)
    registers, stored = {"RZ": 0}, {}
    for opcode, text in re.findall(r"\*/\s+(?:@\S+ )?([A-Z]\S*) (.*?) ;", listing):
        operands = text.replace(".reuse", "").split(", ")
        first, last = operands[0], operands[-1]
        if opcode.startswith("STG"):
            stored[int(re.search(r"\+(0x\w+)", first)[1], 16)] = registers.get(last)
        else:
            is_constant = opcode in ("MOV", "IMAD.MOV.U32") and re.fullmatch(r"-?0x\w+", last)
            registers[first] = int(last, 16) % 2**32 if is_constant else None
    return {offset: value for offset, value in stored.items() if value is not None}


def test_arithmetic_is_the_assemblers(tmp_path):
    """NVIDIA's assembler computes most instructions whose operands are constants, which makes it a reference."""
    rng = random.Random(0)
    cases = [(code, [make(rng) for make in makers]) for code, makers in FOLDED for _ in range(50)]
    cases = {8 * index: case for index, case in enumerate(cases, 1)}  # apart, or it joins the stores
    body = "\n".join(
        "".join(f"mov.b32 {name}, {value};" for name, value in zip("abce", values, strict=False))
        + f"{code} st.global.b32 [base+{offset}], d;"
        for offset, (code, values) in cases.items()
    )
    expected = constants_stored(MODULE.format(threads=32, body=body), tmp_path)
    words, checked = run(body, threads=32, words=max(cases) // 4 + 1), Counter()
    for offset, value in expected.items():
        code, ours = cases[offset][0], words[offset // 4]
        is_float = re.match(r"(mul|min|max|cvt.*f32)\S*\.f32", code)
        are_nan = is_float and min(value % 2**31, ours % 2**31) > 0x7F800000  # their bits may differ
        assert ours == value or are_nan, cases[offset]
        checked[code] += 1
    assert [code for code, _ in FOLDED if checked[code] < 5] == []


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("prmt.b32 d, 0x33221100, 0x77665544, 0x0527;", 0x00552277),
        ("prmt.b32 d, 0x7F008000, 0, 0x1B9B;", 0x8000FF00),
        ("copysign.f32 d, 0fBF800000, 0f40000000;", 0xC0000000),
        ("add.f32 d, 0f3F800001, 0f33800000;", 0x3F800002),  # a tie
        ("max.NaN.f32 d, 0f7FFFFFFF, 0f40000000;", 0x7FFFFFFF),
        ("cvt.rn.bf16x2.f32 d, 0f3F808000, 0f3F818000;", 0x3F803F82),  # two ties
        ("fma.rn.f32 d, 0f3F800800, 0f3F800800, 0fBF801000;", 0x33800000),  # (1 + 2**-12)**2 - (1 + 2**-11)
        ("fma.rn.bf16x2 d, 0x40004040, 0x40404040, 0x3F80BF80;", 0x40E04100),  # 2 * 3 + 1 and 3 * 3 - 1
        ("ex2.approx.ftz.f32 d, 0fC3020000;", 0),  # 2**-130 is subnormal
    ],
)
def test_arithmetic_that_the_assembler_leaves(code, expected):
    assert run(f"{code} st.global.b32 [own], d;") == [expected] * 64


@pytest.mark.parametrize(
    ("code", "source"),
    [
        ("shfl.sync.bfly.b32 d, thread, 5, 31, -1;", lambda thread: thread ^ 5),
        ("shfl.sync.up.b32 d, thread, 3, 0, -1;", lambda thread: thread - 3 * (thread % 32 >= 3)),
        ("shfl.sync.down.b32 d, thread, 3, 31, -1;", lambda thread: thread + 3 * (thread % 32 < 29)),
        ("shfl.sync.idx.b32 d, thread, 10, 0x181F, -1;", lambda thread: thread // 8 * 8 + 2),
        ("redux.sync.max.s32 d, thread, -1;", lambda thread: thread | 31),
    ],
)
def test_warps_exchange_values(code, source):
    assert run(f"{code} st.global.b32 [own], d;") == list(map(source, range(64)))


def test_threads_and_programs_diverge_and_meet_again():
    body = """mov.b32 d, 0; and.b32 b, thread, 3; add.s32 b, b, program; bra.uni test;
        done: bar.sync 0; st.global.b32 [own], d; ret;
        again: add.s32 d, d, 10; sub.s32 b, b, 1;
        test: setp.gt.s32 p, b, 0; @!p bra done; bra.uni again;"""
    assert run(body, programs=70) == [10 * (thread % 4 + program) for program in range(70) for thread in range(64)]


def test_a_jump_table():
    body = """and.b32 b, thread, 1; add.s32 b, b, program; table: .branchtargets third, first, second; brx.idx b, table;
        first: mov.b32 d, 1; bra done;
        second: mov.b32 d, 2; bra done;
        third: mov.b32 d, 3;
        done: st.global.b32 [own], d;"""
    assert run(body, programs=2) == [3, 1] * 32 + [1, 2] * 32


def test_the_seed_orders_the_programs():
    body = "setp.eq.b32 p, thread, 0; @p atom.global.gpu.relaxed.add.u32 d, [base], 1; @p st.global.b32 [own+4], d;"
    first, second = (run(body, programs=9, seed=seed)[1::64] for seed in (0, 1))
    assert sorted(first) == sorted(second) == list(range(9))
    assert sorted(first) != first != second


STORE, BARRIER = "st.shared.b32 [place], thread;", "bar.sync 0;"
LOAD_OTHERS = "xor.b32 b, place, 128; ld.shared.b32 d, [b];"  # of the other warp
COPY = "cp.async.ca.shared.global [place], [own], 4; cp.async.commit_group;"
WAIT, LOAD_OWN = "cp.async.wait_group 0;", "ld.shared.b32 d, [place];"


@pytest.mark.parametrize("start", [STORE, COPY + WAIT, COPY + "cp.async.commit_group; cp.async.wait_group 1;"])
def test_warps_meet_in_shared_memory(start):
    assert run(start + BARRIER + LOAD_OTHERS + "st.global.b32 [own], d;") == [thread ^ 32 for thread in range(64)]


def test_warps_may_store_the_same_value():
    assert (
        run("st.shared.b32 [global_smem+8], 5; ld.shared.b32 d, [global_smem+8]; st.global.b32 [own], d;") == [5] * 64
    )


def test_of_one_warps_stores_to_a_place_one_wins():
    words = run("and.b32 b, place, 128; st.shared.b32 [b], thread; ld.shared.b32 d, [b]; st.global.b32 [own], d;")
    assert words == [words[0]] * 32 + [words[32]] * 32 and words[0] < 32 <= words[32] < 64


FAULTS = {
    "load past the end": ("ld.global.b32 d, [own+4];", "out-of-bounds"),
    "store before the start": ("st.global.b32 [own+-4], a;", "out-of-bounds"),
    "copy past the end": ("cp.async.ca.shared.global [place], [own+4], 4;", "out-of-bounds"),
    "atomic past the end": ("atom.global.gpu.relaxed.add.u32 d, [own+4], 1;", "out-of-bounds"),
    "address never set": ("ld.global.b8 d, [wide];", "out-of-bounds"),
    "misaligned vector": ("ld.global.v2.b32 {a, b}, [base+4];", "misaligned"),
    "past shared memory": ("ld.shared.b32 d, [place+4];", "out-of-bounds"),
    "before shared memory": ("st.shared.b32 [global_smem+-64], 1;", "out-of-bounds"),
    "misaligned rows": ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {d}, [place];", "misaligned"),
    "read after write": (STORE + LOAD_OTHERS, "race on shared memory: it reads"),
    "write after read": (LOAD_OTHERS + STORE, "race on shared memory: it overwrites"),
    "write after both warps read": (
        "ld.shared.b32 d, [global_smem+252];" + STORE,
        "race on shared memory: it overwrites",
    ),
    "write after write": (STORE + "xor.b32 b, place, 128; st.shared.b32 [b], thread;", "it overwrites"),
    "writes at once": ("st.shared.b32 [global_smem], thread;", "different values"),
    "copy after read": (LOAD_OTHERS + "cp.async.ca.shared.global [place], [own], 4;", "it overwrites"),
    "no wait": (COPY + BARRIER + LOAD_OWN, "not been waited for"),
    "too short a wait": (COPY + "cp.async.wait_group 1;" + LOAD_OWN, "not been waited for"),
    "no commit": (COPY.partition(";")[0] + ";" + WAIT + LOAD_OWN, "not been waited for"),
    "barrier before the wait": (COPY + BARRIER + WAIT + LOAD_OTHERS, "race on shared memory: it reads"),
    "guarded barrier": ("setp.lt.s32 p, thread, 32; @p bar.sync 0;", "divergent barrier"),
    "barrier after some left": ("setp.lt.s32 p, thread, 32; @p ret; bar.sync 0;", "divergent barrier"),
    "half a warp": ("setp.lt.s32 p, thread, 16; @p shfl.sync.bfly.b32 d, a, 1, 31, -1;", "part of a warp"),
    "unknown instruction": ("brev.b32 d, a;", "unknown instruction"),
    "unknown modifier": ("add.sat.s32 d, a, a;", "unknown instruction or modifier"),
    "unknown rounding": ("cvt.rz.bf16x2.f32 d, a, a;", "unknown instruction or modifier"),
    "unknown register": ("mov.u32 d, %clock;", "unknown operand"),
}


@pytest.mark.parametrize(("body", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_names_the_kernel_and_the_instruction(body, message):
    with pytest.raises(Fault, match=f"^tiny: .*{message}") as raised:
        run(body)
    assert body.split(";")[-2].strip() in str(raised.value)


@pytest.mark.parametrize(
    ("body", "programs", "kinds"),
    [
        ("ld.global.b32 d, [base+252]; st.global.b32 [own], d;", 1, ("read", "write")),
        ("st.global.b32 [own], a; ld.global.b8 d, [base+255];", 1, ("write", "read")),
        ("st.global.b32 [own], a; bar.sync 0; ld.global.b32 d, [base];", 2, ("write", "read")),
        ("setp.eq.b32 p, thread, 0; @p st.global.b32 [base], 1;", 2, ("write", "write")),
        ("atom.global.gpu.relaxed.add.u32 d, [base], 1; bar.sync 0; ld.global.b32 d, [base];", 2, ("atomic", "read")),
        ("setp.eq.b32 p, a, 0; @p st.global.b32 [base], 1; ld.global.b32 d, [base];", 200, ("(read|write)",) * 2),
    ],
)
def test_races_on_global_memory(body, programs, kinds):
    with pytest.raises(Fault, match="^tiny: race on global memory: .* the {} `.* the {} `".format(*kinds)):
        run(body, programs=programs)


def test_a_barrier_orders_global_memory_in_its_program():
    assert run("ld.global.b32 d, [base+252]; bar.sync 0; st.global.b32 [own], d;") == [63] * 64


def test_what_one_warp_acquires_reaches_the_others_through_a_barrier():
    publish = "setp.eq.b32 p, thread, 2; @p st.global.b32 [own], 5; bar.sync 0;"
    publish += "@p atom.global.gpu.acq_rel.add.u32 d, [base], 1;"
    last_reads = """setp.eq.b32 p, thread, 32; @p atom.global.gpu.relaxed.add.u32 d, [base+4], 1; setp.eq.b32 p, d, 2;
        @p ld.global.b32 a, [base+8]; @p ld.global.b32 b, [base+264]; add.s32 a, a, b; @p st.global.b32 [base+12], a;"""
    assert run(publish + BARRIER + last_reads, programs=2)[3] == 10
    with pytest.raises(Fault, match="race on global memory"):
        run(publish + last_reads, programs=2)
