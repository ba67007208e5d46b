// What a sanitized build links in place of the real thing.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "kernels/targets/all.h"

// Weights go on the heap. AddressSanitizer knows neither where a mapping ends, nor that it is gone.
extern "C" void* __wrap_mmap(void*, size_t size, int, int, int, off_t) {
  void* address;
  return posix_memalign(&address, 4096, size) == 0 ? std::memset(address, 0, size) : MAP_FAILED;
}

extern "C" int __wrap_munmap(void* address, size_t) {
  std::free(address);
  return 0;
}

// CUDA's driver, for a GPU that does everything at once.
extern "C" [[gnu::visibility("default")]] int cuLaunchHostFunc(void*, void (*function)(void*), void* argument) {
  function(argument);
  return 0;
}

extern "C" [[gnu::visibility("default")]] int cuStreamQuery(void*) { return 0; }
extern "C" [[gnu::visibility("default")]] int cuGetErrorName(int, const char**) { return 1; }

// The targets that are not built.
namespace kt {

[[gnu::weak]] extern const Target kPortableTarget{}, kAvx2Target{}, kAvx512Target{}, kNeonTarget{};

[[gnu::weak]] const Target& avx_vnni_target() { std::abort(); }
[[gnu::weak]] const Target& avx512_bf16_target() { std::abort(); }
[[gnu::weak]] const Target& amx_target() { std::abort(); }
[[gnu::weak]] const Target& amx_bf16_target() { std::abort(); }

}  // namespace kt
