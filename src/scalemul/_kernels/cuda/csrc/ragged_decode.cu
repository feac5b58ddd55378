// decode.cu over groups of tokens, each with its own weight.
//
// The grid is (tiles of rows, as many tiles of tokens as any offsets could make). Those that are
// left over are enough to zero the rows past the last group.
#include "decode_block.cuh"
#include "groups.cuh"

DEVICE void zero_rows(const Product& p, int first, int row) {
  constexpr int COLUMNS = GATE_SIDE ? ROWS / 2 : ROWS;
  for (int i = threadIdx.x; i < TOKENS * COLUMNS; i += WARPS * 32) {
    const int token = first + i / COLUMNS, column = row / (ROWS / COLUMNS) + i % COLUMNS;
    if (token < p.m && column < p.stack.y_width) Output::store(p.at<Output>(token, column), 0);
  }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ Product p) {
  p.wait_for_routing();
  const Group group = GroupWalk{}.find(p, blockIdx.y);
  const int row = blockIdx.x * ROWS, skipped = (blockIdx.y - group.first_tile) * TOKENS;
  if (group.index >= 0) {
    const int tokens = min(TOKENS, group.tokens - skipped);
    return multiply_rows(p.part(group.index, group.token + skipped, tokens), row);
  }
  wait_for_previous_kernel();  // the next kernel knows only that this one has ended
  if (p.stack.zeroes_rest) zero_rows(p, group.token + skipped, row);
}
