// Weights times activations on AMX's tiles, both as bfloats. The sums stay in the tiles for a whole strip.
#pragma once

#include "kernels/bfloats.h"
#include "kernels/tile_product.h"

namespace kt {

// Activations of kExactTerms times BF16 weights round nothing but the sums. All else is rounded to nearest.
template <class Input>
class BfloatTiles {
  using Words = Amx::Words;
  using Registers = Amx::Registers;

  static constexpr int kTokens = Amx::kBlockTokens;
  static constexpr int kTerms = std::is_same_v<Input, BfloatGroup<kExactTerms>> ? kExactTerms : 1;
  static constexpr int kStripGroups = kTerms == 1 ? 8 : 4;

  using StripWeights = Words[kStripGroups][kGroupPairs];
  using StripInputs = Words[kStripGroups][kTerms][kTokens];

 public:
  using Widen = decltype(FormatKernels::widen);

  // `widen` is null for BF16 weights.
  [[gnu::noinline]] static void multiply(const TileProduct& product, Widen widen) {
    const int block_tokens = product.tokens < kTokens ? product.tokens : kTokens;
    const Registers registers(block_tokens, kGroupPairs);
    StripInputs inputs[kMaxBlocks];
    StripWeights weights[2];
    product.clear_sums(product.blocks * block_tokens);
    for (int64_t first = 0; first < product.groups; first += kStripGroups) {
      const int groups = product.groups_in_strip(first, kStripGroups);
      for (int token = 0; token < product.blocks * block_tokens; ++token) {
        gather(product.input<Input>(token) + first, groups, token % kTokens, inputs[token / kTokens]);
      }
      for (int panel = 0; panel < product.panel_count; panel += 2) {
        const int panels[] = {panel, panel + 1 < product.panel_count ? panel + 1 : panel};  // or its own partner
        Prefetcher ahead[2];
        for (int i = 0; i < 2; ++i) {
          unpack(product.weights(panels[i]), first, groups, widen, weights[i]);
          ahead[i] = product.prefetcher(panels[i], first + groups, kStripGroups, (product.blocks + 1) / 2 * groups);
        }
        for (int block = 0; block < product.blocks; block += 2) {
          (block + 1 < product.blocks ? pass<true> : pass<false>)(product, panels, block, groups, weights,
                                                                  inputs + block, ahead);
        }
      }
    }
  }

 private:
  KT_INLINE static void gather(const Input* input, int groups, int row, StripInputs& out) {
    for (int group = 0; group < groups; ++group, ++input) {
      if constexpr (std::is_same_v<Input, QuantizedGroup>) {
        const auto first = Amx::to_floats(Amx::load_ints(input->codes)) * input->scale;
        const auto second = Amx::to_floats(Amx::load_ints(input->codes + Amx::kLanes)) * input->scale;
        out[group][0][row] = Amx::to_bfloats(first, second);
      } else {
        for (int term = 0; term < kTerms; ++term) out[group][term][row] = Amx::load_words(input->pairs[term]);
      }
    }
  }

  static void unpack(const std::byte* panel, int64_t first_group, int groups, Widen widen, StripWeights& out) {
    for (int group = 0; group < groups; ++group) {
      if (widen) {
        WideGroup wide;
        widen(panel, first_group + group, wide);
        for (int pair = 0; pair < kGroupPairs; ++pair) {
          const auto first = Amx::load_floats(wide.values[2 * pair]),
                     second = Amx::load_floats(wide.values[2 * pair + 1]);
          out[group][pair] = Amx::pair_up(Amx::to_bfloats(first, second));
        }
      } else {
        const auto& tile = reinterpret_cast<const BF16::Tile*>(panel)[first_group + group];
        for (int pair = 0; pair < kGroupPairs; ++pair)
          out[group][pair] = PairedColumns<Amx>::weights<BF16>(tile, 2 * pair, 0);
      }
    }
  }

  // Two panels times one block or two, so that each tile that is loaded serves twice.
  template <bool TwoBlocks>
  [[gnu::noinline]] static void pass(const TileProduct& product, const int (&panels)[2], int block, int groups,
                                     const StripWeights* weights, const StripInputs* inputs, Prefetcher (&ahead)[2]) {
    const int64_t stride = product.out_stride * sizeof(float);
    const auto for_each_block = [](const auto& body) __attribute__((always_inline)) {
      body.template operator()<0, Registers::kSums>();
      if constexpr (TwoBlocks) body.template operator()<1, Registers::kSums + 2>();
    };
    for_each_block([&]<int Block, int Sums> {
      Registers::load<Sums>(product.sums(block + Block, panels[0]), stride);
      Registers::load<Sums + 1>(product.sums(block + Block, panels[1]), stride);
    });
    for (int group = 0; group < groups; ++group) {
      Registers::load<Registers::kWeights>(weights[0][group], Amx::kRowBytes);
      Registers::load<Registers::kWeights + 1>(weights[1][group], Amx::kRowBytes);
      for (int term = 0; term < kTerms; ++term) {
        for_each_block([&]<int Block, int Sums> {
          Registers::load<Registers::kInputs + Block>(inputs[Block][group][term], Amx::kRowBytes);
          Registers::multiply_bfloats<Sums, Registers::kInputs + Block, Registers::kWeights>();
          Registers::multiply_bfloats<Sums + 1, Registers::kInputs + Block, Registers::kWeights + 1>();
        });
      }
      for (Prefetcher& each : ahead) each.step();
    }
    for_each_block([&]<int Block, int Sums> {
      Registers::store<Sums>(product.sums(block + Block, panels[0]), stride);
      Registers::store<Sums + 1>(product.sums(block + Block, panels[1]), stride);
    });
  }
};

}  // namespace kt
