// The product for a few tokens, where all the time goes to reading the weight once.
//
// A block owns ROWS rows of the weight. Its warps take turns along K, a slice each, and load their
// slices straight into registers, DEPTH ahead. The weight is mma's 16-row operand and the tokens
// its 8-column one. A sum does not care about the order of K, so each lane keeps the 16 adjacent
// codes that one load gives it and loads the 16 activations that match: nothing is shuffled.
//
//          K ->  | warp 0 | warp 1 | ... | warp 0 | ...
//   ROWS rows    |        |        |     |        |       summed through shared memory at the end
//
// config.cuh gives the Step, TOKENS, ROWS, WARPS, SLICE_K, DEPTH, BLOCKS_PER_SM, and ROW_SCALES:
// 1 if 16 rows share a scale, or 2 if each of a lane's two rows has its own.
#include "decode_steps.cuh"
#include "product.cuh"

constexpr int ROW_TILES = ROWS / 16, TOKEN_TILES = TOKENS / 8;
constexpr int PIECES = SLICE_K / 64;  // a quad of lanes loads 64 codes of a row at once
constexpr int PITCH = ROWS + 4;       // spreads a quad's tokens over the banks
constexpr bool X_IS_SCALED = X_BYTES == 1;

using Sums = float[ROW_TILES][TOKEN_TILES][4];

// One lane's share of ROWS x SLICE_K weights and the activations that they multiply.
struct Slice {
  Bytes16 w[PIECES][ROW_TILES][2];
  Bytes16 x[PIECES][TOKEN_TILES][X_BYTES];
  float w_scale[ROW_TILES][ROW_SCALES], x_scale[TOKEN_TILES][2];
};

// Addresses outside the operands are clamped, not masked. A repeated row or token is never stored,
// and a repeated column counts as zero.
struct Reader {
  const Product& p;
  const u8* w[ROW_TILES][2];
  const u8* x[TOKEN_TILES];
  const float *w_scales[ROW_TILES][ROW_SCALES], *x_scales[TOKEN_TILES][2];
  u64 policy;

  DEVICE Reader(const Product& p, int row) : p(p), policy(eviction_policy(p.w_read_once)) {
    const int quad = lane_index() / 4;
#pragma unroll
    for (int r = 0; r < ROW_TILES * 2; r++) {
      const int own = row + r * 8 + quad;
      w[r / 2][r % 2] = p.w_row(min(own, p.n - 1));
      if (r % 2 < ROW_SCALES)
        w_scales[r / 2][r % 2] = p.w_scales.of(ROW_SCALES == 2 ? own : row + r * 8);
    }
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; t++) {
      x[t] = p.x + min(t * 8 + quad, p.m - 1) * p.x_stride * X_BYTES;
#pragma unroll
      for (int i = 0; i < 2; i++) x_scales[t][i] = p.x_scales.of(t * 8 + lane_index() % 4 * 2 + i);
    }
  }

  // Columns before 0 wrap around, so one comparison finds both ends.
  DEVICE u32 column(int slice, int piece) const {
    return slice * SLICE_K + piece * 64 + lane_index() % 4 * 16 - p.k_offset;
  }

  DEVICE void load(Slice& into, int slice) const {
#pragma unroll
    for (int i = 0; i < PIECES; i++) {
      const u32 at = min(column(slice, i), (u32)p.k - 16);
#pragma unroll
      for (int r = 0; r < ROW_TILES * 2; r++)
        into.w[i][r / 2][r % 2] = load_past_l1(w[r / 2][r % 2] + p.w_column(at), policy);
#pragma unroll
      for (int t = 0; t < TOKEN_TILES * X_BYTES; t++)
        into.x[i][t / X_BYTES][t % X_BYTES] =
            load_bytes16(x[t / X_BYTES] + u64{at} * X_BYTES + t % X_BYTES * 16);
    }
    const u32 block = (u32)slice / (SCALE_BLOCK / SLICE_K);
#pragma unroll
    for (int i = 0; i < ROW_TILES * ROW_SCALES; i++) {
      const int r = i / ROW_SCALES, h = i % ROW_SCALES;
      into.w_scale[r][h] = load_float(w_scales[r][h] + block * p.w_scales.k_stride);
    }
#pragma unroll
    for (int t = 0; t < TOKEN_TILES * 2 * X_IS_SCALED; t++)
      into.x_scale[t / 2][t % 2] = load_float(x_scales[t / 2][t % 2] + block * p.x_scales.k_stride);
  }
};

// Multiplies the exact codes, then scales in FP32.
DEVICE void accumulate(Sums& sums, const Slice& from, const Reader& reader, int slice) {
  Step::Part part[ROW_TILES][TOKEN_TILES][4] = {};
#pragma unroll
  for (int i = 0; i < PIECES; i++) {
    const bool is_inside = reader.column(slice, i) < reader.p.k;
#pragma unroll
    for (int r = 0; r < ROW_TILES; r++)
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; t++)
        Step::add(part[r][t], from.w[i][r], from.x[i][t], is_inside);
  }
#pragma unroll
  for (int r = 0; r < ROW_TILES; r++)
#pragma unroll
    for (int i = 0; i < TOKEN_TILES * 4; i++) {
      float scale = from.w_scale[r][i / 2 % ROW_SCALES];
      if (X_IS_SCALED) scale *= from.x_scale[i / 4][i % 2];
      sums[r][i / 4][i % 4] += part[r][i / 4][i % 4] * scale;
    }
}

// Adds the warps' sums in a fixed order and stores them.
DEVICE void reduce_and_store(const Product& p, const Sums& sums, int row) {
  __shared__ __align__(16) float shared[WARPS][TOKENS][PITCH];
  const int quad = lane_index() / 4, pair = lane_index() % 4 * 2, warp = warp_index();
#pragma unroll
  for (int r = 0; r < ROW_TILES; r++)
#pragma unroll
    for (int i = 0; i < TOKEN_TILES * 4; i++)
      shared[warp][i / 4 * 8 + pair + i % 2][r * 16 + i / 2 % 2 * 8 + quad] = sums[r][i / 4][i % 4];
  __syncthreads();
  for (int i = threadIdx.x; i < p.m * (ROWS / 2); i += WARPS * 32) {
    const int t = i / (ROWS / 2), r = i % (ROWS / 2) * 2;
    const float2 bias = p.bias_pair(row + r);
    float first = 0, second = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) first += shared[w][t][r], second += shared[w][t][r + 1];
    first += bias.x, second += bias.y;
    if (p.has_whole_pair(row + r)) Output::store_pair(p.at<Output>(t, row + r), first, second);
    else p.store_singly<Output>(t, row + r, first, second);
  }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ Product p) {
  const int row = blockIdx.x * ROWS, warp = warp_index();
  const int slices = ceil_div(p.k + p.k_offset, SLICE_K);
  const Reader reader(p, row);

  constexpr int SCALED_ROWS = ROW_SCALES == 2 ? ROWS : 1;
  if (const int block = threadIdx.x / SCALED_ROWS * 8; block < p.k_blocks())
    prefetch_line(p.w_scales.of(row + threadIdx.x % SCALED_ROWS, block));
  if (threadIdx.x < ROWS / 16) p.prefetch_bias(row + threadIdx.x * 16);
  p.prefetch_weights(row, ROWS, 0, p.prefetch_k, threadIdx.x, WARPS * 32);
  wait_for_previous_kernel();
  let_next_kernel_start();

  Slice ring[DEPTH];
#pragma unroll
  for (int d = 0; d < DEPTH; d++)
    if (warp + d * WARPS < slices) reader.load(ring[d], warp + d * WARPS);

  Sums sums = {};
  for (int first = warp; first < slices; first += DEPTH * WARPS) {
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      const int slice = first + d * WARPS;
      if (slice >= slices) break;
      accumulate(sums, ring[d], reader, slice);
      if (slice + DEPTH * WARPS < slices) reader.load(ring[d], slice + DEPTH * WARPS);
    }
  }
  reduce_and_store(p, sums, row);
}
