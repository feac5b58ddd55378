// Numbers the tiles of queries: by sequence, then from its last tokens to its first, then by head.
//
// So the tiles in hand share one sequence's keys in L2, and the last to be taken are the shortest.
// Tokens past the last sequence make one more, with no keys. If cu_seqlens is unsound, all do.
#pragma once
#include "attention.cuh"

constexpr bool IS_PAGED = PAGE_SIZE > 0;

struct Sequence {
  int start, end, key_start, key_end;  // in a paged cache, its keys start at 0
  int index;
};

// ROWS queries, as the loader tells the multipliers of them. Its rows are FOLD neighbouring heads
// of each token in turn, so that a sequence with few tokens still fills it.
struct alignas(16) Tile {
  int first_row, rows;   // no rows means that there are no more tiles
  int head, is_spoilt;   // the first of its heads
  int position, length;  // of its first token among the keys, and their count
  int first_key, steps;

  DEVICE int token_of(int row) const { return u32(first_row + row) / FOLD; }
  DEVICE int head_of(int row) const { return head + u32(first_row + row) % FOLD; }
  DEVICE int position_of(int row) const { return position + (u32(first_row) % FOLD + row) / FOLD; }
};

// A whole warp runs it, and asks for rising numbers.
struct Schedule {
  const Addresses& at;
  const Sizes& sizes;
  bool is_sound = true;
  int base = 0, passed = 0;  // the first of 32 sequences, and the tiles of one head before it

  DEVICE Schedule(const Addresses& at, const Sizes& sizes) : at(at), sizes(sizes) {
    bool falls = false;
#pragma unroll 2
    for (int i = lane_index(); i <= sizes.sequences; i += 32) {
      const Sequence s = stated(i);
      const int key_end = IS_PAGED || i < sizes.sequences ? s.key_end : sizes.keys;
      falls |= s.end < s.start || key_end < s.key_start || (i == 0 && (s.start || s.key_start));
    }
    is_sound = !__any_sync(~0u, falls);
  }

  DEVICE Sequence stated(int i) const {
    const int next = min(i + 1, sizes.sequences), end = load_int(at.starts + next);
    Sequence s{load_int(at.starts + i), i < sizes.sequences ? end : sizes.tokens};
    if (!IS_PAGED)
      s.key_start = load_int(at.key_counts + i), s.key_end = load_int(at.key_counts + next);
    else if (i < sizes.sequences)
      s.key_end = max(load_int(at.key_counts + i), 0);
    return s;
  }

  DEVICE Tile find(int number, Sequence& found) {
    const int folds = sizes.heads / FOLD, nth = number / folds;
    for (; base <= sizes.sequences; base += 32) {
      const int i = base + lane_index();
      Sequence own{0, i == 0 ? sizes.tokens : 0};
      if (is_sound && i <= sizes.sequences) own = stated(i);
      const int end = passed + running_sum(ceil_div((own.end - own.start) * FOLD, ROWS));
      if (const u32 later = __ballot_sync(~0u, end > nth)) {
        const auto of_it = [&](int v) { return __shfl_sync(~0u, v, __ffs(later) - 1); };
        found = {of_it(own.start), of_it(own.end), of_it(own.key_start), of_it(own.key_end)};
        found.index = base + __ffs(later) - 1;
        const int first_row = found.start * FOLD + (of_it(end) - 1 - nth) * ROWS;
        return tile_of(found, first_row, number % folds * FOLD);
      }
      passed = __shfl_sync(~0u, end, 31);
    }
    return {};
  }

  DEVICE Tile tile_of(Sequence s, int first_row, int head) const {
    const bool is_too_long = IS_PAGED && s.key_end > sizes.keys;
    Tile tile{first_row, min(s.end * FOLD - first_row, ROWS), head, !is_sound || is_too_long};
    tile.length = is_too_long ? 0 : s.key_end - s.key_start;
    tile.position = tile.length - (s.end - tile.token_of(0));
    tile.first_key = max(tile.position - sizes.behind + 1, 0);
    const int stop = min(tile.position_of(tile.rows - 1) + sizes.ahead, tile.length);
    tile.steps = ceil_div(max(stop - tile.first_key, 0), KEYS);
    return tile;
  }
};
