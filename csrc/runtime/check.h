// Argument checks. pybind11 turns their exceptions into ValueError and IndexError.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace kt {

inline void check(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void check_equal(const char* what, int64_t actual, int64_t expected) {
  if (actual == expected) return;
  throw std::invalid_argument(std::string(what) + " is " + std::to_string(actual) + ", expected " +
                              std::to_string(expected));
}

inline void check_below(const char* what, int64_t value, int64_t end) {
  if (value >= 0 && value < end) return;
  throw std::out_of_range(std::string(what) + " " + std::to_string(value) + " is outside 0 to " +
                          std::to_string(end - 1));
}

}  // namespace kt
