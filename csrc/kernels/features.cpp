#include "kernels/features.h"

#include <cstdint>

#include "runtime/system.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace kt {
namespace {

#ifdef __x86_64__
struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // and so they stay, if the CPU lacks the leaf

  Leaf(unsigned number, unsigned subleaf) { __get_cpuid_count(number, subleaf, &eax, &ebx, &ecx, &edx); }
};

// The registers that the operating system saves, and so allows.
[[gnu::target("xsave")]] uint64_t enabled_state() { return _xgetbv(0); }

constexpr bool has_all(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

Features detect() {
  constexpr uint64_t kYmmState = 0x6, kZmmState = 0xe0, kTileState = 0x60000;
  constexpr unsigned kAmxBf16 = 1 << 22, kAmxTile = 1 << 24, kAmxInt8 = 1 << 25;  // the compilers' names differ
  const Leaf basic(1, 0), extended(7, 0);
  const unsigned newer = extended.eax >= 1 ? Leaf(7, 1).eax : 0;
  const uint64_t state = basic.ecx & bit_OSXSAVE ? enabled_state() : 0;

  Features has{};
  has.avx2 = has_all(state, kYmmState) && has_all(basic.ecx, bit_AVX | bit_FMA | bit_F16C) && extended.ebx & bit_AVX2;
  has.avx_vnni = has.avx2 && newer & bit_AVXVNNI;
  has.avx512 = has.avx2 && has_all(state, kZmmState) && extended.ecx & bit_AVX512VNNI &&
               has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  has.avx512_bf16 = has.avx512 && newer & bit_AVX512BF16;
  has.amx = has.avx512_bf16 && has_all(state, kTileState) && has_all(extended.edx, kAmxTile | kAmxInt8 | kAmxBf16) &&
            os::request_tiles();
  return has;
}
#else
Features detect() {
  Features has{};
  has.neon = os::has_arm_dot_products();
  return has;
}
#endif

}  // namespace

const Features& features() {
  static const Features kFeatures = detect();
  return kFeatures;
}

}  // namespace kt
