// Chooses among the compiled instruction sets at run time.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/target.h"

namespace kt {

// Fastest first.
std::vector<const Target*> built_targets();

// Those of them that this CPU and operating system can run.
std::vector<const Target*> supported_targets();

// Throws std::invalid_argument unless the target is one of those.
const Target& find_target(std::string_view name);

}  // namespace kt
