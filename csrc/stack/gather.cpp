#include "stack/gather.h"

#include "runtime/memory.h"

namespace kt {
namespace {

constexpr int64_t kRowsAhead = 4;  // that are prefetched while one is copied

// To the flash, a token's list is the context of a sequence that has just this token.
struct ListedToken {
  const Sequence* sequence;
  int64_t key_head;
};

TileReader gathering_reader(const KeyLists& lists, ListedToken token, int64_t row) {
  const KVCache& like = lists.like;
  const auto copies = std::make_shared<Scratch<std::byte>>(kTileKeys * like.row_bytes());
  return [=, &lists, &like](Range places) {
    const std::byte* rows[kTileKeys];
    const int64_t count = places.size(), bytes = like.row_bytes();
    lists.find(*token.sequence, row, token.key_head, places, rows);
    const std::byte* first = rows[0];
    if (std::adjacent_find(rows, rows + count, [=](auto* a, auto* b) { return b != a + bytes; }) != rows + count) {
      for (int64_t i = -kRowsAhead; i < count; ++i) {
        for (int64_t line = 0; i + kRowsAhead < count && line < bytes; line += 64)
          __builtin_prefetch(rows[i + kRowsAhead] + line);
        if (i >= 0) std::copy_n(rows[i], bytes, copies->data() + i * bytes);
      }
      first = copies->data();
    }
    return KeyTile{first,        first + lists.value_column * like.element_bytes(),
                   like.width,   like.is_half,
                   places.begin, static_cast<int>(count)};
  };
}

}  // namespace

void attend_to_gathered(const Cpu& cpu, const Flash& flash, std::span<const Sequence> sequences,
                        const KeyLists& lists) {
  std::vector<Sequence> contexts;
  std::vector<ListedToken> tokens;
  for (const Sequence& sequence : sequences) {
    for (int64_t row = sequence.rows.begin; row < sequence.rows.end; ++row) {
      for (int64_t head = 0; head < flash.key_heads; ++head) {
        contexts.push_back({{row, row + 1}, lists.count(sequence, row, head) - 1, 0, {}, -1, nullptr});
        tokens.push_back({&sequence, head});
      }
    }
  }
  Flash whole = flash;
  whole.window = 0;
  whole.has_sequence_for_each_key_head = true;
  whole.run(cpu, contexts, [&](const Sequence& context, int64_t) {
    return gathering_reader(lists, tokens[&context - contexts.data()], context.rows.begin);
  });
}

}  // namespace kt
