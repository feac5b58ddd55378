// What TMA cannot write of a grouped product's output. Here y is counted in 16-bit elements.
#pragma once
#include "tile_ring.cuh"

// A store of a whole box would reach into the next group, so threads copy the part that is ours:
// `tokens` swizzled lines of 128 bytes.
DEVICE void store_lines(const Product& p, u32 from, int column, int token, int tokens, int thread,
                        int threads) {
  const int chunk = thread % 8;
  if (column + chunk * 8 >= p.stack.y_width) return;
#pragma unroll 2
  for (int line = thread / 8; line < tokens; line += threads / 8)
    *(Bytes16*)p.at<Bf16>(token + line, column + chunk * 8) =
        load_shared_bytes16(from + line * 128 + (chunk ^ line % 8) * 16);
}

// Run by every block's multipliers.
DEVICE void zero_rows_from(const Product& p, int first) {
  if (!p.stack.zeroes_rest) return;
  for (int token = first + blockIdx.x; token < p.m; token += gridDim.x)
    for (int column = threadIdx.x * 8; column < p.stack.y_width; column += MULTIPLIER_THREADS * 8)
      *(Bytes16*)p.at<Bf16>(token, column) = {};
}
