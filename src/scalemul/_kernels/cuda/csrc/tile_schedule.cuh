// Which tiles, and which part of K, a block of the tiled kernel computes.
#pragma once
#include "product.cuh"

// Packed by tiled.py.
struct Tiling {
  int stages;    // slots in the ring
  int splits;    // blocks of a cluster that share a tile and divide K
  int sharers;   // blocks of a cluster that take neighbouring rows and share one load of x
  int band;      // token tiles that go through the whole weight together
  int streamed;  // the output leaves by TMA; otherwise it is gathered, and a block has one tile
};

struct Tile {
  int token, row;
};

// The grid is (blocks of a cluster, clusters). Clusters take tiles in turn, in this order, so that
// a band of x stays in L2 while the weight streams past it:
//
//             rows ->
//   tokens    0  2  4  6     band 0
//     |       1  3  5  7
//     v       8 10 12 14     band 1
//             9 11 13 15
struct Schedule {
  const Tiling& tiling;
  int split, sharer;  // this block's place in its cluster
  int first_block, end_block, token_tiles, row_groups;

  DEVICE Schedule(const Product& p, const Tiling& tiling) : tiling(tiling) {
    split = blockIdx.y / tiling.sharers, sharer = blockIdx.y % tiling.sharers;
    first_block = p.k_blocks() * split / tiling.splits;
    end_block = p.k_blocks() * (split + 1) / tiling.splits;
    token_tiles = ceil_div(p.m, TOKENS), row_groups = ceil_div(p.n, ROWS * tiling.sharers);
  }

  DEVICE int first() const { return blockIdx.x; }
  DEVICE int next(int index) const { return index + gridDim.x; }
  DEVICE bool has(int index) const { return index < token_tiles * row_groups; }
  DEVICE int rank(int split, int sharer) const { return split * tiling.sharers + sharer; }

  DEVICE Tile tile(u32 index) const {
    const u32 per_band = tiling.band * row_groups, within = index % per_band;
    const int band_start = index / per_band * tiling.band;
    const u32 height = min(tiling.band, token_tiles - band_start);
    return {int(band_start + within % height) * TOKENS,
            int(within / height * tiling.sharers + sharer) * ROWS};
  }
};
