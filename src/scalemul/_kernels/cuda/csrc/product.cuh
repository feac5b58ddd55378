// The operands of y[m, n] = x[m, k] @ (w[n, k] * scale).T + bias, as every kernel receives them.
#pragma once
#include "numbers.cuh"

constexpr int SCALE_BLOCK = 128;

enum BiasType : int { NO_BIAS, BIAS_BF16, BIAS_FP16, BIAS_FP32 };

// Packed by product.py. Strides count elements; rows of x, w and y are contiguous.
struct Product {
  const u16* x;
  const u8* w;
  const float* scale;
  const void* bias;
  void* y;
  i64 bias_stride, scale_row_stride, scale_k_stride, x_stride, w_stride, y_stride;
  int m, n, k;
  int row_offset, k_offset;  // where w starts inside its first scale block; multiples of 16
  BiasType bias_type;
  int y_takes_vectors;  // every row of y is aligned for stores of four elements
  int prefetch_k;       // how much of each weight row to ask of L2 before the previous kernel ends
  int trigger, mode, rolling, evict;

  // Kernels walk K in whole scale blocks, so the first may begin before column 0.
  DEVICE int k_blocks() const { return ceil_div(k + k_offset, SCALE_BLOCK); }

  // Rows past the end read the last row's scales; their results are never stored.
  DEVICE const float* scales_of(int row) const {
    return scale + (u32)(min(row, n - 1) + row_offset) / SCALE_BLOCK * scale_row_stride;
  }

  DEVICE float bias_of(int row) const {
    if (bias_type == NO_BIAS) return 0;
    const i64 at = min(row, n - 1) * bias_stride;
    if (bias_type == BIAS_BF16) return Bf16::load(bias, at);
    return bias_type == BIAS_FP16 ? Fp16::load(bias, at) : Fp32::load(bias, at);
  }

  DEVICE float4 bias4_of(int row) const {
    if (bias_type == NO_BIAS) return make_float4(0, 0, 0, 0);
    return make_float4(bias_of(row), bias_of(row + 1), bias_of(row + 2), bias_of(row + 3));
  }

  // Asks L2 for columns [from, to) of `rows` weight rows; `threads` threads share the work.
  DEVICE void prefetch_weights(int row, int rows, int from, int to, int thread, int threads) const {
    from = max(from, 0), to = min(to, k), rows = min(rows, n - row);
    if (from >= to) return;
    if (mode == 0) {
      for (int r = thread; r < rows; r += threads)
        prefetch_bytes(w + (row + r) * w_stride + from, to - from);
    } else {
      for (int r = thread / 8; r < rows; r += threads / 8)
        for (int c = from + thread % 8 * mode; c < to; c += 8 * mode) prefetch_line(w + (row + r) * w_stride + c);
    }
  }

  // Stores y[token, row : row + 4], or as much of it as exists.
  template <class Output>
  DEVICE void store4(int token, int row, float4 v) const {
    if (token >= m) return;
    auto* to = (typename Output::Bits*)y + token * y_stride + row;
    if (y_takes_vectors && row + 4 <= n) return Output::store4(to, v);
    const float each[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (row + i < n) Output::store(to + i, each[i]);
  }
};

DEVICE float4 operator+(float4 a, float4 b) {
  return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}
