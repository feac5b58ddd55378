// Shares out the keys of all sequences evenly, whatever their lengths, which only the device knows.
//
// The sequences are laid end to end, in steps of 16 keys, and each worker takes an equal stretch:
//
//   sequences   |..0.............|..1...|..2.........................|
//   workers     |   0    |   1    |   2    |   3    |   4    |   5   |
//
// One that lies in a single stretch is finished there. Any other leaves a part with each of its
// workers, and paged_join.cu joins those. Only a worker's first and last sequence can be such.
#pragma once
#include "attention.cuh"

constexpr int STEP_KEYS = 16;
constexpr int START_COST = 2;  // of a sequence, in steps
constexpr int FEWEST_STEPS = 2;  // of a stretch, or a short sequence would be all joining

// A sequence's workers. It needs no joining if there is one.
struct alignas(16) Split {
  int sequence, first_worker, workers;
};

// The scratch memory: Splits, then two parts for each worker and head, as lses and then as outputs.
struct Parts {
  Split* splits;
  float *lses, *outs;
  int heads;

  DEVICE Parts(const Addresses& at, const Sizes& sizes)
      : splits((Split*)at.scratch),
        lses((float*)(splits + sizes.workers)),
        outs(lses + (2 * sizes.workers * sizes.heads + 3) / 4 * 4),
        heads(sizes.heads) {}

  DEVICE i64 index(const Split& split, int worker, int head) const {
    return i64{2 * worker + (worker == split.first_worker)} * heads + head;
  }
};

// There is a Split for each sequence or, if that is fewer, for each worker's last.
DEVICE bool splits_are_by_sequence(const Sizes& sizes) { return sizes.sequences <= sizes.workers; }

struct Keys {
  int first, stop;
  bool is_spoilt;

  DEVICE Keys(const Sizes& sizes, int length) : is_spoilt(length > sizes.keys) {
    stop = is_spoilt ? 0 : max(length, 0);
    first = max(stop - sizes.behind, 0);
  }

  // An empty sequence has an output too.
  DEVICE int steps() const { return max(ceil_div(stop - first, STEP_KEYS), 1); }
};

// Calls attend(split, keys) for each sequence that the worker meets, with its own part of the keys.
template <class Attend>
DEVICE void for_each_part(const Addresses& at, const Sizes& sizes, int worker, Attend attend) {
  const int lane = lane_index();
  const auto length_of = [&](int sequence) {
    return sequence < sizes.sequences ? load_int(at.key_counts + sequence) : 0;
  };
  const auto cost_of = [&](int sequence, int length) {
    return sequence < sizes.sequences ? START_COST + Keys(sizes, length).steps() : 0;
  };
  int total = 0;
#pragma unroll 4
  for (int base = 0; base < sizes.sequences; base += 32)
    total += cost_of(base + lane, length_of(base + lane));
  const int share = max(ceil_div(__reduce_add_sync(~0u, total), sizes.workers), FEWEST_STEPS);
  const int low = worker * share, high = low + share;

  for (int base = 0, passed = 0; base < sizes.sequences && passed < high; base += 32) {
    const int length = length_of(base + lane), cost = cost_of(base + lane, length);
    const int before = passed;
    passed += __reduce_add_sync(~0u, cost);
    if (passed <= low) continue;
    const int end = before + running_sum(cost), start = end - cost + START_COST;
    for (u32 met = __ballot_sync(~0u, cost && start < high && end > low); met; met &= met - 1) {
      const int nth = __ffs(met) - 1, from = __shfl_sync(~0u, start, nth);
      Keys keys(sizes, __shfl_sync(~0u, length, nth));
      const int steps = keys.steps(), first_worker = from / share;
      keys.stop = min(keys.stop, keys.first + min(high - from, steps) * STEP_KEYS);
      keys.first += max(low - from, 0) * STEP_KEYS;
      attend(Split{base + nth, first_worker, (from + steps - 1) / share - first_worker + 1}, keys);
    }
  }
}
