// tiled8.cu over groups of tokens, each with its own weight.
//
// A strip of 64 tokens that lies past its tile's end is not multiplied. Where x is gathered, the
// two warps that copy scales bring it too.
#include "promoting_epilogue.cuh"
#include "promoting_gate.cuh"
#include "promoting_multiplier.cuh"
#include "tile_kernel.cuh"

template <class Output>
struct RaggedPromoting {
  using Rider = Either<X_IS_COPIED, TokenGatherer, NoRider>;
  using XCopier = ScaleCopier<OfTokens, X_SCALES, 1, 0, Rider>;
  using WCopier = ScaleCopier<OfWeights, W_SCALES, W_SCALE_ROWS, 0, Rider>;
  static constexpr int SCALE_LOADERS = XCopier::LANES + WCopier::LANES;
  static constexpr int ASSISTANTS = (XCopier::LANES > 0) + (WCopier::LANES > 0) + 1;

  static DEVICE void assist(const Product& p, const Schedule& schedule, Ring ring,
                            const TensorMap& y_map, int warp) {
    if (warp == 0) XCopier{p, schedule, ring, 0, {p, 0}}.run();
    if (warp == 1) WCopier{p, schedule, ring, BlockScales::W_OFFSET, {p, 1}}.run();
    if (warp == 2) finish_tiles(p, schedule, ring, y_map);
  }

  // As in tiled8.cu.
  static DEVICE void finish_tiles(const Product& p, const Schedule& schedule, Ring ring,
                                  const TensorMap& y_map) {
    p.wait_for_routing();
    Teller<1> teller;
    Listener listener;
    u32 nth = 0;
    const Tile last = schedule.for_each_tile([&](Tile tile) {
      teller.meet(p, tile, 0);
      if (!X_SCALES) listener.wait_for(p, tile);
      const Product own = part_for(p, tile);
      if (Factors::are_needed(p)) Factors::load(own, ring.factors(), {0, tile.row}, 0);
      barrier::arrive(ring.ready());
      barrier::wait(ring.done(), nth++ % 2);
      const bool is_last = !schedule.queue.peek(nth).tokens;
      StreamedEpilogue::drain_ragged(own, y_map, ring.staging, tile, is_last ? 0 : schedule.blocks);
    });
    teller.meet(p, last, 0);
  }

  static DEVICE void multiply(const Product& p, const Consumer& place, const TensorMap&) {
    Multiplier self{place};
    u32 lap = 0;
    const Tile last = self.schedule.for_each_tile([&](Tile tile) {
      const int tokens = tile.tokens - self.group * 64;  // from this warpgroup's first on
      Sums sums = self.multiply_ragged_tile(tokens);
      barrier::wait(self.ring.ready(), lap), lap ^= 1;
      if (tokens > self.warp * 16) stage(part_for(p, tile), self, sums, tile);
      barrier::arrive_for_warp(self.ring.done());
    });
    zero_rows_from(p, last.token);
  }

  static DEVICE void stage(const Product& p, const Consumer& self, Sums& sums, Tile tile) {
    if (Factors::are_needed(p)) Factors::apply(sums, self);
    if constexpr (GATE_SIDE) activate(p, sums);
    if constexpr (REQUANTIZES) stage_codes<Output, Encoder>(p, self, sums, tile);
    else StreamedEpilogue::stage<Output>(self, sums);
  }
};

TILED_KERNEL(RaggedPromoting<Output>)
