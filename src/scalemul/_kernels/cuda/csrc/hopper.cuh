// Hopper's instructions: barriers, clusters, the tensor copy engine (TMA) and wgmma's fences.
#pragma once
#include "ptx.cuh"

struct alignas(64) TensorMap {
  u8 opaque[128];
};

DEVICE float4 load_shared16(u32 address) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(address));
  return v;
}

DEVICE u32 load_shared4(u32 address) {
  u32 v;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(address));
  return v;
}

DEVICE float2 load_shared8(u32 address) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0,%1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(address));
  return v;
}

DEVICE void store_shared2(u32 address, u16 v) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(v));
}

DEVICE void store_shared4(u32 address, float v) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(v));
}

DEVICE void store_shared16(u32 address, float4 v) {
  asm volatile("st.shared.v4.f32 [%0], {%1,%2,%3,%4};" ::"r"(address), "f"(v.x), "f"(v.y),
               "f"(v.z), "f"(v.w));
}

// The inverses of load_fragments and load_transposed.
DEVICE void store_fragments(u32 address, const u32 (&v)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address),
               "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]));
}

DEVICE void store_transposed(u32 address, const u32 (&v)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address),
               "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]));
}

// Unlike a test of the lane's index, this lets the compiler keep what follows in uniform registers.
DEVICE bool elect_one_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void signal_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

namespace cluster {

// Whether the launch asked for clusters. Each of the cluster's barriers looks this up.
DEVICE bool is_explicit() {
  u32 is;
  asm("{ .reg .pred p; mov.pred p, %%is_explicit_cluster; selp.u32 %0, 1, 0, p; }" : "=r"(is));
  return is;
}

// The same offset in another block's shared memory.
DEVICE u32 address_in(u32 rank, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Stores to another block, and counts the bytes on that block's barrier when they land.
DEVICE void send(u32 to, float4 v, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];"
      ::"r"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(barrier) : "memory");
}

// Waits for every thread of the cluster that has not exited. It publishes no writes.
DEVICE void arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEVICE void meet() { arrive(), wait(); }

}  // namespace cluster

namespace barrier {

DEVICE void init(u32 at, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(arrivals));
}

DEVICE void publish_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void wait(u32 at, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(at), "r"(parity) : "memory");
}

DEVICE bool test(u32 at, u32 parity) {
  u32 done;
  asm volatile(
      "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
      "selp.u32 %0, 1, 0, done; }" : "=r"(done) : "r"(at), "r"(parity) : "memory");
  return done;
}

DEVICE void arrive_after_copies(u32 at) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(at) : "memory");
}

DEVICE void arrive(u32 at) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at) : "memory");
}

// One lane arrives for its warp. racecheck does not see that __syncwarp() orders the other lanes
// before it, so in a build for that tool each arrives for itself.
#ifndef FOR_RACECHECK
#define FOR_RACECHECK 0
#endif
constexpr int WARP_ARRIVALS = FOR_RACECHECK ? 32 : 1;

DEVICE void arrive_for_warp(u32 at) {
  __syncwarp();
  const int exited = FOR_RACECHECK ? 32 - __popc(__ballot_sync(~0u, true)) : 0;
  if (lane_index() < WARP_ARRIVALS) arrive(at);
  for (int i = 0; i < exited && lane_index() == 0; i++) arrive(at);
}

DEVICE void arrive_in_cluster(u32 at) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(at) : "memory");
}

DEVICE void arrive_expecting(u32 at, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(bytes)
               : "memory");
}

}  // namespace barrier

// Loads give zeros outside the tensor, and stores drop what lies outside it.
namespace tma {

DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

DEVICE void load(u32 to, const TensorMap& map, int column, int row, u32 full) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(full)
      : "memory");
}

DEVICE void load(u32 to, const TensorMap& map, int column, int row, u32 full, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(full),
      "l"(policy) : "memory");
}

// From a matrix of 16x16 tiles. It lands as [column / 16][row][16].
DEVICE void load_tiled(u32 to, const TensorMap& map, int column, int row, u32 full, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(to), "l"(&map), "r"(row >> 4), "r"(column >> 4),
      "r"(full), "l"(policy) : "memory");
}

// From one matrix of a stack, at a place that takes four coordinates.
DEVICE void load_from_stack(u32 to, const TensorMap& map, int4 at, int matrix, u32 full,
                            u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to), "l"(&map), "r"(at.x), "r"(at.y),
      "r"(at.z), "r"(at.w), "r"(matrix), "r"(full), "l"(policy) : "memory");
}

// Writes to the same offset, and signals the same barrier, in every block of `ranks` (a bit mask).
DEVICE void multicast(u32 to, const TensorMap& map, int column, int row, u32 full, u16 ranks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to), "l"(&map), "r"(column),
      "r"(row), "r"(full), "h"(ranks) : "memory");
}

// Every thread that wrote what a store will read calls this first.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void store(const TensorMap& map, int column, int row, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map), "r"(column), "r"(row), "r"(from) : "memory");
}

// It counts as a store below.
DEVICE void store_nothing() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's latest PENDING stores have read their shared memory.
template <int PENDING>
DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Until they are all written.
DEVICE void finish_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Lets later loads see what this thread knows to have been written.
DEVICE void see_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace tma

namespace wgmma {

// Where an operand lies in shared memory. Only the low word moves.
struct Descriptor {
  u32 low, high;

  // Rows of 128 bytes in TMA's widest swizzle, eight rows to 1024 bytes.
  static DEVICE Descriptor swizzled(u32 address) {
    return {1 << 16 | (address & 0x3FFFF) >> 4, 1 << 30 | 1024 / 16};
  }

  // The same for an operand whose rows run along the sum, in slabs of `rows` rows by 128 bytes.
  static DEVICE Descriptor transposed(u32 address, int rows) {
    return {rows * 128 / 16 << 16 | (address & 0x3FFFF) >> 4, 1 << 30 | 1024 / 16};
  }

  // What tma::load_tiled leaves of `rows` rows.
  static DEVICE Descriptor tiled(u32 address, int rows) {
    return {rows << 16 | (address & 0x3FFFF) >> 4, 128 / 16};
  }

  DEVICE Descriptor on(u32 sixteens) const { return {low + sixteens, high}; }
  DEVICE u64 bits() const { return u64{high} << 32 | low; }
};

DEVICE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// wgmma uses its registers in the background. These keep the compiler's own use of a register on
// its side of begin() and wait().
DEVICE void pin(float& v) { asm volatile("" : "+f"(v)::"memory"); }
DEVICE void pin(int& v) { asm volatile("" : "+r"(v)::"memory"); }
DEVICE void pin(u32& v) { asm volatile("" : "+r"(v)::"memory"); }

template <class T, int N>
DEVICE void pin(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) pin(values[i]);
}

}  // namespace wgmma
