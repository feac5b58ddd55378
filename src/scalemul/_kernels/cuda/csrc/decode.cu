// The product for a few tokens, where all the time goes to reading the weight once.
//
// A block owns ROWS rows of the weight. Its warps take turns along K, a slice each, and load their
// slices straight into registers, DEPTH ahead. The weight is mma's 16-row operand and the tokens
// its 8-column one. A sum does not care about the order of K, so each lane keeps the adjacent
// codes that one load gives it and takes the activations that match: nothing is shuffled.
//
//          K ->  | warp 0 | warp 1 | ... | warp 0 | ...
//   ROWS rows    |        |        |     |        |       summed through shared memory at the end
//
// config.cuh gives the types Step and Scaling, and the constants that decode_choice.py describes.
#include "decode_block.cuh"

extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ Product p) {
  multiply_rows(p, blockIdx.x * ROWS);
}
