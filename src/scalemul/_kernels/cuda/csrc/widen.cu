// Writes MX or NVFP4 tokens as contiguous BF16: each code times its block's scale, which is exact.
//
// A warp widens a span of one token at a time. For MX it also writes that span's flag, set or not,
// so flags need no clearing and no atomics. A set one has exact_rows.cu do the token again.
//
// config.cuh gives the Operand, and:
//   IS_TURNED                      codes are contiguous along M, and not along K
//   IS_ALIGNED                     they can be read in words, and not only in bytes
//   STRIP_SPANS                    how many spans a warp takes, unless they are turned
//   LOWEST_SCALE, HIGHEST_SCALE    the e8m0 bytes between which the BF16 product is exact
//   LIFT                           MX values are written 2^LIFT times as large
#include "turned_tile.cuh"
#include "config.cuh"

struct Widened {
  u16* values;  // [M][k]
  u8* flags;    // [spans][M]
  i64 k;        // with any padding, which becomes zeros
};

// A lane's eight codes.
constexpr int RUN_WORDS = 2 / Operand::PER_BYTE;
struct alignas(4 * RUN_WORDS) Run {
  u32 word[RUN_WORDS];
};

DEVICE u32 column_in(int span) { return span * stored::SPAN + lane_index() * 8; }

DEVICE u32 load_scale(const Operand& a, int token, int block) {
  return token < a.rows && block * Operand::BLOCK < a.k ? a.scale(token, block) : 0;
}

DEVICE Run load_run(const Operand& a, int token, int span) {
  const int at = column_in(span) / Operand::PER_BYTE;
  Run run = {};
  if constexpr (IS_ALIGNED) {
    if (at < a.width()) run = *(const Run*)(a.codes + token * a.row_stride + at);
  } else {
#pragma unroll
    for (int i = 0; i < 4 * RUN_WORDS; i++) run.word[i / 4] |= a.byte(token, at + i) << i % 4 * 8;
  }
  return run;
}

DEVICE void store_span(const Operand& a, const Widened& to, int token, int span, Run run,
                       u32 scale) {
  constexpr bool IS_MX = Operand::BLOCK == stored::MxScales::BLOCK;
  const u32 lifted = IS_MX && scale != 0xFF ? min(scale + LIFT, 0xFEu) : scale;
  const u32 factors = Operand::Scales::pair(lifted);
  Bytes16 values;
#pragma unroll
  for (int i = 0; i < 4; i++)
    values.word[i] = Bf16::multiply(Operand::Codes::pair(run.word, i), factors);
  if (const int column = column_in(span); column < to.k)
    *(Bytes16*)(to.values + token * to.k + column) = values;

  if constexpr (IS_MX) {
    const bool is_far = scale < LOWEST_SCALE || (scale > HIGHEST_SCALE && scale != 0xFF);
    const bool is_zero = Operand::Codes::are_zeros(run.word[0] | run.word[RUN_WORDS - 1]);
    const bool flag = __ballot_sync(~0u, is_far && !is_zero);
    if (lane_index() == 0) to.flags[i64{span} * a.rows + token] = flag;
  }
}

// Each warp has a strip of one token, with all its loads out at once.
DEVICE void widen_strip(const Operand& a, const Widened& to) {
  const u32 spans = ceil_div(a.k, stored::SPAN), strips = ceil_div(spans, STRIP_SPANS);
  const u32 strip = blockIdx.x * stored::WARPS + threadIdx.x / 32;
  const u32 token = strip / strips, first = strip % strips * STRIP_SPANS;
  if (token >= a.rows) return;
  Run runs[STRIP_SPANS];
  u32 scales[STRIP_SPANS];
#pragma unroll
  for (int i = 0; i < STRIP_SPANS; i++) {
    runs[i] = load_run(a, token, first + i);
    scales[i] = load_scale(a, token, column_in(first + i) / Operand::BLOCK);
  }
#pragma unroll
  for (int i = 0; i < STRIP_SPANS; i++)
    if (first + i < spans) store_span(a, to, token, first + i, runs[i], scales[i]);
}

// The scales go through shared memory too, since as a rule they lie as the codes do.
DEVICE void widen_tile(const Operand& a, const Widened& to) {
  using Tile = stored::TurnedTile<Operand, IS_ALIGNED>;
  constexpr int BLOCKS = stored::SPAN / Operand::BLOCK, STEP = stored::THREADS / Tile::ROWS;
  __shared__ Tile tile;
  __shared__ u8 scales[Tile::ROWS][BLOCKS];
  const int top = Tile::first_row(a), span = Tile::span(a);
  const int own_row = threadIdx.x % Tile::ROWS, own_block = threadIdx.x / Tile::ROWS;
  u32 loaded[BLOCKS / STEP];
#pragma unroll
  for (int i = 0; i < BLOCKS / STEP; i++)
    loaded[i] = load_scale(a, top + own_row, span * BLOCKS + i * STEP + own_block);
  tile.load(a);
#pragma unroll
  for (int i = 0; i < BLOCKS / STEP; i++) scales[own_row][i * STEP + own_block] = loaded[i];
  __syncthreads();
#pragma unroll 4
  for (int row = threadIdx.x / 32; row < min(Tile::ROWS, a.rows - top); row += stored::WARPS) {
    Run run;
#pragma unroll
    for (int i = 0; i < RUN_WORDS; i++) run.word[i] = tile.at(row, lane_index() * RUN_WORDS + i);
    store_span(a, to, top + row, span, run, scales[row][column_in(0) / Operand::BLOCK]);
  }
}

extern "C" __global__ void __launch_bounds__(stored::THREADS, IS_ALIGNED ? 4 : 1)
    KERNEL_NAME(const __grid_constant__ Operand a, const __grid_constant__ Widened to) {
  stored::begin_pass();
  if constexpr (IS_TURNED) widen_tile(a, to);
  else widen_strip(a, to);
}
