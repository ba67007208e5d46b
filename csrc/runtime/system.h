// Every call that only Linux has. Elsewhere each does nothing, or says no.
#pragma once

#include <cstddef>

namespace kt::os {

// Whether the process may use AMX's tiles. Linux grants them on request, unless a signal stack is too small for them.
bool request_tiles();

bool has_arm_dot_products();

// Both are only advice: failure leaves ordinary pages, which arrive when they are first written.
void prefer_huge_pages(void* address, size_t size);
void populate(void* address, size_t size);

}  // namespace kt::os
