#include "runtime/system.h"

#ifdef __linux__
#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <array>
#include <cerrno>
#include <climits>

namespace kt::os {

bool request_tiles() {
#if defined(__linux__) && defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // older headers lack ARCH_REQ_XCOMP_PERM
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool has_arm_dot_products() {
#if defined(__linux__) && defined(__aarch64__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

void prefer_huge_pages([[maybe_unused]] void* address, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
  madvise(address, size, MADV_HUGEPAGE);
#endif
}

void keep_page_small([[maybe_unused]] void* address) {
#ifdef MADV_NOHUGEPAGE
  madvise(address, getpagesize(), MADV_NOHUGEPAGE);
#endif
}

void wipe_on_fork([[maybe_unused]] void* address, [[maybe_unused]] size_t size) {
#ifdef MADV_WIPEONFORK
  madvise(address, size, MADV_WIPEONFORK);
#endif
}

#ifdef __linux__
namespace {

// A set of CPUs or nodes, as system calls take it.
template <int kBits>
struct Mask {
  static constexpr int kWordBits = CHAR_BIT * sizeof(unsigned long);

  explicit Mask(std::span<const int> members = {}) {
    for (const int member : members) words[member / kWordBits] |= 1UL << member % kWordBits;
  }

  bool has(int member) const { return words[member / kWordBits] >> member % kWordBits & 1; }

  std::array<unsigned long, kBits / kWordBits> words{};
};

bool is_memory_bound() {
  int mode = MPOL_DEFAULT;
  syscall(SYS_get_mempolicy, &mode, nullptr, 0UL, nullptr, 0UL);
  return (mode & ~MPOL_MODE_FLAGS) == MPOL_BIND;
}

bool set_policy(void* address, size_t size, unsigned long mode, int node, unsigned flags = 0) {
  if (is_memory_bound()) return false;
  const Mask<kMaxNodes> mask({&node, 1});
  constexpr unsigned long kBits = kMaxNodes + 1;  // it reads one bit fewer
  return syscall(SYS_mbind, address, size, mode, mask.words.data(), kBits, flags) == 0;
}

}  // namespace

void populate(void* address, size_t size) {
  constexpr int kPopulateWrite = 23;  // older headers lack MADV_POPULATE_WRITE
  if (madvise(address, size, kPopulateWrite) == 0 || errno != EINVAL) return;
  // Before Linux 5.14. The write must change nothing, and a read would first map the shared page of zeros.
  for (size_t offset = 0, page = getpagesize(); offset < size; offset += page) {
    __atomic_fetch_or(static_cast<volatile char*>(address) + offset, 0, __ATOMIC_RELAXED);
  }
}

int current_cpu() { return sched_getcpu(); }

std::vector<int> thread_cpus() {
  Mask<kMaxCpus> mask;
  const long bytes = syscall(SYS_sched_getaffinity, 0, sizeof(mask.words), mask.words.data());
  std::vector<int> cpus;
  for (int cpu = 0; cpu < bytes * CHAR_BIT; ++cpu) {
    if (mask.has(cpu)) cpus.push_back(cpu);
  }
  return cpus;
}

void pin_thread(std::span<const int> cpus) {
  const Mask<kMaxCpus> mask(cpus);
  syscall(SYS_sched_setaffinity, 0, sizeof(mask.words), mask.words.data());
}

// Not MPOL_BIND, under which a write to a full node calls the OOM killer.
bool prefer_node(void* address, size_t size, int node) { return set_policy(address, size, MPOL_PREFERRED, node); }

// A move that finds no room just fails, so here MPOL_BIND is safe.
void move_to_node(void* address, size_t size, int node) {
  set_policy(address, size, MPOL_BIND, node, MPOL_MF_MOVE);
  prefer_node(address, size, node);
}
#else
void populate(void*, size_t) {}
int current_cpu() { return -1; }
std::vector<int> thread_cpus() { return {}; }
void pin_thread(std::span<const int>) {}
bool prefer_node(void*, size_t, int) { return false; }
void move_to_node(void*, size_t, int) {}
#endif

}  // namespace kt::os
