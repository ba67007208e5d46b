// Every call that only Linux has. Elsewhere each does nothing, or says no.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace kt::os {

// Whether the process may use AMX's tiles. Linux grants them on request, unless a signal stack is too small for them.
bool request_tiles();

bool has_arm_dot_products();

// These are only advice: failure leaves the system's own choice of pages, which arrive when they are first written.
void prefer_huge_pages(void* address, size_t size);
void keep_page_small(void* address);
void populate(void* address, size_t size);

// A forked child gets zeros there, and the fork copies nothing.
void wipe_on_fork(void* address, size_t size);

constexpr int kMaxCpus = 8192, kMaxNodes = 1024;  // the most that Linux can be built for

// A container may forbid any of the following. That costs only speed, so they fail in silence.

int current_cpu();               // or -1
std::vector<int> thread_cpus();  // that the calling thread may run on, or none
void pin_thread(std::span<const int> cpus);

// New pages come from this node, and from others when it is full. Under `numactl --membind` this does nothing, since
// those others might be ones that the user has ruled out. Returns whether the policy was set.
bool prefer_node(void* address, size_t size, int node);

// Moves pages that had to go elsewhere to the node that they prefer, which evicts cached files for them.
void move_to_node(void* address, size_t size, int node);

}  // namespace kt::os
