// Which tiles, and which part of K, a team of a tiled kernel computes.
#pragma once
#include "product.cuh"
#include "tile_queue.cuh"

// Packed by tile_launch.py, which also does the divisions: here each would delay the first load.
struct Tiling {
  int stages;         // slots in the ring
  int splits;         // teams of a cluster that share a tile and divide K
  int sharers;        // 1, or 2 blocks that take neighbouring rows and share one load of x
  int streamed;       // the output leaves by TMA
  int loaded_tokens;  // TOKENS, or fewer if M is: TMA is slow to fill rows that do not exist
  int band;           // token tiles that go through the whole weight together
  int token_tiles, row_groups;    // a row group is a tile for each sharer
  int split_blocks, long_splits;  // scale blocks to a split, and how many splits have one more
  int last_token;                 // where the last token tile starts
  int team_shift, team_bytes;     // log2 of a block's teams, and from one's ring to the next's
  int fours, run;                 // of a thread's sums, those to add up, and a block's share

  DEVICE int teams() const { return MOST_TEAMS > 1 ? 1 << team_shift : 1; }
  DEVICE int block_of(int split) const { return MOST_TEAMS > 1 ? split >> team_shift : split; }

  // Which token tile, of `count`, and which row group come `index`th.
  DEVICE int2 place_of(u32 index, int count) const {
    const u32 per_band = band * row_groups;
    if (index < min(per_band, SMALL)) {  // as a block's first tile nearly always is
      const int height = min(band, count), row_group = small_quotient(index, height);
      return make_int2(index - row_group * height, row_group);
    }
    const u32 within = index % per_band;
    const int band_start = index / per_band * band;
    const u32 height = min(band, count - band_start);
    return make_int2(band_start + within % height, within / height);
  }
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
//
// A grouped product's tiles come through the queue instead; see ragged_loaders.cuh.
//
// With a ragged K the order runs through each group's tiles in turn. Every warp reads the offsets
// for itself, and a tile takes all the scale blocks that its group meets, which may be none.
struct Schedule {
  const Product& p;
  const Tiling& tiling;
  int split, sharer;                // this team's place in its cluster
  mutable int first_block, blocks;  // its scale blocks along K: at least one, unless K is ragged
  mutable int begin, end;           // with a ragged K, the columns of the present tile's group
  Tile first_tile;
  TileQueue queue;

  DEVICE Schedule(const Product& p, const Tiling& tiling, TileQueue queue, int team)
      : p(p), tiling(tiling), queue(queue) {
    if constexpr (IS_GROUPED) {
      split = first_block = 0, sharer = blockIdx.y, blocks = tiling.split_blocks;
      return;
    }
    split = (blockIdx.y >> tiling.sharers - 1) * tiling.teams() + team;
    sharer = blockIdx.y & tiling.sharers - 1;
    first_block = split * tiling.split_blocks + min(split, tiling.long_splits);
    blocks = tiling.split_blocks + (split < tiling.long_splits);
    first_tile = tile(blockIdx.x);
  }

  DEVICE int rank(int split, int sharer) const {
    return tiling.block_of(split) * tiling.sharers + sharer;
  }

  DEVICE int tiles_of_group() const { return tiling.token_tiles * tiling.row_groups; }
  DEVICE int tile_count() const { return tiles_of_group() * (IS_RAGGED_K ? p.stack.groups : 1); }

  DEVICE Tile tile(u32 index) const {
    const int2 place = tiling.place_of(index, tiling.token_tiles);
    return {min(place.x * TOKENS, tiling.last_token), (place.y * tiling.sharers + sharer) * ROWS};
  }

  // Returns the last that it met.
  template <class Work>
  DEVICE Tile for_each_tile(Work work) const {
    if constexpr (IS_GROUPED) {
      for (u32 nth = 0;; nth++) {
        const Tile current = queue.pop(nth);
        if (!current.tokens) return current;
        work(current);
      }
    } else if constexpr (IS_RAGGED_K) {
      begin = end = 0;
      for (int index = blockIdx.x, group = -1; index < tile_count(); index += gridDim.x) {
#pragma unroll 1
        while (index >= (group + 1) * tiles_of_group())  // an offset that falls or passes K is clamped
          begin = end, end = max(end, min(load_int(p.stack.offsets + ++group), p.k));
        first_block = u32(begin + p.k_offset) / SCALE_BLOCK;
        blocks = begin < end ? u32(end + p.k_offset - 1) / SCALE_BLOCK + 1 - first_block : 0;
        Tile current = tile(index - group * tiles_of_group());
        current.group = group;
        work(current);
      }
      return {};
    } else {
      Tile current = first_tile;
      for (int index = blockIdx.x;; current = tile(index)) {
        work(current);
        if ((index += gridDim.x) >= tile_count()) return current;
      }
    }
  }
};

// The product as a tile sees it. In a grouped one, the tile's tokens count from 0.
#if IS_GROUPED
DEVICE Product part_for(const Product& p, Tile tile) {
  return p.part(tile.group, tile.token, tile.tokens);
}
#else
DEVICE const Product& part_for(const Product& p, Tile) { return p; }
#endif
