// The one warp that loads packed sequences for the prefill kernel, by TMA.
#pragma once
#include "prefill_memory.cuh"

// A map that gives zeros past the end of any sequence, so that no NaN comes from the next.
//
// TMA knows only a dimension's end. So tokens are two dimensions of one stride, from an address
// `tokens` before the tensor. One is moved until the sequence ends where it does, and the other
// makes up for that.
struct RaggedMap {
  const TensorMap& map;
  int tokens;

  template <int COUNT, int BYTES>
  DEVICE void load(Buffers<COUNT, BYTES>& to, int token, int end, int head) const {
    if (elect_one_lane()) {
      barrier::arrive_expecting(to.full(), BYTES);
      const int4 place{0, tokens - end + token, 0, head};
      tma::load_from_stack(to.data(), map, place, end, to.full(), eviction_policy(false));
    }
    to.turn++;
  }
};

struct PackedLoader {
  const Sizes& sizes;
  Memory memory;
  RaggedMap q, k, v;
  int first_key, key_end, kv_head;

  DEVICE void begin(const Tile& tile, const Sequence& sequence) {
    first_key = sequence.key_start + tile.first_key, key_end = sequence.key_end;
    kv_head = tile.head / (sizes.heads / sizes.kv_heads);
  }

  DEVICE void load_queries(const Tile& tile, const Sequence& sequence) {
    q.load(memory.q, tile.first_row, sequence.end, tile.head);
  }

  DEVICE void load_keys(int step) { load_step(k, memory.k, step); }
  DEVICE void load_values(int step) { load_step(v, memory.v, step); }

  DEVICE void load_step(const RaggedMap& map, Buffers<STAGES, KEY_BYTES>& to, int step) const {
    to.wait_until_empty();
    map.load(to, first_key + step * KEYS, key_end, kv_head);
  }

  DEVICE int from_first_thread(int number) const { return __shfl_sync(~0u, number, 0); }
};
