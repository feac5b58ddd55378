// Joins the parts that paged_decode.cu left of one head of a sequence, in a fixed order.
//
// A block has one of gridDim.y slices of the head. Its threads form teams, each as wide as the
// slice, which take turns at the parts.
#include "paged_schedule.cuh"

constexpr int NARROWEST_TEAM = 8, MOST_THREADS = 256, IN_FLIGHT = 6;

struct Joined {
  float peak = LOWEST, total = 0;
  float4 sums = {};

  DEVICE void raise_peak(float to) {
    const float higher = fmaxf(peak, to), decay = __expf(peak - higher);
    peak = higher, total *= decay;
    sums = {sums.x * decay, sums.y * decay, sums.z * decay, sums.w * decay};
  }

  DEVICE void add(float log, float count, float4 v) {
    const float w = __expf(log - peak);
    total += w * count;
    sums = {sums.x + w * v.x, sums.y + w * v.y, sums.z + w * v.z, sums.w + w * v.w};
  }
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 4)
    KERNEL_NAME(const __grid_constant__ Addresses at, const __grid_constant__ Sizes sizes) {
  __shared__ float4 team_sums[MOST_THREADS];
  __shared__ float2 team_totals[MOST_THREADS / NARROWEST_TEAM];
  const Parts parts(at, sizes);
  const int head = blockIdx.x % sizes.heads, width = DIM / 4 / gridDim.y;
  const int teams = blockDim.x / width, team = threadIdx.x / width, place = threadIdx.x % width;
  const int dim = (blockIdx.y * width + place) * 4;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Bytes16 entry = load_bytes16(parts.splits + blockIdx.x / sizes.heads);
  const Split split{int(entry.word[0]), int(entry.word[1]), int(entry.word[2])};
  if (split.workers <= 1) return;

  Joined joined;
  for (int first = team; first < split.workers; first += IN_FLIGHT * teams) {
    float logs[IN_FLIGHT], highest = LOWEST;
    Bytes16 outs[IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      logs[i] = minus_infinity();
      if (const int nth = first + i * teams; nth < split.workers) {
        const i64 row = parts.index(split, split.first_worker + nth, head);
        logs[i] = load_float(parts.lses + row);
        outs[i] = load_bytes16(parts.outs + row * DIM + dim);
      }
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) highest = fmaxf(highest, logs[i]);
    joined.raise_peak(highest);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) joined.add(logs[i], 1, *(const float4*)&outs[i]);
  }
  team_sums[threadIdx.x] = joined.sums;
  if (place == 0) team_totals[team] = {joined.peak, joined.total};
  __syncthreads();
  if (team) return;

  const int busy = min(teams, split.workers);
  float highest = LOWEST;
#pragma unroll 8
  for (int i = 1; i < busy; i++) highest = fmaxf(highest, team_totals[i].x);
  joined.raise_peak(highest);
#pragma unroll 8
  for (int i = 1; i < busy; i++)
    joined.add(team_totals[i].x, team_totals[i].y, team_sums[i * width + place]);
  const i64 row = i64{split.sequence} * sizes.heads + head;
  const float factor = joined.total == 0 ? 0 : reciprocal(joined.total);
  Float::store_pair(at.out + row * DIM + dim, joined.sums.x * factor, joined.sums.y * factor);
  Float::store_pair(at.out + row * DIM + dim + 2, joined.sums.z * factor, joined.sums.w * factor);
  if (at.lse && dim == 0) at.lse[row] = joined.peak + __logf(joined.total);
}
