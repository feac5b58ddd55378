// The prefill kernel's shared memory, and the warp that fills it.
//
// Every tile lies as slabs of 64 dims, [slab][row][128 bytes], in TMA's widest swizzle.
#pragma once
#include "hopper.cuh"
#include "prefill_schedule.cuh"

constexpr int MULTIPLIER_WARPS = 4 * GROUPS;
constexpr int Q_BYTES = ROWS * DIM * 2, KEY_BYTES = KEYS * DIM * 2, OUTBOX_BYTES = 16 * 128;

// Buffers that the loader fills and the multipliers empty, in turn. Each side has its own copy.
template <int COUNT, int BYTES>
struct Buffers {
  u32 first, barriers;
  u32 turn = 0;

  DEVICE u32 slot() const { return turn % COUNT; }
  DEVICE u32 parity() const { return turn / COUNT % 2; }
  DEVICE u32 data() const { return first + slot() * BYTES; }
  DEVICE u32 full() const { return barriers + slot() * 16; }
  DEVICE u32 empty() const { return full() + 8; }

  DEVICE void init_barriers() const {
    for (int i = 0; i < COUNT; i++)
      barrier::init(barriers + i * 16, 1), barrier::init(barriers + i * 16 + 8, MULTIPLIER_WARPS);
  }

  DEVICE void wait_until_full() const { barrier::wait(full(), parity()); }
  DEVICE void wait_until_empty() const { barrier::wait(empty(), parity() ^ 1); }

  DEVICE void release() {
    if (lane_index() == 0) barrier::arrive(empty());
    turn++;
  }
};

struct Memory {
  static constexpr int OUTBOXES_AT = Q_BYTES + 2 * STAGES * KEY_BYTES;
  static constexpr int TILE_AT = OUTBOXES_AT + MULTIPLIER_WARPS * OUTBOX_BYTES;
  static constexpr int BARRIERS_AT = TILE_AT + sizeof(Tile);

  Buffers<1, Q_BYTES> q;  // its barriers also guard the Tile
  Buffers<STAGES, KEY_BYTES> k, v;

  DEVICE explicit Memory(u32 base)
      : q{base, base + BARRIERS_AT},
        k{base + Q_BYTES, q.barriers + 16},
        v{k.first + STAGES * KEY_BYTES, k.barriers + STAGES * 16} {}
};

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

DEVICE void load_tiles(const Addresses& at, const Sizes& sizes, Memory memory, Tile* announced,
                       RaggedMap q, RaggedMap k, RaggedMap v) {
  Schedule schedule(at, sizes);
  for (int number = blockIdx.x;;) {
    Sequence sequence;
    const Tile tile = schedule.find(number, sequence);
    const int kv_head = tile.head / (sizes.heads / sizes.kv_heads);
    const auto load_step = [&](const RaggedMap& map, Buffers<STAGES, KEY_BYTES>& to, int step) {
      const int key = sequence.key_start + tile.first_key + step * KEYS;
      to.wait_until_empty();
      map.load(to, key, sequence.key_end, kv_head);
    };
    if (tile.steps) load_step(k, memory.k, 0);  // whose buffer is free before the queries' is
    memory.q.wait_until_empty();
    if (lane_index() == 0) *announced = tile;
    __syncwarp();
    if (tile.steps) {
      q.load(memory.q, tile.token, sequence.end, tile.head);
    } else {
      if (lane_index() == 0) barrier::arrive(memory.q.full());
      memory.q.turn++;
    }
    if (!tile.rows) return;
    for (int step = 0; step < tile.steps; step++) {
      if (step + 1 < tile.steps) load_step(k, memory.k, step + 1);
      load_step(v, memory.v, step);
    }
    // With a block for each tile there is no counter.
    if (lane_index() == 0) number = gridDim.x + (at.scratch ? atomicAdd((int*)at.scratch, 1) : 0);
    number = __shfl_sync(~0u, number, 0);
  }
}
