// What the tiled kernels have in common: their arguments, their start, and the warps' roles.
//
// `Parts` gives SCALE_LOADERS, multiply(), and assist() for each warp after the tile loader. In a
// grouped product it also says how many of those ASSISTANTS follow the queue of tiles.
//
// A team is the warps around one ring. Where an SM has the registers for several, a block may have
// as many, which divide its K. That fills the SM even if the cluster could not have more blocks.
#pragma once
#include "tile_loaders.cuh"
#if IS_GROUPED
#include "ragged_loaders.cuh"
#endif

// A lane's registers after the trade, in steps of 8. The block has those that it started with.
constexpr int STARTING_REGISTERS = 512 / BLOCKS_PER_SM / (GROUPS + 1) / 8 * 8;
constexpr int REGISTERS = STARTING_REGISTERS * (GROUPS + 1);
constexpr int MOST_REGISTERS = (REGISTERS - (IS_GROUPED ? 48 : 40)) / GROUPS / 8 * 8;
constexpr int FEW_REGISTERS = IS_GROUPED ? REGISTERS - MOST_REGISTERS * GROUPS : 40;

// wgmma needs whole warpgroups, so the multipliers of all teams come before any loader.
struct Role {
  static constexpr int LOADING_WARPS = THREADS / 32 - MULTIPLIER_WARPS;

  int team = 0, warp = warp_index();  // the warp counts within its team

  DEVICE Role(const Tiling& tiling) {
    if (MOST_TEAMS == 1) return;
    const int loader = warp - tiling.teams() * MULTIPLIER_WARPS;
    team = loader < 0 ? u32(warp) / MULTIPLIER_WARPS : u32(loader) / LOADING_WARPS;
    warp = loader < 0 ? u32(warp) % MULTIPLIER_WARPS
                      : MULTIPLIER_WARPS + u32(loader) % LOADING_WARPS;
  }
};

// Constants are fetched as they are first used, which in a gather is when nothing hides it. This
// reads one from each of their lines, the driver's among them, and makes a harmless use of them.
DEVICE void fetch_arguments(const Product& p, const Tiling& tiling) {
  u32 sum = cluster::is_explicit() + tiling.run;
#pragma unroll
  for (int word = 0; word < (sizeof(Product) - sizeof(Stack)) / 4; word += 16)
    sum += ((const u32*)&p)[word];
  if (sum == 0) __nanosleep(0);
}

template <class Parts>
DEVICE void run_tiles(const Product& p, const Tiling& tiling, const TensorMap& x_map,
                      const TensorMap& w_map, const TensorMap& y_map) {
  extern __shared__ __align__(1024) u8 shared[];
  const auto [team, warp] = Role(tiling);
  const Ring ring(__cvta_generic_to_shared(shared) + team * tiling.team_bytes, tiling);
  const auto meet = [&] {
    sync_threads(0, THREADS * tiling.teams());
    if (tiling.sharers > 1) cluster::meet();
  };

  // The first load waits for all this, so the loaders find their tile as the others set barriers.
  if (warp < MULTIPLIER_WARPS) {
    if constexpr (IS_GROUPED) ring.queue().init_barriers(MULTIPLIER_WARPS + Parts::ASSISTANTS);
    if (elect_one_lane()) ring.init_barriers(warp, tiling.sharers, Parts::SCALE_LOADERS);
    __syncwarp();
    meet();
    if (!IS_GROUPED && tiling.splits > 1) fetch_arguments(p, tiling);
    const Schedule schedule(p, tiling, ring.queue(), team);
    if constexpr (TRADE_REGISTERS)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MOST_REGISTERS));
    const Consumer self(schedule, ring, warp);
    p.wait_for_routing();
    Parts::multiply(p, self, y_map);
  } else {
    if (warp == MULTIPLIER_WARPS + 1 && elect_one_lane()) {
      tma::prefetch_map(w_map), tma::prefetch_map(x_map);
      if (tiling.streamed) tma::prefetch_map(y_map);
    }
    const Schedule schedule(p, tiling, ring.queue(), team);
    __syncwarp();
    meet();
    if constexpr (TRADE_REGISTERS)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(FEW_REGISTERS));
    if (const int nth = warp - MULTIPLIER_WARPS - 1; nth >= 0)
      Parts::assist(p, schedule, ring, y_map, nth);
#if IS_GROUPED
    if (warp == MULTIPLIER_WARPS) RaggedLoader{p, schedule, ring, x_map, w_map}.run();
#else
    if (warp != MULTIPLIER_WARPS || !elect_one_lane()) return;
    if (tiling.sharers == 1) load_tiles<false>(p, schedule, ring, x_map, w_map);
    else load_tiles<true>(p, schedule, ring, x_map, w_map);
#endif
  }
}

#define TILED_KERNEL(Parts)                                                                       \
  extern "C" __global__ void __launch_bounds__(THREADS * MOST_TEAMS, BLOCKS_PER_SM / MOST_TEAMS)  \
      KERNEL_NAME(const __grid_constant__ Product p, const __grid_constant__ Tiling tiling,       \
                  const __grid_constant__ TensorMap x_map,                                        \
                  const __grid_constant__ TensorMap w_map,                                        \
                  const __grid_constant__ TensorMap y_map) {                                      \
    run_tiles<Parts>(p, tiling, x_map, w_map, y_map);                                             \
  }
