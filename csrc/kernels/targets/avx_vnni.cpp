#include "simd/avx_vnni.h"

#include "kernels/make_target.h"

namespace kt {

const Target& avx_vnni_target() {
  return refine(kAvx2Target, AvxVnni::kName, AvxVnni::kIntegerTokens, AllFormats{},
                []<class Format>(FormatKernels& kernels) {
                  if constexpr (Format::kInteger) kernels.multiply = PanelKernels<AvxVnni, Format>::multiply;
                });
}

}  // namespace kt
