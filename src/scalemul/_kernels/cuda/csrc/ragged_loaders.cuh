// The warps that fill the ring in a grouped product: one deals out tiles and loads their weights,
// and two may gather their tokens, which TMA cannot do.
#pragma once
#include "groups.cuh"
#include "handover.cuh"
#include "tile_ring.cuh"

DEVICE int sharer() { return SHARERS > 1 ? blockIdx.y : 0; }

// Tiles are numbered group by group, and within one as tile_schedule.cuh draws it. They differ in
// cost, so where there is a counter a block takes whichever is next. Two SHARERS take neighbouring
// rows, and must agree without talking: they go in a fixed order.
struct Dealer {
  const Product& p;
  const Tiling& tiling;
  GroupWalk walk;
  u32 index = blockIdx.x;
  bool is_alone;  // no other tile reads the weights of the last one found

  DEVICE Tile find() {
    const Group group = walk.find(p, index / tiling.row_groups);
    if (group.index < 0) return {group.token};
    const int count = tiles_in(group.tokens);
    const int2 place = tiling.place_of(index - group.first_tile * tiling.row_groups, count);
    // Even cuts, since a narrow tile costs more for each token.
    const int width = ceil_div(ceil_div(group.tokens, count), GRAIN) * GRAIN;
    is_alone = count == 1;
    return {group.token + place.x * width, (place.y * SHARERS + sharer()) * ROWS,
            min(width, group.tokens - place.x * width), group.index};
  }

  DEVICE void advance() {
    if (!p.stack.counters || SHARERS > 1) return void(index += gridDim.x);
    if (lane_index() == 0) index = gridDim.x + atomicAdd(p.stack.counters + p.stack.is_settled, 1);
    index = __shfl_sync(~0u, index, 0);
  }
};

struct RaggedLoader {
  static_assert(X_IS_COPIED ? SHARERS == 1 : TOKENS % X_BOX == 0);
  static constexpr int LEAD = 4;  // stages before a tile's end at which the next is announced

  const Product& p;
  const Schedule& schedule;
  Ring ring;
  const TensorMap &x_map, &w_map;

  // Run by one warp.
  DEVICE void run() {
    p.wait_for_routing();
    let_next_kernel_start();
    const int stages = schedule.blocks * STAGES_PER_BLOCK;
    const int early = max(min(stages, ring.stages), stages - LEAD);
    Dealer dealer{p, schedule.tiling};
    Listener listener;
    Tile tile = announce(0, dealer.find());
    for (u32 nth = 1; tile.tokens; nth++) {
      const u64 policy = eviction_policy(dealer.is_alone);
      if (!X_IS_COPIED) listener.wait_for(p, tile);
      load(tile, 0, early, policy);
      dealer.advance();
      const Tile next = announce(nth, dealer.find());
      load(tile, early, stages, policy);
      tile = next;
    }
    wait_for_previous_kernel();  // the next kernel knows only that this one has ended
    if (SHARERS > 1) ring.wait_for_releases();
  }

  DEVICE Tile announce(u32 nth, Tile tile) const {
    if (elect_one_lane()) schedule.queue.push(nth, tile);
    __syncwarp();
    return tile;
  }

  DEVICE void load(Tile tile, int from, int to, u64 policy) {
    const int boxes = X_IS_COPIED ? 0 : ceil_div(tile.tokens, X_BOX);
    const int x_bytes = boxes * schedule.tiling.loaded_tokens * X_BYTES * STAGE_K;
#pragma unroll 1
    for (int stage = from; stage < to; stage++, ring.advance()) {
      ring.wait_until_empty();
      if (elect_one_lane()) {
        const int k = stage * STAGE_K - p.k_offset;
        barrier::arrive_expecting(ring.full(), x_bytes + ROWS * STAGE_ROW_BYTES);
        load_weights(tile, k >> W_PER_BYTE - 1, policy);
#pragma unroll
        for (int i = 0; i < TOKENS / X_BOX * SLABS; i++)
          if (i / SLABS < boxes && i % SHARERS == sharer())
            load_tokens(tile, k, i / SLABS * X_BOX, i % SLABS);
      }
      __syncwarp();
    }
  }

  DEVICE void load_tokens(Tile tile, int k, int first, int slab) const {
    const u32 to = ring.x() + slab * SLAB_BYTES + first * 128;
    const int column = k + slab * SLAB_K, token = tile.token + first;
    if (SHARERS > 1) tma::multicast(to, x_map, column, token, ring.full(), 0b11);
    else tma::load(to, x_map, column, token, ring.full());
  }

  // ragged_maps.py gives the dimensions.
  DEVICE void load_weights(Tile tile, int byte, u64 policy) const {
    const int row = GATE_SIDE ? tile.row / 2 : tile.row;
    const int4 at = W_IS_TILED        ? make_int4(0, 0, row >> 4, byte >> 4)
                    : GATE_SIDE == 16 ? make_int4(byte, 0, 0, row >> 4)
                                      : make_int4(byte, row, 0, 0);
    tma::load_from_stack(ring.w(), w_map, at, tile.group, ring.full(), policy);
  }
};

// Rides on a ScaleCopier. Eight lanes copy a token's 128 bytes, in TMA's swizzle, so the two warps
// cover eight tokens in a pass. The lines past a tile's last token hold zeros or what they held
// before: their results are never stored.
struct TokenGatherer {
  static constexpr int WARPS = 2, PASSES = TOKENS / 8;
  static constexpr int BATCH = TOKENS % 128 ? 4 : 8;  // passes between two branches
  static_assert(PASSES % BATCH == 0);
  static constexpr bool NEEDS_ALL_LANES = true;

  const Product& p;
  const int line;       // of a pass's eight
  u32 sources[PASSES];  // in shared memory, their loads would take as long as a stage lasts
  int tokens, column;
  const u8* from;  // that column of x's first row

  DEVICE TokenGatherer(const Product& p, int warp) : p(p), line(warp * 4 + lane_index() / 8) {}

  DEVICE void start(Tile tile) {
    const Product own = part_for(p, tile);
#pragma unroll
    for (int first = 0; first < PASSES; first += 8) {
      const u32 source = own.source_of((first + lane_index() % 8) * 8 + line);
#pragma unroll
      for (int i = 0; i < 8 && first + i < PASSES; i++)
        sources[first + i] = __shfl_sync(~0u, source, i, 8);
    }
    tokens = tile.tokens, column = lane_index() % 8 * (16 / X_BYTES) - p.k_offset;
    from = worked_out_once(p.x + i64{column} * X_BYTES);
  }

  DEVICE void copy(const Ring& ring) {
    const u32 to = ring.x() + line * 128 + (lane_index() % 8 ^ line) * 16;
#pragma unroll
    for (int first = 0; first < PASSES; first += BATCH) {
      if (tokens >= (first + BATCH) * 8) copy_batch(to, first, BATCH * 8);
      else if (tokens > first * 8) copy_batch(to, first, tokens - first * 8 - line);
    }
    column += STAGE_K, from += STAGE_K * X_BYTES;
  }

  DEVICE void copy_batch(u32 to, int first, int left) const {
    // No column is negative by this much. If the compiler knew that the stride stays the same, it
    // would split each address's one instruction into three, to hoist a part that it cannot keep.
    const u32 row_bytes = u32(p.x_stride) * X_BYTES + (column < -SCALE_BLOCK);
#pragma unroll
    for (int pass = 0; pass < BATCH; pass++) {
      const u8* row = from + u64{sources[first + pass]} * row_bytes;
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++)
        copy_or_zero(to + slab * SLAB_BYTES + (first + pass) * 8 * 128, row + slab * 128,
                     (pass * 8 < left) & (u32(column + slab * SLAB_K) < u32(p.k)));
    }
  }
};
