#include "kernels/dispatch.h"

#include <stdexcept>
#include <string>

#include "kernels/features.h"
#include "kernels/targets/all.h"

namespace kt {
namespace {

struct Variant {
  const Target& (*target)() = nullptr;
  bool Features::* needs = nullptr;

  bool runs_here() const { return target && (!needs || features().*needs); }
};

struct Candidate {
  std::string_view name;
  Variant exact, bf16 = {};
};

template <const Target& kTarget>
const Target& just() {
  return kTarget;
}

constexpr Candidate kCandidates[] = {
#if defined(__x86_64__)
    {"amx", {amx_target, &Features::amx}, {amx_bf16_target, &Features::amx}},
    {"avx512", {just<kAvx512Target>, &Features::avx512}, {avx512_bf16_target, &Features::avx512_bf16}},
    {"avx_vnni", {avx_vnni_target, &Features::avx_vnni}},
    {"avx2", {just<kAvx2Target>, &Features::avx2}},
#elif defined(__aarch64__)
    {"neon", {just<kNeonTarget>, &Features::neon}},
#endif
    {"portable", {just<kPortableTarget>}},
};

const Candidate& find_candidate(std::string_view name) {
  for (const Candidate& candidate : kCandidates) {
    if (candidate.name == name && candidate.exact.runs_here()) return candidate;
  }
  throw std::invalid_argument("this CPU has no instruction set named " + std::string(name));
}

}  // namespace

std::vector<std::string_view> built_targets() {
  std::vector<std::string_view> names;
  for (const Candidate& candidate : kCandidates) names.push_back(candidate.name);
  return names;
}

std::vector<std::string_view> supported_targets() {
  std::vector<std::string_view> names;
  for (const Candidate& candidate : kCandidates) {
    if (candidate.exact.runs_here()) names.push_back(candidate.name);
  }
  return names;
}

bool has_bf16_products(std::string_view name) { return find_candidate(name).bf16.runs_here(); }

const Target& find_target(std::string_view name, bool bf16_products) {
  const Candidate& candidate = find_candidate(name);
  return (bf16_products && candidate.bf16.runs_here() ? candidate.bf16 : candidate.exact).target();
}

}  // namespace kt
