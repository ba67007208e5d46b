// Every call that only Linux has. Elsewhere each does nothing, or says no.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace kt::os {

// Whether the process may use AMX's tiles. Linux grants them on request, unless a signal stack is too small for them.
bool request_tiles();

bool has_arm_dot_products();

// Both are only advice: failure leaves ordinary pages, which arrive when they are first written.
void prefer_huge_pages(void* address, size_t size);
void populate(void* address, size_t size);

// A forked child gets zeros there, and the fork copies nothing.
void wipe_on_fork(void* address, size_t size);

constexpr int kMaxCpus = 8192, kMaxNodes = 1024;  // the most that Linux can be built for

// A container may forbid any of the following. That costs only speed, so they fail in silence.

int current_cpu();               // or -1
std::vector<int> thread_cpus();  // that the calling thread may run on, or none
void pin_thread(std::span<const int> cpus);

// New pages come from these nodes in turn, and from others when they are full. Under `numactl --membind` this does
// nothing, since those others might be ones that the user has ruled out.
void prefer_nodes(void* address, size_t size, std::span<const int> nodes);

// Moves pages that had to go elsewhere to the node that they prefer, which evicts cached files for them.
void move_to_node(void* address, size_t size, int node);

}  // namespace kt::os
