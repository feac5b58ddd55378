// tiled.cu over groups of tokens, each with its own weight.
//
// Tokens are wgmma's free dimension, so the main loop is compiled for each of WIDTHS, and a tile
// runs the narrowest that holds it. No group is padded to more than that.
#include "tile_kernel.cuh"
#include "widening_epilogue.cuh"
#include "widening_gate.cuh"
#include "widening_multiplier.cuh"

template <class Output>
struct RaggedWidening {
  static constexpr int GATHERERS = X_IS_COPIED ? TokenGatherer::WARPS : 0;
  static constexpr int SCALE_LOADERS = Scaling::LOADERS + GATHERERS * 32;
  static constexpr int ASSISTANTS = (Scaling::LOADERS > 0) + GATHERERS;

  static DEVICE void assist(const Product& p, const Schedule& schedule, Ring ring,
                            const TensorMap&, int warp) {
    if (warp == 0) Scaling::load(p, schedule, ring);
    else if constexpr (X_IS_COPIED)
      ScaleCopier<OfTokens, 0, 1, 0, TokenGatherer>{p, schedule, ring, 0, {p, warp - 1}}.run();
  }

  template <int WIDTH, int... WIDER>
  static DEVICE void multiply_tile(const Product& p, Multiplier& self, StreamedEpilogue& streamed,
                                   Tile tile) {
    if constexpr (sizeof...(WIDER) > 0)
      if (tile.tokens > WIDTH) return multiply_tile<WIDER...>(p, self, streamed, tile);
    const Product own = part_for(p, tile);
    const Accumulators<WIDTH> acc = self.multiply_tile<WIDTH>(own, tile);
    if constexpr (GATE_SIDE) GatedEpilogue::store<Output>(own, self, acc, tile);
    else streamed.store<Output>(own, self, acc, tile);
  }

  static DEVICE void multiply(const Product& p, const Consumer& place, const TensorMap& y_map) {
    Multiplier self{place};
    StreamedEpilogue streamed{y_map};
    Teller<MULTIPLIER_WARPS> teller;
    const Tile last = self.schedule.for_each_tile([&](Tile tile) {
      teller.meet(p, tile, self.group * 4 + self.warp);
      multiply_tile<WIDTHS>(p, self, streamed, tile);
    });
    teller.meet(p, last, self.group * 4 + self.warp);
    zero_rows_from(p, last.token);
    tma::wait_for_stores<0>();  // shared memory must outlive them
  }
};

TILED_KERNEL(RaggedWidening<Output>)
