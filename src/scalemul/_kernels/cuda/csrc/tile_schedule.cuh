// Which tiles, and which part of K, a block of a tiled kernel computes.
#pragma once
#include "product.cuh"

// Packed by tile_launch.py, which also does the divisions: here each would delay the first load.
struct Tiling {
  int stages;         // slots in the ring
  int splits;         // blocks of a cluster that share a tile and divide K
  int sharers;        // 1, or 2 blocks that take neighbouring rows and share one load of x
  int streamed;       // the output leaves by TMA
  int loaded_tokens;  // TOKENS, or fewer if M is: TMA is slow to fill rows that do not exist
  int band;           // token tiles that go through the whole weight together
  int token_tiles, row_groups;    // a row group is a tile for each sharer
  int split_blocks, long_splits;  // scale blocks to a split, and how many splits have one more
  int last_token;                 // where the last token tile starts
};

struct Tile {
  int token, row;
};

// The grid is (clusters, blocks of a cluster). Clusters take tiles in turn, in this order, so that
// a band of x stays in L2 while the weight streams past it:
//
//             rows ->
//   tokens    0  2  4  6     band 0
//     |       1  3  5  7
//     v       8 10 12 14     band 1
//             9 11 13 15
//
// The last token tile ends where x does, to spare TMA rows that do not exist. It repeats some of
// the tile before it, and both write the same bits there.
struct Schedule {
  const Tiling& tiling;
  int split, sharer;        // this block's place in its cluster
  int first_block, blocks;  // its scale blocks along K: at least one
  Tile first_tile;

  DEVICE Schedule(const Tiling& tiling) : tiling(tiling) {
    split = blockIdx.y >> tiling.sharers - 1, sharer = blockIdx.y & tiling.sharers - 1;
    first_block = split * tiling.split_blocks + min(split, tiling.long_splits);
    blocks = tiling.split_blocks + (split < tiling.long_splits);
    first_tile = tile(blockIdx.x);
  }

  DEVICE int rank(int split, int sharer) const { return split * tiling.sharers + sharer; }

  DEVICE int tile_count() const { return tiling.token_tiles * tiling.row_groups; }

  DEVICE Tile tile(u32 index) const {
    const u32 per_band = tiling.band * tiling.row_groups, within = index % per_band;
    const int band_start = index / per_band * tiling.band;
    const u32 height = min(tiling.band, tiling.token_tiles - band_start);
    return {min(int(band_start + within % height) * TOKENS, tiling.last_token),
            int(within / height * tiling.sharers + sharer) * ROWS};
  }

  template <class Work>
  DEVICE void for_each_tile(Work work) const {
    Tile current = first_tile;
    for (int index = blockIdx.x;; current = tile(index)) {
      work(current);
      if ((index += gridDim.x) >= tile_count()) break;
    }
  }
};
