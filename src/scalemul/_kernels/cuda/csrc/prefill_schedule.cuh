// Numbers the tiles of queries: by sequence, then from its last tokens to its first, then by head.
//
// So the tiles in hand share one sequence's keys in L2, and the last to be taken are the shortest.
// Tokens past the last sequence make one more, with no keys. If cu_seqlens is unsound, all do.
#pragma once
#include "attention.cuh"

struct Sequence {
  int start, end, key_start, key_end;
};

// ROWS tokens of one head, as the loader tells the multipliers of them.
struct alignas(16) Tile {
  int token, rows;  // no rows means that there are no more tiles
  int head, is_spoilt;
  int position, length;  // of its first query among the keys, and their count
  int first_key, steps;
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
      const int key_end = i < sizes.sequences ? s.key_end : sizes.keys;
      falls |= s.end < s.start || key_end < s.key_start || (i == 0 && (s.start || s.key_start));
    }
    is_sound = !__any_sync(~0u, falls);
  }

  DEVICE Sequence stated(int i) const {
    const int next = min(i + 1, sizes.sequences), end = load_int(at.starts + next);
    return {load_int(at.starts + i), i < sizes.sequences ? end : sizes.tokens,
            load_int(at.key_counts + i), load_int(at.key_counts + next)};
  }

  DEVICE Tile find(int number, Sequence& found) {
    const int nth = number / sizes.heads;
    for (; base <= sizes.sequences; base += 32) {
      const int i = base + lane_index();
      Sequence own{0, i == 0 ? sizes.tokens : 0};
      if (is_sound && i <= sizes.sequences) own = stated(i);
      const int end = passed + running_sum(ceil_div(own.end - own.start, ROWS));
      if (const u32 later = __ballot_sync(~0u, end > nth)) {
        const auto of_it = [&](int v) { return __shfl_sync(~0u, v, __ffs(later) - 1); };
        found = {of_it(own.start), of_it(own.end), of_it(own.key_start), of_it(own.key_end)};
        return tile_of(found, found.start + (of_it(end) - 1 - nth) * ROWS, number % sizes.heads);
      }
      passed = __shfl_sync(~0u, end, 31);
    }
    return {};
  }

  DEVICE Tile tile_of(Sequence s, int token, int head) const {
    const int rows = min(s.end - token, ROWS), length = s.key_end - s.key_start;
    const int position = length - (s.end - token), first = max(position - sizes.behind + 1, 0);
    const int stop = min(position + rows - 1 + sizes.ahead, length);
    const int steps = ceil_div(max(stop - first, 0), KEYS);
    return {token, rows, head, !is_sound, position, length, first, steps};
  }
};
