// 16-bit activations by 8-bit or 4-bit weights, for batches and prompts, on TMA and wgmma.
//
// It computes w @ x.T, because wgmma takes only its left operand from registers, which is where
// widened weights are. Tokens become the free dimension, so a tile can be as narrow as 32 of them.
//
//   tile loader  --x, w--->  ring in   -->  warpgroup 0:  widen | multiply | widen | ...
//   scale loader --steps-->  shared    -->  warpgroup 1:        | widen | multiply | ...
//
// config.cuh gives the types Codes, Scaling and Multiplier, multiply_async of this width,
// and the constants that tiles.py describes.
#include "tile_kernel.cuh"
#include "widening_epilogue.cuh"
#include "widening_multiplier.cuh"

template <class Output>
struct Widening {
  static constexpr int SCALE_LOADERS = Scaling::LOADERS;

  static DEVICE void assist(const Product& p, const Schedule& schedule, Ring ring,
                            const TensorMap&, int warp) {
    if (warp == 0) Scaling::load(p, schedule, ring);
  }

  static DEVICE void multiply(const Product& p, const Consumer& place, const TensorMap& y_map) {
    Multiplier self{place};
    const Schedule& schedule = self.schedule;
    StreamedEpilogue streamed{y_map};
    Accumulators<TOKENS> acc;
    schedule.for_each_tile([&](Tile tile) {
      acc = self.multiply_tile<TOKENS>(p, tile);
      if constexpr (sizeof(typename Output::Bits) == 2)
        if (schedule.tiling.streamed) streamed.store<Output>(p, self, acc, tile);
    });
    if (schedule.tiling.streamed) tma::wait_for_stores<0>();  // shared memory must outlive them
    else GatheredEpilogue{p, self, schedule.first_tile}.store<Output>(acc);
  }
};

TILED_KERNEL(Widening<Output>)
