// Where a lane finds the byte scales of its two rows, `row` and 8 on, for 32 of K. They come as a
// word that holds the lower row's, the higher row's, and then NVFP4's second two.
#pragma once
#include "product.cuh"

template <class Scale>
struct ByteScaleReader {
  static constexpr int BYTES = 2 * Scale::PER_32, TILE_BYTES = 8 * BYTES;

  // The loads are joined only when they are needed, or the lane would wait for them at once.
  struct Pending {
    u32 part[W_IS_PREPARED ? 1 : BYTES];

    DEVICE u32 joined() const {
      u32 word = part[0];
#pragma unroll
      for (int i = 1; i < sizeof(part) / 4; i++) word += part[i] << i * 8;
      return word;
    }
  };

  const u8* first[2];

  DEVICE void start(const WeightScales& scales, int row) {
    first[0] = W_IS_PREPARED ? scales.band_of(row & ~15) + row % 8 * BYTES : scales.bytes_of(row);
    if (W_PER_BYTE == 2) first[0] = worked_out_once(first[0]);
    first[1] = scales.bytes_of(row + 8);
  }

  DEVICE Pending load(const WeightScales& scales, u32 group) const {
    Pending loaded;
    if constexpr (W_IS_PREPARED) loaded = {load_bytes<BYTES>(first[0] + u64{group} * TILE_BYTES)};
    else
#pragma unroll
      for (int i = 0; i < BYTES; i++)
        loaded.part[i] =
            load_bytes<1>(first[i % 2] + (group * Scale::PER_32 + i / 2) * scales.k_stride);
    return loaded;
  }

  // Asks L2 for the scales of columns [from, to) of `rows` rows. Run by one warp.
  static DEVICE void prefetch(const Product& p, int row, int rows, int from, int to) {
    constexpr int HEIGHT = W_IS_PREPARED ? 16 : 1, STEP = LINE_BYTES / HEIGHT;
    from = from / 32 * Scale::PER_32, to = min(to, p.k) / 32 * Scale::PER_32;
    const int bands = rows / HEIGHT, lines = ceil_div(to - from, STEP);
    if (lane_index() == 0) p.prefetch_global_scale();
#pragma unroll 1
    for (int i = lane_index(); i < bands * lines; i += 32) {
      const int own = row + i % bands * HEIGHT, at = from + i / bands * STEP;
      prefetch_line(W_IS_PREPARED ? p.w_scales.band_of(own) + at * i64{HEIGHT}
                                  : p.w_scales.bytes_of(own) + at * p.w_scales.k_stride);
    }
  }
};
