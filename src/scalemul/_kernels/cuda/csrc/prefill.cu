// Attention for many queries a sequence, over packed keys or pages, on Hopper's tensor cores.
//
// A block stays on its SM and draws tiles of queries. One warpgroup loads, and each other takes 64
// of the queries through their keys, KEYS at a step. The tensor cores are kept busy during a
// softmax in two ways. The products of a step are its own scores and the step before's sums, which
// run on beside the softmax. And the warpgroups take turns:
//
//   warpgroup 0   | scores 1, sums 0 | softmax 1        | scores 2, sums 1 | softmax 2
//   warpgroup 1   | softmax 0        | scores 1, sums 0 | softmax 1        | scores 2, sums 1
//
// config.cuh gives both multiply_async, HAS_CAP, and the constants of attention/prefill.py.
#include "prefill_loader.cuh"
#include "prefill_pages.cuh"
#include "prefill_softmax.cuh"

constexpr int THREADS = (GROUPS + 1) * 128;
constexpr int FEW_REGISTERS = IS_FP8 ? 88 : IS_PAGED ? 56 : 40;
constexpr int MOST_REGISTERS = (504 - FEW_REGISTERS) / GROUPS;
static_assert(GROUPS == 2, "the block has 504 registers for each thread of a warpgroup");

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

  // wgmma reads through another proxy than the one that cp.async writes by.
  static DEVICE void see_copies() {
    if constexpr (IS_PAGED) tma::publish_shared();
  }

  DEVICE void wait_for(const Buffers<STAGES, KEY_BYTES>& buffers) const {
    buffers.wait_until_full();
    if constexpr (!IS_FP8) see_copies();
  }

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
    see_copies();
    wait_for(memory.k);
    start_scores();
    u32 scales = memory.scales();
    finish_scores<0>(tile.steps == 1);
    softmax.weigh(scores, sizes, tile, warp * 16, 0, scales);
    narrow_weights();
#pragma unroll 1
    for (int step = 1; step < tile.steps; step++) {
      if (step == 1) wait_for(memory.k);
      wait_for_turn();
      start_scores();
      wait_for(memory.v);
      start_sums();
      pass_turn();
      scales = memory.scales();
      finish_scores<1>(step + 1 == tile.steps);
      softmax.weigh(scores, sizes, tile, warp * 16, step, scales);
      wgmma::pin(scores);
      // Its loop also keeps ptxas from lifting the wait for the sums above the softmax.
      if (step + 1 < tile.steps) wait_for(memory.k);
      finish_sums();
      narrow_weights();
      softmax.rescale(sums);
    }
    wait_for(memory.v);
    start_sums();
    finish_sums();
  }

  // A slab at a time through the warp's outbox, so that each row leaves as a whole line.
  DEVICE void store(const Tile& tile, const Softmax& softmax, const float (&sinks)[2]) const {
    const int lane = lane_index(), rows = tile.rows - warp * 16;
    const auto index_of = [&](int row) -> i64 {
      return tile.token_of(warp * 16 + row) * u32(sizes.heads) + tile.head_of(warp * 16 + row);
    };
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Ending ending = softmax.ending(half, sinks[half], tile.is_spoilt);
      factor[half] = ending.factor;
      if (const int row = lane / 4 + half * 8; at.lse && lane % 4 == 0 && row < rows)
        at.lse[index_of(row)] = ending.lse;
    }
    const u32 outbox = memory.at(Memory::OUTBOXES_AT) + warp * OUTBOX_BYTES;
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
        u16* to = at.out + index_of(row) * DIM + slab * 64 + lane % 8 * 8;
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
      const int row = warp * 16 + lane_index() / 4;
      float sinks[] = {sink_of(at, sizes, tile.head_of(row)), 0};
      sinks[1] = 8 % FOLD ? sink_of(at, sizes, tile.head_of(row + 8)) : sinks[0];
      Softmax softmax(sizes);
#pragma unroll
      for (int i = 0; i < DIM / 2; i++) sums[i] = 0;
      if (tile.steps) attend(tile, softmax);
      else memory.q.release();
      store(tile, softmax, sinks);
    }
  }
};

// Keys go a step ahead of values, as the multipliers use them.
template <class Loader>
DEVICE void load_tiles(const Addresses& at, const Sizes& sizes, Tile* announced, Loader loader) {
  const bool is_first = threadIdx.x % 128 == 0;
  auto& q = loader.memory.q;
  Schedule schedule(at, sizes);
  for (int number = blockIdx.x;;) {
    Sequence sequence;
    const Tile tile = schedule.find(number, sequence);
    // The first keys' buffer is free before the queries' is.
    if (tile.steps) loader.begin(tile, sequence), loader.load_keys(0);
    q.wait_until_empty();
    if (is_first) *announced = tile, barrier::arrive(q.full());
    __syncwarp();
    if (tile.steps) {
      loader.load_queries(tile, sequence);
    } else {
      if (threadIdx.x % 128 < LOADERS) barrier::arrive(q.full());
      q.turn++;
    }
    if (!tile.rows) return;
    for (int step = 0; step < tile.steps; step++) {
      if (step + 1 < tile.steps) loader.load_keys(step + 1);
      loader.load_values(step);
    }
    // With a block for each tile there is no counter.
    if (is_first) number = gridDim.x + (at.scratch ? atomicAdd((int*)at.scratch, 1) : 0);
    number = loader.from_first_thread(number);
  }
}

// The maps are blank for a paged cache.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL_NAME(const __grid_constant__ Addresses at, const __grid_constant__ Sizes sizes,
                const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k_map,
                const __grid_constant__ TensorMap v_map) {
  extern __shared__ __align__(1024) u8 shared[];
  const Memory memory(__cvta_generic_to_shared(shared));
  Tile* const announced = (Tile*)(shared + Memory::TILE_AT);
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    if (!IS_PAGED) tma::prefetch_map(q_map), tma::prefetch_map(k_map), tma::prefetch_map(v_map);
    memory.init_barriers();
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
    if constexpr (IS_PAGED) {
      load_tiles(at, sizes, announced, PagedLoader{at, sizes, memory});
    } else if (warp == MULTIPLIER_WARPS) {
      const RaggedMap q{q_map, sizes.tokens}, k{k_map, sizes.keys}, v{v_map, sizes.keys};
      load_tiles(at, sizes, announced, PackedLoader{sizes, memory, q, k, v});
    }
  }
}
