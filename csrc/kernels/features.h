// Which of our instruction sets this CPU has, and its operating system has enabled.
#pragma once

namespace kt {

// Each implies those that its kernels build on.
struct Features {
  bool avx2, avx_vnni, avx512, avx512_bf16, amx, neon;
};

const Features& features();

}  // namespace kt
