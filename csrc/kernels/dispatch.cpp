#include "kernels/dispatch.h"

#include <stdexcept>
#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace kt {

extern const Target kPortableTarget;

#ifdef __x86_64__
extern const Target kAvx2Target, kAvx512Target;

static bool runs_avx2() {
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  // The builtin also checks that the operating system saves the wide registers.
  return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool runs_avx512() {
  return runs_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}
#endif

namespace {

struct Candidate {
  const Target* target;
  bool (*runs_here)();
};

const Candidate kCandidates[] = {
#ifdef __x86_64__
    {&kAvx512Target, runs_avx512},
    {&kAvx2Target, runs_avx2},
#endif
    {&kPortableTarget, [] { return true; }},
};

}  // namespace

std::vector<std::string_view> built_targets() {
  std::vector<std::string_view> targets;
  for (const Candidate& candidate : kCandidates) targets.push_back(candidate.target->name);
  return targets;
}

std::vector<std::string_view> supported_targets() {
  std::vector<std::string_view> targets;
  for (const Candidate& candidate : kCandidates) {
    if (candidate.runs_here()) targets.push_back(candidate.target->name);
  }
  return targets;
}

bool has_bf16_products(std::string_view) { return false; }

const Target& find_target(std::string_view name, bool) {
  for (const Candidate& candidate : kCandidates) {
    if (name == candidate.target->name && candidate.runs_here()) return *candidate.target;
  }
  throw std::invalid_argument("this CPU has no instruction set named " + std::string(name));
}

}  // namespace kt
