// Instantiates every kernel for one instruction set. Each file in targets/ does this under its own compiler flags.
//
// All that those files compile must be a template on the instruction set. The linker keeps one copy of any other inline
// function, such as std::min, and it might keep the one that this CPU cannot run.
#pragma once

#include "formats/all.h"
#include "kernels/gating.h"
#include "kernels/panel.h"

namespace kt {

template <class Isa, class... Formats>
constexpr FormatKernels kFormatKernels[] = {PanelKernels<Isa, Formats>::table()...};

template <class Isa, class... Formats>
constexpr Target make_target(FormatList<Formats...>) {
  return {Isa::kName, kFormatKernels<Isa, Formats...>, apply_gating<Isa>, add_scaled_rows<Isa>};
}

}  // namespace kt
