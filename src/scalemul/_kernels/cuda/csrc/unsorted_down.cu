// The product that follows unsorted_gate.cu, and the weighted sum, in one kernel.
//
// A block makes ROWS of one token's result. Each of the token's experts gets PARTS warps, which
// take turns along K.
#include "decode_reader.cuh"
#include "slots.cuh"

constexpr int PARTS = WARPS / TOP_K;

DEVICE void prefetch(const Product& p, int row, int part) {
  if (!W_IS_TILED || part == 0)
    p.prefetch_weights(row, ROWS, 0, p.prefetch_k, part * 32 + lane_index(), PARTS * 32);
  if (part == PARTS - 1) Scaling::prefetch(p, row);
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ Product p, const __grid_constant__ Slots slots) {
  const int row = blockIdx.x * ROWS, token = blockIdx.y, warp = warp_index();
  const int choice = warp / PARTS, part = warp % PARTS, pair = lane_index() % (ROWS / 2) * 2;
  p.wait_for_routing();
  const int expert = slots.expert(p, token, choice);
  const Product own = p.part(max(expert, 0), token * TOP_K + choice, 1);
  if (STARTS_EARLY && expert >= 0) prefetch(own, row, part);
  const float weight = slots.weight(token, choice);
  const float2 bias = own.bias_pair(row + pair);
  const float2 factors = multiply_slices<PARTS>(own, row, warp, expert < 0 ? slice_count(p) : part);
  __syncthreads();
  if (part == 0 && lane_index() < ROWS / 2) {
    const float2 sum = finished(shared_sums<PARTS>(0, pair, warp), factors, bias);
    const float2 y = Output::unpack(Output::pack(sum.x, sum.y));  // as the other kernels store it
    ((float2*)line_of(warp, 0))[pair / 2] =
        expert < 0 ? float2{} : make_float2(y.x * weight, y.y * weight);
  }
  __syncthreads();
  if (threadIdx.x >= ROWS || row + threadIdx.x >= p.n) return;
  float total = 0;
#pragma unroll
  for (int each = 0; each < TOP_K; each++) total += ((float*)line_of(each * PARTS, 0))[threadIdx.x];
  slots.store(token, row + threadIdx.x, total);
}
