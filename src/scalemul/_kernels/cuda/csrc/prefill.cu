// Attention within packed sequences, on Hopper's tensor cores.
//
// A block stays on its SM and draws tiles of queries. One warp loads, and each warpgroup takes 64
// of the queries through their keys, KEYS at a step. The tensor cores are kept busy during a
// softmax in two ways. The products of a step are its own scores and the step before's sums, which
// run on beside the softmax. And the warpgroups take turns:
//
//   warpgroup 0   | scores 1, sums 0 | softmax 1        | scores 2, sums 1 | softmax 2
//   warpgroup 1   | softmax 0        | scores 1, sums 0 | softmax 1        | scores 2, sums 1
//
// config.cuh gives both multiply_async, HAS_CAP, and the constants of attention/prefill.py.
#include "prefill_loader.cuh"
#include "prefill_softmax.cuh"

constexpr int THREADS = (GROUPS + 1) * 128;
constexpr int FEW_REGISTERS = GROUPS == 2 ? 40 : 32, MOST_REGISTERS = GROUPS == 2 ? 232 : 160;

struct Multiplier {
  const Addresses& at;
  const Sizes& sizes;
  Memory memory;
  const int warp;
  float scores[KEYS / 2], sums[DIM / 2];
  u32 weights[KEYS / 16][4];

  DEVICE int group() const { return warp / 4; }
  DEVICE void wait_for_turn() const { sync_threads(1 + group(), 256); }
  DEVICE void pass_turn() const { signal_threads(1 + (group() + 1) % GROUPS, 256); }

  DEVICE void start_scores() {
    const auto q = wgmma::Descriptor::swizzled(memory.q.data() + group() * 64 * 128);
    const auto k = wgmma::Descriptor::swizzled(memory.k.data());
    wgmma::pin(scores), wgmma::begin();
#pragma unroll
    for (int i = 0; i < DIM / 16; i++) {
      const int slab = i / 4 * 8, inside = i % 4 * 2;
      const auto queries = q.on(slab * ROWS + inside), keys = k.on(slab * KEYS + inside);
      multiply_async(scores, queries.bits(), keys.bits(), i > 0);
    }
    wgmma::commit();
  }

  DEVICE void start_sums() {
    const auto v = wgmma::Descriptor::transposed(memory.v.data(), KEYS);
    wgmma::pin(sums), wgmma::pin(weights), wgmma::begin();
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++)
      multiply_async(sums, weights[i], v.on(i * 128).bits(), true);
    wgmma::commit();
  }

  template <int PENDING>
  DEVICE void finish_scores(bool is_last) {
    wgmma::wait<PENDING>(), wgmma::pin(scores);
    memory.k.release();
    if (is_last) memory.q.release();
  }

  DEVICE void finish_sums() {
    wgmma::wait<0>(), wgmma::pin(sums), wgmma::pin(weights);
    memory.v.release();
  }

  DEVICE void narrow_weights() {
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++)
      weights[i / 4][i % 4] = Float::pack(scores[2 * i], scores[2 * i + 1]);
  }

  DEVICE void attend(const Tile& tile, Softmax& softmax) {
    const int position = tile.position + warp * 16;
    memory.k.wait_until_full();
    start_scores();
    finish_scores<0>(tile.steps == 1);
    softmax.weigh(scores, sizes, position, tile.length, tile.first_key);
    narrow_weights();
#pragma unroll 1
    for (int step = 1; step < tile.steps; step++) {
      if (step == 1) memory.k.wait_until_full();
      wait_for_turn();
      start_scores();
      memory.v.wait_until_full();
      start_sums();
      pass_turn();
      finish_scores<1>(step + 1 == tile.steps);
      softmax.weigh(scores, sizes, position, tile.length, tile.first_key + step * KEYS);
      wgmma::pin(scores);
      // Its loop also keeps ptxas from lifting the wait for the sums above the softmax.
      if (step + 1 < tile.steps) memory.k.wait_until_full();
      finish_sums();
      narrow_weights();
      softmax.rescale(sums);
    }
    memory.v.wait_until_full();
    start_sums();
    finish_sums();
  }

  // A slab at a time through the warp's outbox, so that each row leaves as a whole line.
  DEVICE void store(const Tile& tile, const Softmax& softmax, float sink) const {
    const int lane = lane_index(), rows = tile.rows - warp * 16;
    const i64 first = i64{tile.token + warp * 16} * sizes.heads + tile.head;
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Ending ending = softmax.ending(half, sink, tile.is_spoilt);
      factor[half] = ending.factor;
      if (const int row = lane / 4 + half * 8; at.lse && lane % 4 == 0 && row < rows)
        at.lse[first + row * sizes.heads] = ending.lse;
    }
    const u32 outbox = memory.q.first + Memory::OUTBOXES_AT + warp * OUTBOX_BYTES;
    const auto place = [&](int row, int piece) {
      return outbox + row * 128 + (piece ^ row % 8) * 16;
    };
#pragma unroll
    for (int slab = 0; slab < DIM / 64; slab++) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; i++) {
        u32 pairs[4];
#pragma unroll
        for (int j = 0; j < 4; j++) {
          const float* pair = sums + slab * 32 + i * 8 + j * 2;
          pairs[j] = Float::pack(pair[0] * factor[j % 2], pair[1] * factor[j % 2]);
        }
        store_fragments(place(lane % 16, 2 * i + lane / 16), pairs);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int row = i * 4 + lane / 8;
        const Bytes16 piece = load_shared_bytes16(place(row, lane % 8));
        u16* to = at.out + (first + row * sizes.heads) * DIM + slab * 64 + lane % 8 * 8;
        if (row < rows) *(Bytes16*)to = piece;
      }
    }
  }

  DEVICE void run(const Tile* announced) {
    if (group() == GROUPS - 1) pass_turn();
    while (true) {
      memory.q.wait_until_full();
      Tile tile = *announced;
      tile.steps = __shfl_sync(~0u, tile.steps, 0);  // which also has every lane read it by now
      if (!tile.rows) return;
      const float sink = sink_of(at, sizes, tile.head);
      Softmax softmax(sizes);
#pragma unroll
      for (int i = 0; i < DIM / 2; i++) sums[i] = 0;
      if (tile.steps) attend(tile, softmax);
      else memory.q.release();
      store(tile, softmax, sink);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL_NAME(const __grid_constant__ Addresses at, const __grid_constant__ Sizes sizes,
                const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k_map,
                const __grid_constant__ TensorMap v_map) {
  extern __shared__ __align__(1024) u8 shared[];
  const Memory memory(__cvta_generic_to_shared(shared));
  Tile* const announced = (Tile*)(shared + Memory::TILE_AT);
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    tma::prefetch_map(q_map), tma::prefetch_map(k_map), tma::prefetch_map(v_map);
    memory.q.init_barriers(), memory.k.init_barriers(), memory.v.init_barriers();
    barrier::publish_init();
  }
  __syncthreads();
  let_next_kernel_start();
  wait_for_previous_kernel();

  if (warp < MULTIPLIER_WARPS) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MOST_REGISTERS));
    Multiplier{at, sizes, memory, warp}.run(announced);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(FEW_REGISTERS));
    if (warp == MULTIPLIER_WARPS)
      load_tiles(at, sizes, memory, announced, {q_map, sizes.tokens}, {k_map, sizes.keys},
                 {v_map, sizes.keys});
  }
}
