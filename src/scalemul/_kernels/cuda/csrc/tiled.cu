// The product for batches and prompts, on TMA and wgmma.
//
// It computes w @ x.T, because wgmma takes only its left operand from registers, which is where
// widened weights are. Tokens become the free dimension, so a tile can be as narrow as 16 of them.
//
//   tile loader  --x, w--->  ring in   -->  warpgroup 0:  widen | multiply | widen | ...
//   scale loader --steps-->  shared    -->  warpgroup 1:        | widen | multiply | ...
//
// config.cuh gives Activation, Output, TOKENS, ROWS, GROUPS, STAGE_K, STORE_TOKENS, STORE_BUFFERS,
// TAKE_TURNS, TRADE_REGISTERS, THREADS, BLOCKS_PER_SM and the WGMMA instruction of this width.
#include "product.cuh"
#include "config.cuh"
#include "tile_epilogue.cuh"
#include "tile_loaders.cuh"

template <class Output>
DEVICE void multiply_tiles(const Product& p, Multiplier self, const TensorMap& y_map) {
  const Schedule& schedule = self.schedule;
  StreamedEpilogue streamed{p, y_map};
  wait_for_previous_kernel();
  for (int index = schedule.first(); schedule.has(index); index = schedule.next(index)) {
    const Tile tile = schedule.tile(index);
    Accumulators acc = {};
#pragma unroll 1
    for (int block = schedule.first_block; block < schedule.end_block; block++) self.multiply_block(acc);
    if constexpr (sizeof(typename Output::Bits) == 2) {
      if (schedule.tiling.streamed) {
        streamed.store<Output>(self, acc, tile);
        continue;
      }
    }
    GatheredEpilogue{p}.store(self, acc, tile);
    break;
  }
  streamed.finish();
  // No block may leave while another can still read its sums or signal its barriers.
  if (gridDim.y > 1) cluster::meet();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    scalemul_tiled(const __grid_constant__ Product p, const __grid_constant__ Tiling tiling,
                   const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap w_map,
                   const __grid_constant__ TensorMap y_map) {
  extern __shared__ __align__(1024) u8 shared[];
  const Ring ring(__cvta_generic_to_shared(shared), tiling);
  const Schedule schedule(p, tiling);
  const int warp = warp_index();

  if (p.trigger == 0) let_next_kernel_start();
  ring.init_barriers(tiling.sharers);
  __syncthreads();
  if (tiling.sharers > 1) cluster::meet();

  if (warp < MULTIPLIER_WARPS) {
    if (TRADE_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply_tiles<Output>(p, Multiplier(schedule, ring, warp), y_map);
  } else {
    if (TRADE_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == MULTIPLIER_WARPS + 1) load_scales(p, schedule, ring);
    else if (warp == MULTIPLIER_WARPS && lane_index() == 0) load_tiles(p, schedule, ring, x_map, w_map);
  }
}
