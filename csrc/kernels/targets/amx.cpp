#include "simd/amx.h"

#include "kernels/bfloat_tiles.h"
#include "kernels/integer_tiles.h"
#include "kernels/make_target.h"

namespace kt {
namespace {

// From so many tokens on, tiles should be faster, by a count of instructions. A block of 16 costs what 6 tokens do with
// VNNI. Making bfloats of a quantized group costs what 60 tokens then save on the int8 tiles.
constexpr int kIntegerTileTokens = 8, kFloatTileTokens = 8, kWidenedTileTokens = 64;

template <class Format>
void multiply_integers(const Product& product) {
  if (product.tokens < kIntegerTileTokens) return kernels_for<Format>(kAvx512Target).multiply(product);
  IntegerTiles<Format::kCoding.span_columns, Format::kCoding.has_offset>::template multiply<Format>(product);
}

// Even one token takes the tiles, whose sums round as no vector instruction's do.
void multiply_bfloats(const Product& product) {
  BfloatTiles<BfloatGroup<kExactTerms>>::multiply(TileProduct::of<BF16>(product), nullptr);
}

template <class Format>
void multiply_rounded(const Product& product) {
  const auto widen = std::is_same_v<Format, BF16> ? nullptr : kernels_for<Format>(kAvx512Target).widen;
  if constexpr (Format::kInteger) {
    if (product.tokens < kWidenedTileTokens) return multiply_integers<Format>(product);
    BfloatTiles<QuantizedGroup>::multiply(TileProduct::of<Format>(product), widen);
  } else {
    if (product.tokens < kFloatTileTokens) return kernels_for<Format>(avx512_bf16_target()).multiply(product);
    BfloatTiles<BfloatGroup<1>>::multiply(TileProduct::of<Format>(product), widen);
  }
}

}  // namespace

const Target& amx_target() {
  return refine(kAvx512Target, Amx::kName, Amx::kBlockTokens, AllFormats{}, []<class Format>(FormatKernels& kernels) {
    if constexpr (Format::kInteger) {
      kernels.multiply = multiply_integers<Format>;
    } else if constexpr (std::is_same_v<Format, BF16>) {
      read_inputs_as<Amx, BfloatGroup<kExactTerms>>(kernels);
      kernels.multiply = multiply_bfloats;
    }
  });
}

const Target& amx_bf16_target() {
  return refine(avx512_bf16_target(), Amx::kName, Amx::kBlockTokens, AllFormats{},
                []<class Format>(FormatKernels& kernels) {
                  if constexpr (Format::kInteger || HoldsBfloats<Format>) kernels.multiply = multiply_rounded<Format>;
                });
}

}  // namespace kt
