#include "simd/avx_vnni.h"

#include "kernels/make_target.h"

namespace kt {
namespace {

// With fewer tokens, a codebook's lookups set the pace, and AVX2's unrolled ones are faster. The bits are the same.
constexpr int kRolledTokens = 8;

template <class Format>
void multiply(const Product& product) {
  const bool keeps_avx2 = !AvxVnni::kUnrollsTile<Format> && product.tokens < kRolledTokens;
  (keeps_avx2 ? kernels_for<Format>(kAvx2Target).multiply : PanelKernels<AvxVnni, Format>::multiply)(product);
}

}  // namespace

const Target& avx_vnni_target() {
  return refine(kAvx2Target, AvxVnni::kName, AvxVnni::kIntegerTokens, AllFormats{},
                []<class Format>(FormatKernels& kernels) {
                  if constexpr (Format::kInteger) kernels.multiply = multiply<Format>;
                });
}

}  // namespace kt
