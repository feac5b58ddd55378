// Copies one head's keys and values, 16 at a time, into a warp's own ring in shared memory.
//
// A stage holds the keys, the values, and then a scale for each of both. What lies past the part's
// end, or in a page that does not exist, is not read and comes as zeros.
#pragma once
#include "paged_cache.cuh"
#include "paged_schedule.cuh"

constexpr int ROW_BYTES = DIM * (IS_FP8 ? 1 : 2), TILE_BYTES = STEP_KEYS * ROW_BYTES;
constexpr int SCALES_AT = 2 * TILE_BYTES, STAGE_BYTES = SCALES_AT + (IS_FP8 ? 128 : 0);

// Of a row's nth 16 bytes in a tile. The same piece of eight rows lies in eight different banks.
DEVICE u32 swizzled(int row, int piece) {
  return row * ROW_BYTES + (piece ^ (ROW_BYTES == 64 ? row / 2 % 4 : row % 8)) * 16;
}

// Lanes 0 to 15 each find a key of the step, and lanes 16 to 31 its value.
struct RingLoader {
  const Sizes& sizes;
  const int* table;
  const u8* codes;
  const float* scales;
  i64 page_stride, token_stride, scale_page_stride, scale_token_stride;
  int stop;
  u64 policy;
  bool met_bad_page = false;

  DEVICE RingLoader(const Addresses& at, const Sizes& sizes, int sequence, int head, int stop)
      : sizes(sizes), table(at.table + sequence * sizes.table_row), stop(stop) {
    const bool is_key = lane_index() < STEP_KEYS;
    const Strides &of_codes = is_key ? sizes.k : sizes.v;
    const Strides &of_scales = is_key ? sizes.k_scales : sizes.v_scales;
    codes = (is_key ? at.k : at.v) + head * of_codes.head;
    scales = (is_key ? at.k_scales : at.v_scales) + head * of_scales.head;
    page_stride = of_codes.page, token_stride = of_codes.token;
    scale_page_stride = of_scales.page, scale_token_stride = of_scales.token;
    policy = eviction_policy(true);
  }

  DEVICE Place find(int first_key) const {
    return Place::of(sizes, table, sizes.page_size, first_key + lane_index() % STEP_KEYS, stop);
  }

  DEVICE void load(u32 stage, Place place) {
    constexpr int PIECES = ROW_BYTES / 16, ROW_LANES = PIECES < 8 ? PIECES : 8;
    const int lane = lane_index();
    const bool exists = place.exists(sizes);
    met_bad_page |= place.is_wanted() && !exists;
    const u8* own = codes + place.page * page_stride + place.slot * token_stride;
    const u32 existing = __ballot_sync(~0u, exists);
#pragma unroll
    for (int first_row = 0; first_row < 2 * STEP_KEYS; first_row += 32 / ROW_LANES) {
      const int row = first_row + lane / ROW_LANES;
      const u8* from = (const u8*)__shfl_sync(~0u, (u64)own, row) + lane % ROW_LANES * 16;
#pragma unroll
      for (int piece = 0; piece < PIECES; piece += ROW_LANES)
        copy_or_zero(stage + swizzled(row, piece + lane % ROW_LANES), from + piece * 16,
                     existing >> row & 1, policy);
    }
    if constexpr (IS_FP8) {
      const i64 scale = place.page * scale_page_stride + place.slot * scale_token_stride;
      copy_word_or_zero(stage + SCALES_AT + lane * 4, scales + scale, exists);
    }
    end_batch_of_copies();
  }
};
