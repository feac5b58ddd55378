// The product for batches and prompts, on TMA and wgmma.
//
// It computes w @ x.T, because wgmma takes only its left operand from registers, which is where
// widened weights are. Tokens become the free dimension, so a tile can be as narrow as 32 of them.
//
//   tile loader  --x, w--->  ring in   -->  warpgroup 0:  widen | multiply | widen | ...
//   scale loader --steps-->  shared    -->  warpgroup 1:        | widen | multiply | ...
//
// config.cuh gives KERNEL_NAME, the types Activation, Codes and Output, the WGMMA instruction of
// this width, and the constants that tiles.py describes.
#include "product.cuh"
#include "config.cuh"
#include "tile_epilogue.cuh"
#include "tile_loaders.cuh"

// After the trade, the warpgroups share the SM's 512 registers a lane, in steps of 8.
constexpr int FEW_REGISTERS = 40, MOST_REGISTERS = (512 - FEW_REGISTERS) / GROUPS / 8 * 8;

template <class Output>
DEVICE void multiply_tiles(const Product& p, Multiplier self, const TensorMap& y_map) {
  const Schedule& schedule = self.schedule;
  StreamedEpilogue streamed{p, y_map};
  wait_for_previous_kernel();
  Accumulators acc;
  schedule.for_each_tile([&](Tile tile) {
    acc = self.multiply_tile();
    if constexpr (sizeof(typename Output::Bits) == 2)
      if (schedule.tiling.streamed) streamed.store<Output>(self, acc, tile);
  });
  if (!schedule.tiling.streamed) return GatheredEpilogue{p, self, schedule.first_tile}.store(acc);
  streamed.finish();
  // No block may leave while another can still signal its barriers. Gathering has met already.
  if (schedule.tiling.sharers > 1) cluster::meet();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ Product p, const __grid_constant__ Tiling tiling,
                const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap w_map,
                const __grid_constant__ TensorMap y_map) {
  extern __shared__ __align__(1024) u8 shared[];
  const Ring ring(__cvta_generic_to_shared(shared), tiling);
  const Schedule schedule(tiling);
  const int warp = warp_index();

  if (threadIdx.x == MULTIPLIER_THREADS) tma::prefetch_map(x_map), tma::prefetch_map(w_map);
  if (threadIdx.x == 32 && tiling.streamed) tma::prefetch_map(y_map);
  ring.init_barriers(tiling.sharers);
  __syncthreads();
  if (tiling.sharers > 1) cluster::meet();

  if (warp < MULTIPLIER_WARPS) {
    if constexpr (TRADE_REGISTERS)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MOST_REGISTERS));
    multiply_tiles<Output>(p, Multiplier(schedule, ring, warp), y_map);
  } else {
    if constexpr (TRADE_REGISTERS)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(FEW_REGISTERS));
    if (warp == MULTIPLIER_WARPS + 1) load_scales(p, schedule, ring);
    if (warp != MULTIPLIER_WARPS || !elect_one_lane()) return;
    if (tiling.sharers == 1) load_tiles<false>(p, schedule, ring, x_map, w_map);
    else load_tiles<true>(p, schedule, ring, x_map, w_map);
  }
}
