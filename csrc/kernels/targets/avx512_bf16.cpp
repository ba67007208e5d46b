#include "simd/avx512_bf16.h"

#include "kernels/bfloats.h"
#include "kernels/make_target.h"

namespace kt {

const Target& avx512_bf16_target() {
  using Isa = Avx512Bf16;
  return refine(
      kAvx512Target, Isa::kName, kAvx512Target.token_multiple, AllFormats{}, []<class Format>(FormatKernels& kernels) {
        if constexpr (HoldsBfloats<Format>) {
          read_inputs_as<Isa, BfloatGroup<1>>(kernels);
          kernels.multiply = PanelKernels<Isa, Format, FloatKernel<Isa, Format::kScaled, PairedColumns<Isa>>>::multiply;
        }
      });
}

}  // namespace kt
