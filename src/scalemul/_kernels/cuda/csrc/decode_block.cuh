// One block of a decode kernel: ROWS rows of one weight, by up to TOKENS tokens.
#pragma once
#include "decode_reader.cuh"
#include "activation.cuh"

DEVICE void store_sums(const Product& p, float2 factors, int row) {
  constexpr int COLUMNS = GATE_SIDE ? ROWS / 2 : ROWS;
  static_assert(!GATE_SIDE || GATE_SIDE == COLUMNS);
  for (int i = threadIdx.x; i < p.m * (COLUMNS / 2); i += WARPS * 32) {
    const int t = i / (COLUMNS / 2), r = i % (COLUMNS / 2) * 2;
    const auto pair_at = [&](int own) {
      const float2 bias = p.bias_pair(row + own);
      return finished(shared_sums<WARPS>(t, own), factors, bias);
    };
    const float2 v = pair_at(r);
    if constexpr (GATE_SIDE) {  // y is ours, and its rows are whole pairs
      const float2 up = pair_at(r + GATE_SIDE);
      Output::store_pair(p.at<Output>(t, row / 2 + r), activated(p, v.x, up.x),
                         activated(p, v.y, up.y));
    } else p.store_two<Output>(t, row + r, v.x, v.y);
  }
}

DEVICE void multiply_rows(const Product& p, int row) {
  const int warp = warp_index();
  if (STARTS_EARLY && (!IS_GROUPED || p.stack.is_settled)) {  // or it has waited already
    if (!W_IS_TILED || warp == 0)
      p.prefetch_weights(row, ROWS, 0, p.prefetch_k, threadIdx.x, WARPS * 32);
    if (warp == 1) Scaling::prefetch(p, row);
    if (warp == 2 && lane_index() < ROWS / 16) p.prefetch_bias(row + lane_index() * 16);
  }
  const float2 factors = multiply_slices<WARPS>(p, row, warp, warp);
  __syncthreads();
  store_sums(p, factors, row);
}
