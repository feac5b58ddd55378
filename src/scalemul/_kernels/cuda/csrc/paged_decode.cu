// Attention for one query a sequence, where all the time goes to reading the cache once.
//
// Warps never meet. Each takes one KV head of a worker's stretch of keys, with up to COLUMNS of the
// query heads that share it. Neighbouring warps take neighbouring heads of the same keys, so that
// together they read whole pages.
//
// config.cuh gives IS_FP8, HEAD_TILES, and the constants that attention/decode.py describes.
#include "paged_softmax.cuh"

struct HeadGroup {
  int kv_head, first, count;
};

DEVICE void attend(const Addresses& at, const Sizes& sizes, u32 ring, HeadGroup heads, int worker,
                   Split split, Keys keys) {
  RingLoader loader(at, sizes, split.sequence, heads.kv_head, keys.stop);
  Place places[STAGES];
#pragma unroll
  for (int i = 0; i < STAGES; i++) places[i] = loader.find(keys.first + i * STEP_KEYS);
  __syncwarp();  // the ring is free of the sequence before
#pragma unroll
  for (int i = 0; i < STAGES - 1; i++) loader.load(ring + i * STAGE_BYTES, places[i]);

  Softmax softmax;
  const u8* q = at.q + split.sequence * sizes.q.token + heads.first * sizes.q.head;
  softmax.start(q, sizes.q.head, heads.count, sizes.scale);

  Place next = places[STAGES - 1];
  u32 stage = ring, free = ring + (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
  for (int key = keys.first; key < keys.stop; key += STEP_KEYS) {
    wait_for_batches<STAGES - 2>();
    __syncwarp();
    loader.load(free, next);
    next = loader.find(key + STAGES * STEP_KEYS);
    softmax.add(stage, keys.stop - key, sizes.cap);
    free = stage;
    stage = stage == ring + (STAGES - 1) * STAGE_BYTES ? ring : stage + STAGE_BYTES;
  }
  wait_for_copies();  // of zeros, which could otherwise land on the next sequence's keys

  const bool is_spoilt = __any_sync(~0u, keys.is_spoilt || loader.met_bad_page);
  const auto sink = [&](int head) {
    return worker == split.first_worker ? sink_of(at, sizes, heads.first + head) : minus_infinity();
  };
  if (split.workers == 1) {
    const i64 row = i64{split.sequence} * sizes.heads + heads.first;
    float* lses = at.lse ? at.lse + row : nullptr;
    softmax.finish<Float>(at.out + row * DIM, lses, heads.count, is_spoilt, sink);
  } else {
    const Parts parts(at, sizes);
    const i64 row = parts.index(split, worker, heads.first);
    softmax.finish<Fp32>(parts.outs + row * DIM, parts.lses + row, heads.count, is_spoilt, sink);
  }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
    KERNEL_NAME(const __grid_constant__ Addresses at, const __grid_constant__ Sizes sizes) {
  extern __shared__ __align__(128) u8 shared[];
  const u32 ring = __cvta_generic_to_shared(shared) + warp_index() * STAGES * STAGE_BYTES;
  const int group = sizes.heads / sizes.kv_heads, turns = ceil_div(group, COLUMNS);
  const int warp = blockIdx.x * WARPS + warp_index(), team = sizes.kv_heads * turns;
  const int worker = warp / team, kv_head = warp % team / turns, done = warp % turns * COLUMNS;
  const HeadGroup heads{kv_head, kv_head * group + done, min(group - done, COLUMNS)};

  let_next_kernel_start();
  if (threadIdx.x == 0) prefetch_line(at.key_counts);
  wait_for_previous_kernel();
  if (worker >= sizes.workers) return;

  Split* const splits = Parts(at, sizes).splits;
  const bool reports = heads.first == 0 && lane_index() == 0;
  Split last_begun{};
  for_each_part(at, sizes, worker, [&](Split split, Keys keys) {
    if (split.first_worker == worker) {
      last_begun = split;
      if (reports && splits_are_by_sequence(sizes)) splits[split.sequence] = split;
    }
    attend(at, sizes, ring, heads, worker, split, keys);
  });
  if (reports && !splits_are_by_sequence(sizes)) splits[worker] = last_begun;
}
