// Does again, in FP64, the rows of y whose tokens widen.cu flagged. As a rule there are none.
//
// A block looks at the flags of 32 tokens. For each one that is set, a thread sums one row of b
// against the token's values, which the block decodes a piece at a time.
//
// config.cuh gives the operands A and B, and the types Output and Bias.
#include "stored.cuh"
#include "config.cuh"

struct Rows {
  const u8* flags;            // [spans][M]
  const float* global_scale;  // b's, or null
  const void* bias;           // or null
  Output::Bits* y;
  i64 bias_stride, y_stride;
};

// A bit for each of the block's tokens.
DEVICE u32 flagged_tokens(const A& a, const u8* flags) {
  __shared__ u32 masks[stored::WARPS];
  const int token = blockIdx.x * 32 + lane_index(), warp = threadIdx.x / 32;
  const int spans = token < a.rows ? ceil_div(a.k, stored::SPAN) : 0;
  u32 flag = 0;
#pragma unroll 4
  for (int span = warp; span < spans; span += stored::WARPS)
    flag |= flags[i64{span} * a.rows + token];
  u32 mask = __ballot_sync(~0u, flag);
  if (lane_index() == 0) masks[warp] = mask;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < stored::WARPS; i++) mask |= masks[i];
  return mask;
}

DEVICE double value_of(const A& a, int token, int column) {
  if (column >= a.k) return 0;
  const u32 code = a.byte(token, column / A::PER_BYTE) >> column % A::PER_BYTE * 4;
  const double scale = A::Scales::exact(a.scale(token, column / A::BLOCK));
  return stored::low_of(A::Codes::widen(code)) * scale;
}

// Every thread of the block calls it, with the same token.
DEVICE double exact_sum(const A& a, const B& b, int token, int row) {
  constexpr int PIECE = stored::THREADS, LINE = 16 * B::PER_BYTE;
  __shared__ double x[PIECE];
  double sum = 0;
  for (int first = 0; first < b.k; first += PIECE) {
    __syncthreads();
    x[threadIdx.x] = value_of(a, token, first + threadIdx.x);
    __syncthreads();
#pragma unroll 1
    for (int at = 0; at < PIECE && first + at < b.k; at += LINE) {
      const Bytes16 codes = b.line(row, (first + at) / B::PER_BYTE);
#pragma unroll
      for (int run = 0; run < LINE; run += 16) {  // which no block ends inside
        double part = 0;
#pragma unroll
        for (int i = run; i < run + 16; i += 2) {
          const u32 pair = B::Codes::pair(codes.word, i / 2);
          part += x[at + i] * stored::low_of(pair) + x[at + i + 1] * stored::high_of(pair);
        }
        sum += part * B::Scales::exact(b.scale(row, (first + at + run) / B::BLOCK));
      }
    }
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(stored::THREADS) KERNEL_NAME(
    const __grid_constant__ A a, const __grid_constant__ B b, const __grid_constant__ Rows p) {
  stored::begin_pass();
  for (u32 mask = flagged_tokens(a, p.flags); mask; mask &= mask - 1) {
    const int token = blockIdx.x * 32 + __ffs(mask) - 1;
    for (int top = blockIdx.y * stored::THREADS; top < b.rows; top += gridDim.y * stored::THREADS) {
      const int row = top + threadIdx.x;
      double sum = exact_sum(a, b, token, min(row, b.rows - 1));
      if (row >= b.rows) continue;
      if (p.global_scale) sum *= *p.global_scale;
      if (p.bias) sum += Bias::load(p.bias, row * p.bias_stride);
      Output::store(p.y + token * p.y_stride + row, sum);
    }
  }
}
