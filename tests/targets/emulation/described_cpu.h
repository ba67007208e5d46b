// Comes before features.cpp, and answers its questions from the environment variable DESCRIBED_CPU, in hexadecimal:
// leaf 1's ecx; leaf 7's eax, ebx, ecx and edx; subleaf 1's eax; XCR0; and whether Linux grants the tiles.
#pragma once

#include <cpuid.h>
#include <immintrin.h>

#include <cstdlib>

#include "runtime/system.h"

inline unsigned described(int field) {
  char* text = std::getenv("DESCRIBED_CPU");
  unsigned value = 0;
  for (int i = 0; i <= field; ++i) value = std::strtoul(text, &text, 16);
  return value;
}

inline void described_cpuid(unsigned leaf, unsigned subleaf, unsigned* eax, unsigned* ebx, unsigned* ecx,
                            unsigned* edx) {
  if (leaf == 1) *ecx = described(0);
  if (leaf == 7 && subleaf == 0) *eax = described(1), *ebx = described(2), *ecx = described(3), *edx = described(4);
  if (leaf == 7 && subleaf == 1) *eax = described(5);
}

inline unsigned described_state() {
  if (!(described(0) & bit_OSXSAVE)) std::abort();  // the instruction is illegal
  return described(6);
}

namespace kt::os {
inline bool described_request() { return described(7); }
}  // namespace kt::os

#define __get_cpuid_count described_cpuid
#define _xgetbv(number) described_state()
#define request_tiles described_request
