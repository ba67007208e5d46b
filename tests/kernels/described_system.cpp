// Preloaded, it plays a system that has every CPU and NUMA node asked for, and tells which nodes' threads read a page.
// CPU n is on node n / 8. It watches a page by making it unreadable, so it sees only the first threads to read it.
#include <dlfcn.h>
#include <linux/mempolicy.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <cstdarg>
#include <cstdint>
#include <vector>

namespace {

constexpr int kNodeCpus = 8;

struct Pages {
  uintptr_t begin, end;
  int node;          // that they prefer
  uint8_t* readers;  // for each page, a bit for each node

  bool has(uintptr_t address) const { return begin <= address && address < end; }
};

std::vector<Pages> bound, watched;
thread_local uint64_t allowed_cpus = ~0UL;
thread_local int current_cpu = 0;

void note_reader(int, siginfo_t* info, void*) {
  const uintptr_t page = getpagesize(), address = reinterpret_cast<uintptr_t>(info->si_addr) / page * page;
  for (const Pages& pages : watched) {
    if (!pages.has(address)) continue;
    __atomic_fetch_or(&pages.readers[(address - pages.begin) / page], 1 << current_cpu / kNodeCpus, __ATOMIC_RELAXED);
    mprotect(reinterpret_cast<void*>(address), page, PROT_READ);
    return;
  }
  signal(SIGSEGV, SIG_DFL);
}

}  // namespace

extern "C" {

int sched_getcpu() noexcept { return current_cpu; }

long syscall(long number, ...) noexcept {
  va_list list;
  va_start(list, number);
  uintptr_t arguments[6];
  for (uintptr_t& argument : arguments) argument = va_arg(list, uintptr_t);
  va_end(list);
  const auto [first, second, third, fourth, fifth, sixth] = arguments;

  switch (number) {
    case SYS_sched_getaffinity:
      *reinterpret_cast<uint64_t*>(third) = allowed_cpus;
      return sizeof allowed_cpus;
    case SYS_sched_setaffinity:
      allowed_cpus = *reinterpret_cast<uint64_t*>(third);
      if (!(allowed_cpus >> current_cpu & 1)) current_cpu = std::countr_zero(allowed_cpus);
      return 0;
    case SYS_mbind:
      if (third == MPOL_PREFERRED && fourth) {  // OpenBLAS names no node
        bound.push_back({first, first + second, std::countr_zero(*reinterpret_cast<uint64_t*>(fourth)), nullptr});
      }
      return 0;
  }
  static const auto real = reinterpret_cast<decltype(&syscall)>(dlsym(RTLD_NEXT, "syscall"));
  return real(number, first, second, third, fourth, fifth, sixth);
}

// The node that a byte prefers, or -1.
int node_of(uintptr_t address) {
  int node = -1;
  for (const Pages& pages : bound) {
    if (pages.has(address)) node = pages.node;
  }
  return node;
}

void watch(uintptr_t address, size_t size, uint8_t* readers) {
  struct sigaction action = {};
  action.sa_sigaction = note_reader;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
  watched.insert(watched.begin(), {address, address + size, -1, readers});
  mprotect(reinterpret_cast<void*>(address), size, PROT_NONE);
}

}  // extern "C"
