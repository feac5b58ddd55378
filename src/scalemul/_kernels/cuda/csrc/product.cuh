// The operands of y[m, n] = x[m, k] @ w[n, k].T + bias, as every kernel receives them.
//
// config.cuh gives every kernel KERNEL_NAME, the type Output, and:
//   X_BYTES        2 for dense activations, and 1 for quantized ones
//   W_PER_BYTE     2 for 4-bit codes
//   W_IS_TILED     w's bytes are stored as contiguous 16x16 tiles
//   W_IS_PREPARED  and within them as fragments.py says
//   IS_GROUPED     w is a stack, and each group of tokens has its own matrix
//   IS_GATHERED    and each token's row of x is looked up
//   IS_RAGGED_K    groups cut K, and each has its own y, right below the one before
//   GATE_SIDE      if not 0, w is gates and then ups, of which the kernel sees so many in turn
#pragma once
#include "byte_scales.cuh"
#include "config.cuh"

constexpr int SCALE_BLOCK = 128;  // along K, unless one scale spans the whole of it

enum BiasType : int { NO_BIAS, BIAS_BF16, BIAS_FP16, BIAS_FP32 };

// One operand's scales.
struct Scales {
  const void* first;
  i64 row_stride, k_stride;  // the second is 0 if a scale spans K
  int rows;
  int row_offset, row_shift;  // from a row to its block

  // Rows past the end read the last row's scales; their results are never stored.
  DEVICE const float* of(int row, int k_block = 0) const {
    return (const float*)first + k_block * k_stride +
           (u32(min(row, rows - 1) + row_offset) >> row_shift) * row_stride;
  }

  DEVICE const u8* bytes_of(int row) const {
    return (const u8*)first + min(row, rows - 1) * row_stride;
  }

  // Those of a prepared weight's 16 rows from `row`.
  DEVICE const u8* band_of(int row) const {
    return (const u8*)first + min(row, rows - 16) * row_stride;
  }
};

// Of a weight with `rows` rows. Past the end it may give any row, or one past the end.
DEVICE int stored_row(int row, int rows) {
  constexpr u32 SIDE = GATE_SIDE ? GATE_SIDE : 1;
  return GATE_SIDE ? row / (2 * SIDE) * SIDE + row % SIDE + row / SIDE % 2 * (rows >> 1) : row;
}

struct WeightScales : Scales {
  DEVICE const float* of(int row, int k_block = 0) const {
    return Scales::of(stored_row(row, rows), k_block);
  }
  DEVICE const u8* bytes_of(int row) const { return Scales::bytes_of(stored_row(row, rows)); }
  DEVICE const u8* band_of(int row) const { return Scales::band_of(stored_row(row, rows)); }
};

// What a grouped product adds. Packed by ragged_product.py.
struct Stack {
  const int *offsets, *sources;
  int* counters;                                // a layer's, which start at zero, or null
  i64 w_scales_step, bias_step, w_global_step;  // bytes from a group's to the next one's
  float* y_scales;                              // of a requantized y, with its tokens adjacent
  i64 y_scales_stride, w_step;
  int groups;
  int y_width;
  int zeroes_rest;  // the rows past the last group
  int is_settled;   // the kernel before this one writes only x, and has seen all earlier ones end
  float alpha, limit;
  int first_token;  // of a part
};

// Packed by product_argument.py. Strides count stored elements. Rows of x, y and untiled w are
// contiguous.
struct Product {
  Scales x_scales;
  WeightScales w_scales;
  const u8 *x, *w;
  void* y;
  const void* bias;
  i64 bias_stride;
  const float *x_global, *w_global;  // NVFP4's scales for the whole tensor, or null
  float x_unit;                      // what x counts in, beside byte scales: a power of two up to 1
  i64 x_stride, w_stride, y_stride;
  int m, n, k;
  int k_offset;  // where K starts inside its first scale block; a multiple of 16
  BiasType bias_type;
  int y_takes_pairs;    // every row of y is aligned for stores of two elements
  int prefetch_k;       // bytes of each weight row to ask of L2 before the previous kernel ends
  int w_read_once;      // so it should be the first to leave L2
  Stack stack;

  // For some tokens of one group. Its x is still the whole, with rows that source_of() gives.
  DEVICE Product part(int group, int token, int tokens) const {
    Product own = *this;
    own.w += group * stack.w_step;
    own.w_scales.first = (const u8*)w_scales.first + group * stack.w_scales_step;
    own.bias = (const u8*)bias + group * stack.bias_step;
    own.w_global = (const float*)((const u8*)w_global + group * stack.w_global_step);
    own.y = (Output::Bits*)y + token * y_stride;
    own.m = tokens, own.stack.first_token = token;
    return own;
  }

  // For one group of K.
  DEVICE Product with_y_of(int group) const {
    Product own = *this;
    own.y = (Output::Bits*)y + group * m * y_stride;
    return own;
  }

  // A token's row of x and of its scales.
  DEVICE int source_of(int token) const {
    if (!IS_GROUPED) return token;
    token = stack.first_token + min(token, m - 1);
    return IS_GATHERED ? load_int(stack.sources + token) : token;
  }

  // After this the offsets, the weights and their scales may be read.
  DEVICE void wait_for_routing() const {
    if (!IS_GROUPED || !stack.is_settled) wait_for_previous_kernel();
    else if (STARTS_EARLY) see_earlier_writes();
  }

  // Kernels walk K in whole scale blocks, so the first may begin before column 0.
  DEVICE int k_blocks() const { return ceil_div(k + k_offset, SCALE_BLOCK); }

  // As two factors to apply in turn, since FP32 may not hold the product of the two operands'.
  DEVICE float2 global_scale() const {
    const float w = load_float(w_global);
    if (!x_global) return make_float2(1, w);
    const double both = double{w} * load_float(x_global);
    const int half = min(max((__double2hiint(both) >> 20 & 2047) - 1023 >> 1, -100), 100);
    return make_float2(__int_as_float(127 + half << 23), both * __int_as_float(127 - half << 23));
  }

  DEVICE void prefetch_global_scale() const {
    if (w_global) prefetch_line(w_global);
  }

  // The 16 bytes from a column that is a multiple of 16 lie at w_row(row) + w_column(column).
  DEVICE const u8* w_row(int row) const {
    row = stored_row(row, n);
    return W_IS_TILED ? w + (row & ~15) * w_stride + (row & 15) * 16 : w + row * w_stride;
  }
  static DEVICE u64 w_column(u32 column) { return W_IS_TILED ? u64{column} * 16 : column; }

  DEVICE float bias_of(int row) const {
    if (bias_type == NO_BIAS) return 0;
    const i64 at = min(stored_row(row, n), n - 1) * bias_stride;
    if (bias_type == BIAS_BF16) return Bf16::load(bias, at);
    return bias_type == BIAS_FP16 ? Fp16::load(bias, at) : Fp32::load(bias, at);
  }

  DEVICE float2 bias_pair(int row) const { return make_float2(bias_of(row), bias_of(row + 1)); }

  DEVICE void prefetch_bias(int row) const {
    const i64 stride = bias_stride * (bias_type == BIAS_FP32 ? 4 : 2);
    if (bias_type != NO_BIAS) prefetch_line((const u8*)bias + min(row, n - 1) * stride);
  }

  // Asks L2 for bytes [from, to) of `rows` weight rows; `threads` threads share the work.
  DEVICE void prefetch_weights(int row, int rows, int from, int to, int thread, int threads) const {
    const int width = k / W_PER_BYTE;
    from = max(from, 0), to = min(to, width), rows = min(rows, n - row);
    if constexpr (W_IS_TILED) {  // those of 16 rows lie together
      if (thread * 16 < rows && from < to)
        prefetch_bytes(w_row(row + thread * 16) + w_column(from), (to - from) * 16);
    } else {
#pragma unroll 1
      for (int r = thread / 2; r < rows; r += threads / 2)
#pragma unroll 1
        for (int column = from + thread % 2 * LINE_BYTES; column < to; column += 2 * LINE_BYTES)
          prefetch_line(w_row(row + r) + column);
    }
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

  // The same, in one store where that can be.
  template <class Output>
  DEVICE void store_two(int token, int row, float first, float second) const {
    if (has_whole_pair(row)) Output::store_pair(at<Output>(token, row), first, second);
    else store_singly<Output>(token, row, first, second);
  }
};

DEVICE float4 operator+(float4 a, float4 b) {
  return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}
