// How the warp that deals out a grouped product's tiles tells the rest of its block.
#pragma once
#include "hopper.cuh"

struct Tile {
  int token, row;
  int tokens, group;  // only in a grouped product. One with no tokens ends the queue
};

// Two slots in shared memory, each a tile, a `full` barrier and an `empty` one.
struct TileQueue {
  static constexpr int SLOT_BYTES = 32;

  u32 base;

  DEVICE u32 slot(u32 nth) const { return base + nth % 2 * SLOT_BYTES; }

  DEVICE void init_barriers(int reading_warps) const {
    if (threadIdx.x >= 2) return;
    barrier::init(slot(threadIdx.x) + 16, 1);
    barrier::init(slot(threadIdx.x) + 24, reading_warps * barrier::WARP_ARRIVALS);
  }

  // Run by one thread.
  DEVICE void push(u32 nth, Tile tile) const {
    barrier::wait(slot(nth) + 24, nth / 2 % 2 ^ 1);
    store_shared16(slot(nth), make_float4(__int_as_float(tile.token), __int_as_float(tile.row),
                                          __int_as_float(tile.tokens), __int_as_float(tile.group)));
    barrier::arrive(slot(nth) + 16);
  }

  DEVICE Tile peek(u32 nth) const {
    barrier::wait(slot(nth) + 16, nth / 2 % 2);
    const Bytes16 v = load_shared_bytes16(slot(nth));
    return {int(v.word[0]), int(v.word[1]), int(v.word[2]), int(v.word[3])};
  }

  // Every reading warp takes every tile.
  DEVICE Tile pop(u32 nth) const {
    const Tile tile = peek(nth);
    barrier::arrive_for_warp(slot(nth) + 24);
    return tile;
  }
};
