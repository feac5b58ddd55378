// The prefill kernel's shared memory.
//
// Every tile lies as slabs of 64 dims, [slab][row][128 bytes], in TMA's widest swizzle.
#pragma once
#include "hopper.cuh"
#include "prefill_schedule.cuh"

constexpr int MULTIPLIER_WARPS = 4 * GROUPS, LOADERS = IS_PAGED ? 128 : 1;
constexpr int Q_BYTES = ROWS * DIM * 2, KEY_BYTES = KEYS * DIM * 2, OUTBOX_BYTES = 16 * 128;
// An FP8 cache's codes, before they are widened, and the scales of a step's keys and then values.
constexpr int CODE_BYTES = IS_FP8 * KEYS * DIM, SCALE_BYTES = IS_FP8 * KEYS * 8;
// Scales are copied a step before their keys' buffer is free, and read after it is released.
constexpr int SCALE_STAGES = STAGES + 2;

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

  DEVICE void init_barriers(int loaders) const {
    for (int i = 0; i < COUNT; i++) {
      barrier::init(barriers + i * 16, loaders);
      barrier::init(barriers + i * 16 + 8, MULTIPLIER_WARPS * barrier::WARP_ARRIVALS);
    }
  }

  DEVICE void wait_until_full() const { barrier::wait(full(), parity()); }
  DEVICE void wait_until_empty() const { barrier::wait(empty(), parity() ^ 1); }

  DEVICE void release() {
    barrier::arrive_for_warp(empty());
    turn++;
  }
};

struct Memory {
  static constexpr int OUTBOXES_AT = Q_BYTES + 2 * STAGES * KEY_BYTES;
  static constexpr int CODES_AT = OUTBOXES_AT + MULTIPLIER_WARPS * OUTBOX_BYTES;
  static constexpr int SCALES_AT = CODES_AT + 2 * CODE_BYTES;
  static constexpr int TILE_AT = SCALES_AT + SCALE_STAGES * SCALE_BYTES;
  static constexpr int NUMBER_AT = TILE_AT + sizeof(Tile), BARRIERS_AT = NUMBER_AT + 16;

  Buffers<1, Q_BYTES> q;  // its barriers also guard the Tile
  Buffers<STAGES, KEY_BYTES> k, v;

  DEVICE explicit Memory(u32 base)
      : q{base, base + BARRIERS_AT},
        k{base + Q_BYTES, q.barriers + 16},
        v{k.first + STAGES * KEY_BYTES, k.barriers + STAGES * 16} {}

  DEVICE void init_barriers() const {
    q.init_barriers(LOADERS + 1), k.init_barriers(LOADERS), v.init_barriers(LOADERS);
  }

  DEVICE u32 at(int offset) const { return q.first + offset; }
  // Those of the keys whose turn it is.
  DEVICE u32 scales() const { return at(SCALES_AT) + k.turn % SCALE_STAGES * SCALE_BYTES; }
};
