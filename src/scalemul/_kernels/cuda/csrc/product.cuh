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
  int y_takes_pairs;    // every row of y is aligned for stores of two elements
  int prefetch_k;       // how much of each weight row to ask of L2 before the previous kernel ends
  int w_read_once;      // so it should be the first to leave L2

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

  DEVICE float2 bias_pair(int row) const { return make_float2(bias_of(row), bias_of(row + 1)); }

  DEVICE void prefetch_bias(int row) const {
    const i64 stride = bias_stride * (bias_type == BIAS_FP32 ? 4 : 2);
    if (bias_type != NO_BIAS) prefetch_line((const u8*)bias + min(row, n - 1) * stride);
  }

  // Asks L2 for columns [from, to) of `rows` weight rows; `threads` threads share the work.
  DEVICE void prefetch_weights(int row, int rows, int from, int to, int thread, int threads) const {
    from = max(from, 0), to = min(to, k), rows = min(rows, n - row);
#pragma unroll 1
    for (int r = thread / 2; r < rows; r += threads / 2)
#pragma unroll 1
      for (int column = from + thread % 2 * LINE_BYTES; column < to; column += 2 * LINE_BYTES)
        prefetch_line(w + (row + r) * w_stride + column);
  }

  template <class Output>
  DEVICE auto* at(int token, int row) const {
    return (typename Output::Bits*)y + token * y_stride + row;
  }

  // Whether y[token, row : row + 2] can be one store, for an even row.
  DEVICE bool has_whole_pair(int row) const { return y_takes_pairs && row + 1 < n; }

  // Stores as much of y[token, row : row + 2] as exists.
  template <class Output>
  DEVICE void store_singly(int token, int row, float first, float second) const {
    if (row < n) Output::store(at<Output>(token, row), first);
    if (row + 1 < n) Output::store(at<Output>(token, row + 1), second);
  }
};

DEVICE float4 operator+(float4 a, float4 b) {
  return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}
