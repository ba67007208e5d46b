// Chooses among the compiled instruction sets at run time.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/target.h"

namespace kt {

// Fastest first.
std::vector<std::string_view> built_targets();

// Those of them that this CPU and operating system can run.
std::vector<std::string_view> supported_targets();

// Whether the target has faster kernels on this CPU that round to bf16. Both functions throw std::invalid_argument
// unless it is one of those.
bool has_bf16_products(std::string_view name);
const Target& find_target(std::string_view name, bool bf16_products);

}  // namespace kt
