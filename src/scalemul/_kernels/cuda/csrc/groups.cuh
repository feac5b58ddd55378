// Finds a grouped product's tiles from its offsets, which only the device knows.
//
// Each group's tokens are cut into tiles of at most TOKENS, and these are numbered through all the
// groups. An offset that falls, or passes M, is clamped.
#pragma once
#include "product.cuh"

struct Group {
  int index;  // or -1, past the last tile; then `token` is where the last group ends
  int token, tokens;
  int first_tile;
};

DEVICE int tiles_in(int tokens) { return u32(tokens + TOKENS - 1) / TOKENS; }

// Run by a whole warp, which holds 128 groups at a time and only moves forward.
struct GroupWalk {
  static constexpr int EACH = 4;

  int first = -32 * EACH;       // the warp's first group
  int start = 0, end[EACH] = {};  // of this lane's groups
  int tiles = 0;                // up to their end

  template <class Combine>
  static DEVICE int running(int value, Combine combine) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int earlier = __shfl_up_sync(~0u, value, step);
      if (lane_index() >= step) value = combine(value, earlier);
    }
    return value;
  }

  static DEVICE int of_last_lane(int value) { return __shfl_sync(~0u, value, 31); }

  DEVICE void advance(const Product& p) {
    const int ended = of_last_lane(end[EACH - 1]), counted = of_last_lane(tiles);
    first += 32 * EACH;
#pragma unroll
    for (int i = 0; i < EACH; i++)
      end[i] = load_int(p.stack.offsets + min(first + lane_index() * EACH + i, p.stack.groups - 1));
    int highest = ended;
#pragma unroll
    for (int i = 0; i < EACH; i++) end[i] = highest = max(highest, min(end[i], p.m));
    start = __shfl_up_sync(~0u, running(highest, [](int a, int b) { return max(a, b); }), 1);
    if (lane_index() == 0) start = ended;
    int own = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      end[i] = max(end[i], start);
      own += tiles_in(end[i] - (i ? end[i - 1] : start));
    }
    tiles = counted + running(own, [](int a, int b) { return a + b; });
  }

  // The group that holds this tile.
  DEVICE Group find(const Product& p, int tile) {
    u32 lanes;
    while (!(lanes = __ballot_sync(~0u, tile < tiles))) {
      if (first + 32 * EACH >= p.stack.groups)
        return {-1, of_last_lane(end[EACH - 1]), 0, of_last_lane(tiles)};
      advance(p);
    }
    Group own = {};
#pragma unroll
    for (int i = EACH - 1, through = tiles; i >= 0; i--) {
      const int token = i ? end[i - 1] : start, before = through - tiles_in(end[i] - token);
      if (tile < through) own = {i, token, end[i] - token, before};
      through = before;
    }
    const int lane = __ffs(lanes) - 1;
    const auto of_lane = [&](int value) { return __shfl_sync(~0u, value, lane); };
    return {first + lane * EACH + of_lane(own.index), of_lane(own.token), of_lane(own.tokens),
            of_lane(own.first_tile)};
  }
};
