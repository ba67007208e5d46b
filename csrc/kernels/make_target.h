// Instantiates every kernel for one instruction set. Each file in targets/ does this under its own compiler flags.
//
// All that those files compile must be a template on the instruction set. The linker keeps one copy of any other inline
// function, such as std::min, and it might keep the one that this CPU cannot run.
#pragma once

#include <numeric>

#include "formats/all.h"
#include "kernels/attention.h"
#include "kernels/attention_by_heads.h"
#include "kernels/indexer.h"
#include "kernels/panel.h"
#include "kernels/recurrent.h"
#include "kernels/rows.h"
#include "kernels/targets/all.h"

namespace kt {

template <class Isa, class... Formats>
constexpr FormatKernels kFormatKernels[] = {PanelKernels<Isa, Formats>::table()...};

template <class Isa, class... Formats>
constexpr Target make_target(FormatList<Formats...>) {
  return {Isa::kName,
          std::lcm(Isa::kIntegerTokens, Isa::kFloatTokens),
          kFormatKernels<Isa, Formats...>,
          apply_gating<Isa>,
          multiply_by_gate<Isa>,
          add_scaled_rows<Isa>,
          add_scaled<Isa>,
          normalize<Isa>,
          rotate<Isa>,
          convert<Isa, float, Half>,
          convert<Isa, Half, float>,
          multiply_dense<Isa>,
          attend<Isa>,
          attend_by_heads<Isa>,
          transpose<Isa>,
          merge_states<Isa>,
          score_entries<Isa>,
          convolve<Isa>,
          DeltaKernel<Isa>::run,
          selective_scan<Isa>,
          sum_words<Isa>};
}

template <class Format, class... Formats>
consteval int index_of(FormatList<Formats...>) {
  int index = 0;
  (void)((std::is_same_v<Format, Formats> || (++index, false)) || ...);
  return index;
}

template <class Format>
KT_INLINE const FormatKernels& kernels_for(const Target& target) {
  return target.formats[index_of<Format>(AllFormats{})];
}

template <class Isa, class Input>
void read_inputs_as(FormatKernels& kernels) {
  kernels.input_group_bytes = sizeof(Input);
  kernels.encode = encode<Isa, Input>;
}

// A copy of `base`, after change<Format>(kernels) for each format. What stays the same is not compiled again.
template <class... Formats>
const Target& refine(const Target& base, const char* name, int token_multiple, FormatList<Formats...>, auto change) {
  static FormatKernels formats[] = {kernels_for<Formats>(base)...};
  static const Target target = [&] {
    FormatKernels* kernels = formats;
    (change.template operator()<Formats>(*kernels++), ...);
    Target refined = base;
    refined.name = name;
    refined.token_multiple = token_multiple;
    refined.formats = formats;
    return refined;
  }();
  return target;
}

}  // namespace kt
