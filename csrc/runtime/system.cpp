#include "runtime/system.h"

#ifdef __linux__
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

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

void populate([[maybe_unused]] void* address, [[maybe_unused]] size_t size) {
#ifdef MADV_POPULATE_WRITE
  madvise(address, size, MADV_POPULATE_WRITE);
#endif
}

}  // namespace kt::os
