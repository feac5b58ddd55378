// How a layer's second product starts before its first has ended.
//
// A block of the second takes an SM as soon as one of the first leaves it, which may be a whole
// tile before the last does. The early groups, those of the lower half, were finished long before.
// So the first product says when they are, and the second waits only if it comes to a later one.
#pragma once
#include "product.cuh"
#include "tile_queue.cuh"

#if IS_GROUPED
constexpr int ALL_HAVE_TOLD = 1 << 30;

DEVICE int* progress(const Product& p) { return p.stack.counters + 2; }
DEVICE bool is_early(const Product& p, Tile tile) {
  return tile.tokens && tile.group < p.stack.groups / 2;
}

// Run by each of a block's WARPS warps that store, for every tile that it meets and for the end.
template <int WARPS>
struct Teller {
  bool has_told = !LEADS_SECOND;

  DEVICE void meet(const Product& p, Tile tile, int nth_warp) {
    if (has_told || is_early(p, tile)) return;
    has_told = true;
    tma::finish_stores();
    __syncwarp();
    const int share = blockIdx.x || nth_warp ? 1 : ALL_HAVE_TOLD - (gridDim.x * WARPS - 1);
    if (lane_index() == 0)
      asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(progress(p)), "r"(share)
                   : "memory");
  }
};

// Run by each thread that reads x or its scales, after wait_for_routing(). It never spins: if the
// early groups are not known to be there, it waits for the whole kernel.
struct Listener {
  bool has_early = false, has_all = false;

  static DEVICE bool have_all_told(const Product& p) {
    int told;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(told) : "l"(progress(p)) : "memory");
    return told == ALL_HAVE_TOLD;
  }

  DEVICE void wait_for(const Product& p, Tile tile) {
    if (IS_GATHERED || !p.stack.is_settled || has_all || (has_early && is_early(p, tile))) return;
    has_early = is_early(p, tile) && have_all_told(p);
    if (!has_early) {
      wait_for_previous_kernel(), has_all = true;
      see_earlier_writes();  // an early group may share a line of scales with a late one
    }
    tma::see_global();
  }
};
#else
struct Listener {
  DEVICE void wait_for(const Product&, Tile) {}
};
#endif
