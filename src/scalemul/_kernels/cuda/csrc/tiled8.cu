// 8-bit activations by 8-bit weights, for batches and prompts: wgmma takes both as they are stored.
//
// Tokens are the left operand. A thread then holds two tokens of many rows, so a scale for each
// token costs it two registers.
//
//   tile loader    --x, w---->  ring in  -->  warpgroup 0:  multiply | promote  | multiply | ...
//   scale loaders  --scales-->  shared   -->  warpgroup 1:           | multiply | promote  | ...
//   tile finisher  <--factors, finished tiles-->
//
// config.cuh gives Part, the type of wgmma's sums, multiply_async of this width, and the
// constants that tiles8.py describes.
#include "promoting_epilogue.cuh"
#include "promoting_multiplier.cuh"
#include "tile_kernel.cuh"

template <class Output>
struct Promoting {
  using XCopier = ScaleCopier<OfTokens, X_SCALES>;
  using WCopier = ScaleCopier<OfWeights, W_SCALES, W_SCALE_ROWS>;
  static constexpr int SCALE_LOADERS = XCopier::LANES + WCopier::LANES;

  static DEVICE void assist(const Product& p, const Schedule& schedule, Ring ring,
                            const TensorMap& y_map, int warp) {
    if constexpr (X_SCALES > 0)
      if (warp == 0) XCopier{p, schedule, ring, 0}.run();
    if constexpr (W_SCALES > 0)
      if (warp == 1) WCopier{p, schedule, ring, BlockScales::W_OFFSET}.run();
    if (warp == 2) finish_tiles(p, schedule, ring, y_map);
  }

  // `ready` says that a tile's factors are in and the staging is free; `done`, that the multipliers
  // have used the one and filled the other.
  static DEVICE void finish_tiles(const Product& p, const Schedule& schedule, Ring ring,
                                  const TensorMap& y_map) {
    prefetch_first_tile(p, schedule, ring, W_SCALES ? W_SCALE_ROWS : 1);
    wait_for_previous_kernel();
    int index = blockIdx.x;
    u32 lap = 0;
    schedule.for_each_tile([&](Tile tile) {
      if (Factors::are_needed(p)) Factors::load(p, ring.factors(), tile, schedule.split);
      barrier::arrive(ring.ready());
      if (IS_SPLIT) return;  // its only tile
      barrier::wait(ring.done(), lap), lap ^= 1;
      const bool is_last = (index += gridDim.x) >= schedule.tile_count();
      if (IS_RAGGED_K) tile.token += tile.group * p.m;
      if (IS_STREAMED && elect_one_lane())
        StreamedEpilogue::drain(y_map, ring.staging, tile, TOKENS, is_last ? 0 : schedule.blocks);
      __syncwarp();
    });
  }

  static DEVICE void multiply(const Product& p, const Consumer& place, const TensorMap&) {
    Multiplier self{place};
    u32 lap = 0;
    self.schedule.for_each_tile([&](Tile tile) {
      Sums sums = self.multiply_tile();
      if constexpr (IS_SPLIT) SplitSums::leave_ring(self);
      barrier::wait(self.ring.ready(), lap), lap ^= 1;
      const bool is_empty = IS_RAGGED_K && !self.schedule.blocks;  // its zeros meet no scale
      if (Factors::are_needed(p) && !is_empty) Factors::apply(sums, self);
      if constexpr (IS_STREAMED) StreamedEpilogue::stage<Output>(self, sums);
      barrier::arrive_for_warp(self.ring.done());
      if constexpr (IS_SPLIT) GatheredEpilogue{p, self, tile}.store<Output>(sums);
      else if constexpr (IS_STREAMED) return;
      else if constexpr (IS_RAGGED_K) DirectEpilogue{p.with_y_of(tile.group), self, tile}.store(sums);
      else DirectEpilogue{p, self, tile}.store(sums);
    });
  }
};

TILED_KERNEL(Promoting<Output>)
