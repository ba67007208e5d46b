// Instantiates every kernel for one instruction set. Each file in targets/ does this under its own compiler flags.
//
// All that those files compile must be a template on the instruction set. The linker keeps one copy of any other inline
// function, such as std::min, and it might keep the one that this CPU cannot run.
#pragma once

#include <numeric>

#include "formats/all.h"
#include "kernels/attention.h"
#include "kernels/panel.h"
#include "kernels/rows.h"

namespace kt {

template <class Isa, class... Formats>
constexpr FormatKernels kFormatKernels[] = {PanelKernels<Isa, Formats>::table()...};

template <class Isa, class... Formats>
constexpr Target make_target(FormatList<Formats...>) {
  return {Isa::kName,
          std::lcm(Isa::kIntegerTokens, Isa::kFloatTokens),
          kFormatKernels<Isa, Formats...>,
          apply_gating<Isa>,
          add_scaled_rows<Isa>,
          add_scaled<Isa>,
          normalize<Isa>,
          rotate<Isa>,
          convert<Isa, float, Half>,
          convert<Isa, Half, float>,
          multiply_dense<Isa>,
          attend<Isa>,
          sum_words<Isa>};
}

}  // namespace kt
