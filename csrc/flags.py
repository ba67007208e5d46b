"""The compiler's flags, for setup.py and for the tests that build single targets."""

# A compiler that fused multiplies and adds by itself would make a token's result depend on its batch.
COMMON = ["-O3", "-ffp-contract=off", "-fno-wrapv", "-Wall", "-Wextra", "-pthread"]

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]

PORTABLE = ["-O2"]  # which builds it a quarter sooner

# Each unit in kernels/targets/ has flags of its own, and is chosen at run time. All else keeps to the baseline.
TARGETS = {
    "x86_64": {
        "avx2": _AVX2,
        "avx_vnni": [*_AVX2, "-mavxvnni"],
        "avx512": _AVX512,
        "avx512_bf16": [*_AVX512, "-mavx512bf16"],
        "amx": [*_AVX512, "-mavx512bf16", "-mamx-tile", "-mamx-int8", "-mamx-bf16"],
    },
    "aarch64": {"neon": ["-march=armv8.2-a+dotprod"]},
}
